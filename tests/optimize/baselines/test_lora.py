from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from PIL import Image

from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.models import LocalModel, Request, Turn
from evaluate.models.engine.engine import Engine
from evaluate.models.engine.loading import load_weights
from evaluate.tasks.vqa import Vqa
from optimize.baselines import augment
from optimize.baselines.lora import Lora, TrainingState, load_checkpoint, save_checkpoint
from optimize.baselines.training import Trainer, _trainer, train
from optimize.scoring import Evaluator
from optimize.strategies.direct import Prompt
from pipelines import finetune
from tests.scripted import Scripted, replying
from tests.tiny import build

pytestmark = pytest.mark.slow

PHOTO = Picture.of(Image.new("RGB", (32, 32), "red"))
BATCH = [
    (Request((Turn("user", text, (PHOTO,)),), 4), answer)
    for text, answer in (("Which colour?", "zebra"), ("hm", "it is so"))
]


def test_the_real_model_learns_and_its_reloaded_adapter_gives_the_same_answers(tmp_path):
    spec = LocalModel(name="HuggingFaceTB/SmolVLM-256M-Instruct", precision="float32")
    settings = Lora(learning_rate=1e-3, accumulation=1)
    request = BATCH[0][0]
    done = train(spec, settings, 0, 8, TrainingState(), [BATCH[:1]] * 8)
    trained = _trainer(spec.model_dump_json(), settings, 0).model.eval()
    for name, content in done.files.items():
        (tmp_path / name).write_bytes(content)
    base, processor = load_weights(spec, spec.info(), "float32")

    def answer(model):
        return Engine(model, processor, 2**26).complete([request])[0].text

    before = answer(base)
    assert done.losses[-1] < done.losses[0] / 4
    assert (
        answer(trained.merge_and_unload())
        == answer(PeftModel.from_pretrained(base, tmp_path).merge_and_unload())
        == "zebra"
        != before
    )
    _trainer.cache_clear()


@pytest.mark.parametrize("architecture", ["idefics3", "llava", "qwen2_vl"])
def test_the_loss_is_that_of_the_answer_and_its_end_alone(architecture):
    model, processor = build(architecture)
    trainer = Trainer(model, processor, Lora(dropout=0), 0)
    inputs = trainer._inputs([BATCH[0][0]], ["zebra"], ended=True)
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[0, -6:] = inputs["input_ids"][0, -6:]
    assert processor.tokenizer.decode(labels[0, -6:]) == "zebra<end>"
    assert trainer.step(BATCH[:1], 0) == pytest.approx(model(**inputs, labels=labels).loss.item(), rel=1e-4)


def test_batching_accumulation_and_checkpointing_train_alike():
    def losses(**options):
        trainer = Trainer(*build("llava"), Lora(dropout=0, **options), 0)
        return [trainer.step(BATCH, 1e-3) for _ in range(3)]

    assert losses(batch_size=1) == pytest.approx(losses(batch_size=2, checkpointing=True), rel=1e-3)


def test_a_checkpoint_resumes_to_the_same_weights_and_a_damaged_one_starts_again(tiny_model, tmp_path):
    job = (LocalModel(name=str(tiny_model)), Lora(), 0, 4)
    file = tmp_path / "checkpoint.zip"
    whole = train(*job, TrainingState(), [BATCH] * 4)
    save_checkpoint(train(*job, TrainingState(), [BATCH] * 2), file)
    _trainer.cache_clear()
    resumed = train(*job, load_checkpoint(file), [BATCH] * 2)
    assert (resumed.losses, resumed.tensors) == (whole.losses, whole.tensors)
    file.write_bytes(file.read_bytes()[:1000])
    assert load_checkpoint(file) == TrainingState()


def test_noise_changes_every_instruction_and_no_answer(rows):
    demonstrations = augment.noised(Vqa(), rows, 0)
    assert all(one.instruction not in ("", row.instruction) for one, row in zip(demonstrations, rows, strict=True))
    assert [one.target for one in demonstrations] == [row.target[0] for row in rows]


def test_a_lesson_keeps_its_rows_earlier_turns(rows):
    follow_up = replace(rows[0], history=(Turn("user", "What is it?"), Turn("assistant", "A cup.")))
    for (demonstration,) in ([augment.as_it_is(Vqa(), follow_up)], augment.noised(Vqa(), [follow_up], 0)):
        assert demonstration.question.history == follow_up.history
        assert finetune._as_row(demonstration)["history"][1] == {"role": "assistant", "content": "A cup."}


def test_the_student_blurs_the_rows_or_makes_up_its_own(rows):
    def made(student, extra):
        demonstrations = augment.by_the_student(
            Evaluator(Vqa(), student), Prompt(template="{instruction}"), rows[:1], 0, extra
        )
        return [(one.instruction, one.target) for one in demonstrations]

    assert made(replying("that thing"), extra=False) == [("that thing", "colour0")]
    assert made(replying("Is it big?", "No.", "big or"), extra=True) == [("big or", "no")]
    with pytest.raises(UserError, match="no usable sample"):
        made(Scripted(lambda _: "A photo."), extra=True)
