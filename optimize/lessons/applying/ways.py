"""Races the ways to apply the lessons that were kept. We use the simplest, unless another scores clearly higher."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from evaluate.data.sample import Sample, target_rows
from evaluate.results import scored
from optimize.learning.protocol import Problem
from optimize.lessons.applying.labelling import label_each_kind
from optimize.lessons.applying.summary import summarised
from optimize.lessons.finding.labels import LabelSet, held_out
from optimize.lessons.judging.trials import FIRST_LAP, Trials
from optimize.selection.leaderboard import PER_CALL, Candidate, Leaderboard, laps
from optimize.strategies.composed import Composed, lessons_in
from optimize.strategies.parts.labels import Classifier, Labeller
from optimize.strategies.parts.lessons import WAYS, Lessons, Way
from optimize.strategies.parts.rules import notes
from optimize.teacher.reflection import Reflection, token_count

_CACHED_FROM = 1024
"""Services cache a prompt's opening from so many tokens on. A local student caches the photo, so that stays first."""
_FIRST_HEAT = 12
_CLEARLY = 1.5
"""The standard deviations by which a way must trail on the first rows to be dropped there."""
_BY_LUCK = 0.15
"""How often a prompt that is no better than the frame may be offered for pasting in its place."""
_WORTH_A_PROXY = 0.02
"""The lead for which a way is preferred to the one prompt that can be pasted."""


@dataclass(slots=True)
class Ways:
    best: Candidate | None = None
    pasteable: Candidate | None = None
    """All the lessons in one prompt, where that beats the frame."""
    prompted: Candidate | None = None
    """Where the best has a classifier: the lessons as prompts alone, or the frame if none helps as one."""
    reflections: list[Reflection] = field(default_factory=list)


def apply_lessons(
    problem: Problem,
    leaderboard: Leaderboard,
    trials: Trials,
    part: Lessons,
    abilities: frozenset[str],
    most_calls: int,
) -> Ways:
    """First the way for the words and rules, and then on top of that, the way for each kind's labels."""
    ways = race_ways(problem, leaderboard, part, most_calls, trials.label_sets) if part.lessons else Ways()
    chosen = (lessons_in(ways.best.strategy) if ways.best else None) or Lessons(way="matching")
    if chosen.way == "prompt":  # a list of labels is for its own kind of request alone
        chosen = chosen.changed(way="matching")
    labelling = label_each_kind(trials, chosen, abilities)
    labellers = (*labelling.labellers, *_inherited_labellers(problem, labelling.part, trials.label_sets))
    is_about_fields = any(row.field for row in trials.rows)  # whose one prompt asks for them all at once
    if not is_about_fields and any(lesson.is_for_one_kind for lesson in labelling.in_words.lessons):
        ways.pasteable = _pasteable(leaderboard, trials, labelling.in_words) or ways.pasteable
    if not any(lesson.labels for lesson in labelling.part.lessons):
        return ways

    has_classifier = any(isinstance(labeller, Classifier) for labeller in labellers)
    name = "with a map to the labels" if labellers else "with the labels"
    if has_classifier:
        name = "with a classifier"
    best = _candidate(leaderboard, labelling.part, trials.label_sets, name, labellers)
    leaderboard.score([best], leaderboard.rows)
    if best in leaderboard.broken or leaderboard.leads_beyond_luck(leaderboard.framed, best):
        leaderboard.add([best], "behind the frame")
        return ways
    prompted = leaderboard.framed
    if labelling.in_words.lessons:
        prompted = _candidate(leaderboard, labelling.in_words, trials.label_sets, "as prompts alone")
    return Ways(best, ways.pasteable, prompted if has_classifier else None, ways.reflections)


def _inherited_labellers(problem: Problem, part: Lessons, label_sets: Sequence[LabelSet]) -> list[Labeller]:
    """Those of the starting experience, for the kinds of request that these rows do not have."""
    inherited = {lesson.id for lesson in part.lessons} - {one.lesson.id for one in label_sets}
    labellers = problem.start.parts_of(Labeller) if isinstance(problem.start, Composed) else []
    return [labeller for labeller in labellers if labeller.lesson in inherited]


def _pasteable(leaderboard: Leaderboard, trials: Trials, part: Lessons) -> Candidate | None:
    """For those who can only paste one prompt. It is never selected, since every request would get every list."""
    in_one_prompt = part.changed(way="prompt")
    rows = target_rows(trials.rows)
    evidence = trials.compare(Lessons(), in_one_prompt, rows, trials.calls_left() // 4)
    candidate = _candidate(leaderboard, in_one_prompt, trials.label_sets, "for all kinds in one prompt")
    leaderboard.score([candidate], rows[: evidence.counts.applied])
    return candidate if evidence.by_noise <= _BY_LUCK else None


def race_ways(
    problem: Problem, leaderboard: Leaderboard, part: Lessons, most_calls: int, label_sets: Sequence[LabelSet] = ()
) -> Ways:
    """`part` has the way in which its lessons were tested."""
    frame = leaderboard.framed
    rows = scored(leaderboard.rows, leaderboard.outcomes[frame])
    usable = {way: _candidate(leaderboard, part.changed(way=way), label_sets) for way in _usable(part, most_calls)}
    leaderboard.add(list(usable.values()))
    heat = [row for row in rows if leaderboard.is_target(row) and part.matching(row.instruction)]
    alive = _not_far_behind(leaderboard, list(usable.values()), heat[:FIRST_LAP])

    in_prompt = usable.get("prompt")
    if in_prompt and not _is_known_on_all_rows(leaderboard, in_prompt, alive, heat) and len(usable) > 1:
        alive = [one for one in alive if one is not in_prompt] or [usable[part.way]]
        in_prompt = None
    alive = _better_than_simpler_ways(leaderboard, alive, heat, part, in_prompt)
    leaderboard.add([one for one in usable.values() if one not in alive], "no better than a simpler way")
    leaderboard.score(alive, rows)

    ways = Ways()
    if in_prompt and (shorter := summarised(problem, leaderboard, in_prompt, ways.reflections)):
        alive = [shorter if one is in_prompt else one for one in alive]
        in_prompt = shorter
    ways.best = _simplest(leaderboard, [one for one in alive if one not in leaderboard.broken], in_prompt)
    if in_prompt and (in_prompt is ways.best or leaderboard.leads_beyond_luck(in_prompt, frame)):
        ways.pasteable = in_prompt
    return ways


def _usable(part: Lessons, most_calls: int) -> list[Way]:
    """The simplest first: one prompt, then the way that the lessons were tested in, and then the others."""
    has_meanings = any(lesson.is_a_meaning for lesson in part.lessons)
    is_for_one_kind = any(lesson.is_for_one_kind for lesson in part.lessons)
    usable: dict[Way, bool] = {
        "prompt": not is_for_one_kind,
        "matching": has_meanings,
        "rule": any(lesson.has_rule for lesson in part.lessons),
        "call": has_meanings and most_calls > 1,
    }
    usable[part.way] = has_meanings or is_for_one_kind
    return [way for way in dict.fromkeys(["prompt", part.way, *WAYS]) if usable[way]]


def _not_far_behind(leaderboard: Leaderboard, candidates: list[Candidate], rows: Sequence[Sample]) -> list[Candidate]:
    def survivors(alive: list[Candidate], so_far: Sequence[Sample]) -> list[Candidate]:
        leader = leaderboard.best(alive, PER_CALL)
        return [one for one in alive if not leaderboard.margin(leader, one, so_far, PER_CALL).exceeds(_CLEARLY)]

    alive, _ = laps(leaderboard, candidates, rows, survivors, first=_FIRST_HEAT)
    return alive


def _is_known_on_all_rows(
    leaderboard: Leaderboard, in_prompt: Candidate, alive: Sequence[Candidate], heat: Sequence[Sample]
) -> bool:
    """The one prompt changes every request, so it has to be scored on all rows, if it is worth that."""
    frame = leaderboard.framed
    if in_prompt not in alive and not leaderboard.margin(in_prompt, frame, heat).exceeds(_CLEARLY):
        return False
    rows = scored(leaderboard.rows, leaderboard.outcomes[frame])
    return len(leaderboard.score([in_prompt], rows)) == len(rows)


def _better_than_simpler_ways(
    leaderboard: Leaderboard, alive: list[Candidate], heat: Sequence[Sample], part: Lessons, in_prompt: Candidate | None
) -> list[Candidate]:
    """Those that are worth all the rows. None has to beat the one prompt if that harms a request without a lesson."""
    does_harm = False
    if in_prompt:
        ours = leaderboard.outcomes[in_prompt]
        theirs = leaderboard.outcomes[leaderboard.framed]
        metric = leaderboard.evaluator.task.metric
        plain = [row.id for row in scored(leaderboard.rows, ours, theirs) if not part.settles(row.instruction)]
        does_harm = any(ours[name].measures[metric].value < theirs[name].measures[metric].value for name in plain)
    better = []
    for place, candidate in enumerate(alive):
        simpler = [other for other in alive[:place] if not (other is in_prompt and does_harm)]
        if all(leaderboard.margin(candidate, other, heat).exceeds(0) for other in simpler):
            better.append(candidate)
    return better


def _simplest(leaderboard: Leaderboard, alive: Sequence[Candidate], in_prompt: Candidate | None) -> Candidate | None:
    """None if even the best is behind the frame, unless a person has pinned one of its lessons."""
    if not alive:
        return None
    best, *others = alive
    for candidate in others:
        lead = leaderboard.margin(candidate, best, leaderboard.rows, PER_CALL).value
        if (best is in_prompt and lead > _WORTH_A_PROXY) or leaderboard.leads_beyond_luck(candidate, best, PER_CALL):
            best = candidate
    has_pinned = (lessons_in(best.strategy) or Lessons()).has_pinned
    if leaderboard.leads_beyond_luck(leaderboard.framed, best) and not has_pinned:
        leaderboard.add([best], "behind the frame")
        return None
    return best


def _candidate(
    leaderboard: Leaderboard,
    part: Lessons,
    label_sets: Sequence[LabelSet],
    name: str = "",
    labellers: Sequence[Labeller] = (),
) -> Candidate:
    shared = part.lessons if part.way == "prompt" else [one for one in part.lessons if one.labels][:1]
    is_hosted = not leaderboard.evaluator.student.info().abilities.continuations
    if is_hosted and token_count(notes(shared)) >= _CACHED_FROM:
        part = part.changed(before_photos=True)
    strategy = Composed(prompt=leaderboard.framed.strategy.prompt, parts=(held_out(part, label_sets), *labellers))
    return Candidate(f"lessons, {name or WAYS[part.way]}", "lessons", strategy)
