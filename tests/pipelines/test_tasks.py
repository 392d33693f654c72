"""Every command on every task's built-in set, against endpoints on loopback."""

import base64
import io
import json
import zlib
from pathlib import Path

import pytest
from PIL import Image

from tests.commands import ROOT, hosted, read
from tests.scripted import ADVICE, Endpoint, completion, texts_of

pytestmark = pytest.mark.slow

STRATEGIES = ",".join(file.stem for file in (ROOT / "conf/strategy").glob("*.yaml"))
TASKS = {
    "crops": ["task=ris"],
    "marks": ["task=ris", "task.pick=marks"],
    "segmenter": ["task=ris", "task.segmenter._target_=tests.pipelines.test_tasks.LeftHalf"],
    "matching": ["task=matching"],
    "letters": ["task=matching", "task.letters=true"],
    "landmarks": ["task=vln"],
    "choice": ["task=vln", "task.agent=choice", "task.max_steps=2"],
    "synthesis": ["task=synthesis"],
}


class LeftHalf:
    def segment(self, image, phrase):
        return [[x < image.width / 2 for x in range(image.width)]] * image.height


def respond(body):
    """Some reply of the right form, and for a prompt, some picture."""
    luck = zlib.crc32(json.dumps(body, default=str).encode()) % 2
    if "messages" not in body:
        Image.new("RGB", (16, 16), ("red", "blue")[luck]).save(file := io.BytesIO(), "PNG")
        return 200, {"data": [{"b64_json": base64.b64encode(file.getvalue()).decode()}]}
    text = texts_of(body)[-1]
    forms = {
        "Its instruction": [ADVICE] * 2,
        "Rewrite": ["the red one"] * 2,
        "Choices": "AB",
        "that it shows": "AB",
        "numbers": "12",
    }
    return 200, completion(next((said for sign, said in forms.items() if sign in text), ["Yes", "No"])[luck])


@pytest.fixture
def server():
    with Endpoint(respond) as one:
        yield one


def keys(name, server):
    generator = ["task.generator.name=g", f"task.generator.base_url={server.url}"]
    return TASKS[name] + generator * (name == "synthesis")


@pytest.mark.parametrize("name", TASKS)
def test_every_strategy_runs_on_every_task(command, server, name):
    arguments = [*keys(name, server), *hosted(server, "student", "judge"), "data.limit=2", "reasoning.budget=2"]
    summary = command("evaluate", *arguments, f"strategies=[{STRATEGIES}]")
    assert len(summary["results"]) == STRATEGIES.count(",") + 1
    assert not any(summary["failed"].values())
    again = command("evaluate", *arguments, "predictions=out/predictions.jsonl", out="again")
    assert again["results"]["cot"]["general"]["metrics"] == summary["results"]["cot"]["general"]["metrics"]


@pytest.mark.parametrize("name", ["segmenter", "matching", "landmarks", "synthesis"])
def test_an_experience_is_learned_exported_and_asked(command, server, name, capsys):
    models = hosted(server, "student", "teacher", "judge")
    summary = command("optimize", *keys(name, server), *models, "data.limit=24", "rounds=1", "seeds=1")
    assert any(candidate["kind"] == "learned" for candidate in summary["candidates"])
    assert "data:image/jpeg" in Path("out/report.html").read_text()
    command("export", "to=frozen.json")
    assert read("frozen.json")["task"] == summary["task"]

    Image.new("RGB", (64, 32), "white").save("photo.png")
    capsys.readouterr()
    request = [
        "image=[photo.png,photo.png]" if name in ("matching", "landmarks") else "image=photo.png",
        "instruction=it",
    ]
    command("ask", "experience=frozen.json", *keys(name, server), *hosted(server, "student"), *request, "to=shown.png")
    assert capsys.readouterr().out.strip()
    if name == "segmenter":
        assert [Image.open("shown.png").getpixel((x, 16))[0] > 200 for x in (16, 48)] == [True, False]


def test_generated_images_are_cached_and_kept_and_a_reference_can_go_along(command, server):
    arguments = [*keys("synthesis", server), *hosted(server, "student", "judge"), "data.limit=3"]
    for out in ("out", "again"):
        command("evaluate", *arguments, "refresh=false", out=out)
    assert server.paths.count("/v1/images/generations") == 3
    assert all(
        Path(row["prediction"]).parent == Path("out/generated").absolute() for row in read("out/predictions.jsonl")
    )
    command("evaluate", *arguments, "task.generator.edits=true", out="edited")
    assert server.paths.count("/v1/images/edits") == 3
