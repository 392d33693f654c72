"""Makes a row of each request that its user went on to correct."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from evaluate.data.comments import comment_of
from evaluate.data.objections import Correction, asks, correction_in, dictates, own_openings, without_contrast
from evaluate.data.sample import Sample
from evaluate.messages import latest_images
from evaluate.words import content_words, words

CORRECTION = "corrected_to"
"""The column of a misunderstood request that holds what the user said next, less its opening."""
ANSWER_CORRECTED = "answer_corrected"
"""The column of a request that was understood, and whose answer the user put right."""
FROM_A_LOG = "reference_from_log"
"""The column of a row whose reference is no label: it is a user's correction, or the student's own answer."""
USER = "user"
"""The column that says who asked."""


@dataclass(frozen=True, slots=True)
class Turns:
    """The words of one exchange."""

    asked: str
    replied: str
    said: str
    """What the user said next, about the same photo."""


@dataclass(frozen=True, slots=True)
class Exchange:
    request: Sample
    turns: Turns
    reference: object
    """The reference for what the user said next, if the log has one."""


Corrections = Mapping[Turns, Correction | None]


def exchanges(rows: Sequence[Sample]) -> Iterator[Exchange]:
    """Yields each request in the rows' conversations that got a reply, and after which its user said more."""
    for row in rows:
        turns = (*row.history, *row.question.turns(row.instruction))
        spoken = [at for at, turn in enumerate(turns) if turn.is_spoken]
        for at, reply_at, next_at in zip(spoken, spoken[1:], spoken[2:], strict=False):
            asked = turns[at]
            replied = turns[reply_at]
            said = turns[next_at]
            if (asked.role, replied.role, said.role) != ("user", "assistant", "user") or not asked.words:
                continue
            images = latest_images(turns[: at + 1])
            if images and said.images:  # the user went on to another photo
                continue
            request = Sample(
                id=f"{row.id}-turn{at + 1}",
                images=images or row.images,
                instruction=asked.words,
                group=row.group,
                split=row.split,
                private=row.private,
                extra={USER: row.extra[USER]} if USER in row.extra else {},
                history=turns[:at],
                last_turns=(asked,),
            )
            reference = row.target if next_at == len(row.history) else None
            yield Exchange(request, Turns(asked.words, replied.text.strip(), said.words), reference)


def by_rule(rows: Sequence[Sample]) -> dict[Turns, Correction | None]:
    """Returns what each exchange of the rows is, as far as the rule can tell."""
    all_turns = list(dict.fromkeys(exchange.turns for exchange in exchanges(rows)))
    openings = own_openings((turns.asked, turns.said) for turns in all_turns)
    return {turns: correction_in(turns.said, turns.replied, openings) for turns in all_turns}


def with_corrections(rows: Sequence[Sample], vague: bool = True, found: Corrections | None = None) -> list[Sample]:
    """Returns the rows, and one for each request that the user corrected. By default the rule finds the corrections.

    A correction of the meaning becomes the row's `clear`, and with `vague` the row is marked as ambiguous. A correction
    of the answer, as in "No, the valve is closed", is the reference for that one photo and no meaning. One that
    dictates a reply is left out, since one user's words would become everybody's.
    """
    found = by_rule(rows) if found is None else found
    ids = {_key(row): row.id for row in rows}
    by_id = {row.id: row for row in rows}
    for exchange in exchanges(rows):
        correction = found[exchange.turns]
        if correction is None or dictates(correction.words):
            continue
        request = exchange.request
        name = ids.setdefault(_key(request), request.id)  # the request may be a row of the log already
        row = by_id.get(name, request)
        by_id[row.id] = _corrected(row, exchange, correction, vague)
    return [row for row in map(without_echo, by_id.values()) if row]


def _corrected(row: Sample, exchange: Exchange, correction: Correction, vague: bool) -> Sample:
    request = exchange.request
    was_the_wrong_reply = row.target == (exchange.turns.replied,)
    reference = exchange.reference if was_the_wrong_reply or not row.target else row.target
    row = replace(row, target=reference, private=row.private or request.private)
    if correction.kind == "answer":
        return _with_corrected_answer(row, correction.words)
    clear = correction.words if asks(correction.words) else f"{request.instruction} ({exchange.turns.said})"
    extra = {**row.extra, CORRECTION: correction.words}
    return replace(row, clear=row.clear or clear, ambiguous=vague or row.ambiguous, extra=extra)


def _with_corrected_answer(row: Sample, answer: str) -> Sample:
    extra = {name: cell for name, cell in row.extra.items() if name != CORRECTION} | {ANSWER_CORRECTED: True}
    if row.target:
        return replace(row, extra=extra)
    return replace(row, target=(answer,), extra=extra | {FROM_A_LOG: True})


def without_echo(row: Sample) -> Sample | None:
    """A correction that holds its own answer is no meaning, however it is worded and in whatever language.

    "No, I meant closed" corrects the answer. A question with its answer in it may dictate that, and gives None.
    """
    meant = row.extra.get(CORRECTION)
    if not (isinstance(meant, str) and isinstance(row.target, tuple)):
        return row
    answer = content_words(row.target[0]) - set(words(row.instruction))
    stated = set(words(meant)) - _options_in(meant)
    if not answer or not answer <= stated:
        return row
    if asks(meant):
        return None
    return replace(_with_corrected_answer(row, row.target[0]), clear="", ambiguous=False)


def _options_in(question: str) -> set[str]:
    """Returns the words around an "or", as in "is it on the left or the right?"."""
    if not asks(question):
        return set()
    said = words(question)
    options: set[str] = set()
    for index, word in enumerate(said):
        if word == "or":
            options.update(said[max(0, index - 3) : index + 3])
    return options


def is_corrected(row: Sample) -> bool:
    return CORRECTION in row.extra or ANSWER_CORRECTED in row.extra


def understood(rows: Sequence[Sample]) -> list[Sample]:
    """Returns the requests that are known to be plain, given rows that have been through `with_corrections`.

    Those are the corrected requests, and as many after which the user went on without objecting. Where users have only
    corrected answers, it is all the other requests, or else the rows would be just those that the model gets wrong.
    """
    misunderstood = {_key(row): row for row in rows if CORRECTION in row.extra}
    corrected = [
        replace(row, id=f"{row.id}-corrected", instruction=row.clear, ambiguous=False, clear="", extra={})
        for row in misunderstood.values()
        if not corrected_words(row)
    ]
    objected_to = {*misunderstood, *(_key(row) for row in rows if ANSWER_CORRECTED in row.extra)}
    if not objected_to:
        return []
    accepted = {_key(one.request): one.request for one in exchanges(rows)}
    if not misunderstood:
        accepted |= {_key(row): replace(row, id=f"{row.id}-accepted") for row in rows}
    first_turns = [row for key, row in accepted.items() if key not in objected_to and _opens_its_conversation(row)]
    if misunderstood:
        first_turns = first_turns[: len(misunderstood)]
    return corrected + first_turns


def _opens_its_conversation(row: Sample) -> bool:
    return all(turn.role == "system" for turn in row.history)


def authors(rows: Sequence[Sample]) -> dict[str, str]:
    """Returns who wrote each correction or comment, by its row's id.

    Empty where the log does not tell several users apart.
    """
    users = {str(row.extra[USER]) for row in rows if USER in row.extra}
    if len(users) < 2:
        return {}
    return {row.id: str(row.extra.get(USER, "")) for row in rows if is_corrected(row) or comment_of(row)}


def corrected_words(row: Sample) -> str:
    """Returns what a correction names, as in "I meant the gauge", or "" where it asks the whole question anew."""
    meant = str(row.extra.get(CORRECTION, ""))
    return "" if asks(meant) else without_contrast(meant)


def _key(row: Sample) -> tuple[object, ...]:
    return row.images, row.instruction, *(turn.text for turn in row.history)
