"""A service with OpenAI's interface: its address, its key, retries, and the parameters that it rejects."""

import logging
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator, model_validator

from evaluate.errors import UserError
from evaluate.models.engine.runtime import Once
from evaluate.models.keys import key_in, without_key
from evaluate.models.protocol import Failure, Request, Result
from evaluate.models.service_errors import rejected_parameter

log = logging.getLogger(__name__)
OPENAI = "https://api.openai.com/v1"
RATE_LIMIT_WAITS = (1, 4, 15, 30, 45)
"""Seconds before each retry of a 429 that names no wait. Most limits are for a minute."""
_WAIT_IN_BODY = r"(?:retryDelay\W+|(?:retry|try again) (?:in|after) )(\d+(?:\.\d+)?) ?s"
_INSTEAD = {"max_tokens": "with max_completion_tokens", "temperature": "without it, so its replies may vary"}
"""How requests go on once the service has rejected one of these parameters, for the warning."""


class _Session:
    """What an endpoint's threads share within one process. A pickle starts afresh."""

    def __init__(self, concurrency: int) -> None:
        self.lock = threading.Lock()
        self.slots = threading.Semaphore(concurrency)
        self.client: Any = None
        self.client_is_given = False
        self.said: set[str] = set()


class Endpoint(BaseModel):
    """A model that is one of these is remote: the plan names its host, and no private row goes to it.

    Threads may share it. A subclass says in `_attempt` how one request is sent and read.
    """

    model_config = ConfigDict(extra="forbid")

    price_keys: ClassVar[tuple[str, ...]] = ()
    own_parameters: ClassVar[frozenset[str]] = frozenset()
    """`extra_body` may not set these parameters, since the caps or the reading of the reply depend on them."""

    name: str = Field(min_length=1)
    base_url: str | None = None
    """The service's address. By default it is OpenAI's."""
    api_key_env: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The variable that holds the key. OPENAI_API_KEY is read unasked for OpenAI's own address only."""
    api_version: str | None = None
    """The version of Azure's API. With it, `name` is the deployment and `base_url` the resource's address."""
    extra_body: dict[str, Any] | None = None
    """More parameters for every request, sent as they are."""
    concurrency: int = Field(8, ge=1)
    """The most requests in flight, from all callers together."""
    timeout: float = Field(120, gt=0)
    retries: int = Field(5, ge=0)

    _opened: Once[_Session] = PrivateAttr(default_factory=Once)
    _rejected: frozenset[str] = PrivateAttr(frozenset())

    @field_validator("base_url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        parts = urlsplit(url or OPENAI)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
            raise ValueError("give an address such as http://localhost:8000/v1, with no key or password in it")
        return url and url.rstrip("/")

    @field_validator("extra_body")
    @classmethod
    def _leaves_ours_alone(cls, extra: dict[str, Any] | None) -> dict[str, Any] | None:
        if taken := sorted(cls.own_parameters.intersection(extra or ())):
            raise ValueError(f"leave out {' and '.join(taken)}, which each request sets for itself")
        return extra

    @model_validator(mode="after")
    def _azure_has_an_address(self) -> Self:
        if self.api_version and not self.base_url:
            raise ValueError("Azure needs base_url, such as https://RESOURCE.openai.azure.com")
        return self

    @property
    def _session(self) -> _Session:
        return self._opened.get(lambda: _Session(self.concurrency))

    @property
    def url(self) -> str:
        return self.base_url or OPENAI

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def label(self) -> str:
        """The model's name and address, as messages show them."""
        return f"{self.name} at {self.url}"

    @property
    def priced(self) -> bool:
        return all(getattr(self, key) is not None for key in self.price_keys)

    @property
    def key_variable(self) -> str | None:
        """The environment variable that holds the key, or None if no key is to be read."""
        if self._session.client_is_given:
            return None
        if self.api_key_env:
            return self.api_key_env
        return "OPENAI_API_KEY" if self.url == OPENAI else None

    def key(self) -> str:
        return key_in(self.key_variable, "api_key_env", self.name) if self.key_variable else "no-key"

    def use_client(self, client: Any) -> None:
        """Send through a ready `openai` client, with its address, key, headers and time-out. A pickle leaves it out."""
        import openai

        address = str(client.base_url).rstrip("/")
        self.base_url = _azure_resource(address) if isinstance(client, openai.AzureOpenAI) else address
        self._session.client = client.with_options(max_retries=self.retries)
        self._session.client_is_given = True

    def client(self) -> Any:
        """Returns the `openai` client for this endpoint. `concurrency` does not count its requests."""
        with self._session.lock:
            if self._session.client is None:
                self._session.client = self.new_client(self.key())
            return self._session.client

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        if len(requests) <= 1:
            return [self._complete(request) for request in requests]
        with ThreadPoolExecutor(self.concurrency) as workers:
            return list(workers.map(self._complete, requests))

    def _optional_parameters(self, request: Request) -> Collection[str]:
        """Names the parameters that the request can do without."""
        raise NotImplementedError

    def _attempt(self, request: Request, without: frozenset[str]) -> Result:
        """Sends the request through `send`, leaving out the parameters in `without`."""
        raise NotImplementedError

    def read(self, status: int, body: str, request: Request, without: frozenset[str]) -> Result:
        """Says what a response means. Raises `UserError` where no request can succeed."""
        raise NotImplementedError

    def left_out(self, objections: Mapping[str, str]) -> frozenset[str]:
        """Names the parameters that the service is known to reject, and those that it has just objected to."""
        return self._rejected.union(objections)

    def is_settled(
        self, request: Request, result: Result | None, objections: dict[str, str], fixed: Collection[str]
    ) -> bool:
        """Tells whether the result stands. If not, `objections` has gained a parameter to try again without.

        `objections` maps each parameter to the service's words about it. Those in `fixed` are never added to it.
        An objection is remembered only once leaving its parameter out has helped, since an error may name one idly.
        """
        if not (isinstance(result, Failure) and result.kind == "rejected"):
            self._remember(objections)
            return True
        optional = {*self._optional_parameters(request), *(self.extra_body or ())}
        parameter = rejected_parameter(result, optional.difference(fixed))
        if parameter is None:
            return True
        objections[parameter] = result.message
        return False

    def _remember(self, objections: Mapping[str, str]) -> None:
        """Leaves these parameters out of all later requests, and warns of each."""
        for parameter, message in objections.items():
            with self._session.lock:
                self._rejected |= {parameter}
            instead = _INSTEAD.get(parameter, "without it")
            self._say_once(parameter, f"rejects {parameter} ({message}). Going on {instead}.")

    def _complete(self, request: Request) -> Result:
        objections: dict[str, str] = {}
        with self._session.slots:
            while True:
                without = self.left_out(objections)
                result = self._attempt(request, without)
                if self.is_settled(request, result, objections, without):
                    return result

    def _say_once(self, subject: str, text: str) -> None:
        with self._session.lock:
            if subject not in self._session.said:
                self._session.said.add(subject)
                log.warning("%s %s", self.name, text)

    def send(self, post: Callable[[Any], Any], request: Request, without: frozenset[str]) -> Result:
        """Makes one call and reads its response.

        `post` takes the client, which retries what may heal, and returns a raw response.
        """
        import openai

        client = self.client()
        began = time.perf_counter()
        try:
            response = post(client)
        except openai.APIStatusError as error:
            response = error.response
        except openai.APITimeoutError:
            return Failure("unavailable", f"{self.url} timed out; raise timeout, or lower concurrency")
        except openai.APIConnectionError as error:
            return Failure("unavailable", f"{self.url}: {error} {error.__cause__ or ''}".strip())
        body = without_key(response.text, client.api_key, is_error=response.status_code != 200)
        result = self.read(response.status_code, body, request, without)
        return replace(result, usage=replace(result.usage, seconds=time.perf_counter() - began))

    def _advise_retry(self, response: Any) -> None:
        """Rewrites a response's headers, so that the client retries exactly what may heal.

        The client goes by the status and the headers. Some services say only in the body what may heal, and when.
        """
        response.read()
        may_heal = self._may_heal(response)
        response.headers["x-should-retry"] = "true" if may_heal else "false"
        if not may_heal:
            return
        if asked := re.search(_WAIT_IN_BODY, response.text):
            response.headers.setdefault("retry-after", asked[1])
        if response.status_code == 429:
            self._wait_out_rate_limit(response)
        if response.is_success:  # the client never retries a success, though its body holds an error
            response.status_code = 502

    def _may_heal(self, response: Any) -> bool:
        if response.request.method != "POST":
            return False
        if not (response.is_error or response.url.path.endswith("completions")):
            return False
        try:
            result = self.read(response.status_code, response.text, Request(()), frozenset())
        except UserError:  # `send` raises it, when it reads the same response
            return False
        return isinstance(result, Failure) and result.retryable

    def _wait_out_rate_limit(self, response: Any) -> None:
        """Has the client wait longer with each retry, unless the service has named a wait."""
        if "retry-after-ms" not in response.headers:
            retries = int(response.request.headers.get("x-stainless-retry-count", 0))
            seconds = RATE_LIMIT_WAITS[min(retries, len(RATE_LIMIT_WAITS) - 1)]
            response.headers.setdefault("retry-after", str(seconds))
        self._say_once("429", "is at its rate limit, so calls wait and try again. A lower concurrency helps.")

    def new_client(self, key: str) -> Any:
        import openai

        options: dict[str, Any] = {"api_key": key, "timeout": self.timeout, "max_retries": self.retries}
        options["http_client"] = openai.DefaultHttpxClient(event_hooks={"response": [self._advise_retry]})
        if self.url != OPENAI:  # the client would send these from the environment to any host
            options["default_headers"] = {"OpenAI-Organization": openai.omit, "OpenAI-Project": openai.omit}
        if self.api_version and not self.url.endswith("/v1"):
            return openai.AzureOpenAI(azure_endpoint=_azure_resource(self.url), api_version=self.api_version, **options)
        is_azure_resource = self.host.endswith(".azure.com") and not urlsplit(self.url).path
        base_url = f"{self.url}/openai/v1" if is_azure_resource else self.url
        return openai.OpenAI(base_url=base_url, **options)

    def __eq__(self, other: object) -> bool:
        """Compares the settings alone, and not what each endpoint has learned of the service since."""
        return type(other) is type(self) and other.__dict__ == self.__dict__

    def __copy__(self) -> Self:
        """A copy keeps only its settings and a given client, since `model_copy` may change its name or address."""
        copied = super().__copy__()
        copied._opened = Once()
        copied._rejected = frozenset()
        if self._session.client_is_given:
            copied.use_client(self._session.client)
        return copied


def _azure_resource(url: str) -> str:
    """Cuts an Azure address down to its resource. The portal also shows addresses that go on to the deployment."""
    return re.sub(r"(?<!/)/openai(/deployments/.*)?$", "", url)
