"""The teacher: reflects on what the student did, and summarises.

For a guided teacher, the code names what went wrong in the student's rewrite, and opens a rule about that.
The teacher, who sees the image and the case, writes the rest of the rule.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from evaluate.errors import CapReached, UserError
from evaluate.files import digest
from evaluate.models.lockstep import CallFailed, call, gather
from evaluate.models.protocol import Failure, Model, ModelInfo, Reply, Request, Result, Turn
from evaluate.words import content_words, is_question, unspaced_characters, words
from optimize.prompts import fill, prompt
from optimize.strategies.parts.empirical import FIRST_EXPERIENCE
from optimize.teacher.cases import Case
from optimize.teacher.checks import objection

SUMMARISE_AFTER_ROUND = 3
GUIDED_DRAFTS = 3
"""How many replies an attempt samples of a guided teacher. The likeliest of those that pass is taken."""
_REASON = re.compile(r"\A\W*reason\W*?:\**\s*([^\n]*)\n+", re.IGNORECASE)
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


def token_count(text: str) -> int:
    """About four characters a token, or one in a script without spaces. That needs no model's tokenizer."""
    unspaced = unspaced_characters(text)
    return unspaced + math.ceil((len(text) - unspaced) / 4)


@dataclass(frozen=True, slots=True)
class Reflection:
    """One round, as it is logged."""

    chain: int
    round: int
    sample_id: str
    rewrite: str
    before: str
    after: str
    status: Literal["accepted", "rejected"]
    rejected: tuple[tuple[str, str], ...] = ()
    """Each reason, with the text that it was given for."""
    before_summary: str | None = None
    instruction: str = ""
    why: str = ""
    """What went wrong in the case: in the teacher's words, or in the guided form as the code named it."""
    in_experience: bool = False
    """Whether what this round wrote is in the frozen experience."""
    sample_ids: tuple[str, ...] = ()
    """All the rows of a round on lessons, in which `after` has a line for each lesson that it wrote."""


@dataclass(frozen=True, slots=True)
class Ask:
    """A request to the teacher, and how its reply becomes a whole text."""

    request: Request
    finish: Callable[[str], str]
    why: str = ""


def was_too_large(rejected: Sequence[tuple[str, str]]) -> bool:
    """Whether the last call failed for its length, or for its number of photos."""
    return bool(rejected) and rejected[-1][0].startswith(("the call failed (context", "the call failed (unsupported"))


def unwrapped(reply: str) -> str:
    """The text without the fence, label or quotes that chat models put around it."""
    reply = _REASON.sub("", reply)
    fenced = re.search(r"```\w*\n(.*?)```", reply, re.DOTALL)
    text = fenced[1] if fenced else reply
    text = re.sub(
        r"^\W*(here is[^:\n]*|(new |revised |updated )?(instruction|template)s?)\W*:\**", "", text, flags=re.I
    ).strip()
    return text[1:-1].strip() if re.fullmatch(r'"[^"]*"', text) else text


@dataclass(frozen=True, slots=True)
class UpToCap:
    """A teacher that has run into a cap fails its calls, so that its rounds are rejected and the run goes on."""

    model: Model

    def info(self) -> ModelInfo:
        return self.model.info()

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        try:
            return self.model.complete(requests)
        except CapReached as error:
            return [Failure("capped", str(error))] * len(requests)


@dataclass(frozen=True, slots=True)
class Teacher:
    model: Model
    is_guided: bool
    """If not, it is asked in the paper's way, for a teacher that can follow a long prompt."""
    attempts: int
    max_tokens: int
    sees: bool = True
    summarises: bool = True
    keep_style: bool = False

    async def reflect(self, experience: str, case: Case, chain: int, round_: int) -> Reflection:
        """A rejected reflection leaves the experience as it was."""
        case = self.visible(case)
        sample_texts = [case.instruction, case.rewrite, case.reference]
        rejected: list[tuple[str, str]] = []

        def unfit(text: str) -> str | None:
            return objection(text, sample_texts, experience + prompt("reflection"))

        after, why = await self.ask(self._reflection(experience, case), unfit, [chain, round_], rejected)
        while after is None and was_too_large(rejected) and len(case.images) > 1:
            case = replace(case, images=case.images[:-1])
            after, why = await self.ask(self._reflection(experience, case), unfit, [chain, round_], rejected)
        logged = Reflection(chain, round_, case.sample_id, case.rewrite, experience, experience, "rejected")
        logged = replace(logged, instruction=case.instruction, why=why)
        if after is None:
            return replace(logged, rejected=tuple(rejected))
        too_long = self.summarises and token_count(after) > self.max_tokens

        def unfit_summary(text: str) -> str | None:
            fits = len(text) < len(after) and token_count(text) <= self.max_tokens
            if reason := unfit(text):
                return f"summary: {reason}"
            return None if fits else "summary: not short enough"

        summary = None
        if (self.summarises and round_ > SUMMARISE_AFTER_ROUND) or too_long:
            summary, _ = await self.ask(self._summary(after), unfit_summary, [chain, round_], rejected)
        if too_long and summary is None:
            return replace(logged, rejected=(*rejected, ("too long, and no summary passed", after)))
        logged = replace(logged, status="accepted", rejected=tuple(rejected))
        return replace(logged, after=summary or after, before_summary=summary and after)

    def _reflection(self, experience: str, case: Case) -> Ask:
        """A guided rule joins the others. Once a fault has had all its openings, it replaces its first rule."""
        if not self.is_guided:
            text = fill(prompt("reflection"), case=case.report(), experience=experience)
            return Ask(Request((Turn("user", text, case.images),), 300 + token_count(experience)), unwrapped)
        fault, openings = _FAULTS[diagnose(case)]
        fault, *openings = (fill(text, noun=case.noun) for text in (fault, *openings))
        opening = next((opening for opening in openings if opening not in experience), openings[0])
        kept = re.sub(rf"{re.escape(opening)}[^.]*\.", "", "" if experience == FIRST_EXPERIENCE else experience)
        text = fill(prompt("guided_rule"), case=case.report(), fault=fault, noun=case.noun)
        request = Request((Turn("user", text, case.images),), 24, stop=_SENTENCE_END, start=opening)
        return Ask(request, lambda rest: " ".join(f"{kept} {opening}{rest}.".split()), fault)

    def _summary(self, experience: str) -> Ask:
        tokens = min(self.max_tokens, token_count(experience))
        opening = "Rewrite the request"
        if not self.is_guided:
            turn = Turn("user", fill(prompt("summary"), experience=experience, words=str(tokens // 2)))
            return Ask(Request((turn,), 50 + token_count(experience)), unwrapped)
        turn = Turn("user", fill(prompt("guided_summary"), experience=experience))
        return Ask(Request((turn,), tokens, stop=_SENTENCE_END, start=opening), lambda rest: f"{opening}{rest}.")

    def visible(self, case: Case) -> Case:
        return case if self.sees and self.model.info().abilities.images else replace(case, images=())

    async def ask(
        self, ask: Ask, unfit: Callable[[str], str | None], seed: list[int], rejected: list[tuple[str, str]]
    ) -> tuple[str | None, str]:
        """The first attempt's text that passes, with its reason. The others are added to `rejected`."""
        for attempt in range(self.attempts):
            drafts = range(GUIDED_DRAFTS if self.is_guided else 1)
            seeds = [int(digest([*seed, attempt, draft])[:7], 16) for draft in drafts]
            requests = (replace(ask.request, temperature=0.7, seed=one) for one in seeds)
            replies = list(filter(None, await gather(self.draft(request, rejected) for request in requests)))
            if not replies and was_too_large(rejected):  # as any other attempt would be
                break
            for reply in sorted(replies, key=lambda one: -(one.logprob or 0) / max(1, one.usage.completion_tokens)):
                text = ask.finish(reply.text) if reply.text.strip() else ""
                reason = "cut off" if reply.finish == "length" else unfit(text)
                if not reason:
                    given = _REASON.match(reply.text)
                    return text, given[1] if given else ask.why
                rejected.append((reason, text))
        return None, ask.why

    async def draft(self, request: Request, rejected: list[tuple[str, str]]) -> Reply | None:
        """Why there is no reply is added to `rejected`."""
        try:
            return await call(self.model, request)
        except CallFailed as error:
            has_too_many_images = error.failure.kind == "unsupported" and len(request.images) > 1
            if error.failure.kind not in ("refused", "malformed", "context", "capped") and not has_too_many_images:
                raise UserError(f"The teacher gives no reply ({error}). The same command resumes the run.") from None
            rejected.append((f"the call failed ({error})", ""))
            return None


def diagnose(case: Case) -> str:
    if words(case.rewrite) == words(case.instruction):
        return "repeated"
    if case.noun == "question" and not is_question(case.rewrite):
        return "answered"
    original = content_words(case.instruction)
    return "drifted" if 2 * len(original & content_words(case.rewrite)) < len(original) else "unspecific"
