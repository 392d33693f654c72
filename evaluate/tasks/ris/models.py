"""What finds masks: the proposer, and a user's segmenter. Both are models whose reply is JSON, and so are cached."""

import json
import re
import threading
from collections.abc import Sequence
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
from PIL.Image import Image
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from evaluate.errors import UserError
from evaluate.models.engine.runtime import Once, release_threads
from evaluate.models.protocol import ModelInfo, Reply, Request, Result
from evaluate.tasks.ris.masks import encoded

_ONE_AT_A_TIME = threading.Lock()


@runtime_checkable
class Segmenter(Protocol):
    """A model such as LISA. It is pickled on its way to a worker, so it loads its weights on first use."""

    def segment(self, image: Image, phrase: str) -> Any:
        """Returns an array of the image's height and width that is true, or above 0.5, on the object.

        None for no object.
        """


class SegmenterModel:
    """Calls from several threads take turns, so a segmenter need not be safe from threads."""

    def __init__(self, segmenter: Segmenter) -> None:
        self._segmenter = segmenter
        self.name = f"{type(segmenter).__module__}.{type(segmenter).__qualname__}"
        self.device = getattr(segmenter, "device", "cpu")
        settings = json.dumps(getattr(segmenter, "__dict__", {}), sort_keys=True, default=repr)
        self._identity = {"name": self.name, "settings": re.sub(r" at 0x\w+", "", settings)}

    def info(self) -> ModelInfo:
        return ModelInfo(self._identity, batch_size=8)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        with _ONE_AT_A_TIME:
            masks = [self._segment(one.images[0].open(), one.turns[0].text) for one in requests]
        release_threads()
        return [Reply(json.dumps(mask)) for mask in masks]

    def _segment(self, image: Image, phrase: str) -> Any:
        mask = self._segmenter.segment(image, phrase)
        if mask is None:
            return []
        shape = np.shape(mask)
        if shape != (image.height, image.width):
            raise UserError(f"{self.name} gave a mask of shape {shape}. Return ({image.height}, {image.width}).")
        return encoded(np.asarray(mask) > 0.5)


class Proposer(BaseModel):
    """A detector's boxes, each refined into a mask by SAM. The reply lists them, the surest first."""

    model_config = ConfigDict(extra="forbid")

    detector: str = "facebook/detr-resnet-50"
    refiner: str = "facebook/sam-vit-base"
    threshold: float = Field(0.3, gt=0, lt=1)
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")

    _loaded: Once[Any] = PrivateAttr(default_factory=Once)

    @property
    def name(self) -> str:
        return f"{self.detector} and {self.refiner}, for photos without given regions"

    def info(self) -> ModelInfo:
        return ModelInfo({"name": self.detector, "refiner": self.refiner, "threshold": self.threshold}, batch_size=1)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        with _ONE_AT_A_TIME:
            found = [self._loaded.get(self._load).masks(one.images[0].open(), self.threshold) for one in requests]
        release_threads()
        return [Reply(json.dumps([encoded(mask) for mask in masks])) for masks in found]

    def _load(self) -> Any:
        from evaluate.tasks.ris.proposals import DetrAndSam

        return DetrAndSam(self.detector, self.refiner, self.device)

    def __copy__(self) -> Self:
        copied = super().__copy__()
        copied._loaded = Once()
        return copied
