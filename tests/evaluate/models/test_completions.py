"""The bodies have the shapes and wordings that the services' docs and their users' bug reports show."""

import json
from dataclasses import replace

import pytest

from evaluate.errors import UserError
from evaluate.models import Failure, Request, Turn
from evaluate.models.completions import read_completion
from evaluate.models.protocol import Usage
from evaluate.models.service_errors import read_error, rejected_parameter
from tests.scripted import completion

HELLO = Request((Turn("user", "hello"),))


def read(body, room=0, **request):
    return read_completion(json.dumps(body), replace(HELLO, **request), "m", room)


def with_choice(body, **fields):
    return body | {"choices": [body["choices"][0] | fields]}


def with_tokens(body, *tokens):
    return with_choice(body, logprobs={"content": [{"token": text, "logprob": value} for text, value in tokens]})


def error(message, **more):
    return {"error": {"message": message, **more}}


@pytest.mark.parametrize(
    "body",
    [
        completion(
            [{"type": "thinking", "thinking": [{"type": "text", "text": "Blue?"}]}, {"type": "text", "text": "red"}]
        ),
        completion([{"type": "text", "text": "Blue?", "thought": True}, {"type": "text", "text": "r"}, "ed"]),
        completion("red", reasoning="Blue?"),
        completion("\n\nred", reasoning_content="Blue?"),
        completion("<think>Blue?</think>\nred"),
        completion("Blue?\nNo.</think>\n\nred"),
        completion("<think>\n\n</think>\n\nred"),
        completion("<thought>Blue?</thought>red"),
        completion("[THINK]Blue?[/THINK]red"),
        completion("◁think▷Blue?◁/think▷red"),
        completion("<|channel>thought\nBlue?<channel|>red<turn|>"),
        completion(
            "<|channel|>analysis<|message|>Blue?<|end|><|start|>assistant<|channel|>final<|message|>red<|return|>"
        ),
        completion("<think>Blue?</think><|begin_of_box|>red<|end_of_box|>"),
        completion("red<end_of_utterance>"),
        completion("red</s>"),
        completion("red<|im_end|>\n<|im_start|>user\nAnd", "length"),
        completion("red", None),
        [completion("red")],
    ],
)
def test_the_answer_is_read_without_thoughts_and_control_tokens(body):
    reply = read(body)
    assert (reply.text, reply.finish) == ("red", "stop")


@pytest.mark.parametrize(
    "text",
    [
        "a <b> tag",
        "x < y | z > w",
        "The <think> tag.",
        "Was <s>$5</s>",
        "",
        "<answer>4</answer>",
        "It lists <eos> and <pad>.",
        '{"a": "<reasoning>b</reasoning>"}',
    ],
)
def test_ordinary_text_stays_whole(text):
    assert read(completion(text)).text == text


def test_a_stop_and_a_given_start_apply_to_the_answer():
    assert read(completion("<think>a\nb</think>\n\none\ntwo", "length"), room=9, stop=("\n",)).text == "one"
    for text in (" Wednesday", "Tuesday, Wednesday", "<think></think>\nTuesday, Wednesday"):
        assert read(completion(text), start="Tuesday,").text == " Wednesday"


@pytest.mark.parametrize("finish", ["length", "model_length", "MAX_TOKENS"])
def test_a_long_answer_is_cut_off(finish):
    assert read(completion("It is", finish)).finish == "length"
    assert read(completion("It is", finish, reasoning="Short."), room=100).finish == "length"


@pytest.mark.parametrize(
    ("body", "room"),
    [
        (completion(None, "length"), 0),
        (completion("", "length", reasoning="The user wants"), 100),
        (completion("<think>The user\nwants", "length"), 0),
        (completion("The user\nwants", "length"), 100),
        (
            completion("It", "length") | {"usage": {"prompt_tokens": 7, "completion_tokens": 1, "total_tokens": 139}},
            100,
        ),
        ({"choices": [{"finish_reason": "length"}], "usage": {"prompt_tokens": 7, "total_tokens": 39}}, 0),
    ],
)
def test_a_reply_cut_off_by_thoughts_names_the_remedy_and_is_billed_but_not_kept(body, room):
    failure = read(body, room, stop=("\n",))
    assert "reasoning_tokens" in failure.message
    assert (failure.final, failure.usage.prompt_tokens) == (False, 7)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (completion("re", "error"), "unavailable"),
        (completion("re", "abort"), "unavailable"),
        (completion("", None), "unavailable"),
        (with_choice(completion("re"), message={"content": {}}), "unavailable"),
        (with_choice(completion("re"), error={"code": 502, "message": "Provider disconnected"}), "unavailable"),
        (completion("re") | error("Something broke"), "unavailable"),
        (error("Rate limited upstream", code=429), "unavailable"),
        ([error("The model is overloaded.", code=503)], "unavailable"),
        (error("maximum context length is 8 tokens", code=400), "context"),
        (error("Your input was flagged", code=403), "refused"),
        ({"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}, "refused"),
        (with_choice(completion(""), native_finish_reason="SAFETY"), "refused"),
        (completion("", "refusal"), "refused"),
        (completion([{"type": "refusal", "refusal": "No."}]), "refused"),
        (completion("", reasoning="red"), "malformed"),
        (completion("<think>red"), "malformed"),
        (completion(None, "tool_calls"), "malformed"),
    ],
)
def test_no_answer_is_taken_from_a_failed_reply_and_only_a_refusal_is_kept(body, kind):
    failure = read(body)
    assert (failure.kind, failure.final) == (kind, kind == "refused")


@pytest.mark.parametrize(
    "usage",
    [
        {"completion_tokens": 2, "total_tokens": 109},
        {"completion_tokens": 102, "total_tokens": 109, "completion_tokens_details": {"reasoning_tokens": 100}},
        {"completion_tokens": 102, "total_tokens": None},
    ],
)
def test_thoughts_are_billed_once(usage):
    assert read(completion("red") | {"usage": {"prompt_tokens": 7, **usage}}).usage == Usage(7, 102)


def test_a_reply_says_what_served_it():
    assert read(completion("red") | {"model": "a.gguf", "system_fingerprint": "b1"}).served_by == "a.gguf b1"


@pytest.mark.parametrize(
    "body",
    [
        with_tokens(completion("red"), ("r", -1), ("ed", -2), ("", -4)),
        with_tokens(completion("red", reasoning="Hm"), ("r", -1), ("ed", -2), ("", -4)),
        with_tokens(completion("red</think>\nred"), ("red", -8), ("</think>", -8), ("\n", -8), ("red", -3), ("", -4)),
        with_tokens(completion("red", reasoning="Hm"), ("Hm", -8), ("</", -8), ("think>", -8), (" red", -3), ("", -4)),
        with_tokens(completion("red", reasoning="Is it red?"), ("Is it red?", -8), ("", -8), ("red", -3), ("", -4)),
        with_tokens(completion("red\nSo"), ("red", -3), ("\n", -4), ("So", -8)),
        with_tokens(completion("red<|im_end|>So"), ("red", -3), ("<|im_end|>", -4), ("So", -8)),
    ],
)
def test_the_log_probability_is_of_the_answer_and_its_end(body):
    assert read(body, logprob=True, stop=("\n",)).logprob == -7


@pytest.mark.parametrize(
    "body",
    [
        completion("red"),
        with_tokens(completion("red")),
        with_tokens(completion("red"), ("red", None)),
        with_tokens(completion("red", reasoning="Hm"), ("Hm", -8)),
    ],
)
def test_missing_log_probabilities_are_not_read_as_certainty(body):
    assert read(body, logprob=True).kind == "unsupported"
    assert read(body).text == "red"


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (403, "gpt requires moderation on OpenAI. Your input was flagged for violence", "refused"),
        (400, "The response was filtered due to the prompt triggering Azure's content management policy", "refused"),
        (400, "Your request was rejected by the safety system.", "refused"),
        (400, "Output blocked by content filtering policy", "refused"),
        (400, "The decoder prompt (length 9000) is longer than the maximum model length of 4096.", "context"),
        (400, "request (6009 tokens) exceeds the available context size (4096 tokens), try increasing it", "context"),
        (500, "Context size has been exceeded.", "context"),
        (400, "The input token count (9) exceeds the maximum number of tokens allowed (8).", "context"),
        (400, "prompt is too long: 9 tokens > 8 maximum", "context"),
        (429, "Request too large for gpt in organization o on tokens per min (TPM)", "context"),
        (429, "Too many tokens, please wait before trying again.", "unavailable"),
        (400, "Unknown parameter: 'moderation'.", "rejected"),
        (529, "Overloaded", "unavailable"),
        (503, "Loading model", "unavailable"),
        (403, "You are not allowed to request logprobs from this model", "unsupported"),
        (400, "Logprobs is not enabled for this model", "unsupported"),
        (400, "At most 1 image(s) may be provided in one prompt.", "unsupported"),
        (500, "this model only supports one image while more than one image requested", "unsupported"),
        (500, "image input is not supported - hint: you may need to provide the mmproj", "unsupported"),
        (404, "No endpoints found that support image input", "unsupported"),
        (400, "Could not finish the message because max_tokens or model output limit was reached.", "malformed"),
    ],
)
def test_an_error_of_one_request_keeps_the_services_words(status, message, kind):
    failure = read_error(status, json.dumps(error(message)), "m")
    assert (failure.kind, failure.final) == (kind, kind == "refused")
    assert message in failure.message


@pytest.mark.parametrize(
    ("status", "message", "more", "remedy"),
    [
        (400, "API key not valid. Please pass a valid API key.", {}, "api_key_env"),
        (401, "Incorrect API key provided", {}, "api_key_env"),
        (400, "Your credit balance is too low to access the Anthropic API.", {}, "credit"),
        (429, "You exceeded your current quota", {"details": [{"quotaId": "RequestsPerDayPerProject"}]}, "credit"),
        (403, "Your organization must be verified to use the model", {}, "account"),
        (403, "Your resource has been temporarily blocked: it may violate our content policy", {}, "account"),
        (403, "Your account has been flagged", {}, "denies access"),
        (403, "The request could not be satisfied. Request blocked.", {}, "denies access"),
        (400, "x/y is not a valid model ID", {}, "model's name"),
        (400, "Invalid model: x", {}, "model's name"),
        (400, "Model o4-mini is enabled only for api versions 2024-12-01-preview and later", {}, "api_version"),
    ],
)
def test_an_error_of_every_request_stops_with_the_services_words_and_the_remedy(status, message, more, remedy):
    with pytest.raises(UserError, match=remedy) as raised:
        read_error(status, json.dumps([error(message, **more)]), "m")
    assert message in str(raised.value)


def test_the_part_of_a_key_that_a_service_quotes_is_left_out():
    with pytest.raises(UserError) as raised:
        read_error(401, json.dumps(error("Incorrect API key provided: sk-abcd****wxyz.")), "m")
    assert "wxyz" not in str(raised.value)


def test_input_that_an_error_echoes_decides_nothing():
    body = {"detail": [{"loc": ["body", "messages"], "msg": "Bad role", "input": "my credit balance is too long"}]}
    assert read_error(422, json.dumps(body), "m").kind == "rejected"


@pytest.mark.parametrize(
    ("body", "parameter"),
    [
        ([error('Invalid JSON payload received. Unknown name "seed": Cannot find field.')], "seed"),
        ({"message": {"detail": [{"loc": ["body", "seed"], "msg": "Extra inputs are not permitted"}]}}, "seed"),
        (error("`temperature` is deprecated for this model."), "temperature"),
        (error("Unsupported value: 'temperature' does not support 0.0 with this model."), "temperature"),
        (error("Provider returned error", metadata={"raw": json.dumps(error("Unknown parameter: 'seed'"))}), "seed"),
        (error("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."), "max_tokens"),
        (error('"llava" does not support thinking'), "reasoning_effort"),
        (error("Reasoning is mandatory for this endpoint and cannot be disabled."), "reasoning_effort"),
        (error("max_tokens must be at most 4096"), None),
        (error("Invalid image"), None),
    ],
)
def test_the_rejected_parameter_is_found_in_each_wording(body, parameter):
    failure = read_error(400, json.dumps(body), "m")
    assert rejected_parameter(failure, {"max_tokens", "temperature", "seed", "reasoning_effort"}) == parameter
    assert rejected_parameter(Failure("context", failure.message), {"seed"}) is None
