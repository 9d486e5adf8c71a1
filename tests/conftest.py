import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data, which is not part of the project. Tests that ask for it skip without it."""
    folder = Path(os.environ.get("SORA_DET_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no real data; set SORA_DET_TEST_DATA")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep tests out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SORA_DET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def hear_warnings(caplog):
    """pytest reuses its handler, so one left at ERROR by an earlier test's libraries would hide every warning."""
    caplog.handler.setLevel(0)
