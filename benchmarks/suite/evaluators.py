"""The jobs of the peers in scoring: pycocotools, and hotcoco, which has the same interface."""

from __future__ import annotations

import sys
from importlib import import_module
from pathlib import Path

import numpy as np

from suite.jobs import Work, command
from suite.results import DETECTIONS

_MODULES = {"pycocotools": ("pycocotools.coco", "pycocotools.cocoeval"), "hotcoco": ("hotcoco", "hotcoco")}
_SCRIPT = (
    "import sys; from pycocotools.coco import COCO; from pycocotools.cocoeval import COCOeval; "
    "coco = COCO(sys.argv[1]); scorer = COCOeval(coco, coco.loadRes(sys.argv[2]), 'bbox'); "
    f"scorer.params.maxDets = [1, 100, {DETECTIONS}]; scorer.evaluate(); scorer.accumulate()"
)


def score(folder: Path, package: str = "pycocotools") -> Work:
    reading, scoring = map(import_module, _MODULES[package])

    def work() -> str:
        annotations = reading.COCO(str(folder / "instances.json"))
        scorer = scoring.COCOeval(annotations, annotations.loadRes(str(folder / "results.json")), "bbox")
        scorer.params.maxDets = [1, 100, DETECTIONS]
        scorer.evaluate()
        scorer.accumulate()
        precision = np.asarray(scorer.eval["precision"])[..., 0, -1]
        return f"AP {100 * precision[precision > -1].mean():.2f}"

    return work


def script(folder: Path) -> Work:
    return command(sys.executable, "-c", _SCRIPT, folder / "instances.json", folder / "results.json")
