"""One raster and one survey in real processes that run at once, of which some are killed. They open no socket."""

import signal
from functools import partial

import numpy as np
import pytest

from helpers.breaking import Command, kill
from helpers.flights import Flight, herds, texture
from helpers.predict_cases import contents, save_raster, scene
from helpers.sharing import find_squares, in_matching, wait_for
from sora_det.cli.main import main

DIE = partial(kill, signal.SIGKILL)


def ranks(arguments, *faults):
    return [Command(arguments, fault, RANK=str(rank), WORLD_SIZE=str(len(faults))) for rank, fault in enumerate(faults)]


@pytest.fixture
def raster_job(tmp_path, finder):
    """The command, and the files that it gives in one process."""
    squares = [(20 + y * 7 % 1500, y, 0) for y in range(10, 1580, 41)]
    path = save_raster(tmp_path / "map.tif", scene(squares, (1600, 1600)))
    command = ["predict", str(path), "--tile", "512", "--format", "geojson", "--no-drawings", "--out"]
    assert main([*command, str(tmp_path / "alone")]) == 0
    return [*command, str(tmp_path / "out")], contents(tmp_path / "alone")


def test_the_last_process_does_the_tiles_of_one_that_is_killed(raster_job, tmp_path):
    command, expected = raster_job
    go_on = tmp_path / "go_on"
    first, second = ranks(command, partial(find_squares, 2, partial(wait_for, go_on)), partial(find_squares, 3, DIE))
    second.ended(-signal.SIGKILL)
    go_on.touch()
    assert first.ended().text.count("Process 1 of 2 ended early") == 1
    assert contents(tmp_path / "out") == expected


def test_processes_stopped_after_a_loss_give_one_message_and_go_on(raster_job, tmp_path, finder):
    """torchrun sends SIGTERM to the others when one dies."""
    command, expected = raster_job
    waiting = [
        partial(find_squares, 2, (tmp_path / name).touch, partial(wait_for, tmp_path / "go_on")) for name in "ab"
    ]
    *others, lost = ranks(command, *waiting, partial(find_squares, 2, DIE))
    lost.ended(-signal.SIGKILL)
    for name in "ab":
        wait_for(tmp_path / name)
    for other in others:
        other.process.terminate()
    (tmp_path / "go_on").touch()
    [message] = "".join(other.ended(130).text for other in others).splitlines()
    assert message.startswith("Stopped. Process 2 of 3 was lost")

    tiles, finder.seen = finder.seen, 0
    assert main(command) == 0 and contents(tmp_path / "out") == expected
    assert tiles - 6 <= finder.seen <= tiles - 3


@pytest.mark.parametrize("processes", [1, 2])
def test_a_survey_that_is_killed_while_matching_goes_on(tmp_path, processes):
    rng = np.random.default_rng(1)
    Flight(strips=2, per_strip=3).plan(rng).write(rng, tmp_path / "in", texture(rng), 0.2, herds(rng, 3, (12, 12)))
    command = ["survey", str(tmp_path / "in"), "--results", str(tmp_path / "in" / "results.json"), "--out"]
    assert main([*command, str(tmp_path / "alone")]) == 0
    command.append(tmp_path / "out")
    for process in ranks(command, *[partial(in_matching, 2, DIE)] * processes):
        process.ended(-signal.SIGKILL)
    for process in ranks(command, *[find_squares] * processes):
        process.ended()
    alone, shared = (contents(tmp_path / name) for name in ("alone", "out"))
    assert shared.keys() == alone.keys()
    assert all(shared[name] == alone[name] for name in ("objects.geojson", "sightings.csv", "summary.json"))
