"""Gets an object out of the student: in one call, or field by field. Each field is a kind of request."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field as Setting

from evaluate.declining import declines
from evaluate.messages import Block, Question
from evaluate.replies import json_object, list_in, object_in
from evaluate.tasks.vqa import objects
from evaluate.tasks.vqa.amounts import amount_of
from evaluate.tasks.vqa.metrics import label_of
from evaluate.words import words
from optimize.strategies.parts.labels import LabelMap
from optimize.strategies.parts.lessons import Lesson, Lessons
from optimize.strategies.parts.protocol import Part
from optimize.strategies.parts.rules import listing
from optimize.strategies.protocol import Dialogue, Frozen, Prompt

Sort = Literal["text", "number", "true or false", "list", "table"]
Asking = Literal["in one call", "field by field"]
_NOTHING = ("", objects.NULL, "none", "n a", "not applicable", "not available")
_NUMBER_IN_A_SENTENCE = re.compile(r"\(?-?\d[\d,.]*(?<![,.])\)?")


class Field(Frozen):
    path: tuple[str, ...] = Setting(min_length=1)
    sort: Sort = "text"
    columns: tuple[str, ...] = ()
    """Of a table, the keys of its lines."""
    may_be_empty: bool = False

    @property
    def name(self) -> str:
        return objects.name_of(self.path)

    @property
    def shape(self) -> str:
        """What a prompt says that its value is."""
        shapes = {"number": "a number", "list": "a list", "table": f"a list of objects with {listing(self.columns)}"}
        shape = shapes.get(self.sort, self.sort)
        return f"{shape}, or null if there is none" if self.may_be_empty else shape

    def value_of(self, answer: str) -> Any:
        """The JSON value that an answer in words stands for. It is null where that is not of the field's sort."""
        if (content := object_in(answer)) and (value := objects.value_at(content, self.path)) is not objects.ABSENT:
            return value
        text = answer.strip()
        may_be_a_value = self.sort == "text" and not self.may_be_empty  # such as the label "None"
        if not text or (not may_be_a_value and (" ".join(words(text)) in _NOTHING or declines(text))):
            return [] if self.sort in ("list", "table") else None
        if self.sort == "number":
            return _number_in(text)
        if self.sort == "true or false":
            return {"yes": True, "no": False}.get(label_of(words(text)[0] if words(text) else ""))
        if self.sort == "table":
            return list_in(text) or ([content] if content else [])
        if self.sort == "list":
            return list_in(text) or [one.strip() for one in text.removesuffix(".").split(",") if one.strip()]
        return text if text.count(".") > 1 else text.removesuffix(".")  # "Ltd. Co." keeps its last point


def _number_in(text: str) -> int | float | None:
    numbers = _NUMBER_IN_A_SENTENCE.findall(text)
    amount = amount_of(text) or amount_of(numbers[0] if len(numbers) == 1 else label_of(text))
    return amount.as_json() if amount else None


class Form(Frozen):
    """The fields that one request asks for."""

    fields: tuple[Field, ...] = Setting(min_length=1)
    request: str = ""
    """Its words, whatever their case and punctuation. Without any, the form is for every request."""


class Fields(Part):
    """The other parts work on each field as on a request that is only the field's name."""

    title: ClassVar[str] = "fields"

    forms: tuple[Form, ...] = Setting(min_length=1)
    asking: Asking = "in one call"
    names_them: bool = True
    """Whether the one call lists the fields. It need not, where the user's own prompt does."""
    frame: str = "{instruction}"
    """The template around a field's name, when asking field by field."""
    max_tokens: int = Setting(24, ge=1)
    """Room for one field's answer."""
    with_request: bool = True
    """Whether the user's words stand before the field's name."""

    @property
    def most_questions(self) -> int:
        return 1 if self.asking == "in one call" else max(len(form.fields) for form in self.forms)

    def describe(self, prompt: Prompt, whole: bool) -> str:
        lines = [f"Asked {self.asking}" + ("." if self.asking == "in one call" else f", as {self.frame!r}.")]
        for form in self.forms:
            lines.append(f'For "{form.request}":' if form.request else "For every request:")
            lines += [f"  {field.name}: {field.shape}" for field in form.fields]
        return "\n".join(lines)

    def form_for(self, instruction: str) -> Form | None:
        return next((one for one in self.forms if not one.request or words(one.request) == words(instruction)), None)

    def question_about(self, field: Field, question: Question) -> Question:
        if not self.with_request:
            return replace(question, instruction=field.name)
        first, *others = question.turns(question.instruction)
        longer = replace(first, blocks=(*first.blocks, Block(field.name)))
        return replace(question, instruction=field.name, last_turns=(longer, *others))

    def prompt_for(self, field: Field, base: Prompt) -> Prompt:
        """A list or a table does not fit into a short answer."""
        if field.sort in ("list", "table"):
            return base.changed(template=f"{{instruction}}\nReply in JSON, with {_literal(field.shape)}.")
        return base.changed(template=self.frame, max_tokens=self.max_tokens)

    def one_prompt(self, form: Form, base: Prompt, lessons: Lessons) -> Prompt:
        """The user's prompt, and after it the fields with their lessons."""
        by_field = {field: lessons.matching(field.name) for field in form.fields}
        general = [one for one in lessons.lessons if not (one.is_for_one_kind or one.phrase_in(_names(form)))]
        lines = []
        for field, applied in by_field.items():
            notes = [_note(lesson) for lesson in applied if lesson not in general and lesson.listed]
            if self.names_them:
                lines.append(" ".join([f"- {field.name} ({field.shape}).", *notes]))
            elif notes:
                lines.append(" ".join([f"- {field.name}:", *notes]))
        if lines:
            lines.insert(0, _heading(form) if self.names_them else "Notes on the fields:")
        lines += map(_note, general)
        return base.changed(template="\n\n".join(filter(None, [base.template, _literal("\n".join(lines))])))

    async def answer_in_one_call(
        self,
        form: Form,
        question: Question,
        base: Prompt,
        lessons: Lessons,
        maps: Sequence[LabelMap],
        dialogue: Dialogue,
    ) -> str:
        """The object alone, with the users' labels in it. A reply without an object stays as it is."""
        dialogue.decision = await dialogue.decide("answer", self.one_prompt(form, base, lessons).request(question))
        reply = dialogue.decision.text
        applied = {field: lessons.matching(field.name) for field in form.fields}
        dialogue.lessons += [lesson.id for found in applied.values() for lesson in found]
        if (content := object_in(reply)) is None:
            return reply
        for field, found in applied.items():
            labels = {lesson.id: lesson.labels for lesson in found}
            for label_map in (one for one in maps if one.lesson in labels):
                answer = objects.as_text(objects.value_at(content, field.path))
                if label := label_map.label_for(answer, labels[label_map.lesson]):
                    objects.put(content, field.path, field.value_of(label) if field.sort != "text" else _text(label))
        is_as_it_came = reply.startswith("{") and json_object(reply) == content
        return reply if is_as_it_came else json.dumps(content, ensure_ascii=False)


def as_object(answers: dict[Field, str], labels: Sequence[str]) -> str:
    """The JSON text of the answers to all fields. One of the users' `labels` keeps its spelling."""
    content: dict[str, Any] = {}
    for field, answer in answers.items():
        is_a_label = field.sort == "text" and answer in labels
        objects.put(content, field.path, _text(answer) if is_a_label else field.value_of(answer))
    return json.dumps(content, ensure_ascii=False)


def _text(label: str) -> str | None:
    return None if label == objects.NULL else label


def _names(form: Form) -> str:
    return " ".join(field.name for field in form.fields)


def _heading(form: Form) -> str:
    if any(len(field.path) > 1 for field in form.fields):
        return 'Reply with one JSON object that has these keys, where a.b stands for {"a": {"b": ...}}:'
    return "Reply with one JSON object that has these keys:"


def _note(lesson: Lesson) -> str:
    return f"Options: {listing(lesson.labels)}." if lesson.labels else " ".join(lesson.text.split())


def _literal(text: str) -> str:
    """A field's name or a lesson never becomes a placeholder of the template."""
    return text.replace("{instruction", "{ instruction")
