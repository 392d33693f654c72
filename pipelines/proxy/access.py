"""Who may use the proxy, whose key goes upstream, and the proxy's own errors, as OpenAI's clients read them."""

import hmac
import ipaddress
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from fastapi.responses import JSONResponse

from evaluate.errors import UserError
from evaluate.models.keys import key_in

_CREDENTIALS = "authorization api-key x-api-key x-goog-api-key openai-organization openai-project cookie".split()
_FOR_ONE_HOP = frozenset(
    """connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding
    upgrade host expect content-length content-encoding content-md5 accept-encoding date server set-cookie alt-svc
    x-visual-o1-steps""".split()
)


class ApiError(Exception):
    """Ends one request. The message goes to its client alone, so it may quote the request."""

    def __init__(self, status: int, message: str, code: str | None = None, parameter: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.parameter = parameter

    @property
    def _type(self) -> str:
        if self.status == 429:
            return "rate_limit_error"
        return "server_error" if self.status >= 500 else "invalid_request_error"

    def body(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": self._type, "param": self.parameter, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {"Retry-After": "1"} if self.status == 429 else None
        return JSONResponse(self.body(), self.status, headers)


def without_message(error: BaseException) -> str:
    """Describes an exception for the log by its type and place, since its message may quote what a user sent."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {place.filename}:{place.lineno}"


def passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    """Returns the headers of a request or a response that are meant for the other end."""
    own = _FOR_ONE_HOP | {name.strip() for name in headers.get("connection", "").lower().split(",")}
    return {name.lower(): value for name, value in headers.items() if name.lower() not in own and value.isascii()}


@dataclass(frozen=True, slots=True)
class Access:
    """With neither a key of its own nor `pass_keys`, it admits the programs on this machine."""

    key: str = field(default="", repr=False)
    pass_keys: bool = False

    @classmethod
    def of(cls, host: str, key_env: str | None, pass_keys: bool) -> "Access":
        """Refuses settings under which strangers could use the student."""
        if key_env and pass_keys:
            raise UserError("A client sends one key, for the proxy or the endpoint. Leave out key_env or pass_keys.")
        if key_env:
            return cls(key_in(key_env, "key_env", "The proxy"))
        if not pass_keys and not _is_loopback(host):
            raise UserError(
                f"host={host} lets other machines in. Set key_env to a variable that holds the key that clients must "
                "send, or pass_keys=true to send each client's own key to the endpoint."
            )
        return cls(pass_keys=pass_keys)

    def admit(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Returns the client's headers that go upstream. Raises `ApiError` for a client that may not come in."""
        given = _key_given(headers)
        if self.pass_keys:
            if not (given and given.isascii()):
                raise ApiError(401, "Send your key for the endpoint, as Authorization: Bearer KEY.", "invalid_api_key")
            return passed_on(headers) | {"authorization": f"Bearer {given}"}
        if self.key:
            if not hmac.compare_digest(given.encode(), self.key.encode()):
                raise ApiError(401, "Send the proxy's key, as Authorization: Bearer KEY.", "invalid_api_key")
        elif not _is_from_this_machine(headers):
            message = "Without a key, the proxy refuses web pages and other host names. Set key_env."
            raise ApiError(403, message, "host_not_allowed")
        return {name: value for name, value in passed_on(headers).items() if name not in _CREDENTIALS}


def _key_given(headers: Mapping[str, str]) -> str:
    """Finds the client's key where Azure's clients put it, or else where OpenAI's do."""
    if key := headers.get("api-key"):
        return key
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    return bearer.strip() if scheme.lower() == "bearer" else ""


def _is_from_this_machine(headers: Mapping[str, str]) -> bool:
    """Any web page can make a browser post to loopback. Its own name is then in Origin, or in Host."""
    addresses = [f"//{headers.get('host', 'localhost')}", headers.get("origin", "//localhost")]
    try:
        return all(_is_loopback(urlsplit(address).hostname or "") for address in addresses)
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
