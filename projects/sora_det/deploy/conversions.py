"""Weights converted for the runtime that a user names, and kept in the cache. A hit imports no torch."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

from sora_det import __version__
from sora_det.common.cache import cache_folder
from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_WEIGHTS_BYTES
from sora_det.common.reading import read_file
from sora_det.deploy.saving import save
from sora_det.inference.runtimes.loading import load_model
from sora_det.inference.runtimes.selection import installed_version
from sora_det.inference.runtimes.table import RUNTIMES
from sora_det.weights.exports import Export, export_file, load_export
from sora_det.weights.spec import weights_path

logger = logging.getLogger("sora_det")

KEPT_CONVERSIONS = 8


def for_runtime(file: str | Path, runtime: str | None) -> str | Path | Export:
    """`file` in the form that this runtime takes."""
    target = RUNTIMES[runtime].target if runtime in RUNTIMES else None
    if target is None or export_file(file):
        return file
    path = weights_path(file)
    return _cached(path, target) or _convert(path, target)


def _place(path: Path, target: str) -> Path:
    """Named after all that the result depends on: the weights' bytes, our code and the converters' versions."""
    key = hashlib.sha256(
        repr((target, __version__, *map(installed_version, ("openvino", "onnx", "timm", "torch")))).encode()
    )
    package = Path(__file__).parents[1]
    for file in (path, *sorted(package.rglob("*.py"))):
        key.update(hashlib.sha256(read_file(file, MAX_WEIGHTS_BYTES)).digest())
    return cache_folder() / "conversions" / key.hexdigest()[:32] / f"model.{'xml' if target == 'openvino' else 'onnx'}"


def _cached(path: Path, target: str) -> Export | None:
    try:
        export = load_export(_place(path, target))
    except (UserError, OSError):
        return None
    with contextlib.suppress(OSError):
        os.utime(export.path.parent)
    return replace(export, path=path)


def _convert(path: Path, target: str) -> Export:
    weights = load_model(path)
    assert not isinstance(weights, Export)
    place = _place(path, target)

    from sora_det.deploy.exporter import Exporter

    exporter = Exporter(weights.build(), weights.spec, target, path, nms=False)
    logger.info("Converting %s for %s. Later runs start from the result.", path.name, target)
    export = exporter.in_float()
    exporter.check(export)
    with contextlib.suppress(UserError, OSError):  # without a cache the job still runs
        save(replace(export, path=place))
        for folder in sorted(place.parents[1].iterdir(), key=os.path.getmtime)[:-KEPT_CONVERSIONS]:
            shutil.rmtree(folder)
    return export
