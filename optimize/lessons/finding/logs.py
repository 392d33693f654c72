"""A capable teacher reads a log: it says which turns are corrections, and which comments ask for the same."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from evaluate.data.corrections import Turns
from evaluate.data.objections import Correction
from evaluate.data.records import shortened
from evaluate.models.lockstep import gather, run
from evaluate.models.protocol import Request, Turn
from evaluate.words import has_phrase, words
from optimize.lessons.drafting.edits import asked_for
from optimize.prompts import fill, prompt
from optimize.teacher.reflection import Teacher, token_count

log = logging.getLogger(__name__)
TURNS_A_CALL = 25
_LONGEST_TEXT = 400
"""In characters. The middle of a longer turn or comment is left out."""
_TOKENS_AN_ITEM = 20
MOST_COMMENTS = 200
"""So many different comments are grouped, in one call."""


class _Items(BaseModel):
    items: list[Any]


class _Groups(BaseModel):
    groups: list[list[int]]


def read_turns(teacher: Teacher, all_turns: Sequence[Turns], seed: int) -> dict[Turns, Correction | None]:
    """What each turn is. Those on which the teacher says nothing that can be used are left out."""
    batches = [all_turns[first : first + TURNS_A_CALL] for first in range(0, len(all_turns), TURNS_A_CALL)]
    rejected: list[tuple[str, str]] = []
    found = run(_read_batch(teacher, batches[0], seed, rejected)) if batches else {}
    if found:  # or else the teacher is too small for this, and would only waste the other calls
        for more in run(gather(_read_batch(teacher, batch, seed, rejected) for batch in batches[1:])):
            found |= more
    if unread := len(all_turns) - len(found):
        cause = f" ({rejected[0][0]})" if rejected else ""
        log.warning(
            "The teacher gave no finding on %d of %d turns%s. A rule reads those.", unread, len(all_turns), cause
        )
    return found


async def _read_batch(
    teacher: Teacher, batch: Sequence[Turns], seed: int, rejected: list[tuple[str, str]]
) -> dict[Turns, Correction | None]:
    lines = []
    for number, turns in enumerate(batch, 1):
        texts = {"asked": turns.asked, "replied": turns.replied, "next": turns.said}
        item = {"item": number} | {name: shortened(text, _LONGEST_TEXT) for name, text in texts.items()}
        lines.append(json.dumps(item, ensure_ascii=False))
    room = sum(2 * _TOKENS_AN_ITEM + token_count(turns.said[:_LONGEST_TEXT]) for turns in batch)
    request = Request((Turn("user", fill(prompt("read_turns"), items="\n".join(lines))),), 100 + room)
    reply = await asked_for(_Items, teacher, request, [seed], rejected)

    found: dict[Turns, Correction | None] = {}
    for item in reply.items if reply else ():
        match item:
            case {"item": int(number), "kind": "neither"} if 1 <= number <= len(batch):
                found[batch[number - 1]] = None
            case {"item": int(number), "kind": "meaning" | "answer" as kind} if 1 <= number <= len(batch):
                turns = batch[number - 1]
                quoted = str(item.get("words") or "")
                is_the_users_own = bool(words(quoted)) and has_phrase(turns.said, quoted)
                if is_the_users_own or kind == "meaning":
                    found[turns] = Correction(kind, quoted if is_the_users_own else turns.said)
    return found


def group_comments(teacher: Teacher, comments: Sequence[str], seed: int) -> dict[str, str]:
    """For each comment, the first of those that ask for the same. Without a teacher's word, only equal ones do."""
    by_words: dict[tuple[str, ...], str] = {}
    themes = {comment: by_words.setdefault(tuple(words(comment)), comment) for comment in comments}
    distinct = list(by_words.values())[:MOST_COMMENTS]
    if teacher.is_guided or len(distinct) < 2:
        return themes
    quoted = [json.dumps(shortened(comment, _LONGEST_TEXT), ensure_ascii=False) for comment in distinct]
    text = fill(prompt("group_comments"), comments="\n".join(f"{n}. {one}" for n, one in enumerate(quoted, 1)))
    rejected: list[tuple[str, str]] = []
    request = Request((Turn("user", text),), 100 + _TOKENS_AN_ITEM * len(distinct))
    reply = run(asked_for(_Groups, teacher, request, [seed], rejected))
    if reply is None:
        log.warning("The teacher did not group the comments (%s), so only equal ones are a group.", rejected[0][0])
        return themes
    first_of: dict[str, str] = {}
    for numbers in reply.groups:
        members = [distinct[number - 1] for number in numbers if 1 <= number <= len(distinct)]
        first_of |= dict.fromkeys(members, members[0])
    return {comment: first_of.get(theme, theme) for comment, theme in themes.items()}
