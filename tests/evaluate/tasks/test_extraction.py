"""References that are objects: how they are read, and how a reply is scored."""

import json

import pytest
from PIL import Image

from evaluate.data.dataset import DataSpec, load
from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.models.lockstep import run
from evaluate.results import measured
from evaluate.tasks.vqa import Vqa, objects

LINES = [{"item": "Tea", "price": 2}, {"item": "Bun", "price": 3.5}]


@pytest.mark.parametrize(
    ("given", "wanted", "score"),
    [
        ("1,200", 1200, 1),
        ("(1,200)", "1,200", 0),
        ("1,200", "(1,200)", 0),
        (-1200, "(1,200)", 1),
        ("1,200.00-", -1200, 1),
        ("$(1,200)", -1200, 1),
        ("RM 15.00", 15.0, 1),
        ("1.200,50 €", 1200.5, 1),
        ("€15", "$15", 0),
        ("two", 2, 1),
        (7, "007", 0),
        (123, "INV123", 0),
        (1, True, 0),
        ("Yes", True, 1),
        ("15/06/2017", "2017-06-15", 0),
        ("2017/06/15", "2017-06-15", 0),
        ("Acme, Ltd.", "ACME LTD", 1),
        (["Dent", "rust"], ["rust", "dent"], 1),
        ("dent, rust", ["rust", "dent"], 1),
        (["rust"], ["rust", "dent"], 0),
        ([5], [5, 5], 0),
        ("", None, 1),
        (objects.ABSENT, None, 1),
        (0, None, 0),
        ("PO-1", None, 0),
        (None, 0, 0),
        (LINES[::-1], LINES, 1),
        (LINES[:1], LINES, 0.5),
        ([*LINES, *LINES], LINES, 0.5),
        ([{"item": "Tea", "price": 9}, LINES[1]], LINES, 0.75),
    ],
)
def test_a_value_is_compared_as_what_it_is(given, wanted, score):
    assert objects.score(given, wanted) == score


def outcome_of(reply, reference, **settings):
    row = Sample("1", (), "Book it.", reference)
    return run(measured(Vqa(**settings).fitted([row]), row, reply, {}))


@pytest.mark.parametrize("metric", ["accuracy", "token_f1", "bleu1"])
def test_a_row_scores_the_mean_over_its_fields_in_any_order_and_swapped_values_are_wrong(metric):
    reference = {"vendor": {"name": "Acme", "city": "Oslo"}, "tax": 2, "total": 12}
    reply = 'Sure: {"total": 2, "tax": 12, "more": 1, "vendor": {"city": "oslo", "name": "Acme"}}'
    outcome = outcome_of(reply, reference, metric=metric)
    assert outcome.field_scores == {"vendor.name": 1, "vendor.city": 1, "tax": 0, "total": 0}
    assert (outcome.score(metric), outcome.score("exact_rows"), outcome.score("edit_distance")) == (0.5, 0, 0.25)
    assert not outcome.unparsed


def test_a_reply_without_json_is_a_parse_failure_and_earns_nothing_for_an_empty_field():
    outcome = outcome_of("There is no order number.", {"order": None})
    assert (outcome.unparsed, outcome.score("accuracy")) == (True, 0)


def targets_of(folder, name, text, **settings):
    Image.new("RGB", (8, 8)).save(folder / "a.png")
    (folder / name).write_text(text)
    task = Vqa(**settings)
    rows = load(task, DataSpec(path=folder / name, instruction="Book it."), 0, folder).samples
    task.fitted(rows)
    return [row.target for row in rows]


def line(answers):
    return json.dumps({"image": "a.png", "answers": answers}) + "\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.jsonl", line({"Total": 1.5, "po": None, "tags": ["a|b"]})),
        ("rows.jsonl", line(['```json\n{"Total": 1.5, "po": null, "tags": ["a|b"]}\n```'])),
        ("rows.csv", 'image,answers\na.png,"{""Total"": 1.5, ""po"": null, ""tags"": [""a|b""]}"\n'),
        ("rows.csv", "image,answers\na.png,\"{'Total': 1.5, 'po': None, 'tags': ['a|b']}\"\n"),
    ],
)
def test_an_object_is_read_however_it_was_saved(tmp_path, name, text):
    assert targets_of(tmp_path, name, text) == [{"Total": 1.5, "po": None, "tags": ["a|b"]}]
    assert targets_of(tmp_path, name, text, fields=["po"]) == [{"po": None}]


def test_columns_are_fields_and_an_empty_cell_has_no_reference(tmp_path):
    text = "image,Total,po,vendor.name\na.png,1.50,null,Acme\na.png,,007,\n"
    assert targets_of(tmp_path, "rows.csv", text, fields=["Total", "po", "vendor.name"]) == [
        {"Total": 1.5, "po": None, "vendor": {"name": "Acme"}},
        {"po": "007"},
    ]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("1,200.50", 1200.5),
        ("1200,50", 1200.5),
        ("1.200,50", 1200.5),
        ("1.20050E+03", 1200.5),
        ("(1,200)", -1200),
        ("$1,200.50", "$1,200.50"),
        ("555 123 456", "555 123 456"),
        ("14.03.2026", "14.03.2026"),
        ("12E3", "12E3"),
    ],
)
def test_a_number_in_a_column_is_one_however_the_sheet_showed_it(tmp_path, cell, value):
    assert targets_of(tmp_path, "rows.csv", f'image,total\na.png,"{cell}"\n', fields=["total"]) == [{"total": value}]


@pytest.mark.parametrize(("column", "settings"), [("total", {"fields": ["total"]}), ("answers", {})])
def test_a_sheets_error_in_a_csv_is_no_reference(tmp_path, column, settings):
    with pytest.raises(UserError, match=f"line 3: {column} is the spreadsheet error #DIV/0!"):
        targets_of(tmp_path, "rows.csv", f"image,{column}\na.png,1\na.png,#DIV/0!\n", **settings)


def test_with_an_answer_field_an_object_is_that_one_answer(tmp_path):
    assert targets_of(tmp_path, "rows.jsonl", line({"colour": "red", "why": "x"}), answer_field="colour") == [("red",)]


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (line({"a": 1}) + line("red"), {}, "row 1 is an object, and that of row 2 is text"),
        (line([{"a": 1}, {"a": 2}]), {}, "line 1: answers is a list of objects"),
        (line('{"a": 1, "b'), {}, "no valid JSON object"),
        (line({"a": 1}), {"fields": ["b"]}, "no row of .* has a value for 'b'"),
        (line({"a": 1}), {"metric": "macro_f1"}, "one label a row"),
        (line(dict.fromkeys(map(str, range(201)), 1)), {}, "over 200 fields"),
    ],
)
def test_bad_objects_are_refused_with_the_cause(tmp_path, text, settings, message):
    with pytest.raises(UserError, match=message):
        targets_of(tmp_path, "rows.jsonl", text, **settings)
