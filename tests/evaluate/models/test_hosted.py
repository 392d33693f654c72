import base64
import io
import pickle

import pytest
from PIL import Image

from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.models import HostedModel, Request, Turn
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


def test_a_reasoning_model_gets_no_temperature_and_room_to_think():
    body = asked((200, completion("hi")), reasoning_tokens=100)[1].bodies[0]
    assert body["max_completion_tokens"] == 132
    assert not {"temperature", "max_tokens"} & set(body)
