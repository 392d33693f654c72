"""Reflection in small steps, for a teacher that answers a long prompt with a caption.

The code names what went wrong in the student's rewrite, and opens a rule about that. The teacher, who sees the image
and the case, writes the rest of the rule.
"""

import re

from evaluate.models.protocol import Request, Turn
from optimize.prompts import fill, prompt
from optimize.strategies.empirical import FIRST_EXPERIENCE
from optimize.teacher.checks import token_count
from optimize.teacher.reflection import Ask, Case
from optimize.words import content_words, is_question, words

_FAULTS = {
    "answered": (
        "It answered or described instead of rewriting.",
        ["Do not answer. Instead, rewrite the request", "Reply only with a {noun} that"],
    ),
    "repeated": (
        "It only repeated the request, which is still vague.",
        ["Rewrite the request so that", "Replace vague words with"],
    ),
    "drifted": ("It changed what the request asks.", ["When you rewrite a request, keep", "The new {noun} must"]),
    "unspecific": (
        "Its {noun} could be more exact.",
        ["Make the {noun} more specific by", "Use the image to name"],
    ),
}
_SENTENCE_END = (".", "\n")


def diagnose(case: Case) -> str:
    if words(case.rewrite) == words(case.instruction):
        return "repeated"
    if case.noun == "question" and not is_question(case.rewrite):
        return "answered"
    original = content_words(case.instruction)
    return "drifted" if 2 * len(original & content_words(case.rewrite)) < len(original) else "unspecific"


class GuidedForm:
    drafts = 3

    def reflection(self, experience: str, case: Case) -> Ask:
        """The new rule joins the others. Once a fault has had all its openings, it replaces its first rule."""
        fault, openings = _FAULTS[diagnose(case)]
        fault, *openings = (fill(text, noun=case.noun) for text in (fault, *openings))
        opening = next((opening for opening in openings if opening not in experience), openings[0])
        kept = re.sub(rf"{re.escape(opening)}[^.]*\.", "", "" if experience == FIRST_EXPERIENCE else experience)
        text = fill(prompt("guided_rule"), case=case.report(), fault=fault, noun=case.noun)
        request = Request((Turn("user", text, case.images),), 24, stop=_SENTENCE_END, start=opening)
        return Ask(request, lambda rest: " ".join(f"{kept} {opening}{rest}.".split()), fault)

    def summary(self, experience: str, max_tokens: int) -> Ask:
        opening = "Rewrite the request"
        turn = Turn("user", fill(prompt("guided_summary"), experience=experience))
        request = Request((turn,), min(max_tokens, token_count(experience)), stop=_SENTENCE_END, start=opening)
        return Ask(request, lambda rest: f"{opening}{rest}.")
