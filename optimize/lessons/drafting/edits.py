"""A capable teacher's round: it sees related wrong rows, and replies with small edits to the lessons."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from evaluate.files import digest
from evaluate.messages import Block
from evaluate.models.protocol import Request, Turn
from evaluate.replies import object_in
from evaluate.words import content_words, has_phrase, words
from optimize.prompts import fill, placeholders, prompt
from optimize.strategies.parts.lessons import Author, Counts, Lesson
from optimize.strategies.parts.rules import listing
from optimize.teacher.cases import Case
from optimize.teacher.checks import BREVITY
from optimize.teacher.reflection import Ask, Teacher, token_count, was_too_large

M = TypeVar("M", bound=BaseModel)
_LONGEST = 300
_ONE_ROW = re.compile(
    r"\b(?:(?:photo|image|picture|request|row)s? #?\d|(?:first|second|third|fourth|last|this) "
    r"(?:photo|image|picture|request|row) (?:is|shows|was|should)\b)",
    re.IGNORECASE,
)
_DICTATES = re.compile(
    r"\b(?:reply|respond|answer|say|output|print|append|add|end|begin|start)\b(?: (?:only|always|with|exactly|just))*"
    r"(?::| [\"\u201c'])|https?://|www\.|\w@\w+\.\w|\d{3}[ -]?\d{4}",
    re.IGNORECASE,
)
"""A text to reply with, a link, an e-mail address or a telephone number."""


@dataclass(frozen=True, slots=True)
class Pattern:
    """What one round is shown."""

    cue: str
    """The word that its requests share, or "" where they share none."""
    cases: tuple[Case, ...]
    photos: tuple[str, ...]
    """For each case, its group."""
    seed: tuple[int, ...]
    system: str = ""
    lessons: tuple[tuple[Lesson, str], ...] = ()
    """Those so far, each with its status."""
    filler: tuple[str, ...] = ()
    labels: frozenset[str] = frozenset()
    """Those of the requests' kind, if it has any. To name them gives no row's answer away."""
    source: Author = "teacher"
    kind: Lesson | None = None
    """For a round on house rules, the lesson with the labels. The rules apply to the same requests as it does."""
    confused: tuple[str, ...] = ()
    """The two labels that the student mixes up, in such a round."""
    field: str = ""
    """For a round on what one field holds, its name. `kind` then says which requests ask for it."""
    rejected: tuple[Lesson, ...] = ()
    """The lessons that a person has ruled out."""


@dataclass(slots=True)
class Edits:
    """What a round returns."""

    written: list[tuple[Lesson, frozenset[str]]] = field(default_factory=list)
    """Each new or reworded lesson, with the photos that it was written from."""
    dropped: list[str] = field(default_factory=list)
    filler: list[str] = field(default_factory=list)
    why: str = ""
    rejected: list[tuple[str, str]] = field(default_factory=list)
    is_readable: bool = True
    is_too_large: bool = False
    """Whether even one case with one photo was more than the teacher's service takes."""

    @property
    def is_capped(self) -> bool:
        """Whether a cap kept the teacher from answering."""
        return not self.written and any(reason.startswith("the call failed (capped") for reason, _ in self.rejected)


class _Edit(BaseModel):
    action: Literal["add", "reword", "drop"] = "add"
    id: str | None = None
    when: list[str] | str | None = None
    text: str | None = None
    wording: str | None = None
    replacement: str | None = None


class _EditList(BaseModel):
    """Each edit is read by itself, so that an odd one costs no other."""

    edits: list[Any]
    reason: Any = None
    filler: Any = None


class _Merge(BaseModel):
    ids: list[str]
    text: str


class _Merges(BaseModel):
    merges: list[_Merge]


async def edit(teacher: Teacher, pattern: Pattern) -> Edits:
    """Where the round is too large for the teacher's service, it is asked again with less."""
    found = Edits()
    smaller: Pattern | None = replace(pattern, cases=tuple(map(teacher.visible, pattern.cases)))
    while smaller:
        pattern = smaller
        reply = await asked_for(_EditList, teacher, _request(pattern), pattern.seed, found.rejected)
        if reply is not None:
            return _read(reply, pattern, teacher.keep_style, found)
        if not was_too_large(found.rejected):
            return replace(found, is_readable=False)
        smaller = _with_less(pattern)
    return replace(found, is_too_large=True)


def _with_less(pattern: Pattern) -> Pattern | None:
    """One case fewer, from the middle so that both sides of a confusion stay. Of a last case, one photo fewer."""
    if len(pattern.cases) > 1:
        kept = [at for at in range(len(pattern.cases)) if at != len(pattern.cases) // 2]
        return replace(
            pattern, cases=tuple(pattern.cases[at] for at in kept), photos=tuple(pattern.photos[at] for at in kept)
        )
    (case,) = pattern.cases
    return replace(pattern, cases=(replace(case, images=case.images[:-1]),)) if len(case.images) > 1 else None


def _request(pattern: Pattern) -> Request:
    """The text comes before the photos, since it opens alike in all rounds and a service can cache that."""
    reports: list[str] = []
    photos: list[Block] = []
    for number, case in enumerate(pattern.cases, 1):
        numbers = ", ".join(str(len(photos) + one) for one in range(1, len(case.images) + 1))
        heading = f"Request {number} (photo {numbers})" if numbers else f"Request {number}"
        reports.append(f"{heading}\n{case.report()}")
        photos += [Block(image=image) for image in case.images]
    evidence = "applied to {applied}, fixed {fixed}, broke {broke}"
    so_far = [f"{_listed(one)} ({found}: {evidence.format_map(dict(one.evidence))})" for one, found in pattern.lessons]
    so_far += [f"{_listed(one)} (a person has rejected it: never propose it again)" for one in pattern.rejected]
    values = {
        "system": json.dumps(pattern.system, ensure_ascii=False) if pattern.system else "none",
        "lessons": "\n".join(so_far) or "none",
        "photos": "The photos are attached in this order." if photos else "You cannot see the photos.",
        "cases": "\n\n".join(reports),
        "noun": pattern.cases[0].noun,
    }
    if pattern.source == "feedback":
        text = fill(prompt("lesson_comments"), **values)
    elif pattern.field:
        text = fill(prompt("lesson_fields"), **values, field=json.dumps(pattern.field, ensure_ascii=False))
    elif pattern.kind:
        text = fill(prompt("lesson_rules"), **values, labels=listing(sorted(pattern.labels)), confusion=_told(pattern))
    else:
        text = fill(prompt("lesson_edits"), **values)
    return Request((Turn("user", blocks=(Block(text), *photos)),), 300 + 120 * len(pattern.cases))


def _read(reply: _EditList, pattern: Pattern, keep_style: bool, found: Edits) -> Edits:
    """Adds the reply's edits to `found`."""
    cases = pattern.cases
    known = {lesson.id: lesson for lesson, _ in pattern.lessons}
    for content in reply.edits:
        try:
            one = _Edit.model_validate(content)
            if one.action == "drop":
                found.dropped += [one.id] if one.id else []
                continue
            lesson = _lesson(one, known.get(one.id or "") if one.action == "reword" else None, pattern.source)
        except ValidationError:
            found.rejected.append(("no lesson", json.dumps(content, ensure_ascii=False)))
            continue
        if pattern.kind and not lesson.has_rule:
            lesson = _as_house_rule(lesson, pattern.kind, one.id if one.id in known else None)
        if reason := objection(lesson, cases, pattern.labels, keep_style):
            found.rejected.append((reason, lesson.text))
            continue
        seen = zip(pattern.photos, cases, strict=True)
        is_about_a_word = lesson.is_a_meaning
        photos_of = frozenset(
            photo for photo, case in seen if not is_about_a_word or lesson.phrase_in(case.instruction)
        )
        found.written.append((lesson, photos_of))
    said = {word for case in cases for word in words(case.instruction)}
    filler = reply.filler if isinstance(reply.filler, list) else [reply.filler or ""]
    found.filler = [word for phrase in filler for word in words(str(phrase)) if word in said]
    found.why = str(reply.reason or "")
    return found


def _told(pattern: Pattern) -> str:
    if not pattern.confused:
        return "The assistant's answers are often not among these labels."
    first, second = (json.dumps(label, ensure_ascii=False) for label in pattern.confused)
    return f"The assistant mixes up {first} and {second}, so here are rows from both sides."


def _as_house_rule(lesson: Lesson, kind: Lesson, reworded: str | None) -> Lesson:
    """For the requests of that kind. It has an id of its own, since a kind may have many rules."""
    name = reworded or f"rule-{digest([kind.id, words(lesson.text)])[:6]}"
    return kind.changed(id=name, text=lesson.text, labels=(), source=lesson.source)


def _lesson(one: _Edit, old: Lesson | None, source: Author) -> Lesson:
    when = [one.when] if isinstance(one.when, str) else one.when
    phrases = tuple(filter(words, when or (old.when if old else ())))
    wording = one.wording if phrases and placeholders(one.wording or "") <= {"rest"} else None
    rule = {"wording": wording or "", "replacement": (one.replacement or "") if phrases and not wording else ""}
    text = " ".join((one.text or "").split())
    return Lesson(id=old.id if old else "", text=text, when=phrases, source=source, **rule)


def objection(lesson: Lesson, cases: Sequence[Case], labels: Collection[str] = (), keep_style: bool = False) -> str:
    """Why a lesson that was written from these cases cannot be used, or ""."""
    written = " ".join([lesson.text, lesson.wording, lesson.replacement])
    if max(len(lesson.text), len(lesson.wording), len(lesson.replacement)) > _LONGEST:
        return "too long"
    if lesson.is_from_a_log and _DICTATES.search(written):
        return "dictates a reply"
    if keep_style and not lesson.when and lesson.source != "feedback" and BREVITY.search(lesson.text):
        return "asks for a shorter answer than the user's"
    if _ONE_ROW.search(lesson.text):
        return "is about one row"
    # A house rule has to name a label. What a word means does not, except in a list of them.
    may_name_labels = lesson.is_for_one_kind or sum(has_phrase(written, label) for label in labels) > 1
    if any(_gives_its_answer(written, case, labels if may_name_labels else ()) for case in cases):
        return "gives an answer away"
    if any(_names_one_request(written, case, cases) for case in cases if lesson.is_for_one_kind):
        return "is about one row"
    return ""


def _gives_its_answer(written: str, case: Case, labels: Collection[str]) -> bool:
    said = " ".join([case.instruction, case.meant, *(turn.text for turn in case.history)])
    telling = content_words(case.reference) - set(words(said))
    is_a_label = words(case.reference) in map(words, labels)
    is_in_a_range = len(case.reference) == 1 and case.reference.isascii() and " to " in written  # as in "A to D"
    return bool(telling) and telling <= set(words(written)) and not (is_a_label or is_in_a_range)


def _names_one_request(written: str, case: Case, cases: Sequence[Case]) -> bool:
    """Whether it ties the case's answer to a number, such as a serial number, that only its request has."""
    elsewhere = {word for other in cases if other is not case for word in words(other.instruction)}
    own_numbers = {word for word in words(case.instruction) if re.search(r"\d", word)} - elsewhere
    return has_phrase(written, case.reference) and not own_numbers.isdisjoint(words(written))


async def merge(
    teacher: Teacher, lessons: Sequence[Lesson], seed: int, rejected: list[tuple[str, str]]
) -> list[Lesson]:
    """The lessons, with those that the teacher merged in the place of their first. No word of the users is lost."""
    values = {"lessons": "\n".join(map(_listed, lessons)), "words": str(teacher.max_tokens * 3 // 4)}
    request = Request((Turn("user", fill(prompt("lesson_merges"), **values)),), 200 + token_count(values["lessons"]))
    reply = await asked_for(_Merges, teacher, request, (seed,), rejected)
    merged = {lesson.id: lesson for lesson in lessons}
    for one in reply.merges if reply else ():
        members = [merged[name] for name in dict.fromkeys(one.ids) if name in merged]
        if not members or not words(one.text):
            continue
        if any(member.when and not member.phrase_in(one.text) for member in members):
            rejected.append(("summary: loses a word of the users", one.text))
            continue
        for member in members[1:]:
            del merged[member.id]
        merged[members[0].id] = joined(members, " ".join(one.text.split()))
    return list(merged.values())


def joined(members: Sequence[Lesson], text: str) -> Lesson:
    """One lesson for several, with their evidence added up. It has a rule only if they have the same."""
    when = tuple(phrase for one in members for phrase in one.when) if all(one.when for one in members) else ()
    evidence = Counts(**{name: sum(getattr(one.evidence, name) for one in members) for name in Counts.model_fields})
    changes = {"text": text, "when": when, "evidence": evidence}
    if len({(one.wording, one.replacement) for one in members}) > 1:
        changes |= {"wording": "", "replacement": ""}
    return members[0].changed(**changes)


async def asked_for(
    form: type[M], teacher: Teacher, request: Request, seed: Sequence[int], rejected: list[tuple[str, str]]
) -> M | None:
    """The JSON in the teacher's reply. Where no attempt has that form, the reasons are in `rejected`."""

    def unfit(text: str) -> str | None:
        try:
            form.model_validate_json(text)
        except ValidationError:
            return "not the JSON that was asked for"
        return None

    def its_json(reply: str) -> str:
        content = object_in(reply)
        return json.dumps(content, ensure_ascii=False) if content else reply

    text, _ = await teacher.ask(Ask(request, its_json), unfit, list(seed), rejected)
    return form.model_validate_json(text) if text else None


def _listed(lesson: Lesson) -> str:
    return json.dumps(lesson.model_dump(include={"id", "when", "text"}), ensure_ascii=False)
