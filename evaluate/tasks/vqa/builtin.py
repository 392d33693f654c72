"""The built-in VQA set: questions about the synthetic scenes, in a made-up shorthand or vague in many ways."""

import math
import random
from pathlib import Path
from typing import Any

from evaluate.data.scenes import COLOURS, NICKNAMES, Scene, scene
from evaluate.files import json_lines, write_atomically

VERSION = 1
DEFAULT_SCENES = 32
_VAGUE_PER_SCENE, _CLEAR_PER_SCENE = 2, 1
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


def write(
    folder: Path,
    seed: int,
    rows: int | None,
    follow_ups: bool = True,
    unanswerable: bool = False,
    shorthand: bool = False,
) -> Path:
    """A smaller set is the start of a larger one. Shorthand replaces the vague questions and the follow-ups."""
    folder = folder / f"vqa-v{VERSION}-seed{seed}"
    vague = len(_SHORTHAND) if shorthand else _VAGUE_PER_SCENE + follow_ups
    per_scene, lines = vague + _CLEAR_PER_SCENE + unanswerable, []
    for index in range(math.ceil(rows / per_scene) if rows else DEFAULT_SCENES):
        made, image, rng = scene(seed, index), f"images/{index}.png", random.Random(f"vqa {seed} {index}")
        if not (folder / image).exists():
            write_atomically(folder / image, made.png())
        questions = _questions(made, rng)
        if shorthand:
            questions = questions[:_CLEAR_PER_SCENE] + _in_shorthand(made, rng)
        elif follow_ups:
            questions.append(_follow_up(made, rng))
        if unanswerable:
            text = _as_typed(rng.choice(_NO_ANSWER).format(shape=rng.choice(made.things).shape), rng)
            labels = {"answers": ["unanswerable"], "ambiguous": True, "ambiguity": "unanswerable"}
            questions.append({"instruction": text, **labels})
        lines += [{"id": f"{index}-{number}", "image": image, **row} for number, row in enumerate(questions)]
    file = folder / f"{len(lines)}-rows-{per_scene}-each{'-shorthand' * shorthand}.jsonl"
    write_atomically(file, json_lines(lines))
    return file


def _as_typed(text: str, rng: random.Random) -> str:
    """Case and punctuation are drawn alike for every kind of row, so that they tell nothing."""
    return (text.capitalize() if rng.random() < 0.5 else text) + rng.choice(["?", ""])


def _in_shorthand(made: Scene, rng: random.Random) -> list[dict[str, Any]]:
    """A row for each word. It has no `clear` label, so the teacher has to find out what the word means."""
    first, second = rng.choice(made.things), rng.choice(made.things)
    asked = {
        "colour of a shape": (first.shape, first.colour),
        "shape of a colour": (f"{second.colour} object", second.shape),
        "count": (rng.choice(["shapes", "objects"]), str(len(made.things))),
        "colour of the largest": ("", made.things[0].colour),
    }
    rows = []
    for topic, (thing, answer) in asked.items():
        text = rng.choice(_WITH_A_THING if thing else _ALONE).format(word=_SHORTHAND[topic], thing=thing)
        rows.append(
            {"instruction": _as_typed(text, rng), "answers": [answer], "ambiguous": True, "ambiguity": "shorthand"}
        )
    return rows


def _follow_up(made: Scene, rng: random.Random) -> dict[str, Any]:
    """It leaves out what is asked, or what that is asked of."""
    first, second = rng.choice(made.things), rng.choice(made.things)
    if first is second:
        asked, replied = f"Is there a {first.shape} here?", "Yes, there is one."
        text = rng.choice(["in what color", "its color", "which color"])
        clear, answer = f"What color is the {first.shape}?", first.colour
    elif rng.random() < 0.5:
        asked, replied = f"What color is the {first.shape}?", f"It is {first.colour}."
        text = rng.choice(["and the {}", "what about the {}", "same for the {}"]).format(second.shape)
        clear, answer = f"What color is the {second.shape}?", second.colour
    else:
        asked, replied = f"What shape is the {first.colour} object?", f"It is a {first.shape}."
        text = rng.choice(["and the {} one", "what about the {} one", "now the {} one"]).format(second.colour)
        clear, answer = f"What shape is the {second.colour} object?", second.shape
    history = [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}]
    labels = {"ambiguous": True, "ambiguity": "follow-up", "clear": clear, "history": history}
    return {"instruction": _as_typed(text, rng), "answers": [answer], **labels}


def _questions(made: Scene, rng: random.Random) -> list[dict[str, Any]]:
    rows = []
    for number, topic in enumerate(rng.sample(list(_WORDINGS), _VAGUE_PER_SCENE + _CLEAR_PER_SCENE)):
        thing, present = rng.choice(made.things), rng.random() < 0.5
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
        wordings = _WORDINGS[topic]
        kind = "clear" if number < _CLEAR_PER_SCENE else rng.choice([name for name in wordings if name != "clear"])
        text = rng.choice(wordings[kind]).format(**words).replace("a orange", "an orange")
        row = {"instruction": _as_typed(text, rng), "answers": [answer], "ambiguous": kind != "clear"}
        if kind != "clear":
            clear = rng.choice(wordings["clear"]).format(**words).replace("a orange", "an orange")
            row |= {"ambiguity": kind, "clear": f"{clear.capitalize()}?"}
        rows.append(row)
    return rows
