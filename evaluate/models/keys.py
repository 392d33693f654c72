"""Reads an API key from the environment, and hides it in what a service sends back."""

import os
import re

from evaluate.errors import UserError

_SHORT_KEY = 12
"""A key with fewer characters is a stand-in such as "EMPTY" or "ollama", which can also be part of ordinary text."""
_AFTER_BEARER = r"(?<=Bearer )"
_AT_START_OF_WORD = r"(?:(?<![\w\\])|(?<=\\[nrt]))"
"""In JSON, a word also starts after an escaped line break or tab."""


def key_in(variable: str, setting: str, who: str) -> str:
    """Returns the key in an environment variable. For the error, `setting` is where `who` was given that name."""
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        shown = variable if variable.isupper() else f"named by {setting}"  # or else it may be the key itself
        raise UserError(f"{who} needs a key, and the variable {shown} holds none. Export it.")
    return key


def without_key(body: str, key: str, is_error: bool) -> str:
    """Replaces the key with "[key]", also where JSON or an address has escaped it.

    A server that needs no key is given a short word, which an answer may well hold. That is hidden only in an error,
    or after "Bearer".
    """
    if not key or not _may_hold(body, key):
        return body
    pattern = "".join(map(_any_spelling, key))
    if len(key) < _SHORT_KEY:
        is_word = key.isalpha() or key.isdigit()
        is_error = is_error or bool(re.search(r'"error": *["{]', body))
        before = _AFTER_BEARER if is_word and not is_error else _AT_START_OF_WORD
        pattern = rf"{before}{pattern}(?!\w)"
    return re.sub(pattern, "[key]", body)


def _may_hold(body: str, key: str) -> bool:
    """Rules out most bodies quickly. Letters and digits stay as they are, unless JSON writes them by their codes."""
    longest_plain_part = max(re.split(r"[^A-Za-z0-9]", key), key=len)
    return longest_plain_part in body or "\\u00" in body


def _any_spelling(character: str) -> str:
    """Returns a pattern for a character as it is, in JSON, in JSON that is quoted within JSON, or in an address."""
    backslashes = "" if character.isalnum() else r"\\{0,3}"
    code = f"{ord(character):02x}"
    return rf"(?:{backslashes}{re.escape(character)}|(?i:\\{{1,2}}u00{code}|%{code}))"
