"""Each page's code blocks run in order, in a folder of their own. docs_stand_ins.py says what makes them small.

A Python block whose first line is `# NAME.py` is saved under that name instead of being run.
"""

import os
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest

from helpers.docs_commands import check_install, command_lines, run_line, unknown_options
from helpers.docs_pages import PAGES, ROOT, blocks, spans
from helpers.docs_stand_ins import provide, shrink
from sora_det.compat.telemetry import silence_telemetry

silence_telemetry()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in ("benchmarks", "configs", "tests", "tools"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    with mock.patch.dict(os.environ, SORA_DET_CACHE=str(tmp_path / "cache")):
        yield


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_the_code_blocks_run(page, monkeypatch):
    shrink(monkeypatch)
    provide("\n".join(text for language, _, text in blocks(page) if language != "text"))
    names = {}
    for language, line, text in blocks(page):
        if language in ("bash", "sh"):
            for words in command_lines(text):
                print(f"{page}:{line}: {shlex.join(words)}")
                run_line(words)
        elif language == "python" and (file := re.match(r"# (\w+\.py)\n", text)):
            Path(file[1]).write_text(text)
        elif language == "python":
            exec(compile("\n" * (line - 1) + text, page, "exec"), names)
        else:
            assert language in ("text", "json", "yaml"), f"{page}:{line}: mark the block as bash, python or text"


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_running_text_exist_and_have_their_options(page):
    for span in spans(page, "code_inline"):
        if re.match(r"sora-det [a-z-]|python \S+\.py", span.content):
            assert not unknown_options(span.content.split()), span.content
        elif span.content.startswith("pip install"):
            check_install(shlex.split(span.content))


@pytest.mark.parametrize(
    "line",
    [
        "sora-det predict absent.jpg",
        "sora-det train sora_det_fast --device cuda --hours 1",
        "python benchmarks/run.py --absent",
        "python benchmarks/absent.py",
        "GPUS=2 tools/slurm_train.sh PARTITION JOB sora_det_fast run --absent",
        "pip install '.[absent]'",
        "make absent",
        "absent --help",
    ],
)
def test_a_wrong_line_fails(line):
    with pytest.raises((Exception, SystemExit)):
        run_line(shlex.split(line))


def test_a_wrong_option_in_running_text_is_found():
    assert unknown_options(["sora-det", "test", "--data", "DATA", "[--absent", "N]"]) == {"--absent"}
