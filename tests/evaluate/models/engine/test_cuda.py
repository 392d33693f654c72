import pytest
import torch

from evaluate.models import LocalModel
from optimize.baselines.lora import Lora
from optimize.baselines.training import train
from pipelines.report.terminal import Progress
from tests.evaluate.models.engine.test_engine import FAST, MIXED, Engine, SharedPrefixes, tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.mark.parametrize("name", FAST)
def test_the_engine_answers_on_a_gpu_as_on_the_cpu(name):
    model, processor = tiny.build(name)
    on_gpu = Engine(model.cuda(), processor, 2**26)
    assert isinstance(on_gpu.path, SharedPrefixes)
    with torch.backends.cudnn.flags(allow_tf32=False):
        replies = on_gpu.complete(MIXED)
    assert [one.text for one in replies] == [one.text for one in Engine(*tiny.build(name), 2**26).complete(MIXED)]


def test_an_adapter_trains_resumes_and_is_served_on_a_gpu(tiny_model, tmp_path):
    student, batch = LocalModel(name=str(tiny_model)), [(MIXED[1], "zebra"), (MIXED[2], "no")]
    job = student, Lora(learning_rate=0.01, batch_size=2), 0, 80
    done = train(*job, train(*job, Progress(), [batch] * 40), [batch] * 40)
    for name, content in done.files.items():
        (tmp_path / name).write_bytes(content)
    adapted = LocalModel(name=str(tiny_model), adapter=tmp_path)
    assert (adapted.info().identity["device"], adapted.info().identity["precision"]) == ("cuda", "bfloat16")
    assert done.losses[-1] < done.losses[0] / 2
    assert adapted.complete(MIXED[1:2])[0].text != student.complete(MIXED[1:2])[0].text
