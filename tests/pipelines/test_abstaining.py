"""Learning when not to answer, from the keys to the deployed experience."""

from dataclasses import replace
from pathlib import Path

import pytest

import visual_o1
from evaluate.errors import UserError
from optimize.experience import Experience
from tests.commands import hosted, read
from tests.scripted import Endpoint, completion, texts_of
from tests.unsure import REPLY, reply_to, unsure_student, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def optimize(workplace, store, without_ray):
    def run(student=None, output_dir="run", **keys):
        models = {"student": student or unsure_student(), "teacher": unsure_student()}
        quick = {"search": {"max_calls_per_request": 1}, "ablation": {"no_reflection": True}}
        rows = write_rows(Path(), 80)
        return visual_o1.optimize(rows, **models, **quick, mlflow={"uri": store}, output_dir=output_dir, **keys)

    return run


def test_unanswerable_works_under_the_users_own_template_and_its_gain_stands_apart(optimize):
    Path("mine.txt").write_text("Tell me: {instruction}")
    result = optimize(task={"unanswerable": True}, prompt={"template": "mine.txt", "frames": False})
    summary = result.summary
    gains = result.summary["abstention"]["gains"]
    assert (summary["metric"], summary["verdict"]["action"]) == ("accuracy", "deploy")
    assert result.experience.strategy.prompt.template == "Tell me: {instruction}"
    assert [one["difference"] for one in gains.values()] == pytest.approx([0, 0, 1 / 3], abs=0.03)
    assert gains["declining"]["difference"] == pytest.approx(summary["verdict"]["over"]["direct"]["difference"])
    curve = summary["abstention"]["curve"]
    assert curve[0]["error"] < 0.2
    assert curve[-1]["coverage"] == 1
    assert curve[-1]["error"] == pytest.approx(summary["abstention"]["entries"]["direct"]["error"])
    assert "wrong answers against the share of rows answered" in Path("run/report.html").read_text()
    declined = [line for line in read(Path("run/predictions.jsonl")) if line.get("status") == "declined"]
    assert {line["prediction"] for line in declined} == {"Unanswerable"}
    assert all(line["guess"] and line["confidence"] < 0.3 for line in declined)


def test_a_limit_holds_is_kept_by_evaluate_and_is_not_deployed_once_it_breaks(optimize, store):
    result = optimize(abstain={"max_error": 0.3})
    selected = result.summary["abstention"]["entries"]["selected"]
    assert result.summary["verdict"]["action"] == "deploy"
    assert selected["error"] < 0.3 < selected["coverage"]

    def evaluated(student, experience=result.experience, **keys):
        keys |= {"experience": experience, "strategies": ["direct"], "mlflow": {"uri": store}}
        return visual_o1.evaluate("rows.jsonl", student=student, **keys).summary

    Path("other.json").write_text(
        Path("run/experience.json").read_text().replace('"max_error": 0.3', '"max_error": 0.2')
    )
    with pytest.raises(UserError, match="different terms"):
        evaluated(unsure_student(), ["run", "other.json"])
    with pytest.raises(UserError, match="not comparable"):
        evaluated(unsure_student(), "other.json", baseline="run")

    assert evaluated(unsure_student())["abstention"]["entries"]["selected"] == selected
    drifted = unsure_student()
    script = drifted.script
    drifted.name = "drifted"
    drifted.script = lambda request: replace(script(request), logprob=-0.1)
    verdict = evaluated(drifted)["verdict"]
    assert (verdict["action"], verdict["reason"]) == ("keep", "error limit")
    assert "does not hold" in verdict["sentences"][0]


def test_a_limit_out_of_reach_deploys_nothing_however_good_the_frame(optimize):
    student = unsure_student(telling=False)
    script = student.script
    student.script = lambda request: script(request) if "Short answer" in request.turns[-1].text else "no"
    summary = optimize(student, abstain={"max_error": 0.2}).summary
    assert summary["abstention"]["gains"]["the frame"]["ci"][0] > 0
    assert (summary["verdict"]["action"], summary["abstention"]["within_limit"]) == ("keep", False)
    assert "out of reach" in summary["verdict"]["sentences"][0]


def test_the_users_reply_reaches_ask_and_the_next_run(command, capsys):
    def respond(body):
        text, probability = reply_to(texts_of(body)[-1])
        return 200, completion(text, probability=probability if body.get("logprobs") else None)

    quick = [f"data.path={write_rows(Path(), 48)}", "search.max_calls_per_request=1", "ablation.no_reflection=true"]
    with Endpoint(respond) as server:
        quick += ["prompt.frames=false", *hosted(server)]
        summary = command("optimize", f"abstain.reply={REPLY}", *quick)
        assert (summary["metric"], summary["abstention"]["wrong_cost"]) == ("utility", 1)
        assert "always declining" in summary["baselines"]
        capsys.readouterr()
        command(
            "ask", "experience=out/experience.json", "image=0.png", "instruction=item 902", *hosted(server, "student")
        )
        assert capsys.readouterr().out.strip() == REPLY
        with pytest.raises(SystemExit, match=r"Decliner.*serve"):
            command("export", "experience=out/experience.json", "format=python")

        Experience.load("out").save("edited.yaml")
        assert Experience.load("edited.yaml") == Experience.load("out")
        again = command("optimize", "start=out", *quick, out="again")
    assert again["abstention"]["reply"] == REPLY
    assert (again["verdict"]["action"], again["selected"].count("declining")) == ("keep", 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"abstain": {"wrong_cost": 1, "max_error": 0.1}}, "Give one of them"),
        ({"abstain": {"max_error": 30}}, "max_error"),
        ({"abstain": {"wrong_cost": -1}}, "wrong_cost"),
        ({"abstain": {"reply": " "}}, "reply"),
        ({"abstain": {"wrong_cost": 1}, "method": "paper"}, "method=search"),
        ({"abstain": {"wrong_cost": 1}, "task": "matching"}, "task=matching"),
    ],
)
def test_terms_that_cannot_be_met_are_refused_before_any_call(workplace, keys, message):
    student = unsure_student()
    with pytest.raises(UserError, match=message):
        visual_o1.optimize(student=student, **keys)
    assert not student.requests
