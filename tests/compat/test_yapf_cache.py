import os
import subprocess
import sys

import pytest

COMMAND = """
import argparse, sys
from sora_det.cli.main import execute
parser = argparse.ArgumentParser()
parser.set_defaults(run=lambda _: __import__("yapf") and 0)
sys.exit(execute(parser, []))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache by XDG_CACHE_HOME")
def test_a_launched_process_does_not_read_the_cache_that_another_is_writing(tmp_path):
    def run(processes):
        environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "WORLD_SIZE": str(processes)}
        return subprocess.run([sys.executable, "-c", COMMAND], env=environment, capture_output=True, text=True)

    assert run(1).returncode == 0
    for file in tmp_path.rglob("*.pickle"):
        file.write_bytes(b"")
    assert "EOFError" in run(1).stderr
    assert run(2).returncode == 0
