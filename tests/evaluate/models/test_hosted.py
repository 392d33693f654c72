import base64
import io
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import openai
import pytest
from PIL import Image

from evaluate.data.images import Picture, as_png
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.messages import Block
from evaluate.models import HostedModel, Request, Turn, endpoint
from evaluate.models.protocol import Usage
from evaluate.tasks.synthesis import Generator
from tests.scripted import Endpoint, completion

HELLO = Request((Turn("user", "hello"),))


def asked(*responses, request=HELLO, **options):
    queue = list(responses)
    with Endpoint(lambda _: queue.pop(0) if len(queue) > 1 else queue[0]) as server:
        (result,) = HostedModel(name="m", base_url=server.url, **{"retries": 0, **options}).complete([request])
    return result, server


def test_an_image_is_sent_scaled_and_without_its_exif_data():
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x010F] = "a camera's maker"
    Image.new("RGB", (400, 200)).save(file, "JPEG", exif=exif)
    request = Request((Turn("user", "what", (Picture.of(file.getvalue()),)),))
    reply, server = asked((200, completion(" red\n")), request=request, image_size=100)
    image, text = server.bodies[0]["messages"][0]["content"]
    sent = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2])))
    assert (sent.size, dict(sent.getexif()), text["text"]) == ((100, 50), {}, "what")
    assert (reply.text, reply.usage.prompt_tokens) == ("red", 7)


def test_openais_key_goes_elsewhere_only_when_named(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    assert "sk-secret" not in asked((200, completion("hi")))[1].keys[0]
    assert "sk-secret" in asked((200, completion("hi")), api_key_env="OPENAI_API_KEY")[1].keys[0]


def test_a_used_model_pickles_without_its_key(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    with Endpoint(lambda _: (200, completion("hi"))) as server:
        model = HostedModel(name="m", base_url=server.url, api_key_env="MY_KEY")
        model.complete([HELLO])
    assert b"sk-secret" not in pickle.dumps(model)


def test_a_rate_limit_is_retried():
    reply, server = asked(
        (429, {}, ("Retry-After", 0)), (503, {}, ("Retry-After", 0)), (200, completion("hi")), retries=2
    )
    assert (reply.text, len(server.bodies)) == ("hi", 3)


@pytest.mark.parametrize(
    ("response", "kind"),
    [
        ((200, "<html>Sign in</html>"), "unavailable"),
        ((200, {"choices": None, "usage": {"prompt_tokens": 5}}), "malformed"),
        ((200, completion(None, refusal="No.")), "refused"),
        ((200, completion("Some", "content_filter")), "refused"),
        ((200, completion("", "length")), "malformed"),
        ((400, {"error": {"code": "context_length_exceeded"}}), "context"),
        ((400, {"error": {"message": "bad image"}}), "rejected"),
        ((500, {}), "unavailable"),
    ],
)
def test_what_is_no_answer_is_a_typed_failure(response, kind):
    assert asked(response)[0].kind == kind


@pytest.mark.parametrize(
    ("response", "remedy"),
    [
        ((401, {}), "api_key_env"),
        ((404, {}), "model's name"),
        ((429, {"error": {"code": "insufficient_quota"}}), "credit"),
    ],
)
def test_what_would_fail_every_request_stops_with_the_remedy(response, remedy):
    with pytest.raises(UserError, match=remedy):
        asked(response, retries=3)


def test_a_thinking_model_stays_greedy_and_bounded():
    body = asked((200, completion("hi")), reasoning_tokens=100)[1].bodies[0]
    assert (body["max_tokens"], body["temperature"]) == (132, 0)


@pytest.fixture
def waits(monkeypatch):
    """Those of the `openai` client, which do not pass."""
    found = []
    monkeypatch.setattr("openai._base_client.time", SimpleNamespace(sleep=found.append, time=time.time))
    return found


def test_a_dropped_connection_a_time_out_and_an_error_under_status_200_are_retried(waits):
    never, broken = threading.Event(), (200, completion("re", "error"))
    turns = [lambda: (None, None), lambda: (never.wait(2) or None, None), lambda: broken]
    with Endpoint(lambda _: turns.pop(0)() if turns else (200, completion("hi"))) as server:
        (reply,) = HostedModel(name="m", base_url=server.url, timeout=0.5).complete([HELLO])
    assert (reply.text, len(waits)) == ("hi", 3)


def test_what_cannot_heal_is_not_retried(waits):
    assert asked((500, {"error": "Context size has been exceeded."}), retries=3)[0].kind == "context"
    with pytest.raises(UserError, match="credit"):
        asked((429, {"error": {"code": "insufficient_quota"}}), retries=3)
    assert waits == []


def test_a_reply_is_cut_at_its_stop_without_the_servers_help():
    reply, server = asked((200, completion("one\ntwo", "length")), request=Request(HELLO.turns, stop=("\n",)))
    assert (reply.text, reply.finish, "stop" in server.bodies[0]) == ("one", "stop", False)


def test_azure_gets_the_deployment_the_version_and_its_own_header(monkeypatch):
    monkeypatch.setenv("AZURE_KEY", "sk-secret")
    with Endpoint(lambda _: (200, completion("hi"))) as server:
        address = server.url.removesuffix("/v1")
        HostedModel(name="mine", base_url=address, api_version="2024-10-21", api_key_env="AZURE_KEY").complete([HELLO])
    assert server.paths == ["/openai/deployments/mine/chat/completions?api-version=2024-10-21"]
    assert server.keys == ["sk-secret"]


def test_a_key_that_a_server_quotes_is_not_repeated(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    for response in ((400, {"error": "bad sk-very-secret"}), (200, "<html>sk-very-secret</html>")):
        assert "[key]" in asked(response, api_key_env="MY_KEY")[0].message


def rejecting(*names):
    def respond(body):
        if name := next((name for name in names if name in body), None):
            return 400, {"error": {"message": f"Unsupported parameter: '{name}' is not supported with this model."}}
        return 200, completion("hi")

    return respond


def test_rejected_parameters_are_left_out_from_then_on_and_said_once(caplog):
    sampled = [replace(HELLO, temperature=0.7, seed=seed) for seed in range(8)]
    with Endpoint(rejecting("max_tokens", "temperature", "top_k")) as server:
        model = HostedModel(name="any", base_url=server.url, extra_body={"top_k": 1, "top_p": 0.5})
        identity = model.info().identity
        assert {reply.text for reply in model.complete(sampled)} == {"hi"}
        server.bodies.clear()
        pickle.loads(pickle.dumps(model)).complete(sampled[:1])
    (body,) = server.bodies
    assert body.keys() - {"model", "messages"} == {"max_completion_tokens", "seed", "top_p"}
    assert (body["max_completion_tokens"], model.info().tariff.reasoning_tokens) == (32 + 4096, 4096)
    assert [caplog.text.count(f"rejects {name}") for name in ("max_tokens", "temperature", "top_k")] == [1, 1, 1]
    assert model.info().identity == identity
    assert model == HostedModel(**model.model_dump())
    assert model.model_copy(update={"name": "other"}).info().tariff.reasoning_tokens == 0


def test_a_model_that_cannot_think_gets_no_room_for_it():
    refusal = (400, {"error": {"message": '"smolvlm" does not support thinking', "type": "invalid_request_error"}})
    reply, server = asked(refusal, (200, completion("It is", "length")), reasoning_effort="low")
    assert (reply.finish, server.bodies[1]["max_tokens"]) == ("length", 32)


def test_a_request_is_never_sent_without_a_limit():
    with Endpoint(rejecting("max_tokens", "max_completion_tokens")) as server:
        (failure,) = HostedModel(name="m", base_url=server.url).complete([HELLO])
    assert (failure.kind, len(server.bodies)) == ("rejected", 2)
    with pytest.raises(ValueError, match="leave out max_tokens"):
        HostedModel(name="m", extra_body={"max_tokens": 10**6})


def test_a_parameter_is_kept_when_leaving_it_out_did_not_help():
    responses = [(400, {"error": "Invalid text: what temperature is it"})] * 2 + [(200, completion("hi"))]
    with Endpoint(lambda _: responses.pop(0)) as server:
        model = HostedModel(name="m", base_url=server.url)
        assert model.complete([HELLO])[0].kind == "rejected"
        model.complete([HELLO])
    assert server.bodies[-1]["temperature"] == 0


def test_the_new_settings_are_sent_and_are_in_the_identity_only_when_set():
    released = {"kind": "openai", "name": "gpt-5", "base_url": endpoint.OPENAI, "image_size": 1024}
    assert HostedModel(name="gpt-5").info().identity == released | {"reasoning_tokens": 4096}
    settings = {"reasoning_effort": "none", "extra_body": {"top_k": 1}}
    assert HostedModel(name="gpt-5", **settings).info().identity == released | {"reasoning_tokens": 0, **settings}
    body = asked((200, completion("hi")), reasoning_effort="low", extra_body={"top_k": 1})[1].bodies[0]
    assert (body["reasoning_effort"], body["top_k"], body["max_tokens"]) == ("low", 1, 32 + 4096)


@pytest.mark.parametrize("settings", [{}, {"reasoning_tokens": 9}, {"reasoning_effort": "low", "api_version": "v"}])
def test_a_model_is_made_again_from_what_an_experience_stores(settings):
    model = HostedModel(name="m", base_url="http://localhost:1", **settings)
    assert HostedModel.from_identity(model.info().identity | model.info().connection) == model


def test_a_wait_for_a_rate_limit_is_as_long_as_the_body_asks_and_is_shown(waits, caplog):
    limited = (429, [{"error": {"message": "Slow down", "details": [{"retryDelay": "41s"}]}}])
    assert asked(limited, limited, (200, completion("hi")), retries=2)[0].text == "hi"
    assert waits == [41, 41]
    assert caplog.text.count("at its rate limit") == 1


def test_requests_go_side_by_side_and_all_callers_together_stay_within_the_concurrency():
    full, lock, in_flight, seen = threading.Barrier(3), threading.Lock(), set(), []

    def respond(body):
        text = body["messages"][0]["content"]
        with lock:
            in_flight.add(text)
            seen.append(len(in_flight))
        full.wait(20)
        time.sleep(0.05)  # for a fourth to arrive, if one can
        with lock:
            in_flight.remove(text)
        return 200, completion(text)

    def ask(texts):
        return [reply.text for reply in model.complete([Request((Turn("user", text),)) for text in texts])]

    with Endpoint(respond) as server, ThreadPoolExecutor(3) as callers:
        model = HostedModel(name="m", base_url=server.url, concurrency=3, retries=0)
        assert ask("xyz") == list("xyz")
        assert list(callers.map(ask, ["abc", "def", "ghi"])) == [list("abc"), list("def"), list("ghi")]
    assert max(seen) == 3


@pytest.mark.parametrize(("context", "images", "fits"), [(4096, 1, True), (4096, 6, False), (8192, 6, True)])
def test_a_reply_to_a_prompt_that_ollama_has_shortened_is_a_failure(context, images, fits):
    request = Request((Turn("user", "hello", (Picture.of(Image.new("RGB", (8, 8))),) * images),))
    with Endpoint(lambda _: (200, completion("hi") | {"system_fingerprint": "fp_ollama"})) as server:
        server.pages["/api/ps"] = {"models": [{"name": "m:latest", "context_length": context}]}
        (result,) = HostedModel(name="m", base_url=server.url).complete([request])
    assert getattr(result, "kind", "reply") == ("reply" if fits else "context")


def test_log_probabilities_that_have_never_been_other_than_0_are_none():
    replies = [completion("red", probability=one) for one in (1, 0.5, 1)]
    with Endpoint(lambda _: (200, replies.pop(0))) as server:
        model = HostedModel(name="m", base_url=server.url)
        first, _, last = (model.complete([replace(HELLO, logprob=True)])[0] for _ in range(3))
    assert (first.kind, last.logprob) == ("unsupported", 0)


def test_a_conversation_is_sent_in_its_order_and_a_plain_one_keeps_its_released_key():
    picture = Picture.of(Image.new("RGB", (8, 8)))
    ordered = Turn("user", blocks=[Block("Before:"), Block(image=picture), Block("Now?")], extra={"name": "ann"})
    first, second = asked((200, completion("hi")), request=Request((Turn("user", "", (picture,)), ordered)))[1].bodies[
        0
    ]["messages"]
    assert [[part["type"] for part in one["content"]] for one in (first, second)] == [
        ["image_url"],
        ["text", "image_url", "text"],
    ]
    plain = Turn("user", ordered.text, ordered.images)
    released = digest([[("user", "Before:\nNow?", [picture.digest])], 32, None, (), "", (), False])
    assert (second["name"], Request((plain,)).key) == ("ann", released)
    assert Request((replace(ordered, extra={}),)).key not in (released, Request((ordered,)).key)


def test_a_users_own_client_is_used_with_its_address_and_key():
    with Endpoint(lambda _: (200, completion("hi"))) as server:
        address, model = server.url.removesuffix("/v1"), HostedModel(name="mine")
        model.use_client(openai.AzureOpenAI(azure_endpoint=address, api_key="theirs", api_version="v9"))
        assert model.complete([HELLO])[0].text == "hi"
    assert (server.paths, server.keys) == (["/openai/deployments/mine/chat/completions?api-version=v9"], ["theirs"])
    assert model.url == address


@pytest.mark.parametrize(
    ("path", "version", "used"),
    [
        ("", None, "/openai/v1/"),
        ("/openai/v1/", "2025-04-01-preview", "/openai/v1/"),
        ("/openai/deployments/mine", "2025-04-01-preview", "/openai/"),
    ],
)
def test_each_form_of_azures_address_is_understood(path, version, used):
    resource = "https://r.openai.azure.com"
    client = HostedModel(name="mine", base_url=resource + path, api_version=version).client()  # which sends nothing
    assert str(client.base_url) == resource + used


def test_the_generator_goes_on_without_response_format_and_counts_its_tokens(tmp_path):
    drawn = {"data": [{"b64_json": base64.b64encode(as_png(Image.new("RGB", (8, 8)))).decode()}]}
    responses = [
        (400, {"error": {"message": "Unknown parameter: 'response_format'."}}),
        (200, drawn | {"usage": {"input_tokens": 9, "output_tokens": 272}}),
        (400, {"error": {"code": "moderation_blocked", "message": "Your request was rejected."}}),
        (200, {"error": {"code": 502, "message": "Provider down"}}),
    ]
    with Endpoint(lambda _: responses.pop(0)) as server:
        generator = Generator(name="mine", base_url=server.url, folder=tmp_path, retries=0)
        reply, flagged, broken = (generator.complete([HELLO])[0] for _ in range(3))
    assert (Picture.of(reply.text).size, reply.usage.completion_tokens) == ((8, 8), 272)
    assert (flagged.kind, broken.kind) == ("refused", "unavailable")
    assert ["response_format" in body for body in server.bodies] == [True, False, False, False]


def test_cached_and_cache_writing_tokens_have_their_own_prices_and_the_dearest_is_reserved():
    details = {"cached_tokens": 600, "cache_write_tokens": 400}
    usage = {"prompt_tokens": 1000, "completion_tokens": 0, "prompt_tokens_details": details}
    with Endpoint(lambda _: (200, completion("red") | {"usage": usage})) as server:
        model = HostedModel(name="m", base_url=server.url, prompt_price=1e6, completion_price=0, cached_price=1e5)
        (reply,) = model.complete([Request((Turn("user", "Colour?"),))])
    tariff = model.info().tariff
    assert (tariff.money(reply.usage), tariff.most_money(Usage(1000))) == (60 + 500, 1250)


def test_a_rate_limit_that_names_no_wait_is_outlasted_for_more_than_a_minute(monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    with Endpoint(lambda _: (429, {"error": "slow down"}) if sum(waits) < 61 else (200, completion("red"))) as server:
        (reply,) = HostedModel(name="m", base_url=server.url).complete([Request((Turn("user", "Colour?"),))])
    assert reply.text == "red"
