"""Tasks: how each is read, posed and scored."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evaluate.tasks.protocol import Task

BUILTIN = ("vqa", "ris", "matching", "vln", "synthesis")


def builtin_task(name: str) -> "type[Task]":
    """For an experience, whose file names its task and must not be able to name any other code."""
    task: type[Task] = getattr(import_module(f"evaluate.tasks.{BUILTIN[BUILTIN.index(name)]}"), name.capitalize())
    return task
