"""The manual's commands, and the package as a user installs it."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from optimize.experience import Experience
from pipelines.config.compose import compose
from tests.commands import ROOT, hosted, read
from tests.scripted import Endpoint, completion, world_endpoint


def commands_in(page):
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / page).read_text()))
    return [shlex.split(line, comments=True)[1:] for line in blocks.splitlines() if line.startswith("visual-o1 ")]


def broken_links(page):
    def anchors(file):
        headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / path if path else page
        if not file.exists() or (anchor and anchor not in anchors(file)):
            broken.append(f"{path}#{anchor}")
    return broken


@pytest.mark.parametrize("page", ["README.md", "docs/quickstart.md"])
def test_the_commands_run_in_their_order(command, page, capsys):
    """Against an endpoint, for speed. `test_runs` has `make run` with the real model."""
    example = (ROOT / "docs/quickstart.md").read_text()
    header, *lines = re.search(r"(?s)```csv\n(.*?)```", example)[1].splitlines()
    Path("photos").mkdir()
    for number in range(12):
        Image.new("RGB", (8, 8), (20 * number, 0, 0)).save(f"photos/{number}.jpg")
    Path("rows.csv").write_text("\n".join([header, *(line.replace("7", str(n)) for n in range(12) for line in lines)]))
    shutil.copy("photos/0.jpg", "photo.jpg")
    subprocess.run([sys.executable, "-c", re.search(r"(?s)```python\n(.*?)```", example)[1]], check=True)
    assert len(commands_in(page)) >= 3
    with Endpoint(world_endpoint(extras=True)) as server:
        roles = {"optimize": hosted(server), "evaluate": hosted(server, "student"), "ask": hosted(server, "student")}
        for name, *arguments in (one for one in commands_in(page) if one[0] != "serve"):
            command(name, *arguments, *roles.get(name, []), out=name)
            assert capsys.readouterr().out


def test_the_worked_example_goes_from_invoices_and_a_sheet_to_json(command, capsys):
    header, *lines = re.search(r"(?s)```csv\n(.*?)```", (ROOT / "docs/fields.md").read_text())[1].splitlines()
    Path("invoices").mkdir()
    rows = [re.sub(r"00\d\d", f"{number:04}", lines[number % 2 - 1], count=1) for number in range(48)]
    for number, row in enumerate(rows):
        Image.new("RGB", (8, 8), (5 * number, 0, 0)).save(row.partition(",")[0])
    Path("invoices.csv").write_text("\n".join([header, *rows]))
    served = re.search(r"(?s)```json\n(.*?)\n```", (ROOT / "docs/fields.md").read_text())[1]
    with Endpoint(lambda body: (200, completion(served))) as server:
        roles = {"optimize": hosted(server), "ask": hosted(server, "student")}
        for name, *arguments in commands_in("docs/fields.md")[:-1]:
            own = [one for one in arguments if not one.startswith(("student", "teacher", "output_dir"))]
            command(name, *own, *roles.get(name, []), out="booked")
    assert capsys.readouterr().out.endswith(f"{served}\n")
    assert read("booked/summary.json")["results"]["direct"]["general"]["by_field"].keys() == {*header.split(",")[1:]}


@pytest.mark.parametrize("page", sorted(page.name for page in ROOT.glob("docs/*.md")))
def test_every_key_and_link_in_the_manual_exists(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for name, *arguments in commands_in(f"docs/{page}"):
        folder = arguments[1] if arguments[0] == "--config-dir" else None
        assert compose(name, arguments[2 * bool(folder) :], folder).given
    assert broken_links(ROOT / "docs" / page) == []


@pytest.mark.parametrize("page", ["README.md", "artifacts/README.md"])
def test_every_link_in_a_readme_exists(page):
    assert broken_links(ROOT / page) == []


@pytest.mark.parametrize("task", ["vqa", "ris", "matching", "vln"])
def test_each_local_task_ships_an_experience(task):
    assert Experience.shipped(task).task == task


def test_a_wheel_has_its_configs_prompts_and_experiences_and_leaves_hugging_faces_evaluate_whole(tmp_path):
    absent = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=absent), tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    packages = ("conf", "evaluate", "optimize", "pipelines")
    wanted = [file for name in packages for file in (source / name).rglob("*.*")] + list(
        source.glob("artifacts/*/*.json")
    )
    assert [file for file in wanted if not (site / file.relative_to(source)).exists()] == []
    theirs = "__init__ commands config evaluation_suite evaluator hub info inspect loading module naming saving utils"
    assert not {*theirs.split(), "visualization"} & {file.stem for file in (site / "evaluate").iterdir()}
    assert "finetune" in subprocess.check_output(
        [site / "bin/visual-o1", "--help"], env={"PYTHONPATH": site}, text=True
    )
