"""Writes an experience as one plain Python file: its lessons and prompts, and then `standalone`."""

import ast
import inspect
import logging
import re
import sys
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

from evaluate.errors import UserError
from evaluate.models.hosted import HostedModel
from optimize.experience import Experience
from optimize.exports import standalone
from optimize.strategies.composed import Composed, lessons_of, part_in
from optimize.strategies.empirical import as_composed
from optimize.strategies.parts.choosers import Vote
from optimize.strategies.parts.empirical import ExperienceRewriter, Synthesis
from optimize.strategies.parts.few_shot import FewShotRewriter, SecondModelRewriter
from optimize.strategies.parts.fields import Fields
from optimize.strategies.parts.gates import ConfidenceGate, VaguenessGate
from optimize.strategies.parts.labels import LabelMap
from optimize.strategies.parts.lessons import Lesson, Lessons
from optimize.strategies.parts.protocol import Rewriter
from optimize.strategies.protocol import Frozen

_BASIC_PARTS = (Lessons, LabelMap, ExperienceRewriter, Synthesis)
_PARTS = (*_BASIC_PARTS, VaguenessGate, ConfidenceGate, FewShotRewriter, SecondModelRewriter, Vote)


def as_python(experience: Experience, file_name: str) -> str:
    """Returns the file's text. It has only the definitions that the experience needs, each as the package has it."""
    strategy = _as_parts(experience)
    query = _query_class(strategy)
    copied = _Copied()
    copied.add(standalone.__name__, query)
    copied.add(standalone.__name__, "main")
    code = copied.code().replace("return Query(", f"return {query}(")
    code = code.replace('"Lesson"', "Any").replace('"Lessons"', "Any")  # the file has neither class

    file_name = re.sub(r"[^\w.-]", "_", file_name)
    introduction = str(standalone.__doc__).replace("THIS_FILE", file_name).replace("THIS_MODULE", file_name[:-3])
    ending = 'if __name__ == "__main__":\n    main()\n'
    return "\n\n".join([f'"""{introduction}"""', *copied.import_blocks(), _data(experience, strategy), code, ending])


def _query_class(strategy: Composed) -> str:
    """Names the class of `standalone` that runs these parts."""
    if part_in(strategy, Lessons):
        return "WithLessons"
    return "WithExamples" if _has_examples(strategy) else "Query"


def _has_examples(strategy: Composed) -> bool:
    return any(type(part) not in _BASIC_PARTS for part in strategy.parts)


def _data(experience: Experience, strategy: Composed) -> str:
    """Returns the source of the four constants that `standalone` leaves empty."""
    lines = ["LESSONS = ["]
    lines += [f"    {_all_fields(lesson)!r}," for lesson in lessons_of(strategy)]
    lines += ["]", f"PROMPT = {_fields(strategy.prompt)!r}", "PARTS = {"]
    parts = _parts(experience.task, strategy)
    lines += [f"    {name!r}: {value!r}," for name, value in parts.items() if value]
    unused = [f"{name!r}: {value!r}," for name, value in parts.items() if not value]
    lines.append(f"    {' '.join(unused)}")
    lines += ["}", f"MODELS = {_models(experience)!r}"]
    return "\n".join(lines)


def _parts(task: str, strategy: Composed) -> dict[str, Any]:
    lessons = part_in(strategy, Lessons) or Lessons()
    settings = {name: value for name, value in lessons if name != "lessons"}
    if lessons.way == "call":
        settings["rewriter"] = _fields(lessons.rewriter([]))
        settings["synthesis"] = _fields(Synthesis(always=False))
    vote = part_in(strategy, Vote)
    gate = part_in(strategy, ConfidenceGate)
    return {
        "task": task,
        "lessons": settings,
        "maps": {one.lesson: one.meanings for one in strategy.parts_of(LabelMap)},
        "rewriters": [_fields(one) for one in strategy.rewriters],
        "synthesis": _fields(part_in(strategy, Synthesis)),
        "keep_original": strategy.keep_original,
        "vote": vote.by if vote else None,
        "unsure_below": gate.threshold if gate else None,
        "logprobs": "logprob" in strategy.needs,
        "vagueness": _fields(part_in(strategy, VaguenessGate)),
    }


def _models(experience: Experience) -> dict[str, dict[str, Any]]:
    """Returns each role's settings, as far as a hosted model has them."""
    models = {}
    for role, identity in (("student", experience.student), ("disambiguator", experience.disambiguator)):
        if identity:
            models[role] = {key: identity[key] for key in HostedModel.model_fields if key in identity}
    return models


def _fields(value: Frozen | None) -> dict[str, Any] | None:
    return value.model_dump(mode="json") if value else None


def _all_fields(lesson: Lesson) -> dict[str, Any]:
    """Returns the fields that decide what is sent, also where they are not set."""
    fields = {name: value for name, value in lesson if name not in ("source", "evidence")}
    return fields | {"is_a_meaning": lesson.is_a_meaning}


def _as_parts(experience: Experience) -> Composed:
    strategy = as_composed(experience.strategy)
    unfit = _what_does_not_fit(strategy, experience) if strategy else type(experience.strategy).__name__
    if unfit or not strategy:
        raise UserError(
            f"One plain file cannot hold this experience's {unfit}. Run it with visual-o1 serve, with "
            "visual_o1.Experience from the package, or as an MLflow model with format=mlflow."
        )
    if "logprob" in strategy.needs:
        logging.getLogger(__name__).warning("The experience needs an endpoint that gives log-probabilities.")
    return strategy


def _what_does_not_fit(strategy: Composed, experience: Experience) -> str:
    """Names the first thing that `standalone` cannot run. It is "" where there is none."""
    if part_in(strategy, Fields):
        return "fields"
    classes = [type(part) for part in strategy.parts]
    for kind in classes:
        may_repeat = issubclass(kind, Rewriter | LabelMap)
        if kind not in _PARTS or (classes.count(kind) > 1 and not may_repeat):
            return kind.__name__
    if experience.task_settings.get("pick") == "marks":
        return "Set-of-Mark"
    if any(one.answer_field for one in strategy.parts_of(LabelMap)):
        return "map for a field of JSON"
    if part_in(strategy, Lessons) and _has_examples(strategy):
        return "lessons together with worked examples"
    return ""


@dataclass(slots=True)
class _Copied:
    """The source that is copied from our modules."""

    imports: set[str] = field(default_factory=set)
    definitions: dict[str, str] = field(default_factory=dict)
    """Each definition's text by its full name. It stands after all that it uses."""

    def add(self, module: str, name: str) -> None:
        """Adds what a name of that module stands for, which is an import or a definition of ours."""
        _, statements = _parsed(module)
        for node in statements:
            if isinstance(node, ast.Import | ast.ImportFrom):
                if any(alias.name == name for alias in node.names):
                    self._add_import(getattr(node, "module", ""), name)
            elif name in _defined_by(node) and f"{module}.{name}" not in self.definitions:
                self._add_definition(module, name, node)

    def _add_import(self, origin: str, name: str) -> None:
        if origin.partition(".")[0] in ("evaluate", "optimize"):
            self.add(origin, name)
        elif origin:
            self.imports.add(f"from {origin} import {name}")
        else:
            self.imports.add(f"import {name}")

    def _add_definition(self, module: str, name: str, node: ast.stmt) -> None:
        for used in ast.walk(node):
            if isinstance(used, ast.Name) and used.id != name:
                self.add(module, used.id)
        self.definitions[f"{module}.{name}"] = _source_of(module, node)

    def code(self) -> str:
        """Returns the constants, which therefore cannot call a copied function, and then the other definitions."""
        constants = [text for text in self.definitions.values() if not text.startswith(("def ", "class ", "@"))]
        others = [text for text in self.definitions.values() if text not in constants]
        return "\n\n".join(["\n".join(constants), *others])

    def import_blocks(self) -> list[str]:
        """Returns the imports of the standard library, and then the others."""
        ordered = sorted(self.imports, key=lambda line: (line.startswith("from"), line))
        standard = [line for line in ordered if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
        others = [line for line in ordered if line not in standard]
        return ["\n".join(standard), "\n".join(others)]


def _source_of(module: str, node: ast.stmt) -> str:
    """Returns a definition's text. Only `standalone` keeps its docstrings, since the rest speak of the package."""
    lines, _ = _parsed(module)
    first = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
    if module != standalone.__name__ and isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
        docstring = node.body[0]
        return "\n".join(lines[first - 1 : docstring.lineno - 1] + lines[docstring.end_lineno : node.end_lineno])
    return "\n".join(lines[first - 1 : node.end_lineno])


def _defined_by(node: ast.stmt) -> list[str]:
    """An annotated assignment is left out, since that is how `standalone` marks the constants that `_data` writes."""
    if isinstance(node, ast.Assign):
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    return []


@cache
def _parsed(module: str) -> tuple[list[str], list[ast.stmt]]:
    source = inspect.getsource(import_module(module))
    return source.splitlines(), ast.parse(source).body
