"""What the engine knows of model families, by the `model_type` in their config."""

TESTED = {
    "gemma3": {"gemma3_text"},
    "idefics3": {"llama"},
    "internvl": {"qwen2", "qwen3"},
    "llama": {"llama"},
    "llava": {"llama"},
    "llava_onevision": {"qwen2"},
    "qwen2_5_vl": {"qwen2_5_vl_text"},
    "qwen2_vl": {"qwen2_vl_text"},
    "qwen3_vl": {"qwen3_vl_text"},
    "smolvlm": {"llama"},
}
"""Each with the decoders that the tests hold to `generate`. Any other is examined when it loads."""

OWN_IMAGE_SIZE = {"gemma3", "idefics3", "llava", "smolvlm"}
"""These scale every image to a size of their own, so a large photo costs no more than a small one."""

TWO_WAY_IMAGES = {"gemma3"}
"""The tokens of an image attend to the later tokens of that image too."""

TILES_SINGLE_IMAGES = {"llava_onevision"}
"""An image is encoded in one way when it is alone in its prompt, and in another among several."""

OVERFLOWS_FLOAT16 = {"gemma3", "gemma3_text", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"}
"""Their activations can pass the largest float16."""
