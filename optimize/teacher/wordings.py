"""Asks the teacher for the clear wording of a request that the student got wrong."""

from collections.abc import Sequence

from evaluate.models.protocol import Request, Turn
from evaluate.tasks.question import Question
from optimize.prompts import fill, prompt
from optimize.strategies.parts.few_shot import Example, FewShotRewriter
from optimize.strategies.prompt import Prompt
from optimize.teacher.checks import token_count
from optimize.teacher.reflection import Case, FreeForm, Reflection, Teacher, unwrapped
from optimize.words import content_words, is_question, words


async def reword(teacher: Teacher, case: Case, examples: Sequence[Example], seed: int) -> Reflection:
    """One call. Whether an accepted wording fixes the answer is for the caller to find out."""
    case = teacher.visible(case)
    reply = await teacher.draft(_request(teacher, case, examples))
    if isinstance(reply, str):
        wording, reason = "", reply
    else:
        wording = " ".join(unwrapped(reply.text).split())
        reason = "cut off" if reply.finish == "length" else _objection(wording, case)
    return Reflection(
        *(seed, 0, case.sample_id, ""),
        before=case.instruction,
        after=case.instruction if reason else wording,
        status="rejected" if reason else "accepted",
        rejected=((reason, wording),) if reason else (),
        instruction=case.instruction,
        is_wording=True,
    )


def _request(teacher: Teacher, case: Case, examples: Sequence[Example]) -> Request:
    """A small teacher would answer a long prompt with a caption, so it gets worked examples instead."""
    if isinstance(teacher.form, FreeForm):
        text = fill(prompt("wording"), case=case.report(), noun=case.noun)
        return Request((Turn("user", text, case.images),), 60 + token_count(case.instruction))
    question = Question(case.instruction, case.images, history=case.history)
    rewriter = FewShotRewriter(examples=tuple(examples), follow_ups_by_text=True)
    return rewriter.request(question, Prompt(template="{instruction}", noun=case.noun))


def _objection(wording: str, case: Case) -> str:
    if not words(wording):
        return "empty"
    if words(wording) == words(case.instruction):
        return "unchanged"
    if case.noun == "question" and not is_question(wording):
        return "not a question"
    said = set(words(" ".join([case.instruction, *(turn.text for turn in case.history)])))
    telling = content_words(case.reference) - said
    # An example that holds its own answer would teach the student to guess one into each rewrite.
    if case.noun == "question" and telling and telling <= set(words(wording)):
        return "gives the answer away"
    return ""
