"""Tells the user what a run is about to do: its rows, and the calls of each model."""

from pathlib import Path

from pipelines.evaluation.inputs import Inputs
from pipelines.report.plan import JUDGE_REPLY_TOKENS, Load, show_plan

_STUDENT_REPLY_TOKENS = 64
"""A guess between a short answer and a step of reasoning."""
_TEACHER_REPLY_TOKENS = 300
"""A guess for one reflection in the paper's loop."""


def most_calls(inputs: Inputs) -> int:
    """Returns the most calls that the first model gets. Where only files are scored, that model is the judge."""
    settings = inputs.settings
    task = inputs.task
    per_row = sum(task.most_calls(strategy.max_calls) for strategy in inputs.strategies.values())
    per_row += settings.seeds * len(settings.arms) * task.most_calls(2)  # a rewrite, and the answer
    if "direct" in inputs.strategies:  # each experience's frame is then scored too
        per_row += len(inputs.sources.experiences) * task.most_calls(1)
    if not per_row:
        per_row = len(inputs.predictions) + 1  # each file, and the commonest answer
    return len(inputs.rows) * per_row


def show_forecast(inputs: Inputs, folder: Path) -> None:
    facts = {"rows": str(len(inputs.rows)), "output": str(folder)}
    if unscored := sum(not inputs.task.can_score(row) for row in inputs.rows):
        facts["rows"] += f", of which {unscored} have no answer and get no score"
    show_plan(inputs.settings, inputs.task, facts, inputs.models, _loads(inputs))


def _loads(inputs: Inputs) -> dict[str, Load]:
    settings = inputs.settings
    rows = inputs.rows
    calls = most_calls(inputs)
    fewest_calls = len(rows) * len(inputs.strategies)
    rounds = settings.seeds * sum(arm.rounds for arm in settings.arms.values())
    loads = {
        "others": Load(calls, rows, _STUDENT_REPLY_TOKENS, likely=(fewest_calls + calls) // 2),
        "teacher": Load(settings.reflection.most_calls(rounds), inputs.train, _TEACHER_REPLY_TOKENS),
    }
    if inputs.task.needs_judge:
        for_entries = max(calls, len(rows) * len(inputs.predictions))
        for_checks = 2 * len(rows)  # the commonest answer, and the check against the labels
        loads["judge"] = Load(for_entries + for_checks, rows, JUDGE_REPLY_TOKENS)
    return loads
