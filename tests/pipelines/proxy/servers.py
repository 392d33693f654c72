"""The proxy in a thread, an endpoint that can stream, and requests for them. All listen on loopback."""

import base64
import io
import json
import select
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2
import openai
from PIL import Image

from optimize.experience import Experience
from optimize.strategies.direct import Prompt
from optimize.strategies.empirical import Empirical
from pipelines.config.compose import compose
from pipelines.proxy import app
from pipelines.proxy.app import Proxy, make_app
from pipelines.proxy.chat import Chat, Sent
from pipelines.serve import ServeSettings, make_proxy
from tests.scripted import Endpoint, completion, world_endpoint

PROMPT = Prompt(template="Q: {instruction}")
REWRITING = Empirical(prompt=PROMPT, experience="Rewrite.", synthesis=None)
WORLD = world_endpoint(extras=True)


def photo(colour=0, size=(8, 8), kind="PNG"):
    buffer = io.BytesIO()
    Image.new("RGB", size, (colour, 0, 0)).save(buffer, kind)
    return data_url(buffer.getvalue(), kind.lower())


def data_url(data, kind="jpeg"):
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def user(text, *urls):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [{"type": "text", "text": text}, *images]}


def asking(text="thingy 3, shade", url=None, **parameters):
    return {"model": "m", "messages": [user(text, url or photo())], **parameters}


def save(strategy, file="e.json", task="vqa"):
    Experience(task=task, strategy=strategy, needs=tuple(strategy.needs), student={"name": "m"}).save(file)
    return f"experience={file}"


def proxy_of(*keys):
    config = compose("serve", [str(key) for key in keys])
    return make_proxy(config.checked(ServeSettings), config)[0]


@dataclass
class Running:
    url: str
    proxy: Proxy
    http: httpx2.Client

    def post(self, body, **options):
        return self.http.post(f"{self.url}/chat/completions", json=body, **options)

    def client(self, key="unused"):
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0, http_client=self.http)

    def create(self, body, **options):
        return self.client().chat.completions.create(**body, **options)


@contextmanager
def running(proxy):
    """On loopback, whatever `host` the proxy was set up for."""
    listener, served = app.listen("127.0.0.1", 0), app.make_server(make_app(proxy))
    thread = threading.Thread(target=served.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        with httpx2.Client(timeout=60) as http:
            yield Running(app.base_url(listener), proxy, http)
    finally:
        served.should_exit = True
        thread.join(30)
    assert not thread.is_alive()


def chat_of(body):
    return Chat(Sent("POST", "chat/completions", "", {}, json.dumps(body).encode()))


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def chunk(text=None, finish=None):
    return {"id": "up", "choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish}]}


class Streaming(Endpoint):
    """Streams a completion where the request asks for that. `respond` may also give an iterator of events itself."""

    request_queue_size = 256

    def __init__(self, respond=WORLD):
        super().__init__(respond)
        self.sent, self.headers, self._handlers = [], [], threading.local()
        self.RequestHandlerClass = type("Handler", (self.RequestHandlerClass,), {"do_POST": _post})

    def wait_for_hang_up(self):
        """For `respond`: whether the proxy closes this request's connection."""
        return bool(select.select([self._handlers.own.connection], [], [], 30)[0])


def _post(handler):
    endpoint = handler.server
    endpoint._handlers.own = handler
    sent = handler.rfile.read(int(handler.headers["Content-Length"]))
    body = json.loads(sent)
    endpoint.sent.append(sent)
    endpoint.headers.append({name.lower(): value for name, value in handler.headers.items()})
    endpoint.bodies.append(body)
    endpoint.paths.append(handler.path)
    endpoint.keys.append(handler.headers["api-key"] or handler.headers["Authorization"])
    status, content, *headers = endpoint.respond(body)
    if status == 200 and body.get("stream") and isinstance(content, dict):
        content = _events(content, body)
    handler.protocol_version = "HTTP/1.1"
    handler.send_response(status)
    is_whole = isinstance(content, dict | str)
    kind = "application/json" if is_whole else "text/event-stream"
    for name, value in [("Content-Type", kind), ("Transfer-Encoding", "chunked"), ("Connection", "close"), *headers]:
        handler.send_header(name, value)
    handler.end_headers()
    for piece in [content] if is_whole else content:
        if piece is None:  # the connection drops
            return
        text = piece if isinstance(piece, str) else json.dumps(piece, ensure_ascii=False)
        data = (text if is_whole or isinstance(piece, str) else f"data: {text}\n\n").encode()
        handler.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
    handler.wfile.write(b"0\r\n\r\n")


def _events(whole, body):
    choice = whole["choices"][0]
    yield from map(chunk, choice["message"]["content"])
    yield chunk(finish=choice["finish_reason"])
    if (body.get("stream_options") or {}).get("include_usage"):
        yield {"id": "up", "choices": [], "usage": whole["usage"]}
    yield "data: [DONE]\n\n"


def always(text, **more):
    return lambda _: (200, completion(text, **more))
