import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from helpers.predict_cases import SquareFinder

ROOT = Path(__file__).parents[1]


def pytest_configure():
    """Let yapf write its cache before the workers start: one of them could read it half written."""
    import yapf  # noqa: F401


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


@pytest.fixture
def finder(monkeypatch):
    """Every `Detector` finds squares."""
    runtime = SquareFinder()
    monkeypatch.setattr("sora_det.inference.detector.open_runtimes", lambda *_, **__: [runtime])
    return runtime


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path` on the loopback interface at `.address`, and lists what was asked for in `.requests`."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            running.requests.append(self.path)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as running:
        running.address, running.requests = f"127.0.0.1:{running.server_port}", []
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()
