"""The plan before a run, and the one look at the test rows after it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from evaluate.data.sample import SPLITS, Sample, target_rows
from evaluate.errors import UserError
from evaluate.results import Outcomes
from evaluate.tasks.protocol import Task
from optimize.learning.paper import MIN_ROWS
from optimize.learning.protocol import Findings, Hyperparameters, Method
from optimize.scoring import Evaluator, score_within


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


def make_plan(
    method: Method, params: Hyperparameters, task: Task, samples: Sequence[Sample], budget: int | None
) -> Plan:
    splits = {name: [sample for sample in samples if sample.split == name] for name in SPLITS}
    targets = target_rows(samples)
    for name in SPLITS:
        if not any(row.split == name for row in targets):
            raise UserError(
                f"The {name} split has no {'ambiguous ' * targets[0].ambiguous}rows. Learning needs them on at least "
                "3 photos or groups, and a verdict on about 40. Add rows, raise data.limit, or use data.split=all."
            )
    if params.rounds > (available := sum(row.split == "train" and not row.private for row in targets)):
        raise UserError(
            f"rounds={params.rounds} needs as many training rows for the teacher, and there are {available}. "
            f"Add rows, or set rounds={max(1, available)}."
        )
    needs = method.needs(params, splits["train"], splits["validation"])
    plain = task.most_calls(1)
    winner = task.most_calls(needs.per_request if task.asks_once else min(2, needs.per_request))
    test_calls = len(splits["test"]) * (plain * (1 + bool(params.frames)) + winner)
    least = test_calls + plain * (1 + len(params.frames)) * min(MIN_ROWS, len(splits["validation"]))
    if budget is not None and budget < least:
        raise UserError(
            f"budget.student_calls={budget} is too small: testing takes up to {test_calls} calls, and choosing a "
            f"frame {least - test_calls}. Give at least {least}, or lower data.limit."
        )
    learning_calls = min(plain * needs.student, (budget or math.inf) - test_calls)
    return Plan(splits, int(learning_calls), test_calls, needs.teacher)


def score_test(
    evaluator: Evaluator, findings: Findings, test: Sequence[Sample], calls_left: Callable[[], float] | None = None
) -> tuple[dict[str, Outcomes], list[Sample]]:
    """The outcomes, and the rows that the caps left room for."""
    chosen = {
        "direct": findings.leaderboard.direct,
        "framed": findings.leaderboard.framed,
        "selected": findings.selected,
    }
    outcomes, rows = score_within([(evaluator, one.strategy) for one in chosen.values()], test, calls_left)
    return dict(zip(chosen, outcomes, strict=True)), rows
