"""What the gateway does about models that change, fail or give nothing of use."""

import logging
import sqlite3

import pytest

from evaluate.errors import CapReached, UserError
from evaluate.files import digest
from evaluate.models import Failure, Reply, Request, Turn
from evaluate.models.cache import ReplyStore
from evaluate.models.protocol import Usage
from evaluate.tasks.synthesis import Generator
from pipelines.cluster.session import serving
from tests.commands import free_port, run_settings
from tests.scripted import Endpoint, Scripted


def asks(numbers, **options):
    return [Request((Turn("user", str(number)),), **options) for number in numbers]


def number(request):
    return int(request.turns[0].text)


def old(request):
    return f"old {number(request)}"


def new(request):
    """Half of its replies are the old model's."""
    return f"new {number(request)}" if number(request) % 2 else old(request)


@pytest.fixture
def run(tmp_path, without_ray, caplog):
    """One run, with a call for each list of requests. Returns the results and the tally."""
    caplog.set_level(logging.INFO)

    def run(model, *calls, keys=(), role="student", planned=1000):
        model = Scripted(model) if callable(model) else model
        with serving(run_settings(tmp_path, *keys), {role: model}, planned) as served:
            results = [result for requests in calls for result in served.models[role].complete(requests)]
            return results, served.gateway.tallies()[role]

    return run


def texts(found):
    return [reply.text for reply in found[0]]


@pytest.mark.parametrize("released", [False, True])
def test_the_rows_behind_a_verdict_are_asked_afresh_once_in_a_run(run, tmp_path, released):
    run(old, asks(range(20)))
    if released:
        with sqlite3.connect(next(tmp_path.glob("*.sqlite"))) as db:
            db.execute("DROP TABLE runs_v1")
    for script in (new, old):  # the second is the same run, resumed
        with serving(run_settings(tmp_path), {"student": Scripted(script)}, 100, "one run") as served:
            complete = served.models["student"].complete
            assert [reply.text for reply in complete(asks([1]))] == ["old 1"]
            with served.afresh():
                assert [reply.text for reply in complete(asks([3, 5]))] == ["new 3", "new 5"]


def test_refresh_asks_everything_again_once(run):
    run(old, asks(range(50)))
    found = run(model := Scripted(new), asks(range(50)), asks(range(50)), keys=["refresh=true"])
    assert (texts(found), len(model.requests)) == (list(map(new, asks(range(50)))) * 2, 50)


def test_a_failure_that_can_heal_is_paid_for_once_in_a_run_and_asked_again_in_the_next(run, tmp_path):
    model = Scripted(lambda _: Failure("context", "too long", Usage(10, 0)))
    _, tally = run(model, asks([1]), asks([1]))
    assert (len(model.requests), tally.prompt_tokens) == (1, 10)
    released_key = digest(model.info().identity)[:24] + asks([2])[0].key
    ReplyStore(tmp_path).put({released_key: Failure("malformed", "no text")})
    assert texts(run(old, asks([1, 2]))) == ["old 1", "old 2"]


def test_every_billed_failure_counts_against_the_cap(run):
    model = Scripted(lambda _: Failure("unavailable", "the provider broke off", Usage(30, 20)))
    with pytest.raises(CapReached):
        run(model, *[asks([1])] * 20, keys=["budget.tokens=500"])
    assert 400 < 50 * len(model.requests) <= 500


def wordy_under_100(request):
    return Reply("Well, in this", "length") if number(request) < 100 else Reply("red")


def test_a_wordy_prompt_before_a_sound_one_stops_nothing(run):
    assert len(run(wordy_under_100, asks(range(100)), asks([100]), asks(range(-500, 0)))[0]) == 601


def test_answers_that_are_all_cut_off_stop_the_run_at_a_quarter_of_it(run):
    model = Scripted(wordy_under_100)
    with pytest.raises(UserError, match=r"All 50 replies of the student were cut off.*prompt\.max_tokens"):
        run(model, asks(range(50)), asks(range(50, 100)), planned=200)
    assert len(model.requests) == 50


def test_a_teacher_that_only_thinks_stops_the_run_with_the_services_cause(run):
    with pytest.raises(UserError, match="teacher were empty: raise reasoning_tokens"):
        run(lambda _: Failure("malformed", "raise reasoning_tokens"), asks(range(12)), role="teacher")


def test_an_image_generator_is_reached_without_buying_a_picture(run):
    with Endpoint(None) as server:
        run(Generator(name="g", base_url=server.url, retries=0), role="generator")
    assert server.bodies == []
    with pytest.raises(UserError, match="cannot be reached"):
        run(Generator(name="g", base_url=f"http://127.0.0.1:{free_port()}/v1", retries=0), role="generator")
