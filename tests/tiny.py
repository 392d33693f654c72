"""Real architectures with small random weights, and processors that need no download."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "eos_token_id": 256,
    "pad_token_id": 257,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
    "initializer_range": 0.3,
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<end>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def tokenizer(*special, **named):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(["<end>", "<pad>", "<image>", *special])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", pad_token="<pad>", chat_template=_TEMPLATE, **named
    )


def idefics3():
    images = tf.Idefics3ImageProcessorPil(
        do_image_splitting=False, size={"longest_edge": 32}, max_image_size={"longest_edge": 32}
    )
    processor = tf.Idefics3Processor(
        images, tokenizer(), image_seq_len=4, chat_template=_TEMPLATE.replace("IMAGE", "<image>")
    )
    config = tf.Idefics3Config(
        text_config={"model_type": "llama", **TEXT}, vision_config=VISION, image_token_id=258, pad_token_id=257
    )
    return tf.Idefics3ForConditionalGeneration(config), processor


def llava(decoder="llama", **text):
    processor = tf.LlavaProcessor(
        tf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        tokenizer(),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_TEMPLATE.replace("IMAGE", "<image>"),
    )
    config = tf.LlavaConfig(
        text_config={"model_type": decoder, **TEXT, **text},
        vision_config={"model_type": "clip_vision_model", **VISION},
        image_token_id=258,
    )
    return tf.LlavaForConditionalGeneration(config), processor


class _StillsProcessor(tf.Qwen2VLProcessor):
    """Qwen2-VL's own processor, less the demand for a video processor, which needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None if name == "video_processor" else super().check_argument_for_proper_class(name, argument)


def qwen2_vl():
    words = tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    processor = _StillsProcessor(
        tf.Qwen2VLImageProcessorPil(min_pixels=56 * 56, max_pixels=112 * 112),
        words,
        None,
        chat_template=_TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"),
    )
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    config = tf.Qwen2VLConfig(
        text_config={**TEXT, "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "initializer_range": 0.3},
        **{"vision_start_token_id": 259, "vision_end_token_id": 260, "image_token_id": 261, "video_token_id": 262},
    )
    return tf.Qwen2VLForConditionalGeneration(config), processor


def text_only():
    return tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT)), tokenizer()


BUILDERS = {
    "idefics3": idefics3,
    "llava": llava,
    "qwen2_vl": qwen2_vl,
    "sliding window": lambda: llava("mistral", sliding_window=24),
    "soft-capped attention": lambda: llava(
        "gemma2", head_dim=16, attn_logit_softcapping=1.0, final_logit_softcapping=1.0
    ),
    "convolutions": lambda: llava("lfm2", layer_types=["conv", "full_attention"]),
    "text only": text_only,
}


def build(name):
    torch.manual_seed(0)
    model, processor = BUILDERS[name]()
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = 256, 257
    return model.eval(), processor
