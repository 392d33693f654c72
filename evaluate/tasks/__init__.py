"""Tasks: how each is read, posed and scored."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evaluate.tasks.protocol import Task

BUILTIN = ("vqa", "ris", "matching", "vln", "synthesis")


def builtin_task(name: str) -> "type[Task]":
    """Finds a task by the name in an experience's file, which must not be able to name any other code."""
    if name not in BUILTIN:
        raise ValueError(f"{name!r} is not a built-in task")
    module = import_module(f"evaluate.tasks.{name}")
    task: type[Task] = getattr(module, name.capitalize())
    return task
