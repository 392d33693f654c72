"""Where a strategy goes wrong: by kind of request or by field, with what it said and what was wanted."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from evaluate.data.records import shortened
from evaluate.data.sample import Sample
from evaluate.kinds import Kind, kinds_of_request, repeat
from evaluate.replies import object_in
from evaluate.results import RIGHT, Outcome, Outcomes, scored
from evaluate.tasks.protocol import Task
from evaluate.tasks.vqa import objects
from evaluate.tasks.vqa.metrics import label_of

NO_LABEL = "(none of these)"
NO_ANSWER = "(no answer)"
_COMMONEST = 5
_MOST_LABELS = 250
"""With more different references than this, a kind is taken to have free answers, and gets no confusion matrix."""
_LONGEST_TEXT = 80


@dataclass(frozen=True, slots=True)
class Graded:
    """One answer: that of a row, or of one of its fields."""

    row: Sample
    kind: str
    said: str
    wanted: str
    score: float

    @property
    def is_wrong(self) -> bool:
        return self.score < RIGHT


def kinds_by_row(task: Task, rows: Sequence[Sample]) -> dict[str, str]:
    """Returns the name of each row's kind of request, by its id.

    The more rows there are, the more kinds are told apart.
    """
    labelled = [row for row in rows if task.reference(row) and not row.private]
    if task.has_fields or not (task.answers_in_text and labelled):
        return {}
    kinds = kinds_of_request(labelled, {row.id: label_of(task.reference(row)) for row in labelled})
    return {row.id: _name(kind, is_the_only_one=len(kinds) == 1) for kind in kinds for row in kind.rows}


def _name(kind: Kind, is_the_only_one: bool) -> str:
    if kind.instruction:
        return _short(kind.instruction)
    if kind.word:
        return f'requests with "{kind.word}"'
    return "all requests" if is_the_only_one else "other requests"


def _short(text: str) -> str:
    return shortened(" ".join(text.split()), _LONGEST_TEXT)


def graded(task: Task, rows: Sequence[Sample], outcomes: Outcomes, kinds: dict[str, str]) -> list[Graded]:
    """Returns every answer that has a score. Private rows are left out, since these are shown."""
    found = []
    for row in scored([row for row in rows if not row.private], outcomes):
        outcome = outcomes[row.id]
        if outcome.field_scores:
            found += _graded_fields(row, outcome)
            continue
        said = task.answer_in(task.in_words(row, outcome.prediction))
        kind = kinds.get(row.id, "other requests" if kinds else "all requests")
        score = outcome.score(task.metric) or 0.0
        found.append(Graded(row, kind, _short(said) or NO_ANSWER, _short(task.reference(row)), score))
    return found


def _graded_fields(row: Sample, outcome: Outcome) -> list[Graded]:
    content = object_in(outcome.prediction)
    scores = outcome.field_scores
    found = []
    for path, wanted in objects.leaves(row.target).items():
        name = objects.name_of(path)
        said = NO_ANSWER if content is None else objects.as_text(objects.value_at(content, path))
        found.append(Graded(row, name, _short(said), _short(objects.as_text(wanted)), scores[name]))
    return found


def by_kind(answers: Sequence[Graded]) -> dict[str, list[Graded]]:
    """Groups the answers by their kind, with the worst kind first."""
    found: dict[str, list[Graded]] = {}
    for answer in answers:
        found.setdefault(answer.kind, []).append(answer)
    return dict(sorted(found.items(), key=lambda kind: fmean(answer.score for answer in kind[1])))


def labels_of(answers: Sequence[Graded]) -> dict[str, str]:
    """Maps the compared form of one kind's labels to the users' spelling. It is empty unless the labels repeat."""
    spellings = {label_of(answer.wanted): answer.wanted for answer in answers if answer.wanted}
    wanted = {answer.row.id: label_of(answer.wanted) for answer in answers}
    has_labels = 2 <= len(spellings) <= _MOST_LABELS and repeat([answer.row for answer in answers], wanted)
    return spellings if has_labels else {}


def mistakes(answers: Sequence[Graded], before: Sequence[Graded]) -> list[dict[str, Any]]:
    """Makes summary.json's entry for each kind, the worst first. `before` are the answers to the user's prompt."""
    earlier = by_kind(before)
    entries = []
    for kind, found in by_kind(answers).items():
        entry = {
            "kind": kind,
            "rows": len(found),
            "score": fmean(answer.score for answer in found),
            "before": fmean(answer.score for answer in earlier[kind]) if kind in earlier else None,
            "wrong": sum(answer.is_wrong for answer in found),
            "commonest": _commonest_mistakes(found),
        }
        if labels := labels_of(found):
            entry["confusion"] = _confusion(found, labels)
        entries.append(entry)
    return entries


def _commonest_mistakes(answers: Sequence[Graded]) -> list[dict[str, Any]]:
    """Spellings of one answer count together."""
    alike: dict[tuple[str, str], list[Graded]] = {}
    for answer in answers:
        if answer.is_wrong and answer.wanted:
            alike.setdefault((label_of(answer.said), label_of(answer.wanted)), []).append(answer)
    commonest = sorted(alike.values(), key=len, reverse=True)[:_COMMONEST]
    return [{"said": found[0].said, "wanted": found[0].wanted, "rows": len(found)} for found in commonest]


def _confusion(answers: Sequence[Graded], labels: dict[str, str]) -> list[dict[str, Any]]:
    """Counts, for each label that was wanted, how often each label was said, and gives its recall."""
    said_for: dict[str, Counter[str]] = {label: Counter() for label in sorted(labels.values(), key=str.casefold)}
    for answer in answers:
        if not answer.wanted:
            continue
        wanted = labels[label_of(answer.wanted)]
        said = labels.get(label_of(answer.said), NO_LABEL) if answer.is_wrong else wanted
        said_for[wanted][said] += 1
    return [
        {"label": label, "rows": said.total(), "recall": said[label] / said.total(), "said": dict(said)}
        for label, said in said_for.items()
    ]
