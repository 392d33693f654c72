"""Question answering where each reference is an object: a row scores the mean over its fields."""

import json
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

from evaluate.data.cells import text_of
from evaluate.data.sample import Sample
from evaluate.replies import object_in
from evaluate.tasks.protocol import FIELD, Helpers, Measure, Style, Task
from evaluate.tasks.vqa import metrics, objects, readers
from evaluate.tasks.vqa.judging import DEFAULT_RUBRIC, judged

_LEAST_TOKENS = 256
_MOST_TOKENS = 4096
EXACT_ROWS = "exact_rows"


class Extraction(Task):
    """What `Vqa` becomes once it has seen such rows."""

    name: ClassVar[str] = "vqa"
    target_columns: ClassVar[tuple[str, ...]] = ("answers", "answer")
    frozen_keys: ClassVar[frozenset[str]] = frozenset({"fields"})
    answers_in_text: ClassVar[bool] = True
    has_fields: ClassVar[bool] = True

    metric: str = "accuracy"
    fields: tuple[str, ...] | None = None
    rubric: str = DEFAULT_RUBRIC

    @property
    def frames(self) -> tuple[str, ...]:
        return ("{instruction}",)

    @property
    def max_tokens(self) -> int:
        return _LEAST_TOKENS

    @property
    def needs_judge(self) -> bool:
        return self.metric == "judge"

    def fingerprint(self) -> str:
        return self.rubric

    def style(self, samples: Sequence[Sample], has_system: bool) -> Style:
        """The longest reference takes no more tokens than it has characters, even with each key on a line."""
        longest = max((len(self.reference(sample)) for sample in samples), default=0)
        return Style(self.frames, min(max(_LEAST_TOKENS, longest), _MOST_TOKENS))

    def read_target(self, fields: dict[str, Any]) -> dict[str, Any] | None:
        return readers.read_object(fields, self.fields)

    def write_target(self, target: Any) -> dict[str, Any]:
        return {"answers": target}

    def read_prediction(self, value: Any) -> str:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else text_of(value, "prediction")

    def reference(self, sample: Sample) -> str:
        return "" if sample.target is None else json.dumps(sample.target, ensure_ascii=False)

    def can_read(self, prediction: Any) -> bool:
        return object_in(prediction) is not None

    async def measure(self, sample: Sample, prediction: str, helpers: Helpers) -> dict[str, Measure]:
        """A reply without an object is wrong in every field, also in those that must be empty."""
        content = object_in(prediction)
        wanted = objects.leaves(sample.target)

        def scores(text_metric: objects.TextMetric) -> dict[objects.Path, float]:
            if content is None:
                return dict.fromkeys(wanted, 0.0)
            return {path: objects.score(objects.value_at(content, path), wanted[path], text_metric) for path in wanted}

        distance = 1.0
        if content is not None:
            distance = fmean(objects.edit_distance(objects.value_at(content, path), wanted[path]) for path in wanted)
        exact = scores(metrics.accuracy)
        measures = {
            "accuracy": Measure(fmean(exact.values())),
            EXACT_ROWS: Measure(float(min(exact.values()) == 1)),
            "edit_distance": Measure(distance),
        }
        by_field = exact
        if self.needs_judge:
            measures["judge"] = Measure(await judged(helpers["judge"], self.rubric, sample, prediction))
        elif self.metric != "accuracy":
            by_field = scores(metrics.BY_NAME[self.metric])
            measures[self.metric] = Measure(fmean(by_field.values()))
        return measures | {FIELD + objects.name_of(path): Measure(score) for path, score in by_field.items()}

    def baselines(self, samples: Sequence[Sample], helpers: Helpers) -> dict[str, list[Any]]:
        """Returns one object for all rows, with each field's commonest value."""
        counts: dict[objects.Path, Counter[str]] = {}
        for sample in samples:
            for path, value in objects.leaves(sample.target or {}).items():
                counts.setdefault(path, Counter())[json.dumps(value)] += 1
        commonest: dict[str, Any] = {}
        for path in sorted(counts, key=len):
            ((value_as_json, _),) = counts[path].most_common(1)
            objects.put(commonest, path, json.loads(value_as_json))
        return {"constant": [json.dumps(commonest, ensure_ascii=False)] * len(samples)}
