"""Guesses a reply's next tokens, so that one forward pass can check several. A wrong guess changes no reply."""

from collections.abc import Sequence

_COPIED = {3: 6, 2: 4, 1: 2}
"""For a match of so many tokens, how many of those after it are guessed. A longer match is likelier to go on."""


def guesses(prompt: Sequence[int], reply: Sequence[int], closing: int | None, most: int) -> list[tuple[int, ...]]:
    """At most `most` ways for the reply to go on. Each is one token longer than an earlier one, or is a single token.

    A rewrite mostly copies its prompt. A short answer mostly ends as the last one did, with the token `closing`.
    """
    found: list[tuple[int, ...]] = []
    if closing is not None and closing != reply[-1]:
        found.append((closing,))
    copied = _after_longest_match(prompt, reply)
    found += [copied[:length] for length in range(1, len(copied) + 1)]
    return list(dict.fromkeys(found))[:most]


def _after_longest_match(prompt: Sequence[int], reply: Sequence[int]) -> tuple[int, ...]:
    """What follows the reply's last tokens, where the prompt last has them."""
    for length, count in _COPIED.items():
        ending = list(reply[-length:])
        if len(ending) < length:
            continue
        for end in range(len(prompt) - 1, length - 1, -1):
            if prompt[end - 1] == ending[-1] and list(prompt[end - length : end]) == ending:
                return tuple(prompt[end : end + count])
    return ()
