"""A transformers model on this machine."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from pydantic import PrivateAttr

from evaluate.models.engine.runtime import Once
from evaluate.models.engine.settings import LocalSettings
from evaluate.models.protocol import ModelInfo, Request, Result

if TYPE_CHECKING:
    from evaluate.models.engine.engine import Engine


class LocalModel(LocalSettings):
    """Any image-text or text-only chat model that transformers can load. The weights load on first use.

    Any number of threads may call it, and their calls run one after another. A copy or a pickle has the settings
    alone, since it may get other settings or another processor.
    """

    _info: Once[ModelInfo] = PrivateAttr(default_factory=Once)
    _engine: "Once[Engine]" = PrivateAttr(default_factory=Once)

    def info(self) -> ModelInfo:
        return self._info.get(self._describe)

    def engine(self) -> "Engine":
        return self._engine.get(self._load)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        return self.engine().complete(requests)

    def under_way(self) -> float:
        engine = self._engine.if_made()
        return engine.under_way() if engine else 0.0

    def _describe(self) -> ModelInfo:
        from evaluate.models.engine.identity import describe  # only now, since it imports torch

        return describe(self)

    def _load(self) -> "Engine":
        from evaluate.models.engine.loading import load_engine

        return load_engine(self, self.info())

    def __copy__(self) -> Self:
        copied = super().__copy__()
        copied._info = Once()
        copied._engine = Once()
        return copied
