"""Extraction, from the commands to the proxy."""

import base64
import io
import json
from pathlib import Path

import pytest
from PIL import Image

import visual_o1
from evaluate.data.sample import Sample
from evaluate.models import Reply
from evaluate.results import score_predictions
from evaluate.tasks.vqa import Vqa
from optimize.experience import Experience
from optimize.selection.verdict import judge_test
from optimize.selection.wording import as_json
from pipelines.proxy.access import Access
from pipelines.proxy.app import Proxy
from pipelines.proxy.student import InProcess
from tests import invoices, shop
from tests.commands import client_of, hosted, read
from tests.evaluate.data.test_pages import COLOURS, colours_of, write_document
from tests.invoices import FALSE_RULE, REQUEST, RULES, accountant, clerk, write_invoices
from tests.jargon import write_rows
from tests.pipelines.proxy.servers import asking, data_url, proxy_of, running
from tests.scripted import Endpoint, Scripted, completion, texts_of

pytestmark = pytest.mark.slow


@pytest.fixture
def optimize(workplace, store, without_ray):
    def run(rows, student, **keys):
        keys = {"teacher": accountant(), "output_dir": "out", "mlflow": {"uri": store}} | keys
        return visual_o1.optimize(str(rows), student=student, **keys)

    return run


def schema_of(**types):
    properties = {name: {"type": kind} for name, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": [*types], "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "entry", "strict": True, "schema": schema}}


def post(proxy, photo, text=REQUEST, **parameters):
    return proxy.post(asking(text, data_url(Path(f"{photo}.png").read_bytes(), "png"), **parameters))


def content_of(response):
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize(("writes_json", "calls", "raced"), [(True, 1, [1]), (False, 4, [1, 4])])
def test_three_rules_for_three_fields_are_learned_and_a_false_one_is_not(optimize, store, writes_json, calls, raced):
    result = optimize(write_invoices(Path()), clerk(writes_json=writes_json))
    summary = result.summary
    assert {lesson.text for lesson in result.experience.lessons} == set(RULES.values())
    assert [one["status"] for one in summary["lessons"] if one["text"] == FALSE_RULE] == ["wrong"]
    selected = summary["results"]["selected"]["general"]
    assert (summary["verdict"]["action"], selected["calls_per_row"]) == ("deploy", calls)
    assert min(selected["by_field"][name]["score"] for name in RULES) > 0.85
    assert summary["results"]["direct"]["general"]["parse_failures"] == 40
    assert [way["calls"] for way in summary["asking"]["ways"]] == raced, "a good score in one call ends the race"
    assert "The field date: proven better" in summary["verdict"]["text"]
    metrics = client_of(store).get_run(summary["run_id"]).data.metrics
    assert metrics["field/date/selected experience/general"] == round(100 * selected["by_field"]["date"]["score"], 1)

    exact = clerk(writes_json=writes_json, slips=0)
    assert json.loads(Experience.load("out").answer("3.png", REQUEST, exact).text) == invoices.entry(3)
    assert result.experience.answer("3.png", "What is this?", exact).text == "This is an invoice."


def test_a_prompt_that_names_the_fields_gets_only_the_lessons_and_is_one_prompt_to_paste(optimize, command):
    Path("prompt.txt").write_text("{instruction} Give company, date, total and tax as JSON.")
    optimize(write_invoices(Path()), clerk(), prompt={"template": "prompt.txt"})
    command("export", "experience=out", "format=text")
    first, _, heading, *notes = Path("experience.txt").read_text().splitlines()
    assert (first, heading) == (Path("prompt.txt").read_text(), "Notes on the fields:")
    assert notes == [f"- {name}: {rule}" for name, rule in RULES.items()]


def test_a_later_run_keeps_the_lessons_that_it_starts_from(optimize):
    first = optimize(write_invoices(Path(), 120), clerk())
    later = optimize(write_invoices(Path(), 240), clerk(), start=first.experience, rounds=0, output_dir="later")
    assert {one["text"] for one in later.summary["lessons"] if one.get("change") == "kept"} == set(RULES.values())


def test_an_experience_that_harms_one_field_is_not_deployed():
    rows = [Sample(str(n), (), REQUEST, {"a": 1, "b": 1, "c": 1}, group=str(n)) for n in range(40)]
    task = Vqa().fitted(rows)
    before = ['{"c": 1}'] * 40
    after = ['{"a": 1, "b": 1, "c": 1}'] * 28 + ['{"a": 1, "b": 1}'] * 12
    outcomes = {
        "direct": score_predictions(task, rows, before, {}),
        "selected": score_predictions(task, rows, after, {}),
    }
    verdict = as_json(judge_test(outcomes, rows, {}, "accuracy", 0.02))
    assert (verdict["action"], verdict["reason"], verdict["over"]["direct"]["ci"][0] > 0) == ("keep", "harmed", True)
    assert verdict["advice"].startswith("Do not deploy it: it harms the field c.")


def test_labels_in_a_sheet_get_a_classifier_and_a_local_serve_keeps_to_the_applications_format(optimize):
    shop.write_shop(Path())
    rows = [{"image": f"{n}.png", **{name: shop.label(n, name) for name in shop.LABELS}} for n in range(120)]
    student = shop.shop_student("none", shop.LOCAL)
    keys = {"task": {"fields": list(shop.LABELS)}, "data": {"instruction": REQUEST}, "rounds": 0}
    result = optimize(write_rows(Path("sheet.jsonl"), rows), student, **keys)
    assert result.summary["results"]["selected"]["general"]["metrics"]["exact_rows"] == 1
    assert result.summary["labels"]["labels-aisle"] == {"rows": 30, "not_listed": 0}
    assert read("out/experience.json")["task_settings"] == {"fields": ["gender", "aisle"]}
    with running(Proxy(InProcess(student, 500), result.experience.strategy, Access(), None, 10**6, 64)) as proxy:
        whole = post(proxy, 3, response_format={"type": "json_object"}, user="ann")
        assert json.loads(content_of(whole)) == {name: shop.label(3, name) for name in shop.LABELS}
        part = post(proxy, 3, response_format=schema_of(aisle="string"))
        assert json.loads(content_of(part)) == {"aisle": shop.label(3, "aisle")}
        assert post(proxy, 3, response_format=schema_of(price="number")).status_code == 400


def test_a_hosted_student_writes_the_object_itself_where_the_built_one_would_not_fit(command):
    def respond(body):
        text, content = texts_of(body)[-1], body["messages"][-1]["content"]
        if isinstance(content, str) or "list of lessons" in text:
            return 200, completion(invoices.edits_for(text))
        if "response_format" in body:
            return 200, completion('{"currency": "EUR"}')
        url = next(part["image_url"]["url"] for part in content if "image_url" in part)
        photo = Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).getpixel((0, 0))[0]
        return 200, completion(invoices.reply(photo, text, slips=0, writes_json=False))

    with Endpoint(respond) as server:
        command("optimize", f"data.path={write_invoices(Path(), 80)}", *hosted(server))
        with running(proxy_of("experience=out", *hosted(server, "student"))) as proxy:
            assert content_of(post(proxy, 3, response_format=schema_of(total="number"))) == '{"total": -103}'
            wanted = schema_of(currency="string")
            assert content_of(post(proxy, 3, response_format=wanted)) == '{"currency": "EUR"}'
        assert server.bodies[-1]["response_format"] == wanted
        assert RULES["date"] in texts_of(server.bodies[-1])[-1]


@pytest.mark.parametrize("name", ["scan.pdf", "scan.tif"])
def test_a_local_serve_shows_the_student_every_page(workplace, name):
    student = Scripted(lambda request: " ".join(colours_of(request.images)))
    body = asking("Colours?", data_url(write_document(Path(name)).read_bytes()))
    with running(Proxy(InProcess(student, 500), None, Access(), None, 10**6, 64)) as proxy:
        assert content_of(proxy.post(body)).split() == COLOURS


@pytest.mark.parametrize(
    ("unfinished", "action"), [("This invoice is from", "deploy"), ('{"company": "Ow', "withheld")]
)
def test_a_prompt_that_only_rambles_is_a_fair_baseline_and_one_that_is_cut_off_in_its_json_is_not(
    optimize, unfinished, action
):
    def script(request):
        if request.images and request.turns[-1].text == REQUEST and shop.photo_of(request) % 2:
            return Reply(unfinished, "length")
        return clerk().script(request)

    assert optimize(write_invoices(Path(), 80), Scripted(script)).summary["verdict"]["action"] == action
