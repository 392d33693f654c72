"""Runs with the code of the third release. It stores lessons in each way, and records what they send."""

import json
from pathlib import Path

from PIL import Image

from optimize.experience import Experience
from optimize.strategies.composed import Composed
from optimize.strategies.parts.lessons import WAYS, Lesson, Lessons
from optimize.strategies.protocol import Prompt
from tests.scripted import world_student

LESSONS = [
    Lesson(text="A colour.", when="finish", wording="What color is the {rest}?", shorthand_only=True),
    Lesson(text="A sport.", when="fixture", wording="What sport is this?", shorthand_only=True),
    Lesson(text="A gauge.", when="PG", replacement="pressure gauge"),
    Lesson(text="Be exact."),
]
INSTRUCTIONS = [
    "need finish for the lamp",
    "Man's jacket - finish pls",
    "finish pls",
    "fixture?",
    "finish PG",
    "Is the PG on the left broken?",
    "What finish does it have?",
    "Translate this sign into French. Finish with a short summary.",
]

Image.new("RGB", (8, 8)).save("0.png")
behaviour = {}
for way in WAYS:
    part = Lessons(lessons=LESSONS, way=way, filler=["need", "for", "pls"], plain=["what"])
    strategy = Composed(prompt=Prompt(template="Q: {instruction}"), parts=(part,))
    experience = Experience(task="vqa", strategy=strategy, needs=("images",), student={"name": "scripted"})
    experience.with_scores({"test": {"ambiguous": 0.5}}).save(f"{way}.json")
    behaviour[f"{way}.json"] = sent = {}
    for instruction in INSTRUCTIONS:
        experience.answer("0.png", instruction, student := world_student())
        sent[instruction] = [request.turns[-1].text for request in student.requests]
Path("behaviour.json").write_text(json.dumps(behaviour))
