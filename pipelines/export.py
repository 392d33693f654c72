"""The `export` command."""

import logging
import tempfile
from pathlib import Path
from typing import Literal

from pydantic import Field

from evaluate.errors import UserError
from optimize.experience import Experience
from pipelines.runtime.command import command
from pipelines.runtime.config import Config
from pipelines.runtime.registry import find_run
from pipelines.runtime.settings import MlflowSettings, Section
from pipelines.runtime.terminal import say
from pipelines.runtime.tracking import connect, database, explaining


class Settings(Section):
    run: str = Field(pattern=r"^[\w-]+$")
    format: Literal["json"]
    to: Path
    mlflow: MlflowSettings


def export(config: Config) -> None:
    """Write out a frozen experience: that of the latest run, of the champion, or of any run or candidate by its id.

    visual-o1 export run=latest to=experience.json
    visual-o1 export run=champion to=deploy/experience.json
    """
    settings = config.checked(Settings)
    if (file := database(settings.mlflow.uri)) and not file.is_file():
        raise UserError(f"There are no runs in {file}. Run optimize first, or set mlflow.uri as it was for that run.")
    with explaining(settings.mlflow.uri), tempfile.TemporaryDirectory() as scratch:
        client = connect(settings.mlflow.uri)
        run_id = find_run(client, settings.mlflow.experiment, settings.run)
        if "experience.json" not in [artifact.path for artifact in client.list_artifacts(run_id)]:
            raise UserError(
                f"Run {run_id} has no experience. Choose a finished optimize run, or one of its candidates."
            )
        experience = Experience.load(client.download_artifacts(run_id, "experience.json", scratch))
    if getattr(experience.strategy, "examples", ()):
        logging.getLogger("pipelines").warning("The experience's examples hold text from your training rows.")
    path = settings.to / "experience.json" if settings.to.is_dir() else settings.to
    experience.save(path)
    say(f"Wrote the experience of run {run_id} to {path}")


main = command("export", export)
if __name__ == "__main__":
    main()
