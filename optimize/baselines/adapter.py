"""What an adapter folder says about itself, in one file beside peft's own."""

import logging
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from evaluate.data.tables import read_json
from evaluate.errors import UserError, explained
from evaluate.models import LocalModel
from optimize.strategies.direct import Frozen, Prompt

CARD = "visual_o1.json"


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
        """In an adapter's folder or its run's. An adapter from elsewhere has no card, and gets a bare one."""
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

    def own_student(self) -> LocalModel:
        return LocalModel(**self.student)
