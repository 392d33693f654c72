from contextlib import ExitStack

import pytest

from tests.commands import hosted
from tests.pipelines.proxy.servers import REWRITING, Streaming, proxy_of, running, save


@pytest.fixture
def upstream():
    with Streaming() as endpoint:
        yield endpoint


@pytest.fixture
def serve(workplace, upstream):
    """Starts the proxy in front of `upstream`, with the strategy and any more keys."""
    with ExitStack() as stack:

        def start(strategy=REWRITING, *keys):
            experience = [save(strategy)] if strategy else []
            return stack.enter_context(running(proxy_of(*experience, *hosted(upstream, "student"), *keys)))

        yield start
