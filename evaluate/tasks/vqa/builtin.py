"""The built-in VQA set: questions about the synthetic scenes, in a made-up shorthand or vague in many ways."""

import math
import random
from pathlib import Path
from typing import Any

from evaluate.tasks.drawing import COLOURS, NICKNAMES, Scene, scene, write_scenes

DEFAULT_SCENES = 32
_VAGUE_PER_SCENE = 2
_CLEAR_PER_SCENE = 1
_NO_ANSWER = (
    "who drew this",
    "how much does the {shape} cost",
    "what is behind the {shape}",
    "when was this made",
    "how heavy is the {shape}",
    "what is the dog's name",
    "which city is this",
    "what does the sign say",
)

_SHORTHAND = {
    "colour of a shape": "livery",
    "shape of a colour": "sigil",
    "count": "muster",
    "colour of the largest": "banner",
}
_ALONE = ("{word}", "send {word}", "{word} ta")
_WITH_A_THING = ("{word} {thing}", "{thing} {word}", "{word}: {thing}", "send {word} re {thing}", "{thing}, {word} ta")

_WORDINGS: dict[str, dict[str, list[str]]] = {
    "colour of a shape": {
        "clear": ["what color is the {shape}", "what is the color of the {shape}", "which color does the {shape} have"],
        "ellipsis": ["the {shape}, in what", "{shape}'s shade", "and the {shape}, painted", "{shape} color"],
        "colloquialism": [
            "what's the paint job on the {nickname}",
            "the {nickname} is rocking what",
            "{nickname} got what hue",
        ],
        "other": ["wat clr is teh {shape}", "i forget how the {shape} was painted", "can you tell the {shape}'s tint"],
    },
    "shape of a colour": {
        "clear": [
            "what shape is the {colour} object",
            "what is the shape of the {colour} object",
            "which shape is {colour}",
        ],
        "ellipsis": ["the {colour} one", "and in {colour}", "{colour} one's form", "{colour}, which"],
        "colloquialism": ["what's the deal with the {colour} doodad", "that {colour} thingamajig's a what"],
        "other": ["i can't place the {colour} one", "do you know the {colour} figure", "wut shp is the {colour} 1"],
    },
    "count": {
        "clear": [
            "how many shapes are there",
            "how many shapes are in the image",
            "how many objects are in the picture",
        ],
        "ellipsis": ["shapes in total", "number of them", "all together", "and the count"],
        "colloquialism": ["gimme a headcount", "what's the tally on these guys", "count 'em up for me"],
        "other": ["i lost count of these", "hw mny thngs", "could you total them"],
    },
    "presence": {
        "clear": ["is there a {any} object in the image", "is any shape {any}", "does the picture show a {any} shape"],
        "ellipsis": ["anything {any}", "{any} in here", "a {any} one too"],
        "colloquialism": ["we got any {any} going on", "spot some {any}, yea or nay"],
        "other": ["i was told there would be {any}", "tell me whether {any} shows up"],
    },
    "colour of the largest": {
        "clear": ["what color is the largest shape", "what is the color of the biggest object"],
        "subjectivity": [
            "the one that hogs the view, what shade",
            "shade of the most imposing one",
            "the boss of the picture wears what",
        ],
        "relativity": ["the near one, what shade", "the bigger one's hue", "tint of the one that dwarfs the rest"],
    },
    "shape of the largest": {
        "clear": ["what shape is the largest object", "what is the shape of the biggest object"],
        "subjectivity": [
            "the main attraction is a what",
            "form of the most dominant one",
            "the hard to miss one, its outline",
        ],
        "relativity": [
            "the larger one is a what",
            "the closer one's form",
            "outline of the one that's more than the others",
        ],
    },
    "colour of the smallest": {
        "clear": ["what color is the smallest shape", "what is the color of the smallest object"],
        "subjectivity": ["the cute little one, what shade", "hue of the puny one", "the easy to miss one wears what"],
        "relativity": ["the far one, what shade", "the lesser one's hue", "tint of the one that's not as big"],
    },
}


def write(folder: Path, seed: int, rows: int | None, kind: str = "follow-ups", unanswerable: bool = False) -> Path:
    """The `kind` is "shorthand", or vague questions: alone as "vague", or with "follow-ups"."""
    per_scene = _rows_per_scene(kind, unanswerable)

    def rows_of(index: int) -> list[dict[str, Any]]:
        made = scene(seed, index)
        rng = random.Random(f"vqa {seed} {index}")
        questions = _questions(made, rng)
        if kind == "shorthand":
            questions = questions[:_CLEAR_PER_SCENE] + _in_shorthand(made, rng)
        elif kind == "follow-ups":
            questions.append(_follow_up(made, rng))
        if unanswerable:
            text = rng.choice(_NO_ANSWER).format(shape=rng.choice(made.things).shape)
            questions.append(_row(text, "unanswerable", "unanswerable", rng))
        return [{"id": f"{index}-{at}", "image": f"images/{index}.png", **row} for at, row in enumerate(questions)]

    count = math.ceil(rows / per_scene) if rows else DEFAULT_SCENES
    return write_scenes(folder / f"vqa-v1-seed{seed}", seed, count, rows_of, f"-{per_scene}-each-{kind}")


def _rows_per_scene(kind: str, unanswerable: bool) -> int:
    count = _CLEAR_PER_SCENE
    count += len(_SHORTHAND) if kind == "shorthand" else _VAGUE_PER_SCENE
    if kind == "follow-ups":
        count += 1
    if unanswerable:
        count += 1
    return count


def _row(text: str, answer: str, ambiguity: str, rng: random.Random) -> dict[str, Any]:
    """Case and punctuation are drawn alike for every kind of row, so that they tell nothing."""
    typed = (text.capitalize() if rng.random() < 0.5 else text) + rng.choice(["?", ""])
    return {"instruction": typed, "answers": [answer], "ambiguous": bool(ambiguity), "ambiguity": ambiguity}


def _in_shorthand(made: Scene, rng: random.Random) -> list[dict[str, Any]]:
    """Returns a row for each word. It has no `clear` label, so the teacher has to find out what the word means."""
    first = rng.choice(made.things)
    second = rng.choice(made.things)
    asked = {
        "colour of a shape": (first.shape, first.colour),
        "shape of a colour": (f"{second.colour} object", second.shape),
        "count": (rng.choice(["shapes", "objects"]), str(len(made.things))),
        "colour of the largest": ("", made.things[0].colour),
    }
    rows = []
    for topic, (thing, answer) in asked.items():
        text = rng.choice(_WITH_A_THING if thing else _ALONE).format(word=_SHORTHAND[topic], thing=thing)
        rows.append(_row(text, answer, "shorthand", rng))
    return rows


def _follow_up(made: Scene, rng: random.Random) -> dict[str, Any]:
    """Makes a follow-up, which leaves out what is asked, or what that is asked of."""
    first = rng.choice(made.things)
    second = rng.choice(made.things)
    if first is second:
        asked = f"Is there a {first.shape} here?"
        replied = "Yes, there is one."
        text = rng.choice(["in what color", "its color", "which color"])
        clear = f"What color is the {first.shape}?"
        answer = first.colour
    elif rng.random() < 0.5:
        asked = f"What color is the {first.shape}?"
        replied = f"It is {first.colour}."
        text = rng.choice(["and the {}", "what about the {}", "same for the {}"]).format(second.shape)
        clear = f"What color is the {second.shape}?"
        answer = second.colour
    else:
        asked = f"What shape is the {first.colour} object?"
        replied = f"It is a {first.shape}."
        text = rng.choice(["and the {} one", "what about the {} one", "now the {} one"]).format(second.colour)
        clear = f"What shape is the {second.colour} object?"
        answer = second.shape
    history = [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}]
    return _row(text, answer, "follow-up", rng) | {"clear": clear, "history": history}


def _questions(made: Scene, rng: random.Random) -> list[dict[str, Any]]:
    """Makes rows on different topics: the clear ones first, and then the vague ones."""
    topics = rng.sample(list(_WORDINGS), _VAGUE_PER_SCENE + _CLEAR_PER_SCENE)
    return [_question(made, topic, rng, is_clear=number < _CLEAR_PER_SCENE) for number, topic in enumerate(topics)]


def _question(made: Scene, topic: str, rng: random.Random, is_clear: bool) -> dict[str, Any]:
    thing = rng.choice(made.things)
    present = rng.random() < 0.5
    absent = [colour for colour in COLOURS if all(colour != other.colour for other in made.things)]
    words = {
        "shape": thing.shape,
        "colour": thing.colour,
        "nickname": rng.choice(NICKNAMES[thing.shape]),
        "any": thing.colour if present else rng.choice(absent),
    }
    answer = {
        "colour of a shape": thing.colour,
        "shape of a colour": thing.shape,
        "count": str(len(made.things)),
        "presence": "yes" if present else "no",
        "colour of the largest": made.things[0].colour,
        "shape of the largest": made.things[0].shape,
        "colour of the smallest": made.things[-1].colour,
    }[topic]

    def worded(kind: str) -> str:
        return rng.choice(_WORDINGS[topic][kind]).format(**words).replace("a orange", "an orange")

    if is_clear:
        return _row(worded("clear"), answer, "", rng)
    kind = rng.choice([name for name in _WORDINGS[topic] if name != "clear"])
    row = _row(worded(kind), answer, kind, rng)
    row["clear"] = f"{worded('clear').capitalize()}?"
    return row
