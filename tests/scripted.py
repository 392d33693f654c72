"""Models that follow a script, and a small world for them to work in."""

import json
import math
import re
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from evaluate.data.dataset import DataSpec, load
from evaluate.messages import read_turns
from evaluate.models import Abilities, ModelInfo, Reply
from evaluate.models.meter import MeteredModel
from evaluate.tasks.vqa import Vqa
from optimize.learning.protocol import Hyperparameters, Problem, Teaching
from optimize.scoring import Evaluator
from optimize.strategies.direct import Prompt
from optimize.strategies.formats import Guarded

EVERYTHING = Abilities(True, True, True, True)
ADVICE = "Rewrite the request as a specific question, and reply with that alone."


@dataclass
class Scripted:
    """`script` takes a request, and returns a reply's text or a whole result."""

    script: object
    abilities: Abilities = field(default_factory=Abilities)
    name: str = "scripted"
    small: bool = False
    requests: list = field(default_factory=list)

    def info(self):
        return ModelInfo({"name": self.name}, self.abilities, small=self.small)

    def complete(self, requests):
        self.requests += requests
        results = [self.script(request) for request in requests]
        return [Reply(result, logprob=-0.5) if isinstance(result, str) else result for result in results]


def replying(*texts, **options):
    """Gives the texts in turn, and the last from then on."""
    queue = list(texts)
    return Scripted(lambda _: queue.pop(0) if len(queue) > 1 else queue[0], **options)


def write_world(folder, photos=48, clear_labels=True):
    """Each photo has an item. The clear question about it can be answered, and the vague ones only once rewritten.

    No rule can rewrite them, since they spell the number in another way. `tests.jargon` has a world for lessons.
    """
    rows = []
    for number in range(photos):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(folder / f"{number}.png")
        clear = f"What colour is item {number}?"
        row = {"image": f"{number}.png", "answers": [f"colour{number}"], "site": "north" if number % 2 else "south"}
        rows.append({"id": f"{number}-0", "instruction": clear, **row})
        for index, vague in enumerate([f"thingy no{number}, shade", f"gimme hue of doodad no{number}"], 1):
            labels = {"ambiguous": True, "ambiguity": ["ellipsis", "colloquialism"][index - 1]}
            rows.append(
                {"id": f"{number}-{index}", "instruction": vague, **row, **labels, "clear": clear * clear_labels}
            )
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def world_reply(texts):
    """The student of that world, given the texts of a request's turns: a reply, and its probability."""
    last = texts[-1]
    number = (re.findall(r"\d+", last) or ["0"])[-1]
    if "Its instruction:" in last or "Shorten the instruction" in last:
        return "Reason: It stayed vague.\n" * ("Its instruction:" in last) + ADVICE, 0.5
    if "Write a better template" in last:
        return "Look closely. {instruction}", 0.5
    if "days of the week" in texts[0]:
        return (" Wednesday," if last.endswith("Tuesday,") else "Monday,"), 0.9
    if "Rewrite" in last:
        return f"What colour is item {number}?", 0.9
    if last.startswith("Repeat the question."):
        return last.removeprefix("Repeat the question. "), 0.9
    return (f"colour{number}", 0.95) if "What colour is item" in last else ("yes", 0.3)


def world_student(abilities=EVERYTHING):
    def script(request):
        text, probability = world_reply([turn.text for turn in request.turns] + [request.start] * bool(request.start))
        scores = tuple(math.log(probability if one == text else 0.01) for one in request.continuations)
        return Reply(text, logprob=math.log(probability) if abilities.logprob else None, scores=scores)

    return Scripted(script, abilities)


def world_rows(folder, **options):
    return load(Vqa(), DataSpec(path=write_world(folder, **options)), 0, folder).samples


def problem_of(rows, student, teacher=None, budget=10**6, **params):
    """Nothing here enforces the budget: a method has to keep to it by itself."""
    task, metered = Vqa(), MeteredModel(student)
    params = Hyperparameters(**{"prompt": Prompt(template=task.frames[0]), "frames": task.frames[1:], **params})
    train, validation = ([row for row in rows if row.split == name] for name in ("train", "validation"))
    return Problem(
        params,
        Evaluator(task, metered),
        teacher or world_student(),
        train,
        validation,
        lambda: budget - metered.tally().calls,
    )


def teacher_of(model, **teaching):
    return Hyperparameters(prompt=Prompt(template="{instruction}"), teaching=Teaching(**teaching)).teacher(model)


def guarded(**fields):
    """The parts in the arrangement of format 1."""
    return Guarded(**fields).composed()


def completion(text, finish="stop", probability=None, **message):
    logprobs = None if probability is None else {"content": [{"token": text, "logprob": math.log(probability)}]}
    choice = {
        "message": {"role": "assistant", "content": text, **message},
        "finish_reason": finish,
        "logprobs": logprobs,
    }
    return {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}


def texts_of(body):
    return [turn.text for turn in read_turns(body["messages"], str)]


def world_endpoint(extras):
    """With `extras` it gives log-probabilities and continues a started reply. Without, it ignores both."""

    def respond(body):
        messages = body["messages"] if extras else [m for m in body["messages"] if m["role"] != "assistant"]
        text, probability = world_reply(texts_of({"messages": messages}))
        return 200, completion(text, probability=probability if extras and body.get("logprobs") else None)

    return respond


class Endpoint(ThreadingHTTPServer):
    """A chat endpoint on loopback. `respond` takes a request's body, and returns a status, a body and any headers."""

    request_queue_size = 64

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.bodies, self.keys, self.paths = respond, [], [], []
        self.pages = {}
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        if not isinstance(sys.exception(), ConnectionError):  # tests kill clients, and let them time out
            super().handle_error(*_)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # it keeps a connection open, as real endpoints do
    disable_nagle_algorithm = True

    def do_POST(self):
        sent = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(sent) if "json" in self.headers["Content-Type"] else {"form": sent}
        self.server.paths.append(self.path)
        self.server.bodies.append(body)
        self.server.keys.append(self.headers["api-key"] or self.headers["Authorization"])
        status, content, *headers = self.server.respond(body)
        if status is None:
            self.close_connection = True
            return
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for name, value in [("Content-Type", "application/json"), ("Content-Length", len(data)), *headers]:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.send_response(200 if self.path in self.server.pages else 404)
        self.send_header("Content-Type", "application/json")
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(json.dumps(self.server.pages.get(self.path, {})).encode())

    def log_message(self, *_):
        pass
