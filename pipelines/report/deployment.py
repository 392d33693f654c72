"""What deploying an experience means for the user: the new prompt, what else changes, and the command to run."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evaluate.models import HostedModel, Model
from evaluate.tasks import BUILTIN
from optimize.experience import Experience, as_one_prompt
from optimize.prompts import fill
from optimize.strategies.composed import lessons_in, part_in
from optimize.strategies.direct import Plain
from optimize.strategies.empirical import advice_in, as_composed
from optimize.strategies.parts.choosers import Selector
from optimize.strategies.parts.declining import Decliner
from optimize.strategies.parts.few_shot import SecondModelRewriter
from optimize.strategies.parts.fields import Fields
from optimize.strategies.parts.labels import Classifier, LabelMap
from optimize.strategies.parts.lessons import Lessons
from optimize.strategies.parts.protocol import Rewriter
from optimize.strategies.protocol import Prompt

_OPTIONS = "Options: (the labels of the request's kind)."
_WAYS = {
    "prompt": "The lessons go before every request.",
    "matching": "The lessons that match a request's words go before it.",
    "rule": "A request with a lesson's word is first reworded as that lesson says, which takes no extra call.",
    "call": "The model first rewords a request by the lessons that match it, in an extra call.",
}
_PARTS: dict[Any, str] = {
    LabelMap: "The model's words are then turned into your labels, by a table.",
    Classifier: "A small classifier picks the label from the model's inner numbers, so a prompt alone cannot do this.",
    Rewriter: "A vague request may first be reworded, in an extra call.",
    SecondModelRewriter: "Your second model does that.",
    Selector: "An unsure answer is asked for again in other words, and the best one is picked.",
    Decliner: "Where the answer is likely to be wrong, the model declines to give it.",
}


def deployment(own: Prompt, advised: Experience, reference: Any, models: Mapping[str, Model]) -> dict[str, Any]:
    """Builds `deployment` of summary.json.

    `own` is the user's current prompt, and `reference` is how a command would name `advised`, such as by its path.
    """
    return {
        "own_prompt": _as_text(own),
        "prompt": _as_text(_prompt_to_show(advised.strategy)),
        "changes": _changes(own, advised.strategy),
        "command": _command(advised, reference, models),
    }


def short(path: Path | str) -> str:
    """Returns a path without the working directory at its start."""
    return str(path).removeprefix(os.getcwd() + os.sep)


def _as_text(prompt: Prompt) -> str:
    return "\n\n".join(text for text in (prompt.system, prompt.template) if text)


def _prompt_to_show(strategy: Plain) -> Prompt:
    """Text that differs from one request to the next is shown as a description in brackets."""
    part = lessons_in(strategy) or Lessons()
    if fields := part_in(strategy, Fields):
        return _prompt_for_fields(strategy.prompt, fields, part)
    prompt = as_one_prompt(strategy) or strategy.prompt
    if any(lesson.labels and lesson.listed for lesson in part.lessons):
        return prompt.changed(template=f"{_OPTIONS}\n{prompt.template}")
    return prompt


def _prompt_for_fields(prompt: Prompt, fields: Fields, part: Lessons) -> Prompt:
    if fields.asking == "in one call":
        return fields.one_prompt(fields.forms[0], prompt, part)
    template = fill(fields.frame, instruction="(the field's name)")
    if part.lessons:
        template = f"(the field's labels and rules)\n{template}"
    if fields.with_request:
        template = f"{{instruction}}\n{template}"
    return prompt.changed(template=template)


def _changes(own: Prompt, strategy: Plain) -> list[str]:
    """Returns a sentence for each thing that the strategy does differently from the user's prompt."""
    part = lessons_in(strategy) or Lessons()
    if fields := part_in(strategy, Fields):
        changes = [_how_fields_are_asked(fields, part)]
    else:
        changes = _changes_to_the_prompt(own, strategy.prompt, part)
    composed = as_composed(strategy)
    changes += [sentence for kind, sentence in _PARTS.items() if part_in(composed, kind)]
    if advice := advice_in(strategy):
        changes.append(f'That call is told: "{advice}"')
    return changes


def _how_fields_are_asked(fields: Fields, part: Lessons) -> str:
    if fields.asking != "in one call":
        return "The model is asked for each field in a call of its own, and code builds the object."
    if part.lessons:
        return "The request is followed by the fields, each with its lessons."
    return "The request is followed by the fields."


def _changes_to_the_prompt(own: Prompt, new: Prompt, part: Lessons) -> list[str]:
    changes = []
    if new.template != own.template:
        changes.append("The words around the request change.")
    if any(lesson.is_a_meaning or not lesson.is_for_one_kind for lesson in part.lessons):
        changes.append(_WAYS[part.way])
    if any(lesson.is_for_one_kind and lesson.listed for lesson in part.lessons):
        changes.append("A request of a kind that it has learned gets that kind's labels and rules, and no other does.")
    return changes


def _command(advised: Experience, reference: Any, models: Mapping[str, Model]) -> str:
    """There is no command for a user's own task, or for an experience that exists only as a Python object."""
    if advised.task not in BUILTIN or not isinstance(reference, str | Path):
        return ""
    can_be_served = advised.task == "vqa"
    keys = [f"experience={short(reference)}"]
    if not can_be_served:
        keys.append("format=mlflow")
    roles = ("student", "disambiguator") if advised.disambiguator else ("student",)
    for role in roles:
        model = models.get(role)
        if isinstance(model, HostedModel):
            keys += _keys_of_endpoint(role, model)
    program = _program("serve" if can_be_served else "export")
    return f"{program} {shlex.join(keys)}"


def _keys_of_endpoint(role: str, model: HostedModel) -> list[str]:
    settings = model.model_dump(include={"name", "base_url", "api_key_env", "api_version"}, exclude_none=True)
    return [f"{role}=openai", *(f"{role}.{key}={value}" for key, value in settings.items())]


def _program(name: str) -> str:
    """Says how to start a command from where the user is. `make run` activates no environment."""
    if shutil.which("visual-o1"):
        return f"visual-o1 {name}"
    return f"{short(Path(sys.executable))} -m pipelines.{name}"
