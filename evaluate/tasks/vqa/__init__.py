"""Visual question answering."""

from evaluate.tasks.vqa.task import Vqa

__all__ = ["Vqa"]
