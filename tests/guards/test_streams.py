import logging
import os
import subprocess
import sys

from sora_det.common import progress

PROGRAM = """
import argparse, logging, pathlib, sys
from sora_det.cli.main import execute

def run(args):
    for _ in range(5000):
        print("a row of a table")
        logging.getLogger("sora_det").info("a notice")
    pathlib.Path(sys.argv[1]).write_text("saved")

parser = argparse.ArgumentParser()
parser.set_defaults(run=run)
sys.exit(execute(parser, []))
"""


def test_a_closed_pipe_prints_no_traceback_and_loses_no_work(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    child = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "out"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (child.returncode, child.stderr.split(), (tmp_path / "out").read_text()) == (0, [b"a", b"notice"], "saved")


def test_without_a_terminal_long_work_logs_its_progress_and_short_work_nothing(caplog, monkeypatch, capsys):
    caplog.set_level(logging.INFO, "sora_det")
    assert sum(progress.progress(range(4), "Quick")) == 6 and not caplog.messages
    monkeypatch.setattr(progress, "LOG_SECONDS", 1e-9)
    list(progress.progress(range(4), "Slow"))
    assert any(line.startswith("Slow:") and "3/4" in line for line in caplog.messages)
    assert all(line.isprintable() for line in caplog.messages) and not capsys.readouterr().err
