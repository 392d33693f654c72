"""A second model as a part of the experience, from the key to each way of deploying it."""

import base64
import re
import runpy
from contextlib import ExitStack
from pathlib import Path

import pytest

import visual_o1
from evaluate.errors import UserError
from evaluate.models import HostedModel
from optimize.experience import Experience
from tests.commands import hosted, read
from tests.pipelines.proxy.servers import asking, proxy_of, running
from tests.scripted import Endpoint, completion, texts_of, world_reply, write_world

pytestmark = pytest.mark.slow


def student_reply(body):
    """It cannot rewrite. It is sure of one of the two vague wordings, and gets that one right."""
    last = texts_of(body)[-1]
    text, probability = world_reply(texts_of(body))
    if "Rewrite" in last:
        text = "Is it nice?"
    elif found := re.search(r"doodad no(\d+)", last):
        text = f"colour{found[1]}"
        probability = 0.95
    return 200, completion(text, probability=probability if body.get("logprobs") else None)


def second_reply(body):
    return 200, completion(world_reply(texts_of(body))[0])


def keys_of(server):
    return {"name": "m", "base_url": server.url}


@pytest.fixture(scope="module")
def servers():
    with ExitStack() as stack:
        yield stack.enter_context(Endpoint(student_reply)), stack.enter_context(Endpoint(second_reply))


@pytest.fixture(scope="module")
def learned(servers, store, tmp_path_factory):
    """Through real Ray."""
    folder = tmp_path_factory.mktemp("second")
    (student, second) = servers
    priced = {"name": "big", "images": False, "prompt_price": 1, "completion_price": 2}
    return visual_o1.optimize(
        write_world(folder),
        student=keys_of(student),
        teacher=keys_of(student),
        disambiguator=keys_of(second) | priced,
        ablation={"no_reflection": True},
        mlflow={"uri": store},
        cache_dir=folder / "cache",
        output_dir=folder / "run",
    )


def test_it_is_called_without_images_and_only_where_the_student_is_unsure(learned, servers):
    results = learned.summary["results"]
    assert (results["framed"]["ambiguous"]["score"], results["selected"]["ambiguous"]["score"]) == (0.5, 1)
    assert results["selected"]["ambiguous"]["calls_per_row"] == 2, "three calls on one half, and one on the other"
    assert results["selected"]["general"]["calls_per_row"] == 1
    assert (learned.experience.format, learned.experience.disambiguator["name"]) == (4, "big")
    assert learned.frame.disambiguator is None
    assert all(isinstance(one["content"], str) for body in servers[1].bodies for one in body["messages"])
    assert 0 < learned.summary["cost"]["disambiguator_calls"] <= len(servers[1].bodies)


def test_the_students_own_rewriters_stay_with_the_student(learned):
    own = [one for one in learned.summary["candidates"] if one["name"] in ("your examples", "nearest examples")]
    assert own
    assert all(one["target"] == 0 for one in own)


def test_score_is_shown_against_added_cost(learned):
    points = learned.summary["disambiguator"]["points"]
    assert [(one["calls"], one["score"]) for one in (points[0], points[-1])] == [(0, 0.5), (0.5, 1)]
    assert all(one["name"].startswith("disambiguator") for one in points[1:])
    assert points[-1]["money"] == pytest.approx(0.5 * (7 + 2 * 2) / 1e6)
    assert "price of 1,000 rows" in (learned.output_dir / "report.html").read_text()


def test_the_file_alone_sends_nothing_and_the_student_never_stands_in(learned, servers):
    experience = Experience.load(learned.output_dir)
    image = learned.output_dir.parent / "3.png"
    student, second = (HostedModel(**keys_of(server)) for server in servers)
    with pytest.raises(UserError, match="Name the disambiguator yourself"):
        experience.answer(image, "thingy 3, shade", student)
    answer = experience.answer(image, "thingy 3, shade", student, disambiguator=second)
    assert (answer.text, [step.role for step in answer.steps]) == ("colour3", ["student", "second model", "student"])
    assert experience.clarify(image, "thingy 3, shade", student, disambiguator=second) == "What colour is item 3?"


def test_ask_and_evaluate_take_it(learned, servers, command, capsys):
    folder = learned.output_dir
    keys = [f"experience={folder}", *hosted(servers[0], "student"), *hosted(servers[1], "disambiguator")]
    keys.append("disambiguator.images=false")
    command("ask", *keys, f"image={folder.parent / '3.png'}", "instruction=thingy 3, shade")
    assert capsys.readouterr().out == "colour3\n"
    summary = command("evaluate", *keys, f"data.path={folder.parent / 'rows.jsonl'}", "strategies=[direct]")
    assert summary["results"]["experience"]["ambiguous"]["score"] == 1


def test_the_proxy_calls_it_without_the_clients_key(learned, servers, workplace):
    keys = [*hosted(servers[0], "student"), *hosted(servers[1], "disambiguator"), "pass_keys=true"]
    with running(proxy_of(f"experience={learned.output_dir}", *keys)) as proxy:
        completed = proxy.client("the-clients-own").chat.completions.create(**asking())
    assert completed.choices[0].message.content == "colour3"
    assert (servers[0].keys[-1], servers[1].keys[-1]) == ("Bearer the-clients-own", "Bearer no-key")


def test_both_exports_call_it(learned, command):
    import mlflow.pyfunc
    import pandas

    image = learned.output_dir.parent / "3.png"
    command("export", f"experience={learned.output_dir}", "format=python")
    assert runpy.run_path("experience.py")["Experience"]().answer(image, "thingy 3, shade") == "colour3"
    command("export", f"experience={learned.output_dir}", "format=mlflow")
    rows = pandas.DataFrame(
        [{"image": base64.b64encode(image.read_bytes()).decode(), "instruction": "thingy 3, shade"}]
    )
    assert list(mlflow.pyfunc.load_model("experience-model").predict(rows)["answer"]) == ["colour3"]


def test_an_experience_that_does_without_it_does_not_name_it(servers, command):
    with Endpoint(lambda _: (200, completion("Is it nice?"))) as useless:
        keys = [*hosted(servers[0]), *hosted(useless, "disambiguator"), "ablation.no_reflection=true", "seeds=1"]
        summary = command("optimize", f"data.path={write_world(Path(), photos=24)}", *keys)
    assert summary["cost"]["disambiguator_calls"]
    assert "disambiguator" not in read("out/experience.json")
