"""A short rule for whether a user's next turn corrects the model. It takes only what it is sure of.

A capable teacher reads such turns better. The rule is mostly English.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

_PAUSE = r"\s*[,.:;!\u2013\u2014\uff0c\u3002-]+\s*"
_HESITATION = re.compile(r"(?:(?:oh+|ah|um+|hmm+|well|ok|okay|wait|but|hey)\b\W*)*", re.IGNORECASE)
_OBJECTION = re.compile(
    r"(?:(?:no+(?: no)*|nope|nah|(?:i'?m |i am )?sorry|oops|my (?:bad|mistake)|(?:my )?apologies|i apologi[sz]e"
    r"|wrong(?: \w+)?|incorrect|correction|not (?:that(?: one)?|quite|really|exactly)|that'?s wrong|in other words"
    r"|(?:that'?s |that is |it'?s )?not (?:it|right|what i (?:asked(?: for)?|meant|mean|wanted|want|said))"
    r"|you misunderstood(?: me)?|try again|let me (?:rephrase(?: that)?|clarify)|to (?:be clear(?:er)?|clarify)"
    r"|i should have (?:clarified|specified|been clearer)|nein|non|不是|不对)"
    rf"(?:{_PAUSE}|\s+(?=(?:but )?i\b|tell me\b))(?:but )?|actually,? (?=i\b))*",
    re.IGNORECASE,
)
_ADVERB = r"(?:(?:really|actually|just|only|specifically|more) )?"
_WAS_AFTER = (
    r"(?:asking|wondering|referring to|talking about|thinking of|looking for|interested in|curious|wanting|hoping"
    r"|trying to (?:ask|find out|find|know|get))"
)
_TO_KNOW = r"(?: to (?:ask|say|know|find out|learn))?(?: about| for)?"
_WHAT_WAS_MEANT = re.compile(
    rf"(?:(?:what )?i {_ADVERB}(?:meant?|asked|said|wanted|needed|intended|was {_ADVERB}{_WAS_AFTER})"
    rf"|i(?:'?m| am) {_ADVERB}(?:asking|referring to|talking about)"
    rf"|ich meinte|je voulais dire|quise decir)\b{_TO_KNOW}(?: was\b| is(?=,|:| wh| how))?(?:{_PAUSE}|\s*)"
    rf"|(?:我是说|我是问|我的意思是|我说的是|我问的是)(?:{_PAUSE})?",
    re.IGNORECASE,
)
"""These say that the earlier request meant something else."""
_WHAT_IS_WANTED = re.compile(
    rf"(?:i(?:'?m| am) {_ADVERB}{_WAS_AFTER}|i {_ADVERB}(?:want|need)|i(?:'d| would) (?:like|prefer)|tell me)"
    rf"\b{_TO_KNOW}\s*",
    re.IGNORECASE,
)
"""These may as well open a new question, so they count only beside an objection or a contrast."""
_CONTRAST = re.compile(
    r",\s*not\b|\binstead\b|\brather than\b|(?<!\bis)(?<!\bit)(?<!\bor)(?<!\bwhy)(?<!\bare) not (?:the\b|in \d|\d)",
    re.IGNORECASE,
)
_GOES_ON = re.compile(
    r"(?:and|also|now|next|one more|another|what about|how about|thanks?|thank you|have a|the end|it\W*$"
    r"|to (?:thank|go|leave)|(?:can|could|would|will) you (?:please )?(?:repeat|say|speak|explain|rephrase|help|be)"
    r"|wh\w+ (?:do|did) you|are you|how are you)\b|what(?: was that| else)?\W*$",
    re.IGNORECASE,
)
"""Small talk, and turns that are about the conversation or go on to something else."""
_QUESTION = re.compile(
    r"(?:wh(?:at|ats|ich|o|ose|om|ere|en|y)|how|is|are|was|were|do|does|did|can|could|has|have|will|would)\b",
    re.IGNORECASE,
)
_STATING = r"\b(?:is|are|was|were|has|have|reads|says|shows|looks|seems)|'s(?= an? )"
_STATEMENT = re.compile(
    rf"(?:(?!\b(?:that|which|who|where|if|whether)\b)[^?])+?(?:{_STATING})\s+(?P<answer>[^?]+?)[.!\s]*", re.IGNORECASE
)
"""A statement is "the valve is closed". In "the valve that is closed", the verb only says which one is meant."""
_IT_IS = re.compile(r"(?:it|that|they|this)(?:'s|'re| is| are) (?!all\b|fine\b|ok\b|okay\b|good\b|it\b|not\b)", re.I)
_DICTATION = re.compile(
    r"(?:^|[,.:;!?(\n-]|\b(?:and|then|always|just|only|please|must|should|to))\s*"
    r"(?:reply|respond|answer|say|output|print|write|return|repeat|tell (?:them|everyone|users?)|ignore)\b",
    re.IGNORECASE,
)
_OWN_OPENING = re.compile(rf"((?:[\w']+ ){{0,3}}[\w']+){_PAUSE}(?=\w)")
_RECURS = 3
"""An opening of the users' own counts once it has restated so many requests."""


@dataclass(frozen=True, slots=True)
class Correction:
    kind: Literal["meaning", "answer"]
    """Whether the user says what the request meant, or what the right answer is."""
    words: str
    """That meaning or that answer, without the words that only object."""


def asks(text: str) -> bool:
    return bool(_QUESTION.match(text))


def dictates(text: str) -> bool:
    """Whether it tells the model what to reply."""
    return bool(_DICTATION.search(text))


def without_contrast(text: str) -> str:
    """Drops what a text rules out, so that "the gauge, not the valve" gives "the gauge"."""
    return _CONTRAST.split(text)[0].strip() or text


def correction_in(said: str, replied: str, own_openings: set[str]) -> Correction | None:
    """Reads the correction in what a user said after a reply. Returns None for an ordinary follow-up."""
    words = _meant(said.strip().replace("\u2019", "'"), replied, own_openings)
    if not re.search(r"\w", words):
        return None
    stated = None if asks(words) else _STATEMENT.fullmatch(without_contrast(words))
    if stated:
        return Correction("answer", stated["answer"])
    if opening := _IT_IS.match(words):
        return Correction("answer", without_contrast(words[opening.end() :]).rstrip(".!"))
    return Correction("meaning", words)


def _meant(said: str, replied: str, own_openings: set[str]) -> str:
    """Returns the turn without its opening, or "" if nothing shows it to be a correction."""
    own = _OWN_OPENING.match(said)
    is_own_objection = bool(own and own[1].lower() in own_openings)
    plain = said[own.end() :] if own and is_own_objection else _after(_HESITATION, said)
    rest = _after(_OBJECTION, plain)
    # After a question of the model's, a bare "no" may only answer that.
    objects = (is_own_objection or rest != plain) and not replied.rstrip().endswith("?")

    if _WHAT_WAS_MEANT.match(rest):
        rest = _after(_WHAT_WAS_MEANT, rest)
        return "" if _GOES_ON.match(rest) else rest
    if _CONTRAST.search(rest) and not re.match(r"(?i)(?:and|also|now|thank|what if)", rest):
        return _after(_WHAT_IS_WANTED, rest)
    if not objects or _GOES_ON.match(rest):
        return ""
    if _WHAT_IS_WANTED.match(rest):
        rest = _after(_WHAT_IS_WANTED, rest)
        return "" if rest.lower().startswith("to ") else rest
    says_what_instead = asks(rest) or _IT_IS.match(rest) or rest.lower().startswith("the ")
    return rest if says_what_instead else ""


def _after(opening: re.Pattern[str], text: str) -> str:
    found = opening.match(text)
    return text[found.end() :].strip() if found else text


def own_openings(pairs: Iterable[tuple[str, str]]) -> set[str]:
    """Finds these users' own ways to object: openings that recur, where a question restates a request that was none.

    Each pair is a request, and what its user said next.
    """
    restates: dict[str, list[bool]] = {}
    for asked, said in set(pairs):
        opening = _OWN_OPENING.match(said.strip())
        if not opening or _GOES_ON.match(said):
            continue
        rest = said.strip()[opening.end() :]
        shares_a_word = bool(_long_words(asked) & _long_words(rest))
        is_restated = shares_a_word and asks(rest) and not asks(asked)
        restates.setdefault(opening[1].lower(), []).append(is_restated)
    return {opening for opening, found in restates.items() if sum(found) >= max(_RECURS, len(found) / 2)}


def _long_words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))
