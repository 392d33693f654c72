"""Registers what a run has learned, and decides whether the alias `champion` moves to it."""

import re
from typing import Any

from evaluate.errors import UserError
from evaluate.files import digest
from optimize.experience import Experience, as_one_prompt
from pipelines.report.overview import KINDS
from pipelines.tracking import prompts, runs
from pipelines.tracking.prompts import CHAMPION, Found
from pipelines.tracking.registry import stored_experience
from pipelines.tracking.store import Tracker

_LENGTH = 100_000


def register(
    tracker: Tracker,
    summary: dict[str, Any],
    selected: Experience,
    frame: Experience,
    incumbent: Experience | None = None,
) -> str:
    """Adds a version to the prompt registry, and returns what became of the alias, for the terminal.

    The version is the frame's on the verdict "deploy frame", and else the selected experience's. It gets the alias if
    the verdict is to deploy it, and either there is no champion or it has beaten the champion as its `incumbent`.
    A resumed run adds no second version, and does not take the alias back. Nor does a run on a built-in set get it.
    """
    verdict = summary["verdict"]
    contender, evidence = selected, verdict
    if verdict["action"] == "deploy frame":
        contender, evidence = frame, verdict["frame"]
    # The version keeps a file of its own, since a run that is repeated with fresh replies replaces experience.json.
    file = f"registered/{digest(_content(contender))[:12]}.json"
    tracker.call(runs.write, tracker.run_id, runs.Entries(texts={file: contender.model_dump_json(indent=1)}))

    holder = tracker.call(prompts.aliased, tracker.experiment, contender.task, CHAMPION)
    deploys = verdict["action"] in ("deploy", "deploy frame") and not summary.get("synthetic")
    champion, objection = None, ""
    if holder and deploys and not tracker.call(prompts.is_from_demo, holder):
        try:
            champion = stored_experience(tracker.worker, tracker.uri, holder)
            objection = _objection(contender, champion, incumbent, evidence["over"].get("incumbent"))
        except (UserError, OSError) as error:
            objection = f"it could not be compared with this run. {error}"

    message = verdict["text"] if tracker.run.is_local else tracker.private.hidden(verdict["text"])
    tags = {"run_id": tracker.run_id, "file": file, "verdict": verdict["action"], "student": _student(contender)}
    tags |= {
        f"test score on {KINDS[kind]} rows": f"{100 * score:.1f}"
        for kind, score in contender.source.scores.get("test", {}).items()
    }
    version = prompts.Version(tracker.experiment, contender.task, _template(contender), message, tags)
    result = tracker.call(prompts.add_version, version, deploys and not objection, holder)

    what = "The answer frame is version" if contender is frame and contender is not selected else "This is version"
    name = prompts.prompt_name(contender.task, tracker.experiment)
    registered = f"{what} {result.version} of the prompt {name}"
    if summary.get("synthetic"):
        return f"{registered}. Only a run on your own rows can get the alias champion."
    if result.champion is None:
        return f"{registered}. No version has the alias champion."
    if (result.champion.prompt, result.champion.version) == (name, result.version):
        return f"{registered}, and has the alias champion.{_succession(contender, champion, holder, result)}"
    stays = f"{registered}. The alias champion stays on version {result.champion.version}"
    stays += f" of {result.champion.prompt}" * (result.champion.prompt != name)
    if not deploys:
        return f"{stays}."
    if result.was_known:
        objection = "a resumed run does not take it back."
    objection = objection or "another run has just taken it. To compare the two, run again with start=champion."
    return f"{stays}: {objection} To promote it by hand, add the alias in MLflow, under GenAI, Prompts."


def _template(experience: Experience) -> str | list[dict[str, str]]:
    """The prompt in the registry's syntax. An experience that is more than one prompt has its other parts first."""

    def literal(text: str) -> str:  # the registry would read these marks in a user's text as its own
        return re.sub(r"\{(?=[{%#])", "{\u200b", text)

    if not (prompt := as_one_prompt(experience.strategy)):
        return literal(f"This takes more than one prompt. visual-o1 serve applies it whole.\n\n{experience.text()}")[
            :_LENGTH
        ]
    asked = '{% if instruction %}{{ instruction.rstrip("?.! ") }}?{% endif %}'
    text = literal(prompt.template).replace("{instruction}", "{{instruction}}").replace("{instruction?}", asked)
    return (
        [{"role": "system", "content": literal(prompt.system)}, {"role": "user", "content": text}]
        if prompt.system
        else text
    )


def _objection(
    contender: Experience, champion: Experience, incumbent: Experience | None, lead: dict[str, Any] | None
) -> str:
    """Why a run with a proven gain does not take the alias from the champion. Nothing, if it does."""
    if _student(contender) != _student(champion):
        return (
            f"its student is {_student(champion)}, and this run's is {_student(contender)}. "
            "To compare two students, use evaluate baseline=."
        )
    if _content(contender) == _content(champion):
        return "it has the very same prompts."
    if incumbent is None or _content(incumbent) != _content(champion):
        return (
            "this run was not compared with it. To compare them on the same rows, run again with start=champion. "
            "For another problem, name another mlflow.experiment."
        )
    if not (lead and lead["ci"] and lead["ci"][0] > 0):
        return "this run is not proven better than it."
    return ""


def _succession(
    contender: Experience, champion: Experience | None, holder: Found | None, result: prompts.Registered
) -> str:
    if not (champion and holder) or holder == result.champion:
        return ""
    beaten = f" It beat version {holder.version} on the same test rows"
    if contender.source.data_hash != champion.source.data_hash:
        return f"{beaten}, from data that has changed since that version was learned."
    return f"{beaten}."


def _content(experience: Experience) -> dict[str, Any]:
    """What it does, without where it came from."""
    return experience.model_dump(mode="json", include={"task", "task_settings", "strategy", "disambiguator"})


def _student(experience: Experience) -> str:
    return str(experience.student.get("name"))
