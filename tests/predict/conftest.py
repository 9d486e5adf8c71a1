import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from predict_cases import SquareFinder


@pytest.fixture
def finder(monkeypatch):
    """Every `Detector` finds squares."""
    runtime = SquareFinder()
    monkeypatch.setattr("sora_det.inference.detector.open_runtimes", lambda *_: [runtime])
    monkeypatch.setattr("sora_det.workflows.predict.fastest", lambda file, *_: file)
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
