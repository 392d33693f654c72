"""Lessons, from the commands."""

import json
import runpy
from pathlib import Path

import pytest
import yaml

from evaluate.models import HostedModel
from optimize.experience import Experience
from tests import jargon
from tests.commands import client_of, hosted, read
from tests.jargon import MEANINGS, as_log, write_jargon
from tests.scripted import Endpoint, completion

pytestmark = pytest.mark.slow

COAT = '"coat" asks for the colour of the thing.'


@pytest.fixture
def server():
    with Endpoint(jargon.endpoint()) as one:
        yield one


def score(summary, entry, kind="ambiguous"):
    return summary["results"][entry][kind]["score"]


def test_lessons_are_in_the_summary_mlflow_the_report_and_every_export(command, server, store, capsys):
    data = f"data.path={write_jargon(Path(), plain_sense=False)}"
    summary = command("optimize", data, *hosted(server))
    assert (summary["verdict"]["action"], score(summary, "selected")) == ("deploy", 1)
    assert {one["id"] for one in summary["lessons"] if one["frozen"]} == MEANINGS.keys()
    assert COAT in capsys.readouterr().out
    assert COAT.replace('"', "&#34;") in Path("out/report.html").read_text()
    assert any(line.get("lessons") == ["coat"] for line in read("out/predictions.jsonl"))
    table = read(client_of(store).download_artifacts(summary["run_id"], "lessons.json", "."))
    assert [(row[1], row[-2]) for row in table["data"]] == [
        (one["text"], one["evidence"]["fixed"]) for one in summary["lessons"]
    ]

    stored = read("out/experience.json")
    assert (stored["format"], next(iter(stored))) == (4, "lessons")
    assert "{instruction" in stored["strategy"]["prompt"]["template"]
    for kind in ("text", "yaml", "python"):
        command("export", "experience=out", f"format={kind}")
    assert "It scored 100.0 on vague rows" in capsys.readouterr().out
    pasted = command(
        "evaluate", data, "data.split=test", "prompt.template=experience.txt", *hosted(server, "student"), out="pasted"
    )
    assert score(pasted, "direct") == 1
    assert runpy.run_path("experience.py")["Experience"]().answer("3.png", "coat valve") == jargon.fact(3, "colour")

    content = yaml.safe_load(Path("experience.yaml").read_text())
    assert next(iter(content)) == "lessons"
    content["lessons"] = [one for one in content["lessons"] if one["id"] != "coat"] + [
        {"text": '"hide" means colour', "when": "hide"}
    ]
    Path("edited.yaml").write_text(yaml.safe_dump(content))
    edited = command("evaluate", data, "experience=[out,edited.yaml]", *hosted(server, "student"), out="edited")
    assert score(edited, "experience: edited") < score(edited, "experience: out") == 1
    answer = Experience.load("edited.yaml").answer("3.png", "hide valve", jargon.student())
    assert (answer.text, [lesson.id for lesson in answer.lessons]) == (jargon.fact(3, "colour"), ["hide"])


def test_where_the_winner_is_no_single_prompt_the_text_is_the_best_that_is_with_its_own_score(command, server, capsys):
    data = f"data.path={write_jargon(Path())}"
    summary = command("optimize", data, *hosted(server))
    command("export", "experience=out", "format=text")
    said, test = capsys.readouterr().out, summary["pasteable"]["test"]
    assert "cannot be one prompt" in said
    assert f"It scored {100 * test['ambiguous']:.1f} on vague rows and {100 * test['general']:.1f} on general" in said
    pasted = command(
        "evaluate", data, "data.split=test", "prompt.template=experience.txt", *hosted(server, "student"), out="pasted"
    )
    assert test == {kind: score(pasted, "direct", kind) for kind in test} != {"ambiguous": 1, "general": 1}


def test_a_log_without_references_teaches_by_its_corrections_and_the_verdict_says_what_was_measured(command, server):
    labelled = write_jargon(Path(), photos=80)
    summary = command("optimize", f"data.path={as_log(labelled)}", *hosted(server))
    assert summary["verdict"]["action"] == "deploy"
    assert "scored by agreement" in summary["verdict"]["text"]
    assert "may rest on one person" in summary["verdict"]["text"]
    assert {(one["id"], one["source"]) for one in summary["lessons"] if one["frozen"]} == {
        (word, "correction") for word in MEANINGS
    }
    checked = command("evaluate", f"data.path={labelled}", "experience=out", *hosted(server, "student"), out="checked")
    assert (score(checked, "experience"), score(checked, "experience", "general")) == (1, 1)


def test_a_glossary_is_tested_without_a_teacher_and_the_ending_says_what_became_of_each_line(command, server, capsys):
    Path("words.txt").write_text('"coat" means the colour\n"skin" means the maker\n"flange" means a rim\n')
    summary = command("optimize", f"data.path={write_jargon(Path())}", "lessons=words.txt", "rounds=0", *hosted(server))
    said = capsys.readouterr().out
    assert 'Your lesson is kept (no row could test it): "flange"' in said
    assert "Your lesson is left out (wrong" in said
    assert [lesson.id for lesson in Experience.load("out/experience.json").lessons] == ["coat", "flange"]
    assert summary["cost"]["teacher_calls"] == 0


@pytest.mark.parametrize("name", ["optimize", "evaluate"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [([], "task.answer_field=answer."), (["task.answer_field=result"], "They have: answer, confidence")],
)
def test_json_replies_stop_the_run_after_a_few_calls_unless_their_field_is_named(command, name, keys, message):
    with Endpoint(jargon.endpoint(as_json=True)) as server, pytest.raises(SystemExit, match=message):
        command(name, f"data.path={write_jargon(Path())}", *keys, *hosted(server, *["student"] * (name == "evaluate")))
    assert len(server.bodies) <= 6


def test_sentences_around_the_references_stop_a_run_that_may_not_ask_for_less(command):
    def respond(body):
        said = jargon.endpoint()(body)[1]["choices"][0]["message"]["content"]
        return 200, completion(f"<result>{said}</result>")

    Path("system.txt").write_text("Reply in XML.")
    rows = [row for row in read(write_jargon(Path())) if not row["ambiguous"]]
    with Endpoint(respond) as server, pytest.raises(SystemExit, match="hold the references among other words"):
        command(
            "optimize",
            f"data.path={jargon.write_rows(Path('plain.jsonl'), rows)}",
            "prompt.system=system.txt",
            *hosted(server),
        )


def test_an_application_that_replies_in_json_learns_lessons_and_asks_back_inside_its_schema(command):
    rows = read(write_jargon(Path(), meanings={word: one for word, one in MEANINGS.items() if one != "rust"}))
    rows += [
        row | {"id": f"{row['id']}x", "instruction": f"that one {row['id']}", "answers": [row["id"]]}
        for row in rows[::4]
    ]
    Path("system.txt").write_text(jargon.SYSTEM)
    keys = ["prompt.system=system.txt", "task.answer_field=answer", "abstain.reply=Which one do you mean?"]
    with Endpoint(jargon.endpoint(as_json=True)) as server:
        summary = command(
            "optimize", f"data.path={jargon.write_rows(Path('rows.jsonl'), rows)}", *keys, *hosted(server)
        )
        assert any(jargon.SYSTEM in json.dumps(body["messages"][-1]) for body in server.bodies), "the teacher sees it"
        student, experience = HostedModel(name="m", base_url=server.url), Experience.load("out")
        clear, vague = (experience.answer("3.png", text, student) for text in ("coat valve", "the usual"))
    assert summary["verdict"]["action"] == "deploy"
    errors = {name: one["ambiguous"]["metrics"]["wrong_when_answered"] for name, one in summary["results"].items()}
    assert errors["selected"] < 0.2 < 0.8 < errors["direct"]
    assert json.loads(clear.text) == {"answer": jargon.fact(3, "colour"), "confidence": 0.9}
    assert json.loads(vague.text) == {"answer": "Which one do you mean?", "confidence": 0.3}
    assert (vague.status, len(vague.steps)) == ("declined", 1)


def test_one_users_corrections_make_no_lesson_and_those_of_several_do(command, server):
    log = read(as_log(write_jargon(Path(), photos=80)))
    for number, row in enumerate(log):
        is_about_coats = "coat" in json.dumps(row.get("history", ""))
        row["user"] = "the one" if is_about_coats else f"user {number % 60}"
    summary = command("optimize", f"data.path={jargon.write_rows(Path('users.jsonl'), log)}", *hosted(server))
    assert {word for one in summary["lessons"] if one["frozen"] for word in one["when"]} == MEANINGS.keys() - {"coat"}
    assert "colour" not in Path("out/experience.json").read_text()
    assert "one person" not in summary["verdict"]["text"]


def test_json_counts_wherever_it_stands_and_a_reply_without_any_is_a_parse_failure(command):
    forms = ["Here it is: {}", "```json\n{}\n```\nUse {{care}}.", "{}", "I cannot fill in the form."]
    rows = [row for row in read(write_jargon(Path(), photos=16, plain_sense=False)) if not row["ambiguous"]]

    def respond(body):
        said = jargon.endpoint(as_json=True)(body)[1]["choices"][0]["message"]["content"]
        return 200, completion(forms[len(server.bodies) % 4].format(said))

    keys = [f"data.path={jargon.write_rows(Path('plain.jsonl'), rows)}", "task.answer_field=answer"]
    with Endpoint(respond) as server:
        summary = command("evaluate", *keys, *hosted(server, "student"), "student.concurrency=1")
    scores = summary["results"]["direct"]["general"]
    assert (scores["score"], scores["parse_failures"]) == (0.75, 4)
