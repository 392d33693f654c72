"""A student in the proxy's own process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from evaluate.models.batching import Batcher
from evaluate.models.protocol import Request, Turn
from optimize.experience import Experience
from pipelines.proxy.access import Access
from pipelines.proxy.app import Proxy
from pipelines.proxy.student import InProcess
from tests.commands import wait_until
from tests.pipelines.proxy.servers import REWRITING, asking, data_url, photo, proxy_of, running, save, text_of, user
from tests.scripted import world_student


@dataclass
class Held:
    """Its first batch lasts until `go_on`."""

    batches: list = field(default_factory=list)
    go_on: threading.Event = field(default_factory=threading.Event)

    def info(self):
        return world_student().info()

    def complete(self, requests):
        self.batches.append(requests)
        assert self.go_on.wait(30)
        if any("poison" in request.turns[-1].text for request in requests):
            raise RuntimeError("poison")
        return world_student().complete(requests)


def serving(model):
    return running(Proxy(InProcess(model, 500), REWRITING, Access(), None, 10**6, 64))


def test_waiting_requests_are_one_batch_and_one_that_raises_fails_alone(caplog):
    model = Held()
    with serving(model) as proxy, ThreadPoolExecutor(9) as clients:
        replies = [clients.submit(proxy.post, asking("thingy 0"))]
        wait_until(lambda: model.batches, 30)
        replies += [clients.submit(proxy.post, asking(f"thingy {number}")) for number in range(1, 8)]
        poisoned = clients.submit(proxy.post, asking("poison"))
        wait_until(lambda: len(proxy.proxy.student._batcher._queue) == 8, 30)
        model.go_on.set()
        texts = [one.result().json()["choices"][0]["message"]["content"] for one in replies]
        assert (texts, poisoned.result().status_code) == ([f"colour{number}" for number in range(8)], 503)
    assert len(model.batches[1]) >= 8
    assert "poison" not in caplog.text


def test_a_call_that_is_withdrawn_is_never_computed():
    model = Held()
    batcher = Batcher(model.complete, model.info(), 0)
    batcher.submit([Request((Turn("user", "first"),))])
    wait_until(lambda: model.batches, 30)
    withdrawn, kept = batcher.submit([Request((Turn("user", text),)) for text in "ab"])
    withdrawn.cancel()
    model.go_on.set()
    kept.result(30)
    assert [[request.turns[0].text for request in batch] for batch in model.batches] == [["first"], ["b"]]


def test_it_applies_the_parameters_that_it_can_and_refuses_what_it_cannot_do(workplace, upstream):
    Image.new("RGB", (8, 8)).save("private.png")
    Image.new("1", (8900, 8900)).save("huge.png")
    model, huge = world_student(), data_url(Path("huge.png").read_bytes())
    with serving(model) as proxy:
        proxy.create(asking(max_tokens=70, temperature=0.5, seed=4, stop="."))
        proxy.create({"model": "m", "messages": [user("hello"), {"role": "assistant", "content": "Good"}]})
        seen = [(one.max_tokens, one.temperature, one.seed, one.stop, one.start) for one in model.requests]
        assert seen == [(35, 0, 0, (), ""), (70, 0.5, 4, (".",), ""), (500, 0, 0, (), "Good")]
        addresses = [f"{upstream.url}/a.png", Path("private.png").absolute().as_uri(), "private.png"]
        for body, words in [
            *((asking(url=url), "never opens") for url in addresses),
            (asking(url=data_url(b"no image")), "unreadable"),
            (asking(url=photo(1, (500, 500), "JPEG")[:1003]), "unreadable"),
            ({"messages": [user("hue", *(huge + "=" * n for n in range(5)))]}, "pixels together"),
            (asking(tools=[{"type": "function"}], tool_choice="required"), "tool_choice"),
            (asking(response_format={"type": "json_object"}), "response_format"),
            ({"messages": [{"role": "system", "content": "hi"}]}, "no user turn"),
        ]:
            response = proxy.post(body)
            assert (response.status_code, words in response.json()["error"]["message"]) == (400, True)
        assert proxy.create(asking(tools=[{"type": "function"}], max_tokens=-1)).choices[0].message.content == "colour3"
        content = [{"type": "input_image", "image_url": photo()}, {"type": "input_text", "text": "thingy 4"}]
        response = proxy.client().responses.create(model="m", input=[{"role": "user", "content": content}])
    assert (response.output_text, model.requests[-1].images[0].size) == ("colour4", (8, 8))


def test_a_transformers_model_answers_as_it_does_in_python(workplace, tiny_model):
    keys = ["student=hf", f"student.name={tiny_model}", "student.precision=float32", "limits.reply_tokens=30"]
    Image.new("RGB", (8, 8), "red").save("red.png")
    body = asking("hue?", data_url(Path("red.png").read_bytes()), max_tokens=24)
    with running(proxy_of(save(REWRITING), *keys)) as proxy:
        reply, chunks = proxy.create(body), list(proxy.create(body, stream=True))
        expected = Experience.load("e.json").answer(None, body["messages"][0]["content"], proxy.proxy.student.model)
        too_long = proxy.post(asking(max_tokens=10**6)).json()["error"]
    assert reply.choices[0].message.content == text_of(chunks) == expected.steps[-1].text != ""
    assert reply.usage.completion_tokens == sum(step.usage.completion_tokens for step in expected.steps)
    assert too_long["code"] == "context_length_exceeded"
    assert sorted(file.name for file in Path().iterdir()) == ["e.json", "red.png"]
