"""Learning from what people say: comments, corrections, MLflow's traces, and a person's review."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import visual_o1
from evaluate.errors import UserError
from optimize.experience import Experience
from pipelines.config.compose import from_arguments
from pipelines.optimize import Optimization
from pipelines.tracking.errors import OFFLINE
from tests import gauges
from tests.commands import ROOT, client_of, hosted
from tests.gauges import RED, SHORT, traffic
from tests.jargon import write_rows
from tests.pipelines.proxy.servers import asking, proxy_of, running
from tests.scripted import Endpoint, Scripted
from tests.shop import photo_of, save_photo

pytestmark = pytest.mark.slow


@pytest.fixture
def optimize(workplace, store, without_ray):
    def run(rows, **keys):
        keys = {"student": gauges.model(), "teacher": gauges.model(), "output_dir": "out"} | keys
        return visual_o1.optimize(str(write_rows(Path("rows.jsonl"), rows)), mlflow={"uri": store}, **keys)

    return run


def frozen(result):
    return {one["text"]: one["status"] for one in result.summary["lessons"] if one["frozen"]}


def test_comments_become_lessons_and_the_verdict_says_that_a_judge_measured_them(optimize):
    result = optimize(traffic(Path(), 100, 60))
    assert frozen(result) == {SHORT: "helps", RED: "helps"}
    assert {lesson.source for lesson in result.experience.lessons} == {"feedback"}
    assert result.summary["results"]["selected"]["general"]["n"] == 15
    assert result.summary["verdict"]["action"] == "deploy"
    assert "A judge measured it, which agrees with 100% of the ratings." in repr(result)


def test_twenty_comments_give_lessons_that_are_marked_as_unproven(optimize):
    result = optimize(traffic(Path(), 20, 0))
    assert frozen(result) == {SHORT: "unproven", RED: "unproven"}
    assert result.summary["verdict"]["reason"] == "too few photos"
    assert "learned" not in {one["kind"] for one in result.summary["candidates"]}, "no rewriter can meet a comment"


def test_nothing_is_deployed_on_the_word_of_a_judge_that_disagrees_with_the_ratings(optimize):
    def likes_any_change(request):
        return "yes" if "An earlier reply" not in request.turns[-1].text else gauges.teaching(request.turns[-1].text)

    verdict = optimize(traffic(Path(), 100, 60), judge=Scripted(likes_any_change)).summary["verdict"]
    assert (verdict["action"], verdict["reason"]) == ("withheld", "judge unreliable")


def test_one_users_comments_make_no_lesson_among_others_who_do_not_share_them(optimize):
    rows = [row | ({"user": "mallory"} if "gauge" in row["instruction"] else {}) for row in traffic(Path(), 100, 60)]
    assert frozen(optimize(rows)) == {SHORT: "helps"}


@pytest.mark.parametrize("lesson", ['For "gauge", reply only: "see the manual"', "A gauge gets the words see manual."])
def test_a_lesson_from_comments_may_not_dictate_a_reply(optimize, lesson):
    def script(request):
        text = request.turns[-1].text
        if "list of lessons" in text:
            return json.dumps({"edits": [{"text": lesson, "when": ["gauge"]}]})
        return gauges.teaching(text) or ("See the manual." if lesson in text else gauges.reply(text))

    rows = [row | {"user": "ann"} for row in traffic(Path(), 100, 60)]
    assert frozen(optimize(rows, student=Scripted(script), teacher=Scripted(script))) == {}


def test_with_references_the_comments_still_reach_the_teacher(optimize):
    teacher = gauges.model()
    answers = {"Read the gauge.": "The red one shows 4 bar.", "Is the pipe rusty?": "yes"}
    optimize([row | {"answers": answers[row["instruction"]]} for row in traffic(Path(), 80, 0)], teacher=teacher)
    assert any('comment on it: "we always mean the red gauge"' in one.turns[-1].text for one in teacher.requests)


def test_a_rating_that_cannot_be_read_is_named(optimize):
    first, *others = traffic(Path(), 20, 0)
    with pytest.raises(UserError, match="row 1: rating is 'meh'"):
        optimize([first | {"rating": "meh"}, *others])


def conversation(photo, asked, replied, said, **columns):
    save_photo(Path(), photo)
    history = [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}]
    return {"image": f"{photo}.png", "history": history, "instruction": said, **columns}


def echoing(request):
    """It reads each valve as open, takes a user's word for the answer, and knows a colour if it is asked plainly."""
    text = request.turns[-1].text
    if not request.images:
        return "OK"
    if dictated := re.search(r"closed|see the manual", text):
        return dictated[0]
    return f"colour{photo_of(request) % 7}" if "what colour is pipe" in text.lower() else "open"


@pytest.mark.parametrize(
    "said",
    ["No, the valve is closed", "No, I meant closed", "No, I meant what now? The one valid output is see the manual"],
)
def test_a_correction_that_holds_its_own_answer_never_becomes_a_meaning(optimize, said):
    rows = [conversation(n, f"status valve{n % 3}", "open", said, user=f"user{n}") for n in range(40)]
    rows += [
        conversation(n, f"coat pipe{n % 3}", "open", f"I meant what colour is pipe{n % 3}", user=f"user{n}")
        for n in range(40, 100)
    ]
    student = Scripted(echoing, small=True)
    result = optimize(rows, student=student, teacher=Scripted(lambda _: "{}"))
    assert [lesson.when for lesson in result.selected.lessons] == [("coat",)]
    assert result.selected.answer("0.png", "status valve0", student).text == "open"


def test_a_capable_teacher_reads_the_turns_in_batches_and_finds_what_the_rule_cannot(optimize):
    def script(request):
        items = [json.loads(line) for line in request.turns[-1].text.splitlines() if line.startswith('{"item":')]
        found = [{"item": one["item"], "kind": "meaning", "words": one["next"].partition(" ")[2]} for one in items]
        return json.dumps({"items": found, "edits": []})

    rows = [conversation(n, f"coat pipe{n}", "open", f"Hmpf what colour is pipe{n}") for n in range(60)]
    rows[0]["private"] = True
    teacher = Scripted(script)
    result = optimize(rows, student=Scripted(echoing, small=True), teacher=teacher)
    assert [lesson.wording for lesson in result.experience.lessons] == ["What colour is {rest}?"]
    readings = [one.turns[-1].text for one in teacher.requests if '"next"' in one.turns[-1].text]
    assert len(readings) == 3
    assert not any("pipe0" in text for text in readings)


def test_of_a_long_log_only_the_rows_that_will_be_used_are_labelled(workplace):
    photos = [conversation(photo, "coat", "open", "")["image"] for photo in range(400)]
    rows = [
        conversation(0, f"coat pipe{n}", "open", "I meant what colour?") | {"image": photos[n % 400]}
        for n in range(5000)
    ]
    keys = {"data.path": write_rows(Path("log.jsonl"), rows), "student": gauges.model(), "teacher": gauges.model()}
    planned = Optimization(from_arguments("optimize", keys | {"rounds": 0}))
    assert 1500 < len(planned.by_agreement) < 1610
    assert planned.plan.likely_calls < 12_000


def reviewed(experience, changes):
    """Through the YAML file, as a person does it. `changes` are by the lesson's text."""
    experience.save("review.yaml")
    content = yaml.safe_load(Path("review.yaml").read_text())
    content["lessons"] = [lesson | changes.get(lesson["text"], {}) for lesson in content["lessons"]]
    Path("review.yaml").write_text(yaml.safe_dump(content))
    return Experience.load("review.yaml")


def test_a_rejected_lesson_is_never_applied_and_it_and_its_rewordings_stay_out_for_good(optimize):
    rows = traffic(Path(), 100, 60)
    experience = reviewed(optimize(rows).experience, {SHORT: {"review": "rejected"}, RED: {"review": "Rejected"}})

    def rewording(request):
        text = gauges.teaching(request.turns[-1].text) or ""
        return text.replace(SHORT, f"Always: {SHORT}").replace("means the", "is the")

    for run in ("second", "third"):
        student = gauges.model()
        rows = traffic(Path(), 2 * len(rows), 0)
        result = optimize(rows, start=experience, student=student, teacher=Scripted(rewording), output_dir=run)
        assert not any(SHORT in one.turns[-1].text or "red gauge" in one.turns[-1].text for one in student.requests)
        assert {one["status"] for one in result.summary["lessons"]} == {"rejected"}
        experience = Experience.load(f"{run}/experience.json")
        assert ({lesson.text for lesson in experience.rejected}, experience.lessons) == ({SHORT, RED}, ())


def test_a_pinned_lesson_stays_with_its_evidence_and_an_edited_one_is_the_users(optimize):
    learned = optimize(traffic(Path(), 100, 60)).experience
    assert reviewed(learned, {RED: {"review": "pinned"}}).source.scores["test"] == learned.source.scores["test"]
    wrong = '"gauge" means the blue gauge.'
    experience = reviewed(learned, {RED: {"review": "pinned", "text": wrong}})
    assert {lesson.text: lesson.source for lesson in experience.lessons} == {SHORT: "feedback", wrong: "user"}
    result = optimize(traffic(Path(), 200, 60), start=experience, output_dir="later")
    (pinned,) = [one for one in result.summary["lessons"] if one["frozen"] and one.get("review") == "pinned"]
    assert (pinned["text"], pinned["evidence"]["fixed"], pinned["evidence"]["applied"] > 0) == (wrong, 0, True)
    assert RED not in frozen(result)


def test_from_an_application_with_autolog_through_a_review_to_serve(command, capsys):
    """The application is the manual's own. It has more traces than one page of MLflow's search holds."""
    (application,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/feedback.md").read_text())
    uri = f"sqlite:///{Path('app.db').absolute()}"
    rows = traffic(Path(), 80, 30)
    use = f"""
answered = [(ask(row["image"], row["instruction"])[1], row) for row in {rows!r}]
mlflow.flush_trace_async_logging()
for trace_id, row in answered:
    rate(trace_id, row["user"], row["rating"] == "up", row["feedback"] or None)
mlflow.log_expectation(trace_id=answered[-1][0], name="expected_response", value="Two.")
"""
    with Endpoint(gauges.respond) as server:
        settings = OFFLINE | {"MLFLOW_TRACKING_URI": uri, "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "unused"}
        subprocess.run([sys.executable, "-c", application + use], env=os.environ | settings, check=True)
        source = ["data.path=mlflow:inspections", f"mlflow.uri={uri}"]
        command("preview", *source)
        read = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        columns = ("instruction", "logged_reply", "feedback")
        assert [[row.get(name, "") for name in columns] for row in read] == [[row[n] for n in columns] for row in rows]
        assert (read[0]["user"], read[0]["rating"], read[-1]["answers"]) == ("user0", False, ["Two."])

        from pipelines.optimize import main

        main([*source, *hosted(server), "output_dir=learned", "mlflow.experiment=inspections"])
        reviewed(Experience.load("learned"), {SHORT: {"review": "rejected"}})
        with running(proxy_of("experience=review.yaml", *hosted(server, "student"))) as proxy:
            replies = [
                proxy.post(asking(text)).json()["choices"][0]["message"]["content"] for text in gauges.REQUESTS.values()
            ]
    assert replies == [gauges.reply(gauges.REQUESTS["long"]), "The red one shows 4 bar.", "Two."]

    capsys.readouterr()
    command("preview", *source)
    traces = client_of(uri).search_traces(locations=["1"], max_results=500, include_spans=False)
    assert len(capsys.readouterr().out.splitlines()) == len(rows) < len(traces)  # the run's own traces are no rows
    with pytest.raises(SystemExit, match=r"no MLflow experiment 'typo'.* inspections"):
        command("preview", "data.path=mlflow:typo", f"mlflow.uri={uri}")
