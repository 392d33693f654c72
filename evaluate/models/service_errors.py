"""What a service's error means. The services agree on neither statuses nor shapes, so its words decide."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from evaluate.errors import UserError
from evaluate.models.protocol import Failure

OUT_OF_ROOM = (
    "the reply was cut off while the model was thinking; raise its reasoning_tokens (to 4096 or more), or turn "
    "thinking down with reasoning_effort=none or low"
)
NO_LOGPROBS = "the endpoint gives no log-probabilities; search.portable=true learns an experience that needs none"

_SHORT_KEY = 12
_NOT_WORDS = frozenset({"input", "flagged_input", "ctx", "url", "links", "@type", "object", "user_id", "request_id"})
"""Keys that echo the request, or say nothing of the cause."""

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
_TOO_MANY_IMAGES = r"at most [1-9]\d* image|supports? (only )?(one|a single|up to \d+) image|too many images"
_NO_IMAGES = (
    r"at most 0 image|not a multi-?modal|not support (image|vision|multi-?modal)|that support image input"
    r"|image(s|_url| input)? (is|are) (not|only) (supported|enabled)|missing data required for image input"
)
_UNWANTED = (
    r"unsupported|unknown|unrecogni[sz]ed|unexpected|deprecated|forbidden|mandatory|cannot|invalid\b"
    r"|n[o']t (be )?(support|permit|allow|enabled|accept|available)|only|must be"
)


def read_error(status: int, body: str, model: str) -> Failure:
    """The failure of one request. Raises `UserError` when no request can succeed. Both keep the service's words."""
    words = _words_of(body)
    said = f"status {status}: {excerpt(words)}"

    def says(pattern: str) -> bool:
        return re.search(pattern, words, re.IGNORECASE) is not None

    is_busy = status in (408, 409, 429) or status >= 500
    if status == 401 or (status in (400, 403) and says(_BAD_KEY)):
        said = re.sub(r"\S*\*{3,}\S*", "[key]", said)  # it may quote both ends of the key
        raise UserError(f"{model} refused the key ({said}). Set api_key_env to the variable that holds it.")
    if status == 402 or (status < 500 and says(_NO_QUOTA)):
        raise UserError(f"{model} has no quota left ({said}). Add credit or wait, then run the same command to resume.")
    is_flagged = '"flagged_input"' in body or (says(_FLAGGED_AS_403) and not says("your (account|organi[sz]ation)"))
    if status == 403 and is_flagged:
        return Failure("refused", said)
    if says("PROHIBITED_CONTENT") or (status != 403 and not is_busy and says(_FILTERED)):
        return Failure("refused", said)
    if says(_NO_IMAGES):
        return Failure("unsupported", f"{said}; serve a model that takes images, or set images=false for a teacher")
    if says(_TOO_MANY_IMAGES):
        return Failure("unsupported", f"{said}; let the server take more images (vLLM: --limit-mm-per-prompt)")
    if not is_busy and says("logprobs"):
        return Failure("unsupported", f"{said}; {NO_LOGPROBS}")
    if status == 403 or says("location is not supported"):
        raise UserError(f"{model} denies access ({said}). Check what the key's account may use, or name another model.")
    if status in (404, 405, 410) or (not is_busy and says(_NO_MODEL)):
        raise UserError(f"{model} was not found ({said}). Check the model's name, and that base_url ends in /v1.")
    if status == 400 and says(r"only for api.version|api.version.*not supported|unsupported api.version"):
        raise UserError(f"{model} needs another api_version ({said}). Set it, or end base_url in /openai/v1.")
    if says("output limit was reached"):
        return Failure("malformed", f"{OUT_OF_ROOM} ({said})")
    can_overflow = not is_busy or status == 500  # as llama.cpp and Ollama report it
    if status == 413 or (can_overflow and says(_OVERFLOW)) or says("request too large for"):
        remedy = "give the server a longer context, or lower image_size or reasoning_tokens"
        return Failure("context", f"{said}; {remedy}")
    if is_busy and not says("unsupported param"):
        return Failure("unavailable", said)
    return Failure("rejected", said)


def rejected_parameter(failure: Failure, optional: Collection[str]) -> str | None:
    """The first of these parameters that the service objects to, if it objects to any."""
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
    return " ".join(text.split())[:500]


def _words_of(body: str) -> str:
    try:
        content = json.loads(body)
    except ValueError:  # a proxy's page
        return body
    return "; ".join(dict.fromkeys(_texts_in(content))) or body


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict):
        for key in sorted(value.keys() - _NOT_WORDS, key=lambda key: (key not in ("error", "message"), key)):
            yield from _texts_in(value[key])


def without_key(body: str, key: str, is_error: bool) -> str:
    """Also where JSON or an address has escaped it.

    A server that needs no key is given a short word, which an answer may well hold. That is hidden only in an error,
    or after "Bearer".
    """
    if not key or (body.find(max(re.split(r"[^A-Za-z0-9]", key), key=len)) < 0 and "\\u00" not in body):
        return body
    spelled = "".join(
        rf"(?:\\{{0,{3 * (not one.isalnum())}}}{re.escape(one)}|(?i:\\{{1,2}}u00{ord(one):02x}|%{ord(one):02x}))"
        for one in key
    )
    if len(key) < _SHORT_KEY:
        is_word = key.isalpha() or key.isdigit()
        is_error = is_error or bool(re.search(r'"error": *["{]', body))
        before = r"(?<=Bearer )" if is_word and not is_error else r"(?:(?<![\w\\])|(?<=\\[nrt]))"
        spelled = rf"{before}{spelled}(?!\w)"
    return re.sub(spelled, "[key]", body)
