import base64
import errno
import json
import os
import runpy
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from PIL import Image

from evaluate.models import HostedModel
from optimize.experience import Experience
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Direct, Prompt
from optimize.strategies.empirical import Empirical
from optimize.strategies.parts.few_shot import Example, FewShotRewriter
from optimize.strategies.parts.gates import VaguenessGate
from optimize.strategies.parts.lessons import WAYS, Lesson, Lessons
from tests.cluster import kill
from tests.commands import ROOT, children, client_of, free_port, hosted, listens, read, wait_until
from tests.pipelines.proxy.servers import photo, user
from tests.scripted import Endpoint, guarded, world_endpoint, write_world

pytestmark = pytest.mark.slow

PROMPT = Prompt(system='Be """terse""" \\n {{x}}', template="Q: {instruction?} {not_ours}")
EXAMPLES = tuple(Example(instruction=f"thingy {n}, hue", clear=f"What colour is item {n}?") for n in range(5))
REWRITERS = (FewShotRewriter(examples=EXAMPLES[:2], experience="Think."), FewShotRewriter(examples=EXAMPLES, nearest=2))
SCREEN = VaguenessGate(weights={"#question": -1, "thingy": 0.5, "#short": 0.2}, threshold=0)
LESSONS = [
    Lesson(text="shade asks for the colour", when="shade", wording="What colour is {rest}?"),
    Lesson(text="A thingy is an item.", when="thingy", replacement="item"),
    Lesson(text="Be brief."),
]
STRATEGIES = [
    Direct(prompt=PROMPT),
    Empirical(prompt=PROMPT, experience="Rewrite {it}."),
    Empirical(prompt=PROMPT, experience="Rewrite.", synthesis=None),
    *(Composed(prompt=PROMPT, parts=(Lessons(lessons=LESSONS, way=way, filler=["the"]),)) for way in WAYS),
    guarded(prompt=PROMPT, rewriters=REWRITERS, combine="rewrite"),
    guarded(prompt=PROMPT, rewriters=REWRITERS, combine="rewrite", sure=0.9),
    guarded(prompt=PROMPT, rewriters=REWRITERS, combine="majority", screen=SCREEN),
    guarded(prompt=PROMPT, rewriters=REWRITERS, combine="confidence", screen=SCREEN, sure=0.9),
]
INSTRUCTIONS = ["thingy 3, shade", "What colour is item 4?", "{clear} ${oc.env:HOME} <image> 9"]


@pytest.fixture
def server(workplace):
    exif = Image.Exif()
    exif[0x010F] = "a camera's maker"
    Image.radial_gradient("L").convert("RGB").save("small.jpg", exif=exif)
    exif[0x0112] = 6
    Image.radial_gradient("L").resize((1500, 300)).save("large.jpg", exif=exif)
    with Endpoint(world_endpoint(extras=True)) as one:
        yield one


def saved(strategy, server):
    student = HostedModel(name="m", base_url=server.url)
    Experience(task="vqa", strategy=strategy, needs=tuple(strategy.needs), student=student.info().identity).save(
        "e.json"
    )
    return student


def taken(server):
    bodies = server.bodies
    server.bodies = []
    return sorted({json.dumps(body, sort_keys=True) for body in bodies})


def by_the_pipeline(command, server, image):
    rows = [{"image": image, "instruction": text, "answers": "x"} for text in INSTRUCTIONS]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command("evaluate", "experience=e.json", "data.path=rows.jsonl", *hosted(server, "student"))
    return [row["prediction"] for row in read("out/predictions.jsonl")], taken(server)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_python_file_sends_the_pipelines_very_requests(command, server, strategy):
    student = saved(strategy, server)
    expected = by_the_pipeline(command, server, "large.jpg")
    command("export", "experience=e.json", "format=python")
    exported = runpy.run_path("experience.py")["Experience"]()
    ours = Experience.load("e.json")
    assert ([exported.answer("large.jpg", text) for text in INSTRUCTIONS], taken(server)) == expected
    image = Image.open("small.jpg")
    expected = [ours.clarify(image, text, student) for text in INSTRUCTIONS], taken(server)
    assert ([exported.clarify(image, text) for text in INSTRUCTIONS], taken(server)) == expected
    history = [user("what is this", photo(3, kind="JPEG")), {"role": "assistant", "content": "Item 5."}]
    expected = [ours.answer(None, text, student, history=history).text for text in INSTRUCTIONS], taken(server)
    assert ([exported.answer(None, text, history) for text in INSTRUCTIONS], taken(server)) == expected
    lines = Path("experience.py").read_text().splitlines()
    assert len(lines) <= 500
    assert any(line.startswith("PROMPT = ") for line in lines[:40])


def test_the_python_file_needs_only_openai_and_pillow(command, server):
    student = saved(STRATEGIES[1], server)
    expected = f"{Experience.load('e.json').answer('small.jpg', INSTRUCTIONS[0], student)}\n", taken(server)
    command("export", "experience=e.json", "format=python")
    absent = "numpy evaluate optimize torch".split()
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent})); "
    code += "runpy.run_path('experience.py', None, '__main__')"
    done = subprocess.run([sys.executable, "-c", code, "small.jpg", INSTRUCTIONS[0]], capture_output=True, text=True)
    assert (done.stdout, taken(server)) == expected, done.stderr


def test_the_served_mlflow_model_sends_the_pipelines_very_requests(command, server):
    saved(STRATEGIES[-1], server)
    expected = by_the_pipeline(command, server, "small.jpg")
    command("export", "experience=e.json", "format=mlflow", "to=model")
    port = free_port()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    serve = [sys.executable, "-m", "mlflow", "models", "serve", "-m", "model", "--env-manager=local", f"--port={port}"]
    process = subprocess.Popen(serve, env=os.environ | {"PATH": path}, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: listens(port))
        image = base64.b64encode(Path("small.jpg").read_bytes()).decode()
        body = json.dumps({"dataframe_records": [{"image": image, "instruction": text} for text in INSTRUCTIONS]})
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", body.encode(), {"Content-Type": "application/json"}
        )
        answers = json.load(urllib.request.urlopen(request, timeout=60))["predictions"]
    finally:
        kill(process)
    assert ([one["answer"] for one in answers], taken(server)) == expected


def test_what_a_format_cannot_run_is_named(command, server):
    saved(guarded(prompt=PROMPT, rewriters=REWRITERS, combine="likelihood"), server)
    with pytest.raises(SystemExit, match=r"Likelihood.*serve"):
        command("export", "experience=e.json", "format=python")
    assert not Path("experience.py").exists()


def test_training_text_is_warned_of(command, server, capsys):
    saved(STRATEGIES[-1], server)
    command("export", "experience=e.json", "format=yaml")
    assert all(example.clear in Path("experience.yaml").read_text() for example in EXAMPLES)
    assert "training rows" in capsys.readouterr().err


def test_the_champion_and_any_candidate_are_exported_and_fit_the_published_schema(command, server, workplace):
    from jsonschema import validate

    store = f"sqlite:///{workplace}/own.db"  # a store has one champion, and the shared one may have its own
    write_world(Path())
    summary = command("optimize", "data.path=rows.jsonl", "rounds=1", "seeds=1", f"mlflow.uri={store}", *hosted(server))
    runs = {child.info.run_name: child.info.run_id for child in children(client_of(store), summary["run_id"])}
    command("export", "run=champion", "to=deploy/a.json", f"mlflow.uri={store}")
    command("export", f"run={runs['frame 1']}", "to=b.json", f"mlflow.uri={store}")
    assert read("deploy/a.json") == read("out/experience.json")
    assert "Short answer" in read("b.json")["strategy"]["prompt"]["template"]
    schema = read(ROOT / "docs/experience.schema.json")
    assert schema == Experience.model_json_schema()
    for file in (
        "deploy/a.json",
        "b.json",
        *ROOT.glob("artifacts/[!r]*/experience.json"),
        ROOT / "artifacts/ris/experience.json",
    ):
        validate(read(file), schema)


def test_answering_with_a_hosted_student_imports_nothing_heavy(server):
    saved(STRATEGIES[0], server)
    code = f"""
import sys, pathlib, PIL.Image
from evaluate.models import HostedModel
from optimize.experience import Experience
images = ["small.jpg", pathlib.Path("small.jpg").read_bytes(), PIL.Image.open("small.jpg")]
student = HostedModel(name="m", base_url="{server.url}")
print(*Experience.load("e.json").answer_all([(one, "What colour is item 2?") for one in images], student))
print({{"torch", "ray", "mlflow", "hydra"}} & set(sys.modules))"""
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert done.stdout == "colour2 colour2 colour2\nset()\n", done.stderr


def test_an_export_that_cannot_be_written_leaves_the_deployed_file_in_place(command, server, monkeypatch):
    def full_disk(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    saved(STRATEGIES[0], server)
    Path("deployed.json").write_text("the old one")
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(SystemExit, match="No space"):
        command("export", "experience=e.json", "to=deployed.json")
    assert Path("deployed.json").read_text() == "the old one"
