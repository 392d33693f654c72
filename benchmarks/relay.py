"""A chat endpoint on loopback, for a capable model that has no API but can read files and write one.

    python -m benchmarks.relay FOLDER DATA/everyday/vague.jsonl DATA/ris/*.jsonl DATA/matching/examples.jsonl

Waiting requests become numbered folders, each with a `task.md` and up to 60 images. Give each folder to a fresh
instance of the model, which must open nothing else. It writes `replies.json` there, and the requests return.
A folder has one prompt. The files of rows tell the relay which words are a row's own, and which are the prompt's.

Ask for the model `teacher` or `student`. Replies are kept in `FOLDER/replies.jsonl`, and no request is asked twice.
Like many services, it gives no probabilities and continues no reply. It counts four characters as a token.
"""

import argparse
import json
import threading
import time
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from benchmarks.batches import Asked, Sorter, write_batch
from pipelines.cluster.gateway import OPENING

_CHARACTERS_A_TOKEN = 4
_NOT_TAKEN = ("logprobs", "continue_final_message")


class Relay:
    def __init__(self, folder: Path, rows: Sequence[Path], quiet_seconds: float = 4) -> None:
        """Batches are made once no request has come for `quiet_seconds`."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder.absolute()
        self._log = folder / "replies.jsonl"
        self._sorter = Sorter(rows)
        self._quiet_seconds = quiet_seconds
        self._changed = threading.Condition()
        self._replies: dict[str, str] = {}
        self._waiting: dict[str, Asked] = {}
        self._handed_out: dict[Path, list[Asked]] = {}
        self._last_request = 0.0
        self._log.touch()
        for line in self._log.read_text().splitlines():
            self._remember(json.loads(line))

    def reply_to(self, asked: Asked) -> str:
        """Waits for as long as it takes. A run's opening call only checks the connection, and is answered at once."""
        if OPENING in asked.messages[-1].parts:
            return "OK"
        key = asked.key
        with self._changed:
            is_handed_out = any(asked in batch for batch in self._handed_out.values())
            if key not in self._replies and not is_handed_out:
                self._waiting[key] = asked
                self._last_request = time.monotonic()
            self._changed.wait_for(lambda: key in self._replies)
            return self._replies[key]

    def step(self) -> None:
        """Hands out the waiting requests, and collects the replies that have come."""
        with self._changed:
            if time.monotonic() - self._last_request >= self._quiet_seconds:
                for batch in self._sorter.batches(list(self._waiting.values())):
                    self._hand_out(batch)
                self._waiting.clear()
            for folder in list(self._handed_out):
                self._collect(folder)

    def _hand_out(self, batch: list[Asked]) -> None:
        last = max((int(one.name) for one in self._folder.iterdir() if one.name.isdigit()), default=0)
        folder = self._folder / f"{last + 1:03}"
        write_batch(batch, folder)
        self._handed_out[folder] = batch
        print(f"{folder / 'task.md'}: {len(batch)} requests", flush=True)

    def _collect(self, folder: Path) -> None:
        """A file that is half written, or lacks a reply, is left until it is whole. `problem.txt` says why."""
        file = folder / "replies.json"
        if not file.exists():
            return
        batch = self._handed_out[folder]
        try:
            replies = json.loads(file.read_text())
            texts = [replies[str(number)].strip() for number in range(1, len(batch) + 1)]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            (folder / "problem.txt").write_text(f"replies.json needs a string for each request: {error!r}\n")
            return
        with self._log.open("a") as log:
            for asked, text in zip(batch, texts, strict=True):
                entry = {"key": asked.key, "batch": folder.name, "photos": asked.photos, "reply": text}
                entry["role"] = "teacher" if asked.is_for_the_teacher else "student"
                log.write(json.dumps(entry) + "\n")
                self._remember(entry)
        del self._handed_out[folder]
        self._changed.notify_all()

    def _remember(self, entry: dict[str, Any]) -> None:
        self._replies[entry["key"]] = entry["reply"]
        if entry["role"] == "student":
            self._sorter.note_reply(entry["photos"], entry["reply"])

    def respond(self, body: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        """The status and the body of the response to a chat request."""
        for name in _NOT_TAKEN:
            if body.get(name):
                return 400, {"error": {"message": f"Unsupported parameter: '{name}'.", "param": name}}
        asked = Asked.of(body)
        whole = self.reply_to(asked)
        text = whole[: _CHARACTERS_A_TOKEN * body["max_tokens"]]
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": text},
            "finish_reason": "stop" if text == whole else "length",
        }
        usage = {"prompt_tokens": _tokens(asked.text), "completion_tokens": _tokens(text)}
        return 200, {"object": "chat.completion", "model": body["model"], "choices": [choice], "usage": usage}


def _tokens(text: str) -> int:
    return max(1, len(text) // _CHARACTERS_A_TOKEN)


def server_for(relay: Relay, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, response = relay.respond(body)
            content = json.dumps(response).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_request(self, *_: Any) -> None:
            """The batches are printed instead."""

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024  # a whole lap of requests arrives at once

    return Server(("127.0.0.1", port), Handler)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", type=Path, nargs="*")
    parser.add_argument("--port", type=int, default=8471)
    given = parser.parse_args()

    relay = Relay(given.folder, given.rows)
    threading.Thread(target=server_for(relay, given.port).serve_forever, daemon=True).start()
    print(f"Listening at http://127.0.0.1:{given.port}/v1", flush=True)
    while True:
        relay.step()
        time.sleep(0.5)


if __name__ == "__main__":
    main()
