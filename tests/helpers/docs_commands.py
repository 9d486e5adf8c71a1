"""Running the docs' command lines in this process, or checking as much of one as can be checked without its machine."""

import argparse
import os
import re
import runpy
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

from torch.distributed import run as torchrun

from helpers.docs_pages import ROOT
from sora_det.cli.main import main

NOT_RUN = {"git": "needs the repository's address", "trtexec": "needs TensorRT", "gdal_translate": "is GDAL's"}
NEEDS_MORE = re.compile(r"^(--device=)?cuda|://|^--backbone|^(hit-uav|urban-trees)|data/ground")
"""A command with a GPU, an address, a download or the zoo's own data among its arguments is only parsed."""


def command_lines(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


def run_line(words):
    """Raises unless the line works. `export` changes the environment, which the caller restores."""
    program, *arguments = words
    if program == "export":
        os.environ.update(word.split("=", 1) for word in arguments)
    elif re.match(r"\w+=", program):
        with mock.patch.dict(os.environ, [program.split("=", 1)]):
            run_line(arguments)
    elif words[:2] == ["taskset", "-c"]:
        run_line(words[3:])
    elif program == "pip":  # it would change the environment under test
        check_install(arguments)
    elif program == "make":  # it would install, and start these tests again
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
    elif program == "pytest":
        assert all(Path(word.partition("::")[0]).exists() for word in arguments if word.startswith("tests"))
    elif program == "torchrun":  # tests/predict starts real processes; here one does all the work
        launch = torchrun.parse_args(arguments)
        run_line(["python", *["-m"] * launch.module, launch.training_script, *launch.training_script_args])
    elif program.endswith(".sh"):  # tests/engine starts real processes; Slurm is not here
        parse(launched(words))
    elif program in ("sora-det", "python"):
        # Benchmarks need their peers, real data and minutes.
        only_parsed = arguments[0].startswith("benchmarks/") or any(map(NEEDS_MORE.search, arguments))
        status = (parse if only_parsed else start)(words)
        assert not status, f"the exit status is {status}"
    else:
        assert program in NOT_RUN, f"teach {Path(__file__).name} to run {program}, or list it in NOT_RUN"


def start(words):
    """The exit status of `sora-det`, `python -m sora_det` or a Python script."""
    if words[:3] == ["python", "-m", "sora_det"]:
        words = ["sora-det", *words[3:]]
    if words[0] == "sora-det":
        with mock.patch.object(sys, "argv", words):
            return main()
    script = Path(words[1]).resolve()
    with mock.patch.object(sys, "argv", words[1:]), mock.patch.object(sys, "path", [str(script.parent), *sys.path]):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as ending:
            return ending.code
    return 0


class _Stopped(BaseException):
    """Carries the program's parser out of it."""


def parser_of(words):
    """The program's own parser. The program stops where it would read its arguments."""

    def stop(parser, *_):
        raise _Stopped(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
            start(words)
    except _Stopped as stopped:
        return stopped.args[0]
    raise AssertionError(f"{words[:2]} takes no arguments")


def parse(words):
    skipped = 1 if words[0] == "sora-det" else 3 if words[1] == "-m" else 2
    parser_of(words).parse_args(words[skipped:])


def unknown_options(words):
    """For a command in running text, which may be incomplete or hold placeholders."""
    parser = parser_of(words)
    for commands in [action.choices for action in parser._actions if isinstance(action.choices, dict)]:
        command = [*words, "-"][1 if words[0] == "sora-det" else 2]
        parser = parser if command.startswith("-") else commands[command]
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(words))) - set(parser._option_string_actions)


def launched(words):
    """The Python command that a launcher script ends in. Its Python and its srun print their arguments instead."""
    echo = Path("bin", "srun").absolute()
    echo.parent.mkdir(exist_ok=True)
    echo.write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    echo.chmod(0o755)
    environment = {**os.environ, "PYTHON": str(echo), "PATH": f"{echo.parent}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.run(words, env=environment, check=True, capture_output=True, text=True).stdout.splitlines()
    script = next(at for at, word in enumerate(printed) if word.endswith(("/train.py", "/test.py")))
    return ["python", *printed[script:]]


def check_install(arguments):
    extras = {extra for listed in re.findall(r"\[(.*?)\]", " ".join(arguments)) for extra in listed.split(",")}
    toml = import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")  # which pytest brings
    assert extras <= set(toml.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])
    assert all((ROOT / word).is_file() for word in arguments if word.endswith(".txt"))
