"""Image generation."""

from evaluate.tasks.synthesis.generator import Generator
from evaluate.tasks.synthesis.task import Synthesis

__all__ = ["Generator", "Synthesis"]
