"""What a chat endpoint's response with status 200 means: a reply, or a failure of one request."""

import json
import re
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from evaluate.json_replies import field_logprobs, json_object
from evaluate.models.protocol import Failure, Reply, Request, Result, Usage
from evaluate.models.service_errors import NO_LOGPROBS, OUT_OF_ROOM, excerpt, read_error
from evaluate.models.thoughts import Content, answer_logprob, separated

_FINISH_CUT_OFF = ("length", "model_length", "max_tokens", "model_context_window_exceeded")
_FINISH_BROKEN = ("error", "abort", "network_error", "insufficient_system_resource")
_FINISH_FILTERED = r"content_filter|refusal|safety|recitation|prohibited_content|blocklist|spii|sensitive|guardrail"


class _Part(BaseModel):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thought: bool | None = None

    @property
    def is_answer(self) -> bool:
        return self.type in ("text", "output_text") and not self.thought


class _Message(BaseModel):
    content: str | list[_Part | str] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None

    @property
    def parts(self) -> list[_Part]:
        listed = [self.content] if isinstance(self.content, str) else self.content or []
        return [_Part(text=part) if isinstance(part, str) else part for part in listed]


class _Token(BaseModel):
    token: str = ""
    logprob: float | None = None


class _Logprobs(BaseModel):
    content: list[_Token] | None = None


class _Choice(BaseModel):
    message: _Message | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None
    """OpenRouter's: the provider's own word."""
    logprobs: _Logprobs | None = None
    error: Any = None


class _Details(BaseModel):
    reasoning_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    completion_tokens_details: _Details | None = None

    @property
    def thought_tokens(self) -> int:
        """Gemini counts them in the total alone."""
        unlisted = (self.total_tokens or 0) - (self.prompt_tokens or 0) - (self.completion_tokens or 0)
        details = self.completion_tokens_details or _Details()
        return max(details.reasoning_tokens or 0, unlisted)

    @property
    def billed(self) -> Usage:
        prompt = self.prompt_tokens or 0
        return Usage(prompt, max(self.completion_tokens or 0, (self.total_tokens or 0) - prompt, self.thought_tokens))


class _Completion(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    model: str | None = None
    system_fingerprint: str | None = None
    error: Any = None


_BODY: TypeAdapter[_Completion | tuple[_Completion]] = TypeAdapter(_Completion | tuple[_Completion])
"""Gemini puts a body in a list."""


def read_completion(body: str, request: Request, model: str = "The model", reasoning_tokens: int = 0) -> Result:
    """`reasoning_tokens` is the room that the request gave to thoughts. An error in the body is read as any other."""
    try:
        parsed = _BODY.validate_json(body)
    except ValidationError:  # a proxy's page: the model never saw the request
        return Failure("unavailable", f"the response is not a chat completion; check base_url: {excerpt(body)}")
    completion = parsed[0] if isinstance(parsed, tuple) else parsed
    counts = completion.usage or _Usage()
    choice = completion.choices[0] if completion.choices else None
    if error := completion.error or (choice and choice.error):
        return replace(read_error_in_body(error, model), usage=counts.billed)
    if choice is None:
        said = f"the response has no choices: {excerpt(body)}"
        return Failure("malformed" if completion.usage else "unavailable", said, counts.billed)
    result = _without_reply(choice) or _read_choice(choice, request, counts.thought_tokens, reasoning_tokens)
    if isinstance(result, Reply):
        result = replace(result, served_by=" ".join(filter(None, (completion.model, completion.system_fingerprint))))
    return replace(result, usage=counts.billed)


def read_error_in_body(error: Any, model: str) -> Failure:
    """A gateway that has already sent status 200 gives the real one as the error's code."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    if re.fullmatch(r"[45]\d\d", code):
        return read_error(int(code), json.dumps(error), model)
    failure = read_error(200, json.dumps(error), model)
    return replace(failure, kind="unavailable") if failure.kind == "rejected" else failure


def _without_reply(choice: _Choice) -> Failure | None:
    """Why the choice's text, if it has any, is no reply."""
    message = choice.message or _Message()
    reasons = ", ".join(dict.fromkeys(filter(None, (choice.finish_reason, choice.native_finish_reason))))
    if refusal := message.refusal or "".join(part.refusal or "" for part in message.parts):
        return Failure("refused", excerpt(refusal))
    if re.search(_FINISH_FILTERED, reasons, re.IGNORECASE):
        return Failure("refused", f"the content filter stopped the reply ({reasons})")
    if (choice.finish_reason or "").lower() in _FINISH_BROKEN:
        return Failure("unavailable", f"the provider broke off the reply ({reasons})")
    if not reasons and not message.content:  # as Ollama does when its runner dies
        return Failure("unavailable", "the reply has neither text nor a finish_reason")
    return None


def _read_choice(choice: _Choice, request: Request, thought_tokens: int, room: int) -> Result:
    message = choice.message or _Message()
    content = _content_of(message)
    text = content.answer.lstrip()
    if request.start:  # some servers echo it
        echoed = request.start.lstrip()
        text = text.removeprefix(echoed) if text.startswith(echoed) else content.answer
    end = min((text.index(stop) for stop in request.stop if stop in text), default=None)
    at_limit = (choice.finish_reason or "").lower() in _FINISH_CUT_OFF and not content.ended
    cut_off = at_limit and end is None
    has_thought = bool(content.thoughts or thought_tokens)
    # Thoughts that the chat template opened carry no mark until they close.
    is_still_thinking = at_limit and (not content.answer.strip() or (room > 0 and not has_thought))
    left_no_room = cut_off and has_thought and (room == 0 or thought_tokens > room)
    if is_still_thinking or left_no_room:
        return Failure("malformed", OUT_OF_ROOM)
    if content.thoughts and not content.answer.strip():
        return Failure("malformed", "the reply has thoughts and no answer; check the server's reasoning parser")
    if message.content is None:
        return Failure("malformed", f"the reply has no text (finish_reason {choice.finish_reason})")
    logprob = _logprob_of(choice, content, request)
    if request.logprob and logprob is None:
        return Failure("unsupported", NO_LOGPROBS)
    listed = choice.logprobs.content if choice.logprobs and json_object(text) else None
    fields = field_logprobs([(one.token, one.logprob or 0.0) for one in listed or ()])
    return Reply(text[:end].rstrip(), "length" if cut_off else "stop", logprob=logprob, field_logprobs=fields)


def _content_of(message: _Message) -> Content:
    content = separated("".join(part.text or "" for part in message.parts if part.is_answer))
    apart = message.reasoning or message.reasoning_content or ""
    in_parts = "".join(part.text or part.type for part in message.parts if not part.is_answer)
    return replace(content, thoughts=content.thoughts or str(apart).strip() or in_parts)


def _logprob_of(choice: _Choice, content: Content, request: Request) -> float | None:
    listed = choice.logprobs.content if choice.logprobs else None
    if listed is None or (content.answer.strip() and not listed):
        return None
    tokens = [(one.token, one.logprob) for one in listed if one.logprob is not None]
    return answer_logprob(tokens, content, request.stop) if len(tokens) == len(listed) else None
