import json
import os
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image, ImageOps

from evaluate.data.dataset import DataSpec, load
from evaluate.errors import UserError
from evaluate.results import score_baselines, score_predictions, summarise
from evaluate.tasks.ris import Ris, masks
from optimize.scoring import Evaluator
from optimize.strategies.direct import Direct, Prompt
from tests.scripted import Scripted, replying

DIRECT = Direct(prompt=Prompt(template="{instruction}"))


def box(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def rows_in(folder, *segmentations, task=None, image=None, exif=b"", **more):
    (image or Image.new("RGB", (40, 20))).save(folder / "a.png", exif=exif)
    rows = [
        {"sent": "it", "sent_id": n, "img_name": "a.png", "segmentation": one, **more}
        for n, one in enumerate(segmentations)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return load(task or Ris(), DataSpec(path=folder / "rows.jsonl"), 0, folder).samples


def metrics(rows, predictions):
    return summarise(score_predictions(Ris(), rows, predictions, {}), rows, Ris())["general"]["metrics"]


def test_giou_is_a_mean_ciou_a_ratio_of_sums_and_every_polygon_counts(tmp_path):
    rows = rows_in(tmp_path, [box(0, 0, 10, 10), box(20, 0, 30, 10)], [box(0, 0, 5, 10)])
    assert metrics(rows, [[box(0, 0, 10, 10)], [box(0, 0, 5, 10)]]) == {"giou": 0.75, "ciou": 0.6}


def test_an_empty_mask_scores_nothing_unless_the_target_is_empty_too(tmp_path):
    assert metrics(rows_in(tmp_path, [box(0, 0, 10, 10)], []), [[], []]) == {"giou": 0.5, "ciou": 0}


@pytest.mark.parametrize("photos", ["needed", "unused"])
def test_the_real_ground_truth_scores_one(shared, tmp_path, photos):
    rows = load(Ris(), DataSpec(path=shared / "ris/refcocog.jsonl"), 0, tmp_path, photos).samples
    assert max(len(row.target) for row in rows) > 1
    assert metrics(rows, [row.target for row in rows]) == {"giou": 1, "ciou": 1}


@settings(derandomize=True, deadline=None)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=40)), st.integers(1, 8))
def test_a_mask_survives_rle_and_turns_as_its_photo_does(mask, orientation):
    assert (masks.decoded(masks.read_segmentation(masks.encoded(mask), "it"), mask.shape[::-1]) == mask).all()
    photo = Image.fromarray(mask)
    photo.getexif()[0x0112] = orientation
    assert np.array_equal(masks.turned(mask, orientation), ImageOps.exif_transpose(photo))
    assert np.array_equal(masks.turned(masks.turned(mask, orientation), orientation, back=True), mask)


@pytest.mark.parametrize("drawn", [box(30, 0, 40, 10), box(10, 30, 20, 40)], ids=["stored", "upright"])
def test_a_mask_stays_on_its_object_in_a_turned_photo(tmp_path, drawn):
    image = Image.new("RGB", (40, 20))
    exif = Image.Exif()
    image.paste("white", (30, 0, 40, 10))
    exif[0x0112] = 6
    (row,) = rows_in(tmp_path, [drawn], image=image, exif=exif, regions=[[box(0, 0, 10, 10)], [drawn]])
    student = Scripted(lambda request: "Yes" if np.asarray(request.images[0].open()).mean() > 120 else "No")
    (outcomes,) = Evaluator(Ris(), student).score([DIRECT], [row])
    assert outcomes["0"].score("giou") == 1
    assert Ris().in_words(row, outcomes["0"].prediction).startswith("the region at the bottom right")


@pytest.mark.parametrize(
    ("reply", "score", "unparsed"), [("[2]", 1, False), ("1.", 0, False), ("7", 0, True), ("1 or 2", 0, True)]
)
def test_a_mark_that_does_not_exist_gives_an_empty_mask_and_is_counted(tmp_path, reply, score, unparsed):
    rows = rows_in(tmp_path, [box(0, 0, 9, 9)], regions=[[box(20, 0, 40, 20)], [box(0, 0, 9, 9)]])
    (outcome,) = Evaluator(Ris(pick="marks"), replying(reply)).score([DIRECT], rows)[0].values()
    assert (outcome.score("giou"), outcome.unparsed, outcome.prediction == []) == (score, unparsed, unparsed)


@pytest.mark.parametrize(
    "bad",
    [
        "circle",
        [[1, 2, 3]],
        [[0, 0, 1e9, 0, 5, 5]],
        {"size": [20, 40], "counts": "abc"},
        {"size": [2, 2], "counts": [4]},
    ],
)
def test_a_bad_mask_is_refused_by_its_line(tmp_path, bad):
    with pytest.raises(UserError, match="line 1"):
        rows_in(tmp_path, bad)


def test_refcoco_is_read_as_distributed_and_its_masks_can_be_an_oracle(tmp_path):
    (tmp_path / "train2014").mkdir()
    Image.new("RGB", (40, 20)).save(tmp_path / "train2014/COCO_7.jpg")
    objects = [{"id": n, "image_id": 7, "segmentation": [box(0, 0, 10 * n, 10)]} for n in (1, 2)]
    instances = {"images": [{"id": 7, "file_name": "COCO_7.jpg"}], "annotations": objects}
    (tmp_path / "instances.json").write_text(json.dumps(instances))
    refs = [
        {"image_id": 7, "ann_id": 1, "split": split, "sentences": [{"sent_id": n, "sent": "left one"}]}
        for n, split in enumerate(["testA", "testB", "val"])
    ]
    (tmp_path / "refs(unc).p").write_bytes(pickle.dumps(refs, protocol=0))
    task = Ris(regions=tmp_path / "instances.json")
    rows = load(task, DataSpec(path=tmp_path, split="testB"), 0, tmp_path).samples
    assert [(row.id, row.split) for row in rows] == [("1", "test")]
    scores = {name: found["1"].score("giou") for name, found in score_baselines(task, rows, {}).items()}
    assert scores == {"largest region": 0.5, "oracle ceiling": 1}


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "refs(unc).p").write_bytes(pickle.dumps([Trap()]))
    with pytest.raises(UserError, match="only plain data"):
        load(Ris(), DataSpec(path=tmp_path), 0, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_detr_finds_a_real_object_without_timm(shared, tmp_path):
    import transformers

    from evaluate.tasks.ris.proposals import _load_detector

    name = Ris().proposer.detector
    model = _load_detector(name).eval()
    images = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    photo = Image.open(shared / "ris/images/COCO_train2014_000000100667.jpg")
    outputs = model(**images(photo, size={"shortest_edge": 320, "longest_edge": 480}, return_tensors="pt"))
    labels = images.post_process_object_detection(outputs, 0.9)[0]["labels"]
    assert "banana" in [model.config.id2label[int(label)] for label in labels]
