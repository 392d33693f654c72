"""LoRA's time and peak memory on one GPU, for a random-weight model of LLaVA-1.5-7B's shape.

python -m benchmarks.lora_memory
"""

import time

import torch
from PIL import Image

from benchmarks.plain import random_llava
from evaluate.data.images import Picture
from evaluate.models import Request, Turn
from optimize.baselines.lora import Lora
from optimize.baselines.training import Trainer
from pipelines.report.terminal import show_table

STEPS = 5
SAMPLES = 16


def measured(lora: Lora) -> list[str]:
    trainer = Trainer(*random_llava(32, "bfloat16", "cuda"), lora, 0)
    photo = Picture.of(Image.radial_gradient("L"))
    batch = [(Request((Turn("user", f"What colour is mug {n}?", (photo,)),)), "red") for n in range(SAMPLES)]
    first = trainer.step(batch, lora.learning_rate)
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    losses = [trainer.step(batch, lora.learning_rate) for _ in range(STEPS)]
    rate = STEPS * SAMPLES / (time.perf_counter() - began)
    peak = torch.cuda.max_memory_allocated() / 2**30
    return [
        str(lora.batch_size),
        str(lora.checkpointing),
        f"{rate:.1f}",
        f"{peak:.1f}",
        f"{first:.2f} to {losses[-1]:.2f}",
    ]


def main() -> None:
    rows = [measured(Lora(batch_size=size, checkpointing=on)) for size, on in ((1, True), (4, True), (4, False))]
    show_table(torch.cuda.get_device_name(), ["batch", "checkpointing", "samples a second", "peak GB", "loss"], rows)


if __name__ == "__main__":
    main()
