"""Races the ways to apply the lessons, and has them summarised where they all go into the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from evaluate.data.sample import Sample
from evaluate.models.lockstep import run
from evaluate.results import scored
from optimize.learning.protocol import Problem
from optimize.lessons.trials import Tested
from optimize.selection.leaderboard import PER_CALL, Candidate, Leaderboard
from optimize.selection.racing import laps
from optimize.strategies.composed import Composed, lessons_in, lessons_of
from optimize.strategies.direct import Plain
from optimize.strategies.parts.lessons import WAYS, Lesson, Lessons, notes
from optimize.teacher.checks import token_count
from optimize.teacher.edits import joined, merge
from optimize.teacher.reflection import Reflection

_HEAT_ROWS = 12
_FOR_A_SMALL_STUDENT = ("prompt", "rule", "matching", "call")
"""Its lessons have passed their tests as rules."""
_EQUAL = 0.02
_CLEARLY = 1.5
"""The standard deviations by which a way must trail on the first rows to be dropped there."""


@dataclass(frozen=True, slots=True)
class Ways:
    best: Candidate | None
    pasteable: Candidate | None
    """All the lessons in one prompt, where that beats the frame."""
    reflections: list[Reflection]


def race_ways(problem: Problem, leaderboard: Leaderboard, part: Lessons, most_calls: int) -> Ways:
    """A way wins over a preferred one by more than luck, or over the one that changes every request by two points."""
    frame, has_cues = leaderboard.framed, any(lesson.when for lesson in part.lessons)
    has_rules = any(one.has_rule for one in part.lessons)
    usable = {"matching": has_cues, "rule": has_rules, "call": has_cues and most_calls > 1}
    order = _FOR_A_SMALL_STUDENT if problem.evaluator.student.info().small else WAYS
    ways = [_candidate(frame, part.changed(way=way)) for way in order if usable.get(way, True)]
    rows = scored(leaderboard.rows, leaderboard.outcomes[frame])
    heat = [row for row in rows if leaderboard.is_target(row) and part.matching(row.instruction)]

    def close_behind(alive: list[Candidate], so_far: Sequence[Sample]) -> list[Candidate]:
        leader = leaderboard.best(alive, PER_CALL)
        return [one for one in alive if not leaderboard.margin(leader, one, so_far, PER_CALL).exceeds(_CLEARLY)]

    leaderboard.add(ways)
    alive, _ = laps(leaderboard, ways, heat[: 4 * _HEAT_ROWS], close_behind, first=_HEAT_ROWS)
    in_prompt, reflections = ways[0], list[Reflection]()
    may_be_pasted = in_prompt in alive or leaderboard.margin(in_prompt, frame, heat).exceeds(_CLEARLY)
    if may_be_pasted and len(leaderboard.score([in_prompt], rows)) < len(rows) and has_cues:
        # It changes every request, and the budget has not shown what that does.
        alive, may_be_pasted = [one for one in alive if one is not in_prompt] or ways[1:2], False
    # The others leave plain requests alone. So one is worth more rows where it leads, or where a simpler way does harm.
    ours, theirs, metric = leaderboard.outcomes[in_prompt], leaderboard.outcomes[frame], problem.evaluator.task.metric
    plain = [row.id for row in scored(rows, ours) if not part.settles(row.instruction)]
    does_harm = any(ours[name].measures[metric] < theirs[name].measures[metric] for name in plain)
    harmless = [one for one in alive if not (one is in_prompt and does_harm)]
    simpler = {one: [other for other in alive[:at] if other in harmless] for at, one in enumerate(alive)}
    alive = [one for one in alive if all(leaderboard.margin(one, other, heat).exceeds(0) for other in simpler[one])]
    leaderboard.add([one for one in ways if one not in alive], "no better than a simpler way")
    leaderboard.score(alive, rows)
    if may_be_pasted and (summary := _summarised(problem, leaderboard, in_prompt, reflections)):
        alive, in_prompt = [summary if one is in_prompt else one for one in alive], summary
    alive = [one for one in alive if one not in leaderboard.broken]
    best = next(iter(alive), None)
    for one in alive[1:]:
        is_ahead = best is in_prompt and leaderboard.margin(one, in_prompt, rows, PER_CALL).value > _EQUAL
        if best and (is_ahead or leaderboard.leads_beyond_luck(one, best, PER_CALL)):
            best = one
    if best and leaderboard.leads_beyond_luck(frame, best):
        leaderboard.add([best], "behind the frame")
        best = None
    beats_frame = may_be_pasted and (in_prompt is best or leaderboard.leads_beyond_luck(in_prompt, frame))
    return Ways(best, in_prompt if beats_frame else None, reflections)


def _candidate(frame: Candidate, part: Lessons, more: str = "") -> Candidate:
    strategy = Composed(prompt=frame.strategy.prompt, parts=(part,))
    return Candidate(f"lessons, {more}{WAYS[part.way]}", "lessons", strategy)


def _summarised(
    problem: Problem, leaderboard: Leaderboard, whole: Candidate, log: list[Reflection]
) -> Candidate | None:
    """The same in fewer words, if the lessons are past their budget and the scores hold."""
    params, part = problem.params, lessons_in(whole.strategy) or Lessons()
    teacher, before = params.teacher(problem.teacher), notes(part.lessons)
    if token_count(before) <= teacher.max_tokens or not (teacher.summarises and params.reflects):
        return None
    rejected: list[tuple[str, str]] = []
    merged = _synonyms_joined(part.lessons) if teacher.is_guided else None
    merged = merged or run(merge(teacher, part.lessons, params.seed, rejected))
    shorter = _candidate(leaderboard.framed, part.changed(lessons=tuple(merged)), "summarised, ")
    after, rows = notes(merged), scored(leaderboard.rows, leaderboard.outcomes[whole])
    if token_count(after) >= token_count(before):
        reason = "summary: not shorter"
    elif len(leaderboard.score([shorter], rows)) < len(rows):
        reason = "summary: the budget ran out"
    else:
        loss = leaderboard.margin(whole, shorter, rows)
        holds = loss.value <= 0.01 and not loss.exceeds(1) and shorter not in leaderboard.broken
        reason = "" if holds else "summary: the scores do not hold"
    logged = Reflection(params.seed, params.rounds + 1, "", "", before, after, "accepted", tuple(rejected))
    if reason:
        leaderboard.add([shorter], reason.removeprefix("summary: "))
        logged = replace(logged, after=before, status="rejected", rejected=(*rejected, (reason, after)))
    log.append(replace(logged, before_summary=None if reason else before))
    return None if reason else shorter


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


def lesson_summary(tested: Sequence[Tested], selected: Plain, start: Plain | None) -> list[dict[str, Any]]:
    """For summary.json: every lesson that was tried, the frozen ones first, and what changed since `start`."""
    frozen, old = ({one.id: one for one in lessons_of(strategy)} for strategy in (selected, start))
    known = {(one.lesson.id, one.lesson.text): one for one in tested}
    entries, ids = [], set[str]()
    for key in dict.fromkeys([*((one.id, one.text) for one in frozen.values()), *known]):
        found, is_frozen = known.get(key), key[0] in frozen and frozen[key[0]].text == key[1]
        lesson, status = (found.lesson, found.status) if found else (frozen[key[0]], "helps")
        if found and found.kept and not is_frozen and any(set(lesson.when) & set(one.when) for one in frozen.values()):
            status = "replaced" if selected == start else "merged"
        entry: dict[str, Any] = lesson.model_dump(mode="json") | {"frozen": is_frozen, "status": status}
        if start and is_frozen:
            same = lesson.id in old and (old[lesson.id].text, old[lesson.id].wording) == (lesson.text, lesson.wording)
            entry["change"] = "kept" if same else "changed" if lesson.id in old else "added"
        elif lesson.id in old and lesson.id not in frozen and old[lesson.id].text == lesson.text:
            entry["change"] = "dropped"
        entry["id"] = next(name for n in range(len(ids) + 1) if (name := lesson.id + f"~{n}" * bool(n)) not in ids)
        ids.add(entry["id"])
        entries.append(entry)
    return entries
