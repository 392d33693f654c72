"""Registers what a run has learned as a version of a prompt, and moves the alias `champion`."""

import re
from dataclasses import dataclass
from typing import Any

from evaluate.errors import UserError
from evaluate.files import digest
from optimize.experience import Experience, as_one_prompt
from pipelines.report.names import KINDS
from pipelines.tracking.lookup import stored_experience
from pipelines.tracking.protocol import CHAMPION, Found, Registered
from pipelines.tracking.summaries import action_in_words
from pipelines.tracking.tracker import Tracker

_LONGEST_TEMPLATE = 100_000
"""The most characters that the registry takes."""
_AS_A_QUESTION = '{% if instruction %}{{ instruction.rstrip("?.! ") }}?{% endif %}'
"""What {instruction?} is in the registry's syntax."""


@dataclass(frozen=True, slots=True)
class _Challenge:
    """Whether a version that is to be deployed may take the alias."""

    objection: str = ""
    """Why it may not. This is empty if it may."""
    victory: str = ""
    """A sentence on the champion that it has beaten, if there was one."""


def register(
    tracker: Tracker, summary: dict[str, Any], selected: Experience, frame: Experience, incumbent: Experience | None
) -> str:
    """Adds a version to the prompt registry, and returns what became of the alias, for the terminal.

    The version is the frame's on the verdict "deploy frame", and else the selected experience's. It gets the alias if
    the verdict is to deploy it, and either there is no champion or it has beaten the champion as its `incumbent`.
    A resumed run adds no second version, and does not take the alias back. Nor does a run on a built-in set get it.
    """
    verdict = summary["verdict"]
    is_the_frame = verdict["action"] == "deploy frame"
    contender = frame if is_the_frame else selected
    evidence = verdict["frame"] if is_the_frame else verdict
    registered = _add_version(tracker, contender, verdict)
    new = registered.version

    holder = tracker.store.aliased(tracker.experiment, contender.task, CHAMPION)
    deploys = verdict["action"] in ("deploy", "deploy frame") and not summary.get("synthetic")
    challenge = _Challenge()
    if registered.was_known:
        challenge = _Challenge(objection="a resumed run does not take it back.")
    elif deploys and holder and not tracker.store.is_from_demo(holder):
        challenge = _challenge(tracker, contender, holder, incumbent, evidence["over"].get("incumbent"))
    promote = deploys and not challenge.objection
    champion = tracker.store.settle_alias(tracker.experiment, contender.task, new, promote, holder)

    what = "This" if contender is selected else "The answer frame"
    opening = f"{what} is version {new.version} of the prompt {new.prompt}"
    if summary.get("synthetic"):
        return f"{opening}. Only a run on your own rows can get the alias champion."
    return _about_the_alias(opening, new, champion, challenge, deploys)


def _add_version(tracker: Tracker, experience: Experience, verdict: dict[str, Any]) -> Registered:
    # The version keeps a file of its own, since a run that is repeated with fresh replies replaces experience.json.
    file = f"registered/{digest(_content(experience))[:12]}.json"
    tracker.store.write(tracker.run.id, texts={file: experience.model_dump_json(indent=1)})
    tags = {
        "run_id": tracker.run.id,
        "file": file,
        "student": experience.student["name"],
        "verdict": action_in_words(verdict),
    }
    for kind, score in experience.source.scores.get("test", {}).items():
        tags[f"test score on {KINDS[kind]} rows"] = f"{100 * score:.1f}"
    message = tracker.shown(verdict["text"])
    return tracker.store.add_version(tracker.experiment, experience.task, _template(experience), message, tags)


def _challenge(
    tracker: Tracker, contender: Experience, holder: Found, incumbent: Experience | None, lead: dict[str, Any] | None
) -> _Challenge:
    """`lead` is the contender's over the incumbent, which is the experience that the run started from."""
    try:
        champion = stored_experience(tracker.store, holder)
    except (UserError, OSError) as error:
        return _Challenge(objection=f"it could not be compared with this run. {error}")
    victory = f"It beat version {holder.version} on the same test rows"
    if contender.source.data_hash != champion.source.data_hash:
        victory += ", from data that has changed since that version was learned"
    return _Challenge(_objection(contender, champion, incumbent, lead), f"{victory}.")


def _objection(
    contender: Experience, champion: Experience, incumbent: Experience | None, lead: dict[str, Any] | None
) -> str:
    """Says why a run with a proven gain does not take the alias from the champion, or returns "" if it does."""
    ours = contender.student["name"]
    theirs = champion.student["name"]
    if ours != theirs:
        return f"its student is {theirs}, and this run's is {ours}. To compare two students, use evaluate baseline=."
    if _content(contender) == _content(champion):
        return "it has the very same prompts."
    if incumbent is None or _content(incumbent) != _content(champion):
        return (
            "this run was not compared with it. To compare them on the same rows, run again with start=champion. "
            "For another problem, name another mlflow.experiment."
        )
    is_proven_better = lead and lead["ci"] and lead["ci"][0] > 0
    return "" if is_proven_better else "this run is not proven better than it."


def _about_the_alias(opening: str, new: Found, champion: Found | None, challenge: _Challenge, deploys: bool) -> str:
    """Ends the sentence that `opening` begins, and says which version has the alias now."""
    if champion is None:
        return f"{opening}. No version has the alias champion."
    if champion.prompt == new.prompt and champion.version == new.version:
        return f"{opening}, and has the alias champion. {challenge.victory}".rstrip()
    stays = f"{opening}. The alias champion stays on version {champion.version}"
    if champion.prompt != new.prompt:
        stays += f" of {champion.prompt}"
    if not deploys:
        return f"{stays}."
    why = challenge.objection or "another run has just taken it. To compare the two, run again with start=champion."
    return f"{stays}: {why} To promote it by hand, add the alias in MLflow, under GenAI, Prompts."


def _template(experience: Experience) -> str | list[dict[str, str]]:
    """Writes the prompt in the registry's syntax. An experience that is more than one prompt is only described."""
    prompt = as_one_prompt(experience.strategy)
    if not prompt:
        text = f"This takes more than one prompt. visual-o1 serve applies it whole.\n\n{experience.text()}"
        return _literal(text)[:_LONGEST_TEMPLATE]
    text = _literal(prompt.template)
    text = text.replace("{instruction}", "{{instruction}}").replace("{instruction?}", _AS_A_QUESTION)
    if not prompt.system:
        return text
    return [{"role": "system", "content": _literal(prompt.system)}, {"role": "user", "content": text}]


def _literal(text: str) -> str:
    """The registry would read {{, {% and {# in a user's text as its own marks. An invisible space parts them."""
    return re.sub(r"\{(?=[{%#])", "{\u200b", text)


def _content(experience: Experience) -> dict[str, Any]:
    """Returns what an experience does, without where it came from."""
    return experience.model_dump(mode="json", include={"task", "task_settings", "strategy", "disambiguator"})
