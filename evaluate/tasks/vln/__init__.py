"""Vision-and-language navigation."""

from evaluate.tasks.vln.task import Vln

__all__ = ["Vln"]
