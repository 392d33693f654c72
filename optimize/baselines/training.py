"""Trains a LoRA adapter, a stretch of steps at a time. Each stretch takes and returns all the state."""

import functools
import math
import re
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load, save

from evaluate.errors import UserError
from evaluate.models.engine.chat import ChatTemplate, RejectedInput
from evaluate.models.engine.drafts import shared_length
from evaluate.models.engine.fallback import BatchedGenerate
from evaluate.models.engine.identity import pick_device, pick_float
from evaluate.models.engine.loading import load_weights
from evaluate.models.local import LocalModel
from evaluate.models.protocol import Request
from optimize.baselines.lora import Lora, TrainingState

_WARM_UP = 0.05
"""The share of the steps over which the learning rate rises. It then falls to 0."""
_KEPT_IMAGES = 256
"""The most sets of images whose features are remembered."""
_IGNORED = -100
"""The label that PyTorch's cross entropy leaves out."""

Batch = Sequence[tuple[Request, str]]
"""Prompts, each with its answer."""


def train(
    student: LocalModel, lora: Lora, seed: int, total: int, before: TrainingState, steps: Sequence[Batch]
) -> TrainingState:
    """Trains for one stretch. The losses and weights are the same wherever the stretches are cut."""
    trainer = _trainer(student.model_dump_json(), lora, seed)
    trainer.restore(before)
    began = time.monotonic()
    losses = list(before.losses)
    for batch in steps:
        torch.manual_seed(seed * 1_000_003 + len(losses))  # for dropout
        rising = (len(losses) + 1) / max(1, _WARM_UP * total)
        falling = 1 - len(losses) / total
        try:
            losses.append(trainer.step(batch, lora.learning_rate * min(rising, falling)))
        except torch.OutOfMemoryError:
            raise UserError("Training ran out of memory. Lower lora.batch_size, and raise lora.accumulation.") from None
        except RejectedInput as error:
            raise UserError(f"A sample of step {len(losses) + 1} cannot be learned: {error}. Remove its row.") from None
        if not math.isfinite(losses[-1]):
            raise UserError(f"The loss is {losses[-1]} at step {len(losses)}. Lower lora.learning_rate.")
    peak = max(_peak_bytes(trainer.model.device), before.peak_bytes)
    seconds = before.seconds + time.monotonic() - began
    return TrainingState(tuple(losses), seconds, peak, trainer.tensors(), trainer.files())


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024  # Linux counts in kilobytes
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@functools.lru_cache(maxsize=1)
def _trainer(student: str, lora: Lora, seed: int) -> "Trainer":
    """A worker keeps the model for the next stretch."""
    spec = LocalModel.model_validate_json(student)
    info = spec.info()
    if not info.abilities.images:
        raise UserError(f"finetune needs a student that takes images, and {spec.name} does not. Choose another.")
    precision = pick_float(pick_device(spec.device)) if spec.precision in ("auto", "int8") else spec.precision
    model, processor = load_weights(spec, info, "float32" if precision == "float16" else precision)
    return Trainer(model, processor, lora, seed, info.identity.get("image_size"))


class Trainer:
    """Adapts the language model's linear layers. The vision tower stays frozen."""

    def __init__(self, model: Any, processor: Any, lora: Lora, seed: int, image_size: int | None = None) -> None:
        self._lora = lora
        self._template = ChatTemplate(processor, image_size)
        self._inputs = BatchedGenerate(model, self._template).inputs
        decoder = model.get_decoder()
        prefix = next(name for name, module in model.named_modules() if module is decoder)
        linear = {name.rpartition(".")[2] for name, one in decoder.named_modules() if isinstance(one, torch.nn.Linear)}
        # Servers such as SGLang take names alone, and a vision tower has layers of the same names.
        layers: dict[str, Any] = {"target_modules": sorted(linear), "exclude_modules": rf"(?!{re.escape(prefix)}\.).*"}
        self._images: tuple[str, ...] = ()
        if model.device.type == "cpu" and hasattr(model.base_model, "get_image_features"):
            self._remember_images(model.base_model)
        torch.manual_seed(seed)
        config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, **layers)
        self.model = get_peft_model(model, config)
        # After peft, which would otherwise have gradients flow through the vision tower too.
        if lora.checkpointing or (lora.checkpointing is None and model.device.type == "cuda"):
            decoder.activation_checkpointing_enable({"use_reentrant": False})
        decoder.train()
        self._weights = {name: one for name, one in self.model.named_parameters() if one.requires_grad}
        self._optimiser = torch.optim.AdamW(self._weights.values(), weight_decay=0)
        self._first = self.tensors()

    def _remember_images(self, model: Any) -> None:
        """On a CPU the vision tower costs more than the rest of a step, and the same photos come again."""
        encode = model.get_image_features
        known: dict[tuple[str, ...], Any] = {}

        def remembered(*arguments: Any, **options: Any) -> Any:
            features = known.get(self._images) or encode(*arguments, **options)
            if len(known) < _KEPT_IMAGES:
                known[self._images] = features
            return features

        model.get_image_features = remembered

    def step(self, batch: Batch, rate: float) -> float:
        """Updates the weights, and returns the mean loss that the batch's answer tokens had before."""
        lengths = [self._answer_tokens(request, answer) for request, answer in batch]
        size = self._lora.batch_size
        total = 0.0
        for first in range(0, len(batch), size):
            loss = self.loss(batch[first : first + size], lengths[first : first + size]) / sum(lengths)
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(self._weights.values(), 1.0)
        self._optimiser.param_groups[0]["lr"] = rate
        self._optimiser.step()
        self._optimiser.zero_grad()
        return total

    def _answer_tokens(self, request: Request, answer: str) -> int:
        prompt = self._template.tokens(self._template.render(request))
        whole = self._template.tokens(self._template.render(request, answer, ended=True))
        return len(whole) - shared_length(prompt, whole)

    def loss(self, batch: Batch, lengths: Sequence[int]) -> Any:
        """Sums the loss over the answers' tokens. Padding is on the left, so those are the last of each row."""
        requests, answers = zip(*batch, strict=True)
        self._images = tuple(image.digest for request in requests for image in request.images)
        inputs = self._inputs(requests, answers, ended=True)
        longest = max(lengths)
        logits = self.model(**inputs, logits_to_keep=longest + 1, use_cache=False).logits[:, -longest - 1 : -1]
        labels = inputs["input_ids"][:, -longest:].clone()
        for row, length in enumerate(lengths):
            labels[row, : longest - length] = _IGNORED
        return torch.nn.functional.cross_entropy(logits.float().transpose(1, 2), labels, reduction="sum")

    def tensors(self) -> bytes:
        named = {f"weight/{name}": weight for name, weight in self._weights.items()}
        for name, weight in self._weights.items():
            named |= {f"{kind}/{name}": value for kind, value in self._optimiser.state.get(weight, {}).items()}
        return bytes(save({name: tensor.detach().cpu() for name, tensor in named.items()}))

    def restore(self, progress: TrainingState) -> None:
        self._optimiser.state.clear()
        for key, tensor in load(progress.tensors or self._first).items():
            kind, _, name = key.partition("/")
            weight = self._weights[name]
            if kind == "weight":
                weight.data.copy_(tensor)
            else:
                self._optimiser.state[weight][kind] = tensor.clone().to("cpu" if kind == "step" else weight.device)

    def files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder, save_embedding_layers=False)
            return {file.name: file.read_bytes() for file in Path(folder).glob("adapter_*")}
