"""Training's progress as one file, so that a kill leaves a whole checkpoint."""

import io
import json
import logging
import zipfile
from pathlib import Path

from evaluate.errors import UserError
from evaluate.files import write_atomically
from optimize.baselines.lora import Progress

FORMAT = 1


def save(progress: Progress, file: Path) -> None:
    buffer = io.BytesIO()
    facts = {"format": FORMAT, "losses": progress.losses, "seconds": progress.seconds, "peak": progress.peak_bytes}
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("progress.json", json.dumps(facts))
        archive.writestr("state.safetensors", progress.tensors)
        for name, content in progress.files.items():
            archive.writestr(name, content)
    write_atomically(file, buffer.getvalue())


def load(file: Path) -> Progress:
    """No progress where there is no file, or a damaged one."""
    if not file.exists():
        return Progress()
    try:
        with zipfile.ZipFile(file) as archive:
            facts = json.loads(archive.read("progress.json"))
            if facts["format"] != FORMAT:
                raise UserError(f"{file} is from a later release. Upgrade Visual-O1, or choose another output_dir.")
            files = {Path(name).name: archive.read(name) for name in archive.namelist() if name.startswith("adapter_")}
            tensors = archive.read("state.safetensors")
            return Progress(tuple(facts["losses"]), facts["seconds"], facts["peak"], tensors, files)
    except (zipfile.BadZipFile, KeyError) as error:
        logging.getLogger(__name__).warning("Training starts again: %s is damaged (%s).", file, error)
        return Progress()
