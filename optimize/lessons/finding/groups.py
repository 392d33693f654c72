"""Groups the training rows that the student still gets wrong: by comment, field, confused labels or word."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from evaluate.data.comments import comment_of, has_only_a_comment
from evaluate.data.corrections import CORRECTION
from evaluate.data.sample import Sample
from evaluate.kinds import photo_count
from evaluate.results import RIGHT, Outcomes, scored
from evaluate.words import has_phrase
from optimize.lessons.finding.cues import Cues
from optimize.lessons.finding.labels import LabelSet
from optimize.lessons.judging.trials import Draft, Trials
from optimize.strategies.parts.few_shot import is_follow_up
from optimize.strategies.parts.lessons import Lesson
from optimize.strategies.parts.rules import form_of

MOST_SHOWN = 4
"""The rows of one round."""
_MOST_SHOWN_GUIDED = 3
"""A small teacher gets several calls for each row."""
_TEST_PHOTOS = 2
"""No lesson is proven on fewer, so a word is worth a round only if so many of its photos stay unseen."""
_ODD_GROUPS = 2
"""Rows with nothing in common get so many groups a round. They may show a lesson that always applies."""


@dataclass(frozen=True, slots=True)
class ErrorGroup:
    rows: tuple[Sample, ...]
    """Those to show the teacher."""
    outcomes: Outcomes
    """What the student answered, with the lessons so far."""
    cue: str = ""
    """The word that the requests share, in a group by word."""
    label_set: LabelSet | None = None
    """The labels of their kind, in a group by labels."""
    confused: tuple[str, ...] = ()
    """The two labels. Empty where the student's answers are not among the labels at all."""

    field: str = ""
    """The field that the student gets wrong, in a group by field."""

    comment: str = ""
    """The first of the comments, in a group of rows whose comments ask for the same."""

    @property
    def kind(self) -> Lesson | None:
        """A lesson that applies to just the requests of this kind, unless the group is one by word."""
        if self.field:
            return Lesson(id=f"field-{self.field}", text=self.field, requests=(self.field,))
        return self.label_set.lesson if self.label_set else None

    @property
    def subject(self) -> str:
        if self.label_set:
            return " or ".join(self.confused) or self.label_set.name
        return self.field or self.comment or self.cue


def stands_alone(row: Sample) -> bool:
    """What a follow-up leaves out is in its earlier turns, which no rule can supply."""
    return CORRECTION in row.extra or not is_follow_up(row.history)


class Errors:
    """The teacher sees only training rows that are not private, and each of them once."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self.train = [row for row in trials.rows if row.split == "train" and trials.is_target(row) and not row.private]
        self._label_sets = {name: one for one in trials.label_sets for name in one.labels}
        """By row id."""
        self._shown: list[Sample] = []
        self._asked: set[str] = set()
        """The words that have had a round."""

    def forget(self) -> None:
        """For a teacher that has to be asked again, in another form."""
        self._shown.clear()
        self._asked.clear()

    def has_fixed_instruction(self, row: Sample) -> bool:
        if row.field:
            return True
        return row.id in self._label_sets and self._label_sets[row.id].is_one_instruction

    def grouped(
        self, lessons: Sequence[Draft], cues: Cues, themes: Mapping[str, str], is_guided: bool
    ) -> list[ErrorGroup]:
        """The largest group of each sort comes first. A guided teacher can only put shorthand into plain words.

        `themes` has, for each comment, the first that asks for the same.
        """
        trials = self._trials
        rows = _without(self.train, self._shown)
        if is_guided:
            rows = [row for row in rows if self._is_shorthand(row, cues) or comment_of(row)]
        # Under a small budget, most of the calls are kept for testing what the teacher writes.
        unasked = [row for row in rows if self.has_fixed_instruction(row)][max(0, trials.calls_left() // 3) :]
        rows = _without(rows, unasked)
        (outcomes,) = trials.score([(trials.part(lessons), rows)])
        rows = scored(rows, outcomes)
        wrong = [row for row in rows if not trials.is_right(outcomes[row.id])]

        groups = _by_comment(wrong, outcomes, themes)
        in_a_group = {group.comment for group in groups}
        # A row without a reference has nothing to teach but its comment.
        wrong = [row for row in wrong if themes.get(comment_of(row)) not in in_a_group and not has_only_a_comment(row)]
        if is_guided:
            wrong = [row for row in wrong if self._is_shorthand(row, cues)]
        by_field = [row for row in wrong if row.field and row.id not in self._label_sets]
        wrong = _without(wrong, by_field)
        by_labels = [] if is_guided else [row for row in wrong if self._is_about_labels(row, outcomes, cues)]
        others = [row for row in _without(wrong, by_labels) if not _is_explained(row, lessons)]
        groups += _by_field(by_field, outcomes)
        groups += self._by_labels(by_labels, rows, outcomes)
        groups += self._by_word(others, outcomes, cues, _MOST_SHOWN_GUIDED if is_guided else MOST_SHOWN)
        if not is_guided:
            odd = [row for row in others if row.id not in cues.by_row or self._is_rare(cues.by_row[row.id])]
            batches = [tuple(odd[first : first + MOST_SHOWN]) for first in range(0, len(odd), MOST_SHOWN)]
            groups += [ErrorGroup(batch, outcomes) for batch in batches[:_ODD_GROUPS]]
        return groups

    def note_shown(self, groups: Sequence[ErrorGroup]) -> None:
        self._shown += [row for group in groups for row in group.rows]
        self._asked.update(group.cue for group in groups)

    def _is_shorthand(self, row: Sample, cues: Cues) -> bool:
        if row.id not in cues.by_row or self.has_fixed_instruction(row) or not (stands_alone(row) and row.target):
            return False
        return form_of(row.instruction, cues.by_row[row.id], self._trials.blank.filler) is not None

    def _is_about_labels(self, row: Sample, outcomes: Outcomes, cues: Cues) -> bool:
        """Where the requests vary, the student may have misread a word, so that has its round first."""
        if self.has_fixed_instruction(row):
            return True
        if row.id not in self._label_sets or self._label_given(row, outcomes) is None:
            return False
        return not self._label_sets[row.id].may_be_shorthand or cues.by_row.get(row.id) in self._asked

    def _label_given(self, row: Sample, outcomes: Outcomes) -> str | None:
        answer = self._trials.evaluator.task.answer_in(outcomes[row.id].prediction)
        return self._label_sets[row.id].named(answer)

    def _by_labels(self, wrong: Sequence[Sample], answered: Sequence[Sample], outcomes: Outcomes) -> list[ErrorGroup]:
        """A pair has to be confused on two photos. Its group has rows of both labels, and the wrong ones first."""
        confusions: dict[tuple[str, tuple[str, ...]], list[Sample]] = {}
        for row in wrong:
            label_set = self._label_sets[row.id]
            given = self._label_given(row, outcomes)
            pair = tuple(sorted({label_set.labels[row.id], given})) if given else ()
            confusions.setdefault((label_set.lesson.id, pair), []).append(row)

        groups = []
        right = [row for row in answered if self._trials.is_right(outcomes[row.id])]
        for (_, pair), rows in sorted(confusions.items(), key=lambda confusion: -len(confusion[1])):
            if photo_count(rows) < 2:
                continue
            label_set = self._label_sets[rows[0].id]
            shown = [] if pair else rows[:MOST_SHOWN]
            for label in pair:
                with_label = [row for row in (*rows, *right) if label_set.labels.get(row.id) == label]
                shown += with_label[: MOST_SHOWN // 2]
            right = _without(right, shown)
            groups.append(ErrorGroup(tuple(shown), outcomes, label_set=label_set, confused=pair))
        return groups

    def _by_word(self, wrong: Sequence[Sample], outcomes: Outcomes, cues: Cues, most: int) -> list[ErrorGroup]:
        """The teacher sees up to a third of a word's photos, so that the others can test its lesson."""
        by_cue: dict[str, list[Sample]] = {}
        for row in wrong:
            if row.id in cues.by_row:
                by_cue.setdefault(cues.by_row[row.id], []).append(row)
        groups = []
        for cue, rows in sorted(by_cue.items(), key=lambda group: -len(group[1])):
            if not self._is_rare(cue):
                shown = rows[: min(most, self._unseen_photos(cue) // 3)]
                groups.append(ErrorGroup(tuple(shown), outcomes, cue=cue))
        return groups

    def _is_rare(self, cue: str) -> bool:
        return self._unseen_photos(cue) <= _TEST_PHOTOS

    def _unseen_photos(self, cue: str) -> int:
        photos = {row.group for row in self._trials.rows if has_phrase(row.instruction, cue)}
        return len(photos - {row.group for row in self._shown if has_phrase(row.instruction, cue)})


def _by_comment(wrong: Sequence[Sample], outcomes: Outcomes, themes: Mapping[str, str]) -> list[ErrorGroup]:
    """The same has to be asked for on two photos. The teacher sees up to half of them, and the others test it."""
    by_theme: dict[str, list[Sample]] = {}
    for row in wrong:
        if comment_of(row) in themes:
            by_theme.setdefault(themes[comment_of(row)], []).append(row)
    groups = []
    for theme, rows in sorted(by_theme.items(), key=lambda group: -len(group[1])):
        if photo_count(rows) >= 2:
            groups.append(ErrorGroup(tuple(rows[: min(MOST_SHOWN, len(rows) // 2)]), outcomes, comment=theme))
    return groups


def _by_field(wrong: Sequence[Sample], outcomes: Outcomes) -> list[ErrorGroup]:
    """A field has to be wrong on two photos. The teacher sees up to half of them, and the others test its lessons."""
    by_name: dict[str, list[Sample]] = {}
    for row in wrong:
        by_name.setdefault(row.field, []).append(row)
    groups = []
    for name, rows in sorted(by_name.items(), key=lambda group: -len(group[1])):
        if photo_count(rows) >= 2:
            shown = rows[: min(MOST_SHOWN, max(2, len(rows) // 2))]
            groups.append(ErrorGroup(tuple(shown), outcomes, field=name))
    return groups


def _without(rows: Sequence[Sample], unwanted: Sequence[Sample]) -> list[Sample]:
    names = {row.id for row in unwanted}
    return [row for row in rows if row.id not in names]


def _is_explained(row: Sample, lessons: Sequence[Draft]) -> bool:
    """Whether a word of the request has a lesson that helps, and that gets most of its rows right."""
    meanings = [draft for draft in lessons if draft.lesson.is_a_meaning and draft.lesson.phrase_in(row.instruction)]
    return any(draft.status == "helps" and draft.evidence.right_after >= RIGHT for draft in meanings)
