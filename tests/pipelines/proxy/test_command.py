"""`serve` as a process, and the page of the manual that walks the whole loop."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import pytest
from PIL import Image

from tests.commands import ROOT, finish, hosted, listens, read, start, wait_until
from tests.pipelines.proxy.servers import REWRITING, WORLD, asking, proxy_of, running, save
from tests.pipelines.test_manual import commands_in
from tests.scripted import completion, texts_of

pytestmark = pytest.mark.slow

PHOTOS = 48


def test_sigterm_lets_open_requests_finish_and_nothing_sent_is_logged(workplace, upstream):
    for name in ("ray", "mlflow", "torch"):
        Path(f"{name}.py").write_text("raise SystemExit('a file and an endpoint do not need this')")
    go_on = threading.Event()
    upstream.respond = lambda body: (go_on.wait(60), WORLD(body))[1]
    process = start(workplace, "serve", save(REWRITING), *hosted(upstream, "student"), "port=0")
    try:
        url = next(line.split()[1] for line in process.stdout if "base_url" in line)
        assert urlsplit(url).hostname == "127.0.0.1"
        with ThreadPoolExecutor(1) as client:
            body = asking("thingy 3, SECRET", stream=True)
            response = client.submit(httpx2.post, f"{url}/chat/completions?SECRET", json=body, timeout=90)
            wait_until(lambda: upstream.bodies, 60)
            process.terminate()
            wait_until(lambda: not listens(urlsplit(url).port), 60)
            go_on.set()
        done = finish(process)
    finally:
        process.kill()
    assert "".join(re.findall(r'"content": ?"(.*?)"', response.result().text)) == "colour3"
    assert response.result().text.endswith("data: [DONE]\n\n")
    assert "SECRET" not in done.stdout + done.stderr


def labelling(body):
    """The scripted world, whose teacher can also screen."""
    if found := re.search(r'about the attached image: "(\D*)(\d+)', texts_of(body)[-1]):
        label = {"ambiguous": "thingy" in found[1], "type": "ellipsis", "clear": f"What colour is item {found[2]}?"}
        return 200, completion(json.dumps(label))
    return WORLD(body)


def test_the_manuals_loop_turns_wrong_answers_into_right_ones(command, upstream, workplace):
    upstream.respond = labelling
    store = f"mlflow.uri=sqlite:///{workplace}/own.db"  # a store has one champion, and the shared one may have its own
    student, teacher = f"student.base_url={upstream.url}", f"teacher.base_url={upstream.url}"
    application = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/serving.md").read_text())[1]
    for number in range(PHOTOS):
        Image.new("RGB", (8, 8), (5 * number, 0, 0)).save(f"{number}.jpg")

    def right_answers(arguments, photos):
        with running(proxy_of(*arguments, student, store)) as proxy:
            exec(application.replace("http://127.0.0.1:8100/v1", proxy.url), names := {})
            return sum(names["ask"](f"{n}.jpg", f"thingy {n}, shade") == f"colour{n}" for n in range(photos))

    first, *steps, promoted = commands_in("docs/serving.md")[:6]
    assert [name for name, *_ in (first, *steps, promoted)] == "serve preview screen optimize evaluate serve".split()
    assert right_answers(first[1:], PHOTOS) == 0
    more = {
        "preview": [],
        "screen": [store, teacher],
        "optimize": [store, student, teacher, "seeds=1", "rounds=1"],
        "evaluate": [store, student],
    }
    for name, *arguments in steps:
        command(name, *arguments, *more[name])
    assert [read(f"{run}/summary.json")["verdict"]["action"] for run in ("learned", "compared")] == ["deploy"] * 2
    assert right_answers(promoted[1:], 5) == 5
    assert [row["handling"] for row in read("traffic.jsonl")] == ["passed"] * PHOTOS + ["applied"] * 5
