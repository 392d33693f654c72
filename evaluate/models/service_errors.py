"""What an endpoint's error means: the failure of one request, or a `UserError` when no request can succeed.

The services agree on neither statuses nor shapes, so an error's words decide.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from evaluate.errors import UserError
from evaluate.models.protocol import Failure

OUT_OF_ROOM = (
    "the reply was cut off while the model was thinking; raise its reasoning_tokens (to 4096 or more), or turn "
    "thinking down with reasoning_effort=none or low"
)
NO_LOGPROBS = "the endpoint gives no log-probabilities; search.portable=true learns an experience that needs none"

_EXCERPT_CHARACTERS = 500
"""This holds any service's explanation, and keeps a whole page of HTML out of a message."""
_NOT_WORDS = frozenset({"input", "flagged_input", "ctx", "url", "links", "@type", "object", "user_id", "request_id"})
"""These keys echo the request, or say nothing of the cause."""

_BAD_KEY = r"valid api.key|api.key.(not valid|invalid|expired)|incorrect api key|missing.*authorization"
_NO_QUOTA = r"insufficient_quota|credit balance|billing.hard.limit|api usage limits|PerDay|models-per-day"
_NO_MODEL = r"model_not_found|invalid.model\b|not a valid model|model name format|model \S+ not found"
_FLAGGED_AS_403 = r"moderation|flagged|request blocked(:| by)"
_FILTERED = (
    r"content.(filter|policy|management)|ResponsibleAI|moderation.blocked|flagged|safety system|invalid_prompt"
    r"|data_inspection_failed"
)
_OVERFLOW = (
    r"context.(length|window|size)|maximum (model|prompt) length|max_model_len|too many tokens|too long"
    r"|input token count|too large (to process|for)|reduce the length"
)
_TOO_MANY_IMAGES = (
    r"at most [1-9]\d* image|supports? (only )?(one|a single|up to \d+) image|too many images|images exceeds"
)
_NO_IMAGES = (
    r"at most 0 image|not a multi-?modal|not support (image|vision|multi-?modal)|that support image input"
    r"|image(s|_url| input)? (is|are) (not|only) (supported|enabled)|missing data required for image input"
)
_UNWANTED = (
    r"unsupported|unknown|unrecogni[sz]ed|unexpected|deprecated|forbidden|mandatory|cannot|invalid\b"
    r"|n[o']t (be )?(support|permit|allow|enabled|accept|available)|only|must be"
)
_OTHER_API_VERSION = r"only for api.version|api.version.*not supported|unsupported api.version"


@dataclass(frozen=True, slots=True)
class _ServiceError:
    status: int
    body: str
    words: str
    """The texts in the body that may name the cause."""

    @property
    def quoted(self) -> str:
        """The status and the service's own words, for a message."""
        return f"status {self.status}: {excerpt(self.words)}"

    @property
    def is_busy(self) -> bool:
        """Whether the status is one that may pass: a time-out, a conflict, a rate limit or the server's fault."""
        return self.status in (408, 409, 429) or self.status >= 500

    def says(self, pattern: str) -> bool:
        return re.search(pattern, self.words, re.IGNORECASE) is not None


def read_error(status: int, body: str, model: str) -> Failure:
    """Returns the failure of one request, or raises `UserError` when no request can succeed.

    Both keep the service's words. The order of the checks matters: a 403, for example, denies access only if it is
    not about this one request.
    """
    error = _ServiceError(status, body, _words_in(body))
    _check_key_and_quota(error, model)
    if _is_refusal(error):
        return Failure("refused", error.quoted)
    if remedy := _remedy_for_missing_ability(error):
        return Failure("unsupported", f"{error.quoted}; {remedy}")
    _check_model_and_address(error, model)
    if error.says("output limit was reached"):
        return Failure("malformed", f"{OUT_OF_ROOM} ({error.quoted})")
    if _is_overflow(error):
        remedy = "give the server a longer context, or lower image_size or reasoning_tokens"
        return Failure("context", f"{error.quoted}; {remedy}")
    if error.is_busy and not error.says("unsupported param"):
        return Failure("unavailable", error.quoted)
    return Failure("rejected", error.quoted)


def read_error_in_body(error: Any, model: str) -> Failure:
    """Reads an error that came with status 200. A gateway then gives the real status as the error's code."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    if re.fullmatch(r"[45]\d\d", code):
        return read_error(int(code), json.dumps(error), model)
    failure = read_error(200, json.dumps(error), model)
    if failure.kind == "rejected":
        return replace(failure, kind="unavailable")
    return failure


def rejected_parameter(failure: Failure, optional: Collection[str]) -> str | None:
    """Returns the first of the `optional` parameters that the service objects to, if it objects to any."""
    if failure.kind != "rejected" or not re.search(_UNWANTED, failure.message, re.IGNORECASE):
        return None
    named = [word for word in re.findall(r"\w+", failure.message.lower()) if word in optional]
    if "max_tokens" in named and not re.search("max_completion_tokens|nsupported param", failure.message):
        return None  # the objection is to the number, and a request is never sent without a limit
    if named:
        return str(named[0])
    if "reasoning_effort" in optional and re.search("reasoning|think", failure.message, re.IGNORECASE):
        return "reasoning_effort"  # which most services know by a name of their own
    return None


def excerpt(text: str) -> str:
    """Returns the beginning of a text, on one line."""
    return " ".join(text.split())[:_EXCERPT_CHARACTERS]


def _check_key_and_quota(error: _ServiceError, model: str) -> None:
    if error.status == 401 or (error.status in (400, 403) and error.says(_BAD_KEY)):
        quoted = re.sub(r"\S*\*{3,}\S*", "[key]", error.quoted)  # it may quote both ends of the key
        raise UserError(f"{model} refused the key ({quoted}). Set api_key_env to the variable that holds it.")
    if error.status == 402 or (error.status < 500 and error.says(_NO_QUOTA)):
        raise UserError(
            f"{model} has no quota left ({error.quoted}). Add credit or wait, then run the same command to resume."
        )


def _is_refusal(error: _ServiceError) -> bool:
    """Tells whether a content filter has turned down this one input."""
    if error.says("PROHIBITED_CONTENT"):
        return True
    if error.status != 403:
        return not error.is_busy and error.says(_FILTERED)
    if '"flagged_input"' in error.body:
        return True
    return error.says(_FLAGGED_AS_403) and not error.says("your (account|organi[sz]ation)")


def _remedy_for_missing_ability(error: _ServiceError) -> str | None:
    """Says what to do if the request needs images or log-probabilities, and the service does not offer them."""
    if error.says(_NO_IMAGES):
        return "serve a model that takes images, or set images=false for a teacher"
    if error.says(_TOO_MANY_IMAGES):
        return "let the server take more images (vLLM: --limit-mm-per-prompt)"
    if not error.is_busy and error.says("logprobs"):
        return NO_LOGPROBS
    return None


def _check_model_and_address(error: _ServiceError, model: str) -> None:
    quoted = error.quoted
    if error.status == 403 or error.says("location is not supported"):
        raise UserError(
            f"{model} denies access ({quoted}). Check what the key's account may use, or name another model."
        )
    if error.status in (404, 405, 410) or (not error.is_busy and error.says(_NO_MODEL)):
        raise UserError(f"{model} was not found ({quoted}). Check the model's name, and that base_url ends in /v1.")
    if error.status == 400 and error.says(_OTHER_API_VERSION):
        raise UserError(f"{model} needs another api_version ({quoted}). Set it, or end base_url in /openai/v1.")


def _is_overflow(error: _ServiceError) -> bool:
    """Tells whether the request is too long for the model."""
    if error.status == 413 or error.says("request too large for"):
        return True
    can_overflow = not error.is_busy or error.status == 500  # as llama.cpp and Ollama report it
    return can_overflow and error.says(_OVERFLOW)


def _words_in(body: str) -> str:
    try:
        texts = dict.fromkeys(_texts_in(json.loads(body)))
    except ValueError:  # a proxy's page
        return body
    return "; ".join(texts) or body


def _texts_in(value: Any) -> Iterator[str]:
    """Yields the texts at any depth of a JSON value, with those under "error" and "message" first."""
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict):
        for key in sorted(value.keys() - _NOT_WORDS, key=lambda key: (key not in ("error", "message"), key)):
            yield from _texts_in(value[key])
