import sys
from importlib import import_module
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark is for Linux")


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    import_module("suite.rows")
    return import_module("suite")


def test_a_job_that_fails_or_is_killed_loses_only_what_needs_it(suite, tmp_path):
    def shell(script, *arguments):
        return suite.jobs.Job.of("jobs.command", "sh", "-c", script, "sh", *arguments)

    failing, killed, made = shell("echo no room; exit 3"), shell("kill -9 $PPID"), shell("echo 7 > number")
    with suite.jobs.Bench(tmp_path) as bench:
        assert "no room" in bench.run(shell("true", failing / "file")).error
        assert "status -9" in bench.run(killed).error
        assert not bench.run(shell('cp "$1" "$2"', made / "number", str(tmp_path / "copy"))).error
    assert (tmp_path / "copy").read_text() == "7\n"


def test_the_table_marks_what_is_behind_or_grows_too_fast(suite):
    Result, (small, ours, peer) = suite.jobs.Result, map(suite.jobs.Job.of, "abc")
    row = suite.table.Row("name", "what", "Python", ours, "peer", peer, (small, 10))
    results = {small: Result(2, 1), ours: Result(20, 15), peer: Result(60, 12)}
    assert "| 3.0x | 10.0x for 10x |" in suite.table.line(row, results, "wall")
    assert "| **0.80x** | **15.0x for 10x** |" in suite.table.line(row, results, "cpu")
    assert "| **failed** |  | 10.0x for 10x |" in suite.table.line(row, {**results, peer: Result(error="x")}, "wall")


def test_a_peer_that_is_not_installed_is_left_out(suite, monkeypatch):
    monkeypatch.setattr(suite.table, "find_spec", lambda name: name == "ultralytics")
    train, *_, photo = (row.as_installed() for row in suite.rows.SUITES["headline"])
    assert train.peer and not photo.peer and "not installed" in photo.peer_name


def test_only_the_iterations_after_the_warm_up_are_timed(suite, monkeypatch):
    now = [0]

    def job(iterations):
        callback = suite.jobs.Iterations(warmup=2, timed=3, batch=4)

        def train():
            for seconds in (50, 50, 1, 2, 3, 50)[:iterations]:
                now[0] += seconds
                callback()

        return callback.of(train)

    monkeypatch.setattr(suite.jobs, "_clocks", lambda: (now[0], 2 * now[0]))
    with pytest.raises(suite.jobs._Timed) as timed:
        job(6)()
    assert timed.value.args[0][:2] == (6, 12) and timed.value.args[0].remark.startswith("2.00 images/s")
    with pytest.raises(RuntimeError, match="too few"):
        job(4)()


def test_every_row_calls_functions_that_exist(suite):
    """By their sources, since the peers' modules cannot be imported without the peers."""
    folder = Path(suite.__file__).parent
    for row in (row for rows in suite.rows.SUITES.values() for row in rows):
        for module, name in (job.function.split(".") for job in row.jobs):
            assert f"\ndef {name}(" in (folder / f"{module}.py").read_text(), row.name
