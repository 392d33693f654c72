"""Tells the user what a run is about to do: its rows, and the calls of each model."""

import logging
import math
from pathlib import Path

from evaluate.data.corrections import is_corrected
from evaluate.data.sample import target_rows
from evaluate.models.endpoint import Endpoint
from evaluate.statistics import MIN_GROUPS
from evaluate.tasks.protocol import Task
from optimize.learning.protocol import Plan
from optimize.learning.search import Search
from optimize.lessons.finding.groups import MOST_SHOWN
from optimize.lessons.finding.logs import TURNS_A_CALL
from optimize.selection.leaderboard import FIRST_ROWS
from optimize.strategies.protocol import DISAMBIGUATOR
from optimize.teacher.reflection import token_count
from pipelines.optimization.inputs import Inputs
from pipelines.optimization.schedule import Schedule
from pipelines.report.plan import JUDGE_REPLY_TOKENS, Load, show_plan

log = logging.getLogger("pipelines")
_ADDED_TOKENS = 30
"""About what lessons and examples add to the student's usual prompt."""
_TEACHER_PROMPT_TOKENS = 700
"""About the length of the teacher's instructions."""
_TEACHER_REPLY_TOKENS = 600
"""About the length of the teacher's longest replies."""


def show_forecast(inputs: Inputs, schedule: Schedule, unread_turns: int, folder: Path) -> None:
    """`unread_turns` is how many turns of a log the teacher has yet to read."""
    facts = _splits(schedule.plan) | _further_facts(inputs, schedule, unread_turns) | {"output": str(folder)}
    show_plan(inputs.settings, inputs.task, facts, inputs.models, _loads(inputs, schedule, unread_turns))
    test_groups = len({row.group for row in target_rows(schedule.plan.splits["test"])})
    if test_groups < MIN_GROUPS:
        message = "A verdict needs %d test photos or groups, not %d. %s"
        log.warning(message, MIN_GROUPS, test_groups, inputs.task.more_groups)


def _splits(plan: Plan) -> dict[str, str]:
    facts = {}
    for name, rows in plan.splits.items():
        vague = sum(row.ambiguous for row in rows)
        groups = len({row.group for row in rows})
        facts[name] = f"{len(rows)} rows, {vague} vague, in {groups} groups"
    facts["test"] += f"; {plan.test_calls:,} student calls are kept for them"
    return facts


def _further_facts(inputs: Inputs, schedule: Schedule, unread_turns: int) -> dict[str, str]:
    facts = {}
    corrected = sum(is_corrected(row) for row in schedule.rows)
    if unread_turns:
        facts["corrections"] = f"the teacher reads {unread_turns:,} turns; these rows allow for all being such"
    elif corrected:
        facts["corrections"] = f"{corrected} requests that a user corrected are rows of their own"
    if inputs.params.lessons:
        facts["lessons"] = f"{len(inputs.params.lessons)} of your own, to be tested"
    unscored = sum(not inputs.task.can_score(row) and row.id not in schedule.by_agreement for row in schedule.rows)
    if unscored:
        facts["no answer"] = f"{unscored} more rows, which are not scored; learning uses them where it needs none"
    if inputs.start:
        facts["to beat"] = f"{inputs.start.source.candidate or 'the experience'}; no row that it has seen is tested"
    if inputs.params.abstention:
        facts["declining"] = inputs.params.abstention.in_words()
    return facts


def _loads(inputs: Inputs, schedule: Schedule, unread_turns: int) -> dict[str, Load]:
    plan = schedule.plan
    prompt = inputs.params.prompt
    text_tokens = token_count(prompt.system + prompt.template) + _ADDED_TOKENS
    loads = {
        "others": Load(plan.student_calls, schedule.rows, likely=plan.likely_calls, text_tokens=text_tokens),
        "teacher": _teacher_load(inputs, plan, unread_turns, text_tokens),
    }
    if DISAMBIGUATOR in inputs.models:
        loads[DISAMBIGUATOR] = _disambiguator_load(inputs.task, plan)
    if inputs.task.needs_judge:
        loads["judge"] = Load(plan.student_calls, schedule.rows, JUDGE_REPLY_TOKENS, likely=plan.likely_calls // 2)
    return loads


def _teacher_load(inputs: Inputs, plan: Plan, unread_turns: int, student_text_tokens: int) -> Load:
    teaching = inputs.params.teaching
    reading_calls = math.ceil(unread_turns / TURNS_A_CALL)
    calls = plan.needs.teacher + reading_calls * teaching.attempts
    if inputs.settings.budget.teacher_calls is not None:
        calls = min(calls, inputs.settings.budget.teacher_calls)
    # A guided teacher gets many more calls than `likely_teacher`, and they are short.
    writes_edits = isinstance(inputs.models.get("teacher"), Endpoint) and teaching.form != "guided"
    return Load(
        calls,
        rows=[row for row in target_rows(plan.splits["train"]) if not row.private],
        reply_tokens=_TEACHER_REPLY_TOKENS,
        likely=plan.needs.likely_teacher + reading_calls if writes_edits else None,
        text_tokens=student_text_tokens + _TEACHER_PROMPT_TOKENS,
        rows_per_call=MOST_SHOWN if isinstance(inputs.method, Search) else 1,
    )


def _disambiguator_load(task: Task, plan: Plan) -> Load:
    """It rewrites each row once, and the first few rows again with a second set of examples."""
    rows = [row for split in plan.splits.values() for row in split]
    calls = sum(len(task.wordings(row)) for row in rows + rows[:FIRST_ROWS])
    return Load(calls, rows)
