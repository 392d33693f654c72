"""What the proxy needs of a student, be it an endpoint or a model in this process."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from evaluate.models.protocol import ModelInfo, Request, Result
from pipelines.proxy.chat import Chat

Overrides = dict[str, Any]
"""Parameters of OpenAI's chat completions, which replace a request's own. None takes one away."""

NO_LIMIT: Overrides = {"max_tokens": None, "max_completion_tokens": None}


@dataclass(frozen=True, slots=True)
class Whole:
    """A response that has arrived in full."""

    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    content: bytes = b""
    """The body as the endpoint sent it. Empty for a completion that the proxy made."""
    completion: dict[str, Any] = field(default_factory=dict)
    """Empty unless the body is a chat completion."""


@dataclass(frozen=True, slots=True)
class Stream:
    """Server-sent events that are still arriving. Whoever gets one closes it."""

    headers: dict[str, str]
    pieces: AsyncGenerator[bytes, None]
    """Each ends with a line. Raises `ApiError` if the endpoint breaks off."""
    close: Callable[[], None]


@dataclass(frozen=True, slots=True)
class Call:
    """A call of ours: what the strategy is told, and the response that this was read from."""

    result: Result
    response: Whole | None = None


class Student(Protocol):
    """Cancelling a coroutine withdraws its call."""

    info: ModelInfo

    def admit(self, chat: Chat) -> None:
        """Raises `ApiError` for a request that it could not answer as asked."""

    async def forward(self, chat: Chat) -> Whole | Stream:
        """The response to the client's own request. Raises `ApiError` when there is none."""

    async def ask(self, request: Request, overrides: Overrides, chat: Chat) -> Call:
        """One of a strategy's calls for that client. What goes wrong with it is a `Failure`."""

    async def stream(self, request: Request, overrides: Overrides, chat: Chat) -> Call | Stream:
        """As `ask`, but with the reply as it comes, where the student can give it so."""

    async def close(self) -> None: ...


def new_completion(model: str, text: str, finish: str = "stop") -> dict[str, Any]:
    message = {"role": "assistant", "content": text, "refusal": None}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish}],
    }
