import threading
from contextlib import ExitStack
from dataclasses import replace

from evaluate.models import Request, Turn
from pipelines.cluster.gateway import ModelPool, Setup
from pipelines.report.terminal import Count, Progress
from tests.commands import run_settings
from tests.scripted import Scripted


def test_the_line_names_the_stage_and_says_why_a_count_has_not_moved():
    lines = map(Progress(800, "calls", "Learning").line, [Count(0), Count(0.3), Count(200, "teacher", 7.5)])
    assert list(lines) == [
        "Learning: 0 of at most 800 calls; waiting for the model to start",
        "Learning: 0 of at most 800 calls",
        "Learning: 200 of at most 800 calls; waiting for the teacher, at its call 8",
    ]


def test_the_count_says_which_other_model_is_at_work(tmp_path):
    seen = []

    def script(request):
        seen.append(served.gateway.count().waiting_for)
        return "red"

    roles = {"student": "student", "judge": "student", "teacher": "teacher"}
    setup = Setup(roles, tmp_path, run_settings(tmp_path).budget, False, "", 30, frozenset(roles))
    with ExitStack() as undo:
        served = ModelPool.in_this_process({"student": Scripted(script), "teacher": Scripted(script)}, setup, undo)
        for role in roles:
            served.models[role].complete([Request((Turn("user", role),))])
        assert [*seen, served.gateway.count().waiting_for] == ["", "", "teacher", ""]


def test_the_count_moves_while_one_call_for_many_requests_is_under_way(tmp_path):
    seen, first_is_done = [], threading.Event()

    class Slow(Scripted):
        def info(self):
            return replace(super().info(), batch_size=10)

        def under_way(self):
            return 2.5 if first_is_done.is_set() else 0

        def complete(self, requests):
            seen.append(served.gateway.count().done)
            first_is_done.set()
            return super().complete(requests)

    setup = Setup(
        {"student": "student"}, tmp_path, run_settings(tmp_path).budget, False, "", 30, frozenset({"student"})
    )
    with ExitStack() as undo:
        served = ModelPool.in_this_process({"student": Slow(lambda request: request.turns[0].text)}, setup, undo)
        served.models["student"].complete([Request((Turn("user", f"q{number}"),)) for number in range(30)])
    assert seen == [0, 12.5, 22.5]
