"""Registers what a run has learned, moves the alias `champion`, and finds an earlier run's experience and files."""

import atexit
import os
import re
import shutil
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evaluate.errors import UserError
from evaluate.files import digest
from optimize.experience import FILES, Experience, as_one_prompt
from pipelines.config.settings import MlflowSettings
from pipelines.report.names import KINDS
from pipelines.tracking.tracker import Tracker, action_in_words
from pipelines.tracking.worker import CHAMPION, Found, database, open_store

if TYPE_CHECKING:
    from pipelines.tracking.store import Registry

_RESULTS = ("summary.json", "predictions.jsonl")
_LENGTH = 100_000


def load_experience(
    reference: Any, settings: MlflowSettings, task: str | None = None, selected: bool = False
) -> Experience:
    """A run stands for what its verdict advises, or with `selected` for the candidate that it selected.

    MLflow is started only for what is not a path. Without `task`, an alias is of the latest run's task.
    """
    if _is_path(reference):
        is_folder = selected and os.path.isdir(reference)
        return Experience.load(Path(reference, FILES["selected"]) if is_folder else reference)
    with _opened(reference, settings) as store, tempfile.TemporaryDirectory() as scratch:
        found = store.find(settings.experiment, reference, task, ["optimize"])
        if not selected and found.version is None:
            candidate = store.download_run(found.run_id, ["summary.json", *FILES.values()], Path(scratch))
            if Path(scratch, FILES["selected"]).exists():
                return Experience.advised(Path(scratch), f"Run {found.run_id}", candidate)
        return stored_experience(store, found)


def stored_experience(store: "Registry", found: Found) -> Experience:
    if not found.run_id:
        raise UserError(f"Version {found.version} was not registered by optimize. Give the alias to one that was.")
    with tempfile.TemporaryDirectory() as scratch:
        for file in store.download(found.run_id, [found.file], Path(scratch)):
            return Experience.load(file)
    raise UserError(f"Run {found.run_id} has no experience. Choose a finished optimize run, or one of its candidates.")


def fetch_run_files(reference: str, settings: MlflowSettings, task: str | None = None) -> Path:
    """A folder with the summary.json and predictions.jsonl of an optimize or evaluate run.

    A download lasts until the process ends. From a remote store it lacks the private rows.
    """
    if not _is_path(reference):
        atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp(prefix="visual-o1-run-")), ignore_errors=True)
        with _opened(reference, settings) as store:
            found = store.find(settings.experiment, reference, task, ["optimize", "evaluate"])
            store.download_run(found.run_id, _RESULTS, folder)
    elif not (folder := Path(reference)).exists():
        raise UserError(f"{folder} does not exist. Give a run's folder, its id, an alias or latest.")
    folder = folder.parent if folder.is_file() and folder.name in _RESULTS else folder
    if missing := [name for name in _RESULTS if not (folder / name).is_file()]:
        raise UserError(f"{reference} has no {missing[0]}. Choose a finished run of optimize or evaluate.")
    return folder


def _is_path(reference: str | os.PathLike[str]) -> bool:
    """A path that exists wins. What cannot be an alias is a path too, so that a mistyped one is refused at once."""
    return os.path.exists(reference) or not re.fullmatch(r"[\w-]+", os.fspath(reference))


def _opened(wanted: str, settings: MlflowSettings) -> AbstractContextManager["Registry"]:
    if (file := database(settings.uri)) and not file.is_file():
        remedy = "Run optimize first, or set mlflow.uri as it was for that run."
        raise UserError(f"{wanted} does not exist as a file or a folder, and there are no runs in {file}. {remedy}")
    return open_store(settings.uri)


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
    tags = {"run_id": tracker.run.id, "file": file, "student": contender.student["name"]}
    tags["verdict"] = action_in_words(verdict)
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
