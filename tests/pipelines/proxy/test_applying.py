"""What the endpoint is sent, and what the application gets back."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

import openai
import pytest
from PIL import Image, ImageFile

from optimize.strategies.direct import Direct, Plain
from optimize.strategies.empirical import Empirical
from optimize.strategies.parts.few_shot import Example, FewShotRewriter
from optimize.strategies.parts.gates import VaguenessGate
from optimize.strategies.reasoning import ChainOfThought
from tests.commands import hosted, read
from tests.pipelines.proxy.servers import (
    PROMPT,
    REWRITING,
    WORLD,
    always,
    asking,
    chunk,
    data_url,
    photo,
    text_of,
    user,
)
from tests.scripted import completion, guarded, texts_of

EXAMPLES = tuple(Example(instruction=f"thingy {n}, hue", clear=f"What colour is item {n}?") for n in range(3))
REWRITERS = (FewShotRewriter(examples=EXAMPLES[:2]), FewShotRewriter(examples=EXAMPLES, nearest=2))
GATE = VaguenessGate(weights={"#question": -1, "thingy": 0.5}, threshold=0)
GATED = guarded(prompt=PROMPT, rewriters=REWRITERS, combine="rewrite", screen=GATE)
VOTING = guarded(prompt=PROMPT, rewriters=REWRITERS, combine="confidence", sure=0.9)
DIRECT = Direct(prompt=PROMPT)
STEPS = {"X-Visual-O1-Steps": "true"}


class Afterwards(Plain):
    """A user's own strategy, which does something with the student's answer."""

    does: str
    max_calls: ClassVar[int] = 2

    async def answer(self, question, dialogue):
        text = await super().answer(question, dialogue)
        if self.does == "raises":
            raise ValueError(question.instruction)
        return text.upper() if self.does == "shouts" else text


def taken(upstream):
    bodies, upstream.bodies = upstream.bodies, []
    return {json.dumps(body, sort_keys=True) for body in bodies}


@pytest.mark.parametrize(
    ("strategy", "systems"),
    [
        (Empirical(prompt=PROMPT.model_copy(update={"system": "Its own."}), experience="Rewrite."), ["Shared."] * 5),
        (GATED, ["One.", "Another.", "", "", ""]),
        (VOTING, [""] * 5),
        (Afterwards(prompt=PROMPT.model_copy(update={"system": "Its own."}), does="shouts"), [""] * 5),
    ],
)
def test_it_sends_the_very_requests_that_evaluate_sends(command, serve, upstream, strategy, systems):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.radial_gradient("L").resize((1500, 300)).save("turned.jpg", exif=exif)
    earlier = [user("what is this", photo(3).replace("AAAA", "AA\nAA")), {"role": "assistant", "content": "Item 5."}]
    conversations = [
        [user(" thingy 1, shade\n", data_url(Path("turned.jpg").read_bytes()))],
        [user("What colour is item 2?", photo(1, kind="JPEG"), photo(2, kind="WEBP"))],
        [*earlier, {"role": "user", "content": "¿y thingy 5?"}],
        [*earlier, user("and thingy 6 {instruction}", photo(4))],
        [{"role": "user", "content": "thingy 7, hue"}, user("", photo(5))],
    ]
    logged = [
        [{"role": "system", "content": system}, *turns] if system else turns
        for system, turns in zip(systems, conversations, strict=True)
    ]
    Path("log.jsonl").write_text("\n".join(json.dumps({"messages": one, "answers": "x"}) for one in logged))
    proxy = serve(strategy, "student.image_size=1024")
    answers = [proxy.create({"model": "m", "messages": one}).choices[0].message.content for one in logged]
    sent = taken(upstream)
    command("evaluate", "experience=e.json", "data.path=log.jsonl", *hosted(upstream, "student"))
    assert sent == taken(upstream)
    assert answers == [row["prediction"] for row in read("out/predictions.jsonl")]


def test_the_applications_parameters_reach_the_answering_calls_alone(serve, upstream):
    own = {"max_completion_tokens": 300, "temperature": 0.7, "stop": ["."], "logprobs": False}
    body = asking(**own, seed=None)
    body["messages"][0]["content"][1]["image_url"]["detail"] = "low"
    reply = serve(VOTING).create(body, extra_headers=STEPS)
    assert (reply.choices[0].message.content, reply.choices[0].logprobs) == ("colour3", None)
    names = [step["name"] for step in reply.visual_o1["steps"]]
    assert names == ["answer", "rewrite", "rewrite", "answer"]
    for name, sent in zip(names, upstream.bodies, strict=True):
        parameters = {key: value for key, value in sent.items() if key not in ("model", "messages")}
        assert parameters == (own | {"logprobs": True} if name == "answer" else {"max_tokens": 23, "temperature": 0})
        assert '"detail": "low"' in json.dumps(sent)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (28, 8, 36)


@pytest.mark.parametrize("stream", [False, True])
def test_what_the_experience_cannot_add_to_passes_byte_for_byte(serve, upstream, stream):
    with_photo = user("thingy", photo())
    bodies = [
        {"messages": [user("no photo")]},
        {"messages": [with_photo, {"role": "assistant", "content": "It is"}]},
        {"messages": [with_photo, {"role": "tool", "content": "4"}]},
        {"messages": [user("", photo())]},
        {"messages": [{"role": "king", "content": 7}, with_photo]},
    ]
    answered = (
        'data: {"choices":  []}\r\n\r\n: ping\n\ndata: [DONE]' if stream else json.dumps(completion(" a"), indent=1)
    )
    upstream.respond = lambda _: (200, iter([answered[:9], answered[9:]]) if stream else answered)
    proxy = serve()
    for body in bodies:
        sent = json.dumps({"model": "another", "stream": stream} | body, indent=3).encode()
        response = proxy.http.post(f"{proxy.url}/chat/completions", content=sent)
        assert (upstream.sent, response.text, response.headers["x-visual-o1"]) == ([sent], answered, "passed")
        upstream.sent.clear()


def test_a_photo_that_needs_no_scaling_is_not_decoded(serve, upstream, monkeypatch):
    body, proxy = asking(url=photo(9, (640, 480), "JPEG")), serve()
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: 1 / 0)
    assert proxy.post(body).headers["x-visual-o1"] == "applied"


def test_the_last_call_is_streamed_as_it_comes_with_the_usage_of_all(serve, upstream):
    seen = threading.Event()

    def events():
        yield chunk(" Deep\u2028")
        assert seen.wait(30)
        yield from [chunk(" red"), chunk(finish="stop"), {"choices": [], "usage": completion("")["usage"]}]

    upstream.respond = lambda body: (200, events()) if body.get("stream") else WORLD(body)
    chunks = serve().create(asking(stream=True, stream_options={"include_usage": True}), extra_headers=STEPS)
    assert text_of([next(chunks)]) == " Deep\u2028"
    seen.set()
    _, last, counted = chunks
    assert [step["text"] for step in last.visual_o1["steps"]] == ["What colour is item 3?", " Deep\u2028 red"]
    assert (counted.usage.prompt_tokens, counted.usage.total_tokens) == (14, 18)
    assert "max_tokens" not in upstream.bodies[1]


def test_a_chosen_answer_is_streamed_once_it_is_known(serve, upstream):
    proxy = serve(VOTING)
    chunks = list(proxy.create(asking(stream=True)))
    assert (text_of(chunks), [one.choices[0].finish_reason for one in chunks]) == ("colour3", [None, "stop"])
    assert not any(body.get("stream") for body in upstream.bodies)
    with proxy.client().chat.completions.stream(**asking(stream_options={"include_usage": True})) as stream:
        assert stream.get_final_completion().usage.total_tokens == 36


def test_only_a_reply_that_the_strategy_hands_on_unread_is_streamed():
    strategies = [DIRECT, GATED, REWRITING, VOTING, Afterwards(prompt=PROMPT, does="shouts")]
    assert [one.answers_once for one in strategies] == [True, True, True, False, False]


def limited(body):
    limit = body.get("max_tokens", 100)
    return 200, completion("word " * min(limit, 40), "length" if limit < 40 else "stop")


def test_only_the_applications_own_limit_cuts_an_answer_off(serve, upstream):
    upstream.respond, proxy = limited, serve(DIRECT)

    def words(**parameters):
        upstream.bodies.clear()
        choice = proxy.create(asking(**parameters)).choices[0]
        return len(choice.message.content.split()), choice.finish_reason, [b.get("max_tokens") for b in upstream.bodies]

    assert words() == (40, "stop", [24, None])
    assert words(max_tokens=5) == (5, "length", [5])
    assert words(response_format={"type": "json_object"}) == (40, "stop", [None])


def test_an_answer_that_ignores_the_response_format_is_not_given(serve, upstream):
    upstream.respond = lambda body: (200, completion('{"a": 1}' if "response_format" in body else "Answer: red"))
    proxy = serve(ChainOfThought(prompt=PROMPT, wording="Think."))
    assert proxy.create(asking()).choices[0].message.content == "red"
    assert proxy.create(asking(response_format={"type": "json_object"})).choices[0].message.content == '{"a": 1}'


@pytest.mark.parametrize("stream", [False, True])
def test_when_a_step_fails_the_original_request_is_answered(serve, upstream, stream, caplog):
    proxy, body = serve(), asking("thingy SECRET", stream=stream)
    failures = [
        ("Rewrite", (500, {"error": {"message": "SECRET"}})),
        ("Rewrite", (200, "<html>SECRET</html>")),
        ("Rewrite", (401, {})),
        ("Q: ", (400, {"error": {"message": "SECRET is too long"}})),
    ]
    for start, failure in failures:
        upstream.respond = lambda sent, s=start, f=failure: f if texts_of(sent)[0][:7].startswith(s) else WORLD(sent)
        upstream.respond = _or_original(body, upstream.respond)
        response = proxy.post(body)
        assert (response.status_code, response.headers["x-visual-o1"], upstream.bodies[-1]) == (200, "fallback", body)
    assert len(caplog.records) == len(failures)
    assert "SECRET" not in caplog.text


def _or_original(original, respond):
    return lambda sent: always("as it came")(sent) if sent == original else respond(sent)


def test_a_strategy_that_raises_or_a_broken_photo_falls_back_and_is_billed(serve, upstream, caplog):
    upstream.respond = always("red")
    proxy = serve(Afterwards(prompt=PROMPT, does="raises"))
    reply = proxy.create(asking("SECRET"), extra_headers=STEPS)
    assert (reply.choices[0].message.content, reply.usage.total_tokens) == ("red", 18)
    assert [step["name"] for step in reply.visual_o1["steps"]] == ["answer", "original"]
    proxy = serve(REWRITING, "student.image_size=1024")
    half = asking(url=photo(1, (2000, 2000), "JPEG")[:4003])
    assert (proxy.post(half).headers["x-visual-o1"], upstream.bodies[2:]) == ("fallback", [half])
    assert "ValueError" in caplog.text
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_upstream_errors_keep_their_status_and_body(serve, upstream, stream):
    proxy = serve(DIRECT)
    for status, calls in [(400, 2), (401, 1), (404, 2), (429, 1), (503, 2)]:
        said = f'{{"error":  {{"message": "no {status}"}}}}'
        upstream.respond, upstream.bodies = lambda _, answer=(status, said, ("Retry-After", "7")): answer, []
        response = proxy.post(asking(stream=stream))
        assert (response.status_code, response.text, response.headers["retry-after"]) == (status, said, "7")
        assert len(upstream.bodies) == calls


def test_an_endpoint_that_breaks_off_or_is_down_is_an_error(serve, upstream):
    upstream.respond, proxy = lambda _: (200, iter([chunk("re"), None])), serve(DIRECT)
    with pytest.raises(openai.APIError, match="broke off"):
        list(proxy.create(asking(stream=True)))
    upstream.__exit__()
    response = proxy.post(asking())
    assert (response.status_code, response.json()["error"]["code"]) == (502, "upstream_unavailable")


def test_an_endpoint_that_never_answers_gives_504(serve, upstream):
    upstream.respond = lambda body: (upstream.wait_for_hang_up(), always("late")(body))[1]
    response = serve(DIRECT, "student.timeout=0.1").post(asking())
    assert (response.status_code, response.json()["error"]["code"]) == (504, "upstream_timeout")


def test_a_parameter_of_ours_that_is_rejected_is_left_out_and_the_applications_is_not(serve, upstream):
    refusal = {"error": {"message": "Unsupported parameter: 'temperature'"}}
    upstream.respond = lambda body: (400, refusal) if "temperature" in body else WORLD(body)
    proxy = serve()
    assert proxy.create(asking()).choices[0].message.content == "colour3"
    assert ["temperature" in body for body in upstream.bodies] == [True, False, False]
    assert proxy.post(asking(temperature=1)).json() == refusal


def test_64_clients_at_once_each_get_their_own_answer(serve, upstream):
    together = threading.Barrier(64, timeout=60)
    upstream.respond = lambda body: (together.wait(), WORLD(body))[1]
    proxy = serve()

    def answer(number):
        reply = proxy.create(asking(f"thingy {number}", photo(number), stream=number % 2 == 0))
        return reply.choices[0].message.content if number % 2 else text_of(reply)

    with ThreadPoolExecutor(64) as clients:
        assert list(clients.map(answer, range(64))) == [f"colour{number}" for number in range(64)]
