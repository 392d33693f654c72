"""A LoRA adapter's settings, its checkpoint, and the card that says what it has learned from."""

import io
import json
import logging
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from evaluate.errors import UserError, explained
from evaluate.files import read_json, write_atomically
from evaluate.models import LocalModel
from optimize.strategies.direct import Frozen, Prompt

CARD = "visual_o1.json"
FORMAT = 1


class Lora(Frozen):
    rank: int = Field(16, ge=1)
    alpha: float = Field(32, gt=0)
    dropout: float = Field(0.05, ge=0, lt=1)
    learning_rate: float = Field(2e-4, gt=0)
    batch_size: int = Field(1, ge=1)
    accumulation: int = Field(4, ge=1)
    checkpointing: bool | None = None
    """Whether activations are computed again in the backward pass, to save memory. By default, on a GPU."""
    save_every: int = Field(20, ge=1)

    @property
    def per_step(self) -> int:
        return self.batch_size * self.accumulation


@dataclass(frozen=True, slots=True)
class TrainingState:
    losses: tuple[float, ...] = ()
    """The loss of each step so far."""
    seconds: float = 0.0
    peak_bytes: int = 0
    """The most memory in use: of the GPU, or else of the process."""
    tensors: bytes = b""
    """The adapter's and the optimiser's tensors, as safetensors."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The adapter folder as peft writes it."""


class AdapterCard(Frozen):
    format: Literal[1] = 1
    student: dict[str, Any]
    prompt: Prompt | None = None
    augmentation: str = "none"
    run_id: str = ""
    learned_from: tuple[str, ...] = ()
    """SHA-256 hashes of the images that it was trained on."""

    @classmethod
    def find(cls, folder: Path) -> tuple[Path, "AdapterCard"]:
        """Finds the card in an adapter's folder or its run's. An adapter from elsewhere gets a bare one."""
        folder = (folder / "adapter" if (folder / "adapter").is_dir() else folder).absolute()
        if not (folder / "adapter_config.json").is_file():
            raise UserError(f"adapter: {folder} has no adapter_config.json. Give the folder that finetune wrote.")
        if not (folder / CARD).exists():
            logging.getLogger(__name__).warning("%s does not say what it learned from, so no row is left out.", folder)
            return folder, cls(student={"name": read_json(folder / "adapter_config.json")["base_model_name_or_path"]})
        try:
            return folder, cls.model_validate(read_json(folder / CARD))
        except ValidationError as error:
            raise UserError(f"{folder / CARD} is damaged, or from a later release:\n{explained(error)}") from None

    def own_model(self) -> LocalModel:
        return LocalModel(**self.student)


def save_checkpoint(progress: TrainingState, file: Path) -> None:
    buffer = io.BytesIO()
    facts = {"format": FORMAT, "losses": progress.losses, "seconds": progress.seconds, "peak": progress.peak_bytes}
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("progress.json", json.dumps(facts))
        archive.writestr("state.safetensors", progress.tensors)
        for name, content in progress.files.items():
            archive.writestr(name, content)
    write_atomically(file, buffer.getvalue())


def load_checkpoint(file: Path) -> TrainingState:
    """Returns no progress where there is no file, or a damaged one."""
    if not file.exists():
        return TrainingState()
    try:
        with zipfile.ZipFile(file) as archive:
            facts = json.loads(archive.read("progress.json"))
            if facts["format"] != FORMAT:
                raise UserError(f"{file} is from a later release. Upgrade Visual-O1, or choose another output_dir.")
            files = {Path(name).name: archive.read(name) for name in archive.namelist() if name.startswith("adapter_")}
            tensors = archive.read("state.safetensors")
            return TrainingState(tuple(facts["losses"]), facts["seconds"], facts["peak"], tensors, files)
    except (zipfile.BadZipFile, KeyError) as error:
        logging.getLogger(__name__).warning("Training starts again: %s is damaged (%s).", file, error)
        return TrainingState()
