"""The record that a finished run leaves, `scores.json`, from which tables are made."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.common.limits import MAX_TEXT_BYTES
from sora_det.common.reading import read_file
from sora_det.datasets.annotations import Split
from sora_det.evaluation.columns import geometry_of
from sora_det.evaluation.names import POINTS
from sora_det.evaluation.protocols import choose_protocol, detection_cap, score
from sora_det.evaluation.scores import Scores
from sora_det.geometry.detections import Detections

FILE_NAME = "scores.json"
FORMAT_VERSION = 1
_KEYS = ("format_version", "name", "format", "split", "images", "scores", "ultralytics", "extra")


def boxes_to_keep(split: Split, protocol: str | None = None) -> int:
    """A record holds the protocol's scores and the papers', so a detector must keep enough boxes for both."""
    cap = detection_cap(split, protocol)
    return cap if choose_protocol(split, protocol) == POINTS else max(cap, detection_cap(split, "ultralytics"))


def write_record(
    folder: str | Path,
    name: str,
    split: Split,
    detections: Sequence[Detections],
    scores: Scores,
    extra: Mapping[str, Any] | None = None,
) -> Path:
    """Write `scores`, and for boxes those of the `ultralytics` protocol as well, since the papers' tables use it.

    `extra` holds what is known of `size`, `params_train`, `params_fused`, `gflops`, `latency_ms`, `device` and
    `command`; values of None are left out.
    """
    papers = None
    if scores.protocol != POINTS:
        same = scores.protocol == "ultralytics"
        papers = (scores if same else score(split, detections, "ultralytics", warn=False)).to_json()
    known = {key: value for key, value in (extra or {}).items() if value is not None}
    if geometry_of(detections) == "oriented":
        known["oriented"] = True
    values = (FORMAT_VERSION, name, split.format, split.name, len(split), scores.to_json(), papers, known)
    path = Path(folder, FILE_NAME)
    write_file(path, json.dumps(dict(zip(_KEYS, values, strict=True)), indent=1) + "\n")
    return path


def read_record(folder: str | Path) -> dict[str, Any]:
    """The record in a run's folder; the file itself may be given too."""
    path = Path(folder) if Path(folder).is_file() else Path(folder, FILE_NAME)
    fix = "Give a folder written by `sora-det train`, `test` or `score --out`."
    record = read_json(path, fix)
    version = record.get("format_version") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path}: has format {version}, and this version reads {FORMAT_VERSION}. Upgrade sora-det.")
    if version != FORMAT_VERSION or not record.keys() >= set(_KEYS) or not isinstance(record["extra"], dict):
        raise UserError(f"{path}: is not a run's record. {fix}")
    return record


def read_json(path: Path, fix: str) -> Any:
    """One of a run's own files. They are written by Python's encoder, and so may hold NaN."""
    if not os.path.exists(path):
        raise UserError(f"{path}: cannot be read (No such file or directory). {fix}")
    try:
        return json.loads(read_file(path, MAX_TEXT_BYTES))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: is not JSON ({error}). {fix}") from error
