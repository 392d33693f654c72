"""What the gateway does about models that change, fail or give nothing of use."""

import logging
import random
import sqlite3

import pytest

from evaluate.errors import CapReached, UserError
from evaluate.files import digest
from evaluate.models import Failure, HostedModel, Reply, Request, Turn
from evaluate.models.protocol import Usage
from evaluate.models.store import ReplyStore
from evaluate.tasks.synthesis.generator import Generator
from pipelines.cluster.session import serving
from tests.commands import free_port, run_settings
from tests.scripted import Endpoint, Scripted, completion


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
            return results, served.tallies()[role]

    return run


def texts(found):
    return [reply.text for reply in found[0]]


def test_an_unchanged_model_costs_eight_calls_however_many_runs_filled_the_cache(run, caplog):
    for last in (50, 100, 150):
        run(old, asks(range(last)))
    _, tally = run(old, asks(range(150)))
    assert (tally.cached, tally.computed, tally.checks) == (150, 0, 8)
    assert "no change in the student" in caplog.text


@pytest.mark.parametrize("at_once", [25, 1])
@pytest.mark.parametrize("released", [False, True])
def test_no_reply_of_a_swapped_model_is_used(run, tmp_path, caplog, released, at_once):
    run(old, asks(range(200)))
    if released:
        with sqlite3.connect(next(tmp_path.glob("*.sqlite"))) as db:
            db.execute("DROP TABLE runs_v1")
    calls = [asks(range(first, first + at_once)) for first in range(0, 25, at_once)]
    assert texts(run(new, *calls)) == list(map(new, asks(range(25))))
    assert "The student has changed" in caplog.text
    assert texts(run(new, asks(range(200)))) == list(map(new, asks(range(200))))


def test_refresh_asks_again_once_and_hides_no_swap_from_a_later_run(run):
    run(old, asks(range(200)))
    _, tally = run(model := Scripted(new), asks(range(50)), asks(range(50)), keys=["refresh=true"])
    assert (tally.computed, len(model.requests)) == (50, 50)
    assert texts(run(new, asks(range(50)), asks(range(50, 200)))) == list(map(new, asks(range(200))))


@pytest.mark.parametrize("seed", range(5))
def test_a_service_that_varies_and_rotates_its_fingerprint_keeps_its_cache(run, seed):
    chance = random.Random(seed)

    def varying(request):
        text = old(request) if chance.random() > 0.15 else "something else"
        return Reply(text, served_by=f"model-a fp_{chance.random()}")

    first, second = run(varying, asks(range(100))), run(varying, asks(range(100)))
    assert (texts(second), second[1].computed) == (texts(first), 0)


@pytest.mark.parametrize("temperature", [0, 1])
def test_another_name_in_the_response_is_another_model(run, temperature):
    with Endpoint(None) as server:
        for name in ("m-2025", "m-2026"):
            server.respond = lambda _, name=name: (200, completion("same") | {"model": name})
            _, tally = run(HostedModel(name="m", base_url=server.url), asks(range(12), temperature=temperature))
    assert tally.computed == 12


def test_sampled_replies_that_cannot_be_compared_are_not_used_in_silence(run, caplog):
    for script in (old, new):
        run(script, asks(range(20), temperature=1))
    assert "used unchecked" in caplog.text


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


def test_the_checks_count_against_the_cap(run):
    run(lambda request: Reply(old(request), usage=Usage(30, 20)), asks(range(40)))
    model = Scripted(lambda _: Reply("other", usage=Usage(30, 20)))
    with pytest.raises(CapReached):
        run(model, asks(range(40)), keys=["budget.tokens=1000"])
    assert 900 < 50 * len(model.requests) <= 1000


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
