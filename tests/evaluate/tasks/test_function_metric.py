import pickle
import runpy

import cloudpickle
import numpy as np
import pytest

from evaluate.data.dataset import DataSpec, load, scorable
from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models.lockstep import run
from evaluate.tasks.rescoring import with_metric
from evaluate.tasks.ris import Ris
from evaluate.tasks.vqa import Vqa

ROWS = [Sample("a", (), "this", ("red",), extra={"colour": "red"}), Sample("b", (), "that")]


def scores(task, sample, prediction):
    return {name: measure.value for name, measure in run(task.measure(sample, prediction, {})).items()}


def test_the_function_gets_the_row_by_key_and_attribute_in_a_worker():
    def same_colour(row, prediction):
        return np.bool_(row.colour == row["colour"] == prediction and row.answers == ["red"] and row.id == "a")

    task = pickle.loads(cloudpickle.dumps(with_metric(Vqa(), same_colour).fitted(ROWS)))
    assert (task.name, task.metric, task.frames) == ("vqa", "same_colour", Vqa().frames)
    assert scores(task, ROWS[0], "red").items() >= {"same_colour": 1, "accuracy": 1}.items()
    assert scores(task, ROWS[1], "red") == {"same_colour": 0}


def test_any_task_takes_one_and_needs_no_reference(tmp_path):
    image = load(Vqa(), DataSpec(limit=1), 0, tmp_path).samples[0].images[0].source
    task = with_metric(Ris(pick="marks"), lambda row, prediction: 0.5)
    data = load(task, DataSpec(), 0, tmp_path, rows=[{"image": image, "instruction": "it"}])
    scorable(data, task)
    assert scores(task, data.samples[0], []) == {"custom": 0.5}
    assert task.model_dump(include={"pick"}) == {"pick": "marks"}
    with pytest.raises(UserError, match="segmentation is missing"):
        scorable(data, Ris())


@pytest.mark.parametrize("value", [1.5, -0.1, float("nan"), None, "1"])
def test_a_value_that_is_no_score_names_the_row(value):
    with pytest.raises(UserError, match=r"row b.*from 0 to 1"):
        scores(with_metric(Vqa(), lambda row, prediction: value), ROWS[1], "x")


def test_an_exception_names_the_row_and_a_wrong_signature_is_refused_at_once():
    with pytest.raises(UserError, match=r"KeyError: 'shade' for row a.*colour"):
        scores(with_metric(Vqa(), lambda row, prediction: row["shade"]), ROWS[0], "x")
    with pytest.raises(UserError, match="a row and a prediction"):
        with_metric(Vqa(), lambda prediction: 1)


def test_the_fingerprint_follows_the_code_and_its_constants(tmp_path):
    def fingerprint(source):
        file = tmp_path / f"{digest(source)}.py"
        file.write_text(f"from functools import partial\n{source}")
        return with_metric(Vqa(), runpy.run_path(str(file))["f"]).fingerprint()

    source = "N = 3\ndef g(x, k): return len(x) > N + k\nf = partial(lambda r, p, k: any(g(w, k) for w in p), k=1)"
    assert fingerprint(source) == fingerprint(f"\n# moved\n{source}")
    edits = [("N = 3", "N = 4"), (">", "<"), ("any", "all"), ("k=1", "k=2")]
    assert len({fingerprint(source), *(fingerprint(source.replace(*edit)) for edit in edits)}) == 5
