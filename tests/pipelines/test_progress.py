import threading
from contextlib import ExitStack
from dataclasses import replace

from evaluate.models import Request, Turn
from pipelines.cluster.gateway import Served, Setup
from pipelines.report.progress import Count, Progress
from tests.commands import run_settings
from tests.scripted import Scripted


def test_the_line_names_the_stage_and_times_only_what_was_computed():
    counts = [Count(500, 500), Count(505, 500), Count(510, 500), Count(610, 500)]
    progress = Progress(lambda: counts.pop(0), 1000, "calls", "Testing")
    assert progress.advance(0) == ("Testing: 500 of about 1,000 calls", 0.5)
    progress.advance(10)
    assert progress.advance(60)[0] == "Testing: 510 of about 1,000 calls"
    assert progress.advance(160)[0] == "Testing: 610 of about 1,000 calls, about 6 min left"


def test_a_count_that_has_not_moved_says_why():
    counts = [Count(0), Count(0.3)]
    progress = Progress(lambda: counts.pop(0), 800, "calls", "Learning")
    assert progress.advance(0)[0] == "Learning: 0 of about 800 calls; waiting for the model to start"
    assert progress.advance(1)[0] == "Learning: 0 of about 800 calls"


def test_a_new_stage_renews_the_estimate_and_an_overrun_never_shows_as_done():
    count = Count(100)
    progress = Progress(lambda: count, 8000, "calls", "Learning")
    progress.enter("Testing", 300)
    assert progress.advance(0)[0] == "Testing: 100 of about 400 calls"
    count = Count(450)
    assert progress.advance(1)[1] < 1


def test_a_slow_teacher_is_named_and_does_not_raise_the_time_left():
    counts = [Count(100), Count(200), Count(200, 0, "teacher", 0), Count(200, 0, "teacher", 7.5)]
    progress = Progress(lambda: counts.pop(0), 800, "calls", "Learning")
    lines = [progress.advance(now)[0] for now in (0, 100, 400, 900)]
    before = "Learning: 200 of about 800 calls, about 10 min left"
    assert (lines[1], lines[3]) == (before, f"{before}; waiting for the teacher, at its call 8")


def test_the_count_says_which_other_model_is_at_work(tmp_path):
    seen = []

    def script(request):
        seen.append(served.count().waiting_for)
        return "red"

    roles = {"student": "student", "judge": "student", "teacher": "teacher"}
    setup = Setup(roles, tmp_path, run_settings(tmp_path).budget, False, "", 30, frozenset(roles))
    with ExitStack() as undo:
        served = Served({"student": Scripted(script), "teacher": Scripted(script)}, setup, undo)
        for role in roles:
            served.models[role].complete([Request((Turn("user", role),))])
        assert [*seen, served.count().waiting_for] == ["", "", "teacher", ""]


def test_the_count_moves_while_one_call_for_many_requests_is_under_way(tmp_path):
    seen, first_is_done = [], threading.Event()

    class Slow(Scripted):
        def info(self):
            return replace(super().info(), batch_size=10)

        def under_way(self):
            return 2.5 if first_is_done.is_set() else 0

        def complete(self, requests):
            seen.append(served.count().done)
            first_is_done.set()
            return super().complete(requests)

    setup = Setup(
        {"student": "student"}, tmp_path, run_settings(tmp_path).budget, False, "", 30, frozenset({"student"})
    )
    with ExitStack() as undo:
        served = Served({"student": Slow(lambda request: request.turns[0].text)}, setup, undo)
        served.models["student"].complete([Request((Turn("user", f"q{number}"),)) for number in range(30)])
    assert seen == [0, 12.5, 22.5]
