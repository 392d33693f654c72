"""A service with OpenAI's interface: its address, its key, and retries."""

import email.utils
import os
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator, model_validator

from evaluate.errors import UserError
from evaluate.models.completions import read_error
from evaluate.models.protocol import Failure, Result

OPENAI = "https://api.openai.com/v1"
_LONGEST_WAIT = 300


class Endpoint(BaseModel):
    """A model that is one of these is remote: the plan names its host, and no private row goes to it."""

    model_config = ConfigDict(extra="forbid")

    price_keys: ClassVar[tuple[str, ...]] = ()

    name: str = Field(min_length=1)
    base_url: str | None = None
    """OpenAI's own by default."""
    api_key_env: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The variable that holds the key. OPENAI_API_KEY is read unasked for OpenAI's own address only."""
    api_version: str | None = None
    """Azure's. With it, `name` is the deployment and `base_url` the resource's address."""
    concurrency: int = Field(8, ge=1)
    timeout: float = Field(120, gt=0)
    retries: int = Field(5, ge=0)

    _client: Any = PrivateAttr(None)

    @field_validator("base_url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        parts = urlsplit(url or OPENAI)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
            raise ValueError("give an address such as http://localhost:8000/v1, with no key or password in it")
        return url and url.rstrip("/")

    @model_validator(mode="after")
    def _azure_has_an_address(self) -> "Endpoint":
        if self.api_version and not self.base_url:
            raise ValueError("Azure needs base_url, such as https://RESOURCE.openai.azure.com")
        return self

    @property
    def url(self) -> str:
        return self.base_url or OPENAI

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def priced(self) -> bool:
        return all(getattr(self, key) is not None for key in self.price_keys)

    @property
    def key_variable(self) -> str | None:
        return self.api_key_env or ("OPENAI_API_KEY" if self.url == OPENAI else None)

    def key(self) -> str:
        if (variable := self.key_variable) is None:
            return "no-key"
        key = os.environ.get(variable, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            shown = variable if variable.isupper() else "named by api_key_env"  # or else it may be the key itself
            raise UserError(f"{self.name} needs a key, and the variable {shown} holds none. Export it.")
        return key

    def send(self, post: Callable[[Any], Any], read: Callable[[str], Result]) -> Result:
        """`post` takes the client and returns a raw response, and `read` takes its body. What may heal is retried."""
        import openai

        client, attempt = self._connected(), 0
        while True:
            began, asked_wait = time.perf_counter(), None
            try:
                result = read(self._without_key(post(client).text))
            except openai.APIStatusError as error:
                text = self._without_key(error.response.text)
                result = read_error(error.status_code, text, f"{self.name} at {self.url}")
                asked_wait = _asked_wait(error.response.headers)
            except openai.APIConnectionError as error:
                result = Failure("unavailable", f"{self.url}: {error}")
            if not isinstance(result, Failure) or not result.retryable or attempt == self.retries:
                return replace(result, usage=replace(result.usage, seconds=time.perf_counter() - began))
            time.sleep(min(30, 2**attempt) * random.uniform(0.25, 0.75) if asked_wait is None else asked_wait)
            attempt += 1

    def _connected(self) -> Any:
        import openai

        if self._client is None:
            options: dict[str, Any] = {"api_key": self.key(), "timeout": self.timeout, "max_retries": 0}
            if self.url != OPENAI:  # the client would send these from the environment to any host
                options["default_headers"] = {"OpenAI-Organization": openai.omit, "OpenAI-Project": openai.omit}
            if self.api_version and not self.url.endswith("/v1"):
                self._client = openai.AzureOpenAI(azure_endpoint=self.url, api_version=self.api_version, **options)
            else:
                self._client = openai.OpenAI(base_url=self.url, **options)
        return self._client

    def _without_key(self, body: str) -> str:
        """Servers that need no key are given a short word, which replies may well hold."""
        return body.replace(self.key(), "[key]") if len(self.key()) >= 12 else body

    def __getstate__(self) -> dict[Any, Any]:
        return {**super().__getstate__(), "__pydantic_private__": {"_client": None}}


def _asked_wait(headers: Mapping[str, str]) -> float | None:
    """Retry-After holds seconds or a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if headers.get(name, "").replace(".", "", 1).isdecimal():
            return min(float(headers[name]) * unit, _LONGEST_WAIT)
    date = email.utils.parsedate_tz(headers.get("retry-after", ""))
    return min(max(0, email.utils.mktime_tz(date) - time.time()), _LONGEST_WAIT) if date else None
