"""The prompt texts, and the one way in which they are filled in."""

import functools
import re
from importlib import resources

_PLACEHOLDER = re.compile(r"\{(\w+)(\??)\}")


@functools.cache
def prompt(name: str) -> str:
    return resources.files(__name__).joinpath(f"{name}.txt").read_text(encoding="utf-8").strip()


def fill(template: str, /, **values: str) -> str:
    """Replace each `{name}` in one pass, so that braces in a value, or around any other word, stay text.

    `{name?}` makes the value end in a question mark.
    """

    def value(match: re.Match[str]) -> str:
        if match[1] not in values:
            return match[0]
        return values[match[1]].rstrip("?.! ") + "?" if match[2] else values[match[1]]

    return _PLACEHOLDER.sub(value, template)


def placeholders(template: str) -> set[str]:
    return {match[1] for match in _PLACEHOLDER.finditer(template)}
