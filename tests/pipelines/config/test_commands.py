"""What is refused or done before any model or cluster starts."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pipelines import ask, evaluate, export, finetune, optimize, preview, screen
from pipelines.__main__ import COMMANDS
from pipelines.cluster import session
from pipelines.config.compose import compose
from tests.commands import ROOT
from tests.scripted import write_world


@pytest.fixture(autouse=True)
def no_cluster(workplace, monkeypatch):
    for module in (session, finetune):
        monkeypatch.setattr(module, "cluster", lambda _: pytest.fail("the cluster was started"))
    monkeypatch.delenv("NO_SUCH_KEY", raising=False)
    write_world(workplace, photos=8)


@pytest.mark.parametrize(
    ("command", "arguments", "cause"),
    [
        (optimize, "data.path=gone.jsonl", "gone.jsonl does not exist"),
        (optimize, "data.path=bad.jsonl", "line 1: not valid JSON"),
        (optimize, "data.path=text.jsonl", "rows.jsonl is unreadable"),
        (optimize, "data.path=bare.jsonl", "answers is missing"),
        (optimize, "rounds=-1", "rounds=-1"),
        (optimize, "round=2", "Did you mean rounds"),
        (optimize, "+typo=1", "Unknown key typo"),
        (optimize, "+student.typo=1", "Unknown key student.typo"),
        (optimize, "student=gpt", "smolvlm_256m"),
        (optimize, "student=hf", "student.name is missing"),
        (optimize, "teacher=openai teacher.name=m teacher.api_key_env=NO_SUCH_KEY", "needs a key"),
        (optimize, "metric=f1", "token_f1"),
        (optimize, "seeds=[", "cannot be read"),
        (optimize, "prompt.template=rows.jsonl", "lacks {instruction}"),
        (optimize, "data.path=rows.jsonl data.limit=3", "validation split has no"),
        (optimize, "data.path=rows.jsonl rounds=50", "rounds=50"),
        (optimize, "data.path=rows.jsonl budget.student_calls=5", "Give at least"),
        (optimize, "data.path=rows.jsonl gate.slices=[sight]", "site"),
        (evaluate, "strategies=[magic]", "describe_then_text_qa, direct, empirical"),
        (evaluate, "adapter=.", "no adapter_config.json"),
        (evaluate, "experiment=none", "budgets"),
        (evaluate, "task=synthesis", "task.generator.name"),
        (evaluate, "task=ris task.segmenter._target_=builtins.object", "segment(image, phrase)"),
        (evaluate, "student=azure student.name=m", "Azure needs base_url"),
        (evaluate, "student=vllm student.name=m budget.money=1", "prompt_price"),
        (evaluate, "data.path=rows.jsonl data.columns.image=photo", "no column 'photo'"),
        (finetune, "student=ollama student.name=m", "needs the student's weights"),
        (finetune, "augmentation=more", "noised"),
        (finetune, "task=ris", "task=vqa"),
        (screen, "task=ris draft_answers=true", "written answers"),
        (evaluate, "experience=gone.json", "gone.json does not exist"),
        (evaluate, "data.path=rows.jsonl predictions=rows.jsonl", "needs id and prediction"),
        (export, "run=latest", "Run optimize first"),
        (export, "format=pdf", "json"),
        (ask, "image=0.png", "instruction is missing"),
    ],
)
def test_bad_input_ends_in_one_message_before_a_model_loads(command, arguments, cause):
    Path("bad.jsonl").write_text("{oops\n")
    Path("text.jsonl").write_text('{"image": "rows.jsonl", "instruction": "x", "answers": ["y"]}')
    Path("bare.jsonl").write_text('{"image": "0.png", "instruction": "x"}')
    with pytest.raises(SystemExit) as ending:
        command.main(arguments.split())
    assert cause in ending.value.code


def test_an_instruction_needs_no_inner_quotes_and_is_never_expanded():
    text = 'the "far" one, what\'s it? é ${oc.env:HOME} a=b'
    assert compose("ask", [f"instruction={text}"]).values["instruction"] == text


def test_a_preview_reads_back_as_the_same_rows(capsys):
    preview.main(["data.path=rows.jsonl"])
    Path("again.jsonl").write_text(printed := capsys.readouterr().out)
    preview.main(["data.path=again.jsonl"])
    assert capsys.readouterr().out == printed
    assert json.loads(printed.splitlines()[1]) == json.loads(Path("rows.jsonl").read_text().splitlines()[1])


@pytest.mark.parametrize("name", [file.stem for file in (ROOT / "conf/experiment").glob("*.yaml")])
def test_each_experiment_has_a_plan(name, capsys):
    (finetune if name == "lora" else evaluate).main([f"+experiment={name}", "dry_run=true"])
    assert "at most" in capsys.readouterr().out


def test_a_dry_run_names_the_photos_the_host_and_the_price_and_leaves_nothing(capsys):
    student = ["student=openai", "student.name=m", "student.prompt_price=2", "student.completion_price=8"]
    optimize.main(["data.path=rows.jsonl", *student, "student.api_key_env=NO_SUCH_KEY", "dry_run=true", "output_dir=o"])
    printed = capsys.readouterr().out
    assert "up to 8 photos go to api.openai.com" in printed
    assert float(re.search(r"([\d.]+) at your prices", printed)[1]) > 0
    assert not Path("o").exists()
    assert not Path("artifacts/runs/mlflow.db").exists()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_examples_and_explains_every_key(name, capsys):
    importlib.import_module(f"pipelines.{name}").main(["--help"])
    examples, keys = capsys.readouterr().out.split("Keys:")
    assert f"\nvisual-o1 {name} " in examples
    assert ("student.base_url=" in keys) == (name not in ("preview", "screen"))
    assert [line for line in re.findall(r"(?m)^  [\w.]+=.*", keys) if not re.search(r"\S  +\w", line)] == []


def test_predictions_need_no_photos_and_a_missing_one_is_counted(capsys, store):
    for photo in Path().glob("*.png"):
        photo.unlink()
    lines = [{"id": f"{n}-0", "prediction": f"colour{n % 4}"} for n in range(7)]
    Path("mine.jsonl").write_text("\n".join(map(json.dumps, lines)))
    arguments = ["data.path=rows.jsonl", "predictions=mine.jsonl", "output_dir=out", f"mlflow.uri={store}"]
    evaluate.main(arguments)
    general = json.loads(Path("out/summary.json").read_text())["results"]["predictions"]["general"]
    assert (general["n"], general["failed"], general["score"]) == (7, 1, pytest.approx(4 / 7))
    assert "17 rows failed or have no prediction" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="metric: was None, is bleu1"):
        evaluate.main([*arguments, "metric=bleu1"])


def test_a_users_own_config_folder_is_searched():
    Path("mine/student").mkdir(parents=True)
    Path("mine/student/own.yaml").write_text("_target_: my.Model\n")
    assert compose("optimize", ["student=own"], "mine").values["student"] == {"_target_": "my.Model"}


def test_a_file_that_hides_one_of_our_packages_is_named():
    Path("optimize.py").touch()
    code = f"import sys; sys.path.append({str(Path(preview.__file__).parents[1])!r}); import pipelines"
    assert "optimize.py hides" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
