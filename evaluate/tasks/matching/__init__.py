"""Two images and two captions."""

from evaluate.tasks.matching.task import Matching

__all__ = ["Matching"]
