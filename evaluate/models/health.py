"""Stops a run whose model cannot serve it: at one opening call, or once all its replies prove useless."""

import logging
import threading
from collections.abc import Callable, Sequence

from PIL import Image

from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.models.endpoint import Endpoint
from evaluate.models.meter import MeteredModel
from evaluate.models.protocol import Failure, Model, Request, Result, Turn

log = logging.getLogger(__name__)
OPENING = "Reply with the word OK."
_PROBE_TOKENS, _ANSWER_TOKENS = 4, 64
"""A probe of what a model can do asks for at most the first, and a thought that may be cut off for over the second."""
_PATIENCE, _TEACHER_PATIENCE, _FEWEST = 24, 12, 3


def opening_call(role: str, meter: MeteredModel, model: Model, with_image: bool) -> None:
    """Raises if the work would fail too. It holds nothing of the user's.

    A reply that is refused or cut off may be this request's fault alone.
    """
    images = [Picture.of(Image.new("RGB", (64, 64), "white"))] if with_image else []
    (result,) = meter.complete([Request((Turn("user", OPENING, images),), max_tokens=16)], check=model)
    if isinstance(result, Failure) and result.kind in ("unavailable", "rejected", "unsupported"):
        text_only = with_image and not result.retryable
        remedy = f"If it takes no images, set {role}.images=false." if text_only else "Check its name and base_url."
        raise UserError(f"The {role} failed its first call ({result.message}). {remedy}")


def list_models(role: str, endpoint: Endpoint) -> None:
    """For an endpoint whose every reply is dear. Listing its models shows a wrong address or key, and little else."""
    import openai

    try:
        endpoint.client().with_options(max_retries=min(2, endpoint.retries)).models.with_raw_response.list()
    except openai.APIConnectionError as error:
        raise UserError(f"The {role}, {endpoint.label}, cannot be reached ({error}). Check its base_url.") from None
    except openai.APIStatusError as error:
        if error.status_code == 401 and "scope" not in error.response.text:  # a key may be barred from the list alone
            raise UserError(f"The {role}, {endpoint.label}, refused the key. Check its api_key_env.") from None


class ReplyWatch:
    """Notices that a role has not given one usable reply. A single one, to any prompt, ends the watch.

    A wordy prompt may come before a terse one, so answers that are cut off stop the run only once they are a quarter
    of the `planned_calls`. Unless `stops`, there is a warning at the end instead. Replies that stop a run go to
    `forget`, so that they do not outlive the fix.
    """

    def __init__(self, role: str, planned_calls: int | None, stops: bool, forget: Callable[[list[str]], None]) -> None:
        self._role, self._planned, self._stops, self._forget = role, planned_calls, stops, forget
        self._lock = threading.Lock()
        self._has_usable = False
        self._empty: dict[str, str] = {}
        self._cut_off: dict[str, int] = {}

    def note(self, requests: Sequence[Request], results: Sequence[Result]) -> None:
        with self._lock:
            for request, result in zip(requests, results, strict=True):
                if self._has_usable or (request.max_tokens <= _PROBE_TOKENS and not request.images):
                    continue
                if isinstance(result, Failure):
                    self._empty |= {request.key: result.message} if result.kind == "malformed" else {}
                elif not result.text.strip() and not result.scores:
                    self._empty[request.key] = ""
                elif result.finish == "length" and not request.start and self._role != "judge":  # one word is enough
                    self._cut_off[request.key] = request.max_tokens
                else:
                    self._has_usable = True
            if self._stops and not self._has_usable and self._is_enough():
                self._stop()

    def finish(self) -> None:
        """At the end of the work, which may have been too short for `note` to judge."""
        if self._has_usable or len(self._empty) + len(self._cut_off) < _FEWEST:
            return
        if self._stops and self._planned is not None:
            self._stop()
        log.warning("%s", self._cause())

    def _stop(self) -> None:
        self._forget([*self._empty, *self._cut_off])
        raise UserError(self._cause())

    def _is_enough(self) -> bool:
        if self._role == "teacher":
            return len(self._empty) + len(self._cut_off) >= _TEACHER_PATIENCE
        answers = sum(limit <= _ANSWER_TOKENS for limit in self._cut_off.values())
        too_many_answers = self._planned is not None and answers >= max(_PATIENCE, self._planned / 4)
        return too_many_answers or (len(self._empty) >= _PATIENCE and not self._cut_off)

    def _cause(self) -> str:
        role, count = self._role, len(self._empty) + len(self._cut_off)
        thinking = f"If it thinks first, raise {role}.reasoning_tokens, or set {role}.reasoning_effort=none."
        if len(self._cut_off) > len(self._empty):
            limit = min(self._cut_off.values())
            remedy = "Choose a teacher that keeps to its instructions."
            if role != "teacher":
                remedy = "Raise prompt.max_tokens, or ask for a short answer in prompt.template."
            return f"All {count} replies of the {role} were cut off, at {limit} tokens or more. {remedy} {thinking}"
        if said := next(filter(None, self._empty.values()), ""):
            return f"All {count} replies of the {role} were empty: {said}."
        return f"All {count} replies of the {role} were empty. Check the server's chat template. {thinking}"
