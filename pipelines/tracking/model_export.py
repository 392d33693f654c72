"""Packs an experience, our code and its models' settings into an MLflow model. `pyfunc.py` is what then runs."""

import inspect
import shutil
import tempfile
from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from evaluate.errors import UserError
from evaluate.models import HostedModel, LocalModel
from optimize.experience import Experience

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
_ROOT = Path(__file__).parents[2]
"""The folder that holds our packages."""


def save_model(experience: Experience, models: dict[str, HostedModel | LocalModel], folder: Path) -> None:
    """Call this inside `explaining`. It replaces an earlier model in that folder, and nothing else."""
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model as save
    from mlflow.types import ColSpec, Schema

    if not _may_replace(folder):
        raise UserError(f"to={folder} exists and is no MLflow model. Choose a new folder.")
    settings = {role: model.model_dump(mode="json", exclude={"cache_dir"}) for role, model in models.items()}
    own_modules = [name for name in experience.modules() if not name.startswith("optimize.")]
    columns = [ColSpec("string", name, required=name == "instruction") for name in ("image", "instruction", "history")]
    parent = folder.absolute().parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as scratch:  # so the earlier model stays until the new one is whole
        file = Path(scratch, "experience.json")
        experience.save(file)
        save(
            Path(scratch, "model"),
            python_model=str(Path(__file__).with_name("pyfunc.py")),
            artifacts={"experience": str(file)},
            model_config={**settings, "modules": own_modules},
            code_paths=_code_paths(own_modules),
            signature=ModelSignature(Schema(columns)),
            pip_requirements=_requirements(experience.task, models.values()),
        )
        if folder.exists():
            shutil.move(folder, Path(scratch, "earlier"))
        Path(scratch, "model").rename(folder)


def _may_replace(folder: Path) -> bool:
    if not folder.is_dir():
        return not folder.exists()
    return (folder / "MLmodel").is_file() or not any(folder.iterdir())


def _code_paths(own_modules: list[str]) -> list[str]:
    """Returns our two inner packages, and the package or the single file of each of the user's own modules."""
    paths = [_ROOT / "evaluate", _ROOT / "optimize"]
    for package in {name.partition(".")[0] for name in own_modules}:
        file = Path(inspect.getfile(import_module(package)))
        paths.append(file.parent if file.name == "__init__.py" else file)
    return [str(path) for path in paths]


def _requirements(task: str, models: Iterable[HostedModel | LocalModel]) -> list[str]:
    """Pins the installed versions, without a local part such as "+cpu", which PyPI does not have."""
    needed = {*_NEEDED, *_FOR_TASK.get(task, ())}
    if any(isinstance(model, LocalModel) for model in models):
        needed.update(_FOR_WEIGHTS)
    return [f"{name}=={version(name).partition('+')[0]}" for name in sorted(needed)]
