"""Referring segmentation."""

from evaluate.tasks.ris.models import Segmenter
from evaluate.tasks.ris.task import Ris

__all__ = ["Ris", "Segmenter"]
