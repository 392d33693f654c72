"""Answers one client's request under a strategy, or else as the client sent it."""

import asyncio
import logging
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from evaluate.json_replies import json_object
from evaluate.models.lockstep import CallFailed
from evaluate.models.protocol import Failure, Reply, Request
from evaluate.tasks.question import Question
from optimize.learning.abstaining import decliner_in
from optimize.strategies.direct import Plain
from optimize.strategies.protocol import SECOND_MODEL, Strategy
from pipelines.proxy.chat import Chat
from pipelines.proxy.errors import ApiError, without_message
from pipelines.proxy.stepping import ANSWER, Stepper
from pipelines.proxy.student import NO_LIMIT, Call, Overrides, Stream, Student, Whole, new_completion
from pipelines.proxy.upstream import Upstream

log = logging.getLogger("pipelines")
STATUS_HEADER, CONFIDENCE_HEADER = "x-visual-o1-status", "x-visual-o1-confidence"
_SAME_FOR_ANY_REQUEST = (401, 402, 429)
"""After these statuses the client's own request would fare no better, and would add to the load."""


@dataclass(frozen=True, slots=True)
class MadeCall:
    step: str
    request: Request
    call: Call

    @property
    def text(self) -> str | None:
        return self.call.result.text if isinstance(self.call.result, Reply) else None

    @property
    def is_cut_off(self) -> bool:
        return isinstance(self.call.result, Reply) and self.call.result.finish == "length"

    @property
    def completion(self) -> dict[str, Any]:
        return self.call.response.completion if self.call.response else {}


@dataclass(frozen=True, slots=True)
class Outcome:
    handling: Literal["applied", "passed", "fallback"]
    response: Whole | Stream
    calls: list[MadeCall] = field(default_factory=list)
    """Those whose usage the response does not hold."""
    lessons: tuple[str, ...] = ()
    """The ids of those that applied."""


class _NoAnswer(Exception):
    """The message is for the log, and quotes nothing."""


async def answer(
    chat: Chat, question: Question | None, strategy: Strategy | None, student: Student, second: Student | None = None
) -> Outcome:
    if question is None or strategy is None:
        return Outcome("passed", await student.forward(chat))
    attempt = _Attempt(chat, student, second)
    decliner = decliner_in(strategy) if isinstance(strategy, Plain) else None
    try:
        return Outcome("applied", await attempt.run(strategy, question), attempt.calls, attempt.lessons)
    except CallFailed as error:
        failed = next((made for made in attempt.calls if made.call.result is error.failure), None)
        response = failed.call.response if failed else None
        if failed and failed.step == ANSWER and response:
            if response.status in _SAME_FOR_ANY_REQUEST or (decliner and response.status != 200):
                return Outcome("applied", response, attempt.calls)
        elif decliner and error.failure.retryable:
            raise ApiError(502, "A model gave no reply. Try again.", "upstream_unavailable") from None
        status = f", status {response.status}" if response else ""
        cause = f"The step {failed.step if failed else 'of the strategy'} failed ({error.failure.kind}{status})"
    except _NoAnswer as error:
        cause = str(error)
    except Exception as error:  # a user's own strategy, or a photo that does not decode
        cause = f"A step raised {without_message(error)}"
    if decliner:  # the plain request's answer would keep to no limit on the error
        log.warning("%s, so the request is declined.", cause)
        declined = attempt.declined(decliner.terms.in_place_of(""))
        return Outcome("fallback", replace(declined, headers={STATUS_HEADER: "declined"}), attempt.calls)
    log.warning("%s, so the request goes to the student as it came.", cause)
    return Outcome("fallback", await student.forward(chat), attempt.calls)


class _Attempt:
    def __init__(self, chat: Chat, student: Student, second: Student | None) -> None:
        self._chat, self._student, self._second = chat, student, second
        self.calls: list[MadeCall] = []
        self.lessons: tuple[str, ...] = ()
        self._keeps_own_limit = not (chat.limits_tokens or chat.has_format)

    async def run(self, strategy: Strategy, question: Question) -> Whole | Stream:
        with closing(Stepper(strategy, question, self._student.info)) as stepper:
            while stepper.calls:
                self.lessons = stepper.lessons
                if self._chat.streams and stepper.next_reply_is_answer():
                    # What has been streamed cannot be taken back, so the experience's limit must not cut it off.
                    request, self._keeps_own_limit = stepper.calls[0][1], False
                    streamed = await self._student.stream(request, self._overrides(ANSWER, request), self._chat)
                    if isinstance(streamed, Stream):
                        return streamed
                    made = [MadeCall(ANSWER, request, streamed)]
                else:
                    async with asyncio.TaskGroup() as group:
                        due = zip(stepper.calls, stepper.roles, strict=True)
                        tasks = [group.create_task(self._ask(step, request, role)) for (step, request), role in due]
                    made = [task.result() for task in tasks]
                self.calls += made
                stepper.advance([one.call.result for one in made])
        decision = stepper.decision
        if decision is None or decision.confidence is None:
            return await self._finished(stepper.text)
        whole = self.declined(decision.text) if decision.status == "declined" else await self._finished(stepper.text)
        headers = {STATUS_HEADER: decision.status, CONFIDENCE_HEADER: str(decision.confidence)}
        return replace(whole, headers=whole.headers | headers)

    def declined(self, reply: str) -> Whole:
        """A reply that is not in a format that the request asks for is a refusal, as OpenAI gives one."""
        completion = new_completion(self._student.info.identity["name"], reply, "stop")
        if self._chat.has_format and not json_object(reply):
            completion["choices"][0]["message"] |= {"content": None, "refusal": reply}
        return Whole(completion=completion)

    async def _ask(self, step: str, request: Request, role: str = "student") -> MadeCall:
        model = self._second if role == SECOND_MODEL and self._second else self._student
        if model is not self._student and isinstance(model, Upstream) and self._chat.is_private:
            return MadeCall(step, request, Call(Failure("unsupported", "a private request goes to no other service")))
        return MadeCall(step, request, await model.ask(request, self._overrides(step, request), self._chat))

    def _overrides(self, step: str, request: Request) -> Overrides:
        if step != ANSWER:
            return {}
        overrides = self._chat.parameters if self._keeps_own_limit else NO_LIMIT | self._chat.parameters
        return overrides | {"logprobs": True} if request.logprob else overrides

    async def _finished(self, text: str) -> Whole:
        """A strategy takes an answer that was cut off for none. An application needs it whole, or up to its limit."""
        answering = [made for made in self.calls if made.step == ANSWER]
        if text:
            source = next((made for made in answering if made.text == text), None)
        else:
            source = next((made for made in reversed(answering) if made.is_cut_off), None)
        if source and source.is_cut_off and self._keeps_own_limit:
            self._keeps_own_limit = False
            source = await self._ask(ANSWER, source.request)
            self.calls.append(source)
            if isinstance(source.call.result, Failure):
                raise CallFailed(source.call.result)
        if source:
            text = source.text or ""
        elif text and self._chat.has_format:
            raise _NoAnswer("The strategy's answer was not written under the request's response_format")
        if not text:
            raise _NoAnswer("The strategy gave no answer")
        return self._response(text, source)

    def _response(self, text: str, source: MadeCall | None) -> Whole:
        """It keeps what the endpoint said beside the text, such as its id and its model."""
        finish = "length" if source and source.is_cut_off else "stop"
        made = new_completion(self._student.info.identity["name"], text, finish)
        if not (source and source.call.response and source.completion):
            return Whole(completion=made)
        choice = source.completion["choices"][0]
        message = choice["message"] | {"role": "assistant", "content": text}
        logprobs = choice.get("logprobs") if self._chat.body.get("logprobs") else None
        choice = choice | {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": finish}
        completion = made | source.completion | {"choices": [choice], "usage": None}
        return replace(source.call.response, content=b"", completion=completion)
