"""Caps, outages and private rows, against an endpoint on loopback."""

import json
import threading
import time
from pathlib import Path

import pytest

from evaluate.data.images import Picture
from pipelines.cluster.gateway import OPENING
from tests.commands import hosted, read
from tests.scripted import Endpoint, completion, texts_of, world_endpoint, write_world

pytestmark = pytest.mark.slow

WORLD = world_endpoint(extras=True)
PRICES = [f"{role}.{kind}_price=1000" for role in ("student", "teacher") for kind in ("prompt", "completion")]


@pytest.fixture(autouse=True)
def world(workplace, opening_calls):
    write_world(workplace, photos=40)


@pytest.mark.parametrize("cap", ["budget.tokens=60000", "budget.money=60"])
def test_a_cap_is_never_passed_and_the_run_ends_with_the_best_so_far(command, cap):
    charged = []

    def respond(body):
        status, content = WORLD(body)
        charged.append(100 + len("".join(texts_of(body))) // 4)
        return status, content | {"usage": {"prompt_tokens": charged[-1] - 2, "completion_tokens": 2}}

    with Endpoint(respond) as server:
        first = command("optimize", "data.path=rows.jsonl", *hosted(server), *PRICES, cap)
        paid = sum(charged)
        again = command("optimize", "data.path=rows.jsonl", *hosted(server), *PRICES, cap, "refresh=false")
    assert 20000 < paid <= 60000
    assert (again["cost"]["student_calls"], again["cost"]["teacher_calls"]) == (0, 0)
    assert again["cost"]["money"] == pytest.approx((sum(charged) - paid) / 1000), "the checks are counted"
    assert first["cost"]["money"] == pytest.approx(paid / 1000)
    assert (first["results"], first["selected"]) == (again["results"], again["selected"])
    assert first["results"]["selected"]["ambiguous"]["n"] == 20


def test_the_teachers_cap_rejects_its_rounds_and_the_search_goes_on(command):
    with Endpoint(WORLD) as student, Endpoint(WORLD) as teacher:
        models = [*hosted(student, "student"), *hosted(teacher, "teacher")]
        summary = command("optimize", "data.path=rows.jsonl", *models, "budget.teacher_calls=0")
    assert (teacher.bodies, summary["verdict"]["gain"]) == ([], "proven")
    assert "budget.teacher_calls is used up" in Path("out/reflections.jsonl").read_text()


def test_evaluate_scores_the_rows_that_fit_under_a_cap(command, capsys):
    with Endpoint(WORLD) as server:
        summary = command("evaluate", "data.path=rows.jsonl", *hosted(server, "student"), "budget.student_calls=31")
    assert (len(server.bodies), summary["left_out"]) == (31, 90), "the opening call is one of the 31"
    assert "Only 30 of 120 rows" in capsys.readouterr().err


def test_an_outage_stops_the_run_early_and_the_same_command_ends_it(command):
    down = {"from": 150}
    with Endpoint(lambda body: (503, {}) if len(server.bodies) > down["from"] else WORLD(body)) as server:
        arguments = ["data.path=rows.jsonl", *hosted(server), "student.retries=0", "teacher.retries=0"]
        with pytest.raises(SystemExit, match="same command"):
            command("optimize", *arguments)
        assert len(server.bodies) < 220
        assert not Path("out/experience.json").exists()
        down["from"] = 10**6
        assert command("optimize", *arguments)["verdict"]["gain"] == "proven"


def test_paid_failures_are_counted_shown_and_not_paid_for_again(command, capsys):
    def respond(body):
        return (200, completion(None, refusal="No.")) if "item 7?" in texts_of(body)[-1] else WORLD(body)

    with Endpoint(respond) as server:
        for _ in range(2):
            summary = command("evaluate", "data.path=rows.jsonl", *hosted(server, "student"), "refresh=false")
    general = summary["results"]["direct"]["general"]
    assert sum("item 7?" in texts_of(body)[-1] for body in server.bodies) == 1
    assert (len(server.bodies), general["n"], general["failed"], general["score"]) == (120 + 2, 39, 1, 1)
    assert "1 rows failed" in capsys.readouterr().out


def test_no_more_requests_are_in_flight_than_allowed(command):
    flying, peaks = set(), []

    def respond(body):
        flying.add(threading.get_ident())
        peaks.append(len(flying))
        time.sleep(0.02)
        flying.remove(threading.get_ident())
        return WORLD(body)

    with Endpoint(respond) as server:
        command("evaluate", "data.path=rows.jsonl", *hosted(server, "student"), "student.concurrency=3")
    assert 1 < max(peaks) <= 3


@pytest.mark.parametrize(("remote", "scores_private_rows"), [(["student", "teacher"], False), (["teacher"], True)])
def test_a_private_photo_and_its_rows_reach_no_endpoint_no_example_and_no_report(
    command, capsys, remote, scores_private_rows
):
    rows = [
        row | {"instruction": f"{row['instruction']} xyzzy", "private": row["id"].endswith("-1")} if n < 60 else row
        for n, row in enumerate(read("rows.jsonl"))
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("own/student").mkdir(parents=True)
    Path("own/student/local.yaml").write_text("_target_: tests.scripted.world_student\n")
    with Endpoint(WORLD) as server:
        local = [] if "student" in remote else ["--config-dir=own", "student=local"]
        summary = command("optimize", "data.path=rows.jsonl", *hosted(server, *remote), *local)
    sent = json.dumps(server.bodies)
    assert "image_url" in sent
    assert not any(Picture.of(f"{n}.png").address(1024) in sent for n in range(20))
    assert "xyzzy" not in sent + Path("out/experience.json").read_text() + Path("out/report.html").read_text()

    command("preview", "data.path=rows.jsonl", "data.split=test")
    test_rows = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]
    public = [row for row in test_rows if "xyzzy" not in row["instruction"]]
    assert 0 < len(public) < len(test_rows)
    expected = test_rows if scores_private_rows else public
    scored = {line["id"] for line in read("out/predictions.jsonl") if line["strategy"] == "selected"}
    assert scored == {row["id"] for row in expected}
    assert summary["results"]["selected"]["general"]["n"] == sum(not row["ambiguous"] for row in expected)


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ((404, {"error": {"message": "no such model"}}), "no such model"),
        ((503, {"error": {"message": "loading"}}), "teacher failed its first call.*loading"),
        ((400, {"error": {"message": "image input is not supported"}}), r"images=false"),
    ],
)
def test_a_bad_teacher_fails_before_the_student_works(command, response, cause):
    with Endpoint(WORLD) as student, Endpoint(lambda _: response) as teacher:
        models = [*hosted(student, "student"), *hosted(teacher, "teacher"), "teacher.retries=0"]
        with pytest.raises(SystemExit, match=cause):
            command("optimize", "data.path=rows.jsonl", *models)
    assert [texts_of(body) for body in student.bodies + teacher.bodies] == [[OPENING]] * 2


@pytest.mark.parametrize(("reply", "cause"), [(completion(""), "empty"), (completion("Well,", "length"), "cut off")])
def test_useless_replies_stop_the_run_and_do_not_outlive_the_fix(command, reply, cause):
    with Endpoint(lambda _: (200, reply)) as server:
        arguments = ["data.path=rows.jsonl", "data.limit=30", *hosted(server, "student")]
        with pytest.raises(SystemExit, match=f"replies of the student were {cause}"):
            command("evaluate", *arguments)
        server.respond = WORLD
        assert command("evaluate", *arguments)["results"]["direct"]["general"]["score"] == 1
