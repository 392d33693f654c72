"""A model behind an OpenAI-compatible chat endpoint."""

import base64
import functools
import os
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator

from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.models.completions import read_completion, read_error
from evaluate.models.protocol import Abilities, Failure, ModelInfo, Request, Result, Turn

_OPENAI = "https://api.openai.com/v1"


class HostedModel(BaseModel):
    """Sends one request at a time, and retries those that may heal."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field(min_length=1)
    base_url: str | None = None
    """OpenAI's own by default."""
    api_key_env: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The variable that holds the key. OPENAI_API_KEY is read unasked for OpenAI's own address only."""
    reasoning_tokens: int = Field(0, ge=0)
    """Above 0 for a reasoning model: the tokens that it may think for, on top of the reply's."""
    images: bool = True
    image_size: int = Field(1024, ge=32)
    """Images are scaled down to this many pixels on their longer side."""
    concurrency: int = Field(8, ge=1)
    timeout: float = Field(120, gt=0)
    retries: int = Field(5, ge=0)

    _client: Any = PrivateAttr(None)

    @field_validator("base_url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        parts = urlsplit(url or _OPENAI)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
            raise ValueError("give an address such as http://localhost:8000/v1, with no key or password in it")
        return url and url.rstrip("/")

    @property
    def url(self) -> str:
        return self.base_url or _OPENAI

    def key(self) -> str:
        variable = self.api_key_env or ("OPENAI_API_KEY" if self.url == _OPENAI else None)
        if variable is None:
            return "no-key"
        if not os.environ.get(variable, "").strip():
            raise UserError(f"{self.name} needs a key, and the variable named by api_key_env is empty. Export it.")
        return os.environ[variable].strip()

    def info(self) -> ModelInfo:
        identity = {"kind": "openai", "name": self.name, "base_url": self.url}
        identity |= self.model_dump(include={"image_size", "reasoning_tokens"})
        plain = not self.reasoning_tokens
        return ModelInfo(identity, Abilities(self.images, plain, plain), batch_size=1, concurrency=self.concurrency)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        return [self._complete(request) for request in requests]

    def _complete(self, request: Request) -> Result:
        import openai

        if request.continuations or (request.images and not self.images):
            return Failure("unsupported", f"{self.name} takes no {'continuations' if self.images else 'images'}")
        if self._client is None:
            self._client = openai.OpenAI(base_url=self.url, api_key=self.key(), timeout=self.timeout, max_retries=0)
        body = self._body(request)
        attempt = 0
        while True:
            began, asked_wait = time.perf_counter(), None
            try:
                response = self._client.chat.completions.with_raw_response.create(**body)
                result = read_completion(response.text, request)
            except openai.APIStatusError as error:
                text = error.response.text.replace(self.key(), "[key]")
                result = read_error(error.status_code, text, f"{self.name} at {self.url}")
                asked_wait = _seconds(error.response.headers.get("retry-after"))
            except openai.APIConnectionError as error:
                result = Failure("unavailable", f"{self.url}: {error}")
            if not isinstance(result, Failure) or result.lasting or attempt == self.retries:
                return replace(result, usage=replace(result.usage, seconds=time.perf_counter() - began))
            time.sleep(min(30, 2**attempt) * random.uniform(0.25, 0.75) if asked_wait is None else asked_wait)
            attempt += 1

    def _body(self, request: Request) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.name, "messages": [self._message(turn) for turn in request.turns]}
        limit = "max_tokens"  # some servers ignore the newer name
        if self.reasoning_tokens or self.url == _OPENAI:
            limit = "max_completion_tokens"
        body[limit] = request.max_tokens + self.reasoning_tokens
        if not self.reasoning_tokens:
            body["temperature"] = request.temperature
        if request.temperature:
            body["seed"] = request.seed
        if request.stop and not self.reasoning_tokens:
            body["stop"] = list(request.stop)
        if request.logprob:
            body["logprobs"] = True
        if request.start:
            body["messages"].append({"role": "assistant", "content": request.start})
            body["extra_body"] = {"continue_final_message": True, "add_generation_prompt": False}
        return body

    def _message(self, turn: Turn) -> dict[str, Any]:
        if not turn.images:
            return {"role": turn.role, "content": turn.text}
        images = [{"type": "image_url", "image_url": {"url": _data_url(one, self.image_size)}} for one in turn.images]
        return {"role": turn.role, "content": [*images, {"type": "text", "text": turn.text}]}

    def __getstate__(self) -> dict[Any, Any]:
        return {**super().__getstate__(), "__pydantic_private__": {"_client": None}}


@functools.lru_cache(maxsize=64)
def _data_url(picture: Picture, size: int) -> str:
    """Encoding the pixels anew leaves EXIF data, such as the place, behind."""
    return "data:image/jpeg;base64," + base64.b64encode(picture.jpeg(size)).decode()


def _seconds(retry_after: str | None) -> float | None:
    return min(float(retry_after), 300) if retry_after and retry_after.replace(".", "", 1).isdecimal() else None
