"""Run with the released code on the path: stores what a user of that release would have, in the working directory."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

from optimize.experience import Experience
from optimize.scoring import in_turn
from optimize.strategies.direct import Direct, Prompt
from optimize.strategies.empirical import Empirical
from optimize.strategies.guarded import Guarded
from optimize.strategies.rewriter import Example, Rewriter
from optimize.strategies.screen import Screen
from pipelines import optimize
from pipelines.runtime import gateway, remote, session
from tests.commands import InProcess
from tests.scripted import world_student

INSTRUCTIONS = ["thingy 3, shade", "What colour is item 4?", "{clear} ${oc.env:HOME} <image> 9", "那个 东西是什么颜色"]
PROMPT = Prompt(system="Be terse {{x}}", template="Q: {instruction?} {not_ours}")
EXAMPLES = tuple(Example(instruction=f"thingy {n}, hue", clear=f"What colour is item {n}?") for n in range(5))
EXAMPLES += (Example(instruction="东西是什么", clear="它是什么颜色"),)
REWRITERS = (Rewriter(examples=EXAMPLES[:2], experience="Think."), Rewriter(examples=EXAMPLES, nearest=2))
SCREEN = Screen(weights={"#question": -1, "thingy": 0.5, "#short": 0.2, "西": -9}, threshold=0)

strategies = [
    Direct(prompt=PROMPT),
    Empirical(prompt=PROMPT, experience="Rewrite {it}."),
    Empirical(prompt=PROMPT, experience="Rewrite.", synthesis=None),
    Experience.shipped("vqa").strategy,
]
for combine in ("rewrite", "majority", "confidence", "likelihood"):
    for guards in ({}, {"screen": SCREEN}, {"sure": 0.9}, {"screen": SCREEN, "sure": 0.2}):
        strategies.append(Guarded(prompt=PROMPT, rewriters=REWRITERS, combine=combine, **guards))

behaviour = {}
for number, strategy in enumerate(strategies):
    student, file = world_student(), f"experience-{number}.json"
    experience = Experience(task="vqa", strategy=strategy, needs=sorted(strategy.needs), student={"name": "scripted"})
    experience.save(file)
    behaviour[file] = {
        "instructions": INSTRUCTIONS,
        "answers": [experience.answer("0.png", text, student).text for text in INSTRUCTIONS],
        "clarified": [experience.clarify("0.png", text, student) for text in INSTRUCTIONS],
        "requests": sorted({request.key for request in student.requests}),
        "max_calls": strategy.max_calls,
    }
Path("behaviour.json").write_text(json.dumps(behaviour))

session.cluster, gateway.Served, remote.in_tasks = nullcontext, InProcess, in_turn
optimize.main(sys.argv[1:])
