"""What finds masks: the proposer, and a user's segmenter. Both are models whose reply is JSON, and so are cached."""

import json
import re
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from PIL.Image import Image
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from evaluate.errors import UserError
from evaluate.models.protocol import ModelInfo, Reply, Request, Result
from evaluate.tasks.ris.masks import encoded


@runtime_checkable
class Segmenter(Protocol):
    """A model such as LISA. It is pickled on its way to a worker, so it loads its weights on first use."""

    def segment(self, image: Image, phrase: str) -> Any:
        """An array of the image's height and width that is true, or above 0.5, on the object. None for no object."""


class SegmenterModel:
    def __init__(self, segmenter: Segmenter) -> None:
        self._segmenter, self.name = segmenter, f"{type(segmenter).__module__}.{type(segmenter).__qualname__}"
        self.device = getattr(segmenter, "device", "cpu")
        settings = json.dumps(getattr(segmenter, "__dict__", {}), sort_keys=True, default=repr)
        self._identity = {"name": self.name, "settings": re.sub(r" at 0x\w+", "", settings)}

    def info(self) -> ModelInfo:
        return ModelInfo(self._identity, batch_size=8)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        return [Reply(json.dumps(self._segment(one.images[0].open(), one.turns[0].text))) for one in requests]

    def _segment(self, image: Image, phrase: str) -> Any:
        if (mask := self._segmenter.segment(image, phrase)) is None:
            return []
        if (shape := np.shape(mask)) != (image.height, image.width):
            raise UserError(f"{self.name} gave a mask of shape {shape}. Return ({image.height}, {image.width}).")
        return encoded(np.asarray(mask) > 0.5)


class Proposer(BaseModel):
    """A detector's boxes, each refined into a mask by SAM. The reply lists them, the surest first."""

    model_config = ConfigDict(extra="forbid")

    detector: str = "facebook/detr-resnet-50"
    refiner: str = "facebook/sam-vit-base"
    threshold: float = Field(0.3, gt=0, lt=1)
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")

    _loaded: Any = PrivateAttr(None)

    @property
    def name(self) -> str:
        return f"{self.detector} and {self.refiner}, for photos without given regions"

    def info(self) -> ModelInfo:
        return ModelInfo({"name": self.detector, "refiner": self.refiner, "threshold": self.threshold}, batch_size=1)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        if requests and self._loaded is None:
            from evaluate.tasks.ris.proposals import DetrAndSam

            self._loaded = DetrAndSam(self.detector, self.refiner, self.device)
        found = (self._loaded.masks(request.images[0].open(), self.threshold) for request in requests)
        return [Reply(json.dumps([encoded(mask) for mask in masks])) for masks in found]

    def __getstate__(self) -> dict[Any, Any]:
        return {**super().__getstate__(), "__pydantic_private__": {"_loaded": None}}
