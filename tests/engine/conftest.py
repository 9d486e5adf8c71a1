import gc

import pytest

from helpers.training_cases import NARROW
from sora_det.datasets.scenes import write_scenes
from sora_det.workflows.train import train


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), train=9, val=5, size=96, length=16)


@pytest.fixture(scope="session")
def run(scenes):
    """Trains the narrow network into a folder."""

    def run(folder, options=None, epochs=4, data=scenes, **arguments):
        options = {**NARROW, **(options or {})}
        return train("sora_det_visdrone", data, work_dir=folder, epochs=epochs, options=options, **arguments)

    return run


@pytest.fixture(scope="session")
def unbroken(run, tmp_path_factory):
    """Four epochs, of which the last has no mosaic."""
    folder = run(tmp_path_factory.mktemp("unbroken"))
    gc.freeze()  # or every later run's collections walk through all that this one has imported
    return folder
