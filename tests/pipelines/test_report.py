import json
import shutil
from pathlib import Path

import pytest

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


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on the PATH")
def test_the_page_opens_with_the_verdict_works_offline_filters_and_fits_a_phone(command):
    from playwright.sync_api import sync_playwright

    address, requests = optimized(command).as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.set_viewport_size({"width": 375, "height": 700})
        page.goto(address)
        assert page.inner_text("h1").startswith("The gain over the best answer frame is proven")
        assert "Reason: It stayed vague." in page.inner_text(".round")
        assert HOSTILE in page.inner_text(".card")
        assert page.title() != "ran"
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        shown = []
        for choice in ("any", "fixed", "broke"):
            page.check(f"#{choice}")
            shown.append(page.locator(".card:visible").count())
    assert shown == [36, 24, 0]
    assert [url for url in requests if not url.startswith("data:")] == [address]
