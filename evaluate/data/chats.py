"""Logs and chat layouts as rows: one for each request, and one for each that a user then corrected."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluate.data.records import Record, cell_value, column_name, is_listing, listed, quoted, text_of
from evaluate.data.sample import Sample
from evaluate.messages import Block, Question, Turn, latest_images, read_turns, responses_messages

log = logging.getLogger(__name__)
LOGGED_REPLY = "logged_reply"
_PASSED_ON = ("thinking", "reasoning", "redacted_thinking", "refusal")
_REQUEST_KEYS = ("body", "request", "input")
_ENVELOPE = (
    *("messages", "conversations", "instructions", "system", "images", "tools"),
    *("response", "method", "url", "custom_id", "metadata", *_REQUEST_KEYS),
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}
_IMAGE_MARK = re.compile(r"\s*(<image>)\s*")
CORRECTION = "correction"
"""The column of a misunderstood request that holds what the user said next, less its opening."""
ANSWER_CORRECTED = "answer_corrected"
"""The column of a request that was understood, and whose answer the user put right."""
_OBJECTING = (
    r"no+(?: no)*|nope|nah|sorry|oops|my bad|apologies|wrong(?: \w+)?|incorrect|correction"
    r"|not (?:that(?: one)?|quite|really)|that'?s wrong|in other words|nein|non"
    r"|(?:that'?s |that is |it'?s )?not (?:it|right|what i (?:asked(?: for)?|meant|mean|wanted|want|said))"
    r"|you misunderstood(?: me)?|try again|let me rephrase(?: that)?|to (?:be clear(?:er)?|clarify)"
)
_SAYING = r"i (?:really |actually )?(?:meant?|was asking|am asking|asked|said|wanted to know)"
_MEANING = (
    rf"what {_SAYING} (?:is|was)|(?:what )?{_SAYING}(?: to ask| about| for)?"
    r"|i'?m asking(?: about| for)?|ich meinte|je voulais dire|quise decir"
)
_MEANING_UNSPACED = "我是说|我是问|我的意思是|我说的是|我问的是"
_PAUSE = r"\s*[,.:;!\u2013\u2014\uff0c\u3002-]+\s*"
_OPENING = re.compile(
    rf"(?:(?:{_OBJECTING}|不是|不对)(?:{_PAUSE}|\s+(?=i\b))|actually,? (?=i\b))*"
    rf"(?:(?:{_MEANING})\b(?:{_PAUSE}|\s*)|(?:{_MEANING_UNSPACED})(?:{_PAUSE})?)?",
    re.IGNORECASE,
)
_GOES_ON = re.compile(r"(?:and|also|now|next|one more|another|what about|how about|thanks?|thank you)\b", re.IGNORECASE)
_QUESTION = re.compile(r"(?:wh\w+|how|is|are|was|were|do|does|did|can|could|has|have|will|would)\b", re.IGNORECASE)
_OWN_OPENING = re.compile(rf"((?:[\w']+ ){{0,3}}[\w']+){_PAUSE}(?=\w)")
_RECURS = 3
_STATING = r"\b(?:is|are|was|were|has|have|reads|says|shows|looks|seems)|'s(?= an? )"
_STATEMENT = re.compile(
    rf"(?:(?!\b(?:that|which|who|where)\b)[^?])+?(?:{_STATING})\s+(?P<answer>[^?]+?)[.!\s]*", re.IGNORECASE
)
"""Such as "the valve is closed". In "the valve that is closed", the verb only says which one is meant."""
_DICTATION = re.compile(
    r"(?:^|[,.:;!?(\n-]|\b(?:and|then|always|just|only|please|must|should|to))\s*"
    r"(?:reply|respond|answer|say|output|print|write|return|repeat|tell (?:them|everyone|users?)|ignore)\b",
    re.IGNORECASE,
)
USER = "user"
"""The column that says who asked."""


class _UnusableError(ValueError):
    """A request that is valid, but is no instruction about a photo."""


def rows_of_log(file: Path, records: Sequence[Record], needs_image: bool) -> list[Record]:
    """Each logged request as a row, and other records as they are. Requests that are left out are named."""
    rows, left_out = [], dict[str, list[str]]()
    for number, record in enumerate(records, 1):
        try:
            if not record.problem and (request := _request_in(record.fields)):
                record = replace(record, fields=_row(record.fields, request, needs_image), number=number)
            rows.append(record)
        except _UnusableError as error:
            left_out.setdefault(str(error), []).append(record.place)
        except ValueError as error:
            rows.append(replace(record, problem=str(error)))
    for cause, at in left_out.items():
        log.warning("%s: %d of %d requests are left out, as %s: %s.", file, len(at), len(records), cause, listed(at))
    return rows


def images_in(fields: dict[str, Any]) -> list[Any]:
    """All that a logged request shows, also where it makes no row."""
    images = _images_beside(fields)
    with suppress(ValueError):  # which `rows_of_log` reports
        if request := _request_in(fields):
            read_turns(request["messages"], images.append)
    return list(filter(None, images))


def _request_in(fields: dict[str, Any]) -> dict[str, Any] | None:
    """The request, with its conversation as chat `messages`."""
    if fields.get("instruction") not in (None, ""):
        return None
    for request in (fields, *(fields.get(key) for key in _REQUEST_KEYS)):
        if isinstance(request, str) and request.lstrip().startswith("{"):
            request = cell_value(request, "the request")
        if not isinstance(request, dict):
            continue
        if written := request.get("messages") or request.get("conversations"):
            messages = cell_value(written, "messages")
            if isinstance(messages, list):
                messages = [_from_sharegpt(one) for one in messages]
                messages[:0] = [{"role": "system", "content": request["system"]}] if request.get("system") else []
            return request | {"messages": messages}
        items = cell_value(request["input"], "input") if is_listing(request.get("input")) else request.get("input")
        if isinstance(items, list) or (isinstance(items, str) and "model" in request):
            return request | {"messages": responses_messages(request | {"input": items})}
    return None


def _from_sharegpt(message: Any) -> Any:
    match message:
        case {"from": str(speaker), "value": text}:
            return {"role": _SHAREGPT_ROLES.get(speaker.lower(), speaker), "content": text}
    return message


def _with_marks_as_parts(message: Any) -> Any:
    """LLaVA's and LLaMA-Factory's files write <image> where a photo stands."""
    if not (isinstance(message, dict) and isinstance(text := message.get("content"), str) and "<image>" in text):
        return message
    pieces = filter(None, _IMAGE_MARK.split(text))
    return message | {"content": [{"type": "image"} if one == "<image>" else {"text": one} for one in pieces]}


def _row(fields: dict[str, Any], request: dict[str, Any], needs_image: bool) -> dict[str, Any]:
    """The user's last words are the instruction. Before them is the history, and after them the reply.

    Until the row is read, an image in these turns is the cell that names it.
    """
    beside, messages = _images_beside(fields), request["messages"]
    unplaced = iter(beside)
    if beside and isinstance(messages, list):
        messages = [_with_marks_as_parts(one) for one in messages]
    turns = read_turns(messages, lambda name: name or next_image(unplaced))
    if not (users := [index for index, turn in enumerate(turns) if turn.role == "user"]):
        raise ValueError("messages has no user turn. Add one, or remove the row.")
    end = next((at for at in range(users[-1], len(turns)) if turns[at].role not in ("user", "system")), len(turns))
    question = _question(turns[:end], list(unplaced), needs_image)

    metadata = [one for one in (fields.get("metadata"), request.get("metadata")) if isinstance(one, dict)]
    row = {column_name(name): cell for one in metadata for name, cell in one.items()}
    row |= {name: cell for name, cell in fields.items() if name not in _ENVELOPE}
    row["id"] = text_of(fields.get("id"), "id") or text_of(fields.get("custom_id"), "custom_id") or None
    row |= {"instruction": question.instruction, "image": list(question.images)}
    row |= conversation_columns(question, lambda name: name)
    replies = [turn for turn in turns[end:] or _logged_response(fields.get("response")) if turn.is_spoken]
    if replies and messages[-1].get("weight") != 0:  # which in fine-tuning marks a reply as not to be learned
        row[LOGGED_REPLY] = replies[-1].text.strip()
    return row


def _question(turns: Sequence[Turn], unplaced: list[Any], needs_image: bool) -> Question:
    for block in (block for turn in turns for block in turn.blocks if block.text is None and block.image is None):
        if (kind := block.extra.get("type")) not in _PASSED_ON:
            raise _UnusableError(f"a turn has a part of the type {quoted(kind)}, which is neither text nor an image")
    if not (question := Question.at_end_of(turns)):
        raise _UnusableError("their last user turn has no text")
    if unplaced and not any(turn.images for turn in question.last_turns):
        question = replace(question, images=tuple(unplaced), last_turns=())
    if needs_image and not question.images:
        raise _UnusableError("they have no image")
    return question


def conversation_columns(question: Question, name_of: Any) -> dict[str, Any]:
    """`history`, and `last_turns` where a row's image and instruction would not give those turns."""
    columns = {"history": [turn.message(name_of) for turn in question.history]}
    if question.turns(question.instruction) != replace(question, last_turns=()).turns(question.instruction):
        columns["last_turns"] = [turn.message(name_of) for turn in question.last_turns]
    return {name: messages for name, messages in columns.items() if messages}


def next_image(unplaced: Iterator[Any]) -> Any:
    """For a part that only marks an image's place."""
    if not (image := next(unplaced, None)):
        raise ValueError("a turn has more images than the row names. Give each, as a data: URL or a path.")
    return image


def _images_beside(fields: dict[str, Any]) -> list[Any]:
    beside = fields.get("images") or fields.get("image") or []
    beside = cell_value(beside, "images") if is_listing(beside) else beside
    return list(beside) if isinstance(beside, list) else [beside]


def _logged_response(response: Any) -> tuple[Turn, ...]:
    match response:
        case str():
            return (Turn("assistant", response),)
        case {"body": dict(body)}:
            return _logged_response(body)
        case {"choices": [{"message": dict(message)}, *_]}:
            return read_turns([{"role": "assistant"} | message], str, "response")
        case {"output": list(items)}:
            return read_turns(responses_messages({"input": items}), str, "response")
    return ()


def shared_system(histories: Sequence[Sequence[Turn]]) -> str:
    """The text with which every history starts, if that is its one system turn, and is nothing but a text."""

    def opening(history: Sequence[Turn]) -> str:
        is_only = [at for at, turn in enumerate(history) if turn.role == "system"] == [0]
        return history[0].text.strip() if is_only and history[0].blocks == (Block(history[0].text),) else ""

    texts = set(map(opening, histories))
    return texts.pop() if len(texts) == 1 else ""


def with_corrections(rows: Sequence[Sample], vague: bool = True) -> list[Sample]:
    """The rows, and one for each request that the user corrected, with the corrected request as `clear`.

    A reference for the correction holds for that request too. A logged reply that the user objected to is no reference.
    With `vague`, those rows are marked as ambiguous.

    A correction of the answer, as in "No, the valve is closed", is the reference for that one photo and no meaning.
    One that dictates a reply is left out, since one user's words would become everybody's.
    """
    ids = {_key(row): row.id for row in rows}
    found = {row.id: row for row in rows}
    exchanges = list(_exchanges(rows))
    openings = _own_openings([(asked.instruction, said) for asked, _, said, _ in exchanges])
    for asked, replied, said, target in exchanges:
        meant = _meant(said, replied, openings)
        if not meant or _DICTATION.search(meant):
            continue
        row = found.get(ids.setdefault(_key(asked), asked.id), asked)
        own = None if row.target == (replied,) else row.target
        if not _QUESTION.match(meant) and (statement := _STATEMENT.fullmatch(meant)):
            row = replace(
                row, target=own or target or (statement["answer"],), extra={**row.extra, ANSWER_CORRECTED: True}
            )
            found[row.id] = replace(row, private=row.private or asked.private)
            continue
        clear = row.clear or (meant if _QUESTION.match(meant) else f"{asked.instruction} ({said})")
        row = replace(row, target=own or target, clear=clear, extra={**row.extra, CORRECTION: meant})
        found[row.id] = replace(row, ambiguous=vague or row.ambiguous, private=row.private or asked.private)
    return list(found.values())


def understood(rows: Sequence[Sample]) -> list[Sample]:
    """Of rows that have been through `with_corrections`: the requests that are known to be plain.

    Those are the corrected requests, and as many after which the user went on without objecting.
    """
    misunderstood = {_key(row): row for row in rows if CORRECTION in row.extra}
    corrected = [
        replace(row, id=f"{row.id}-corrected", instruction=row.clear, ambiguous=False, clear="", extra={})
        for row in misunderstood.values()
        if not corrected_words(row)
    ]
    objected_to = {*misunderstood, *(_key(row) for row in rows if ANSWER_CORRECTED in row.extra)}
    accepted = {_key(asked): asked for asked, *_ in _exchanges(rows) if _key(asked) not in objected_to}
    first = [row for row in accepted.values() if all(turn.role == "system" for turn in row.history)]
    return corrected + first[: len(misunderstood)]


def correctors(rows: Sequence[Sample]) -> dict[str, str]:
    """Who corrected each misunderstood request, by its id. Empty where the log does not tell several users apart."""
    users = {str(row.extra[USER]) for row in rows if USER in row.extra}
    if len(users) < 2:
        return {}
    return {row.id: str(row.extra.get(USER, "")) for row in rows if CORRECTION in row.extra}


def corrected_words(row: Sample) -> str:
    """What a correction names, as in "I meant the gauge", or "" where it asks the whole question anew."""
    meant = str(row.extra.get(CORRECTION, ""))
    return "" if _QUESTION.match(meant) else meant


def _exchanges(rows: Sequence[Sample]) -> Iterator[tuple[Sample, str, str, object]]:
    """Each earlier request as a row, the reply, what the user said next about the same photo, and its reference."""
    for row in rows:
        turns = (*row.history, *row.question.turns(row.instruction))
        spoken = [at for at, turn in enumerate(turns) if turn.is_spoken]
        for at, reply_at, next_at in zip(spoken, spoken[1:], spoken[2:], strict=False):
            asked, replied, said = turns[at], turns[reply_at], turns[next_at]
            if (asked.role, replied.role, said.role) != ("user", "assistant", "user") or not asked.words:
                continue
            images = latest_images(turns[: at + 1])
            if images and said.images:
                continue
            earlier = Sample(f"{row.id}-turn{at + 1}", images or row.images, asked.words, history=turns[:at])
            earlier = replace(earlier, group=row.group, split=row.split, private=row.private, last_turns=(asked,))
            if USER in row.extra:
                earlier = replace(earlier, extra={USER: row.extra[USER]})
            yield earlier, replied.text.strip(), said.words, row.target if next_at == len(row.history) else None


def _meant(said: str, replied: str, own_openings: set[str]) -> str:
    """The correction without its opening, or "" for an ordinary follow-up. A bare "no" may answer the model."""
    said = said.strip().replace("\u2019", "'")
    opening = _OPENING.match(said)
    if not (opening and opening[0]):
        opening = _OWN_OPENING.match(said)
        if not (opening and opening[1].lower() in own_openings):
            return ""
    meant, says_so = said[opening.end() :].strip(), re.search(f"{_MEANING}|{_MEANING_UNSPACED}", opening[0], re.I)
    if _GOES_ON.match(meant) or (replied.rstrip().endswith("?") and not says_so) or not re.search(r"\w", meant):
        return ""
    return meant if says_so or _QUESTION.match(meant) or meant.lower().startswith("the ") else ""


def _own_openings(pairs: Sequence[tuple[str, str]]) -> set[str]:
    """These users' own ways to object: openings that recur, where a question restates a request that was none."""
    restates: dict[str, list[bool]] = {}
    for asked, said in set(pairs):
        if (opening := _OWN_OPENING.match(said.strip())) and not _GOES_ON.match(said):
            rest = said.strip()[opening.end() :]
            shared = set(re.findall(r"\w{4,}", asked.lower())) & set(re.findall(r"\w{4,}", rest.lower()))
            is_restated = bool(shared and _QUESTION.match(rest) and not _QUESTION.match(asked))
            restates.setdefault(opening[1].lower(), []).append(is_restated)
    return {opening for opening, found in restates.items() if sum(found) >= max(_RECURS, len(found) / 2)}


def _key(row: Sample) -> tuple[object, ...]:
    return row.images, row.instruction, *(turn.text for turn in row.history)
