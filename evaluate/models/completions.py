"""What an endpoint's response means: a reply, a failure of one request, or a reason to stop."""

import re

from pydantic import BaseModel, ValidationError

from evaluate.errors import UserError
from evaluate.models.protocol import Failure, Reply, Request, Result, Usage

_THINKING = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.DOTALL)
"""Some servers leave a reasoning model's thoughts in its reply."""


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None


class _Token(BaseModel):
    logprob: float


class _Logprobs(BaseModel):
    content: list[_Token] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


def read_completion(body: str, request: Request) -> Result:
    """The meaning of a response with status 200."""
    try:
        completion = _Completion.model_validate_json(body)
    except ValidationError:  # a proxy's page: the model never saw the request
        return Failure("unavailable", f"the response is not a chat completion; check base_url: {excerpt(body)}")
    counts = completion.usage or _Usage()
    usage = Usage(counts.prompt_tokens or 0, counts.completion_tokens or 0)
    if not completion.choices:
        said = f"the response has no choices: {excerpt(body)}"
        return Failure("malformed" if completion.usage else "unavailable", said, usage)
    choice = completion.choices[0]
    if choice.message.refusal or choice.finish_reason == "content_filter":
        return Failure("refused", excerpt(choice.message.refusal or "the content filter stopped the reply"), usage)
    text = choice.message.content and _THINKING.sub("", choice.message.content)
    if text is None or (not text.strip() and choice.finish_reason == "length"):
        return Failure("malformed", "the reply has no text; a reasoning model needs more reasoning_tokens", usage)
    tokens = choice.logprobs.content if choice.logprobs else None
    if request.logprob and tokens is None:
        return Failure("unsupported", "the endpoint gives no log-probabilities", usage)
    text = text.removeprefix(request.start) if request.start else text.lstrip()  # some servers echo the start
    end = min((text.index(stop) for stop in request.stop if stop in text), default=None)
    cut_off = choice.finish_reason == "length" and end is None
    logprob = sum(token.logprob for token in tokens) if tokens is not None else None
    return Reply(text[:end].rstrip(), "length" if cut_off else "stop", usage, logprob)


def read_error(status: int, body: str, model: str) -> Failure:
    """The meaning of any other status. Raises when no request can succeed."""
    said = f"status {status}: {excerpt(body)}"
    if status in (401, 403):  # the body may quote part of the key
        raise UserError(f"{model} refused the key (status {status}). Set api_key_env to the variable that holds it.")
    if status == 402 or "insufficient_quota" in body:
        raise UserError(f"{model} has no quota left. Add credit, then run the same command to resume.")
    if status in (404, 405) or "model_not_found" in body:
        raise UserError(f"{model} was not found ({said}). Check the model's name, and that base_url ends in /v1.")
    if status == 400 and re.search(r"[Uu]nsupported (parameter|value)\W+(max_tokens|temperature)", body):
        raise UserError(f"{model} is a reasoning model ({said}). Set its reasoning_tokens, to 4096 for example.")
    if status in (408, 409, 429) or status >= 500:
        return Failure("unavailable", said)
    if status == 413 or re.search(r"context[ _](length|window|size)|too many tokens|too long", body, re.IGNORECASE):
        return Failure("context", said)
    return Failure("refused" if re.search(r"content_(filter|policy)", body) else "rejected", said)


def excerpt(text: str) -> str:
    return " ".join(text.split())[:300]
