"""The settings of a local model. Both `LocalModel` and the engine behind it read them."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

Precision = Literal["int8", "bfloat16", "float16", "float32"]


class LocalSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(min_length=1)
    """A name on the Hugging Face hub, or a folder."""
    revision: str | None = None
    precision: Precision | Literal["auto"] = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    image_size: int | None = Field(None, ge=32)
    """The longer side that a larger image is scaled down to. By default 1024, unless the model has its own."""
    image_splitting: bool = False
    """Cut large images into tiles, where the processor can. Small print needs it; it costs up to ten times more."""
    thinking: bool = False
    """Let a model that can think do so before it answers. Its thoughts are never part of the reply."""
    reasoning_tokens: int = Field(2048, ge=1)
    """With `thinking`, the most tokens that it may think for. Then it has to answer."""
    adapter: Path | None = None
    memory_gb: float | None = Field(None, gt=0)
    """Room for keys and values. By default 1.5 GB or 4,096 tokens, or half of what is free on a CUDA device."""
    replicas: int | None = Field(None, ge=1)
    """How many copies a run serves it with. By default one, or for the student one on each free GPU."""
    cache_dir: Path | None = None
    """Where encoded images are kept between runs."""

    @field_validator("name", "adapter", "cache_dir", mode="before")
    @classmethod
    def _from_home(cls, path: Any) -> Any:
        return os.path.expanduser(path) if isinstance(path, str | os.PathLike) else path

    @field_validator("adapter")
    @classmethod
    def _adapter_exists(cls, folder: Path | None) -> Path | None:
        if folder and not (folder / "adapter_config.json").is_file():
            raise ValueError(f"{folder} has no adapter_config.json; give the adapter/ folder that finetune wrote")
        return folder
