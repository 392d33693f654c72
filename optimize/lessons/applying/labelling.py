"""Finds, for each kind of request, how the student best gives its labels: from a list, a map or a classifier.

We use the simplest way, unless another scores clearly higher. Each takes one call, and is scored on photos that it has
not learned from.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from evaluate.data.sample import Sample
from evaluate.kinds import MIN_PHOTOS, photo_count
from evaluate.models.protocol import Reply, Request
from evaluate.results import Outcomes, check_failures, compare, score_predictions, scored
from evaluate.statistics import noise_between_equals
from optimize.lessons.applying.fitting import Inputs, fit_classifier, fit_map
from optimize.lessons.finding.labels import LabelSet, held_out
from optimize.lessons.judging.evidence import Evidence, Scales
from optimize.lessons.judging.judge import FALSE_DISCOVERIES
from optimize.lessons.judging.trials import FIRST_LAP, Trials
from optimize.strategies.parts.labels import Classifier, Labeller, said
from optimize.strategies.parts.lessons import Lesson, Lessons
from optimize.strategies.parts.rules import notes

_WAYS = 3
"""A kind's best way is the best of so many, which makes luck that much likelier."""


@dataclass(frozen=True, slots=True)
class LabelWay:
    """One way to apply the labels of one kind, with what it answers."""

    lesson: Lesson
    labeller: Labeller | None
    outcomes: Outcomes


@dataclass(frozen=True, slots=True)
class Labelling:
    part: Lessons
    labellers: tuple[Labeller, ...]
    in_words: Lessons
    """The same lessons for a prompt alone: with each list that helps by itself, and with no other."""


def label_each_kind(trials: Trials, part: Lessons, abilities: frozenset[str]) -> Labelling:
    """The lessons of `part`, with each kind's labels applied in the way that is best for it, if any helps."""
    labellers = []
    in_words = part
    for done, label_set in enumerate(trials.label_sets):
        its_share = trials.calls_left() // (len(trials.label_sets) - done)
        race = _Race(trials, part, label_set, its_share)
        best = race.best_way(abilities)
        evidence = race.evidence(best) if best else None
        if not (best and evidence and _helps(evidence, len(trials.label_sets))):
            continue
        part = _with(part, best.lesson.changed(evidence=evidence.counts))
        if best.labeller:
            labellers.append(best.labeller)
        if race.list_gains():
            in_words = _with(in_words, label_set.lesson)
    return Labelling(part, tuple(labellers), in_words)


def _helps(evidence: Evidence, kinds: int) -> bool:
    return _WAYS * evidence.chance(tries=kinds) <= FALSE_DISCOVERIES


def _with(part: Lessons, lesson: Lesson) -> Lessons:
    """Fixed instructions come first, since a request gets the first list that applies to it."""
    lessons = [*(one for one in part.lessons if one.id != lesson.id), lesson]
    return part.changed(lessons=tuple(sorted(lessons, key=lambda one: not (one.labels and one.requests))))


class _Race:
    """The ways for one kind of request."""

    def __init__(self, trials: Trials, part: Lessons, label_set: LabelSet, calls: int) -> None:
        self._trials = trials
        self._task = trials.evaluator.task
        self._label_set = label_set
        self._without = part.changed(lessons=tuple(one for one in part.lessons if one.id != label_set.lesson.id))
        self._listing = _with(part, label_set.lesson)
        rows = [row for row in trials.rows if row.id in label_set.labels]
        # A row takes up to two calls: one for the student's own answer, and one for a classifier.
        self._rows = rows[: max(0, calls // 2)]
        trials.ran_short |= len(self._rows) < len(rows)
        self._first = self._rows[:FIRST_LAP]
        self._is_balanced = self._task.metric == "macro_f1"

    def best_way(self, abilities: frozenset[str]) -> LabelWay | None:
        """The prompts race on the first rows. Unless a classifier is clearly ahead there, their best gets all rows."""
        if photo_count(self._rows) < MIN_PHOTOS:
            return None
        with_list = self._in_words(self._first, listed=True)
        in_words = self._simplest([*with_list, *self._in_words(self._first, listed=False)])
        classifier = self._classifier(abilities)
        classifiers = [classifier] if classifier and not self._only_guesses(classifier) else []
        if classifiers and self._leads(classifiers[0], in_words):
            return classifiers[0]
        ways = [way for way in self._in_words(self._rows, in_words.lesson.listed) if not self._only_guesses(way)]
        return self._simplest([*(ways or with_list[:1]), *classifiers])

    def _only_guesses(self, way: LabelWay) -> bool:
        """A map or a classifier can always give the commonest label. It has to know more, or it hides a fault."""
        if way.labeller is None:
            return False
        within_the_kind = Scales(self._task, self._rows, {})
        return _WAYS * within_the_kind.by_guessing(way.outcomes, self._rows) > FALSE_DISCOVERIES

    def evidence(self, way: LabelWay) -> Evidence:
        """Against the other lessons alone: on the first rows, and if those do not settle it, on all."""
        for rows in (self._first, self._rows):
            (before,) = self._trials.score([(self._without, rows)])
            evidence = self._trials.scales.weigh(before, way.outcomes, rows)
            if _helps(evidence, len(self._trials.label_sets)):
                break
        return evidence

    def list_gains(self) -> bool:
        before, after = self._trials.score([(self._without, self._first), (self._listing, self._first)])
        return self._trials.scales.weigh(before, after, self._first).gain > 0

    def _simplest(self, ways: Sequence[LabelWay]) -> LabelWay:
        best, *others = ways
        for way in others:
            if self._leads(way, best):
                best = way
        return best

    def _leads(self, way: LabelWay, other: LabelWay) -> bool:
        """By more than the standard deviation between two equal ways."""
        lead = compare(way.outcomes, other.outcomes, self._rows, self._task.metric)
        return lead is not None and lead.value > noise_between_equals(lead) + 1e-9

    def _in_words(self, rows: Sequence[Sample], listed: bool) -> list[LabelWay]:
        """The student's own answer to the list, if there is one, and its answer through a map."""
        lesson = self._label_set.lesson.changed(listed=listed)
        (outcomes,) = self._trials.score([(_with(self._without, lesson), rows)])
        rows = scored(rows, outcomes)
        answers = {row.id: self._task.answer_in(outcomes[row.id].prediction) for row in rows}
        field = getattr(self._task, "answer_field", None)
        label_map = fit_map(self._label_set, rows, answers, field, self._is_balanced)
        mapped = [label_map.without(row.group).meanings.get(said(answers[row.id]), answers[row.id]) for row in rows]
        by_map = LabelWay(lesson, label_map, self._measured(rows, mapped))
        return [LabelWay(lesson, None, outcomes), by_map] if listed else [by_map]

    def _classifier(self, abilities: frozenset[str]) -> LabelWay | None:
        """On the scores or on the features, whichever does better, and on both if that is clearly better still.

        It gives a label and nothing else, so it cannot answer for an application that wants a whole JSON reply.
        """
        needs_a_reply = getattr(self._task, "answer_field", None) or self._listing.way == "call"
        if "continuations" not in abilities or needs_a_reply:
            return None
        lesson = self._label_set.lesson
        sees = "features" in abilities and all(row.images for row in self._rows)
        blank = Classifier(lesson=lesson.id, scored=lesson.labels, sees=sees, labels=lesson.labels, weights="")
        replies = self._replies(blank)
        rows = [row for row in self._rows if row.id in replies]
        if photo_count(rows) < MIN_PHOTOS:
            return self._classifier(abilities - {"features"}) if sees and not replies else None

        def way(inputs: Inputs) -> LabelWay:
            classifier = fit_classifier(blank, inputs, self._label_set, rows, replies, self._is_balanced)
            labels = [classifier.without(row.group).decide(replies[row.id], lesson.labels).text for row in rows]
            return LabelWay(lesson, classifier, self._measured(rows, labels))

        by_scores = way(Inputs(scores=True, features=False))
        if not sees:
            return by_scores
        by_features = way(Inputs(scores=False, features=True))
        lead = compare(by_features.outcomes, by_scores.outcomes, rows, self._task.metric)
        by_one = by_features if lead and lead.value > 0 else by_scores
        return self._simplest([by_one, way(Inputs(scores=True, features=True))])

    def _replies(self, blank: Classifier) -> dict[str, Reply]:
        """By row id. A row whose call fails has none."""
        trials = self._trials
        rows = self._rows[: max(0, trials.calls_left())]
        part = held_out(self._listing, trials.label_sets)

        def request(row: Sample) -> Request:
            reading = part.without(row.group).read(row.instruction)
            prompt = trials.prompt.changed(template=notes(reading.told) + trials.prompt.template)
            plain = prompt.request(row.question, reading.wording)
            return replace(plain, continuations=blank.scored, features=blank.sees)

        results = trials.evaluator.student.complete([request(row) for row in rows]) if rows else []
        outages = [result for result in results if not isinstance(result, Reply) and result.retryable]
        check_failures(outages, len(rows), trials.evaluator.max_failed_share)
        replies = {row.id: result for row, result in zip(rows, results, strict=True) if isinstance(result, Reply)}
        return {name: reply for name, reply in replies.items() if len(reply.scores) == len(blank.scored)}

    def _measured(self, rows: Sequence[Sample], answers: Sequence[str]) -> Outcomes:
        replies = [self._task.as_reply(answer) for answer in answers]
        return score_predictions(self._task, rows, replies, self._trials.evaluator.helpers)
