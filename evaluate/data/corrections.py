"""Finds where a user corrected the model, and makes a row of the request that was misunderstood."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from evaluate.data.sample import Sample
from evaluate.messages import latest_images

CORRECTION = "correction"
"""The column of a misunderstood request that holds what the user said next, less its opening."""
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


def with_corrections(rows: Sequence[Sample], vague: bool = True) -> list[Sample]:
    """The rows, and one for each request that the user corrected, with the corrected request as `clear`.

    A reference for the correction holds for that request too. A logged reply that the user objected to is no reference.
    With `vague`, those rows are marked as ambiguous.
    """
    ids = {_key(row): row.id for row in rows}
    found = {row.id: row for row in rows}
    exchanges = list(_exchanges(rows))
    openings = _own_openings([(asked.instruction, said) for asked, _, said, _ in exchanges])
    for asked, replied, said, target in exchanges:
        if not (meant := _meant(said, replied, openings)):
            continue
        row = found.get(ids.setdefault(_key(asked), asked.id), asked)
        own = None if row.target == (replied,) else row.target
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
    accepted = {_key(asked): asked for asked, *_ in _exchanges(rows) if _key(asked) not in misunderstood}
    first = [row for row in accepted.values() if all(turn.role == "system" for turn in row.history)]
    return corrected + first[: len(misunderstood)]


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
