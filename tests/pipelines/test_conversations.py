"""Rows with earlier turns, a system text, or no answer."""

import json
import runpy
from pathlib import Path

import pytest

import visual_o1
from evaluate.models import Abilities
from optimize.experience import Experience
from tests.commands import ROOT, read
from tests.scripted import Endpoint, Scripted, completion, replying, world_endpoint, world_student, write_world

HISTORY = [{"role": "user", "content": "Is there a mug?"}, {"role": "assistant", "content": "Yes, by the sink."}]


@pytest.fixture
def keys(workplace, store, without_ray):
    return {"student": world_student(), "mlflow": {"uri": store}}


def test_every_call_of_every_strategy_sees_the_earlier_turns(keys):
    rows = [row | {"history": HISTORY} for row in read(write_world(Path(), photos=1))]
    strategies = [file.stem for file in (ROOT / "conf/strategy").glob("*.yaml")]
    keys["student"] = student = replying("a mug, a sink", abilities=Abilities(logprob=True))
    visual_o1.evaluate(rows, strategies=strategies, experience=Experience.shipped(), **keys)
    assert len(student.requests) > len(strategies)
    assert all("Yes, by the sink." in " ".join(turn.text for turn in one.turns) for one in student.requests)
    assert all(len(one.images) <= 1 for one in student.requests)


def test_every_strategy_reads_a_hosted_models_tags_as_it_does_a_local_ones(keys):
    said = (
        "<step>It is red.</step><reward>1</reward><clear_instruction>Which hue?</clear_instruction><answer>red</answer>"
    )
    rows = read(write_world(Path(), photos=1))
    strategies = [file.stem for file in (ROOT / "conf/strategy").glob("*.yaml")]
    with Endpoint(lambda _: (200, completion(said))) as server:
        found = []
        for student in (replying(said), visual_o1.HostedModel(name="m", base_url=server.url)):
            folder = visual_o1.evaluate(rows, strategies=strategies, **keys | {"student": student}).output_dir
            found.append({(row["strategy"], row["prediction"]) for row in read(folder / "predictions.jsonl")})
    assert found[0] == found[1] > {("instantial", "red"), ("describe_decide", "red")}


def test_a_chat_logs_system_text_and_the_users_own_words_reach_the_answer(keys, command):
    system = {"role": "system", "content": "Contesta con una frase."}
    log = []
    for row in read(write_world(Path(), photos=24)):
        content = [
            {"type": "image_url", "image_url": {"url": row.pop("image")}},
            {"type": "text", "text": row.pop("instruction")},
        ]
        log.append(row | {"messages": [system, *HISTORY, {"role": "user", "content": content}]})
    Path("log.jsonl").write_text("\n".join(map(json.dumps, log)))
    experience = visual_o1.optimize(
        "log.jsonl", teacher=world_student(), rounds=1, seeds=1, output_dir="run", **keys
    ).selected
    asked = [one for one in keys["student"].requests if one.images]
    assert {one.turns[0].text for one in asked} == {system["content"]}
    assert not any("word" in one.turns[-1].text or "Short answer" in one.turns[-1].text for one in asked)

    command("export", "experience=run/experience.json", "format=python")
    with Endpoint(world_endpoint(extras=True)) as server:
        student = visual_o1.HostedModel(name="scripted", base_url=server.url)
        assert experience.answer("3.png", "thingy 3, shade", student, history=HISTORY).text == "colour3"
        ours, server.bodies = server.bodies, []
        exported = runpy.run_path("experience.py")["Experience"](base_url=server.url)
        assert exported.answer("3.png", "thingy 3, shade", HISTORY) == "colour3"
    assert server.bodies == ours
    assert ours[-1]["messages"][:3] == [system, *HISTORY]
    assert all(text in json.dumps(ours[-1]["messages"][-1]) for text in ("thingy 3, shade", "What colour is item 3?"))


def test_rows_without_answers_are_counted_never_scored_and_give_examples(keys):
    rows = read(write_world(Path(), photos=24))
    rows = [row | ({"answers": None} if row["id"].endswith("-2") else {"clear": None}) for row in rows]
    result = visual_o1.optimize(rows, teacher=world_student(), rounds=1, seeds=1, **keys)
    assert (result.summary["unlabelled"], result.summary["results"]["direct"]["ambiguous"]["n"]) == (24, 6)
    assert "gimme hue" in result.selected.text()


def test_a_judge_scores_by_its_rubric_alone_and_is_checked_against_the_labelled_rows(keys):
    rows = [row | {"answers": None} if n >= 18 else row for n, row in enumerate(read(write_world(Path(), photos=12)))]
    lenient = Scripted(lambda request: "Yes" if request.images else "No", name="judge")
    Path("rubric.txt").write_text("The answer is correct if it is polite.")
    summary = visual_o1.evaluate(rows, metric="judge", judge=lenient, task={"rubric": "rubric.txt"}, **keys).summary
    assert (summary["results"]["direct"]["general"]["n"], summary["results"]["direct"]["general"]["score"]) == (12, 0.5)
    assert summary["judge_agreement"] == {"rows": 18, "agreement": pytest.approx(1 / 3), "kappa": 0}
