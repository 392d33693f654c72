"""What the engine is measured against: transformers' own `generate`, as a user would call it."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from evaluate.models import Request


@torch.inference_mode()
def generate(model: Any, processor: Any, requests: Sequence[Request], batch_size: int) -> list[str]:
    processor.tokenizer.padding_side = "left"
    answers: list[str] = []
    for first in range(0, len(requests), batch_size):
        batch = requests[first : first + batch_size]
        chats = [
            [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": r.turns[0].text}]}] for r in batch
        ]
        inputs = processor(
            text=[processor.apply_chat_template(chat, add_generation_prompt=True) for chat in chats],
            images=[[request.images[0].open()] for request in batch],
            padding=True,
            return_tensors="pt",
        ).to(device=model.device, dtype=model.dtype)
        tokens = model.generate(**inputs, max_new_tokens=batch[0].max_tokens, do_sample=False)
        answers += processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [answer.strip() for answer in answers]


def random_llava(layers: int, dtype: str, device: str) -> tuple[Any, Any]:
    """LLaVA-1.5-7B's shape at 32 layers. A small model's tokenizer stands in for its own."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 336}, crop_size=336),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="USER: <image>\n{{ messages[0].content[-1].text }} ASSISTANT:"
        "{% if messages[1] %} {{ messages[1].content[-1].text }}{% endif %}",
    )
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", "num_hidden_layers": layers, "vocab_size": len(tokenizer)},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, dtype))
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    return model.eval(), processor
