"""OpenVINO's side of engine.py. It runs in an environment of its own, since optimum-intel pins older libraries.

python -m venv ENV && ENV/bin/pip install torch==2.13.0 "optimum-intel[openvino]" "transformers<5" pillow
ENV/bin/pip uninstall torchvision    # where it does not import beside that torch
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

from optimum.intel import OVModelForVisualCausalLM
from PIL import Image
from transformers import AutoProcessor


def answer(model: Any, processor: Any, requests: list[list[str]]) -> list[str]:
    chats = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}] for _, text in requests]
    inputs = processor(
        text=[processor.apply_chat_template(chat, add_generation_prompt=True) for chat in chats],
        images=[[Image.open(path).convert("RGB")] for path, _ in requests],
        padding=True,
        return_tensors="pt",
    )
    tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    return list(processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


def main(name: str, file: str) -> None:
    requests = json.loads(Path(file).read_text())
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    processor.tokenizer.padding_side = "left"
    model = OVModelForVisualCausalLM.from_pretrained(name, export=True, load_in_8bit=True)
    print(answer(model, processor, requests[:1]), file=sys.stderr)
    rates = {}
    for label, size in (("int8 weights, loop", 1), ("int8 weights, batched", 16)):
        began = time.perf_counter()
        for first in range(0, len(requests), size):
            answer(model, processor, requests[first : first + size])
        rates[label] = len(requests) / (time.perf_counter() - began)
    print(json.dumps(rates))


if __name__ == "__main__":
    main(*sys.argv[1:])
