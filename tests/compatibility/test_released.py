"""What the released code stored, and programs that were written against it, with today's code."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from evaluate.data.dataset import DataSpec, fingerprint, load
from evaluate.tasks import builtin_task
from optimize.experience import Experience, is_edited
from pipelines.config.compose import compose, flattened
from tests.commands import ROOT, client_of, hosted, read, run_settings
from tests.scripted import Endpoint, completion, world_endpoint, world_student, write_world

pytestmark = pytest.mark.slow

RELEASE = "abb05da"
SECOND_RELEASE = "1f54180"
THIRD_RELEASE = "2adc615"


def unpacked(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history does not have the release, {commit}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpacked(RELEASE, tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def server():
    with Endpoint(world_endpoint(extras=True)) as one:
        yield one


def used(released, user, server, folder):
    """The folder that the released code worked in, the arguments of its run, and what that sent."""
    server.bodies = []
    places = [f"data.path={write_world(folder)}", f"cache_dir={folder}/cache", f"output_dir={folder}/out"]
    arguments = [*places, f"mlflow.uri=sqlite:///{folder}/mlflow.db", "rounds=1", "seeds=1", *hosted(server)]
    program = [sys.executable, Path(__file__).with_name(user), *arguments]
    done = subprocess.run(program, cwd=folder, env=os.environ | {"PYTHONPATH": str(released)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return folder, arguments, {json.dumps(body, sort_keys=True) for body in server.bodies}


@pytest.fixture(scope="module")
def stored(released, server, tmp_path_factory):
    return used(released, "released_user.py", server, tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def stored_later(server, tmp_path_factory):
    code = unpacked(SECOND_RELEASE, tmp_path_factory.mktemp("second"))
    (code / "chardet.py").write_text("def detect(*_, **__): return {'encoding': 'utf-8'}")  # no longer installed
    return used(code, "second_release_user.py", server, tmp_path_factory.mktemp("later"))


def assert_survives_saving(file, folder):
    """An old file is not taken for an edited one, and comes back equal from today's format, with the same hash."""
    experience = Experience.load(file)
    again = folder / "again.json"
    experience.save(again)
    assert not is_edited(file)
    assert not is_edited(again)
    assert read(again)["format"] == 4
    assert read(again)["source"] == yaml.safe_load(file.read_text())["source"]
    assert Experience.load(again) == Experience.load(file)


def test_experiences_of_format_2_keep_their_scores_and_send_the_same_requests(stored_later, tmp_path, monkeypatch):
    monkeypatch.chdir(stored_later[0])
    for file, before in read("behaviour.json").items():
        experience = Experience.load(file)
        student = world_student()
        answers = experience.answer_all(before["asked"], student, disambiguator=student)
        assert [[one.text, one.confidence] for one in answers] == before["answers"]
        assert sorted({request.key for request in student.requests}) == before["requests"]
        assert_survives_saving(Path(file), tmp_path)
        assert (experience.format, experience.source.scores["test"]) == (4, {"ambiguous": 0.5})


def test_experiences_of_format_3_send_the_same_requests_but_for_one_that_their_rule_garbled(tmp_path, monkeypatch):
    code = unpacked(THIRD_RELEASE, tmp_path)
    monkeypatch.chdir(tmp_path)
    program = [sys.executable, Path(__file__).with_name("third_release_user.py")]
    subprocess.run(program, env=os.environ | {"PYTHONPATH": str(code)}, check=True)
    changed = {}
    for file, sent in read("behaviour.json").items():
        experience = Experience.load(file)
        for instruction, before in sent.items():
            experience.answer("0.png", instruction, student := world_student())
            if (now := [request.turns[-1].text for request in student.requests]) != before:
                changed[file, instruction] = now
        assert_survives_saving(Path(file), tmp_path)
        assert (experience.format, experience.source.scores["test"]) == (4, {"ambiguous": 0.5})
    hard = "Translate this sign into French. Finish with a short summary."
    assert changed == {("rule.json", hard): [f"Notes on how these users speak:\n- Be exact.\n\nQ: {hard}"]}


def test_a_capture_of_format_1_is_read_whole(stored_later, tmp_path):
    (row,) = load(builtin_task("vqa")(), DataSpec(path=stored_later[0] / "traffic.jsonl"), 0, tmp_path).samples
    assert (row.instruction, row.extra["logged_reply"], row.extra["capture_format"]) == ("its shade", "red", 1)
    assert [(turn.text, turn.images) for turn in row.history] == [("What is this?", row.images), ("A mug.", ())]
    assert row.images[0].read() == (stored_later[0] / "0.png").read_bytes()


def test_experiences_send_the_same_requests_and_survive_saving(stored, tmp_path):
    folder, *_ = stored
    for file, before in read(folder / "behaviour.json").items():
        experience = Experience.load(folder / file)
        student = world_student()
        image = folder / "0.png"
        assert before == {
            "instructions": before["instructions"],
            "answers": [experience.answer(image, text, student).text for text in before["instructions"]],
            "clarified": [experience.clarify(image, text, student) for text in before["instructions"]],
            "requests": sorted({request.key for request in student.requests}),
            "max_calls": experience.strategy.max_calls,
        }
        assert_survives_saving(folder / file, tmp_path)


@pytest.mark.parametrize("release", ["stored", "stored_later"])
def test_the_store_gives_its_champion_and_the_folder_resumes_from_its_cache(release, server, command, request):
    folder, arguments, sent = request.getfixturevalue(release)
    before = read(folder / "out/summary.json")
    uri = f"sqlite:///{folder}/mlflow.db"
    command("export", "run=champion", f"mlflow.uri={uri}", "to=champion.json")
    assert Experience.load("champion.json") == Experience.load(folder / "out/experience.json")
    assert_survives_saving(folder / "out/experience.json", Path())

    server.bodies = []
    command("optimize", *arguments, "refresh=false")
    after = read(folder / "out/summary.json")
    assert after["run_id"] == before["run_id"]
    assert after["cost"]["cached_calls"] > 300
    # 48 of the new calls rewrite the clear rows, which the released search kept from its rewriter.
    assert after["cost"]["student_calls"] <= 80
    sent_again = [body for body in server.bodies if json.dumps(body, sort_keys=True) in sent]
    assert len(sent_again) <= 3, "only the opening call and the probes"
    assert before.keys() <= after.keys()
    assert before["verdict"].keys() <= after["verdict"].keys()
    assert client_of(uri).get_run(after["run_id"]).info.status == "FINISHED"


@pytest.mark.parametrize("task", ["vqa", "ris", "matching", "vln"])
def test_a_released_folder_resumes_on_the_built_in_set_that_it_began_with(released, task, tmp_path):
    program = f"""
from pathlib import Path
from evaluate.data.dataset import DataSpec, fingerprint, load
from evaluate.tasks import builtin_task
task = builtin_task("{task}")()
print(fingerprint(load(task, DataSpec(), 0, Path("old")).samples, task))
"""
    environment = os.environ | {"PYTHONPATH": str(released)}
    before = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)

    def hash_in(folder):
        spec = run_settings(tmp_path, f"output_dir={folder}").data
        made = builtin_task(task)()
        return fingerprint(load(made, spec, 0, tmp_path).samples, made)

    (tmp_path / "run.json").write_text('{"format": 1, "identity": {}, "token": ""}')
    assert hash_in(tmp_path) == before.strip() != hash_in(tmp_path / "new")


def test_the_released_plug_in_example_runs(released, command, monkeypatch):
    monkeypatch.delitem(sys.modules, "counting", raising=False)
    write_world(Path(), photos=12)
    Path("counts.csv").write_text("image,instruction,count\n" + "".join(f"{n}.png,how many {n},3\n" for n in range(12)))
    own = ["--config-dir", released / "examples/counting", "task=counting", "data.path=counts.csv"]
    with Endpoint(lambda _: (200, completion("Four."))) as four:
        assert command("optimize", *own, *hosted(four))["results"]["direct"]["general"]["score"] == 0.5


def test_every_released_target_option_and_key_exists(released):
    for file in (released / "conf").rglob("*.yaml"):
        assert (ROOT / file.relative_to(released)).exists()
        for module, name in re.findall(r"^ *_target_: ([\w.]+)\.(\w+)", file.read_text(), re.MULTILINE):
            assert hasattr(importlib.import_module(module), name)
    for name in ("ask", "evaluate", "export", "finetune", "optimize", "screen"):
        old = yaml.safe_load((released / "conf" / f"{name}.yaml").read_text())
        assert dict(flattened(old)).keys() - {"defaults"} <= dict(flattened(compose(name, []).values)).keys()


@pytest.mark.parametrize("arguments", ["task=ris", "data.path=rows.csv", "method=paper seed=1"])
def test_make_run_does_with_a_users_own_run_what_the_release_did(released, arguments):
    def command_of(folder):
        made = subprocess.check_output(["make", "--dry-run", "run", f"ARGS={arguments}"], cwd=folder, text=True)
        return next(line.split() for line in made.splitlines() if "pipelines." in line)

    assert command_of(ROOT) == command_of(released)
