"""A task, a metric and a model of your own.

visual-o1 optimize --config-dir examples/counting task=counting student=plain data.path=rows.csv

The rows have `image`, `instruction` and `count`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from evaluate.data.sample import Sample
from evaluate.models import ModelInfo, Reply, Request
from evaluate.tasks.protocol import Helpers, Measure, Task
from evaluate.tasks.vqa.metrics import normalise


class Counting(Task):
    """A near miss earns part of a point."""

    name: ClassVar[str] = "counting"
    target_columns: ClassVar[tuple[str, ...]] = ("count",)
    examples: ClassVar[tuple[tuple[str, str], ...]] = (("headcount", "How many people are there?"),)

    metric: str = "closeness"

    @property
    def frames(self) -> tuple[str, ...]:
        return "{instruction}\nAnswer with a number.", "Question: {instruction?} Short answer:"

    def read_target(self, fields: dict[str, Any]) -> int:
        if not str(fields.get("count")).isdecimal():
            raise ValueError("count is no whole number. Correct it.")
        return int(fields["count"])

    def write_target(self, target: int) -> dict[str, Any]:
        return {"count": target}

    async def measure(self, sample: Sample, prediction: str, helpers: Helpers) -> dict[str, Measure]:
        number = re.search(r"\d{1,9}", normalise(prediction))
        return {"closeness": Measure(1 / (1 + abs(int(number[0]) - sample.target)) if number else 0)}


@dataclass
class Plain:
    """A model through transformers' own `generate`, one request at a time."""

    name: str

    def info(self) -> ModelInfo:
        return ModelInfo({"name": self.name, "runner": "plain"}, batch_size=8)

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        """On first use, since the model is pickled on its way to a worker."""
        from transformers import AutoModelForImageTextToText, AutoProcessor

        processor = AutoProcessor.from_pretrained(self.name, backend="pil", do_image_splitting=False)
        return AutoModelForImageTextToText.from_pretrained(self.name, dtype="float32"), processor

    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        return [self._reply(request) for request in requests]

    def _reply(self, request: Request) -> Reply:
        model, processor = self._loaded
        messages = [
            {
                "role": turn.role,
                "content": [*({"type": "image"} for _ in turn.images), {"type": "text", "text": turn.text}],
            }
            for turn in request.turns
        ]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=prompt, images=[one.open() for one in request.images] or None, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=request.max_tokens, do_sample=False)
        new = tokens[0, inputs["input_ids"].shape[1] :]
        text = processor.decode(new, skip_special_tokens=True).strip()
        end = min((text.index(stop) for stop in request.stop if stop in text), default=None)
        return Reply(text[:end], "length" if end is None and len(new) == request.max_tokens else "stop")
