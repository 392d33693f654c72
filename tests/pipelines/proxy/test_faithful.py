"""The experience edits the user's last words and adds its own text. All else arrives as it was sent, both ways."""

import copy
import json
import random

import openai
import pytest

from optimize.strategies.direct import Direct
from tests.pipelines.proxy.servers import PROMPT, REWRITING, always, asking, chunk, photo, text_of, user
from tests.pipelines.proxy.test_declining import DECLINING
from tests.scripted import completion

pytestmark = pytest.mark.slow

DIRECT = Direct(prompt=PROMPT)
TEXTS = ["Before:", " padded\n", "<answer>1</answer>", "{instruction}", "é 那个", "<image>"]
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def conversation(chance):
    """Messages that end in a user's words about a photo, and the part that holds those words."""

    def some(**options):
        return {name: value for name, value in options.items() if chance.random() < 0.3}

    def text():
        return {"type": "text", "text": chance.choice(TEXTS), **some(cache_control={"type": "ephemeral"})}

    def image():
        url = chance.choice([photo(1), photo(2, kind="WEBP"), photo(3, (1500, 9)), "https://photos.example/a.jpg"])
        return {"type": "image_url", "image_url": {"url": url, **some(detail=chance.choice(["low", "high", "auto"]))}}

    def parts():
        audio = {"type": "input_audio", "input_audio": {"data": "AA==", "format": "wav"}}
        return [chance.choice([text, text, image, image, lambda: audio])() for _ in range(chance.randrange(1, 5))]

    kinds = [
        lambda: [{"role": chance.choice(["system", "developer"]), "content": chance.choice(["Be kind.", [text()]])}],
        lambda: [{"role": "user", "content": chance.choice([parts(), "hello"]), **some(name="ann")}],
        lambda: [{"role": "assistant", "content": chance.choice(TEXTS), **some(reasoning_content="Hm.")}],
        lambda: [
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "content": "4", "tool_call_id": "c1"},
        ],
    ]
    messages = [one for _ in range(chance.randrange(5)) for one in chance.choice(kinds)()]
    words, after = text() | {"text": "any better?"}, [image() for _ in range(chance.randrange(2))]
    messages.append({"role": "user", "content": [*parts(), words, *after], **some(name="bo")})
    return [*messages, *[{"role": "user", "content": [image()]}] * (not after)], words


def test_any_conversation_arrives_with_only_its_last_words_changed(serve, upstream):
    upstream.respond, proxy = always("red"), serve(DIRECT)
    for seed in range(150):
        messages, words = conversation(random.Random(seed))
        assert proxy.post({"model": "m", "messages": messages}).headers["x-visual-o1"] == "applied"
        words["text"] = "Q: any better?"
        assert upstream.bodies.pop()["messages"] == messages, seed


def test_what_says_how_to_treat_a_request_is_on_every_call_and_no_key_is(serve, upstream):
    treatment = {"store": False, "provider": {"zdr": True}, "cache_salt": "s", "chat_template_kwargs": {"a": 1}}
    shape = {"max_tokens": -1, "top_p": 0.5, "tools": TOOLS, "response_format": {"type": "json_object"}}
    headers = {"traceparent": "00-1", "anthropic-beta": "b", "x-mine": "1"}
    others = {
        "x-api-key": "secret",
        "cookie": "secret",
        "connection": "x-hop",
        "x-hop": "secret",
        "idempotency-key": "k",
    }
    body = asking(**treatment, **shape)
    body["messages"][0]["content"][1]["image_url"]["detail"] = "low"
    serve().post(body, headers=headers | others)
    rewriting, answering = upstream.bodies
    assert treatment.items() <= rewriting.items()
    assert (rewriting.keys() & shape.keys(), rewriting["max_tokens"] > 0) == ({"max_tokens"}, True)
    assert all(answering[name] == value for name, value in (treatment | shape).items())
    assert all('"detail": "low"' in json.dumps(one) for one in upstream.bodies)
    assert all(headers.items() <= seen.items() and "secret" not in seen.values() for seen in upstream.headers)
    assert len({seen["idempotency-key"] for seen in upstream.headers}) == 2


@pytest.mark.parametrize("strategy", [DIRECT, REWRITING, DECLINING])
@pytest.mark.parametrize(
    "said",
    [
        "<answer>42</answer>",
        "Was <s>$20</s>",
        "The slide lists <eos> and <pad> as tokens.",
        '{"html": "<reasoning>blurred</reasoning>"}',
        "    indented\n    text\n",
        "<think>Hm.</think>red",
    ],
)
def test_the_reply_reaches_the_application_as_it_came(serve, upstream, strategy, said):
    upstream.respond, proxy = always(said, probability=0.99), serve(strategy)
    assert proxy.create(asking()).choices[0].message.content == said
    assert text_of(proxy.create(asking(stream=True))) == said


@pytest.mark.parametrize("strategy", [REWRITING, DECLINING])
@pytest.mark.parametrize("message", [{"tool_calls": [CALL]}, {"refusal": "No."}])
def test_a_call_of_a_tool_or_a_refusal_comes_back_untouched(serve, upstream, strategy, message):
    reply = completion(None, "tool_calls", **message)
    upstream.respond = lambda body: (200, reply if "tools" in body else completion("clear"))
    response = serve(strategy).post(asking(tools=TOOLS))
    assert (response.headers["x-visual-o1"], response.json()["choices"]) == ("applied", reply["choices"])


@pytest.mark.parametrize("strategy", [DIRECT, None])
def test_a_stream_that_just_stops_ends_in_an_error(serve, upstream, strategy):
    upstream.respond = lambda _: (200, iter([chunk("The dose is 1")]))
    with pytest.raises(openai.APIError, match="broke off"):
        list(serve(strategy).create(asking(stream=True)))


def test_other_routes_are_relayed(serve, upstream):
    upstream.respond = lambda _: (200, {"data": [{"embedding": [0.5]}]}, ("x-own", "1"))
    proxy, sent = serve(), b'{"input":  "a"}'
    response = proxy.http.post(f"{proxy.url}/embeddings?a=1", content=sent)
    assert (response.json()["data"], response.headers["x-own"]) == ([{"embedding": [0.5]}], "1")
    assert (upstream.paths, upstream.sent) == (["/v1/embeddings?a=1"], [sent])
    assert (proxy.http.post(f"{proxy.url}/%2e%2e/admin", content=sent).status_code, len(upstream.paths)) == (404, 1)


def in_json(*tokens):
    reply = completion("".join(text for text, _ in tokens))
    reply["choices"][0]["logprobs"] = {"content": [{"token": text, "logprob": value} for text, value in tokens]}
    return lambda _: (200, reply)


def test_in_json_the_confidence_is_that_of_the_answers_own_tokens(serve, upstream):
    proxy, tokens = serve(DECLINING), [('{"', -3), ('why": "', -2), ("it is", -4), ('", "colour": "', -1)]
    tokens[1] = ('reason": "', -2)
    upstream.respond = in_json(*tokens, ("red", -0.1), ('"}', -1))
    assert json.loads(proxy.create(asking()).choices[0].message.content)["colour"] == "red"
    upstream.respond = in_json(*tokens, ("red", -3), ('"}', 0))
    for colour, fits in (({"type": "string"}, True), ({"type": "string", "enum": ["red"]}, False)):
        schema = {"name": "a", "schema": {"type": "object", "properties": {"colour": colour}}}
        message = (
            proxy.create(asking(response_format={"type": "json_schema", "json_schema": schema})).choices[0].message
        )
        declined = json.dumps({"reason": "it is", "colour": "Which one?"})
        assert (message.content, message.refusal) == ((declined, None) if fits else (None, declined))


INPUT = [
    {"type": "reasoning", "id": "rs_1", "summary": []},
    {
        "role": "user",
        "content": [
            {"type": "input_text", "text": "thingy 3, shade"},
            {"type": "input_image", "image_url": photo(), "detail": "low"},
        ],
    },
]


def response_of(text):
    message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    output = [message | {"content": [{"type": "output_text", "text": text, "annotations": []}]}]
    return {"id": "resp_1", "output": output, "usage": {"input_tokens": 5, "output_tokens": 1, "total_tokens": 6}}


def test_a_request_for_a_response_goes_to_that_route_with_its_last_words_changed(serve, upstream):
    chat, proxy = upstream.respond, serve()
    upstream.respond = lambda body: (200, response_of(" as it came")) if "input" in body else chat(body)
    body = {"model": "m", "input": INPUT, "instructions": "Be kind.", "store": False}
    body["metadata"] = {"site": "north"}
    response = proxy.client().responses.create(**body)
    assert (response.id, response.output_text, response.usage.total_tokens) == ("resp_1", " as it came", 6 + 9)
    expected = copy.deepcopy(body) | {"temperature": 0}
    expected["input"][1]["content"][0]["text"] = "Q: What colour is item 3?"
    assert (upstream.paths, upstream.bodies[1]) == (["/v1/chat/completions", "/v1/responses"], expected)
    assert upstream.bodies[0]["store"] is False
    assert "metadata" not in upstream.bodies[0]

    events = [
        {"type": "response.output_text.delta", "delta": "a"},
        {"type": "response.completed", "response": response_of("a")},
    ]
    upstream.respond = lambda body: (200, iter(events)) if "input" in body else chat(body)
    first, last = proxy.client().responses.create(**body, stream=True)
    assert (first.delta, last.response.usage.total_tokens) == ("a", 6 + 9)


def test_a_response_keeps_the_clients_temperature_and_goes_without_ours_where_that_is_refused(serve, upstream):
    chat, client = upstream.respond, serve().client()

    def respond(body):
        if "input" in body and body.get("temperature") == 0:
            return 400, {"error": {"message": "Unsupported parameter: 'temperature'.", "param": "temperature"}}
        return (200, response_of(f"at {body.get('temperature')}")) if "input" in body else chat(body)

    upstream.respond = respond
    assert client.responses.create(model="m", input=INPUT, temperature=0.7).output_text == "at 0.7"
    assert client.responses.create(model="m", input=INPUT).output_text == "at None"


@pytest.mark.parametrize(("strategy", "answer"), [(REWRITING, "colour3"), (DECLINING, "Which one?"), (None, "yes")])
def test_an_endpoint_without_that_route_answers_by_a_chat_completion(serve, upstream, strategy, answer):
    chat, client = upstream.respond, serve(strategy).client()
    upstream.respond = lambda body: (404, {}) if "input" in body else chat(body)
    assert client.responses.create(model="m", input=INPUT).output_text == answer
    with client.responses.stream(model="m", input=INPUT) as stream:
        assert "".join(one.delta for one in stream if one.type == "response.output_text.delta") == answer
        assert stream.get_final_response().output_text == answer


def test_a_photo_is_scaled_only_if_the_size_is_given(serve, upstream):
    large = photo(1, (2000, 100))
    for keys in ([], ["student.image_size=100"]):
        serve(DIRECT, *keys).post({"messages": [user("hue", large)]})
    assert [large in json.dumps(body) for body in upstream.bodies] == [True, False]
