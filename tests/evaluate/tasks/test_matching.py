import json

import pytest

from evaluate.data.dataset import DataSpec, load
from evaluate.models import HostedModel
from evaluate.results import score_predictions, summarise
from evaluate.tasks.matching import Matching
from optimize.scoring import Evaluator
from optimize.strategies.direct import Direct, Prompt
from optimize.strategies.empirical import Empirical
from tests.scripted import Endpoint, Scripted, completion, replying

PLAIN = Prompt(template="{instruction}")


@pytest.fixture(scope="module")
def items(tmp_path_factory):
    return load(Matching(), DataSpec(limit=12), 0, tmp_path_factory.mktemp("matching")).samples


def general(student, items, strategy=None):
    (outcomes,) = Evaluator(Matching(), student).score([strategy or Direct(prompt=PLAIN)], items)
    return summarise(outcomes, items, Matching())["general"]


@pytest.mark.parametrize("reply", ["A", "The first."])
def test_always_the_first_scores_nothing_and_shows_as_bias(items, reply):
    metrics = general(replying(reply), items)["metrics"]
    assert [metrics[name] for name in ("text", "image", "group", "picks_first_caption", "picks_first_image")] == [
        0,
        0,
        0,
        1,
        1,
    ]
    assert sum(item.setting.swapped for item in items) == len(items) / 2


def test_a_student_that_knows_the_pairs_scores_one_in_either_order(items):
    pairs = {pair for item in items for pair in zip(item.images, item.instruction.split("\n"), strict=True)}

    def script(request):
        quoted = request.turns[0].text.split('"')[1::2]
        options = ["The first.", "The second."] if len(request.images) == 2 else quoted
        return options[(request.images[0], quoted[0]) not in pairs]

    metrics = general(Scripted(script), items)["metrics"]
    assert (metrics["group"], metrics["picks_first_image"]) == (1, 0.5)


def test_an_undecided_reply_is_wrong_and_counted(items):
    scores = general(replying("Both fit."), items)
    assert (scores["score"], scores["metrics"]["undecided"], scores["parse_failures"]) == (0, 1, 4)


def test_a_caption_is_clarified_once_and_without_the_images(items):
    student = replying("one", "two", "A")
    general(student, items[:1], Empirical(prompt=PLAIN))
    assert [len(request.images) for request in student.requests] == [0, 0, 1, 1, 2, 2]


def test_the_real_ground_truth_scores_one_by_each_tag_of_a_tag_file(shared, tmp_path):
    (tmp_path / "tags.json").write_text(json.dumps({"0": ["Zoo"], "1": ["Zoo", "Sport"]}))
    task = Matching(tag_file=tmp_path / "tags.json")
    rows = load(task, DataSpec(path=shared / "matching"), 0, tmp_path).samples
    truth = task.read_prediction({"captions": [0, 1], "images": [0, 1]})
    scores = summarise(score_predictions(task, rows, [truth] * len(rows), {}), rows, task)["general"]
    assert (scores["n"], scores["score"], scores["by_tag"]["Zoo"]["n"], scores["by_tag"]["real"]["n"]) == (42, 1, 2, 12)


def test_a_server_that_takes_one_image_gives_the_text_score_alone(items, caplog):
    def respond(body):
        *images, _ = body["messages"][0]["content"]
        if len(images) > 1:
            return 400, {"error": {"message": "At most 1 image(s) may be provided in one prompt."}}
        return 200, completion(captions[images[0]["image_url"]["url"]])

    captions = {
        image.address(1024): caption
        for image, caption in zip(items[0].images, items[0].instruction.split("\n"), strict=True)
    }
    with Endpoint(respond) as server:
        student = HostedModel(name="m", base_url=server.url)
        (by_text,), (by_group,) = (
            Evaluator(Matching(metric=metric), student).score([Direct(prompt=PLAIN)], items[:1])[0].values()
            for metric in ("text", "group")
        )
    assert (by_text.score("text"), by_text.failure) == (1, None)
    assert not {"image", "group"} & set(by_text.measures)
    assert "At most 1 image" in by_group.failure.message
    assert caplog.text.count("At most 1 image") == 1
    assert Matching().read_prediction(json.dumps(by_text.prediction)) == {"captions": [0, 1], "images": []}
    assert Matching().illustrate(items[0], by_text.prediction).width
