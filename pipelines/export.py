"""The `export` command."""

import logging
import tempfile
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from evaluate.errors import UserError
from evaluate.files import write_atomically
from evaluate.models import HostedModel, LocalModel
from evaluate.tasks import BUILTIN
from optimize.experience import Experience
from optimize.exports.python import as_python
from pipelines.config.command import command
from pipelines.config.compose import Config, build
from pipelines.config.settings import MlflowSettings, Section, student_for
from pipelines.report.terminal import say
from pipelines.tracking.mlflow_model import save_model
from pipelines.tracking.registry import find_run
from pipelines.tracking.store import connect, database, explaining

log = logging.getLogger("pipelines")
_NAMES = {"json": "experience.json", "text": "experience.txt", "python": "experience.py", "mlflow": "experience-model"}


class Settings(Section):
    run: str = Field(pattern=r"^[\w-]+$")
    experience: Path | None
    task: str | None = Field(pattern=r"^[\w-]+$")
    format: Literal["json", "text", "python", "mlflow"]
    to: Path | None
    student: dict[str, Any]
    mlflow: MlflowSettings


def export(config: Config) -> None:
    """Write out a frozen experience: that of the latest run, of an alias, or of any run or candidate by its id.

    visual-o1 export run=latest to=experience.json
    visual-o1 export run=champion format=python to=deploy/experience.py
    visual-o1 export experience=experience.json format=mlflow to=model
    """
    settings = config.checked(Settings)
    experience = Experience.load(settings.experience) if settings.experience else _of_run(settings)
    path = settings.to or Path(_NAMES[settings.format])
    path = path / _NAMES[settings.format] if path.is_dir() and settings.format != "mlflow" else path
    if settings.format in ("python", "mlflow") and experience.task not in BUILTIN:
        raise UserError(f"format={settings.format} cannot run your own task, {experience.task}. Use format=json.")
    if settings.format == "json":
        experience.save(path)
    elif settings.format == "text":
        write_atomically(path, experience.text(whole=True) + "\n")
    elif settings.format == "python":
        write_atomically(path, as_python(experience, path.name))
        if experience.task != "vqa":
            log.warning(
                "For task=%s, the file clarifies an instruction. Your own model carries it out.", experience.task
            )
    else:
        student = _student(experience, config)
        with explaining(settings.mlflow.uri):
            save_model(experience, student, path)
    if experience.quotes_training_rows():
        log.warning("The experience's examples hold text from your training rows.")
    say(f"Wrote {experience.source.candidate or 'the experience'} to {path}")


def _of_run(settings: Settings) -> Experience:
    if (file := database(settings.mlflow.uri)) and not file.is_file():
        raise UserError(f"There are no runs in {file}. Run optimize first, or set mlflow.uri as it was for that run.")
    with explaining(settings.mlflow.uri), tempfile.TemporaryDirectory() as scratch:
        client = connect(settings.mlflow.uri)
        run_id = find_run(client, settings.mlflow.experiment, settings.run, settings.task)
        if "experience.json" not in [artifact.path for artifact in client.list_artifacts(run_id)]:
            raise UserError(
                f"Run {run_id} has no experience. Choose a finished optimize run, or one of its candidates."
            )
        return Experience.load(client.download_artifacts(run_id, "experience.json", scratch))


def _student(experience: Experience, config: Config) -> HostedModel | LocalModel:
    """The model holds the name of the key's variable, and never the key."""
    if experience.student.get("kind") == "openai" and not config.given & {"student", "student.name"}:
        own = {key: value for key, value in experience.student.items() if key != "kind"}
        log.info("The model will call %s. To give it a key, name the student in full.", own["base_url"])
        return HostedModel(**own)
    student = build("student", student_for(experience.own_student, config))
    if not isinstance(student, HostedModel | LocalModel):
        raise UserError("format=mlflow cannot carry a model of your own. Choose student=hf or student=openai.")
    if isinstance(student, HostedModel):
        experience.check_student(student.info())
    return student


main = command("export", export)
if __name__ == "__main__":
    main()
