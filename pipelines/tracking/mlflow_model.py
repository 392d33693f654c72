"""Saves an experience as an MLflow model that carries our code with it."""

import inspect
import shutil
import tempfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from evaluate.errors import UserError
from evaluate.models import HostedModel, LocalModel
from optimize.experience import Experience

_NEEDED = ("mlflow", "numpy", "openai", "pillow", "pillow-heif", "pydantic", "pyyaml", "regex", "sacrebleu")
_FOR_WEIGHTS = ("accelerate", "torch", "transformers")
_FOR_TASK = {"ris": ("pycocotools", "scipy", *_FOR_WEIGHTS), "vln": ("networkx",)}


def save_model(
    experience: Experience,
    student: HostedModel | LocalModel,
    folder: Path,
    disambiguator: HostedModel | LocalModel | None = None,
) -> None:
    """Call this inside `explaining`. It replaces an earlier model in that folder, and nothing else."""
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model as save
    from mlflow.types import ColSpec, Schema

    if folder.exists() and not (folder.is_dir() and ((folder / "MLmodel").is_file() or not any(folder.iterdir()))):
        raise UserError(f"to={folder} exists and is no MLflow model. Choose a new folder.")
    needed = {*_NEEDED, *_FOR_TASK.get(experience.task, ())}
    models = {role: one for role, one in (("student", student), ("disambiguator", disambiguator)) if one}
    if any(isinstance(model, LocalModel) for model in models.values()):
        needed.update(_FOR_WEIGHTS)
    settings = {role: model.model_dump(mode="json", exclude={"cache_dir"}) for role, model in models.items()}
    code = [str(Path(__file__).parents[2] / package) for package in ("evaluate", "optimize")]
    own_modules = [name for name in experience.modules() if not name.startswith("optimize.")]
    for package in {name.partition(".")[0] for name in own_modules}:
        file = Path(inspect.getfile(import_module(package)))
        code.append(str(file.parent if file.name == "__init__.py" else file))
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute().parent) as scratch:
        experience.save(file := Path(scratch, "experience.json"))
        save(
            Path(scratch, "model"),
            python_model=str(Path(__file__).with_name("pyfunc.py")),
            artifacts={"experience": str(file)},
            model_config={**settings, "modules": own_modules},
            code_paths=code,
            signature=ModelSignature(
                Schema(
                    [
                        ColSpec("string", "image", required=False),
                        ColSpec("string", "instruction"),
                        ColSpec("string", "history", required=False),
                    ]
                )
            ),
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in sorted(needed)],
        )
        if folder.exists():
            shutil.move(folder, Path(scratch, "earlier"))
        Path(scratch, "model").rename(folder)
