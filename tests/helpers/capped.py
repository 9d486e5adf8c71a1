"""Run as a program: hands each file to its reader under a cap on memory and CPU time, and prints what came of it."""

import json
import resource
import sys
import time
from pathlib import Path

import psutil

from sora_det.datasets.dataset import open_dataset
from sora_det.evaluation.results import read_results
from sora_det.evaluation.runs import read_runs
from sora_det.media.images import read_image
from sora_det.media.rasters import Raster
from sora_det.media.video import Video
from sora_det.weights.exports import load_export
from sora_det.weights.files import load_weights
from sora_det.weights.transfer import read_source

SPARE_BYTES, SECONDS = 768 << 20, 10

READERS = {
    "image": read_image,
    "raster": Raster,
    "side file": lambda path: read_image(path.with_name("a.png")),
    "video": lambda path: next(Video(path).frames()),
    "data": lambda path: open_dataset(path).split(),
    "folder": lambda path: open_dataset(path.parent).split(),
    "results": lambda path: read_results(path, open_dataset(Path(sys.argv[1]).with_name("truth.json")).split()),
    "record": lambda path: read_runs([path.parent]),
    "weights": lambda path: load_weights(path).build(),
    "transfer": read_source,
    "export": load_export,
}


def cap(kind, value):
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


if __name__ == "__main__":
    for name, reader, path in json.loads(Path(sys.argv[1]).read_text()):
        cap(resource.RLIMIT_AS, psutil.Process().memory_info().vms + SPARE_BYTES)
        cap(resource.RLIMIT_CPU, int(started := time.process_time()) + 1 + SECONDS)
        try:
            READERS[reader](Path(path))
            outcome = "accepted"
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        print(json.dumps([name, outcome, time.process_time() - started]), flush=True)
