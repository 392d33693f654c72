"""A world in which the student is often wrong, and its probability or its wavering gives that away."""

import json
import math
import random
import re

from PIL import Image

from evaluate.files import digest
from evaluate.models import Abilities, Reply
from tests.scripted import Scripted

REPLY = "Sorry, which one: {this} or ${that}, or [both]?"


def write_rows(folder, photos=120):
    """Each photo has an easy question, a hard one, and one with no answer. Their words do not tell them apart."""
    rows = []
    for photo in range(photos):
        Image.new("RGB", (8, 8), (photo, 1, 0)).save(folder / f"{photo}.png")
        for number in range(3 * photo, 3 * photo + 3):
            answer = "unanswerable" if number % 3 == 2 else f"thing{number}"
            rows.append({"id": number, "image": f"{photo}.png", "instruction": f"item {number}", "answers": [answer]})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def reply_to(text, telling=True):
    """An answer and its probability. A wrong answer changes with the frame. Unless `telling`, nothing gives it away."""
    number = int((re.findall(r"item (\d+)", text) or [0])[-1])
    luck = random.Random(number).random()
    right = luck < (0.95, 0.3, 0)[number % 3]
    if not telling:
        return f"thing{number}" if right else "guess", 0.5
    return f"thing{number}" if right else f"guess{digest(text)[:4]}", (0.9, 0.4, 0.1)[number % 3] + luck / 50


def unsure_student(logprob=True, telling=True):
    def script(request):
        text, probability = reply_to(request.turns[-1].text, telling)
        return Reply(text, logprob=math.log(probability) if logprob else None)

    return Scripted(script, Abilities(logprob=logprob))
