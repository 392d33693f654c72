import base64
import email.utils
import io
import pickle
import threading
import time
from types import SimpleNamespace

import pytest
from PIL import Image

from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.models import HostedModel, Request, Turn, endpoint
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


def test_a_dropped_connection_and_a_time_out_are_retried(monkeypatch):
    waits, arrived = [], threading.Event()
    monkeypatch.setattr(
        endpoint, "time", SimpleNamespace(sleep=waits.append, perf_counter=time.perf_counter, time=time.time)
    )
    later = email.utils.formatdate(time.time() + 100)
    turns = [lambda: (None, None), lambda: (arrived.wait(3) or None, None), lambda: (429, {}, ("Retry-After", later))]
    with Endpoint(lambda _: turns.pop(0)() if turns else (200, completion("hi"))) as server:
        (reply,) = HostedModel(name="m", base_url=server.url, timeout=1).complete([HELLO])
    assert (reply.text, len(waits)) == ("hi", 3)
    assert waits[0] < 1
    assert 60 < waits[2] <= 100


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
