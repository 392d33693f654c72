"""How `evaluate` ends where its subject is no ordinary rival of the user's prompt."""

from pathlib import Path

import pytest

import visual_o1
from optimize.experience import Experience
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Direct, Prompt
from optimize.strategies.parts.lessons import Lesson, Lessons
from pipelines.report.overview import per_thousand
from tests import jargon
from tests.commands import read
from tests.pipelines.report.test_first_screen import only_with


def test_a_verdict_for_the_frame_alone_gets_its_report_and_its_file(workplace, store, without_ray):
    rows = jargon.write_jargon(Path(), photos=20, plain_sense=False)
    prompt = Prompt(template="{instruction} Be brief.")
    strategy = Composed(prompt=prompt, parts=(Lessons(lessons=[Lesson(text="A needless lesson.")]),))
    experience = Experience(task="vqa", strategy=strategy, needs=(), student={"name": "scripted"})
    experience = experience.with_scores({"direct_prompt": Prompt(template="{instruction}").model_dump()})
    student = only_with("Be brief.", read(rows))

    result = visual_o1.evaluate(
        rows, student=student, strategies=["direct"], experience=experience, mlflow={"uri": store}, output_dir="out"
    )

    assert result.summary["verdict"]["action"] == "deploy frame"
    assert Experience.load("out/frame.json").strategy == Direct(prompt=prompt)
    assert "answer frame alone against your prompt" in Path("out/report.html").read_text()


@pytest.mark.parametrize(("only_entry", "shown"), [("direct", "your prompt"), ("experience", "experience")])
def test_the_cost_of_an_entry_that_is_scored_alone_is_told_once(only_entry, shown):
    summary = {"subject": only_entry, "comparison": {only_entry: {"tokens": 2}}}
    assert per_thousand(summary) == [f"A thousand requests take: {shown} 2,000 tokens."]
