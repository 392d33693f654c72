"""The proxy's own errors, in the shape that OpenAI's clients read."""

import traceback
from typing import Any

from fastapi.responses import JSONResponse


class ApiError(Exception):
    """Ends one request. The message goes to its client alone, so it may quote the request."""

    def __init__(self, status: int, message: str, code: str | None = None, parameter: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.parameter = status, code, parameter

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        return {"error": {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, {"Retry-After": "1"} if self.status == 429 else None)


def without_message(error: BaseException) -> str:
    """An exception for the log: its type and its place. Its message may quote what a user sent."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {place.filename}:{place.lineno}"
