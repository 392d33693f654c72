"""Writes what was learned to the run's folder."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from evaluate.files import csv_text, json_lines, set_aside, write_atomically
from optimize.experience import FILES, Experience, advised_entry, is_edited
from optimize.teacher.reflection import Reflection
from pipelines.tracking.folder import DOUBTFUL

log = logging.getLogger("pipelines")


@dataclass(frozen=True, slots=True)
class Advised:
    """The experience that the verdict advises, and the file by which a command names it."""

    experience: Experience
    file: Path


def save_experiences(
    folder: Path, summary: dict[str, Any], selected: Experience, frame: Experience, start: Experience | None
) -> Advised:
    """Writes the selected experience, and the one that the verdict advises. A file that a person edited is kept."""
    advised = advised_entry(summary)
    by_entry = {"framed": frame, "incumbent": start, "selected": selected}
    for entry, name in FILES.items():
        file = folder / name
        if is_edited(file):
            kept = set_aside(file)
            log.warning("%s was edited, and is kept as %s.", file, kept.name)
        experience = by_entry[entry]
        if experience and entry in ("selected", advised):
            experience.save(file)
        else:
            file.unlink(missing_ok=True)  # an earlier verdict may have left one
    experience = by_entry.get(advised) or selected.own_prompt(summary)
    return Advised(experience, folder / FILES.get(advised, FILES["selected"]))


def save_reflections(folder: Path, reflections: Sequence[Reflection]) -> None:
    write_atomically(folder / "reflections.jsonl", json_lines(asdict(one) for one in reflections))


def save_doubtful_references(folder: Path, doubtful: list[dict[str, Any]]) -> None:
    (folder / DOUBTFUL).unlink(missing_ok=True)  # an earlier attempt may have left one
    if doubtful:
        write_atomically(folder / DOUBTFUL, csv_text(doubtful))
