"""`visual_o1.optimize` and `evaluate`, as a Python user calls them."""

import importlib
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import visual_o1
from evaluate.models import Abilities
from tests.commands import ROOT, read
from tests.scripted import Endpoint, Scripted, completion, world_endpoint, world_student, write_world

pytestmark = pytest.mark.slow


@pytest.fixture
def keys(workplace, store, without_ray):
    write_world(workplace, photos=12)
    return {"student": world_student(), "mlflow": {"uri": store}}


@pytest.fixture
def own(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/own_strategy")
    return importlib.import_module("own_strategy")


def python(code, *folders):
    path = os.pathsep.join(map(str, [ROOT, *folders]))
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )


def test_importing_it_loads_nothing_heavy():
    done = python("import sys, visual_o1; print({'torch', 'ray', 'mlflow', 'hydra', 'sklearn'} & set(sys.modules))")
    assert done.stdout == "set()\n", done.stderr


def test_rows_in_memory_and_a_function_as_the_metric(keys):
    forms = [lambda name: Path(name), lambda name: io.BytesIO(Path(name).read_bytes()), Image.open]
    rows = [row | {"image": forms[n % 3](row["image"])} for n, row in enumerate(read("rows.jsonl"))]
    result = visual_o1.evaluate(rows, metric=lambda row, prediction: float(prediction in row.answers), **keys)
    scores = {kind: one["score"] for kind, one in result.summary["results"]["direct"].items()}
    assert scores == {"ambiguous": 0, "general": 1}
    assert result.summary == read(result.output_dir / "summary.json")
    assert "100.0" in result._repr_html_()


def test_text_reaches_its_key_as_it_is_and_a_dict_names_an_endpoint(keys):
    name = "${oc.env:HOME}, é"
    with Endpoint(lambda _: (200, completion("Yes."))) as server:
        student = {"name": name, "base_url": server.url, "extra_body": {"top_k": 1}}
        visual_o1.evaluate(Path("rows.jsonl"), **keys | {"student": student}, data={"limit": 2})
    assert {(body["model"], body["top_k"]) for body in server.bodies} == {(name, 1)}


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"round": 2}, "Did you mean rounds"),
        ({"search": {"portible": True}}, "search.portable"),
        ({"rounds": -1}, "rounds=-1"),
        ({"student": "gpt"}, "smolvlm_256m"),
        ({"student": 3}, "LocalModel"),
        ({"strategies": [3]}, "strategies holds 3"),
        ({"start": 3}, "Give an Experience"),
    ],
)
def test_a_mistake_raises_and_does_not_exit(keys, wrong, cause):
    with pytest.raises(visual_o1.UserError, match=cause):
        visual_o1.optimize("rows.jsonl", **keys | wrong)


def test_the_callers_own_hydra_is_left_as_it_was(keys):
    import hydra

    with hydra.initialize_config_dir(str(ROOT / "examples/counting/student"), version_base="1.3"):
        assert visual_o1.optimize("rows.jsonl", dry_run=True, **keys).experience is None
        assert hydra.compose("plain")["_target_"] == "counting.Plain"


def test_a_strategy_of_the_users_own_is_learned_with_frozen_and_loaded(keys, own, command):
    rows = read(write_world(Path(), photos=24))
    right = {Path(row["image"]).read_bytes(): row["answers"][0] for row in rows}

    def script(request):  # it finds the answer only after it has looked
        looked = "The photo shows" in request.turns[-1].text
        return right[request.images[0].read()] if looked else "a thing"

    keys["student"] = student = Scripted(script, Abilities())
    result = visual_o1.optimize(
        rows, teacher=world_student(), strategies=[own.LookFirst], seeds=1, output_dir="run", **keys
    )
    assert result.selected.answer("3.png", "thingy", student).text == "colour3"
    assert (read("run/experience.json")["format"], result.summary["selected"]) == (4, "LookFirst")
    assert own.LookFirst(prompt=result.frame.strategy.prompt).first in Path("run/report.html").read_text()

    load = "import visual_o1; print(type(visual_o1.Experience.load('run/experience.json').strategy).__name__)"
    assert "Import that before" in python(load, ROOT / "examples/own_strategy").stderr
    assert python(f"import own_strategy; {load}", ROOT / "examples/own_strategy").stdout == "LookFirst\n"
    with pytest.raises(SystemExit, match=r"LookFirst.*serve"):
        command("export", "experience=run/experience.json", "format=python")


def test_the_notebook_runs_and_leaves_the_process_as_it_was(tmp_path, store):
    """In a real kernel, with its running loop, through real Ray. An endpoint stands in for the model."""
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", 4)
    state = "(dict(os.environ), logging.root.handlers[:], logging.getLogger('pipelines').handlers[:], "
    state += "[signal.getsignal(one) for one in (signal.SIGTERM, signal.SIGINT)], sys.excepthook)"
    with Endpoint(world_endpoint(extras=True)) as server:
        models = next(cell for cell in notebook.cells if "models" in cell.metadata.get("tags", ()))
        models.source = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{models.source}"
        models.source += f"\nstudent = teacher = visual_o1.HostedModel(name='m', base_url={server.url!r})"
        learning = next(cell for cell in notebook.cells if "visual_o1.optimize" in cell.source)
        call, shown = learning.source.replace("rounds=1", f"rounds=1, mlflow={{'uri': {store!r}}}").splitlines()
        checks = f"after = {state}\nassert after == before, set(after[0].items()) ^ set(before[0].items())"
        learning.source = f"import logging, os, signal\nbefore = {state}\n{call}\n{checks}\n{shown}"
        nbclient.execute(notebook, cwd=tmp_path, timeout=400)
    assert "your prompt" in learning.outputs[-1]["data"]["text/html"]
    assert notebook.cells[-1].outputs[-1]["text"].strip() in ("yes", "colour0")


def test_nested_parameters_and_paths_from_the_home_folder(keys, monkeypatch, workplace):
    monkeypatch.setenv("HOME", str(workplace))
    with Endpoint(lambda _: (200, completion("red"))) as server:
        keys["student"] = {"name": "m", "base_url": server.url, "extra_body": {"top_k": 1, "a": {"b": 2}}}
        visual_o1.Experience.shipped().save("~/e.json")
        visual_o1.evaluate("~/rows.jsonl", experience="~/e.json", data={"limit": 1}, output_dir="~/run", **keys)
    assert (server.bodies[-1]["top_k"], server.bodies[-1]["a"], Path("run/summary.json").exists()) == (
        1,
        {"b": 2},
        True,
    )
