"""What a run says about its wrong rows."""

import csv
import json
import re
from pathlib import Path

import pytest

import visual_o1
from evaluate.data.sample import Sample
from evaluate.mistakes import Graded, kinds_by_row
from evaluate.results import Outcome, Step, scoreboard
from evaluate.tasks.protocol import Measure
from evaluate.tasks.vqa import Vqa
from optimize.selection.diagnosis import Tried, diagnosis, what_goes_wrong
from optimize.teacher.reflection import Reflection
from pipelines.report import overview
from pipelines.report.page import render
from pipelines.report.record import Report
from pipelines.report.rounds import from_no_round, rounds_of
from tests import shop
from tests.browser import needs_chromium, opened
from tests.commands import client_of, read
from tests.jargon import write_rows
from tests.shop import LOCAL, foreman, inspector, shop_student, write_parts, write_shop

pytestmark = pytest.mark.slow

NO_COST = {"prompt_tokens": 0, "completion_tokens": 0, "money": 0, "seconds": 0}


@pytest.fixture
def keys(workplace, store, without_ray):
    return {"output_dir": "out", "mlflow": {"uri": store}}


def test_each_kind_gets_its_score_its_commonest_mistake_and_a_confusion_matrix(keys, store):
    result = visual_o1.evaluate(str(write_shop(Path())), student=shop_student("words"), strategies=["direct"], **keys)
    kinds = {entry["kind"]: entry for entry in result.summary["mistakes"]}
    women = sum(shop.label(photo, "gender") == "Women" for photo in range(120))
    assert (kinds["gender"]["wrong"], kinds["gender"]["rows"]) == (120, 120)
    assert {"said": "Female", "wanted": "Women", "rows": women} in kinds["gender"]["commonest"]
    line = {"label": "Women", "rows": women, "recall": 0, "said": {"(none of these)": women}}
    assert line in kinds["gender"]["confusion"]
    assert "other words than your labels" in result.summary["diagnosis"]
    assert "It has not been told them" in result.summary["diagnosis"]

    page = Path("out/report.html").read_text()
    assert "Confusion matrix: gender" in page
    assert f"gender: Women ({women})" in page
    client = client_of(store)
    assert client.get_run(result.summary["run_id"]).data.metrics["by kind/gender"] == 0
    assert "mistakes.json" in [one.path for one in client.list_artifacts(result.summary["run_id"])]


def answers(pairs):
    rows = [Sample(str(at), (), "what", (wanted,), str(at)) for at, (_, wanted) in enumerate(pairs)]
    return [
        Graded(row, "all requests", said, wanted, float(said == wanted))
        for row, (said, wanted) in zip(rows, pairs, strict=True)
    ]


@pytest.mark.parametrize(
    ("pairs", "tried", "expected"),
    [
        ([(f"guess {n}", f"name {n}") for n in range(120)], Tried(teacher=True), "no labels to learn"),
        ([("Male", "Men"), ("Female", "Women")] * 30, Tried(), "It has not been told them"),
        ([("Male", "Men"), ("Female", "Women")] * 30, Tried(labels=True), "a local student"),
        ([("Men", "Men"), ("Men", "Boys"), ("Boys", "Boys")] * 30, Tried(), "no teacher has looked for a rule"),
        ([("no", "no")] * 58 + [("no", "yes")] * 2, Tried(), 'Nearly all rows want "no"'),
        ([("no", "no"), ("no", "yes")] * 30, Tried(), 'says "no" to nearly all rows'),
    ],
)
def test_the_cause_that_is_named_is_the_one_that_the_rows_show(pairs, tried, expected):
    assert expected in diagnosis(answers(pairs), tried)


def test_a_few_mistakes_show_no_cause():
    assert not diagnosis(answers([("a", "a"), ("b", "b")] * 30 + [("a", "b")]), Tried())


def test_a_wrong_reference_in_the_training_rows_is_listed_for_a_second_look(keys):
    rows = read(write_shop(Path(), photos=200))
    for row in rows:
        row["split"] = "test" if int(row["id"].split("-")[0]) >= 150 else "train"
    wrong = next(row for row in rows if row["answers"] == ["Flip Flops"])
    wrong["answers"] = ["Head-Wear"]
    student = shop_student("none", LOCAL)
    result = visual_o1.optimize(str(write_rows(Path("noisy.jsonl"), rows)), student=student, rounds=0, **keys)
    with Path("out/doubtful.csv").open(encoding="utf-8-sig") as file:
        listed = [(line["id"], line["reference"], line["model's answer"]) for line in csv.DictReader(file)]
    assert listed == [(wrong["id"], "Head-Wear", "Flip Flops")]
    assert result.summary["doubtful_references"] == 1
    assert "Check those references in doubtful.csv" in Path("out/report.html").read_text()


def test_a_lesson_is_shown_with_the_rows_that_it_got_right_and_wrong(keys):
    visual_o1.optimize(str(write_parts(Path())), student=inspector(slips=0.1), teacher=foreman(), **keys)
    tested = [line for line in read("out/predictions.jsonl") if line["strategy"] == "selected"]
    wrong = sum(line["score"] == 0 for line in tested)
    counts = re.findall(r"<summary>(\d+) right, (\d+) wrong</summary>", Path("out/report.html").read_text())
    assert wrong > 0
    assert (str(len(tested) - wrong), str(wrong)) in counts


def test_five_hundred_dropped_lessons_take_a_few_lines():
    lessons = [{"text": f"term {n}", "status": "wrong", "source": "user", "frozen": False} for n in range(500)]
    said = overview.lesson_changes({"lessons": lessons})
    assert len(said) == 2
    assert "its rows stay wrong" in said[0]
    assert "498 more" in said[1]


def test_each_wording_of_a_round_has_its_own_fate():
    found = [("kept", "helps", True), ("rival", "replaced", False), ("labels", "helps", True)]
    lessons = [
        {"text": text, "status": status, "frozen": frozen, "source": "references"} for text, status, frozen in found
    ]
    reflections = [Reflection(0, 1, "7", "", "", "kept\nrival", "accepted", sample_ids=("7",))]
    (only,) = rounds_of(reflections, lessons)
    fates = {one.text: one.fate for one in only.wordings}
    assert fates == {"kept": "in the selected experience", "rival": "another wording did better"}
    assert [one.text for one in from_no_round(reflections, lessons)] == ["labels"]


@needs_chromium
def test_every_wrong_row_of_five_thousand_can_be_reached_by_its_kind_and_label(tmp_path):
    task, rows, outcomes = Vqa(), [], {}
    for at in range(5000):
        field = ("gender", "aisle")[at % 2]
        wanted = shop.label(at, field)
        said = "Female" if wanted == "Women" else wanted
        rows.append(Sample(str(at), (), field, (wanted,), str(at)))
        outcomes[str(at)] = Outcome(said, {task.metric: Measure(said == wanted)}, (Step("answer", said),))
    kinds = kinds_by_row(task, rows)
    summary = scoreboard(task, rows, {"direct": outcomes}, "direct", {})[0] | {"cost": NO_COST}
    summary |= what_goes_wrong(task, rows, outcomes, outcomes, kinds, Tried())
    file = tmp_path / "report.html"
    file.write_text(render(Report(summary, task, rows, {"direct": outcomes}, "direct", photos=False, kinds=kinds)))
    women = sum(row.target == ("Women",) for row in rows)
    assert [entry["kind"] for entry in json.loads(json.dumps(summary))["mistakes"]] == ["gender", "aisle"]
    assert file.stat().st_size < 2_000_000

    def shown(page):
        return page.evaluate("[...document.querySelectorAll('.card')].filter(one => one.checkVisibility()).length")

    with opened(file.as_uri(), 375, 700) as page:
        assert "all (5000)" in page.inner_text("#filters")
        page.check("#wrong")
        assert shown(page) == women
        page.select_option("[name=kind]", label="aisle (2500)")
        assert shown(page) == 0
        page.select_option("[name=kind]", label="any kind")
        page.select_option("[name=label]", label=f"gender: Women ({women})")
        assert shown(page) == women
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
