"""What a person sees first, in each state that a run can end in: in a browser, a notebook and the terminal."""

import html
import io
import re
import shlex
import sys
from pathlib import Path

import pytest

import visual_o1
from optimize.strategies.direct import Direct, Prompt
from pipelines.config.compose import compose
from pipelines.report import overview
from tests import jargon
from tests.browser import needs_chromium, opened
from tests.commands import hosted, read
from tests.scripted import Endpoint, Scripted, world_student, write_world

pytestmark = pytest.mark.slow

PHONE = 375


def only_with(mark, rows, otherwise="yes", on=lambda row: True):
    """A student that knows the answers to some rows, but gives them only where the prompt has the mark."""
    right = {(int(row["image"][:-4]), row["instruction"].rstrip("?")): row for row in rows}

    def script(request):
        text, photo = request.turns[-1].text, jargon.photos_of(request)
        row = next((row for (at, asked), row in right.items() if [at] == photo and asked in text), None)
        return row["answers"][0] if row and (mark in text) == on(row) else otherwise

    return Scripted(script)


def ended_in(state, store):
    file = jargon.write_jargon(Path(), photos=12 if state == "withheld" else 44, plain_sense=False)
    keys = {"student": jargon.student(), "teacher": jargon.teacher(), "mlflow": {"uri": store}, "output_dir": state}
    keys["cache_dir"] = f"{state} cache"  # each state has another student under the same name
    if state == "harmed":
        student = only_with("Look.", read(file), on=lambda row: row["ambiguous"])
        strategy = Direct(prompt=Prompt(template="Look. {instruction}"))
        return visual_o1.evaluate(file, **keys | {"student": student}, strategies=["direct", strategy])
    if state == "private":
        rows = [row | {"instruction": f"{row['instruction']} hush", "private": True} for row in read(file)[:40]]
        file = jargon.write_rows(file, rows + read(file)[40:])
    if state in ("no lesson", "second model"):
        file, keys["student"], keys["rounds"] = write_world(Path()), world_student(), 0
    keys |= {
        "keep": {"rounds": 0},
        "frame": {"student": only_with("Short answer", read(file)), "rounds": 0} if state == "frame" else {},
        "stopped": {"budget": {"student_calls": 430}},
        "second model": {"disambiguator": world_student()},
        "declining": {"abstain": {"wrong_cost": 1}},
    }.get(state, {})
    return visual_o1.optimize(file, **keys)


STATES = {
    "deploy": ("good", "Deploy the experience", "The lessons go before every request"),
    "keep": ("neutral|bad", "Keep your prompt", "Nothing."),
    "harmed": ("bad", "it harms the general rows", "On general rows it loses"),
    "withheld": ("withheld", "Change nothing yet", "too little data"),
    "frame": ("good", "Deploy the answer frame", "The words around the request change."),
    "stopped": (".*", "at budget.student_calls. Raise it and run the same command", ""),
    "private": (".*", "", ""),
    "second model": ("good", "Deploy the experience", "reworded, in an extra call"),
    "declining": ("good", "Deploy the experience", "declines"),
    "no lesson": ("good", "Deploy the experience", "reworded, in an extra call"),
}
SECTIONS = {"second model": "#second-model svg", "declining": "#declining svg", "deploy": "#lessons .example img"}


@needs_chromium
def test_each_state_answers_the_four_questions_and_reads_on_a_phone_in_the_dark(workplace, store, without_ray):
    with opened("about:blank", PHONE, 700) as page:
        page.emulate_media(color_scheme="dark")
        for state, (tone, *phrases) in STATES.items():
            result = ended_in(state, store)
            page.goto((result.output_dir / "report.html").as_uri())
            first, answers = page.inner_text("header"), overview.answers(result.summary)
            assert re.fullmatch(f"verdict ({tone})", page.get_attribute("header", "class")), state
            assert all(phrase in first for phrase in phrases), first
            assert len(answers) == 4
            assert len(re.findall(r"\d[\d.,]*", first)) <= 5, first
            for shown in (first, repr(result), html.unescape(result._repr_html_())):
                assert all(answer in shown for answer in answers.values()), state
            if state == "frame":
                assert "answer frame alone against your prompt" in page.inner_text("#rows h2")
            assert page.locator("#command").count() == result.summary["verdict"]["champion"]

            page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
            assert not re.search("ambiguous|incumbent|cross-fitted|coverage|hush", page.inner_text("body")), state
            assert page.locator(SECTIONS.get(state, "#rows")).first.is_visible(), state
            edges = "all => all.map(one => one.getBoundingClientRect().right)"
            assert max(page.locator(":is(td, th):not(.matrix *), pre, svg").evaluate_all(edges)) <= PHONE, state
            assert page.evaluate("document.documentElement.scrollWidth") <= PHONE, state  # a matrix scrolls by itself
            assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 26)"
            for choice in page.locator("#rows label").all():
                choice.click()
                assert f"({page.locator('.card:visible').count()})" in choice.inner_text(), state


def test_the_command_to_copy_serves_what_the_verdict_advises(command):
    from pipelines.serve import ServeSettings, make_proxy

    with Endpoint(jargon.endpoint()) as server:
        summary = command("optimize", f"data.path={jargon.write_jargon(Path())}", *hosted(server))
    config = compose("serve", [one for one in shlex.split(summary["deployment"]["command"]) if "=" in one])
    proxy, model = make_proxy(config.checked(ServeSettings), config)
    assert (proxy.strategy, model.base_url) == (visual_o1.Experience.load("out").strategy, server.url)
    assert summary["deployment"]["own_prompt"] == "{instruction}\nAnswer the question using a single word or phrase."


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_console_that_is_not_utf_8_gets_escapes(command, monkeypatch, encoding):
    Path("glossary.txt").write_text("颜色 = the colour", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
    with Endpoint(jargon.endpoint()) as server:
        data = f"data.path={jargon.write_jargon(Path(), photos=12)}"
        command("optimize", data, "lessons=glossary.txt", "rounds=0", *hosted(server))
    assert b"\\u989c\\u8272 = the colour" in console.buffer.getvalue()
