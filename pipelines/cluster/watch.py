"""Stops a run whose model gives no usable reply, before it spends its budget on more of them."""

import logging
import threading
from collections.abc import Callable, Sequence

from evaluate.errors import UserError
from evaluate.models.protocol import Failure, Reply, Request, Result

log = logging.getLogger(__name__)
_PROBE_TOKENS = 4
"""A probe of what a model can do asks for at most so many tokens. Its reply is meant to be cut off."""
_ANSWER_TOKENS = 64
"""A request for more tokens than this asks for a thought, which may be cut off without harm."""
_PATIENCE = 24
"""So many unusable replies, and not one usable, stop a run."""
_TEACHER_PATIENCE = 12
"""The teacher gets fewer calls, and they cost more."""
_FEWEST = 3
"""Fewer unusable replies may be the fault of their rows, so they are not even reported."""


class ReplyWatch:
    """Notices that a role has not given one usable reply. A single one, to any prompt, ends the watch.

    A wordy prompt may come before a terse one, so answers that are cut off stop the run only once they are a quarter
    of the `planned_calls`. Unless `stops`, there is a warning at the end instead. Replies that stop a run go to
    `forget`, so that they do not outlive the fix.
    """

    def __init__(self, role: str, planned_calls: int | None, stops: bool, forget: Callable[[list[str]], None]) -> None:
        self._role = role
        self._planned = planned_calls
        self._stops = stops
        self._forget = forget
        self._lock = threading.Lock()
        self._has_usable = False
        self._empty: dict[str, str] = {}
        """The requests that got no text, each with its failure's message if there was one."""
        self._cut_off: dict[str, int] = {}
        """The requests whose replies were cut off, each with its limit on tokens."""

    @property
    def _unusable(self) -> int:
        return len(self._empty) + len(self._cut_off)

    def note(self, requests: Sequence[Request], results: Sequence[Result]) -> None:
        """Looks at a call's results, and raises `UserError` if the run should stop."""
        with self._lock:
            for request, result in zip(requests, results, strict=True):
                is_probe = request.max_tokens <= _PROBE_TOKENS and not request.images
                if not (self._has_usable or is_probe):
                    self._note_one(request, result)
            if self._stops and not self._has_usable and self._is_enough():
                self._stop()

    def _note_one(self, request: Request, result: Result) -> None:
        if isinstance(result, Failure):
            if result.kind == "malformed":
                self._empty[request.key] = result.message
        elif not (result.text.strip() or result.scores or result.features):
            self._empty[request.key] = ""
        elif self._is_too_short(request, result):
            self._cut_off[request.key] = request.max_tokens
        else:
            self._has_usable = True

    def _is_too_short(self, request: Request, reply: Reply) -> bool:
        """Of a judge's reply, and of one whose start was given, the first word is enough."""
        return reply.finish == "length" and not request.start and self._role != "judge"

    def finish(self) -> None:
        """Raises or warns at the end of the work, which may have been too short for `note` to judge."""
        if self._has_usable or self._unusable < _FEWEST:
            return
        if self._stops and self._planned is not None:
            self._stop()
        log.warning("%s", self._cause())

    def _stop(self) -> None:
        self._forget([*self._empty, *self._cut_off])
        raise UserError(self._cause())

    def _is_enough(self) -> bool:
        """Tells whether so many replies have been unusable that the next ones will be too."""
        if self._role == "teacher":
            return self._unusable >= _TEACHER_PATIENCE
        if not self._cut_off:
            return len(self._empty) >= _PATIENCE
        if self._planned is None:
            return False
        cut_off_answers = sum(limit <= _ANSWER_TOKENS for limit in self._cut_off.values())
        return cut_off_answers >= max(_PATIENCE, self._planned / 4)

    def _cause(self) -> str:
        role = self._role
        count = self._unusable
        thinking = f"If it thinks first, raise {role}.reasoning_tokens, or set {role}.reasoning_effort=none."
        if len(self._cut_off) > len(self._empty):
            limit = min(self._cut_off.values())
            if role == "teacher":
                remedy = "Choose a teacher that keeps to its instructions."
            else:
                remedy = "Raise prompt.max_tokens, or ask for a short answer in prompt.template."
            return f"All {count} replies of the {role} were cut off, at {limit} tokens or more. {remedy} {thinking}"
        messages = [message for message in self._empty.values() if message]
        if messages:
            return f"All {count} replies of the {role} were empty: {messages[0]}."
        return f"All {count} replies of the {role} were empty. Check the server's chat template. {thinking}"
