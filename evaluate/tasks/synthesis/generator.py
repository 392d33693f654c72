"""An OpenAI-compatible images endpoint, as a model whose reply is the path of the image that it made."""

import base64
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, Field, ValidationError

from evaluate.data.images import Picture, as_png
from evaluate.errors import UserError
from evaluate.files import write_atomically
from evaluate.models.completions import read_error_in_body
from evaluate.models.endpoint import Endpoint
from evaluate.models.protocol import Abilities, Failure, ModelInfo, Reply, Request, Result, Tariff, Usage
from evaluate.models.service_errors import excerpt, read_error

_MOST_TOKENS_DRAWN = 8192
"""What a cap on tokens sets aside for one image, where the service bills it in tokens."""


class _Image(BaseModel):
    b64_json: str | None = None
    url: str | None = None


class _Usage(BaseModel):
    input_tokens: int | None = None
    output_tokens: int | None = None


class _Images(BaseModel):
    data: list[_Image] | None = None
    usage: _Usage | None = None
    model: str | None = None
    error: Any = None


class Generator(Endpoint):
    price_keys: ClassVar[tuple[str, ...]] = ("image_price",)
    own_parameters: ClassVar[frozenset[str]] = frozenset({"model", "prompt", "image", "size", "n", "stream"})

    size: str = Field("1024x1024", pattern=r"^(\d+x\d+|auto)$")
    edits: bool = False
    """Whether a reference image goes along, to the edits endpoint. Otherwise only the student sees it."""
    image_price: float | None = Field(None, ge=0)
    folder: Path | None = None

    def info(self) -> ModelInfo:
        identity: dict[str, Any] = {"name": self.name, "base_url": self.url}
        identity |= {"size": self.size, "folder": str(self.folder)}
        if self.extra_body:
            identity["extra_body"] = self.extra_body
        tariff = Tariff(call_price=self.image_price or 0, reasoning_tokens=_MOST_TOKENS_DRAWN)
        return ModelInfo(identity, Abilities(self.edits), batch_size=1, concurrency=self.concurrency, tariff=tariff)

    def _optional_parameters(self, request: Request) -> Collection[str]:
        """A service that always sends bytes rejects being asked to."""
        return {"response_format"}

    def _attempt(self, request: Request, without: frozenset[str]) -> Result:
        optional = {"response_format": "b64_json"} | (self.extra_body or {})
        body: dict[str, Any] = {"model": self.name, "prompt": request.turns[0].text, "size": self.size, "n": 1}
        body["extra_body"] = {name: value for name, value in optional.items() if name not in without}
        if not request.images:
            return self.send(lambda client: client.images.with_raw_response.generate(**body), request, without)
        image = request.images[0].open()
        image.thumbnail((1024, 1024))
        body["image"] = ("reference.png", as_png(image), "image/png")
        return self.send(lambda client: client.images.with_raw_response.edit(**body), request, without)

    def read(self, status: int, body: str, request: Request, without: frozenset[str]) -> Result:
        if status != 200:
            return read_error(status, body, self.label)
        try:
            images = _Images.model_validate_json(body)
        except ValidationError:
            return Failure("unavailable", f"the response is no list of images; check base_url: {excerpt(body)}")
        counts = images.usage or _Usage()
        usage = Usage(counts.input_tokens or 0, counts.output_tokens or 0)
        if images.error:
            return replace(read_error_in_body(images.error, self.label), usage=usage)
        usage = replace(usage, prompt_tokens=usage.prompt_tokens or 1)  # paid for, if not by the token
        image = images.data[0] if images.data else _Image()
        encoded = (image.b64_json or image.url or "").rpartition(";base64,")[2]  # either may be a data URL
        try:
            picture = Picture.of(base64.b64decode(encoded))
        except (ValueError, UserError):
            return Failure("malformed", f"the response has no image in data[0].b64_json: {excerpt(body)}", usage)
        with self._traffic.lock:
            self.folder = self.folder or Path(tempfile.mkdtemp(prefix="visual-o1-"))
        write_atomically(file := self.folder / f"{picture.digest[:24]}.png", as_png(picture.open()))
        return Reply(str(file), usage=usage, served_by=images.model or "")
