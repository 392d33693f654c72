"""Who is let in, the limits, and the end of a request."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest

from evaluate.errors import UserError
from pipelines.proxy import app
from tests.commands import KEY, hosted, wait_until
from tests.pipelines.proxy.servers import REWRITING, WORLD, Streaming, asking, chunk, proxy_of, save

OURS = "student.api_key_env=UPSTREAM_KEY"


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", KEY)
    monkeypatch.setenv("PROXY_KEY", "open-sesame")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


def error_of(response):
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.status_code, response.json()["error"]["param"]


def connected(proxy, body, length=None):
    """A request whose response is not waited for."""
    sent, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", urlsplit(proxy.url).port))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(sent)}\r\n\r\n"
    connection.sendall(head.encode() + sent)
    return connection


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["host=0.0.0.0"], "lets other machines in. Set key_env"),
        (["host=::"], "lets other machines in"),
        (["key_env=NOT_SET"], "NOT_SET holds none"),
        (["key_env=PROXY_KEY", "pass_keys=true"], "Leave out key_env or pass_keys"),
        (["host=0.0.0.0", "pass_keys=true"], "needs a student behind an endpoint"),
        (["student=openai", "student.name=m"], "OPENAI_API_KEY holds none.*pass_keys=true"),
        (["experience=ris.json"], "learned for task=ris"),
        (["experience=none.json"], "none.json does not exist"),
        (["limits.requests=0"], "limits.requests=0"),
    ],
)
def test_bad_settings_are_refused_before_it_listens(workplace, given, message):
    save(REWRITING, "ris.json", "ris")
    with pytest.raises(UserError, match=message):
        proxy_of(*given)


def test_a_port_in_use_is_named(upstream):
    with pytest.raises(UserError, match=f"port {upstream.server_port}.*Change host or port"):
        app.listen("127.0.0.1", upstream.server_port)


def test_with_a_key_of_its_own_it_admits_only_that(serve, upstream):
    proxy = serve(REWRITING, "host=0.0.0.0", "key_env=PROXY_KEY", OURS)
    for headers in ({}, {"Authorization": "Bearer open"}, {"Authorization": "Bearer é".encode()}):
        assert error_of(proxy.post(asking(), headers=headers)) == (401, None)
    with pytest.raises(openai.AuthenticationError):
        proxy.client("wrong").models.list()
    assert (upstream.keys, proxy.http.get(proxy.url.replace("/v1", "/health")).json()) == ([], {"status": "ok"})
    client = proxy.client("open-sesame")
    assert [model.id for model in client.models.list()] == [client.models.retrieve("m").id] == ["m"]
    client.chat.completions.create(**asking())
    assert upstream.keys == [f"Bearer {KEY}"] * 2
    upstream.respond = lambda _: (401, {"error": {"message": f"Incorrect key {KEY}"}})
    assert KEY not in proxy.post(asking(), headers={"Authorization": "Bearer open-sesame"}).text


def test_with_pass_keys_each_call_has_its_clients_key_and_never_ours(serve, upstream):
    proxy = serve(REWRITING, "host=0.0.0.0", "pass_keys=true", OURS)
    assert error_of(proxy.post(asking())) == (401, None)
    for key in ("ann", "bo"):
        proxy.client(key).chat.completions.create(**asking())
    assert upstream.keys == ["Bearer ann", "Bearer ann", "Bearer bo", "Bearer bo"]


def test_azure_gets_the_path_and_the_key_that_a_run_sends(serve, upstream):
    keys = [f"student.base_url={upstream.url.removesuffix('/v1')}", "student.api_version=2025-04-01", OURS]
    serve(REWRITING, *keys).create(asking())
    assert (upstream.paths[0], upstream.keys[0]) == (
        "/openai/deployments/m/chat/completions?api-version=2025-04-01",
        KEY,
    )


def test_calls_go_through_the_http_proxy_of_the_environment(serve, upstream, monkeypatch):
    proxy = serve()
    with Streaming() as between:
        monkeypatch.setenv("http_proxy", between.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        proxy.create(asking())
    assert (between.paths, upstream.paths) == ([f"{upstream.url}/chat/completions"] * 2, [])


def test_without_a_key_it_lends_ours_to_no_web_page(serve, upstream):
    proxy = serve(REWRITING, OURS)
    for headers in ({"Origin": "https://page.example"}, {"Origin": "null"}, {"Host": "page.example:8100"}):
        assert error_of(proxy.post(asking(), headers=headers)) == (403, None)
    assert upstream.keys == []
    assert proxy.post(asking(), headers={"Host": "localhost:8100"}).status_code == 200


def test_malformed_and_oversized_requests_get_openais_error_shape(serve, upstream):
    proxy = serve(REWRITING, "limits.body_mb=0.1")
    url = f"{proxy.url}/chat/completions"
    for sent in (b"", b"{", b"[]", b"\xff", b"[" * 50_000, b'{"messages": NaN}', b'{"messages": "\\ud800"}'):
        assert error_of(proxy.http.post(url, content=sent)) == (400, None)
    for body, parameter in [
        ({}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages.0"),
    ]:
        assert error_of(proxy.post(body)) == (400, parameter)
    assert error_of(proxy.post(asking("x" * 3_000_000))) == (413, None)
    assert error_of(proxy.http.post(url, content=iter([b" " * 60_000] * 2))) == (413, None)
    assert [error_of(proxy.http.get(one))[0] for one in (proxy.url[:-3], f"{proxy.url}/models/x")] == [404, 404]
    assert upstream.bodies == []


def test_overload_gets_429_and_passes(serve, upstream):
    go_on = threading.Event()
    upstream.respond = lambda body: (go_on.wait(30), WORLD(body))[1]
    proxy = serve(REWRITING, "limits.requests=2")
    with ThreadPoolExecutor(2) as clients:
        held = [clients.submit(proxy.post, asking()) for _ in range(2)]
        wait_until(lambda: len(upstream.bodies) == 2, 30)
        refused = proxy.post(asking())
        go_on.set()
    assert (error_of(refused), refused.headers["retry-after"]) == ((429, None), "1")
    assert [one.result().status_code for one in held] == [200, 200]
    wait_until(lambda: proxy.post(asking()).status_code == 200, 30)


def test_a_body_that_stops_gives_up_its_place(serve, monkeypatch):
    monkeypatch.setattr(app, "SILENT_SECONDS", 0.05)
    with connected(serve(), {}, length=99) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("while_streaming", [False, True])
def test_a_client_that_hangs_up_stops_the_work(serve, upstream, while_streaming, caplog):
    closed = []

    def events():
        yield chunk("re")
        closed.append(upstream.wait_for_hang_up())

    def respond(body):
        if while_streaming:
            return (200, events()) if body.get("stream") else WORLD(body)
        closed.append(upstream.wait_for_hang_up())
        return WORLD(body)

    upstream.respond, proxy = respond, serve(REWRITING, "limits.requests=1")
    with connected(proxy, asking(stream=True)) as connection:
        wait_until(lambda: upstream.bodies, 30)
        if while_streaming:
            assert connection.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: closed, 40)
    assert (closed, len(upstream.bodies), caplog.text) == ([True], 2 if while_streaming else 1, "")
    upstream.respond = WORLD
    wait_until(lambda: proxy.post(asking()).status_code == 200, 30)


def test_an_experience_for_an_endpoint_never_names_it_by_itself(workplace, upstream):
    with pytest.raises(UserError, match="Name the student yourself"):
        proxy_of(save(REWRITING))
    assert proxy_of(save(REWRITING), *hosted(upstream, "student")).strategy == REWRITING


@pytest.mark.parametrize("key", [KEY, "ab/cd+ef/gh/ij=kl", "s3cret"])
@pytest.mark.parametrize("streamed", [False, True])
def test_the_key_reaches_no_client_however_the_endpoint_echoes_it(serve, upstream, monkeypatch, key, streamed):
    monkeypatch.setenv("UPSTREAM_KEY", key)
    error = json.dumps({"error": {"message": f"Incorrect key {key}"}}).replace("/", "\\/")
    halves = [f"data: {error[:-6]}", f"{error[-6:]}\n\n"]
    upstream.respond = lambda _: (200, iter([chunk("a"), *halves])) if streamed else (401, error)
    assert "Incorrect key [key]" in serve(None, OURS).post(asking(stream=streamed)).text
