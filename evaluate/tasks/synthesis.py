"""Image generation: the student clarifies, an images endpoint draws, and a judge answers the row's checks.

In the built-in set, a vague prompt names the thing to draw by way of a reference scene.
"""

import base64
import json
import math
import random
import tempfile
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

from PIL.Image import Image
from pydantic import Field, field_validator

from evaluate.data.cells import cell_value, text_of
from evaluate.data.images import Picture, as_png
from evaluate.data.records import Columns, Table
from evaluate.data.rows import renamed
from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import write_atomically
from evaluate.models.endpoint import Endpoint
from evaluate.models.lockstep import CallFailed, call, gather
from evaluate.models.protocol import Abilities, Failure, Model, ModelInfo, Reply, Request, Result, Tariff, Turn, Usage
from evaluate.models.service_errors import excerpt, read_error, read_error_in_body
from evaluate.tasks.choices import affirmed, holds
from evaluate.tasks.drawing import VAGUE_KINDS, named, scene, vaguely_named, write_scenes
from evaluate.tasks.protocol import Helpers, Measure, Question, Solver, Task

DEFAULT_ROWS = 48
_ROWS_PER_SCENE = 3
_MOST_TOKENS_DRAWN = 8192
"""What a cap on tokens sets aside for one image, where the service bills it in tokens."""
_MOST_DRAWINGS = 3
"""Where the cache names an image that has been deleted, another seed draws it again, up to so many in all."""
Checks = tuple[tuple[str, bool], ...]
"""Questions, each with whether its answer should be yes."""


def _builtin_rows(seed: int, index: int) -> list[dict[str, Any]]:
    made = scene(seed, index)
    rng = random.Random(f"synthesis {seed} {index}")
    rows = []
    for number, kind in enumerate(["", rng.choice(VAGUE_KINDS), "relativity"]):
        thing = made.things[0] if kind == "relativity" else rng.choice(made.things)
        clear = f"One {named(thing)} on a white background."
        checks = [f"Is there a {thing.shape} in the image?", f"Is the shape in the image {thing.colour}?"]
        row = dict[str, Any](id=f"{index}-{number}", image=f"images/{index}.png", instruction=clear, checks=checks)
        if kind:
            name = "bigger one" if kind == "relativity" else vaguely_named(thing, kind, rng)
            row |= {"instruction": f"just the {name}, on its own", "ambiguous": True, "ambiguity": kind, "clear": clear}
        rows.append(row)
    return rows


def _read_check(written: Any) -> tuple[str, bool]:
    if not isinstance(written, dict):
        written = {"question": written}
    answer = written.get("answer", True)
    wanted = answer if isinstance(answer, bool) else affirmed(str(answer))
    if wanted is None or not text_of(written.get("question"), "each check"):
        raise ValueError('a check is a question whose answer is yes, or {"question": ..., "answer": "no"}.')
    return text_of(written["question"], "each check"), wanted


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
            images = json.loads(body)
            counts = images.get("usage") or {}
            image = (images.get("data") or [{}])[0]
            usage = Usage(int(counts.get("input_tokens") or 0), int(counts.get("output_tokens") or 0))
            encoded = (image.get("b64_json") or image.get("url") or "").rpartition(";base64,")[2]  # or a data URL
        except (ValueError, TypeError, AttributeError, LookupError):
            return Failure("unavailable", f"the response is no list of images; check base_url: {excerpt(body)}")
        if images.get("error"):
            return replace(read_error_in_body(images["error"], self.label), usage=usage)
        usage = replace(usage, prompt_tokens=usage.prompt_tokens or 1)  # paid for, if not by the token
        try:
            picture = Picture.of(base64.b64decode(encoded))
        except (ValueError, UserError):
            return Failure("malformed", f"the response has no image in data[0].b64_json: {excerpt(body)}", usage)
        with self._session.lock:
            self.folder = self.folder or Path(tempfile.mkdtemp(prefix="visual-o1-"))
        file = self.folder / f"{picture.digest[:24]}.png"
        write_atomically(file, as_png(picture.open()))
        return Reply(str(file), usage=usage, served_by=str(images.get("model") or ""))


class Synthesis(Task):
    name: ClassVar[str] = "synthesis"
    noun: ClassVar[str] = "image prompt"
    target_columns: ClassVar[tuple[str, ...]] = ("checks",)
    needs_image: ClassVar[bool] = False
    needs_judge: ClassVar[bool] = True
    asks_once: ClassVar[bool] = False
    frames: ClassVar[tuple[str, ...]] = ("{instruction}",)
    """What the generator is sent."""
    examples: ClassVar[tuple[tuple[str, str], ...]] = (
        ("same but at night", "A red lighthouse on a cliff at night."),
        ("that pup, only fancier", "A beagle wearing a bow tie."),
        ("something cosy for winter", "A fireplace with a wool blanket and a mug of cocoa."),
        ("the far one up close", "A close-up of a white sailing boat."),
    )

    metric: Literal["checks"] = "checks"
    generator: Generator | None = None

    @field_validator("generator", mode="before")
    @classmethod
    def _none_until_named(cls, generator: Any) -> Any:
        return None if isinstance(generator, dict) and not generator.get("name") else generator

    def helpers(self, cache_dir: Path | None) -> dict[str, Model]:
        if self.generator is None:
            raise UserError("task=synthesis needs an images endpoint. Set task.generator.name, and any base_url of it.")
        return {"generator": self.generator.model_copy(update={"folder": cache_dir and cache_dir / "generated"})}

    def builtin(self, folder: Path, seed: int, rows: int | None) -> Path:
        count = math.ceil((rows or DEFAULT_ROWS) / _ROWS_PER_SCENE)
        return write_scenes(folder / f"synthesis-v1-seed{seed}", seed, count, partial(_builtin_rows, seed))

    def read(self, path: Path, columns: Columns) -> Table:
        table = super().read(path, columns)
        return replace(table, records=[renamed(record, instruction="prompt") for record in table.records])

    def read_target(self, fields: dict[str, Any]) -> Checks | None:
        cell = fields.get("checks") or []
        if isinstance(cell, str):
            cell = cell_value(cell, "checks") if cell.lstrip().startswith("[") else cell.split("|")
        written = cell if isinstance(cell, list) else [cell]
        return tuple(_read_check(one) for one in written) or None

    def write_target(self, target: Checks) -> dict[str, Any]:
        return {"checks": [question if yes else {"question": question, "answer": "no"} for question, yes in target]}

    def read_prediction(self, value: Any) -> str:
        """Reads an image's path, which starts from the working directory."""
        try:
            return Picture.of(Path(text_of(value, "prediction")).absolute()).name
        except UserError as error:
            raise ValueError(str(error)) from None

    async def solve(self, sample: Sample, solver: Solver) -> str:
        generator = solver.helpers["generator"]
        clear = await solver.clarify(Question(sample.instruction, sample.images, history=sample.history))
        text = solver.framed(Question(clear, ()))
        reference = sample.images[:1] if generator.info().abilities.images else ()
        turns = (Turn("user", text, reference),)
        for attempt in range(_MOST_DRAWINGS):
            reply = await call(generator, Request(turns, 1, temperature=1, seed=attempt))
            file = reply.text
            if Path(file).is_file():
                return file
        raise CallFailed(Failure("malformed", f"{file} keeps being deleted; choose another cache_dir"))

    async def measure(self, sample: Sample, prediction: str, helpers: Helpers) -> dict[str, Measure]:
        image = Picture.of(prediction)
        turns = (Turn("user", f"{question}\nAnswer yes or no.", (image,)) for question, _ in sample.target)
        answers = await gather(holds(helpers["judge"], turn) for turn in turns)
        held = sum(answer == wanted for answer, (_, wanted) in zip(answers, sample.target, strict=True))
        return {"checks": Measure(held / len(answers))}

    def reference(self, sample: Sample) -> str:
        return " ".join(f"{question} {'Yes' if yes else 'No'}." for question, yes in sample.target or ())

    def in_words(self, sample: Sample, prediction: str) -> str:
        return "an image"

    def illustrate(self, sample: Sample, prediction: str) -> Image:
        return Picture(Path(prediction)).open()

    def keep(self, prediction: str, folder: Path) -> str:
        picture = Picture.of(prediction)
        file = folder / "generated" / f"{picture.digest[:24]}{Path(prediction).suffix}"
        write_atomically(file, picture.read())
        return str(file)
