"""The files that earlier releases wrote: among them a narrow network that has learned its four scenes."""

import tarfile
from pathlib import Path

from sora_det import Detector

V1, V2 = (Path(__file__).parents[1] / "stored" / version for version in ("v1", "v2"))
EPOCHS = 150


def unpack(folder, version=V1, name="samples"):
    with tarfile.open(version / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


def stored_facts(weights, raster):
    """What a model of version 2 says of itself, and the points that it finds."""
    detector = Detector(weights, precision="float32", device="cpu")
    found, spec = detector(raster), detector.spec
    return {
        "bands": list(detector.bands),
        "numbers": [found.scale.zoom, *detector.value_range, *spec.thresholds, *spec.count_calibration[0]],
        "trained_on": spec.trained_on,
        "points": found.points.astype(float).round(2).tolist(),
    }
