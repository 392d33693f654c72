"""The `export` command."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from evaluate.errors import UserError
from evaluate.files import set_aside, write_atomically
from evaluate.models import HostedModel, LocalModel
from evaluate.tasks import BUILTIN, builtin_task
from evaluate.tasks.protocol import Task
from optimize.experience import NAMES, Experience, as_one_prompt
from optimize.exports.python import as_python
from optimize.strategies.composed import part_in, quoted_in
from optimize.strategies.parts.fields import Fields
from optimize.strategies.parts.lessons import Lessons
from optimize.strategies.protocol import Prompt
from pipelines.config.command import command
from pipelines.config.compose import Config, build
from pipelines.config.settings import MlflowSettings, Section, student_for
from pipelines.report.names import KINDS
from pipelines.report.terminal import say
from pipelines.tracking.errors import explaining
from pipelines.tracking.lookup import load_experience
from pipelines.tracking.model_export import save_model

log = logging.getLogger("pipelines")
_ENDINGS = {"json": ".json", "yaml": ".yaml", "text": ".txt", "python": ".py", "mlflow": "-model"}


class ExportSettings(Section):
    run: str = Field(pattern=r"^[\w-]+$")
    experience: str | None
    task: str | None = Field(pattern=r"^[\w-]+$")
    format: Literal["json", "yaml", "text", "python", "mlflow"]
    to: Path | None
    student: dict[str, Any]
    disambiguator: Any = None
    mlflow: MlflowSettings


def export(config: Config) -> None:
    """Write out what a run's verdict advises: the learned experience, the answer frame, or your own prompt.

    run is latest, an alias, or the id of a run. The id of one of its candidates gives that one, whatever the verdict.

    visual-o1 export run=latest to=experience.json
    visual-o1 export run=champion format=yaml to=edited.yaml
    visual-o1 export run=champion format=python to=deploy/experience.py
    visual-o1 export experience=experience.json format=mlflow to=model
    """
    settings = config.checked(ExportSettings)
    experience = load_experience(settings.experience or settings.run, settings.mlflow, settings.task)
    path = _destination(settings)
    if settings.format in ("python", "mlflow") and experience.task not in BUILTIN:
        raise UserError(f"format={settings.format} cannot run your own task, {experience.task}. Use format=json.")
    if settings.format == "yaml" and path.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"to={path} would not load back as YAML. End it in .yaml.")
    if settings.format == "text":
        _write_prompt(experience, path)
        return

    if settings.format == "python":
        _write_python(experience, path)
    elif settings.format == "mlflow":
        _write_model(experience, path, config, settings.mlflow.uri)
    else:
        _write(path, experience.as_file(path))
    if _quotes_training_rows(experience):
        log.warning("The experience's examples hold text from your training rows.")
    say(f"Wrote {_called(experience.source.candidate)} to {path}")


def _destination(settings: ExportSettings) -> Path:
    """A file goes into the folder that `to` names. An MLflow model is itself a folder."""
    name = f"experience{_ENDINGS[settings.format]}"
    path = settings.to or Path(name)
    return path / name if path.is_dir() and settings.format != "mlflow" else path


def _write_python(experience: Experience, path: Path) -> None:
    _write(path, as_python(experience, path.name))
    if experience.task != "vqa":
        log.warning("For task=%s, the file only clarifies. Your own model carries it out.", experience.task)


def _write_model(experience: Experience, folder: Path, config: Config, uri: str) -> None:
    roles = ("student", "disambiguator") if experience.disambiguator else ("student",)
    models = {role: _carried(role, experience, config) for role in roles}
    with explaining(uri):
        save_model(experience, models, folder)


def _quotes_training_rows(experience: Experience) -> bool:
    task = builtin_task(experience.task) if experience.task in BUILTIN else Task
    built_in = {*task.examples, *(example[2:] for example in task.follow_up_examples)}  # without the earlier turns
    return not built_in.issuperset(quoted_in(experience.strategy))


def _called(candidate: str) -> str:
    """Returns what people see for a candidate's name."""
    if candidate.startswith("frame"):
        return f"{NAMES['framed']} ({candidate})"
    if candidate == "direct":
        return "your own prompt unchanged"
    return candidate or "the experience"


def _write(path: Path, text: str) -> None:
    """An export is there to be edited, so no other content is overwritten."""
    if not path.is_file() or path.read_bytes() == text.encode():
        write_atomically(path, text)
        return
    # The old file may be deployed, so it stays until the new one is whole on the disk.
    staged = path.with_name(f".{path.name}.new")
    write_atomically(staged, text)
    earlier = set_aside(path)
    staged.replace(path)
    say(f"What {path} held is now in {earlier}")


@dataclass(frozen=True, slots=True)
class _OnePrompt:
    name: str
    prompt: Prompt
    test_scores: dict[str, float]


def _write_prompt(experience: Experience, path: Path) -> None:
    """The file holds what is sent and nothing else, so that it can be pasted whole."""
    name = experience.source.candidate
    test_scores = experience.source.scores.get("test", {})
    if prompt := as_one_prompt(experience.strategy):
        written = _OnePrompt(name, prompt, test_scores)
    else:
        scored = f", which scored {_in_points(test_scores)}," if test_scores else ""
        say(f"{name or 'The experience'}{scored} cannot be one prompt: serve runs it whole.")
        written = _nearest_prompt(experience)

    _write(path, written.prompt.template + "\n")
    about = f"It scored {_in_points(written.test_scores)}." if written.test_scores else "It has no test score."
    say(f"Wrote {_called(written.name)} to {path}. {about}")
    ending = ", ending in a question mark" if "{instruction?}" in written.prompt.template else ""
    say(f"Send it as the user's turn, with their words in place of the braces{ending}.")
    if written.prompt.system:
        system_file = path.with_suffix(f".system{path.suffix}")
        _write(system_file, written.prompt.system + "\n")
        say(f"It goes with your system text, which is unchanged in {system_file}.")


def _nearest_prompt(experience: Experience) -> _OnePrompt:
    """Returns the best single prompt of the experience's run, and failing that its lessons in its frame."""
    if best := experience.source.scores.get("pasteable"):
        return _OnePrompt(best["candidate"], Prompt(**best["prompt"]), best["test"])
    lessons = Lessons(lessons=experience.lessons)
    if fields := part_in(experience.strategy, Fields):
        prompt = fields.one_prompt(fields.forms[0], experience.strategy.prompt, lessons)
    else:
        prompt = lessons.pasted(experience.strategy.prompt)
    return _OnePrompt("its lessons and its frame" if experience.lessons else "its frame", prompt, test_scores={})


def _in_points(scores: dict[str, float]) -> str:
    return " and ".join(f"{100 * score:.1f} on {KINDS[kind]} rows" for kind, score in scores.items())


def _carried(role: str, experience: Experience, config: Config) -> HostedModel | LocalModel:
    """Returns a model for the MLflow model to carry. That holds the name of the key's variable, and never the key."""
    identity = getattr(experience, role)
    is_named = role in config.given or f"{role}.name" in config.given
    if identity.get("kind") == "openai" and not is_named:
        log.info("The model will call %s. To give it a key, name the %s in full.", identity["base_url"], role)
        return HostedModel.from_identity(identity)
    chosen = student_for(experience, config) if role == "student" else config.values.get(role)
    model = build(role, chosen or experience.own_model(role))
    if not isinstance(model, HostedModel | LocalModel):
        raise UserError(f"format=mlflow cannot carry a model of your own. Choose {role}=hf or {role}=openai.")
    if isinstance(model, HostedModel):
        experience.check(model.info(), role)
    return model


main = command("export", export)
if __name__ == "__main__":
    main()
