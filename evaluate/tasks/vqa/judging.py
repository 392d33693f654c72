"""Has a model judge an answer, for `metric=judge`."""

import json
from typing import Any

from evaluate.data.images import Picture
from evaluate.data.sample import Sample
from evaluate.models.protocol import Model, Turn
from evaluate.tasks.choices import holds
from evaluate.tasks.vqa.metrics import own_words

DEFAULT_RUBRIC = "The answer is correct if it says the same as a reference, in any wording."
_WITHOUT_REFERENCES = "The answer is correct if it answers what the user meant to ask, and agrees with the image."


async def judged(judge: Model, rubric: str, sample: Sample, answer: str) -> float:
    """Returns 1 or 0. For a row without references, the judge sees its images and its earlier turns instead.

    The texts are quoted, so that an answer cannot pose as a part of the prompt.
    """
    if not answer.strip():
        return 0.0
    references = sample.target if isinstance(sample.target, tuple) else ()
    if rubric == DEFAULT_RUBRIC and own_words(answer) in map(own_words, references):  # a weak judge may deny even that
        return 1.0
    texts: dict[str, Any] = {}
    if sample.history:
        texts["Earlier turns"] = [{turn.role: turn.text} for turn in sample.history]
    texts["Question"] = sample.clear or sample.instruction
    images: tuple[Picture, ...] = ()
    if sample.target is None:
        if rubric == DEFAULT_RUBRIC:
            rubric = _WITHOUT_REFERENCES
        earlier_images = sample.all_images[len(sample.images) :]
        images = (*earlier_images, *sample.images)
    elif isinstance(sample.target, dict):
        texts["References"] = [sample.target]
    else:
        texts["References"] = list(dict.fromkeys(sample.target))
    texts["Answer"] = answer
    quoted = "\n".join(f"{label}: {json.dumps(text, ensure_ascii=False)}" for label, text in texts.items())
    turn = Turn("user", f"{rubric}\n\n{quoted}\n\nIs the answer correct? Reply yes or no.", images)
    return float(await holds(judge, turn))
