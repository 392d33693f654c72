"""Labels, from the commands to the proxy."""

import base64
import io
import json
import runpy
from pathlib import Path

import pytest
from PIL import Image

import visual_o1
from optimize.experience import Experience
from pipelines.proxy.access import Access
from pipelines.proxy.app import Proxy
from pipelines.proxy.student import InProcess
from tests import shop
from tests.commands import hosted, read
from tests.pipelines.proxy.servers import asking, data_url, proxy_of, running
from tests.scripted import Endpoint, completion, texts_of
from tests.shop import LOCAL, shop_student, write_shop

pytestmark = pytest.mark.slow


def endpoint(as_json=False):
    """Its student has words of its own for the labels."""

    def respond(body):
        content = body["messages"][-1]["content"]
        if isinstance(content, str) or "list of lessons" in texts_of(body)[-1]:
            return 200, completion('{"edits": []}')
        url = next(part["image_url"]["url"] for part in content if "image_url" in part)
        photo = Image.open(io.BytesIO(base64.b64decode(url.split(",")[1])))
        said = shop.reply(photo.getpixel((0, 0))[0], texts_of(body)[-1], "words")
        return 200, completion(json.dumps({"answer": said, "note": "ok"}) if as_json else said)

    return Endpoint(respond)


def served(proxy, photo, text, **parameters):
    body = asking(text, data_url(Path(f"{photo}.png").read_bytes(), "png"), **parameters)
    return proxy.post(body).json()["choices"][0]["message"]["content"]


def test_a_classifiers_gain_is_reported_apart_and_serve_answers_as_the_test_did(workplace, store, without_ray):
    student = shop_student("none", LOCAL)
    keys = {"output_dir": "out", "mlflow": {"uri": store}, "metric": "macro_f1", "rounds": 0}
    result = visual_o1.optimize(str(write_shop(Path())), student=student, teacher=student, **keys)
    summary = result.summary
    scores = {name: entry["general"]["score"] for name, entry in summary["results"].items()}
    assert (summary["verdict"]["action"], scores["selected"], scores["prompted"]) == ("deploy", 1, 0)
    assert [summary["classifier"][part]["difference"] for part in ("lessons", "classifier")] == [0, 1]
    assert "+100.0 is from the classifier" in repr(result)
    assert "60 test rows with a list of labels, 0 want an answer that is not on it" in repr(result)

    tested = [line for line in read("out/predictions.jsonl") if line["strategy"] == "selected"]
    proxy = Proxy(InProcess(student, 500), Experience.load("out").strategy, Access(), None, 10**6, 64)
    with running(proxy) as server:
        assert [served(server, *line["id"].split("-")) for line in tested] == [line["prediction"] for line in tested]
        assert served(server, 0, "What is this made of?") == "Cloth."


def test_a_map_runs_behind_an_endpoint_in_serve_and_in_the_python_export(command):
    with endpoint() as server:
        summary = command("optimize", f"data.path={write_shop(Path())}", *hosted(server))
        assert {one["applied_by"] for one in summary["lessons"] if one["frozen"]} == {"map"}
        command("export", "experience=out", "format=python")
        assert runpy.run_path("experience.py")["Experience"]().answer("3.png", "aisle") == shop.label(3, "aisle")
        with running(proxy_of("experience=out", *hosted(server, "student"))) as proxy:
            assert served(proxy, 3, "aisle") == shop.label(3, "aisle")


@pytest.mark.parametrize("answer", [{"type": "string"}, {"type": "string", "enum": list(shop.LABELS["aisle"])}])
def test_a_map_changes_only_the_answers_field_of_a_json_reply(command, answer):
    schema = {"type": "object", "properties": {"answer": answer, "note": {"type": "string"}}}
    response_format = {"type": "json_schema", "json_schema": {"name": "entry", "schema": schema}}
    with endpoint(as_json=True) as server:
        command("optimize", f"data.path={write_shop(Path())}", "task.answer_field=answer", *hosted(server))
        with running(proxy_of("experience=out", *hosted(server, "student"))) as proxy:
            reply = served(proxy, 3, "aisle", response_format=response_format)
    assert json.loads(reply) == {"answer": shop.label(3, "aisle"), "note": "ok"}
