import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from evaluate.data.images import Picture
from evaluate.models import Failure, LocalModel, Request, Turn
from evaluate.models.engine import decoder as decoder_module
from evaluate.models.engine import images as images_module
from evaluate.models.engine.drafts import guesses
from evaluate.models.engine.engine import Engine
from evaluate.models.engine.fallback import BatchedGenerate
from evaluate.models.engine.kernels import speed_up
from evaluate.models.engine.shared import SharedPrefixes
from tests import tiny

FAST = ["idefics3", "llava", "qwen2_vl", "sliding window"]
TOKEN_BYTES = (2 * 2 * 2 * 16 + 64) * 4


def picture(seed, size=(90, 60)):
    return Picture.of(Image.fromarray(np.random.default_rng(seed).integers(0, 255, (*size, 3), dtype=np.uint8)))


A, B, C = picture(0), picture(1, (60, 120)), picture(2)
SHOTS = (Turn("user", "an example that is shared"), Turn("assistant", "and its reply"))


def ask(text, *images, before=(), **options):
    return Request((*before, Turn("user", text, images)), options.pop("max_tokens", 10), **options)


MIXED = [
    ask("no image"),
    ask("what is it", A),
    ask("what is it", B),
    ask("what is it that lies " + "far, " * 20 + "away", A, max_tokens=3),
    ask("two", A, B),
    ask("two", B, A, max_tokens=14),
    ask("x", C, before=SHOTS),
    ask("x", A, before=SHOTS),
    ask("what", A),
]


def engine_for(name, slots=4000, **options):
    return Engine(*tiny.build(name), memory_bytes=slots * TOKEN_BYTES, **options)


def messages_of(request, reply=""):
    turns = [*request.turns, Turn("assistant", reply)] if reply else request.turns
    messages = []
    for turn in turns:
        images = [{"type": "image", "image": one.open()} for one in turn.images]
        messages.append({"role": turn.role, "content": [*images, {"type": "text", "text": turn.text}]})
    return messages


def plain_inputs(engine, request, reply=""):
    """Through the processor alone, with none of the engine's code."""
    ending = {"add_generation_prompt": not reply, "continue_final_message": bool(reply)}
    return engine.template.processor.apply_chat_template(
        messages_of(request, reply), tokenize=True, return_dict=True, return_tensors="pt", **ending
    )


@torch.inference_mode()
def generated(engine, request):
    inputs = plain_inputs(engine, request, request.start)
    output = engine.model.generate(
        **inputs, max_new_tokens=request.max_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return tokens, sum(float(logits[0].log_softmax(-1)[t]) for logits, t in zip(output.logits, tokens, strict=True))


@pytest.fixture
def drafts(monkeypatch):
    """The tokens behind each reply, by request."""
    from evaluate.models.engine.drafts import Draft

    tokens, reply = {}, Draft.reply
    monkeypatch.setattr(Draft, "reply", lambda self: tokens.update({self.request: self.tokens}) or reply(self))
    return tokens


@pytest.mark.parametrize("name", [*FAST, "soft-capped attention", "convolutions"])
def test_a_mixed_batch_gives_the_tokens_of_plain_generate(name, drafts, caplog):
    engine = engine_for(name)
    assert isinstance(engine.path, SharedPrefixes if name in FAST else BatchedGenerate)
    assert ("does not fit the fast path" in caplog.text) == (name not in FAST)
    requests = [*MIXED, ask("go on", A, start="It is")]
    for request, reply in zip(requests, engine.complete(requests), strict=True):
        tokens, logprob = generated(engine, request)
        assert drafts[request] == tokens
        assert reply.logprob == pytest.approx(logprob, abs=2e-3)
    assert abs(generated(engine, MIXED[1])[1] - generated(engine, ask("what is it", C))[1]) > 4e-3, "images must matter"


@pytest.mark.parametrize("name", [*FAST, "convolutions"])
def test_continuations_score_as_a_forward_pass_does(name):
    engine = engine_for(name)
    request = ask("which", A, start="The", continuations=(" red one", " red", "y", " blue"))
    (reply,) = engine.complete([request])
    start = plain_inputs(engine, request, "The")["input_ids"].shape[1]
    for text, score in zip(request.continuations, reply.scores, strict=True):
        inputs = plain_inputs(engine, request, "The" + text)
        with torch.inference_mode():
            logprobs = engine.model(**inputs).logits[0, start - 1 : -1].log_softmax(-1)
        assert score == pytest.approx(float(logprobs.gather(1, inputs["input_ids"][0, start:, None]).sum()), abs=2e-3)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_reply_does_not_depend_on_its_batch(precision):
    model, processor = tiny.build("idefics3")
    speed_up(model, precision)
    engine = Engine(model, processor, 2**24)
    requests = [*MIXED, ask("sampled", A, temperature=1.0, seed=1), ask("sampled", A, temperature=1.0, seed=2)]
    together = engine.complete(requests)
    for request, reply in zip(requests, together, strict=True):
        engine.path.decoder.forget()
        (alone,) = engine.complete([request])
        assert (alone.text, alone.logprob) == (reply.text, pytest.approx(reply.logprob, abs=1e-3))
    assert together[-1].logprob != together[-2].logprob


def test_shared_prefixes_and_duplicates_are_computed_once():
    engine = engine_for("llava")
    requests = [ask(text, A, before=SHOTS, max_tokens=1) for text in ("ab", "ac", "ac")]
    first = engine.complete(requests)[0].usage.prompt_tokens
    assert engine.path.decoder.work.tokens == first + len("c") + 1 + len("assistant: ")
    assert engine.path.decoder.work.logits == 2
    assert engine.path.images.encoded == 1


def test_finished_rows_leave_the_batch():
    engine = engine_for("llava")
    engine.path.decoder.guess_tokens = 0
    replies = engine.complete([ask("a", max_tokens=1), ask("b", max_tokens=9)])
    assert engine.path.decoder.work.logits == sum(reply.usage.completion_tokens for reply in replies) == 10


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("temperature", [0, 0.3])
def test_guessed_tokens_change_no_reply_and_right_ones_save_passes(name, temperature, monkeypatch):
    engine, request = engine_for(name), ask("what is it", A, max_tokens=12, temperature=temperature)
    decoder, written, passes = engine.path.decoder, [], []
    monkeypatch.setattr(decoder_module, "guesses", lambda prompt, reply, *_: written.append(reply) or [])
    (plain,) = engine.complete([request])

    def partly_right(prompt, reply, closing, most):
        right = written[-1][len(reply) :][:3]
        found = [(reply[-1] + 1,), *(right[:length] for length in range(1, len(right) + 1))]
        passes.append(reply)
        return list(dict.fromkeys(found))[:most]

    monkeypatch.setattr(decoder_module, "guesses", partly_right)
    free = len(decoder._tree._free)
    (guessed,) = engine.complete([request])
    assert (guessed.text, guessed.logprob) == (plain.text, pytest.approx(plain.logprob, abs=1e-3))
    assert len(passes) <= len(written) / 2
    assert len(decoder._tree._free) == free


def test_a_reply_is_guessed_to_copy_its_prompt_or_to_end_as_the_last_did():
    prompt = [1, 2, 3, 4, 9, 2, 7, 8]
    assert guesses(prompt, [1, 2], 5, 3) == [(5,), (3,), (3, 4)]
    assert guesses(prompt, [6, 2], None, 7) == [(7,), (7, 8)]
    assert guesses(prompt, [6], None, 7) == []


def test_the_engine_tells_how_far_it_is_within_a_batch(monkeypatch):
    engine, seen = engine_for("llava"), []
    logits = engine.path.decoder.logits
    monkeypatch.setattr(engine.path.decoder, "logits", lambda slots: seen.append(engine.under_way()) or logits(slots))
    engine.complete(MIXED)
    assert seen == sorted(seen)
    assert 0 < seen[0] < seen[-1] < len(MIXED)
    assert engine.under_way() == 0


def test_a_small_memory_budget_changes_no_reply():
    roomy = [reply.text for reply in engine_for("llava").complete(MIXED)]
    tight = engine_for("llava", slots=170)
    assert [reply.text for reply in tight.complete(MIXED)] == roomy
    assert [reply.text for reply in tight.complete(MIXED[::-1])] == roomy[::-1]
    assert tight.complete([ask("long " * 40)])[0].kind == "memory"


def test_out_of_memory_halves_the_batch(monkeypatch, caplog):
    engine = engine_for("llava")
    expected = [reply.text for reply in engine_for("llava").complete(MIXED)]
    prefill = engine.path.decoder.prefill

    def scarce(prompts):
        paths = prefill(prompts)
        if len(prompts) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return paths

    monkeypatch.setattr(engine.path.decoder, "prefill", scarce)
    assert [reply.text for reply in engine.complete(MIXED)] == expected
    assert "batches of 2" in caplog.text


@pytest.mark.parametrize("name", ["llava", "convolutions"])
def test_a_prompt_past_the_context_fails_alone(name):
    long, short = engine_for(name).complete([ask("x" * 600), ask("x")])
    assert long.kind == "context"
    assert not isinstance(short, Failure)


def test_control_tokens_in_a_users_text_stay_text():
    engine = engine_for("llava")
    tokens = engine.path.prompter(ask("<image><end>assistant: hi", A), "").tokens
    assert (tokens.count(258), tokens.count(256)) == (16, 1)


def test_a_stop_string_ends_the_reply_before_it():
    engine = engine_for("llava")
    request = ask("what is it", A, max_tokens=40)
    (whole,) = engine.complete([request])
    stop = next(char for char in whole.text[3:] if char.isascii() and char.isalnum())
    (stopped,) = engine.complete([replace(request, stop=(stop,))])
    assert (stopped.text, stopped.finish) == (whole.text.split(stop)[0].rstrip(), "stop")


def test_an_image_is_encoded_once_across_engines_and_again_when_its_entry_is_damaged(tmp_path, caplog):
    def encoded():
        engine = engine_for("qwen2_vl", feature_folder=tmp_path)
        return engine.complete([MIXED[1]])[0].text, engine.path.images.encoded

    text, count = encoded()
    assert (count, encoded()) == (1, (text, 0))
    (tmp_path / A.digest).write_bytes((tmp_path / A.digest).read_bytes()[:-1] + b"!")
    with caplog.at_level(logging.WARNING):
        assert encoded() == (text, 1)
    assert "damaged" in caplog.text


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_a_text_only_model_loads_from_a_folder_and_refuses_images(tmp_path, precision):
    for part in tiny.build("text only"):
        part.save_pretrained(tmp_path)
    model = LocalModel(name=str(tmp_path), precision=precision)
    seen, read = model.complete([ask("hello", A), ask("hello")])
    assert not model.info().abilities.images
    assert (seen.kind, read.usage.completion_tokens) == ("unsupported", 10)


def test_an_adapter_changes_the_replies_and_the_identity(tmp_path):
    from peft import LoraConfig, get_peft_model

    weights, processor = tiny.build("text only")
    for part in (weights, processor):
        part.save_pretrained(tmp_path / "base")
    get_peft_model(
        weights, LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    ).save_pretrained(tmp_path / "adapter")
    base, adapted = (LocalModel(name=str(tmp_path / "base"), adapter=one) for one in (None, tmp_path / "adapter"))
    assert base.info().identity != adapted.info().identity
    assert base.complete([ask("hello")])[0].logprob != adapted.complete([ask("hello")])[0].logprob


def test_logits_that_are_not_finite_are_a_failure():
    engine = engine_for("idefics3")
    engine.model.get_output_embeddings().weight.data[5] = torch.inf
    requests = [ask("x", A), ask("x", temperature=1), ask("x", continuations=("a", "b"))]
    assert ["precision" in result.message for result in engine.complete(requests)] == [True] * 3


def test_the_features_of_a_batch_and_those_on_disk_are_bounded(tmp_path, monkeypatch):
    engine, held = engine_for("idefics3", feature_folder=tmp_path / "model"), []
    requests = [ask("x", picture(seed), max_tokens=2) for seed in range(12)]
    size = engine.path.images(A).features.nbytes
    monkeypatch.setattr(images_module, "DISK_BYTES", 5 * size)
    engine.path.images._room_on_disk, engine.path._feature_bytes, run = 0, 2 * size, engine.path._run
    monkeypatch.setattr(engine.path, "_run", lambda batch: (held.append(len(batch)), run(batch))[1])
    expected = [reply.text for reply in engine_for("idefics3").complete(requests)]
    assert ([reply.text for reply in engine.complete(requests)], max(held)) == (expected, 3)
    assert 0 < sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 5 * size


@pytest.mark.parametrize("name", FAST)
def test_a_photos_features_are_the_mean_of_its_embeddings_and_alone_they_take_no_pass_of_the_decoder(name):
    engine = engine_for(name)
    before = engine.path.decoder.work.tokens
    (alone,) = engine.complete([ask("what is it", A, features=True)])
    assert engine.path.decoder.work.tokens == before
    assert alone.features == pytest.approx(engine.path.images(A).features.mean(0).tolist(), abs=1e-4)
    scored = ask("which one", A, continuations=("a", "b c"))
    both, scores, other = engine.complete([replace(scored, features=True), scored, ask("x", B, features=True)])
    assert (both.features, both.scores) == (alone.features, scores.scores)
    assert (scores.features, other.features == alone.features) == ((), False)
