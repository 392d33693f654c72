"""The manual's commands, and the package as a user installs it."""

import json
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

pytestmark = pytest.mark.slow

SAMPLE_COPIES = 6
"""A sample has one or two photos. So many copies of it fill all three splits."""


def code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())


def commands_in(page):
    """Returns the arguments of each `visual-o1` command on the page, the command's name first."""
    lines = "".join(code_blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("visual-o1 ")]


def without_keys(arguments, *keys):
    return [argument for argument in arguments if not argument.startswith(keys)]


def anchors_in(file):
    headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / path if path else page
        if not file.exists() or (anchor and anchor not in anchors_in(file)):
            broken.append(f"{path}#{anchor}")
    return broken


def with_photos_of_its_own(sample, copy):
    """Renumbers the photos that the sample names, and draws them. Copy 0 keeps the numbers that the page shows."""

    def renumbered(found):
        number = 10 * copy + int(found["number"])
        photo = Path(found["folder"], f"{number}.{found['suffix']}")
        photo.parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8), (4 * number, 0, 0)).save(photo)
        return photo.as_posix()

    return re.sub(r"(?P<folder>\w+)/(?P<number>\d)\.(?P<suffix>jpg|pdf)", renumbered, sample)


def write_samples(page):
    """Makes a data file of each sample, under the name that the command below it reads. Returns those names."""
    sample_and_command = r"```(?:csv|json)\n([^`]*)```\n\n```sh\nvisual-o1 optimize data\.path=(\S+)"
    names = []
    for sample, name in re.findall(sample_and_command, (ROOT / page).read_text()):
        copies = [with_photos_of_its_own(sample, copy) for copy in range(SAMPLE_COPIES)]
        if name.endswith(".json"):
            content = json.dumps([row for copy in copies for row in json.loads(copy)])
        else:
            header = sample.splitlines()[0]
            rows = [row for copy in copies for row in copy.splitlines()[1:]]
            content = "\n".join([header, *rows])
        Path(name).write_text(content)
        names.append(name)
    return names


@pytest.mark.parametrize(
    ("page", "samples"),
    [
        ("README.md", ["products.csv", "invoices.csv", "chats.json"]),
        ("docs/quickstart.md", ["products.csv", "invoices.csv", "shorthand.csv", "comments.csv"]),
    ],
)
def test_the_commands_run_in_their_order_on_the_pages_own_samples(command, page, samples, capsys):
    """The models are an endpoint, for speed. `test_runs` has `make run` with the real model."""
    assert write_samples(page) == samples
    (make_log,) = code_blocks("docs/quickstart.md", "python")
    subprocess.run([sys.executable, "-c", make_log], check=True)
    commands = [one for one in commands_in(page) if one[0] != "serve"]
    assert len(commands) > len(samples)
    with Endpoint(world_endpoint(extras=True)) as server:
        models = {"optimize": hosted(server), "ask": hosted(server, "student")}
        for number, (name, *arguments) in enumerate(commands):
            own = without_keys(arguments, "student", "teacher")
            command(name, *own, *models.get(name, []), out=f"run{number}")
            assert capsys.readouterr().out


def test_the_worked_example_goes_from_invoices_and_a_sheet_to_json(command, capsys):
    (sheet,) = code_blocks("docs/fields.md", "csv")
    (served,) = code_blocks("docs/fields.md", "json")
    header, *lines = sheet.splitlines()
    Path("invoices").mkdir()
    rows = [re.sub(r"00\d\d", f"{number:04}", lines[number % 2 - 1], count=1) for number in range(48)]
    for number, row in enumerate(rows):
        Image.new("RGB", (8, 8), (5 * number, 0, 0)).save(row.partition(",")[0])
    Path("invoices.csv").write_text("\n".join([header, *rows]))

    with Endpoint(lambda body: (200, completion(served.strip()))) as server:
        models = {"optimize": hosted(server), "ask": hosted(server, "student")}
        for name, *arguments in commands_in("docs/fields.md")[:-1]:
            own = without_keys(arguments, "student", "teacher", "output_dir")
            command(name, *own, *models.get(name, []), out="booked")

    assert capsys.readouterr().out.endswith(served)
    assert read("booked/summary.json")["results"]["direct"]["general"]["by_field"].keys() == {*header.split(",")[1:]}


@pytest.mark.parametrize("page", sorted(page.name for page in ROOT.glob("docs/*.md")))
def test_every_key_and_link_in_the_manual_exists(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for name, *arguments in commands_in(f"docs/{page}"):
        folder = None
        if arguments[0] == "--config-dir":
            _, folder, *arguments = arguments
        assert compose(name, arguments, folder).given
    assert broken_links(ROOT / "docs" / page) == []


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md", "artifacts/README.md"])
def test_every_link_outside_the_manual_exists(page):
    assert broken_links(ROOT / page) == []


def test_every_source_file_that_the_manual_names_exists():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    named = re.findall(r"`((?:evaluate|optimize|pipelines|tests)/[\w/.]*)`", manual)
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("task", ["vqa", "ris", "matching", "vln"])
def test_each_local_task_ships_an_experience(task):
    assert Experience.shipped(task).task == task


def test_a_wheel_has_its_configs_prompts_and_experiences_and_leaves_hugging_faces_evaluate_whole(tmp_path):
    absent = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=absent)
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)

    packages = ("conf", "evaluate", "optimize", "pipelines")
    wanted = [file for name in packages for file in (source / name).rglob("*.*")]
    wanted += source.glob("artifacts/*/*.json")
    assert [file for file in wanted if not (site / file.relative_to(source)).exists()] == []

    theirs = "__init__ commands config evaluation_suite evaluator hub info inspect loading module naming saving utils"
    assert not {*theirs.split(), "visualization"} & {file.stem for file in (site / "evaluate").iterdir()}

    usage = subprocess.check_output([site / "bin/visual-o1", "--help"], env={"PYTHONPATH": site}, text=True)
    assert "finetune" in usage
