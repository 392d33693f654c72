from pathlib import Path

import pytest

from tests.scripted import world_rows


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return world_rows(tmp_path_factory.mktemp("world"))
