"""The `export` command."""

import inspect
import logging
import shutil
import tempfile
from importlib import import_module
from importlib.metadata import version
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

_NEEDED = (
    "mlflow",
    "numpy",
    "openai",
    "pillow",
    "pillow-heif",
    "pydantic",
    "pypdfium2",
    "python-dateutil",
    "pyyaml",
    "rapidfuzz",
    "regex",
    "sacrebleu",
)
_FOR_WEIGHTS = ("accelerate", "torch", "transformers")
_FOR_TASK = {"ris": ("pycocotools", "scipy", *_FOR_WEIGHTS), "vln": ("networkx",)}
log = logging.getLogger("pipelines")
_ENDINGS = {"json": ".json", "yaml": ".yaml", "text": ".txt", "python": ".py", "mlflow": "-model"}


def save_model(experience: Experience, models: dict[str, HostedModel | LocalModel], folder: Path) -> None:
    """Call this inside `explaining`. It replaces an earlier model in that folder, and nothing else."""
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model as save
    from mlflow.types import ColSpec, Schema

    if folder.exists() and not (folder.is_dir() and ((folder / "MLmodel").is_file() or not any(folder.iterdir()))):
        raise UserError(f"to={folder} exists and is no MLflow model. Choose a new folder.")
    needed = {*_NEEDED, *_FOR_TASK.get(experience.task, ())}
    if any(isinstance(model, LocalModel) for model in models.values()):
        needed.update(_FOR_WEIGHTS)
    settings = {role: model.model_dump(mode="json", exclude={"cache_dir"}) for role, model in models.items()}
    code = [str(Path(__file__).parents[1] / package) for package in ("evaluate", "optimize")]
    own_modules = [name for name in experience.modules() if not name.startswith("optimize.")]
    for package in {name.partition(".")[0] for name in own_modules}:
        file = Path(inspect.getfile(import_module(package)))
        code.append(str(file.parent if file.name == "__init__.py" else file))
    columns = [ColSpec("string", name, required=name == "instruction") for name in ("image", "instruction", "history")]
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute().parent) as scratch:
        experience.save(file := Path(scratch, "experience.json"))
        save(
            Path(scratch, "model"),
            python_model=str(Path(__file__).parent / "tracking" / "pyfunc.py"),
            artifacts={"experience": str(file)},
            model_config={**settings, "modules": own_modules},
            code_paths=code,
            signature=ModelSignature(Schema(columns)),
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in sorted(needed)],
        )
        if folder.exists():
            shutil.move(folder, Path(scratch, "earlier"))
        Path(scratch, "model").rename(folder)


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
    name = f"experience{_ENDINGS[settings.format]}"
    path = settings.to or Path(name)
    path = path / name if path.is_dir() and settings.format != "mlflow" else path
    if settings.format in ("python", "mlflow") and experience.task not in BUILTIN:
        raise UserError(f"format={settings.format} cannot run your own task, {experience.task}. Use format=json.")
    if settings.format == "yaml" and path.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"to={path} would not load back as YAML. End it in .yaml.")
    if settings.format in ("json", "yaml"):
        _write(path, experience.as_file(path))
    elif settings.format == "text":
        _write_prompt(experience, path)
        return
    elif settings.format == "python":
        _write(path, as_python(experience, path.name))
        if experience.task != "vqa":
            log.warning("For task=%s, the file only clarifies. Your own model carries it out.", experience.task)
    else:
        roles = ("student", "disambiguator") if experience.disambiguator else ("student",)
        models = {role: _carried(role, experience, config) for role in roles}
        with explaining(settings.mlflow.uri):
            save_model(experience, models, path)
    task = builtin_task(experience.task) if experience.task in BUILTIN else Task
    if set(quoted_in(experience.strategy)) - {*task.examples, *(one[2:] for one in task.follow_up_examples)}:
        log.warning("The experience's examples hold text from your training rows.")
    say(f"Wrote {_called(experience.source.candidate)} to {path}")


def _called(candidate: str) -> str:
    if candidate.startswith("frame"):
        return f"{NAMES['framed']} ({candidate})"
    return "your own prompt unchanged" if candidate == "direct" else candidate or "the experience"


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


def _write_prompt(experience: Experience, path: Path) -> None:
    """The experience if it is one prompt, else the best one of its run, and failing that its lessons in its frame.

    The file holds what is sent and nothing else, so that it can be pasted whole.
    """

    def in_points(scores: dict[str, float]) -> str:
        return " and ".join(f"{100 * score:.1f} on {KINDS[kind]} rows" for kind, score in scores.items())

    name, test = experience.source.candidate, experience.source.scores.get("test", {})
    if not (prompt := as_one_prompt(experience.strategy)):
        scored = f", which scored {in_points(test)}," if test else ""
        say(f"{name or 'The experience'}{scored} cannot be one prompt: serve runs it whole.")
        name, test = "its lessons and its frame" if experience.lessons else "its frame", {}
        prompt = Lessons(lessons=experience.lessons).pasted(experience.strategy.prompt)
        if fields := part_in(experience.strategy, Fields):
            prompt = fields.one_prompt(fields.forms[0], experience.strategy.prompt, Lessons(lessons=experience.lessons))
        if best := experience.source.scores.get("pasteable"):
            name, test, prompt = best["candidate"], best["test"], Prompt(**best["prompt"])
    _write(path, prompt.template + "\n")
    say(f"Wrote {_called(name)} to {path}. " + (f"It scored {in_points(test)}." if test else "It has no test score."))
    ending = ", ending in a question mark" if "{instruction?}" in prompt.template else ""
    say(f"Send it as the user's turn, with their words in place of the braces{ending}.")
    if prompt.system:
        _write(system := path.with_suffix(f".system{path.suffix}"), prompt.system + "\n")
        say(f"It goes with your system text, which is unchanged in {system}.")


def _carried(role: str, experience: Experience, config: Config) -> HostedModel | LocalModel:
    """For the MLflow model, which holds the name of the key's variable, and never the key."""
    identity, is_named = getattr(experience, role), config.given & {role, f"{role}.name"}
    if identity.get("kind") == "openai" and not is_named:
        log.info("The model will call %s. To give it a key, name the %s in full.", identity["base_url"], role)
        return HostedModel.from_identity(identity)
    chosen = student_for(experience, config) if role == "student" else config.values.get(role)
    if not isinstance(model := build(role, chosen or experience.own_model(role)), HostedModel | LocalModel):
        raise UserError(f"format=mlflow cannot carry a model of your own. Choose {role}=hf or {role}=openai.")
    if isinstance(model, HostedModel):
        experience.check(model.info(), role)
    return model


main = command("export", export)
if __name__ == "__main__":
    main()
