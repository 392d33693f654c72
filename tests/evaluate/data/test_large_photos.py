import base64
import io

import pytest
from PIL import Image, JpegImagePlugin

from evaluate.data.dataset import DataSpec, load
from evaluate.files import json_lines
from evaluate.models import HostedModel, Request, Turn
from evaluate.tasks.vqa import Vqa
from tests.scripted import Endpoint, completion


@pytest.fixture
def decoded(monkeypatch):
    """The longer side at which each JPEG was decoded."""
    sides = []
    decode = JpegImagePlugin.JpegImageFile.load

    def counted(image):
        if image.tile:
            sides.append(max(image.size))
        return decode(image)

    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load", counted)
    return sides


def test_a_large_photo_is_checked_and_scaled_once_at_reduced_size_for_all_runs(tmp_path, decoded):
    photo = Image.new("RGB", (4000, 3000), "blue")
    exif = Image.Exif()
    photo.paste("red", (0, 0, 2000, 3000))
    exif[0x0112] = 6  # a viewer turns it clockwise, so that its left is on top
    photo.save(tmp_path / "a.jpg", exif=exif)
    (tmp_path / "rows.jsonl").write_text(json_lines([{"image": "a.jpg", "instruction": "what", "answer": "x"}]))

    def run(server):
        (row,) = load(Vqa(), DataSpec(path=tmp_path / "rows.jsonl"), 0, tmp_path / "cache").samples
        requests = [Request((Turn("user", str(number), row.images),)) for number in range(8)]
        HostedModel(name="m", base_url=server.url).complete(requests)
        return row.images[0].preview()

    with Endpoint(lambda _: (200, completion("red"))) as server:
        assert run(server).size == (768, 1024)
        assert decoded == [500, 2000, 1024]
        run(server)
        assert decoded[3:] == [1024]
    (url,) = {body["messages"][0]["content"][0]["image_url"]["url"] for body in server.bodies}
    sent = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    assert (sent.size, dict(sent.getexif())) == ((768, 1024), {})
    assert sent.getpixel((384, 100)) == pytest.approx((255, 0, 0), abs=3)
