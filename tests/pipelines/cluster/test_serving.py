"""`serving` inside someone else's program."""

import json
import logging
import os
import subprocess
import sys
import threading

import pytest

from evaluate.errors import UserError
from evaluate.models import Request, Turn
from pipelines.cluster import session
from pipelines.cluster.start import cluster, import_ray
from pipelines.report.terminal import showing_logs
from tests.commands import ROOT, run_settings
from tests.scripted import Scripted

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    command, folder = [sys.executable, ROOT / "tests/host_program.py"], tmp_path_factory.mktemp("program")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment["PYTHONPATH"] = str(ROOT)
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=400)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout), ended.stderr


def test_a_class_from_main_runs_on_a_loopback_cluster_though_ray_was_imported_first(program):
    found = program[0]["in a thread's loop"]
    assert (found["away"], found["calls"], found["niceness"]) == ([True, True], 0, 0)
    assert found["address"] == "127.0.0.1"
    assert set(found["listening"]) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_the_environment_the_logging_and_the_signal_handlers_are_as_before(program):
    assert program[0]["after"] == program[0]["before"]


def test_an_open_session_stays_open_and_keeps_no_actor_after_an_error(program):
    assert (program[0]["actors"], program[0]["still open"]) == (2, True)


def test_a_job_that_cannot_be_pickled_runs_here_and_says_so(program):
    assert program[0]["with a job that cannot be pickled"]["away"] == [True, False]
    (warning,) = [line for line in program[1].splitlines() if " of about " not in line]
    assert "cannot be pickled" in warning


def test_a_model_that_cannot_be_pickled_is_served_here_behind_the_same_caps(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(session, "cluster", lambda _: pytest.fail("the cluster was started"))
    model, settings = Scripted(lambda _, lock=threading.Lock(): "hi"), run_settings(tmp_path, "budget.student_calls=1")  # noqa: B008
    with session.serving(settings, {"student": model}, 1) as served:
        assert served.models["student"].complete([Request((Turn("user", "a"),))])[0].text == "hi"
        with pytest.raises(UserError, match="used up"):
            served.models["student"].complete([Request((Turn("user", "b"),))])
    assert "The student cannot be pickled" in caplog.text


def test_a_start_that_times_out_ends_in_one_message(monkeypatch, capfd):
    def init(**_):
        logging.getLogger("ray._private.node").error("a traceback", stack_info=True)
        raise Exception("The current node timed out during startup.\nMore.")

    monkeypatch.setattr(import_ray(), "init", init)
    before = dict(os.environ)
    with pytest.raises(UserError, match=r"Ray did not start \(The current node timed out"), cluster(None):
        pass
    assert (capfd.readouterr().err, dict(os.environ)) == ("", before)


def test_our_messages_are_shown_only_inside_the_block(capsys):
    with showing_logs():
        logging.getLogger("optimize.any").info("inside")
    logging.getLogger("optimize.any").info("outside")
    assert capsys.readouterr().err == "inside\n"


def test_a_ray_that_has_renamed_one_of_its_private_parts_is_not_started(monkeypatch):
    ray = import_ray()
    from ray._private.node import Node

    start_monitor = Node.start_monitor
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    monkeypatch.delattr(Node, "start_api_server")
    with pytest.raises(UserError, match=r"Ray did not start .*start_api_server"), cluster(None):
        pass
    assert Node.start_monitor is start_monitor
