"""Reads an endpoint's chat completion: a reply without its thoughts, or the reason why there is none."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from evaluate.models.protocol import Failure, Reply, Request, Result, Usage
from evaluate.models.service_errors import NO_LOGPROBS, OUT_OF_ROOM, excerpt, read_error_in_body
from evaluate.models.thoughts import END_OF_TURN, answer_logprob, without_thoughts
from evaluate.replies import field_logprobs, json_object

Json = dict[str, Any]
_BOX = re.compile(r"<\|(?:begin|end)_of_box\|>")
"""GLM-V wraps its answer in these."""
_FINISH_CUT_OFF = ("length", "model_length", "max_tokens", "model_context_window_exceeded")
_FINISH_BROKEN = ("error", "abort", "network_error", "insufficient_system_resource")
_FINISH_FILTERED = r"content_filter|refusal|safety|recitation|prohibited_content|blocklist|spii|sensitive|guardrail"


@dataclass(frozen=True, slots=True)
class _Thinking:
    """How many tokens a model thought for, and how many it was allowed."""

    tokens: int
    """As the service counts them. It is 0 where the service does not say."""
    room: int


@dataclass(frozen=True, slots=True)
class _Written:
    """What a model wrote, taken apart."""

    thoughts: str
    answer: str
    has_ended_turn: bool
    """Whether the model ended its turn, and the server let it write on."""


def read_completion(body: str, request: Request, model: str = "The model", reasoning_tokens: int = 0) -> Result:
    """Reads the body of a response with status 200. An error in it is read as any other error.

    `reasoning_tokens` is the room that the request gave to thoughts.
    """
    try:
        return _read_body(body, request, model, reasoning_tokens)
    except (ValueError, TypeError, AttributeError, LookupError):  # a proxy's page: the model never saw the request
        return Failure("unavailable", f"the response is not a chat completion; check base_url: {excerpt(body)}")


def _read_body(body: str, request: Request, model: str, reasoning_tokens: int) -> Result:
    completion = json.loads(body)
    if isinstance(completion, list):  # as Gemini sends it
        (completion,) = completion
    counts = completion.get("usage") or {}
    usage = _read_usage(counts)
    choices = completion.get("choices")
    choice = choices[0] if choices else {}
    if error := completion.get("error") or choice.get("error"):
        return replace(read_error_in_body(error, model), usage=usage)
    if not choices:
        return Failure("malformed" if counts else "unavailable", f"no choices in: {excerpt(body)}", usage)
    result = _read_choice(choice, request, _Thinking(tokens=_thought_tokens(counts), room=reasoning_tokens))
    served_by = " ".join(_values_of(completion, "model", "system_fingerprint"))
    if isinstance(result, Failure):
        return replace(result, usage=usage)
    return replace(result, usage=usage, served_by=served_by)


def _read_usage(counts: Json) -> Usage:
    """Returns what is billed, which includes the thoughts."""
    prompt = _count(counts, "prompt_tokens")
    beyond_prompt = _count(counts, "total_tokens") - prompt
    details = counts.get("prompt_tokens_details") or {}
    return Usage(
        prompt_tokens=prompt,
        completion_tokens=max(_count(counts, "completion_tokens"), beyond_prompt, _thought_tokens(counts)),
        cached_tokens=_count(details, "cached_tokens"),
        cache_write_tokens=_count(details, "cache_write_tokens"),
    )


def _thought_tokens(counts: Json) -> int:
    """Counts the tokens of the thoughts. Gemini does not list them, and has them in the total alone."""
    details = counts.get("completion_tokens_details") or {}
    listed: int = details.get("reasoning_tokens") or 0
    unlisted = _count(counts, "total_tokens") - _count(counts, "prompt_tokens") - _count(counts, "completion_tokens")
    return max(listed, unlisted)


def _count(counts: Json, name: str) -> int:
    return int(counts.get(name) or 0)


def _values_of(fields: Json, *names: str) -> list[str]:
    """Returns the values under these names that are not empty."""
    return [fields[name] for name in names if fields.get(name)]


def _read_choice(choice: Json, request: Request, thinking: _Thinking) -> Result:
    message = choice.get("message") or {}
    finish = (choice.get("finish_reason") or "").lower()
    parts = _parts_of(message)
    if failure := _refused_or_broken_off(choice, message, parts, finish):
        return failure

    written = _take_apart(message, parts)
    text = _without_echo(written.answer, request.start)
    stop_at = min((text.index(stop) for stop in request.stop if stop in text), default=None)
    reached_limit = finish in _FINISH_CUT_OFF and not written.has_ended_turn
    is_cut_off = reached_limit and stop_at is None
    if reached_limit and _thoughts_took_the_room(written, thinking, is_cut_off):
        return Failure("malformed", OUT_OF_ROOM)
    if written.thoughts and not written.answer.strip():
        return Failure("malformed", "the reply has thoughts and no answer; check the server's reasoning parser")
    if message.get("content") is None:
        return Failure("malformed", f"the reply has no text (finish_reason {finish})")

    listed = (choice.get("logprobs") or {}).get("content")
    tokens = [(one.get("token", ""), one["logprob"]) for one in listed or () if one.get("logprob") is not None]
    logprob = None
    if _has_every_logprob(listed, tokens, written.answer):
        logprob = answer_logprob(tokens, written.thoughts, written.answer.strip(), request.stop)
    if request.logprob and logprob is None:
        return Failure("unsupported", NO_LOGPROBS)
    return Reply(
        text=text[:stop_at].rstrip(),
        finish="length" if is_cut_off else "stop",
        logprob=logprob,
        field_logprobs=field_logprobs(tokens) if json_object(text) else {},
    )


def _parts_of(message: Json) -> list[Json]:
    """Returns a message's content as a list of parts, whether it came as a list or as one text."""
    content = message.get("content")
    if isinstance(content, list):
        return [{"text": part} if isinstance(part, str) else part for part in content]
    if content is None or isinstance(content, str):
        return [{"text": content or ""}]
    raise TypeError("the content is no text")


def _refused_or_broken_off(choice: Json, message: Json, parts: list[Json], finish: str) -> Failure | None:
    reasons = ", ".join(dict.fromkeys(_values_of(choice, "finish_reason", "native_finish_reason")))
    refusal = message.get("refusal") or "".join(part.get("refusal") or "" for part in parts)
    if refusal:
        return Failure("refused", excerpt(refusal))
    if re.search(_FINISH_FILTERED, reasons, re.IGNORECASE):
        return Failure("refused", f"the content filter stopped the reply ({reasons})")
    if finish in _FINISH_BROKEN:
        return Failure("unavailable", f"the provider broke off the reply ({reasons})")
    if not reasons and not message.get("content"):  # as Ollama does when its runner dies
        return Failure("unavailable", "the reply has neither text nor a finish_reason")
    return None


def _take_apart(message: Json, parts: list[Json]) -> _Written:
    """Finds the thoughts wherever the service puts them: in the text, in a field, or in parts of their own."""
    text = "".join(part.get("text") or "" for part in parts if _is_spoken(part))
    thoughts_in_text, answer = without_thoughts(text)
    thoughts_in_field = str(message.get("reasoning") or message.get("reasoning_content") or "")
    thoughts_in_parts = "".join(part.get("text") or part.get("type", "text") for part in parts if not _is_spoken(part))

    answer, *past_the_end = END_OF_TURN.split(answer)
    if "<s>" not in answer:  # after that opening tag, </s> is HTML and no end token
        answer = re.sub(r"</s>\s*\Z", "", answer)
    return _Written(
        thoughts=thoughts_in_text.strip() or thoughts_in_field.strip() or thoughts_in_parts,
        answer=_BOX.sub("", answer),
        has_ended_turn=bool(past_the_end),
    )


def _is_spoken(part: Json) -> bool:
    return part.get("type", "text") in ("text", "output_text") and not part.get("thought")


def _without_echo(answer: str, start: str) -> str:
    """Returns what follows the `start` that the request gave, which some servers repeat."""
    if not answer.lstrip().startswith(start.lstrip()):
        return answer  # a space at its beginning sets it apart from the start
    return answer.lstrip().removeprefix(start.lstrip())


def _thoughts_took_the_room(written: _Written, thinking: _Thinking, is_cut_off: bool) -> bool:
    """Tells whether thoughts are the reason why a reply reached its limit on tokens."""
    if not written.answer.strip():
        return True
    if not (written.thoughts or thinking.tokens):
        # Thoughts that the chat template opened carry no mark until they close, so they look like an answer.
        return thinking.room > 0
    return is_cut_off and (thinking.room == 0 or thinking.tokens > thinking.room)


def _has_every_logprob(listed: list[Json] | None, tokens: list[tuple[str, float]], answer: str) -> bool:
    """Tells whether each listed token came with a log-probability. Only an empty answer may have no tokens."""
    if listed is None or len(tokens) != len(listed):
        return False
    return bool(tokens) or not answer.strip()
