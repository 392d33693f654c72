"""Run with the second release on the path: stores its experiences, a capture and a run in the working directory."""

import json
import sys
from pathlib import Path

from evaluate.data.images import Picture
from evaluate.declining import Abstention
from evaluate.models import Turn
from evaluate.tasks.protocol import Question
from evaluate.tasks.vqa import Vqa
from optimize.experience import Experience
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Prompt
from optimize.strategies.parts.confidence import AgreementGate, ConfidenceGate
from optimize.strategies.parts.declining import Decliner
from optimize.strategies.parts.empirical import Synthesis
from optimize.strategies.parts.few_shot import Example, FewShotRewriter
from optimize.strategies.parts.second_model import SecondModelRewriter
from optimize.strategies.parts.selector import Selector
from optimize.strategies.parts.vagueness import VaguenessGate
from optimize.strategies.parts.voting import Vote
from pipelines import optimize
from pipelines.cluster import session
from pipelines.proxy.capture import Capture
from tests.scripted import world_student

INSTRUCTIONS = ["thingy 3, shade", "What colour is item 4?", "那个 东西是什么颜色"]
HISTORY = [{"role": "user", "content": "What is item 2?"}, {"role": "assistant", "content": "A mug."}]
EXAMPLES = tuple(Example(instruction=f"thingy {n}, hue", clear=f"What colour is item {n}?") for n in range(4))
EXAMPLES += (Example(instruction="and 5", clear="What is item 5?", earlier="Earlier, the user: What is item 4?\n"),)
REWRITER = FewShotRewriter(examples=EXAMPLES, nearest=2, by_character=True, follow_ups_by_text=True)
VAGUE = VaguenessGate(weights={"#question": -1, "thingy": 0.5, "#follow-up": 1}, by_character=True)
PARTS = [
    (VAGUE, REWRITER, Synthesis(always=False)),
    (AgreementGate(frame="Look: {instruction}"), SecondModelRewriter(examples=EXAMPLES)),
    (ConfidenceGate(threshold=1), SecondModelRewriter(examples=EXAMPLES, with_image=True), Vote(by="confidence")),
    (VAGUE, Selector(frames=("Say: {instruction}",), kind_frames=Vqa.kind_frames, weights={"colour": {"shade": 1}})),
    (REWRITER, Decliner(terms=Abstention(reply="Which?"), threshold=0.5, right={"#rewritten": 1, "item": -9})),
    (Decliner(by_probability=False, frames=("Again: {instruction}",), threshold=0.5, right={"#agreement": 1}),),
]

behaviour = {}
for number, parts in enumerate(PARTS):
    strategy = Composed(prompt=Prompt(template="Q: {instruction?}"), parts=parts, keep_original=number == 2)
    student, file = world_student(), f"experience-{number}.{'yaml' if number % 2 else 'json'}"
    models = dict.fromkeys(["student", "disambiguator"], student.info().identity)
    experience = Experience(task="vqa", strategy=strategy, needs=sorted(strategy.needs), **models)
    experience.with_scores({"test": {"ambiguous": 0.5}}).save(file)
    requests = [("0.png", text, history) for text in INSTRUCTIONS for history in ([], HISTORY)]
    answers = experience.answer_all(requests, student, disambiguator=student)
    behaviour[file] = {
        "asked": requests,
        "answers": [(one.text, one.confidence) for one in answers],
        "requests": sorted({request.key for request in student.requests}),
    }
Path("behaviour.json").write_text(json.dumps(behaviour))

photo = Picture.of("0.png")
earlier = (Turn("user", "What is this?", (photo,)), Turn("assistant", "A mug."))
Capture(Path("traffic.jsonl")).add(Question("its shade", (photo,), history=earlier), "red", "applied")

session._served = lambda _, *arguments: session.Served(*arguments)
optimize.main(sys.argv[1:])
