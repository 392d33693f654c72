"""Writes the lessons that take no teacher: the labels of each kind of request whose references repeat."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from evaluate.data.corrections import FROM_A_LOG
from evaluate.data.sample import Sample, target_rows
from evaluate.files import digest
from evaluate.kinds import ALL_BUT_ALWAYS, MIN_PHOTOS, Kind, kinds_of_request, photo_count, repeat, rows_by_word
from evaluate.tasks.protocol import Task
from evaluate.tasks.vqa.metrics import label_of
from evaluate.words import content_words, words
from optimize.strategies.parts.lessons import Lesson, Lessons
from optimize.strategies.parts.rules import listing

MOST_LABELS = 250
"""A longer list would cost more in every prompt than the photo does."""
_LONGER_BY = 1.5
"""A request may be so many times as long as the longest of its kind."""
_QUOTED_CHARACTERS = 60


@dataclass(frozen=True, slots=True)
class LabelSet:
    """The labels of one kind of request."""

    lesson: Lesson
    name: str
    """What its text calls such requests."""
    may_be_shorthand: bool
    """Whether its requests vary, and what their words mean may be all that the student lacks."""
    labels: dict[str, str]
    """By row id, the label of each row that it was written from, in the users' spelling."""
    only_on: dict[str, set[str]]
    """By photo, the labels that no other photo has."""

    @property
    def is_one_instruction(self) -> bool:
        """Whether all its requests are the same, so that the labels say all that there is to know about their words."""
        return len(self.lesson.requests) == 1

    def lesson_with(self, labels: Sequence[str]) -> Lesson:
        return self.lesson.changed(labels=tuple(labels), text=_text(self.name, labels))

    def named(self, answer: str) -> str | None:
        """The label that an answer spells, if any."""
        return next((label for label in self.lesson.labels if label_of(label) == label_of(answer)), None)


def label_lessons(task: Task, rows: Sequence[Sample], earlier: Sequence[Lesson] = ()) -> list[LabelSet]:
    """`rows` are those that may be quoted. A kind keeps the labels that it has in the `earlier` lessons.

    A list that a person has reviewed there is not written again. A log's corrections give none: they show only where
    the model was wrong, and may be one user's.
    """
    rows = [row for row in rows if task.reference(row) and FROM_A_LOG not in row.extra]
    if not (task.answers_in_text and task.asks_once and rows):
        return []
    answers = {row.id: label_of(task.reference(row)) for row in rows}

    def have_labels(some: Sequence[Sample]) -> bool:
        return 2 <= len({answers[row.id] for row in some}) <= MOST_LABELS and repeat(some, answers)

    kinds = kinds_of_request(target_rows(rows), answers, have_labels)
    found: list[LabelSet] = []
    free = list(rows)
    for kind in sorted(kinds, key=lambda kind: not kind.instruction):
        is_what_is_left = len(kinds) > 1 and not (kind.instruction or kind.word)
        if is_what_is_left:  # which may be a mixture of several small kinds
            continue
        scope = _scope(kind)
        members = [row for row in free if Lessons(lessons=(scope,)).matching(row.instruction)]
        if photo_count(members) >= MIN_PHOTOS and have_labels(members):
            known = [label for lesson in earlier if lesson.id == scope.id for label in lesson.labels]
            found.append(_label_set(task, kind, scope, members, known))
            free = [row for row in free if row.id not in found[-1].labels]
    reviewed = {lesson.id for lesson in earlier if lesson.review}
    return [label_set for label_set in found if label_set.lesson.id not in reviewed]


def _instructions(rows: Sequence[Sample]) -> dict[str, str]:
    return {row.id: " ".join(words(row.instruction)) for row in rows}


def _scope(kind: Kind) -> Lesson:
    """A lesson that applies to the requests of this kind and to no others, and does not say anything yet."""
    blank = Lesson(text="The labels.", source="references")
    instructions = _instructions(kind.rows)
    if kind.instruction or (not kind.word and repeat(kind.rows, instructions)):
        requests = {instructions[row.id]: row.instruction for row in reversed(kind.rows)}
        commonest, _ = Counter(instructions.values()).most_common(1)[0]
        return blank.changed(id=_id(commonest), requests=tuple(sorted(requests.values())))
    openings = {name: instruction.partition(" ")[0] for name, instruction in instructions.items()}
    longest = max(len(words(row.instruction)) for row in kind.rows)
    return blank.changed(
        id=_id(kind.word),
        when=(kind.word,) if kind.word else _covering_words(kind.rows),
        openings=tuple(sorted(set(openings.values()))) if repeat(kind.rows, openings) else (),
        longest=round(_LONGER_BY * longest),
    )


def _id(name: str) -> str:
    said = words(name)
    shortened = said if len(said) <= 4 else [*said[:4], digest(said)[:4]]
    return "-".join(["labels", *shortened])


def _covering_words(rows: Sequence[Sample]) -> tuple[str, ...]:
    """A few words, one of which nearly every request has. None where the requests are about all sorts of things."""
    chosen: list[str] = []
    left = list(rows)
    while len(left) > (1 - ALL_BUT_ALWAYS) * len(rows):
        by_word = {word: found for word, found in rows_by_word(left).items() if content_words(word)}
        word = max(by_word, key=lambda word: len(by_word[word]), default="")
        if not word or photo_count(by_word[word]) < MIN_PHOTOS:
            return ()
        chosen.append(word)
        left = [row for row in left if word not in words(row.instruction)]
    return tuple(chosen)


def _label_set(task: Task, kind: Kind, scope: Lesson, rows: Sequence[Sample], known: Sequence[str]) -> LabelSet:
    spellings: dict[str, str] = {}
    for reference, _ in Counter(task.reference(row) for row in rows).most_common():
        spellings.setdefault(label_of(reference), " ".join(reference.split()))
    labels = {row.id: spellings[label_of(task.reference(row))] for row in rows}

    photos: dict[str, set[str]] = {}
    for row in rows:
        photos.setdefault(labels[row.id], set()).add(row.group)
    only_on: dict[str, set[str]] = {}
    for label, (photo, *others) in photos.items():
        if not others and label not in known:
            only_on.setdefault(photo, set()).add(label)

    every_label = {label_of(label): label for label in known} | spellings
    listed = tuple(sorted(every_label.values(), key=str.casefold))
    lesson = scope.changed(labels=listed, text=_text(_name(kind, scope), listed))
    is_marked_as_vague = any(row.ambiguous for row in rows)
    may_be_shorthand = not kind.instruction and (bool(kind.word) or is_marked_as_vague)
    return LabelSet(lesson, _name(kind, scope), may_be_shorthand, labels, only_on)


def _name(kind: Kind, scope: Lesson) -> str:
    if kind.word:
        return f'a request with "{kind.word}"'
    if not scope.requests:
        return "these requests"
    instruction = " ".join(scope.requests[0].split())
    if len(instruction) > _QUOTED_CHARACTERS:
        instruction = f"{instruction[:_QUOTED_CHARACTERS]}..."
    return f'"{instruction}"' if len(scope.requests) == 1 else f'"{instruction}" and its other wordings'


def _text(name: str, labels: Sequence[str]) -> str:
    return f"The answer to {name} is one of: {listing(labels)}."


def held_out(part: Lessons, label_sets: Sequence[LabelSet]) -> Lessons:
    """The part with a version for each photo that alone has some label, whose list then lacks that label."""
    by_id = {one.lesson.id: one for one in label_sets}

    def without(lesson: Lesson, photo: str) -> Lesson:
        label_set = by_id.get(lesson.id)
        if label_set is None or photo not in label_set.only_on:
            return lesson
        others = [label for label in lesson.labels if label not in label_set.only_on[photo]]
        return label_set.lesson_with(others).changed(listed=lesson.listed)

    whole = part.with_versions({})
    photos = {photo for lesson in part.lessons if lesson.id in by_id for photo in by_id[lesson.id].only_on}
    versions = {photo: whole.changed(lessons=tuple(without(one, photo) for one in part.lessons)) for photo in photos}
    return whole.with_versions(versions)
