"""The words of an instruction, whatever its case and punctuation."""

import re

_COMMON = frozenset(
    """a about all also an and any are as at be been but by can could did do does for from had has have he her here him
    his how i if image in into is it its many me much my no not of on one ones or photo picture s she so some that the
    their them there these they this those to up was we were what when where which who why will with would yes you
    your""".split()
)
_OPENERS = frozenset(
    """what which who whose whom where when why how
    is are was were do does did can could has have had will would should""".split()
)


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def content_words(text: str) -> set[str]:
    return set(words(text)) - _COMMON


def opens_a_question(text: str) -> bool:
    return any(word in _OPENERS for word in words(text)[:1])
