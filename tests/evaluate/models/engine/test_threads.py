import copy
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from evaluate.models import LocalModel
from evaluate.models.engine import loading
from evaluate.tasks.ris import proposals
from evaluate.tasks.ris.models import Proposer, SegmenterModel
from tests.evaluate.models.engine.test_engine import MIXED


def at_once(call, count=4):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda number: (barrier.wait(), call(number))[1], range(count)))


def test_threads_get_the_replies_of_one_thread_from_the_first_call(tiny_model, monkeypatch):
    expected = [reply.text for reply in LocalModel(name=str(tiny_model)).complete(MIXED)]
    loads, load = [], loading.load_engine
    monkeypatch.setattr(loading, "load_engine", lambda *arguments: loads.append(1) or load(*arguments))
    model = LocalModel(name=str(tiny_model))

    def texts(number):
        model.info()
        return [model.complete([request])[0].text for request in MIXED[number:]]

    assert at_once(texts) == [expected[number:] for number in range(4)]
    assert len(loads) == 1


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_loaded_model_is_equal_and_has_the_settings_alone(tiny_model, copied):
    model = LocalModel(name=str(tiny_model), precision="float32")
    model.engine()
    other = copied(model)
    assert other == model == LocalModel(name=str(tiny_model), precision="float32")
    other.precision = "bfloat16"
    assert other != model
    assert (other.info().identity["precision"], model.info().identity["precision"]) == ("bfloat16", "float32")
    assert other.engine() is not model.engine()


class Unsafe:
    """Notes each call that begins while another runs."""

    def __init__(self, *_):
        self.running, self.overlaps = 0, 0
        time.sleep(0.02)

    def segment(self, image, _):
        self.overlaps += self.running
        self.running += 1
        time.sleep(0.02)
        self.running -= 1
        return np.ones(image.size[::-1], dtype=bool)

    def masks(self, image, threshold):
        return [self.segment(image, threshold)]


def test_a_segmenter_and_the_proposer_are_loaded_once_and_called_in_turn(monkeypatch):
    made = [Unsafe()]
    monkeypatch.setattr(proposals, "DetrAndSam", lambda *_: made.append(Unsafe()) or made[-1])
    for model in (SegmenterModel(made[0]), Proposer()):
        at_once(lambda _, model=model: model.complete(MIXED[1:2]))
        assert pickle.loads(pickle.dumps(model)).info() == model.info()
    assert [one.overlaps for one in made] == [0, 0]
