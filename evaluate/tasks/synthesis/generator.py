"""An OpenAI-compatible images endpoint, as a model whose reply is the path of the image that it made."""

import base64
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from evaluate.data.images import Picture
from evaluate.data.portable import as_png
from evaluate.errors import UserError
from evaluate.files import write_atomically
from evaluate.models.completions import excerpt
from evaluate.models.endpoint import Endpoint
from evaluate.models.protocol import Abilities, Failure, ModelInfo, Reply, Request, Result, Tariff, Usage

_PAID = Usage(prompt_tokens=1)


class Generator(Endpoint):
    price_keys: ClassVar[tuple[str, ...]] = ("image_price",)

    size: str = Field("1024x1024", pattern=r"^(\d+x\d+|auto)$")
    edits: bool = False
    """Whether a reference image goes along, to the edits endpoint. Otherwise only the student sees it."""
    image_price: float | None = Field(None, ge=0)
    folder: Path | None = None

    def info(self) -> ModelInfo:
        identity = {"name": self.name, "base_url": self.url, "size": self.size, "folder": str(self.folder)}
        tariff = Tariff(call_price=self.image_price or 0, image_tokens=0)
        return ModelInfo(identity, Abilities(self.edits), batch_size=1, concurrency=self.concurrency, tariff=tariff)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        return [self._complete(request) for request in requests]

    def _complete(self, request: Request) -> Result:
        body: dict[str, Any] = {"model": self.name, "prompt": request.turns[0].text, "size": self.size, "n": 1}
        if not self.name.startswith("gpt-image"):  # which always sends bytes, and rejects being asked to
            body["response_format"] = "b64_json"
        if not request.images:
            return self.send(lambda client: client.images.with_raw_response.generate(**body), self._read)
        image = request.images[0].open()
        image.thumbnail((1024, 1024))
        body["image"] = ("reference.png", as_png(image), "image/png")
        return self.send(lambda client: client.images.with_raw_response.edit(**body), self._read)

    def _read(self, body: str) -> Result:
        try:
            content = json.loads(body)
        except ValueError:
            return Failure("unavailable", f"the response is not JSON; check base_url: {excerpt(body)}")
        try:
            picture = Picture.of(base64.b64decode(content["data"][0]["b64_json"]))
        except (LookupError, TypeError, ValueError, UserError):
            return Failure("malformed", f"the response has no image in data[0].b64_json: {excerpt(body)}", _PAID)
        self.folder = self.folder or Path(tempfile.mkdtemp(prefix="visual-o1-"))
        write_atomically(file := self.folder / f"{picture.digest[:24]}.png", as_png(picture.open()))
        return Reply(str(file), usage=_PAID)
