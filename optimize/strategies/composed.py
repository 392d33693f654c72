"""A strategy made of parts: apply the lessons, decide whether to rewrite, rewrite, answer, and choose an answer.

A file never causes an import, so a class of the user's own is found only in a program that has imported it.
"""

import functools
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, PlainSerializer, SerializationInfo

from evaluate.errors import UserError
from evaluate.messages import Question
from evaluate.models.lockstep import gather
from optimize.strategies.direct import Plain
from optimize.strategies.parts.fields import Field, Fields, as_object
from optimize.strategies.parts.labels import Labeller, LabelMap
from optimize.strategies.parts.lessons import Lesson, Lessons
from optimize.strategies.parts.protocol import Answerer, Attempt, Chooser, Gate, Part, Rewriter
from optimize.strategies.protocol import Dialogue

M = TypeVar("M", bound=BaseModel)
P = TypeVar("P", bound=Part)


def stored(value: BaseModel) -> dict[str, Any]:
    kind = type(value)
    origin = {} if is_built_in(kind) else {"module": kind.__module__}
    return {"class": kind.__name__, **origin, **value.model_dump(mode="json")}


def from_stored(content: dict[str, Any], base: type[M]) -> M:
    """Builds a stored value. Of several classes with its name, the stored module's wins, and else the last defined."""
    _import_built_in()
    name = content.get("class")
    module = content.get("module")
    named = [kind for kind in _family(base) if kind.__name__ == name and is_built_in(kind) == (module is None)]
    if not named:
        if module is None:
            raise UserError(f"The experience needs {name}, which this release lacks. Correct it, or upgrade Visual-O1.")
        raise UserError(
            f"The experience needs your own class {name}, which was in {module}. Import that before you load it; "
            "for a command, add --import MODULE."
        )
    of_that_module = [kind for kind in named if kind.__module__ == module]
    kind = (of_that_module or named)[-1]
    return kind.model_validate({key: value for key, value in content.items() if key not in ("class", "module")})


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith(f"{__package__}.")


def _family(base: type[M]) -> Iterator[type[M]]:
    yield base
    for kind in base.__subclasses__():
        yield from _family(kind)


@functools.cache
def _import_built_in() -> None:
    for module in pkgutil.walk_packages(import_module(__package__).__path__, f"{__package__}."):
        import_module(module.name)


def _part(value: Any) -> Any:
    return from_stored(value, Part) if isinstance(value, dict) else value


def _stored(part: Part, info: SerializationInfo) -> dict[str, Any]:
    """A hash leaves out the module, since a class may move into a file, and the reviews, which change no answer."""
    if info.exclude_defaults:
        reviews = {"lessons": {"__all__": {"review"}}} if isinstance(part, Lessons) else None
        return {"class": type(part).__name__, **part.model_dump(mode="json", exclude_defaults=True, exclude=reviews)}
    return stored(part)


class Composed(Plain):
    name: Literal["composed"] = "composed"
    keep_original: bool = False
    """Whether the original is answered beside its rewrites. It comes first, and so wins a tie."""
    parts: tuple[Annotated[Part, BeforeValidator(_part), PlainSerializer(_stored)], ...]
    """The parts of one kind work in their order."""

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        fields = part_in(self, Fields)
        form = fields.form_for(question.instruction) if fields else None
        if not (fields and form):
            return await self._answer(question, dialogue)
        lessons = lessons_in(self) or Lessons()
        if fields.asking == "in one call":
            maps = self.parts_of(LabelMap)
            return await fields.answer_in_one_call(form, question, self.prompt, lessons, maps, dialogue)
        answers = await gather(self.answer_field(field, question, dialogue) for field in form.fields)
        dialogue.decision = None  # which was about one field
        labels = [label for lesson in lessons.lessons for label in lesson.labels]
        return as_object(dict(zip(form.fields, answers, strict=True)), labels)

    async def answer_field(self, field: Field, question: Question, dialogue: Dialogue) -> str:
        """Returns the answer, in words, about one field of what the question asks for."""
        (fields,) = self.parts_of(Fields)
        in_its_frame = self.changed(prompt=fields.prompt_for(field, self.prompt))
        about_it = Dialogue(dialogue.student, dialogue.helpers, field.name)
        answer = await in_its_frame._answer(fields.question_about(field, question), about_it)
        dialogue.steps += about_it.steps
        dialogue.lessons += about_it.lessons
        dialogue.decision = about_it.decision
        return answer

    async def _answer(self, question: Question, dialogue: Dialogue) -> str:
        attempt = await self._attempt(question, dialogue)
        attempt.wordings = [attempt.settled or question.instruction]
        attempt.passed_gates = not attempt.settled and await _passes(attempt, self.parts_of(Gate))
        if attempt.passed_gates and self.rewriters:
            rewrites = await gather(rewriter.rewrite(attempt) for rewriter in self.rewriters)
            rewrites = [rewrite or question.instruction for rewrite in rewrites]
            attempt.wordings = [question.instruction, *rewrites] if self.keep_original else rewrites
        # The distinct wordings are asked together. The attempt keeps the answers, so the next line makes no call.
        await gather(map(attempt.answer, dict.fromkeys(attempt.wordings)))
        answers = [await attempt.answer(wording) for wording in attempt.wordings]
        for chooser in self.parts_of(Chooser):
            answers = await chooser.choose(attempt, answers)
        dialogue.decision = answers[0]
        return answers[0].text

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        attempt = await self._attempt(question, dialogue)
        gates = [gate for gate in self.parts_of(Gate) if not gate.answers_original]
        wording = attempt.settled
        if not wording and self.rewriters and await _passes(attempt, gates):
            wording = await self.rewriters[0].rewrite(attempt) or question.instruction
        phrase = attempt.answerer.phrase(attempt, wording) if wording else question.instruction
        return f"{phrase} ({' '.join(attempt.told)})" if attempt.told else phrase

    def in_one_call(self) -> Self:
        """Returns it with the same lessons, but asking for the whole object at once and not field by field."""
        parts = [part.changed(asking="in one call") if isinstance(part, Fields) else part for part in self.parts]
        return self.changed(parts=tuple(parts))

    def without(self, group: str) -> Self:
        """Returns it as it would be, had it never learned from that group."""
        return self.changed(parts=tuple(part.without(group) for part in self.parts))

    def parts_of(self, kind: Callable[..., P]) -> list[P]:
        """Returns its parts of that class, which may be abstract."""
        return [cast(P, part) for part in self.parts if isinstance(part, cast(type, kind))]

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"images"}).union(*(part.needs for part in self.parts))

    @property
    def max_calls(self) -> int:
        wordings = len(self.rewriters)
        if self.keep_original or not wordings or any(gate.answers_original for gate in self.parts_of(Gate)):
            wordings += 1
        working: list[Part] = [*self.parts_of(Gate), *self.rewriters, self._answerer, *self.parts_of(Chooser)]
        for_a_question = sum(part.most_calls(wordings) for part in (*self.parts_of(Lessons), *working))
        fields = part_in(self, Fields)
        return for_a_question * fields.most_questions if fields else for_a_question

    @property
    def answers_once(self) -> bool:
        if part_in(self, Fields):
            return False
        reads_it = self.parts_of(Chooser) or any(gate.answers_original for gate in self.parts_of(Gate))
        is_plain = all(type(answerer).answer is Answerer.answer for answerer in self.parts_of(Answerer))
        return is_plain and not (reads_it or self.keep_original or "logprob" in self.needs)

    def sections(self, whole: bool = False) -> dict[str, str]:
        total = Counter(part.title for part in self.parts)
        seen = Counter[str]()
        sections = {}
        for part in self.parts:
            seen[part.title] += 1
            title = part.title
            if isinstance(part, Gate) and not self.rewriters:
                title = "when to ask again"
            if total[part.title] > 1:
                title += f" {seen[part.title]}"
            sections[title] = part.describe(self.prompt, whole)
        return sections | self.prompt.sections()

    @property
    def rewriters(self) -> list[Rewriter]:
        """The rewriters that work. With nothing to choose among their answers, only the first is of use."""
        rewriters = self.parts_of(Rewriter)
        is_ranked = any(chooser.ranks for chooser in self.parts_of(Chooser))
        return rewriters if is_ranked else rewriters[:1]

    @property
    def _answerer(self) -> Answerer:
        usual = [answerer for answerer in self.parts_of(Answerer) if not isinstance(answerer, Labeller)]
        return usual[0] if usual else Answerer()

    async def _attempt(self, question: Question, dialogue: Dialogue) -> Attempt:
        attempt = Attempt(question, self.prompt, dialogue, self._answerer, logprob="logprob" in self.needs)
        if lessons := lessons_in(self):
            await lessons.apply(attempt)
        for labeller in self.parts_of(Labeller):
            if labeller.lesson in attempt.labels:
                attempt.answerer = labeller
        return attempt


async def _passes(attempt: Attempt, gates: list[Gate]) -> bool:
    for gate in gates:
        if not await gate.should_rewrite(attempt):
            return False
    return True


def part_in(strategy: object, kind: type[P]) -> P | None:
    """Returns the strategy's first part of that class."""
    return next(iter(strategy.parts_of(kind)), None) if isinstance(strategy, Composed) else None


def lessons_in(strategy: Plain | None) -> Lessons | None:
    return part_in(strategy, Lessons)


def lessons_of(strategy: Plain | None) -> tuple[Lesson, ...]:
    return (lessons_in(strategy) or Lessons()).lessons


def quoted_in(strategy: Plain) -> list[tuple[str, str]]:
    """Returns the pairs of an instruction and its clear wording that the strategy holds."""
    return [pair for part in getattr(strategy, "parts", ()) for pair in part.quoted]
