"""Merges the lessons of one prompt into fewer words, where they are past their budget and the scores hold."""

from collections.abc import Sequence
from dataclasses import replace

from evaluate.models.lockstep import run
from evaluate.results import scored
from optimize.learning.protocol import Problem
from optimize.lessons.drafting.edits import joined, merge
from optimize.selection.leaderboard import Candidate, Leaderboard
from optimize.strategies.composed import lessons_in
from optimize.strategies.parts.lessons import WAYS, Lesson, Lessons
from optimize.strategies.parts.rules import notes
from optimize.teacher.reflection import Reflection, token_count

_MOST_LOSS = 0.01


def summarised(problem: Problem, leaderboard: Leaderboard, whole: Candidate, log: list[Reflection]) -> Candidate | None:
    """The shorter candidate, or None. The attempt is added to the `log`."""
    params = problem.params
    teacher = params.teacher(problem.teacher)
    part = lessons_in(whole.strategy) or Lessons()
    before = notes(part.lessons)
    if token_count(before) <= teacher.max_tokens or not (teacher.summarises and params.reflects):
        return None

    rejected: list[tuple[str, str]] = []
    pinned = [lesson for lesson in part.lessons if lesson.review == "pinned"]
    others = [lesson for lesson in part.lessons if lesson not in pinned]
    if teacher.is_guided:
        merged = pinned + _synonyms_joined(others)
    else:
        merged = pinned + run(merge(teacher, others, params.seed, rejected))
    after = notes(merged)
    strategy = whole.strategy.changed(parts=(part.changed(lessons=tuple(merged)),))
    shorter = Candidate(f"lessons, summarised, {WAYS[part.way]}", "lessons", strategy)
    objection = "not shorter" if token_count(after) >= token_count(before) else _objection(leaderboard, whole, shorter)

    logged = Reflection(params.seed, params.rounds + 1, "", "", before, after, "accepted", tuple(rejected))
    if not objection:
        log.append(replace(logged, before_summary=before))
        return shorter
    leaderboard.add([shorter], objection)
    rejected.append((f"summary: {objection}", after))
    log.append(replace(logged, after=before, status="rejected", rejected=tuple(rejected)))
    return None


def _objection(leaderboard: Leaderboard, whole: Candidate, shorter: Candidate) -> str:
    rows = scored(leaderboard.rows, leaderboard.outcomes[whole])
    if len(leaderboard.score([shorter], rows)) < len(rows):
        return "the budget ran out"
    loss = leaderboard.margin(whole, shorter, rows)
    if loss.value > _MOST_LOSS or loss.exceeds(1) or shorter in leaderboard.broken:
        return "the scores do not hold"
    return ""


def _synonyms_joined(lessons: Sequence[Lesson]) -> list[Lesson]:
    """For a small teacher, whose summary would lose the meanings: one lesson for the words with the same wording."""
    alike: dict[str, list[Lesson]] = {}
    for lesson in lessons:
        alike.setdefault(lesson.wording or lesson.id, []).append(lesson)
    merged = []
    for first, *others in alike.values():
        also = "".join(f' So does "{phrase}".' for one in others for phrase in one.when[:1])
        merged.append(joined([first, *others], first.text + also))
    return merged
