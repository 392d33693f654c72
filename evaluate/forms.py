"""Stops a run whose first replies could never match the references, whatever they say."""

from collections import Counter
from collections.abc import Sequence

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.json_replies import fields_of, json_object
from evaluate.results import Outcomes
from evaluate.tasks.protocol import Task
from evaluate.tasks.rescoring import by_own_metric
from evaluate.tasks.vqa.metrics import own_words

FORM_ROWS = 6
_BY_WORDS = ("accuracy", "bleu1", "token_f1")


def compares_words(task: Task) -> bool:
    """A judge, or a metric of the user's own, may take any form."""
    return task.answers_in_text and by_own_metric(task).metric in _BY_WORDS


def check_form(task: Task, rows: Sequence[Sample], outcomes: Outcomes, stays: bool = False) -> None:
    """`outcomes` are those of the user's prompt. With `stays`, no other prompt will ask for a shorter answer."""
    pairs = [(outcomes[row.id].prediction, task.reference(row)) for row in rows]
    if not (pairs := [(reply, reference) for reply, reference in pairs if reply]):
        return
    field, (reply, reference) = getattr(task, "answer_field", None), pairs[0]
    example = f"such as {reply!r:.120} against {reference!r:.60}"
    names = Counter(name for reply, _ in pairs for name in fields_of(reply))
    names.update(name for reply, right in pairs for name, value in fields_of(reply).items() if _is(value, right))
    if field and field not in names:
        has = f"They have: {', '.join(names)}." if names else f"They are not JSON, {example}."
        raise UserError(f"None of the first {len(pairs)} replies has task.answer_field={field}. {has} Correct the key.")
    if field:
        return
    if names and all(json_object(reply) and not json_object(reference) for reply, reference in pairs):
        raise UserError(
            f"The replies are JSON and the references are not, {example}, so every row would score 0. Name the "
            f"field that holds the answer: task.answer_field={names.most_common(1)[0][0]}. "
            f"They have: {', '.join(names)}."
        )
    wrapped = sum(_holds(reply, reference) for reply, reference in pairs if reference)
    is_exact = by_own_metric(task).metric == "accuracy"
    if stays and is_exact and 2 * wrapped >= FORM_ROWS and not any(outcomes[row.id].score("accuracy") for row in rows):
        raise UserError(
            f"The replies hold the references among other words, {example}, and accuracy finds no answer in them. "
            "Use metric=token_f1 or metric=judge, or allow shorter answers with prompt.short_frames=true."
        )


def _is(reply: str, reference: str) -> bool:
    return own_words(reply) == own_words(reference)


def _holds(reply: str, reference: str) -> bool:
    return f" {' '.join(own_words(reference))} " in f" {' '.join(own_words(reply))} "
