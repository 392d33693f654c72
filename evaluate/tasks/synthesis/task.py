"""The synthesis task: the student clarifies, a generator draws, and a judge answers the row's checks."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from PIL.Image import Image
from pydantic import field_validator

from evaluate.data.images import Picture
from evaluate.data.rows import renamed, text_of
from evaluate.data.sample import Sample
from evaluate.data.tables import Columns, Table, cell_value
from evaluate.errors import UserError
from evaluate.files import write_atomically
from evaluate.models.lockstep import CallFailed, call, gather
from evaluate.models.protocol import Failure, Model, Request, Turn
from evaluate.tasks.choices import affirmed
from evaluate.tasks.judging import holds
from evaluate.tasks.protocol import Helpers, Measure, Question, Solver, Task
from evaluate.tasks.synthesis import builtin
from evaluate.tasks.synthesis.generator import Generator

Checks = tuple[tuple[str, bool], ...]
"""Questions, each with whether its answer should be yes."""


class Synthesis(Task):
    name: ClassVar[str] = "synthesis"
    noun: ClassVar[str] = "image prompt"
    target_columns: ClassVar[tuple[str, ...]] = ("checks",)
    needs_image: ClassVar[bool] = False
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

    @property
    def frames(self) -> tuple[str, ...]:
        """What the generator is sent."""
        return ("{instruction}",)

    @property
    def needs_judge(self) -> bool:
        return True

    @property
    def asks_once(self) -> bool:
        return False

    def helpers(self, cache_dir: Path | None) -> dict[str, Model]:
        if self.generator is None:
            raise UserError(
                "task=synthesis needs an images endpoint. Set task.generator.name, and task.generator.base_url unless "
                "it is OpenAI's."
            )
        return {"generator": self.generator.model_copy(update={"folder": cache_dir and cache_dir / "generated"})}

    def builtin(self, folder: Path, seed: int, rows: int | None) -> Path:
        return builtin.write(folder, seed, rows)

    def read(self, path: Path, columns: Columns) -> Table:
        table = super().read(path, columns)
        return replace(table, records=[renamed(record, instruction="prompt") for record in table.records])

    def read_target(self, fields: dict[str, Any]) -> Checks | None:
        cell = fields.get("checks") or []
        if isinstance(cell, str):
            cell = cell_value(cell, "checks") if cell.lstrip().startswith("[") else cell.split("|")
        checks = []
        for one in cell if isinstance(cell, list) else [cell]:
            question, answer = (one.get("question"), one.get("answer", True)) if isinstance(one, dict) else (one, True)
            wanted = answer if isinstance(answer, bool) else affirmed(str(answer))
            if wanted is None or not text_of(question, "each check"):
                raise ValueError(
                    'write a check as a question whose answer is yes, or {"question": ..., "answer": "no"}.'
                )
            checks.append((text_of(question, "each check"), wanted))
        return tuple(checks) or None

    def write_target(self, target: Checks) -> dict[str, Any]:
        return {"checks": [question if yes else {"question": question, "answer": "no"} for question, yes in target]}

    def read_prediction(self, value: Any) -> str:
        """An image's path, from the working directory."""
        try:
            return Picture.of(Path(text_of(value, "prediction")).absolute()).name
        except UserError as error:
            raise ValueError(str(error)) from None

    async def solve(self, sample: Sample, solver: Solver) -> str:
        generator = solver.helpers["generator"]
        clear = await solver.clarify(Question(sample.instruction, sample.images, history=sample.history))
        text = solver.framed(Question(clear, ()))
        turns = (Turn("user", text, sample.images[:1] if generator.info().abilities.images else ()),)
        for attempt in range(3):  # where the cache names an image that has been deleted, another seed draws it again
            if Path(file := (await call(generator, Request(turns, 1, temperature=1, seed=attempt))).text).is_file():
                return file
        raise CallFailed(Failure("malformed", f"{file} keeps being deleted; choose another cache_dir"))

    async def measure(self, sample: Sample, prediction: str, helpers: Helpers) -> dict[str, Measure]:
        image = Picture.of(prediction)
        turns = (Turn("user", f"{question}\nAnswer yes or no.", (image,)) for question, _ in sample.target)
        answers = await gather(holds(helpers["judge"], turn) for turn in turns)
        held = sum(answer == wanted for answer, (_, wanted) in zip(answers, sample.target, strict=True))
        return {"checks": Measure(held / len(answers))}

    def reference(self, sample: Sample) -> str:
        return " ".join(f"{question} {'Yes' if yes else 'No'}." for question, yes in sample.target)

    def in_words(self, sample: Sample, prediction: str) -> str:
        return "an image"

    def illustrate(self, sample: Sample, prediction: str) -> Image:
        return Picture(Path(prediction)).open()

    def keep(self, prediction: str, folder: Path) -> str:
        picture = Picture.of(prediction)
        write_atomically(
            file := folder / "generated" / f"{picture.digest[:24]}{Path(prediction).suffix}", picture.read()
        )
        return str(file)
