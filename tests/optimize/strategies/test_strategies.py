import json
import math
from dataclasses import replace

import pytest
from PIL import Image

from evaluate.errors import UserError
from evaluate.models import Abilities, Reply
from evaluate.tasks.protocol import Question
from optimize.experience import Experience
from optimize.prompts import fill
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Direct, Prompt
from optimize.strategies.empirical import Empirical
from optimize.strategies.parts.few_shot import Example, FewShotRewriter
from optimize.strategies.parts.gates import VaguenessGate
from optimize.strategies.parts.protocol import Rewriter
from tests.scripted import EVERYTHING, Scripted, guarded, problem_of, replying, world_student

PLAIN = Prompt(template="{instruction}")
REWRITERS = tuple(FewShotRewriter(template=f"{name} {{instruction}}") for name in ("one", "two"))


def experience(strategy):
    return Experience(task="vqa", strategy=strategy, needs=tuple(strategy.needs), student={"name": "scripted"})


def answer(strategy, student, instruction="huh"):
    return experience(strategy).answer(Image.new("RGB", (4, 4)), instruction, student)


def test_placeholders_in_a_users_text_stay_text():
    template = 'Say {"a": 1} {other} {clear} / {instruction?}'
    assert (
        fill(template, clear="{instruction}", instruction=r"${HOME} \1.")
        == r'Say {"a": 1} {other} {instruction} / ${HOME} \1?'
    )


def test_synthesis_has_the_clear_instruction_and_then_the_original():
    student = replying("What colour is it?", "red")
    assert answer(Empirical(prompt=PLAIN), student).text == "red"
    assert student.requests[1].turns[0].text == "Clarified question: What colour is it?\nOriginal question: huh"


def test_a_cut_off_reply_is_neither_a_rewrite_nor_an_answer():
    student = replying(Reply("What col", "length"), Reply("red", "length"))
    assert answer(Empirical(prompt=PLAIN), student).text == ""
    assert "What col" not in student.requests[1].turns[0].text


def disagreeing():
    """The original is sure of a. Both rewrites lean to b, and the second all but rules a out."""
    beliefs = {"huh": {"a": 0.7, "b": 0.1}, "Q1": {"a": 0.2, "b": 0.3}, "Q2": {"a": 0.001, "b": 0.3}}

    def script(request):
        text = request.turns[-1].text
        if text not in beliefs:
            return {"one huh": "Q1", "two huh": "Q2"}[text]
        best = max(beliefs[text], key=beliefs[text].get)
        scores = tuple(math.log(beliefs[text][option]) for option in request.continuations)
        return Reply(best, logprob=math.log(beliefs[text][best]), scores=scores)

    return Scripted(script, EVERYTHING)


@pytest.mark.parametrize(
    ("combine", "expected", "calls"),
    [("rewrite", "b", 2), ("majority", "b", 5), ("confidence", "a", 5), ("likelihood", "b", 8)],
)
def test_each_rule_weighs_the_original_against_the_rewrites(combine, expected, calls):
    strategy = guarded(prompt=PLAIN, rewriters=REWRITERS, combine=combine)
    found = answer(strategy, disagreeing())
    assert (found.text, len(found.steps), strategy.max_calls) == (expected, calls, calls)


@pytest.mark.parametrize("guard", [{"sure": 0.6}, {"screen": VaguenessGate(weights={"thingy": 1}, threshold=0)}])
def test_a_sure_answer_or_a_clear_instruction_costs_one_call(guard):
    found = answer(guarded(prompt=PLAIN, rewriters=REWRITERS, combine="likelihood", **guard), disagreeing())
    assert (found.text, len(found.steps)) == ("a", 1)


def test_the_nearest_examples_are_real_turns_with_the_likest_last():
    examples = tuple(
        Example(instruction=text, clear=text.upper()) for text in ("mugs, count", "the sky", "cups, tally")
    )
    turns = FewShotRewriter(examples=examples, nearest=2).request(Question("cups, count", ()), PLAIN).turns
    assert [turn.text for turn in turns if turn.role == "assistant"] == ["CUPS, TALLY", "MUGS, COUNT"]


@pytest.mark.parametrize(
    "strategy",
    [
        Direct(prompt=Prompt(system="é {x}", template="{instruction}")),
        Empirical(prompt=PLAIN, experience="${oc.env:HOME}"),
        guarded(
            prompt=PLAIN,
            rewriters=REWRITERS,
            combine="confidence",
            screen=VaguenessGate(weights={"a b": 0.5}, threshold=0.1),
        ),
    ],
)
def test_an_experience_comes_back_from_its_file_unchanged(tmp_path, strategy):
    experience(strategy).save(tmp_path / "experience.json")
    assert Experience.load(tmp_path) == experience(strategy)


@pytest.mark.parametrize(
    ("content", "remedy"),
    [({"format": 5}, "Upgrade"), ({"format": 1}, "strategy is missing"), ([], "not an experience")],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, content, remedy):
    (tmp_path / "x.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=remedy):
        Experience.load(tmp_path / "x.json")


def test_another_student_is_warned_of_and_an_unable_one_refused(caplog):
    answer(Direct(prompt=PLAIN), replying("red", name="another"))
    assert "not the experience's own student" in caplog.text
    with pytest.raises(UserError, match="logprob"):
        answer(guarded(prompt=PLAIN, rewriters=REWRITERS, combine="confidence"), replying("red", abilities=Abilities()))


@pytest.mark.parametrize(("reply", "status"), [("red", "answered"), ("", "empty"), (Reply("re", "length"), "cut off")])
@pytest.mark.parametrize(
    "strategy", [Direct(prompt=PLAIN), guarded(prompt=PLAIN, rewriters=REWRITERS, combine="majority")]
)
def test_an_answer_says_why_it_has_no_text(strategy, reply, status):
    assert answer(strategy, replying(reply)).status == status


class Recall(Rewriter):
    """Knows the rows that it was fitted on."""

    photos: tuple[str, ...] = ()

    def fit(self, rows):
        return Recall(photos=tuple(sorted({row.images[0].digest for row in rows})))

    async def rewrite(self, attempt):
        return "What colour is item 1?" if attempt.question.images[0].digest in self.photos else ""


def test_a_new_part_is_fitted_on_train_cross_fitted_stored_and_shown(rows, tmp_path):
    student = world_student()
    problem = replace(problem_of(rows, student), strategies={"mine": Composed(prompt=PLAIN, parts=(Recall(),))})
    (candidate,) = problem.own_candidates(PLAIN)
    assert set(candidate.strategy.parts[0].photos) == {row.images[0].digest for row in problem.train}
    problem.evaluator.score([candidate.scored], problem.train)
    assert {request.turns[0].text for request in student.requests} == {row.instruction for row in problem.train}
    experience(candidate.strategy).save(tmp_path / "experience.json")
    loaded = Experience.load(tmp_path)
    assert (loaded.format, loaded.strategy) == (4, candidate.strategy)
    assert "[rewrite]\nRecall" in loaded.text()


def test_the_nearest_examples_and_the_classifier_work_on_text_without_spaces():
    texts = ("桌上有几个苹果", "那个杯子啥色儿", "外面天气好不好")
    rewriter = FewShotRewriter(
        examples=tuple(Example(instruction=t, clear=t) for t in texts), nearest=1, by_character=True
    )
    assert rewriter.request(Question("杯子色", ()), PLAIN).turns[1].text == texts[1]
    gate = VaguenessGate(by_character=True, weights={"啥": 1})
    assert gate.vagueness("那帽子啥色儿") > gate.threshold >= gate.vagueness("图中的帽子是什么颜色")


@pytest.mark.parametrize("history", [["hello"], [{"role": "user"}], [{"role": "narrator", "content": "x"}]])
def test_a_history_of_the_wrong_shape_says_how_to_write_it(history):
    with pytest.raises(UserError, match=r"Write (it as|system, user)"):
        experience(Direct(prompt=PLAIN)).answer(Image.new("RGB", (4, 4)), "huh", replying("red"), history=history)
