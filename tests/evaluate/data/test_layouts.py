"""Encodings, lists, columns, and data sets as they are distributed."""

import base64
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from evaluate.data.dataset import DataSpec, load
from evaluate.errors import UserError
from evaluate.predictions import read_predictions
from evaluate.tasks.ris import Ris
from evaluate.tasks.vln import Vln
from evaluate.tasks.vqa import Vqa
from evaluate.tasks.vqa.metrics import accuracy
from evaluate.tasks.vqa.readers import read_answers

ROW = {"image": "a.png", "instruction": "q", "answers": ["red"]}


@pytest.fixture
def read(tmp_path):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "a.png")

    def read(name, content=None, task=None, **spec):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(task or Vqa(), DataSpec(path=tmp_path / name, **spec), 0, tmp_path / "cache").samples

    return read


@pytest.mark.parametrize(
    ("encoding", "question", "answer"),
    [
        ("gbk", "左边的杯子是什么颜色", "蓝色"),
        ("cp1251", "какого цвета кружка слева", "синяя"),
        ("cp1256", "ما لون الكوب على اليسار", "أزرق"),
        ("cp932", "左のコップは何色ですか", "青"),
        ("cp1250", "jaký má barvu ten vzadu", "červená"),
        ("cp1252", "what is it called", "café"),
        ("utf-16-be", "left", "蓝色"),
    ],
)
def test_a_legacy_encoding_is_never_guessed(read, encoding, question, answer):
    with pytest.raises(UserError, match=r"rows\.csv, line \d.*UTF-8.*data\.encoding"):
        read("rows.csv", f"image,instruction,answers\r\na.png,{question},{answer}\r\n".encode(encoding))
    (row,) = read("rows.csv", encoding=encoding)
    assert (row.instruction, row.target) == (question, (answer,))


def test_a_row_with_too_few_cells_is_a_bad_row(read):
    with pytest.raises(UserError, match="line 3"):
        read("rows.csv", "image,instruction,answers,private\na.png,q,red,no\na.png,q,yes\n")


def test_a_given_encoding_decides_and_mixed_ones_are_refused(read, caplog):
    start = "image,instruction,answers\na.png,q,"
    assert read("rows.csv", f"{start}да".encode("cp866"), encoding="cp866")[0].target == ("да",)
    assert read("rows.csv", f"{start}да")[0].target == ("да",)
    assert not caplog.text
    with pytest.raises(UserError, match=r"line 3: not text in utf-8"):
        read("rows.csv", f"{start}crème brûlée\n".encode() + "a.png,q,thé\n".encode("cp1252"))
    with pytest.raises(ValueError, match="no such encoding"):
        DataSpec(encoding="rot13")


def test_lists_as_python_numpy_and_arrow_print_them():
    answers = ["it's red", 'a "b", c', "array(x)", *["a long answer"] * 9]
    objects = np.array([{"answer": one, "answer_id": np.int64(1)} for one in answers])
    printed = [answers, tuple(answers), np.array(answers), repr(np.array(answers)), list(np.array(answers)), objects]
    for cell in printed:
        assert read_answers({"answers": str(cell)}) == tuple(answers)
    assert read_answers({"answers": str(pyarrow.array(["red", None, "pink"]))}) == ("red", "pink")
    assert read_answers({"answers": str(np.array([1.0, -2.5, np.nan]))}) == ("1", "-2.5")
    assert read_answers({"answers": "(red)"}) == ("(red)",)
    with pytest.raises(ValueError, match="cut short"):
        read_answers({"answers": str(np.array(["a"] * 2000))})


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "content",
    [
        ROW,
        {"id": "set", "licenses": [{"name": "x"}], "questions": [ROW]},
        {name: {"0": cell} for name, cell in ROW.items()},
        {name: [cell] for name, cell in ROW.items()},
        {"columns": list(ROW), "data": [list(ROW.values())]},
        {"1": ROW},
    ],
)
def test_json_with_its_rows_inside_an_object(read, content, indent):
    assert [(row.id, row.target) for row in read("rows.json", json.dumps(content, indent=indent))] == [("1", ("red",))]


def test_json_with_two_lists_of_rows_is_refused(read):
    with pytest.raises(UserError, match="several lists of rows: train, test"):
        read("rows.json", json.dumps({"train": [ROW], "test": [ROW]}))


def test_near_misses_are_warned_of_and_other_columns_are_not(read, caplog):
    others = dict.fromkeys(["image_id", "answer_type", "question_type", "caption", "year", "answerable"], "x")
    read("rows.jsonl", json.dumps(ROW | others | {"answers": "it is red, with stripes"}))
    assert not caplog.text
    near = {"isPrivate": "private", "ambigous": "ambiguous", "clear question": "clear"}
    read("rows.jsonl", json.dumps(ROW | dict.fromkeys(near, "yes") | {"answers": "red; pink"}))
    for theirs, ours in near.items():
        assert f"'{theirs.lower()}' looks like our column {ours}" in caplog.text
    assert "'red; pink' is read as one answer" in caplog.text


def test_an_ambiguity_marks_its_row_where_no_column_does(read):
    lines = ["image,instruction,ambiguity", "a.png,q,ellipsis", "a.png,q,", "a.png,q,none"]
    assert [row.ambiguous for row in read("rows.csv", "\n".join(lines))] == [True, False, False]
    lines = [f"{lines[0]},ambiguous", *(f"{line}," for line in lines[1:])]
    assert not any(row.ambiguous for row in read("rows.csv", "\n".join(lines)))


def test_a_fault_of_many_rows_is_said_once_and_briefly(read):
    rows = [ROW | {"private": f"{n} " * 5000} for n in range(500)] + [ROW | {"image": "x" * 100_000}]
    with pytest.raises(UserError) as caught:
        read("rows.jsonl", "\n".join(map(json.dumps, rows)))
    message = str(caught.value)
    assert (message.count("Write true or false"), "and 479 more" in message, "line 501" in message) == (1, True, True)
    assert len(message) < 800


def test_hugging_faces_shards_keep_their_ids_and_splits(read, tmp_path):
    (tmp_path / "set/data").mkdir(parents=True)
    image = {"bytes": (tmp_path / "a.png").read_bytes(), "path": None}

    def write(split, number):
        row = {"question_id": f"VizWiz_{split}_0{number}", "image": image, "question": "q", "answers": []}
        file = tmp_path / f"set/data/{split}-0000{number}-of-00002.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), file)

    write("test", 0), write("test", 1)
    rows = read("set")
    lines = Vqa().submission(rows, ["a", "b"])
    assert [line["image"] for line in lines] == ["VizWiz_test_00.jpg", "VizWiz_test_01.jpg"]
    (tmp_path / "submission.json").write_text(json.dumps(lines))
    assert read_predictions(tmp_path / "submission.json", Vqa(), rows)["predictions"][rows[1].id] == "b"
    write("val", 0)
    assert [row.split for row in read("set/data")] == ["validation", "test", "test"]
    assert [row.id for row in read("set", split="test")] == [row.id for row in read("set/data/test-*.parquet")]
    (tmp_path / "set/data/notes.parquet").touch()
    with pytest.raises(UserError, match=r"notes\.parquet"):
        read("set")


def test_a_question_id_that_rows_share_is_no_id(read):
    rows = [json.dumps(ROW | {"question_id": n}) for n in (70, 80, 80)]
    assert [row.id for row in read("rows.jsonl", "\n".join(rows[:2]))] == ["70", "80"]
    assert [row.id for row in read("rows.jsonl", "\n".join(rows))] == ["1", "2", "3"]


def test_the_papers_release_has_data_beside_images(read, tmp_path):
    for name in ("data", "images"):
        (tmp_path / name).mkdir()
    (tmp_path / "a.png").rename(tmp_path / "images/a.png")
    row = {"sent": "it", "sent_id": 4, "img_name": "a.png", "segmentation": [[0, 0, 3, 0, 3, 3]]}
    assert read("data/ambiguous_ris.jsonl", json.dumps(row), Ris())[0].id == read(".", task=Ris())[0].id == "4"
    assert read("data/vqa.jsonl", json.dumps(ROW))[0].images[0].digest


def test_r2r_has_two_ways_to_ten_test_groups(read, tmp_path):
    (tmp_path / "connectivity").mkdir()
    house = [{"image_id": v, "pose": [0] * 16, "included": True, "unobstructed": [True, True]} for v in "ab"]
    for name, scans in (("train", range(11, 15)), ("val_unseen", range(11))):
        for scan in scans:
            (tmp_path / f"connectivity/{scan}_connectivity.json").write_text(json.dumps(house))
        route = {"path": ["a", "b"], "instructions": ["go", "walk"]}
        routes = [route | {"scan": str(scan), "path_id": 4 * scan + n} for scan in scans for n in range(4)]
        (tmp_path / f"R2R_{name}.json").write_text(json.dumps(routes))

    def groups(name, **spec):
        return len({row.group for row in read(name, task=Vln(), split="test", images=tmp_path, **spec)})

    unseen = "R2R_val_unseen.json"
    assert (groups(unseen), groups("."), groups(unseen, columns={"group": "path_id"})) == (3, 11, 11)


def test_vlmevalkits_table(read, tmp_path):
    image = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    lines = [
        "index image hint question A B C answer",
        f"0 {image} Look. shade? red green blue A",
        "1 0  lid? yes no  B",
    ]
    first, second = read("rows.tsv", "\n".join(lines).replace(" ", "\t"))
    assert (first.instruction, first.target) == ("Hint: Look.\nshade?\nChoices:\nA. red\nB. green\nC. blue", ("A",))
    assert (second.instruction, second.images) == ("lid?\nChoices:\nA. yes\nB. no", first.images)


def test_label_studios_exports(read):
    def annotation(value, **more):
        return {"result": [{"from_name": "label", "value": value}], **more}

    annotations = [
        annotation({"text": ["red"]}),
        annotation({"choices": ["pink"]}),
        annotation({"text": ["x"]}, was_cancelled=True),
    ]
    task = {"id": 4, "data": {"image": "/data/local-files/?d=a.png", "question": "q"}, "annotations": annotations}
    table = 'id,annotation_id,image,question,answer\n4,1,a.png,q,"{""text"": [""red""]}"\n4,2,a.png,q,pink\n'
    for name, content in (("rows.json", json.dumps([task])), ("rows.csv", table)):
        assert [(row.id, row.instruction, row.target) for row in read(name, content)] == [("4", "q", ("red", "pink"))]


def annotated(**controls):
    results = [{"from_name": name, "value": value} for name, value in controls.items()]
    return json.dumps([{"id": 1, "data": {"image": "a.png", "question": "q"}, "annotations": [{"result": results}]}])


def flat(columns, cells):
    return f"id,annotation_id,image,question,{columns}\n1,7,a.png,q,{cells}\n"


@pytest.mark.parametrize(
    ("name", "content", "target", "private", "clear"),
    [
        ("rows.csv", flat("choice", "red"), ("red",), False, ""),
        ("rows.csv", flat("choice,private,clear", "red,Private,Which colour?"), ("red",), True, "Which colour?"),
        ("rows.csv", flat("count", '"[{""number"": 3}]"'), ("3",), False, ""),
        ("rows.csv", flat("faults", '"{""choices"": [""rust"", ""dent""]}"'), ("{dent, rust}",), False, ""),
        ("rows.json", annotated(count={"number": 0}), ("0",), False, ""),
        ("rows.json", annotated(private={"choices": ["yes"]}), None, True, ""),
        ("rows.json", annotated(choice={"choices": ["red"]}, private={"choices": ["no"]}), ("red",), False, ""),
        ("rows.json", annotated(choice={"choices": ["red"]}, clear={"text": ["Why?"]}), ("red",), False, "Why?"),
    ],
)
def test_label_studios_controls(read, name, content, target, private, clear):
    assert [(row.target, row.private, row.clear) for row in read(name, content)] == [(target, private, clear)]


def test_ticked_choices_are_one_set():
    answers = ["rust, dent", "Dent and rust.", "rust", "rust, dent, crack"]
    assert [accuracy(answer, ["{dent, rust}"]) for answer in answers] == [1, 1, 0, 0]


def test_donuts_ground_truth(read):
    def line(truth):
        return json.dumps({"file_name": "a.png", "question": "Read it.", "ground_truth": json.dumps(truth)})

    pairs = [("Shop?", "Acme"), ("Shop?", "Acme Ltd"), ("Sum?", "4")]
    questions = line({"gt_parses": [{"question": question, "answer": answer} for question, answer in pairs]})
    rows = read("metadata.jsonl", questions)
    assert [(row.instruction, row.target) for row in rows] == [("Shop?", ("Acme", "Acme Ltd")), ("Sum?", ("4",))]
    assert read("metadata.jsonl", line({"gt_parse": {"total": "4"}}))[0].target == {"total": "4"}
