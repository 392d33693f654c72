"""An experience as its files hold it, in JSON or in YAML that a person can edit.

Format 1 knows three strategies by their `name`. Later ones hold any, by its class. All formats are read, and only the
latest is written.
"""

from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, Field

from evaluate.errors import UserError
from evaluate.files import read_json, read_text
from optimize.strategies.composed import Composed, from_stored, lessons_in, stored
from optimize.strategies.direct import Direct, Plain
from optimize.strategies.empirical import Empirical, as_composed
from optimize.strategies.parts.choosers import Likelihood, Vote
from optimize.strategies.parts.few_shot import FewShotRewriter
from optimize.strategies.parts.gates import ConfidenceGate, VaguenessGate
from optimize.strategies.parts.lessons import Lesson, Lessons
from optimize.strategies.parts.protocol import Part
from optimize.strategies.protocol import Frozen, Prompt

_CHOOSERS: dict[str, list[Part]] = {
    "rewrite": [],
    "majority": [Vote(by="majority")],
    "confidence": [Vote(by="confidence")],
    "likelihood": [Likelihood()],
}
_HEADER = """\
# A Visual-O1 experience. Edit the lessons, the prompts or the examples, and score it beside the original:
#     visual-o1 evaluate experience=[experience.json,THIS_FILE] data.path=rows.csv
# {instruction} stands for the user's words, and {instruction?} ends them in a question mark.
# A lesson applies to a request with a word of its `when`, or always. Under `way: rule`, its `wording` or `replacement`
# rewrites that request, and its `text` is sent only if it has neither. Under any other way, the `text` is sent.
# A lesson with `labels` sends that list. A classifier chooses among them, but cannot give one that you add.
# Give a lesson `review: pinned` to keep it in later runs, or `review: rejected` to switch it off and keep it out.
"""
_LONG = 20
"""A mapping with more entries flows on in few lines of YAML, and so does a list of texts that are all shorter."""


class Guarded(Frozen):
    """Format 1's one arrangement of parts."""

    prompt: Prompt
    name: Literal["guarded"] = "guarded"
    rewriters: tuple[FewShotRewriter, ...] = Field(min_length=1)
    combine: Literal["rewrite", "majority", "confidence", "likelihood"]
    screen: VaguenessGate | None = None
    sure: float | None = Field(None, gt=0, le=1)

    def composed(self) -> Composed:
        gates: list[Part] = []
        if self.screen:
            gates.append(self.screen)
        if self.sure:
            gates.append(ConfidenceGate(threshold=self.sure))
        parts = (*gates, *self.rewriters, *_CHOOSERS[self.combine])
        return Composed(prompt=self.prompt, parts=parts, keep_original=self.combine != "rewrite")


class ByClass(BaseModel, extra="allow"):
    """Since format 2, a strategy is the name of a class and its fields. So is each of the `parts` of `Composed`."""

    kind: str = Field(alias="class")
    module: str | None = None
    """Where a class of the user's own was defined."""
    prompt: Prompt


SCHEMA = Direct | Empirical | Guarded | ByClass
_FORMAT_1: dict[str, type[Direct | Empirical]] = {"direct": Direct, "empirical": Empirical}


def read_strategy(content: dict[str, Any]) -> Plain:
    if "class" in content:
        return from_stored(content, Plain)
    kind = _FORMAT_1.get(str(content.get("name")))
    return kind.model_validate(content) if kind else Guarded.model_validate(content).composed()


def write_strategy(strategy: Plain) -> dict[str, Any]:
    return stored(strategy)


def lessons_first(content: dict[str, Any]) -> dict[str, Any]:
    """The lessons open the file, where a person finds them, and the rejected ones follow. Their part stays behind."""
    parts = [part for part in content.get("strategy", {}).get("parts", ()) if part.get("class") == Lessons.__name__]
    rejected = content.pop("rejected", [])
    if not (parts or rejected):
        return content
    applied = parts[0].pop("lessons", []) if parts else []
    return {"lessons": [*applied, *rejected], **content}


def with_lessons_in_place(content: dict[str, Any]) -> dict[str, Any]:
    """Undoes `lessons_first`: puts a file's lessons into its `strategy`, and the rejected ones apart."""
    strategy = read_strategy(content["strategy"]) if isinstance(content["strategy"], dict) else content["strategy"]
    others = {key: value for key, value in content.items() if key != "lessons"}
    if "lessons" not in content:
        return others | {"strategy": strategy}
    lessons = Lessons(lessons=content["lessons"] or ()).lessons
    applied = tuple(lesson for lesson in lessons if lesson.review != "rejected")
    rejected = tuple(lesson for lesson in lessons if lesson.review == "rejected")
    return others | {"strategy": with_lessons(strategy, applied), "rejected": rejected}


def with_lessons(strategy: Plain, lessons: tuple[Lesson, ...]) -> Plain:
    """Replaces the strategy's lessons. Those that a person adds to a file without any get a part of their own."""
    if not (lessons or lessons_in(strategy)):
        return strategy
    part = (lessons_in(strategy) or Lessons()).changed(lessons=lessons)
    composed = strategy if isinstance(strategy, Composed) else as_composed(strategy)
    if not composed:
        raise UserError(f"{type(strategy).__name__} is not made of parts, and so takes no lessons. Remove them.")
    return composed.changed(parts=(part, *(one for one in composed.parts if not isinstance(one, Lessons))))


def put_lessons_in_schema(schema: dict[str, Any]) -> None:
    """Does to an experience's JSON schema what `lessons_first` does to its content."""
    lesson = Lesson.model_json_schema()
    lesson["properties"]["evidence"] = lesson.pop("$defs")["Counts"]
    schema["properties"] = {"lessons": {"type": "array", "items": lesson}, **schema["properties"]}


class _Readable(yaml.SafeDumper):
    def represent_data(self, data: Any) -> Any:
        """Prompts stand as they are sent, and the classifier's weights take few lines."""
        if isinstance(data, str) and ("\n" in data or "{" in data):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style="|")
        node = super().represent_data(data)
        if isinstance(node, yaml.MappingNode) and len(data) > _LONG:
            node.flow_style = True
        if isinstance(node, yaml.SequenceNode) and all(isinstance(one, str) and len(one) < _LONG for one in data):
            node.flow_style = True
        return node


def as_yaml(content: dict[str, Any]) -> str:
    return _HEADER + yaml.dump(content, Dumper=_Readable, sort_keys=False, allow_unicode=True, width=120)


def is_yaml(file: Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")


def read_content(file: Path) -> Any:
    return read_yaml(file) if is_yaml(file) else read_json(file)


def read_yaml(file: Path) -> Any:
    try:
        return yaml.safe_load(read_text(file))
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "in").split())
        remedy = "Mind the indentation, and quote a text with ': '."
        raise UserError(f"{file} is not valid YAML ({cause:.300}). {remedy}") from None
