"""Two images and two captions: which caption fits each image, and which image fits each caption.

Rows are in Winoground's layout. In our own, the instruction has a caption on each of two lines. The built-in set has
two things, whose colours are swapped or replaced.
"""

import functools
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

from PIL import Image, ImageOps
from pydantic import TypeAdapter

from evaluate.data.cells import cell_value, text_of
from evaluate.data.images import Picture
from evaluate.data.paths import ImageFolder
from evaluate.data.records import Columns, Record, Table
from evaluate.data.sample import Sample
from evaluate.data.tables import data_file, read_records
from evaluate.errors import UserError
from evaluate.files import digest, read_json
from evaluate.models.lockstep import CallFailed, gather
from evaluate.models.protocol import Failure
from evaluate.tasks import drawing
from evaluate.tasks.choices import chosen, lettered
from evaluate.tasks.protocol import Helpers, Measure, Question, Response, Solver, Task

DEFAULT_ROWS = 60
_ROWS_PER_PAIR = 3
Prediction = dict[str, list[int | None]]
"""The caption chosen for each image under "captions", and the image for each caption under "images".

"images" is empty where the student takes only one image a request.
"""

_PAIRED = [0, 1]
_IMAGES = ("the first image", "the second image")
_PANEL = 320
_GAP = 8
"""An illustration has two square panels, with so many pixels between them."""


def _builtin_rows(folder: Path, seed: int, index: int) -> list[dict[str, Any]]:
    """Saves a pair of scenes, and returns a clear row and some vague ones about it."""
    rng = random.Random(f"matching {seed} {index}")
    tag = "swapped colours" if index % 2 == 0 else "replaced colour"
    pair = _pair(drawing.scene(seed, index), tag, rng)
    for side, made in enumerate(pair):
        made.save(folder / "images" / f"{index}_{side}.png")
    rows = []
    for number, kind in enumerate(["", *rng.sample(drawing.VAGUE_KINDS, _ROWS_PER_PAIR - 1)]):
        row: dict[str, Any] = {"id": f"{index}-{number}", "tag": tag, "ambiguous": bool(kind), "ambiguity": kind}
        for side, made in enumerate(pair):
            clear = " and ".join(f"the {drawing.named(thing)}" for thing in made.things)
            row |= {f"image_{side}": f"{index}_{side}", f"caption_{side}": clear}
            if kind:
                vague = " and ".join(f"the {drawing.vaguely_named(thing, kind, rng)}" for thing in made.things)
                row |= {f"caption_{side}": vague, f"clear_{side}": clear}
        rows.append(row)
    return rows


def _pair(made: drawing.Scene, tag: str, rng: random.Random) -> tuple[drawing.Scene, drawing.Scene]:
    first, second = made.things[:2]
    other = rng.choice([colour for colour in drawing.COLOURS if colour not in (first.colour, second.colour)])
    if tag == "swapped colours":
        changed = (replace(first, colour=second.colour), replace(second, colour=first.colour))
    else:
        changed = (replace(first, colour=other), second)
    return replace(made, things=(first, second)), replace(made, things=changed)


@dataclass(frozen=True, slots=True)
class Order:
    """Every other item offers its options the other way round."""

    swapped: bool

    @property
    def digest(self) -> str:
        return str(self.swapped)


def _joined(record: Record, number: int) -> Record:
    """Joins Winoground's pairs of columns into our `image`, `instruction` and `clear`."""
    fields = dict(record.fields)
    try:
        if "image_0" in fields or "image_1" in fields:
            fields["image"] = [fields.pop(f"image_{side}", None) for side in "01"]
        for ours, theirs in (("instruction", "caption"), ("clear", "clear")):
            if f"{theirs}_0" in fields or f"{theirs}_1" in fields:
                texts = [text_of(fields.pop(f"{theirs}_{side}", None), f"{theirs}_{side}") for side in "01"]
                fields[ours] = "\n".join(" ".join(text.split()) for text in texts)
        if not record.problem and len(text_of(fields.get("instruction"), "instruction").split("\n")) != 2:
            raise ValueError("an item needs two captions. Fill in caption_0 and caption_1.")
    except ValueError as error:
        return replace(record, problem=str(error))
    return replace(record, fields=fields, setting=Order(number % 2 == 1))


def tags_in(file: Path) -> dict[str, list[str]]:
    """Reads each id's tags from a JSON object of ids to tags or of tags to ids, or from rows with `id` and `tag`."""
    content = read_json(file) if file.suffix == ".json" else None
    tags: dict[str, list[str]] = {}
    try:
        pairs = _tags_in_object(content) if isinstance(content, dict) else _tags_in_rows(file)
        for name, tag in pairs:
            tags.setdefault(text_of(name, "id"), []).append(text_of(tag, "tag"))
    except (KeyError, ValueError) as error:
        raise UserError(f'task.tag_file: {file} cannot be read ({error}). Write {{"ID": ["tag", ...], ...}}.') from None
    return tags


def _tags_in_object(content: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Returns pairs of an id and a tag. Where all values are numbers, those are the ids."""
    pairs = [(key, one) for key, value in content.items() for one in _listed(value)]
    if all(str(value).isdecimal() for _, value in pairs):
        return [(value, key) for key, value in pairs]
    return pairs


def _tags_in_rows(file: Path) -> list[tuple[Any, Any]]:
    pairs = []
    for record in read_records(file, ("id", "tag", "tags")):
        column = "tags" if "tags" in record.fields else "tag"
        pairs += [(record.fields["id"], tag) for tag in _listed(record.fields[column])]
    return pairs


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [one.strip() for one in str(value).split(",")]


class Matching(Task):
    name: ClassVar[str] = "matching"
    builtin_test_groups: ClassVar[int] = 10
    noun: ClassVar[str] = "caption"
    max_tokens: ClassVar[int] = 64
    asks_once: ClassVar[bool] = False
    target_columns: ClassVar[tuple[str, ...]] = ("caption_0",)
    frozen_keys: ClassVar[frozenset[str]] = frozenset({"letters"})
    legend: ClassVar[str] = "Image 1 is on the left. Right choices are green, and wrong ones orange."
    examples: ClassVar[tuple[tuple[str, str], ...]] = (
        ("pup on top, kitty under", "a dog above a cat"),
        ("big fella hugging the little one", "a man hugging a child"),
        ("more of the white stuff than joe", "more milk than coffee"),
        ("rd car, bl bike", "a red car and a blue bicycle"),
        ("the old one's driving", "an old woman driving a car"),
    )

    metric: Literal["text", "image", "group"] = "text"
    letters: bool = False
    """Whether the options are listed under A and B, as in the paper. A small student then favours one letter."""
    tag_file: Path | None = None

    @property
    def frames(self) -> tuple[str, ...]:
        if self.letters:
            return "{instruction}\nYou must choose. Answer with the letter.", "Question: {instruction}\nAnswer briefly."
        return "{instruction}\nReply with the one that it shows.", "{instruction}\nGive a very brief answer."

    def fingerprint(self) -> str:
        return digest(self._more_tags) if self.tag_file else ""

    @functools.cached_property
    def _more_tags(self) -> dict[str, list[str]]:
        return tags_in(self.tag_file) if self.tag_file else {}

    def most_calls(self, per_question: int) -> int:
        return 4 * per_question

    def builtin(self, folder: Path, seed: int, rows: int | None) -> Path:
        folder = folder / f"matching-v1-seed{seed}"
        count = math.ceil((rows or DEFAULT_ROWS) / _ROWS_PER_PAIR)
        return drawing.write_scenes(folder, seed, count, partial(_builtin_rows, folder, seed))

    def read(self, path: Path, columns: Columns) -> Table:
        file = data_file(path, list(path.glob("examples.jsonl")))
        records = read_records(file, ("image_0", "caption_0", "image", "instruction"), columns)
        is_nested = (file.parent / "images").is_dir() and not (records and "image" in records[0].fields)
        images = file.parent / "images" if is_nested else file.parent
        return Table(file, [_joined(record, number) for number, record in enumerate(records)], images)

    def read_target(self, fields: dict[str, Any]) -> Prediction:
        return {"captions": list(_PAIRED), "images": list(_PAIRED)}

    def write_target(self, target: Prediction) -> dict[str, Any]:
        return {}

    def read_setting(self, record: Record, images: ImageFolder) -> Any:
        return record.setting

    def read_prediction(self, value: Any) -> Prediction:
        match cell_value(value, "prediction"):
            case {"captions": [_, _] as captions, "images": [] | [_, _] as images}:
                if all(choice in (0, 1, None) for choice in (*captions, *images)):
                    return TypeAdapter(Prediction).validate_python({"captions": captions, "images": images})
        raise ValueError('write the prediction as {"captions": [0, 1], "images": [0, 1]}, with null for undecided.')

    def check(self, sample: Sample) -> None:
        if len(sample.images) != 2:
            raise ValueError("an item needs two images. Fill in image_0 and image_1.")

    def wordings(self, sample: Sample) -> list[tuple[str, str]]:
        captions = sample.instruction.split("\n")
        clear = sample.clear.split("\n")
        if len(clear) != 2:
            clear = ["", ""]
        return list(zip(captions, clear, strict=True))

    def tags(self, sample: Sample) -> list[str]:
        tags = []
        for column in ("collapsed_tag", "tag", "secondary_tag"):
            tags += str(sample.extra.get(column, "")).split(",")
        tags += self._more_tags.get(sample.id, [])
        return list(dict.fromkeys(tag.strip() for tag in tags))

    async def solve(self, sample: Sample, solver: Solver) -> Prediction:
        return await self._matched(sample, sample.instruction.split("\n"), sample.setting.swapped, solver)

    async def measure(self, sample: Sample, prediction: Prediction, helpers: Helpers) -> dict[str, Measure]:
        """Without position bias, half of the decided choices go to the first option."""
        text = prediction["captions"] == _PAIRED
        image = prediction["images"] == _PAIRED
        measures = {"text": Measure(float(text))}
        if prediction["images"]:
            measures |= {"image": Measure(float(image)), "group": Measure(float(text and image))}
        elif self.metric != "text":
            raise CallFailed(Failure("unsupported", "the prediction chooses no images, so it has only metric=text"))
        first_offered = 1 if sample.setting.swapped else 0
        for key, name in (("captions", "picks_first_caption"), ("images", "picks_first_image")):
            if prediction[key]:
                decided = [choice for choice in prediction[key] if choice is not None]
                measures[name] = Measure(decided.count(first_offered), len(decided))
        choices = [*prediction["captions"], *prediction["images"]]
        return measures | {"undecided": Measure(choices.count(None), len(choices))}

    def baselines(self, samples: Sequence[Sample], helpers: Helpers) -> dict[str, list[Any]]:
        def guess(rng: random.Random) -> Prediction:
            return {key: [rng.randrange(2), rng.randrange(2)] for key in ("captions", "images")}

        return {"random": [guess(random.Random(sample.id)) for sample in samples]}

    def in_words(self, sample: Sample, prediction: Prediction) -> str:
        clauses = []
        for key, subject, other in (("captions", "image", "caption"), ("images", "caption", "image")):
            for number, choice in enumerate(prediction[key], 1):
                partner = "neither" if choice is None else f"{other} {choice + 1}"
                clauses.append(f"{subject} {number} goes with {partner}")
        return "; ".join(clauses)

    def illustrate(self, sample: Sample, prediction: Prediction) -> Image.Image:
        """Shows each image under the caption that it chose, and over whether its own caption chose it."""
        sheet = Image.new("RGB", (2 * _PANEL + _GAP, _PANEL), "white")
        for side, photo in enumerate(sample.images):
            panel = ImageOps.pad(photo.open(), (_PANEL, _PANEL), color="white")
            sheet.paste(panel, (side * (_PANEL + _GAP), 0))
        for key, y, subject, other in (("captions", 0, "image", "caption"), ("images", _PANEL, "caption", "image")):
            for side, choice in enumerate(prediction[key]):
                text = f"{subject} {side + 1} picks {other} {'?' if choice is None else choice + 1}"
                x = (side + 0.5) * sheet.width / 2
                colour = drawing.RIGHT if choice == side else drawing.WRONG
                drawing.label(sheet, (x, y), text, colour)
        return sheet

    async def respond(self, sample: Sample, solver: Solver) -> Response:
        captions = [caption.strip() for caption in re.split(r"\n| \| ", sample.instruction)]
        if sorted([len(sample.images), len(captions)]) not in ([1, 2], [2, 2]):
            raise UserError('Matching needs two images, as image=[a.jpg,b.jpg], or two captions, as "one | another".')
        prediction = await self._matched(sample, captions, False, solver)
        return Response(self.in_words(sample, prediction), prediction)

    async def _matched(self, sample: Sample, captions: Sequence[str], swapped: bool, solver: Solver) -> Prediction:
        """A caption is clarified without the images, which would give the answer away."""
        unseen = tuple(turn.without_images() for turn in sample.history)
        captions = await gather(solver.reword(Question(caption, (), history=unseen)) for caption in captions)
        order = _PAIRED[::-1] if swapped else _PAIRED

        async def choice(which: str, plain: str, shown: Sequence[Picture], options: Sequence[str]) -> int | None:
            text = f"{which}\n{lettered(options)}" if self.letters else plain
            question = Question(text, tuple(shown), options=tuple(options), history=sample.history)
            index = chosen(await solver.decide(question), options)
            if index is None:
                solver.note_unparsed()
                return None
            return order[index]

        async def caption_for(image: Picture) -> int | None:
            offered = [captions[side] for side in order]
            either = f'Does this image show "{offered[0]}" or "{offered[1]}"?'
            return await choice("Which caption fits the image?", either, [image], offered)

        async def image_for(caption: str) -> int | None:
            asked = f'Which image shows "{caption}"'
            shown = [sample.images[side] for side in order]
            return await choice(f"{asked}?", f"{asked}, the first or the second?", shown, _IMAGES)

        async def images() -> list[int | None]:
            try:
                return await gather(map(image_for, captions if len(sample.images) == 2 else ()))
            except CallFailed as error:
                if self.metric == "text" and len(captions) == 2 and error.failure.kind in ("unsupported", "rejected"):
                    return []  # the text score needs none of these
                raise

        choosing = sample.images if len(captions) == 2 else ()
        by_image, by_caption = await gather([gather(map(caption_for, choosing)), images()])
        return {"captions": by_image, "images": by_caption}
