"""A transformers model on this machine."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator

from evaluate.models.protocol import ModelInfo, Request, Result

if TYPE_CHECKING:
    from evaluate.models.engine.engine import Engine

Precision = Literal["int8", "bfloat16", "float16", "float32"]


@contextmanager
def _no_collection() -> Iterator[None]:
    """torch and transformers make a million lasting objects on import, and the collector would walk them often."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class LocalModel(BaseModel):
    """Any image-text or text-only chat model that transformers can load. The weights load on first use."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field(min_length=1)
    """A name on the Hugging Face hub, or a folder."""
    revision: str | None = None
    precision: Precision | Literal["auto"] = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    image_splitting: bool = False
    """Cut large images into tiles, where the processor can. Small print needs it; it costs over ten times more."""
    adapter: Path | None = None
    memory_gb: float | None = Field(None, gt=0)
    """Room for keys and values. By default 1.5 GB, or half of what is free on a CUDA device."""
    replicas: int | None = Field(None, ge=1)
    """How many copies a run serves it with. By default one, or for the student one on each free GPU."""
    cache_dir: Path | None = None
    """Where encoded images are kept between runs."""

    _info: ModelInfo | None = PrivateAttr(None)
    _engine: "Engine | None" = PrivateAttr(None)

    @field_validator("adapter")
    @classmethod
    def _adapter_exists(cls, folder: Path | None) -> Path | None:
        if folder and not (folder / "adapter_config.json").is_file():
            raise ValueError(f"{folder} has no adapter_config.json; give the adapter/ folder that finetune wrote")
        return folder

    def info(self) -> ModelInfo:
        if self._info is None:
            with _no_collection():
                from evaluate.models.engine.identity import describe

            self._info = describe(self)
        return self._info

    def engine(self) -> "Engine":
        if self._engine is None:
            with _no_collection():
                from evaluate.models.engine.loading import load_engine

                self._engine = load_engine(self)
        return self._engine

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        return self.engine().complete(requests)

    def __getstate__(self) -> dict[Any, Any]:
        """Another process may have another processor, so it gets the settings alone."""
        return {**super().__getstate__(), "__pydantic_private__": {"_info": None, "_engine": None}}
