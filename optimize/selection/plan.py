"""How many calls a run may make, and whether its rows and its budget suffice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evaluate.data.sample import SPLITS, Sample, target_rows
from evaluate.errors import UserError
from evaluate.tasks.protocol import Task
from optimize.learning.protocol import Hyperparameters, Method
from optimize.selection.leaderboard import MIN_ROWS
from optimize.strategies.protocol import Strategy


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
    method: Method,
    params: Hyperparameters,
    task: Task,
    samples: Sequence[Sample],
    budget: int | None,
    rivals: Sequence[Strategy] = (),
    start: Strategy | None = None,
    labelling_calls: int = 0,
) -> Plan:
    """`rivals` are the user's own strategies, and `start` is the incumbent. Labels are made before all else."""
    splits = {name: [sample for sample in samples if sample.split == name] for name in SPLITS}
    targets = target_rows(samples)
    for name in SPLITS:
        if not any(row.split == name for row in targets):
            raise UserError(
                f"The {name} split has no {'ambiguous rows' if targets[0].ambiguous else 'rows'}. Learning needs them "
                "on at least 3 photos or groups, and a verdict on about 40. Add rows, raise data.limit, "
                "or use data.split=all."
            )
    if params.rounds > (available := sum(row.split == "train" and not row.private for row in targets)):
        raise UserError(
            f"rounds={params.rounds} needs as many training rows for the teacher, and there are {available}. "
            f"Add rows, or set rounds={max(1, available)}."
        )
    needs = method.needs(params, splits["train"], splits["validation"])
    plain = task.most_calls(1)
    learned = needs.per_request if task.asks_once else min(2, needs.per_request)
    winner = task.most_calls(max([learned, *(rival.max_calls for rival in rivals)]))
    incumbent = task.most_calls(start.max_calls) if start else 0
    test_calls = len(splits["test"]) * (plain * (1 + bool(params.frames) + needs.pasteable) + winner + incumbent)
    least = test_calls + labelling_calls + plain * (1 + len(params.frames)) * min(MIN_ROWS, len(splits["validation"]))
    if budget is not None and budget < least:
        raise UserError(
            f"budget.student_calls={budget} is too small: testing takes up to {test_calls} calls, and choosing a "
            f"frame {least - test_calls}. Give at least {least}, or lower data.limit."
        )
    given = incumbent + sum(task.most_calls(rival.max_calls) for rival in rivals)
    wanted = labelling_calls + plain * needs.student + given * (len(splits["train"]) + len(splits["validation"]))
    learning_calls = min(wanted, (budget or math.inf) - test_calls)
    return Plan(splits, int(learning_calls), test_calls, needs.teacher)
