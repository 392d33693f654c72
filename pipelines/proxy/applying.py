"""Answers one client's request under a strategy, or else as the client sent it."""

import asyncio
import logging
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Literal, cast

from evaluate.messages import Question
from evaluate.models.lockstep import CallFailed
from evaluate.models.protocol import Failure, Model, Reply, Request, Result
from optimize.strategies.composed import Composed, part_in
from optimize.strategies.direct import Plain
from optimize.strategies.parts.declining import Decliner
from optimize.strategies.parts.fields import Fields
from optimize.strategies.protocol import SECOND_MODEL, Dialogue
from pipelines.proxy.access import ApiError, without_message
from pipelines.proxy.chat import Chat
from pipelines.proxy.formats import fits, with_wanted_keys
from pipelines.proxy.student import NO_LIMIT, Call, Stream, Student, Whole, new_completion

log = logging.getLogger("pipelines")
STATUS_HEADER = "x-visual-o1-status"
CONFIDENCE_HEADER = "x-visual-o1-confidence"
ANSWER = "answer"
_SAME_FOR_ANY_REQUEST = (401, 402, 429)
"""After these statuses the client's own request would fare no better, and would add to the load."""


@dataclass(frozen=True, slots=True)
class Handled:
    handling: Literal["applied", "passed", "fallback"]
    response: Whole | Stream
    calls: list[Call] = field(default_factory=list)
    """The strategy's calls. The response does not hold their usage yet, unless it is one of theirs."""
    lessons: tuple[str, ...] = ()
    """The ids of the lessons that applied."""


class _NoAnswer(Exception):
    """The strategy has ended without an answer to send. The message is for the log, and quotes nothing."""


class _OtherFormat(_NoAnswer):
    """The strategy has made its answer itself, and that does not fit the request's `response_format`."""


async def answer(
    chat: Chat, question: Question | None, strategy: Plain | None, student: Student, second: Student | None = None
) -> Handled:
    """Applies the strategy to a question. Any other request, and one on which it fails, goes on as it came."""
    if question is None or strategy is None:
        return Handled("passed", await student.forward(chat))
    # A dialogue only asks its models for their `info`, and hands their calls to whoever drives it.
    dialogue = Dialogue(cast(Model, student), {SECOND_MODEL: cast(Model, second)} if second else {})
    run = _StrategyRun(chat, student, strategy)
    try:
        response = await run.to_the_end(question, dialogue)
        return Handled("applied", response, run.calls, tuple(dialogue.lessons))
    except CallFailed as error:
        return await run.after_failed_call(error.failure)
    except _NoAnswer as error:
        if isinstance(error, _OtherFormat) and _asks_field_by_field(strategy):
            # The student can keep to the format where it writes the whole object, and it still gets the lessons.
            handled = await answer(chat, question, cast(Composed, strategy).in_one_call(), student, second)
            return replace(handled, calls=run.calls + handled.calls)
        return await run.fall_back(str(error))
    except ApiError:
        raise
    except Exception as error:  # in a user's own strategy
        return await run.fall_back(f"A step raised {without_message(error)}")


def _asks_field_by_field(strategy: Plain) -> bool:
    fields = part_in(strategy, Fields)
    return fields is not None and fields.asking == "field by field"


class _StrategyRun:
    """One strategy at work on one request, with the calls that it has made."""

    def __init__(self, chat: Chat, student: Student, strategy: Plain) -> None:
        self._chat = chat
        self._student = student
        self._strategy = strategy
        self._decliner = part_in(strategy, Decliner)
        self.calls: list[Call] = []

    async def to_the_end(self, question: Question, dialogue: Dialogue) -> Whole | Stream:
        """Drives the strategy as `lockstep.run` does, and awaits each round of its calls."""
        results: list[Result] | None = None
        with closing(self._strategy.answer(question, dialogue)) as job:
            while True:
                try:
                    due = job.send(results)
                except StopIteration as done:
                    return self._response(done.value, dialogue)
                made = await asyncio.gather(*(self._ask(model, request) for model, request in due))
                for one in made:
                    if isinstance(one, Stream):
                        return one
                calls = cast(list[Call], made)
                self.calls += calls
                for call in calls:
                    if call.response and _is_not_in_words(call):
                        return self._as_asked(call.response)
                results = [call.result for call in calls]

    async def after_failed_call(self, failure: Failure) -> Handled:
        """Passes the error on where the client's own request would not help, or may not be sent. Else falls back."""
        failed = next((call for call in self.calls if call.result is failure), None)
        response = failed.response if failed else None
        step = failed.request.step if failed else "of the strategy"
        if step == ANSWER and response and response.status != 200:
            if response.status in _SAME_FOR_ANY_REQUEST or self._decliner:
                return Handled("applied", response, self.calls)
        elif self._decliner and failure.retryable:
            raise ApiError(502, "A model gave no reply. Try again.", "upstream_unavailable") from None
        details = f"{failure.kind}, status {response.status}" if response else failure.kind
        return await self.fall_back(f"The step {step} failed ({details})")

    async def fall_back(self, cause: str) -> Handled:
        """Sends the request as it came, or declines it if the strategy promises a limit on wrong answers."""
        if self._decliner:
            log.warning("%s, so the request is declined.", cause)
            declined = self._declined(self._decliner.terms.in_place_of(""), held_back=None)
            return Handled("fallback", replace(declined, headers={STATUS_HEADER: "declined"}), self.calls)
        log.warning("%s, so the request goes to the student as it came.", cause)
        return Handled("fallback", await self._student.forward(self._chat), self.calls)

    async def _ask(self, model: Student, request: Request) -> Call | Stream:
        if model is not self._student:
            return await model.ask(request, {}, self._chat)
        if request.step != ANSWER:
            return await model.ask(request, self._chat.parameters(for_answer=False), self._chat)
        return await self._ask_for_the_answer(request)

    async def _ask_for_the_answer(self, request: Request) -> Call | Stream:
        """Asks under the experience's limit on tokens if the client sets none, and again without if that cuts it off.

        A strategy takes an answer that was cut off for none. An application needs it whole, or up to its own limit.
        """
        chat = self._chat
        overrides = chat.parameters(for_answer=True)
        if request.logprob:
            overrides["logprobs"] = True
        if chat.streams and self._strategy.answers_once:
            overrides |= {"stream": True, "stream_options": chat.body.get("stream_options")}
        elif not chat.sets_length:
            call = await self._student.ask(request, overrides, chat)
            if isinstance(call, Stream) or not _is_cut_off(call):
                return call
            self.calls.append(call)
        return await self._student.ask(request, NO_LIMIT | overrides, chat)

    def _response(self, text: str, dialogue: Dialogue) -> Whole:
        """Returns the response of the call whose reply the strategy chose, or a new one for a text that none gave."""
        decision = dialogue.decision
        is_declined = decision is not None and decision.status == "declined"
        chosen = decision.guess if decision and is_declined else text
        answering = [call for call in reversed(self.calls) if call.request.step == ANSWER]
        source = next((call.response for call in answering if _gave(call, chosen)), None)
        if is_declined:
            whole = self._declined(text, held_back=source)
        elif source:
            whole = self._as_asked(source)
        elif not text:
            raise _NoAnswer("The strategy gave no answer")
        else:
            whole = Whole(body=new_completion(self._student.info().name, self._in_the_format(text)))
        if decision is None or decision.confidence is None:
            return whole
        headers = {STATUS_HEADER: decision.status, CONFIDENCE_HEADER: str(decision.confidence)}
        return replace(whole, headers=whole.headers | headers)

    def _in_the_format(self, text: str) -> str:
        if not self._chat.has_format:
            return text
        response_format = self._chat.body["response_format"]
        text = with_wanted_keys(text, response_format)
        if not fits(text, response_format):
            raise _OtherFormat("The strategy gave no answer in the form that the request asks for")
        return text

    def _as_asked(self, response: Whole) -> Whole:
        """Removes the log-probabilities that only the experience has asked for."""
        choices = response.body.get("choices", ())
        if self._chat.body.get("logprobs") or not any(choice.get("logprobs") for choice in choices):
            return response
        body = response.body | {"choices": [one | {"logprobs": None} for one in choices]}
        return replace(response, content=b"", body=body)

    def _declined(self, reply: str, held_back: Whole | None) -> Whole:
        """Makes the response that stands in for an answer that is `held_back`.

        A reply that does not fit a format that the request asks for is a refusal, as OpenAI gives one.
        """
        completion = new_completion(self._student.info().name, reply)
        before = held_back.completion if held_back else {}
        completion["model"] = before.get("model") or completion["model"]  # but not the id, which leads to that answer
        if self._chat.has_format and not fits(reply, self._chat.body["response_format"]):
            completion["choices"][0]["message"] |= {"content": None, "refusal": reply}
        return Whole(headers=held_back.headers if held_back else {}, body=completion)


def _is_cut_off(call: Call) -> bool:
    return call.response is not None and call.response.choice.get("finish_reason") == "length"


def _is_not_in_words(call: Call) -> bool:
    """Tells whether the student's answer is a call of a tool, a refusal or audio, which no strategy can weigh."""
    if call.request.step != ANSWER or not (call.response and call.response.body):
        return False
    message = call.response.choice["message"]
    has_no_words = isinstance(call.result, Failure) and call.result.kind in ("refused", "malformed")
    return has_no_words or any(message.get(name) for name in ("tool_calls", "function_call", "audio"))


def _gave(call: Call, text: str) -> bool:
    return isinstance(call.result, Reply) and text in (Dialogue.decided(call.result).text, call.result.text)
