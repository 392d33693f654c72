"""The families that people run, loaded by path from folders laid out as their repositories are."""

# ruff: noqa: F811
import importlib.util
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.models import LocalModel, Request, Turn
from evaluate.models.engine import identity, kernels
from evaluate.models.engine.fallback import BatchedGenerate
from evaluate.models.engine.loading import load_weights
from evaluate.models.engine.shared import SharedPrefixes
from optimize.baselines.lora import Lora
from optimize.baselines.training import Trainer
from tests import repositories
from tests.evaluate.models.engine.test_engine import ask, drafts, messages_of  # noqa: F401
from tests.repositories import FAMILIES, write_repository

pytestmark = pytest.mark.slow

PHOTOS = sorted((Path(__file__).parents[5] / "shared/data/everyday/images").glob("*.jpg"))


def photo(number, size):
    """A real one where the shared data is at hand, else blotches of colour at two scales."""
    if PHOTOS:
        return Picture.of(Image.open(PHOTOS[number]).convert("RGB").resize(size))
    random = np.random.default_rng(number)
    coarse, fine = (Image.fromarray(random.integers(0, 256, (n, n, 3), dtype=np.uint8)).resize(size) for n in (4, 24))
    return Picture.of(Image.blend(coarse, fine, 0.4))


WIDE, TALL = photo(0, (200, 130)), photo(1, (100, 150))
EARLIER = (Turn("user", "what is this", (TALL,)), Turn("assistant", "a thing"))
REQUESTS = [
    ask("what is it", WIDE, max_tokens=6),
    ask("what is it", TALL, max_tokens=6),
    ask("which is larger", WIDE, TALL, max_tokens=6),
    ask("and this", WIDE, before=EARLIER, max_tokens=6),
    ask("and its colour", before=EARLIER, max_tokens=6),
    ask("no image", max_tokens=6),
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    made = {}

    def folder(family):
        if family not in made:
            made[family] = str(write_repository(tmp_path_factory.mktemp("model"), *FAMILIES[family]()))
        return made[family]

    return folder


class NoVideo(str):
    num_frames = fps = None


def stock_processor(folder):
    """The family's own class with its own settings, and none of the engine's code."""
    options = {"image_processor": tf.AutoImageProcessor.from_pretrained(folder, backend="pil")}
    if importlib.util.find_spec("torchvision") and importlib.util.find_spec("num2words"):
        return tf.AutoProcessor.from_pretrained(folder, **options)
    with (
        mock.patch.object(tf.ProcessorMixin, "check_argument_for_proper_class"),
        mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        return tf.AutoProcessor.from_pretrained(folder, video_processor=NoVideo(), **options)


@torch.inference_mode()
def assert_as_generate(folder, replies, tokens_of):
    model, processor = tf.AutoModelForImageTextToText.from_pretrained(folder), stock_processor(folder)
    for request, reply in zip(REQUESTS, replies, strict=True):
        inputs = processor.apply_chat_template(
            messages_of(request), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        output = model.generate(
            **inputs, max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        tokens = output.sequences[0, inputs["input_ids"].shape[1] :]
        logprob = torch.cat(output.logits).log_softmax(-1).gather(1, tokens[:, None]).sum()
        assert (reply.usage.prompt_tokens, tokens_of[request]) == (inputs["input_ids"].shape[1], tokens.tolist())
        assert reply.logprob == pytest.approx(float(logprob), abs=2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_tokens_of_generate_on_the_fast_path(family, folder_of, drafts, tmp_path):
    name = folder_of(family)
    model = LocalModel(name=name, precision="float32", device="cpu", image_splitting=True, cache_dir=tmp_path)
    path = model.engine().path
    assert isinstance(path, SharedPrefixes)
    for request in REQUESTS:
        path.prompter(request, "")
    encoded = path.images.encoded
    path.images._recent.clear()  # so that the features come from their files
    path.decoder.pass_tokens = 100  # so that passes would end inside an image
    assert_as_generate(name, model.complete(REQUESTS), drafts)
    assert path.images.encoded == encoded


def test_the_real_smolvlm2_gives_the_tokens_of_generate(drafts):
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    model, request = LocalModel(name=name, precision="float32", device="cpu"), ask("What is this?", WIDE, max_tokens=6)
    (reply,) = model.complete([request])
    processor = stock_processor(name)
    processor.image_processor.do_image_splitting = False
    inputs = processor.apply_chat_template(
        messages_of(request), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = model.engine().model.generate(**inputs, max_new_tokens=6, do_sample=False, use_cache=True)
    assert drafts[request] == output[0, inputs["input_ids"].shape[1] :].tolist()
    assert reply.text


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_answers_with_the_defaults_whatever_its_batch(family, folder_of):
    model = LocalModel(name=folder_of(family), device="cpu")
    together = model.complete(REQUESTS[:4])
    model.engine().path.decoder.forget()
    (alone,) = model.complete([REQUESTS[3]])
    assert (alone.text, alone.logprob) == (together[3].text, pytest.approx(together[3].logprob, abs=1e-3))
    assert together[0].logprob != together[1].logprob


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "internvl", "llava_onevision", "gemma3"])
def test_image_attention_in_bfloat16_fits_each_vision_tower(family, folder_of, monkeypatch):
    """The code that a processor with bfloat16 takes, with torch's own product in the place of oneDNN's."""
    engine, products = LocalModel(name=folder_of(family), precision="float32", device="cpu").engine(), []
    with torch.inference_mode():
        exact = engine.path.images._encode(WIDE, 1)["features"]
        monkeypatch.setattr(kernels, "linear", lambda x, weight: products.append(x) or x @ weight.T)
        engine.model.config.vision_config._attn_implementation = "bfloat16_products"
        found = engine.path.images._encode(WIDE, 1)["features"]
    assert products
    assert (found - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize(
    ("family", "forgotten", "reason"),
    [
        ("gemma3", "TWO_WAY_IMAGES", "attend to later ones"),
        ("qwen3_vl", None, "also takes visual_pos_masks"),
        ("llava_onevision", "TILES_SINGLE_IMAGES", "builds prompts in another way"),
    ],
)
def test_a_stranger_with_such_ways_goes_to_the_fallback(
    family, forgotten, reason, folder_of, monkeypatch, caplog, drafts
):
    monkeypatch.setattr(identity, "TESTED", {})
    if forgotten:
        monkeypatch.setattr(identity, forgotten, set())
    assert isinstance(LocalModel(name=folder_of(family), device="cpu").engine().path, BatchedGenerate)
    assert reason in caplog.text
    model = LocalModel(name=folder_of(family), precision="float32", device="cpu", image_splitting=True)
    assert_as_generate(folder_of(family), model.complete(REQUESTS), drafts)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "internvl"])
def test_a_stranger_that_fits_takes_the_fast_path(family, folder_of, monkeypatch, caplog):
    monkeypatch.setattr(identity, "TESTED", {})
    model = LocalModel(name=folder_of(family), precision="float32", device="cpu")
    assert isinstance(model.engine().path, SharedPrefixes), caplog.text


def image_tokens(model, picture):
    with_image, without = model.complete([ask("x", picture, max_tokens=1), ask("x", max_tokens=1)])
    return with_image.usage.prompt_tokens - without.usage.prompt_tokens


def test_a_large_photo_costs_qwen_a_thousand_tokens_by_default(folder_of):
    model = LocalModel(name=folder_of("qwen2_5_vl"), precision="float32")
    assert image_tokens(model, Picture.of(Image.new("RGB", (2000, 1500)))) == 37 * 27 + 2
    assert model.info().identity["image_size"] == 1024


@pytest.mark.parametrize("family", ["qwen3_vl", "llava_onevision", "internvl", "smolvlm"])
def test_image_size_and_splitting_limit_the_tokens(family, folder_of):
    models = [
        LocalModel(name=folder_of(family), precision="float32", **options)
        for options in ({"image_splitting": True}, {"image_splitting": True, "image_size": 64}, {})
    ]
    whole, smaller, unsplit = (image_tokens(model, WIDE) for model in models)
    assert smaller < whole / 2
    assert unsplit == whole if family == "qwen3_vl" else unsplit < smaller
    assert models[0].info().identity != models[1].info().identity


@pytest.mark.parametrize("family", ["gemma3", "llava"])
def test_a_family_with_its_own_size_is_scaled_only_when_asked(family, folder_of):
    own, asked = (LocalModel(name=folder_of(family), image_size=size) for size in (None, 32))
    assert "image_size" not in own.info().identity
    assert own.complete(REQUESTS[:1])[0].logprob != asked.complete(REQUESTS[:1])[0].logprob


@pytest.mark.parametrize(
    ("family", "bad", "words"),
    [
        ("qwen2_vl", ask("x", Picture.of(Image.new("RGB", (900, 2)))), "aspect ratio"),
        ("gemma3", Request((Turn("user", "a"), Turn("user", "b"))), "must alternate"),
    ],
)
def test_what_a_template_or_processor_rejects_fails_alone(family, bad, words, folder_of):
    first, failed, last = LocalModel(name=folder_of(family)).complete([REQUESTS[0], bad, REQUESTS[1]])
    assert (failed.kind, words in failed.message) == ("rejected", True)
    assert first.usage.completion_tokens == last.usage.completion_tokens == 6


@pytest.mark.parametrize(
    ("family", "learned"),
    [
        ("llava", " zebra</s>"),
        ("llava_onevision", "zebra<|im_end|>"),
        ("gemma3", "zebra<end_of_turn>"),
        ("qwen2_5_vl", "zebra<|im_end|>"),
        ("qwen3_vl", "zebra<|im_end|>"),
        ("internvl", "zebra<|im_end|>"),
        ("smolvlm", " zebra<end_of_utterance>"),
    ],
)
def test_lora_learns_the_answer_and_an_end_token_after_the_served_prompt(family, learned, folder_of):
    spec = LocalModel(name=folder_of(family), device="cpu")
    trainer, request = Trainer(*load_weights(spec, spec.info(), "float32"), Lora(dropout=0), 0), REQUESTS[0]
    whole = trainer._inputs([request], ["zebra"], ended=True)["input_ids"][0].tolist()
    start = len(whole) - trainer._answer_tokens(request, "zebra")
    assert whole[:start] == trainer._inputs([request], [""])["input_ids"][0].tolist()
    assert trainer._template.tokenizer.decode(whole[start:]) == learned
    first, second = (trainer.step([(request, "zebra")], 1e-3) for _ in range(2))
    assert second < first


def test_a_processor_saved_by_todays_transformers_loads_too(tmp_path):
    """Then the image and the video processor's settings are inside processor_config.json."""
    config, words, files = repositories.qwen3_vl()
    parts = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
    nested = {part: files.pop(name) for part, name in parts.items()}
    files["processor_config.json"] = nested | {"processor_class": "Qwen3VLProcessor"}
    model = LocalModel(name=str(write_repository(tmp_path, config, words, files)))
    assert image_tokens(model, WIDE) == 6 * 4 + 2


def test_a_repository_that_needs_its_own_code_is_refused_with_advice(tmp_path):
    config = {"model_type": "internvl_chat", "vision_config": {}, "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="ends in -hf"):
        LocalModel(name=str(tmp_path)).engine()
