"""Small requests that would take much work or memory."""

import gc
import io
import tracemalloc

import pytest
from PIL import Image

from evaluate.data.images import Picture
from pipelines.proxy.access import ApiError
from pipelines.proxy.chat import Chat, Sent
from tests.commands import wait_until
from tests.pipelines.proxy.servers import REWRITING, asking, data_url, photo


def test_a_long_list_of_bad_messages_is_refused_at_the_first():
    sent = b'{"messages":[' + b"0," * 200_000 + b"0]}"
    tracemalloc.start()
    with pytest.raises(ApiError, match=r"messages\.0"):
        Chat(Sent("POST", "chat/completions", "", {}, sent))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * len(sent)


def test_a_jpeg_with_very_many_comments_is_answered(serve, upstream):
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8)).save(buffer, "JPEG")
    data = buffer.getvalue()
    body = asking(url=data_url(data[:2] + b"\xff\xfe\x00\x02" * 250_000 + data[2:]))
    assert serve(REWRITING, "student.image_size=1024").post(body).headers["x-visual-o1"] == "applied"


def test_no_photo_stays_in_memory_after_its_request(serve):
    proxy = serve(REWRITING, "student.image_size=1024")
    proxy.post(asking(url=photo(size=(1231, 7))))

    def is_gone():
        gc.collect()
        held = [one for one in gc.get_objects() if isinstance(one, Picture) and isinstance(one.source, bytes)]
        return not any(one.size == (1231, 7) for one in held)

    wait_until(is_gone, 10)
