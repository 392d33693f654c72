import json
from pathlib import Path

import pytest

from evaluate.data.sample import Sample
from evaluate.models import Failure, Turn
from evaluate.results import Outcome, Step, scoreboard
from evaluate.tasks.protocol import Measure
from evaluate.tasks.vqa import Vqa
from optimize.selection import wording
from optimize.selection.verdict import judge_test
from pipelines.report import figures
from pipelines.report.ending import show_evaluation
from pipelines.report.page import render, summary_html
from pipelines.report.record import Report
from tests.browser import needs_chromium, opened
from tests.commands import hosted, read
from tests.scripted import Endpoint, texts_of, world_endpoint, write_world

HOSTILE = "<image> {braces} ${oc.env:HOME} </answer> <script>document.title='ran'</script> =1+1 {{7*7}} [bold]"


def optimized(command, *more):
    write_world(Path())
    rows = [row | {"instruction": f"{HOSTILE} {row['instruction']}"} for row in read("rows.jsonl")]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with Endpoint(world_endpoint(extras=False)) as server:
        command("optimize", "data.path=rows.jsonl", "method=paper", "rounds=1", "seeds=1", *hosted(server), *more)
    assert all(HOSTILE in texts_of(body)[0] for body in server.bodies)
    return Path("out/report.html").absolute()


def test_photos_can_be_kept_out_of_the_report(command):
    page = optimized(command, "report.photos=false").read_text()
    assert ("thingy" in page, "image/jpeg" in page, "<script" in page) == (True, False, False)


@pytest.mark.parametrize("data", [[], ["data.path=rows.jsonl"]])
def test_only_the_built_in_set_is_called_synthetic(command, capsys, data):
    write_world(Path(), photos=2)
    with Endpoint(world_endpoint(extras=False)) as server:
        command("evaluate", "strategies=[direct]", "data.limit=4", *data, *hosted(server, "student"))
    for shown in (Path("out/report.html").read_text(), capsys.readouterr().out):
        assert ("built-in synthetic set" in shown) == (not data)


@needs_chromium
def test_the_page_opens_with_the_verdict_works_offline_filters_and_fits_a_phone(command):
    address, requests = optimized(command).as_uri(), []
    with opened(address, 375, 700, requests) as page:
        assert "Deploy the experience" in page.inner_text(".verdict.good h1")
        assert "to have done wrong there: “It stayed vague.”" in page.text_content(".round")
        assert HOSTILE in page.text_content(".card")
        assert page.title() != "ran"
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        shown = []
        for choice in ("any", "fixed", "broke"):
            page.check(f"#{choice}")
            shown.append(page.locator(".card:visible").count())
        page.set_viewport_size({"width": 1100, "height": 800})
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth") == 0
    assert shown == [36, 24, 0]
    assert [url for url in requests if not url.startswith("data:")] == [address]


def test_candidates_on_few_rows_follow_the_comparable_ones_and_the_winner_leads():
    found = [("lucky", 24, 0.9), ("unscored", 0, None), ("costly", 90, 0.6), ("winner", 90, 0.5), ("weak", 90, 0.3)]
    candidates = [{"name": name, "rows": rows} | ({"rank": rank} if rank else {}) for name, rows, rank in found]
    order = [one["name"] for one in figures.in_order(candidates, "winner")]
    assert order == ["winner", "costly", "weak", "lucky", "unscored"]


@pytest.fixture
def troubled():
    """An evaluation in which the user's prompt is cut off on half of the rows, and the other entry fails on one."""
    task, history = Vqa(), (Turn("user", "Is that a <b>cat</b>?"), Turn("assistant", "It is."))
    rows = [Sample(str(n), (), "and its colour", ("red",), str(n), True, history=history) for n in range(20)]
    right = Outcome("red", {task.metric: Measure(1)}, (Step("answer", "red"),))
    cut = Outcome("", {task.metric: Measure(0)}, (Step("answer", "The colour of", cut_off=True),))
    direct = {row.id: cut if int(row.id) % 2 else right for row in rows}
    other = {row.id: right for row in rows} | {"0": Outcome(failure=Failure("refused", "<i>flagged</i>"))}
    outcomes = {"direct": direct, HOSTILE: other}
    verdict = judge_test({"direct": direct, "selected": other}, rows, {}, task.metric, 0.02)
    summary = scoreboard(task, rows, outcomes, next(iter(outcomes)), {})[0] | {
        "verdict": wording.as_json(verdict),
        "cost": {"prompt_tokens": 0, "completion_tokens": 0, "money": 0, "seconds": 0},
        "models": {"student": "pupil-7b", "judge": "umpire-1"},
        "unlabelled": 12,
        "judge_agreement": {"rows": 8, "agreement": 0.75, "kappa": 0.5},
    }
    return Report(summary, task, rows, outcomes, HOSTILE, photos=False)


def test_cut_off_answers_failed_rows_and_the_judge_are_plain_wherever_scores_are_shown(troubled, capsys):
    show_evaluation(troubled.summary, Path())
    page, fragment = render(troubled), summary_html(troubled.summary)
    for shown in (page, fragment, capsys.readouterr().out):
        for text in ("10 of the answers were cut off", "1 rows failed", "12 rows came without", "kappa 0.50"):
            assert text in shown
    for html in (page, fragment):
        assert all(text in html for text in ("Student: pupil-7b", "Change nothing yet", "&lt;script&gt;"))
        assert "<script" not in html
    for text in ('"verdict withheld"', "cut off after: The colour of", "refused: &lt;i&gt;flagged", "&lt;b&gt;cat"):
        assert text in page
