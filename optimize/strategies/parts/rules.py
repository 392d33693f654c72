"""Which requests a lesson applies to, and how its rule rewrites one.

A request in shorthand has one of the users' words, maybe a thing on one side of it, and filler around them, as in
"need finish for the lamp". The Python export copies these functions, so they read only the fields of their arguments.
"""

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from evaluate.words import QUESTION_WORDS, around, content_words, has_phrase, without_edges, words
from optimize.prompts import fill

if TYPE_CHECKING:
    from optimize.strategies.parts.lessons import Lesson, Lessons

_SENTENCE_BREAK = re.compile(r"(?<=\w\w)[.!?;]+[\"')]*\s+\w|[\n\u3002\uff01\uff1f]\s*\w")
_PRONOUNS = frozenset("i me we us you it them then please because if".split())
_ORDERS = frozenset(
    "compare count describe explain find give identify list read show summarise summarize tell translate write".split()
)
_ARTICLES = frozenset("a an the this that these those my your our its".split())


def phrase_in(lesson: "Lesson", instruction: str) -> str | None:
    """Returns the first of the lesson's words or phrases that the request has."""
    for phrase in lesson.when:
        looks_like_a_word = phrase.isupper() and not content_words(phrase)  # as "IT" and "NO" do
        if has_phrase(instruction, phrase) and (not looks_like_a_word or phrase in re.findall(r"\w+", instruction)):
            return phrase
    return None


def rest_of(instruction: str, phrase: str, filler: Collection[str]) -> str:
    """Returns what a request says besides the phrase. Only outer filler goes, so "hat for dogs" stays whole."""
    opened = re.sub(r"^\w(?![A-Z])", lambda first: first[0].lower(), instruction.strip())
    return " ".join(filter(None, (without_edges(side, filler) for side in around(opened, phrase))))


def form_of(instruction: str, phrase: str, filler: Collection[str]) -> str | None:
    """Returns the request's shape, such as "need WORD for the THING", or None if it is no shorthand."""
    sides = around(instruction, phrase)
    things = [without_edges(side, filler) for side in sides]
    if all(map(content_words, things)) or any(map(_is_a_clause, things)):
        return None
    if _SENTENCE_BREAK.search(without_edges(instruction, set(filler) - set(words(phrase)))):
        return None
    before, after = (_side_without_thing(side, thing) for side, thing in zip(sides, things, strict=True))
    if "THING" in before and _ARTICLES.intersection(words(sides[0])[-1:]):  # as in "polish the finish"
        return None
    return " ".join([*before, "WORD", *after])


def _is_a_clause(thing: str) -> bool:
    """Whether these words do more than name something."""
    said = words(thing)
    if _ORDERS.intersection(said[:1]):
        return True
    return any(word in _PRONOUNS or word in QUESTION_WORDS for word in said)


def _side_without_thing(side: str, thing: str) -> list[str]:
    """An article before the thing is part of the form, since it tells "finish bike" from "finish the sentence"."""
    if not content_words(thing):
        return words(side)
    before, after = around(side, thing)
    article = _ARTICLES.intersection(words(thing)[:1])
    return [*words(before), *article, "THING", *words(after)]


def is_shorthand(part: "Lessons", instruction: str, phrase: str) -> bool:
    """Whether the request is shaped like those that the part's rules were tested on."""
    form = form_of(instruction, phrase, part.filler)
    if form is None or len(words(rest_of(instruction, phrase, part.filler))) > part.longest_thing:
        return False
    if part.forms:
        return form in part.forms
    # Where none are recorded, a word that opens the request and takes an article is a verb: "finish the sentence".
    is_an_order = form.startswith("WORD ") and form.split()[1] in _ARTICLES
    return not is_an_order


def applies(part: "Lessons", lesson: "Lesson", instruction: str) -> bool:
    if lesson.requests and words(instruction) not in map(words, lesson.requests):
        return False
    if lesson.openings and set(words(instruction)[:1]).isdisjoint(lesson.openings):
        return False
    if lesson.longest and len(words(instruction)) > lesson.longest:
        return False
    if not lesson.when:
        return True
    phrase = phrase_in(lesson, instruction)
    if not (phrase and lesson.shorthand_only):
        return bool(phrase)
    if any(has_phrase(instruction, mark) for mark in part.plain):
        return False
    return not part.forms or is_shorthand(part, instruction, phrase)


def would_garble(part: "Lessons", lesson: "Lesson", instruction: str) -> bool:
    """Whether the lesson's rule would make nonsense of the request, or lose some of it."""
    phrase = phrase_in(lesson, instruction) or ""
    if not (lesson.wording or lesson.shorthand_only):  # a replacement, for requests in whole sentences
        return bool(_SENTENCE_BREAK.search(instruction))
    drops_the_thing = bool(lesson.wording) and fill(lesson.wording, rest="") == lesson.wording
    if drops_the_thing and content_words(rest_of(instruction, phrase, part.filler)) - {"whats"}:
        return True
    if drops_the_thing and not part.forms:  # nothing is lost, as in "whats the fixture"
        return False
    return not is_shorthand(part, instruction, phrase)


def rewritten(lesson: "Lesson", instruction: str, filler: Collection[str]) -> str | None:
    """Applies the lesson's rule. Returns None where it has no rule, or the request lacks what its wording needs."""
    phrase = phrase_in(lesson, instruction)
    if not (phrase and (lesson.wording or lesson.replacement)):
        return None
    if not lesson.wording:
        before, after = around(instruction, phrase)
        return before + _following(before, lesson.replacement) + after
    rest = rest_of(instruction, phrase, filler)
    if not rest and fill(lesson.wording, rest="") != lesson.wording:
        return None
    return fill(lesson.wording, rest=_following(lesson.wording.partition("{rest")[0], rest))


def _following(before: str, text: str) -> str:
    """Drops a first word that would stand twice, so that "the {rest}" takes both "lamp" and "the lamp"."""
    said = words(text)
    if len(said) > 1 and words(before)[-1:] == said[:1]:
        return around(text, said[0])[1].lstrip()
    return text


def matching(part: "Lessons", instruction: str) -> list["Lesson"]:
    """Returns the lessons that apply to a request. It is of one kind, so only the first list of labels does."""
    found = [lesson for lesson in part.lessons if applies(part, lesson, instruction)]
    further_lists = [lesson for lesson in found if lesson.labels][1:]
    return [lesson for lesson in found if lesson not in further_lists]


def by_rule(part: "Lessons", instruction: str) -> tuple[str, list["Lesson"], list["Lesson"]]:
    """Returns the new wording, the lessons that are left for the prompt, and all that were used."""
    wording = instruction
    is_reworded = False
    told = []
    used = []
    for lesson in sorted(matching(part, instruction), key=lambda lesson: bool(lesson.wording)):
        if lesson.wording and is_reworded:  # its word is part of what the first one asks about
            continue
        has_rule = bool(lesson.wording or lesson.replacement)
        if has_rule and would_garble(part, lesson, instruction):
            continue
        used.append(lesson)
        if new_wording := rewritten(lesson, wording, part.filler):
            wording = new_wording
            is_reworded = bool(lesson.wording)
        else:
            told.append(lesson)
    return wording, told, used


def notes(lessons: Sequence["Lesson"]) -> str:
    """Returns the lines that go before a template. A lesson's text never becomes a placeholder of it."""
    lines = [f"- {' '.join(lesson.text.split())}" for lesson in lessons if not lesson.labels]
    lines = ["Notes on how these users speak:", *lines, ""] if lines else []
    lists = [lesson for lesson in lessons if lesson.labels and lesson.listed]
    if len(lists) == 1:
        lines.append(f"Options: {listing(lists[0].labels)}.")
    else:  # only the texts say which request each list is for
        lines += [lesson.text for lesson in lists]
    return "".join(f"{line}\n" for line in lines).replace("{instruction", "{ instruction")


def listing(labels: Sequence[str]) -> str:
    separator = "; " if any("," in label for label in labels) else ", "
    return separator.join(labels)
