"""What a run will cost, what production will, and what a second run saves."""

import re
from pathlib import Path

import pytest

from tests import jargon
from tests.commands import client_of, hosted, read
from tests.scripted import Endpoint, texts_of

pytestmark = pytest.mark.slow

IMAGE_TOKENS = 400
PRICES = [
    f"{role}.{key}"
    for role in ("student", "teacher")
    for key in ("prompt_price=5", "completion_price=20", f"image_tokens={IMAGE_TOKENS}")
]


@pytest.fixture
def server():
    """It bills a token for four characters."""
    respond = jargon.endpoint()

    def billed(body):
        status, reply = respond(body)
        prompt = len("".join(texts_of(body))) // 4 + IMAGE_TOKENS * str(body).count("'image_url': {")
        written = len(reply["choices"][0]["message"]["content"]) // 4 + 1
        return status, reply | {"usage": {"prompt_tokens": prompt, "completion_tokens": written}}

    with Endpoint(billed) as one:
        yield one


def test_a_dry_run_gives_the_likely_cost_and_the_result_that_of_a_thousand_requests(command, server, capsys):
    arguments = [f"data.path={jargon.write_jargon(Path())}", *hosted(server), *PRICES]
    command("optimize", *arguments, "dry_run=true")
    likely, most = map(float, re.findall(r"([\d.]+) at your prices", capsys.readouterr().out))
    summary = command("optimize", *arguments)
    assert summary["cost"]["money"] / 1.5 < likely < 1.5 * summary["cost"]["money"] < most
    ours, plain = (summary["comparison"][name] for name in ("selected", "direct"))
    assert IMAGE_TOKENS < plain["tokens"] < ours["tokens"]
    assert plain["money"] == pytest.approx(5e-6 * plain["tokens"], rel=0.05)
    assert (
        f"your prompt {1000 * plain['tokens']:,.0f} tokens, {1000 * plain['money']:.3f} at" in capsys.readouterr().out
    )


@pytest.mark.parametrize("cap", ["budget.money=0.5", "budget.tokens=100000", "budget.teacher_calls=0"])
def test_the_cap_that_ended_the_learning_is_named_wherever_the_result_is_shown(command, server, store, capsys, cap):
    summary = command("optimize", f"data.path={jargon.write_jargon(Path())}", *hosted(server), *PRICES, cap)
    tags = client_of(store).get_run(summary["run_id"]).data.tags
    for shown in (capsys.readouterr().out, Path("out/report.html").read_text(), tags["verdict"]):
        assert f"at {cap.partition('=')[0]}. Raise it and run the same command" in shown
        assert "A stronger teacher" not in shown


def test_a_cap_that_the_run_stays_well_under_is_not_named(command, server):
    summary = command(
        "optimize", f"data.path={jargon.write_jargon(Path())}", *hosted(server), *PRICES, "budget.money=99"
    )
    assert (summary["verdict"]["cap"], "stopped" in summary) == ("", False)


def test_a_second_run_with_a_third_more_rows_learns_a_new_word_at_half_the_calls(command, server):
    def to_learn(summary):
        return max(one["calls_spent"] or 0 for one in summary["candidates"])

    old = jargon.write_jargon(Path(), photos=90)
    first = command("optimize", f"data.path={old}", *hosted(server))
    new = jargon.write_jargon(Path(), 30, jargon.MEANINGS | {"haul": "cargo"}, first=90)
    both = jargon.write_rows(Path("both.jsonl"), read(old) + read(new))
    second = command("optimize", f"data.path={both}", "start=out", "cache_dir=empty", *hosted(server), out="second")
    assert {one["id"] for one in second["lessons"] if one["frozen"]} == {*jargon.MEANINGS, "haul"}
    assert to_learn(second) <= to_learn(first) / 2
