"""The plan before a run, and the one look at the test rows after it."""

from collections.abc import Sequence
from dataclasses import dataclass

from evaluate.data.sample import SPLITS, Sample, target_rows
from evaluate.errors import UserError
from evaluate.results import Outcomes, check_failures
from optimize.learning.paper import MIN_ROWS
from optimize.learning.study import Findings, Method, Recipe
from optimize.scoring import Bench


@dataclass(frozen=True, slots=True)
class Plan:
    splits: dict[str, list[Sample]]
    learning_calls: int
    test_calls: int
    """Set aside first, so that no budget leaves a winner untested."""
    teacher_calls: int

    @property
    def student_calls(self) -> int:
        return self.learning_calls + self.test_calls


def make_plan(method: Method, recipe: Recipe, samples: Sequence[Sample], budget: int | None) -> Plan:
    splits = {name: [sample for sample in samples if sample.split == name] for name in SPLITS}
    targets = target_rows(samples)
    for name in SPLITS:
        if not any(row.split == name for row in targets):
            raise UserError(
                f"The {name} split has no {'ambiguous ' * targets[0].ambiguous}rows. Learning needs them on at least "
                "3 photos or groups, and a verdict on about 40. Add rows, raise data.limit, or use data.split=all."
            )
    if recipe.rounds > (available := sum(row.split == "train" for row in targets)):
        raise UserError(
            f"rounds={recipe.rounds} needs as many distinct training rows, and there are {available}. Lower it."
        )
    needs = method.needs(recipe, splits["train"], splits["validation"])
    test_calls = len(splits["test"]) * (1 + bool(recipe.frames) + needs.per_request)
    least = test_calls + (1 + len(recipe.frames)) * min(MIN_ROWS, len(splits["validation"]))
    if budget is not None and budget < least:
        raise UserError(
            f"budget.student_calls={budget} is too small: testing takes up to {test_calls} calls, and choosing a "
            f"frame {least - test_calls}. Give at least {least}, or lower data.limit."
        )
    learning_calls = needs.student if budget is None else min(needs.student, budget - test_calls)
    return Plan(splits, learning_calls, test_calls, needs.teacher)


def score_test(bench: Bench, findings: Findings, test: Sequence[Sample]) -> dict[str, Outcomes]:
    chosen = {"direct": findings.board.direct, "framed": findings.board.framed, "selected": findings.selected}
    outcomes = dict(zip(chosen, bench.score([c.strategy for c in chosen.values()], test), strict=True))
    for found in outcomes.values():
        check_failures([o.failure for o in found.values() if o.failure], len(test), bench.max_failed_share)
    return outcomes
