"""Writes an experience as one plain Python file: its lessons and prompts, and then `standalone`."""

import ast
import inspect
import logging
import re
import sys
from functools import cache
from importlib import import_module
from typing import Any

from evaluate.errors import UserError
from evaluate.models.hosted import HostedModel
from optimize.experience import Experience
from optimize.exports import standalone
from optimize.strategies.composed import Composed, part_in
from optimize.strategies.empirical import as_composed
from optimize.strategies.parts.choosers import Vote
from optimize.strategies.parts.empirical import ExperienceRewriter, Synthesis
from optimize.strategies.parts.few_shot import FewShotRewriter, SecondModelRewriter
from optimize.strategies.parts.fields import Fields
from optimize.strategies.parts.gates import ConfidenceGate, VaguenessGate
from optimize.strategies.parts.labels import LabelMap
from optimize.strategies.parts.lessons import Lesson, Lessons
from optimize.strategies.parts.protocol import Rewriter

_BASIC_PARTS = (Lessons, LabelMap, ExperienceRewriter, Synthesis)
_PARTS = (*_BASIC_PARTS, VaguenessGate, ConfidenceGate, FewShotRewriter, SecondModelRewriter, Vote)


def as_python(experience: Experience, file_name: str) -> str:
    """It has only those of our definitions that the experience needs, each as the package has it."""
    strategy, imports, definitions = _as_parts(experience), set[str](), dict[str, str]()
    kind = "WithLessons" if part_in(strategy, Lessons) else "WithExamples" if _has_examples(strategy) else "Query"
    for name in (kind, "main"):
        _collect(standalone.__name__, name, imports, definitions)
    file_name = re.sub(r"[^\w.-]", "_", file_name)
    introduction = str(standalone.__doc__).replace("THIS_FILE", file_name).replace("THIS_MODULE", file_name[:-3])
    standard = {line for line in imports if line.split()[1].partition(".")[0] in sys.stdlib_module_names}
    head = ["\n".join(sorted(one, key=lambda line: (line[0] == "f", line))) for one in (standard, imports - standard)]
    code = "\n\n".join(definitions.values()).replace("return Query(", f"return {kind}(")
    code = code.replace('"Lesson"', "Any").replace('"Lessons"', "Any")
    ending = 'if __name__ == "__main__":\n    main()\n'
    return "\n\n".join([f'"""{introduction}"""', *head, _data(experience, strategy), code, ending])


def _has_examples(strategy: Composed) -> bool:
    return any(type(part) not in _BASIC_PARTS for part in strategy.parts)


def _data(experience: Experience, strategy: Composed) -> str:
    lessons, gate = part_in(strategy, Lessons) or Lessons(), part_in(strategy, ConfidenceGate)

    def fields(part: Any) -> Any:
        return part and part.model_dump(mode="json")

    by_call = {"rewriter": fields(lessons.rewriter([])), "synthesis": fields(Synthesis(always=False))}
    settings = {name: value for name, value in lessons if name != "lessons"}
    parts = {
        "task": experience.task,
        "lessons": settings | (by_call if lessons.way == "call" else {}),
        "maps": {one.lesson: one.meanings for one in strategy.parts_of(LabelMap)},
        "rewriters": [fields(one) for one in strategy.rewriters],
        "synthesis": fields(part_in(strategy, Synthesis)),
        "keep_original": strategy.keep_original,
        "vote": getattr(part_in(strategy, Vote), "by", None),
        "unsure_below": gate and gate.threshold,
        "logprobs": "logprob" in strategy.needs,
        "vagueness": fields(part_in(strategy, VaguenessGate)),
    }
    models: dict[str, Any] = {"student": experience.student, "disambiguator": experience.disambiguator}
    models = {role: {k: one[k] for k in HostedModel.model_fields if k in one} for role, one in models.items() if one}
    listed = [f"\n    {_all_fields(one)!r}," for one in lessons.lessons]
    named = [f"\n    {name!r}: {value!r}," for name, value in parts.items()]
    prompt = fields(strategy.prompt)
    return f"LESSONS = [{''.join(listed)}\n]\nPROMPT = {prompt!r}\nPARTS = {{{''.join(named)}\n}}\nMODELS = {models!r}"


def _all_fields(lesson: Lesson) -> dict[str, Any]:
    """Those that decide what is sent, also where they are not set."""
    fields = {name: value for name, value in lesson if name not in ("source", "evidence")}
    return fields | {"is_a_meaning": lesson.is_a_meaning}


def _as_parts(experience: Experience) -> Composed:
    strategy = as_composed(experience.strategy)
    classes: list[Any] = [type(one) for one in (strategy.parts if strategy else [experience.strategy])]
    twice = {one for one in classes if classes.count(one) > 1 and not issubclass(one, Rewriter | LabelMap)}
    unfit = [one.__name__ for one in classes if one not in _PARTS or one in twice]
    if part_in(strategy, Fields):
        unfit = ["fields"]
    if experience.task_settings.get("pick") == "marks":
        unfit.append("Set-of-Mark")
    if strategy and any(one.answer_field for one in strategy.parts_of(LabelMap)):
        unfit.append("map for a field of JSON")
    if strategy and part_in(strategy, Lessons) and _has_examples(strategy):
        unfit.append("lessons together with worked examples")
    if unfit or not strategy:
        raise UserError(
            f"One plain file cannot hold this experience's {unfit[0]}. Run it with visual-o1 serve, with "
            "visual_o1.Experience from the package, or as an MLflow model with format=mlflow."
        )
    if "logprob" in strategy.needs:
        logging.getLogger(__name__).warning("The experience needs an endpoint that gives log-probabilities.")
    return strategy


def _collect(module: str, name: str, imports: set[str], definitions: dict[str, str]) -> None:
    """Adds what a name of that module stands for: an import, or a definition of ours after all that it uses."""
    lines, statements = _parsed(module)
    for node in statements:
        defined = [getattr(one, "id", getattr(one, "name", "")) for one in getattr(node, "targets", [node])]
        if isinstance(node, ast.Import | ast.ImportFrom) and name in (one.name for one in node.names):
            if (origin := getattr(node, "module", "")).partition(".")[0] in ("evaluate", "optimize"):
                _collect(origin, name, imports, definitions)
            else:
                imports.add(f"from {origin} import {name}" if origin else f"import {name}")
        elif name in defined and f"{module}.{name}" not in definitions:
            for used in (one.id for one in ast.walk(node) if isinstance(one, ast.Name) and one.id != name):
                _collect(module, used, imports, definitions)
            first = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
            definitions[f"{module}.{name}"] = "\n".join(lines[first - 1 : node.end_lineno])


@cache
def _parsed(module: str) -> tuple[list[str], list[ast.stmt]]:
    source = inspect.getsource(import_module(module))
    return source.splitlines(), ast.parse(source).body
