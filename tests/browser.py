"""Headless Chromium, kept to this machine."""

import shutil
from contextlib import contextmanager

import pytest

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on the PATH")
_OFFLINE = ("gpu", "quic", "background-networking", "component-update", "sync")


@contextmanager
def opened(address, width, height, requests=None):
    """Yields the page. The address of each request that it makes is added to `requests`."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in _OFFLINE)]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.route(lambda url: url.startswith("http") and "//127.0.0.1:" not in url, lambda route: route.abort())
        if requests is not None:
            page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        yield page
