"""A shop with labels of its own and a plant with house rules, and stand-in models for both."""

import json
import random
import re

from PIL import Image

from evaluate.models import Abilities, Reply
from tests.jargon import write_rows
from tests.scripted import Scripted

LABELS = {
    "gender": {"Men": "Male", "Women": "Female", "Boys": "A boy"},
    "aisle": {"Top-Wear": "Shirt", "Bottom-Wear": "Jeans", "Flip Flops": "Sandal", "Head-Wear": "Hat"},
}
"""For each field, its labels and what the student calls them."""
LOCAL = Abilities(logprob=True, start=True, continuations=True, features=True)


def save_photo(folder, number):
    Image.new("RGB", (8, 8), (number % 256, number // 256, 0)).save(folder / f"{number}.png")


def number_of(image):
    red, green, _ = image.open().getpixel((0, 0))
    return red + 256 * green


def photo_of(request):
    return number_of(request.images[-1])


def label(photo, field):
    return random.Random(f"{photo} {field}").choice(list(LABELS[field]))


def write_shop(folder, photos=120, first=0):
    rows = []
    for photo in range(first, first + photos):
        save_photo(folder, photo)
        for field in LABELS:
            row = {"id": f"{photo}-{field}", "image": f"{photo}.png", "instruction": field}
            rows.append(row | {"answers": [label(photo, field)]})
    return write_rows(folder / f"shop-{first}.jsonl", rows)


def reply(photo, text, skill):
    """With the skill "list" it picks from a list, with "words" it has its own words, and else it sees only cloth."""
    field = next((field for field in LABELS if re.search(rf"(?m)^(Q(uestion)?: )?{field}\b", text)), None)
    if field is None or skill == "none":
        return "Cloth."
    right = label(photo, field)
    return right if skill == "list" and right in text else LABELS[field][right]


def shop_student(skill, abilities=None):
    """Its scores for the labels say nothing, and its features show the labels through some noise."""

    def script(request):
        if not request.images:
            return "OK"
        photo = photo_of(request)
        if not (request.continuations or request.features):
            return reply(photo, request.turns[-1].text, skill)
        noise = random.Random(photo)
        shown = [label(photo, field) == one for field in LABELS for one in LABELS[field]]
        features = tuple(one + noise.gauss(0, 0.1) for one in shown) if request.features else ()
        return Reply(scores=tuple(-noise.random() for _ in request.continuations), features=features)

    return Scripted(script, abilities or Abilities())


SIGHTS = {
    "clean": (58, "OK", "OK"),
    "split": (10, "Scrap", "Scrap"),
    "dent": (8, "Rework", "Rework"),
    "hairline": (7, "OK", "Scrap"),
    "smudge": (6, "OK", "Rework"),
    "burr": (6, "Rework", "OK"),
    "rust": (5, "Scrap", "Rework"),
}
"""What a part shows: how often in a hundred, its grade by the house rules, and what the student makes of it."""
RULES = {f"A part with {sight} counts as {grade}." for sight, (_, grade, guess) in SIGHTS.items() if grade != guess}


def sight(photo):
    return random.Random(f"part {photo}").choices(list(SIGHTS), [share for share, *_ in SIGHTS.values()])[0]


def write_parts(folder, photos=600):
    rows = []
    for photo in range(photos):
        save_photo(folder, photo)
        row = {"id": str(photo), "image": f"{photo}.png", "instruction": "Grade this part."}
        rows.append(row | {"answers": [SIGHTS[sight(photo)][1]]})
    return write_rows(folder / "parts.jsonl", rows)


def inspector(slips=0.02, seed=0):
    """It follows any rule in its prompt. Each change of the prompt makes it slip on other photos."""

    def script(request):
        if not request.images:
            return "OK"
        photo, text = photo_of(request), request.turns[-1].text
        dice = random.Random(f"{seed} {photo} {text}")
        if dice.random() < slips:
            return dice.choice(["OK", "Rework", "Scrap"])
        rule = re.search(rf"with {sight(photo)} counts as (\w+)", text)
        return rule[1] if rule else SIGHTS[sight(photo)][2]

    return Scripted(script)


def foreman(*more):
    """It writes a rule for each wrong answer that it is shown, and always these further lessons."""

    def script(request):
        cases = re.findall(r'Its answer: "(.*)"\nRight answer: "(.*)"', request.turns[-1].text)
        sights = [sight(number_of(image)) for image in request.images]
        wrong = [(seen, right) for seen, (given, right) in zip(sights, cases, strict=True) if given != right]
        texts = [f"A part with {seen} counts as {right}." for seen, right in wrong]
        return json.dumps({"edits": [{"text": text} for text in (*texts, *more)]})

    return Scripted(script)
