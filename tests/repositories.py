"""Each family with small random weights, in a folder laid out as its repository on the hub is.

The processors' files are written as JSON, with the real ones' keys and class names, since transformers cannot make a
video processor without torchvision. The templates give the text that the real ones give.
"""

import json

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.tiny import TEXT, VISION

_NORMALISED = {"do_convert_rgb": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_SQUARE = {"height": 32, "width": 32}
_CHATML = ["<|im_end|>", "<|endoftext|>", "<|im_start|>"]
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def _parts(image, text="part.text"):
    part = f"{{{{ {image!r} if part.type == 'image' else {text} }}}}"
    return "{% for part in m.content %}" + part + "{% endfor %}"


def _turns(turn, asking, first=""):
    return (
        first + "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}" + asking + "{% endif %}"
    )


def chatml(image=_QWEN_IMAGE, asking="", first=""):
    turn = "{{ '<|im_start|>' + m.role + '\\n' }}" + _parts(image) + "{{ '<|im_end|>\\n' }}"
    return _turns(turn, "{{ '<|im_start|>assistant\\n' }}" + asking, first)


def _tokenizer(special, plain=(), bos=None, **named):
    """Bytes, and runs of line ends. The first two special tokens end and pad. `bos` is put before every text."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    inner = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens([*special, *named.values()])
    inner.add_tokens(list(plain))
    if bos:
        inner.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, inner.token_to_id(bos))]
        )
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=special[0], pad_token=special[1], bos_token=bos, extra_special_tokens=named
    )


def _text(**more):
    return TEXT | {"max_position_embeddings": 8192, "eos_token_id": 258, "pad_token_id": 259} | more


def _qwen(kind, processor, vision, images, text=None, plain=()):
    words = _tokenizer([*_CHATML, "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"], plain)
    ids = {"vision_start_token_id": 261, "vision_end_token_id": 262, "image_token_id": 263, "video_token_id": 264}
    vision |= {"depth": 2, "num_heads": 2, "initializer_range": 0.3}
    images |= _NORMALISED | {"merge_size": 2, "temporal_patch_size": 2, "processor_class": processor}
    if text:
        config = kind(text_config=text, vision_config=vision, **ids)
        template = chatml()
    else:  # the decoder's settings are at the top of the older configs
        rope = {"type": "mrope", "mrope_section": [2, 3, 3]}
        config = kind(**_text(rope_scaling=rope), vision_config=vision, **ids)
        system = "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nBe helpful.<|im_end|>\\n' }}{% endif %}"
        template = chatml(first=system)
    return config, words, {"preprocessor_config.json": images, "chat_template.json": {"chat_template": template}}


def _older_qwen_images():
    return {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 14,
        "min_pixels": 3136,
        "max_pixels": 12845056,
    }


def qwen2_vl():
    return _qwen(tf.Qwen2VLConfig, "Qwen2VLProcessor", {"embed_dim": 32, "hidden_size": 64}, _older_qwen_images())


def qwen2_5_vl():
    vision = {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64, "fullatt_block_indexes": [1]}
    return _qwen(tf.Qwen2_5_VLConfig, "Qwen2_5_VLProcessor", vision, _older_qwen_images())


def qwen3_vl():
    vision = {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64, "deepstack_visual_indexes": [0, 1]}
    size = {"longest_edge": 16777216, "shortest_edge": 4096}
    images = {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 16, "size": size}
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = _text(head_dim=16, num_hidden_layers=3, rope_scaling=rope)
    config, words, files = _qwen(
        tf.Qwen3VLConfig, "Qwen3VLProcessor", vision, images, text, plain=("<think>", "</think>")
    )
    video = {key: value for key, value in images.items() if key != "image_processor_type"}
    files["video_preprocessor_config.json"] = video | {"video_processor_type": "Qwen3VLVideoProcessor"}
    return config, words, files


def llava_onevision():
    grids = [[32 * rows, 32 * columns] for rows in range(1, 7) for columns in range(1, 7)]
    config = tf.LlavaOnevisionConfig(
        text_config=_text(model_type="qwen2"),
        vision_config=VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        **{"image_token_index": 261, "video_token_index": 262, "image_grid_pinpoints": grids},
    )
    shared = _NORMALISED | {"size": _SQUARE, "processor_class": "LlavaOnevisionProcessor"}
    turn = "<|im_start|>{{ m.role }} " + _parts("<image>", "'\\n' + part.text") + "<|im_end|>"
    files = {
        "preprocessor_config.json": shared
        | {"image_processor_type": "LlavaOnevisionImageProcessor", "image_grid_pinpoints": grids},
        "video_preprocessor_config.json": shared | {"video_processor_type": "LlavaOnevisionVideoProcessor"},
        "processor_config.json": {
            "processor_class": "LlavaOnevisionProcessor",
            "num_image_tokens": 16,
            "vision_feature_select_strategy": "full",
        },
        "chat_template.json": {"chat_template": _turns(turn, "{{ '<|im_start|>assistant\\n' }}")},
    }
    return config, _tokenizer([*_CHATML, "<image>", "<video>"]), files


def internvl(decoder="qwen2"):
    named = {"context_image_token": "<IMG_CONTEXT>", "start_image_token": "<img>", "end_image_token": "</img>"}
    config = tf.InternVLConfig(
        text_config=_text(model_type=decoder, head_dim=16), vision_config=VISION, image_token_id=261, image_seq_length=4
    )
    shared = _NORMALISED | {"size": _SQUARE, "processor_class": "InternVLProcessor"}
    tiles = {"crop_to_patches": False, "min_patches": 1, "max_patches": 12}
    files = {
        "preprocessor_config.json": shared | tiles | {"image_processor_type": "GotOcr2ImageProcessorFast"},
        "video_preprocessor_config.json": shared | {"video_processor_type": "InternVLVideoProcessor"},
        "processor_config.json": {"processor_class": "InternVLProcessor", "image_seq_length": 4},
        "chat_template.jinja": chatml("<IMG_CONTEXT>\n"),
    }
    return config, _tokenizer(_CHATML, **named, video_token="<video>"), files


def smolvlm():
    config = tf.SmolVLMConfig(
        text_config=_text(model_type="llama"), vision_config=VISION, image_token_id=261, pad_token_id=259
    )
    words = _tokenizer(
        ["<end_of_utterance>", "<|im_end|>", "<|im_start|>", "<image>", "<fake_token_around_image>", "<global-img>"],
        [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
    )
    images = _NORMALISED | {
        "image_processor_type": "SmolVLMImageProcessor",
        "processor_class": "SmolVLMProcessor",
        "do_image_splitting": True,
        "size": {"longest_edge": 128},
        "max_image_size": {"longest_edge": 32},
        "video_sampling": {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 32}},
    }
    head = "{{ m.role | capitalize }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    template = _turns(head + _parts("<image>") + "{{ '<end_of_utterance>\\n' }}", "Assistant:", "<|im_start|>")
    files = {
        "preprocessor_config.json": images,
        "processor_config.json": {"processor_class": "SmolVLMProcessor", "image_seq_len": 4},
        "chat_template.json": {"chat_template": template},
    }
    return config, words, files


def gemma3():
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40}
    config = tf.Gemma3Config(
        text_config=_text(head_dim=16, query_pre_attn_scalar=16, tie_word_embeddings=False, **layers),
        vision_config=VISION | {"patch_size": 4, "vision_use_head": False},
        **{"mm_tokens_per_image": 64, "boi_token_index": 263, "eoi_token_index": 264, "image_token_index": 265},
        tie_word_embeddings=False,
        initializer_range=0.3,
    )
    words = _tokenizer(["<eos>", "<pad>", "<bos>", "<start_of_turn>", "<end_of_turn>"], bos="<bos>", **named)
    turn = (
        "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('roles must alternate') }}{% endif %}"
        "{{ '<start_of_turn>' + m.role.replace('assistant', 'model') + '\\n' }}"
        + _parts("<start_of_image>", "part.text.strip()")
        + "{{ '<end_of_turn>\\n' }}"
    )
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": _SQUARE, "do_pan_and_scan": None}
    files = {
        "preprocessor_config.json": _NORMALISED | images | {"processor_class": "Gemma3Processor"},
        "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": 64},
        "chat_template.json": {"chat_template": _turns(turn, "{{ '<start_of_turn>model\\n' }}", "{{ bos_token }}")},
    }
    return config, words, files


def llava():
    config = tf.LlavaConfig(
        text_config=_text(model_type="llama"),
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=261,
    )
    images = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 32}, "crop_size": _SQUARE}
    patches = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    template = _turns("{{ m.role | upper }}: " + _parts("<image>\n", "part.text + ' '"), "ASSISTANT:")
    files = {
        "preprocessor_config.json": _NORMALISED | images | {"processor_class": "LlavaProcessor"},
        "processor_config.json": patches | {"processor_class": "LlavaProcessor", "image_token": "<image>"},
        "chat_template.jinja": template,
    }
    return config, _tokenizer(["</s>", "<pad>", "<s>", "<image>"], bos="<s>"), files


FAMILIES = {
    one.__name__: one for one in (qwen2_vl, qwen2_5_vl, qwen3_vl, llava_onevision, internvl, smolvlm, gemma3, llava)
}
FAMILIES["internvl on qwen3"] = lambda: internvl("qwen3")


def write_repository(folder, config, tokenizer, files):
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if not weight.any():  # Gemma 3's projector starts at zero, and then no image would matter
            torch.nn.init.normal_(weight, std=0.1)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id]
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder
