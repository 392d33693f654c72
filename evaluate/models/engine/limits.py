"""The limits that a request can run into."""

from typing import Any

import torch

from evaluate.models.protocol import Failure


class RejectedInput(ValueError):
    """The model's own chat template or image processor does not take a request."""


def context_overflow(model: Any, tokens: int) -> Failure | None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is None or tokens <= limit:
        return None
    return Failure("context", f"the prompt and its reply need {tokens} tokens, and the model takes {limit}")


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception type for it."""
    phrases = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in phrases)
