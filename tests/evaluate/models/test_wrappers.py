import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from evaluate.data.images import Picture
from evaluate.errors import CapReached
from evaluate.models import Failure, Reply, Request, Turn
from evaluate.models.cache import CachedModel, ReplyStore
from evaluate.models.lockstep import call, gather, run
from evaluate.models.meter import MeteredModel, SpendingCap
from evaluate.models.protocol import Usage
from tests.commands import wait_until
from tests.scripted import Scripted


def ask(text, **options):
    return Request((Turn("user", text),), **options)


def echo(**options):
    return Scripted(lambda request: request.turns[0].text, **options)


def test_a_reply_is_kept_across_runs_for_its_own_model_only(tmp_path):
    def cached(name):
        return CachedModel(echo(name=name), ReplyStore(tmp_path)).complete([ask("a")])[0].cached

    assert [cached("one"), cached("one"), cached("two")] == [False, True, False]


def test_whatever_can_change_a_reply_changes_the_key():
    base = ask("a")
    changes = [{"max_tokens": 1}, {"stop": (".",)}, {"start": "x"}, {"continuations": ("x",)}, {"logprob": True}]
    changes += [{"temperature": 1, "seed": seed} for seed in (0, 1)]
    changes += [{"turns": (Turn("user", "a", (Picture(b"", digest),)),)} for digest in "12"]
    assert len({base.key, *(replace(base, **change).key for change in changes)}) == 1 + len(changes)
    assert replace(base, seed=5).key == base.key


def test_a_paid_failure_is_kept_and_an_outage_is_not(tmp_path):
    model = Scripted(lambda request: Failure(request.turns[0].text, "no"))
    cached = CachedModel(model, ReplyStore(tmp_path))
    for _ in range(2):
        assert [one.kind for one in cached.complete([ask("refused"), ask("unavailable")])] == ["refused", "unavailable"]
    assert [request.turns[0].text for request in model.requests] == ["refused", "unavailable", "unavailable"]


def test_a_damaged_entry_is_computed_again(tmp_path):
    cached = CachedModel(echo(), ReplyStore(tmp_path))
    cached.complete([ask("red")])
    with sqlite3.connect(next(tmp_path.glob("*.sqlite"))) as db:
        db.execute("UPDATE replies SET result = replace(result, 'red', 'rod')")
    (reply,) = cached.complete([ask("red")])
    assert (reply.text, reply.cached) == ("red", False)


def test_threads_that_ask_the_same_pay_once(tmp_path):
    model = Scripted(lambda _: time.sleep(0.05) or "hi")
    cached = CachedModel(model, ReplyStore(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        assert [r[0].text for r in pool.map(cached.complete, [[ask("a")]] * 4)] == ["hi"] * 4
    assert len(model.requests) == 1


def test_calls_that_wait_for_a_busy_model_are_joined_and_each_gets_its_own_replies(tmp_path, monkeypatch):
    model, batches, all_wait = echo(), [], threading.Event()
    complete = model.complete

    def busy(requests):
        batches.append(len(requests))
        assert all_wait.wait(60)
        return complete(requests)

    monkeypatch.setattr(model, "complete", busy)
    cached = CachedModel(model, ReplyStore(tmp_path))
    with ThreadPoolExecutor(6) as pool:
        pool.submit(cached.complete, [ask("first")])
        wait_until(lambda: batches)
        replies = pool.map(cached.complete, [[ask(f"{n}a"), ask(f"{n}b")] for n in range(5)])
        wait_until(lambda: len(cached._batcher._queue) == 10)
        all_wait.set()
    assert [[reply.text for reply in pair] for pair in replies] == [[f"{n}a", f"{n}b"] for n in range(5)]
    assert batches == [1, 10]


def test_the_cap_counts_cached_and_computed_requests_together_and_repeats_once(tmp_path):
    CachedModel(echo(), ReplyStore(tmp_path)).complete([ask("a")])
    model = echo()
    meter = MeteredModel(CachedModel(model, ReplyStore(tmp_path)), cap=2)
    meter.complete([ask("a"), ask("b"), ask("b")])
    meter.complete([ask("b")])
    with pytest.raises(CapReached):
        meter.complete([ask("c")])
    assert (meter.tally().computed, meter.tally().cached, len(model.requests)) == (1, 1, 1)


def test_coroutines_reach_the_model_in_batches(monkeypatch):
    model, sizes = echo(), []
    complete = model.complete
    monkeypatch.setattr(model, "complete", lambda requests: sizes.append(len(requests)) or complete(requests))

    async def job(text):
        return "".join([(await call(model, ask(char))).text for char in text])

    assert run(gather(map(job, ["abc", "d", "ef"]))) == ["abc", "d", "ef"]
    assert sizes == [3, 2, 1]


def test_a_damaged_file_is_moved_aside_and_the_run_goes_on(tmp_path):
    (tmp_path / "replies-v1.sqlite").write_bytes(b"not a database" * 100)
    assert CachedModel(echo(), ReplyStore(tmp_path)).complete([ask("red")])[0].text == "red"
    assert len(list(tmp_path.glob("*.damaged-*"))) == 1


@pytest.mark.parametrize("usage", [Usage(30, 5), Usage()], ids=["with usage", "without"])
def test_threads_and_models_that_share_a_cap_never_pass_it(usage):
    spending, model = (
        SpendingCap(tokens=2000, money=None),
        Scripted(lambda _: time.sleep(0.002) or Reply("hi", usage=usage)),
    )
    meters = [MeteredModel(model, spending=spending) for _ in range(2)]

    def spend(thread):
        with pytest.raises(CapReached, match=r"budget\.tokens"):
            meters[thread % 2].complete([ask(f"{thread} {n:03}", max_tokens=5) for n in range(100)])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(spend, range(6)))
    each = 35 if usage.prompt_tokens else 5 + 2 * 16 + 5
    assert 2000 - 2 * each < each * len(model.requests) <= 2000


def test_the_first_image_tells_what_the_others_will_cost():
    model = Scripted(lambda _: Reply("hi", usage=Usage(25_000, 1)))
    requests = [Request((Turn("user", "a", (Picture(b"", str(n)),)),)) for n in range(9)]
    with pytest.raises(CapReached):
        MeteredModel(model, spending=SpendingCap(tokens=80_000, money=None)).complete(requests)
    assert len(model.requests) == 3
