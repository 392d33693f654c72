"""Registers what a run has learned, and decides whether the alias `champion` moves to it."""

import re
from typing import Any

from evaluate.errors import UserError
from evaluate.files import digest
from optimize.experience import Experience, as_one_prompt
from pipelines.report.overview import KINDS
from pipelines.tracking.client import CHAMPION
from pipelines.tracking.registry import stored_experience
from pipelines.tracking.tracker import Tracker

_LENGTH = 100_000


def register(
    tracker: Tracker, summary: dict[str, Any], selected: Experience, frame: Experience, incumbent: Experience | None
) -> str:
    """Adds a version to the prompt registry, and returns what became of the alias, for the terminal.

    The version is the frame's on the verdict "deploy frame", and else the selected experience's. It gets the alias if
    the verdict is to deploy it, and either there is no champion or it has beaten the champion as its `incumbent`.
    A resumed run adds no second version, and does not take the alias back. Nor does a run on a built-in set get it.
    """
    verdict, store, place = summary["verdict"], tracker.store, (tracker.experiment, selected.task)
    contender, evidence = (frame, verdict["frame"]) if verdict["action"] == "deploy frame" else (selected, verdict)
    # The version keeps a file of its own, since a run that is repeated with fresh replies replaces experience.json.
    file = f"registered/{digest(_content(contender))[:12]}.json"
    store.write(tracker.run.id, texts={file: contender.model_dump_json(indent=1)})
    tags = {"run_id": tracker.run.id, "file": file, "verdict": verdict["action"], "student": contender.student["name"]}
    for kind, score in contender.source.scores.get("test", {}).items():
        tags[f"test score on {KINDS[kind]} rows"] = f"{100 * score:.1f}"
    new, was_known = store.add_version(*place, _template(contender), tracker.shown(verdict["text"]), tags)

    holder, beaten = store.aliased(*place, CHAMPION), ""
    deploys = verdict["action"] in ("deploy", "deploy frame") and not summary.get("synthetic")
    objection = "a resumed run does not take it back." if was_known else ""
    if holder and deploys and not objection and not store.is_from_demo(holder):
        try:
            champion = stored_experience(store, holder)
            objection = _objection(contender, champion, incumbent, evidence["over"].get("incumbent"))
            is_same_data = contender.source.data_hash == champion.source.data_hash
            beaten = f" It beat version {holder.version} on the same test rows"
            beaten += "." if is_same_data else ", from data that has changed since that version was learned."
        except (UserError, OSError) as error:
            objection = f"it could not be compared with this run. {error}"
    now = store.settle_alias(*place, new, deploys and not objection, holder)

    what = "The answer frame is version" if contender is frame and contender is not selected else "This is version"
    registered = f"{what} {new.version} of the prompt {new.prompt}"
    if summary.get("synthetic"):
        return f"{registered}. Only a run on your own rows can get the alias champion."
    if now is None:
        return f"{registered}. No version has the alias champion."
    if (now.prompt, now.version) == (new.prompt, new.version):
        return f"{registered}, and has the alias champion.{beaten}"
    stays = f"{registered}. The alias champion stays on version {now.version}"
    stays += f" of {now.prompt}" if now.prompt != new.prompt else ""
    objection = objection or "another run has just taken it. To compare the two, run again with start=champion."
    by_hand = "To promote it by hand, add the alias in MLflow, under GenAI, Prompts."
    return f"{stays}: {objection} {by_hand}" if deploys else f"{stays}."


def _template(experience: Experience) -> str | list[dict[str, str]]:
    """The prompt in the registry's syntax. An experience that is more than one prompt has its other parts first."""

    def literal(text: str) -> str:  # the registry would read these marks in a user's text as its own
        return re.sub(r"\{(?=[{%#])", "{\u200b", text)

    if not (prompt := as_one_prompt(experience.strategy)):
        text = f"This takes more than one prompt. visual-o1 serve applies it whole.\n\n{experience.text()}"
        return literal(text)[:_LENGTH]
    asked = '{% if instruction %}{{ instruction.rstrip("?.! ") }}?{% endif %}'
    text = literal(prompt.template).replace("{instruction}", "{{instruction}}").replace("{instruction?}", asked)
    turns = [{"role": "system", "content": literal(prompt.system)}, {"role": "user", "content": text}]
    return turns if prompt.system else text


def _objection(
    contender: Experience, champion: Experience, incumbent: Experience | None, lead: dict[str, Any] | None
) -> str:
    """Why a run with a proven gain does not take the alias from the champion. Nothing, if it does."""
    if (ours := contender.student["name"]) != (theirs := champion.student["name"]):
        return f"its student is {theirs}, and this run's is {ours}. To compare two students, use evaluate baseline=."
    if _content(contender) == _content(champion):
        return "it has the very same prompts."
    if incumbent is None or _content(incumbent) != _content(champion):
        return (
            "this run was not compared with it. To compare them on the same rows, run again with start=champion. "
            "For another problem, name another mlflow.experiment."
        )
    return "" if lead and lead["ci"] and lead["ci"][0] > 0 else "this run is not proven better than it."


def _content(experience: Experience) -> dict[str, Any]:
    """What it does, without where it came from."""
    return experience.model_dump(mode="json", include={"task", "task_settings", "strategy", "disambiguator"})
