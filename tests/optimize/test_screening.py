import pytest

from evaluate.data.images import Picture
from evaluate.data.sample import Sample
from evaluate.models import Abilities, ModelInfo, Reply, Turn
from evaluate.tasks.vqa import Vqa
from optimize.screening import Label, Screener, agreement
from optimize.strategies.direct import Prompt
from tests.scripted import replying

EARLIER = Picture(b"earlier")
OWN = Picture(b"own")
ROW = Sample("1", (OWN,), "and this", history=(Turn("user", "what is it", (EARLIER,)), Turn("assistant", "a mug")))


def test_the_teacher_sees_the_earlier_turns_and_drafts_under_the_given_prompt():
    teacher = replying('{"ambiguous": true, "type": "ellipsis", "clear": "What is this?"}', "A cup.")
    (label,) = Screener(teacher, Vqa(), Prompt(system="Be kind.", template="{instruction}")).labels([ROW])
    labelling, drafting = teacher.requests
    assert (label.clear, label.answer, labelling.images) == ("What is this?", "A cup", (EARLIER, OWN))
    assert "a mug" in labelling.turns[0].text
    assert drafting.turns[0].text == "Be kind."


def test_a_small_teacher_labels_in_steps():
    class Small:
        def info(self):
            return ModelInfo({"name": "small"}, Abilities(start=True, continuations=True), small=True)

        def complete(self, requests):
            return [Reply("What is this?", scores=(-3, -1, -3, -3, -3)) for _ in requests]

    vague, clear = Screener(Small(), Vqa()).labels([ROW, Sample("2", (OWN,), "what is this")])
    assert (vague.ambiguity, vague.clear, clear) == ("colloquialism", "What is this?", Label(False))


def test_agreement_on_a_worked_case():
    marks = [(True, True)] * 2 + [(True, False), (False, False)]
    pairs = [(Sample("", (), "", ambiguous=given), Label(found)) for given, found in marks]
    assert agreement(pairs) == {
        "ambiguous": 0.75,
        "kappa": 0.5,
        "precision": 1,
        "recall": pytest.approx(2 / 3),
        "type": None,
    }
    assert agreement(pairs[:2])["kappa"] is None
