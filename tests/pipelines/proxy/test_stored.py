"""Requests to /v1/responses that rest on what the endpoint has stored."""

import json

import pytest

from optimize.strategies.composed import Composed
from optimize.strategies.direct import Direct
from optimize.strategies.parts.declining import Decliner
from tests.pipelines.proxy.servers import PROMPT, REWRITING, photo

DECLINING = Composed(prompt=PROMPT, parts=(Decliner(threshold=0.5, right={"#log-odds": 1.0}),))
PHOTO = {"type": "input_image", "image_url": photo(), "detail": "auto"}
ITEMS = "/v1/conversations/conv_1/items"


def asking(text, *parts):
    return [{"role": "user", "content": [*parts, {"type": "input_text", "text": text}]}]


@pytest.fixture
def service(upstream):
    """It is unsure of whatever is "hard", and refuses an id that is not its own."""

    def respond(body):
        if "items" in body:
            return 200, {}
        if not body.get("previous_response_id", "resp_").startswith("resp_"):
            return 400, {"error": {"message": "Previous response not found."}}
        logprob = -1.6 if "hard" in json.dumps(body["input"][-1]) else -0.01
        text = {"type": "output_text", "text": "red", "logprobs": [{"token": "red", "logprob": logprob}]}
        message = {"type": "message", "role": "assistant", "content": [text]}
        return 200, {"id": f"resp_{len(upstream.bodies)}", "output": [message], "usage": {}}

    upstream.respond = respond
    return upstream


def post(proxy, **body):
    return proxy.http.post(f"{proxy.url}/responses", json={"model": "m", **body}).json()


def said(response):
    return response["output"][0]["content"][0]["text"]


@pytest.mark.parametrize(
    "request_",
    [
        {"previous_response_id": "resp_0", "input": "a hard one"},
        {"conversation": "conv_1", "input": "a hard one"},
        {"input": asking("a hard one", {"type": "input_image", "file_id": "file_1"})},
    ],
)
def test_a_stored_photo_gets_the_experience_so_that_an_unsure_answer_is_withheld(serve, service, request_):
    assert said(post(serve(DECLINING), **request_)) == "Unanswerable"
    assert "Q: a hard one" in json.dumps(service.bodies[0]["input"])
    assert ("file_1" in json.dumps(service.bodies[0])) == ("file_1" in json.dumps(request_))


def test_a_follow_up_on_a_chat_without_photos_passes_through(serve, service):
    proxy = serve(Direct(prompt=PROMPT))
    for _ in range(2):
        post(proxy, previous_response_id=post(proxy, input="Hello")["id"], input="Go on")
    assert [body["input"] for body in service.bodies] == ["Hello", "Go on"] * 2


def test_a_declined_reply_has_an_id_of_its_own_and_a_follow_up_never_sees_the_withheld_answer(serve, service):
    proxy = serve(DECLINING)
    declined = post(proxy, input=asking("a hard one", PHOTO))
    assert declined["id"] != "resp_1"
    assert said(post(proxy, previous_response_id=declined["id"], input="an easy one")) == "red"
    asked, told, _ = service.bodies[-1]["input"]
    assert (asked["content"][0], told) == (PHOTO, {"role": "assistant", "content": "Unanswerable"})
    assert "previous_response_id" not in service.bodies[-1]


def test_a_conversation_gets_only_the_users_words_and_the_reply_that_the_user_got(serve, service):
    query = "?order=asc&limit=100&include[]=message.input_image.image_url"
    stored = {"data": [{"id": "msg_1", "type": "message", **asking("Look", PHOTO)[0]}], "has_more": False}
    service.pages = {ITEMS + query: stored, ITEMS + query.replace("[]", "%5B%5D"): stored}
    post(serve(DECLINING), conversation="conv_1", input="a hard one")
    answering, added = service.bodies
    assert "conversation" not in answering
    assert answering["input"][0]["content"][0] == PHOTO
    assert service.paths[-1] == ITEMS
    assert [item["content"] for item in added["items"]] == ["a hard one", "Unanswerable"]


def test_a_rewrite_sees_the_stored_photo_and_is_not_stored(serve, service):
    post(serve(REWRITING), previous_response_id="resp_0", input="the far one")
    assert [(body["previous_response_id"], body.get("store")) for body in service.bodies] == [
        ("resp_0", False),
        ("resp_0", None),
    ]
