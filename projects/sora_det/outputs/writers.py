"""The results list and its text forms, made a part at a time so that memory does not grow with the job."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from sora_det.common.names import for_spreadsheet
from sora_det.evaluation.results import coco_records, visdrone_text
from sora_det.geometry.detections import Detections
from sora_det.media.camera import Position
from sora_det.media.placing import DIMENSIONS, Placement
from sora_det.outputs.ground import Ground
from sora_det.outputs.results import SourceResult, as_written

Record = dict[str, Any]

_CHUNK = 20000
_CSV_KEYS = ("image_id", "file_name", "frame", "time", "track_id", "category_id", "category_name", "score")
_GROUND_KEYS = ("latitude", "longitude", "error_m")
_CSV_HEADER = (*_CSV_KEYS, "x", "y", "width", "height", "gps_latitude", "gps_longitude", "gps_altitude", *_GROUND_KEYS)
_ORIENTED_HEADER = (*(f"polygon_{axis}{corner}" for corner in range(1, 5) for axis in "xy"), *DIMENSIONS)


def records(result: SourceResult, ground: Ground) -> Iterator[list[Record]]:
    """A source's COCO records, with the camera's `gps` and the object's `ground` position where they are known.

    Those of a video also have `frame`, `time` and, if tracked, `track_id`.
    """
    source, begin = result.source, result.journal.begin
    if begin is None:
        return
    if not source.is_video:
        detections = result.detections()
        for start in range(0, len(detections), _CHUNK):
            chunk = detections[start : start + _CHUNK]
            yield _placed_records(chunk, source.name, source.file_name, begin.gps, ground.place(source, chunk))
        return
    for frame, gps, placement in ground.place_frames(result):
        rows = _placed_records(frame.detections, f"{source.name}/{frame.number:06d}", source.file_name, gps, placement)
        for index, row in enumerate(rows):
            row.update(frame=frame.number, time=frame.time)
            if frame.track_ids is not None:
                row["track_id"] = int(frame.track_ids[index]) if frame.track_ids[index] > 0 else None
        yield rows


def csv_table(parts: Iterable[list[Record]], *, oriented: bool = False) -> Iterator[bytes]:
    """Records of `oriented` boxes get further columns, for their corners and their size and heading on the ground."""
    yield _csv_lines([_CSV_HEADER + _ORIENTED_HEADER * oriented])
    for part in parts:
        yield _csv_lines(
            (
                *(_as_text(record.get(key)) for key in _CSV_KEYS),
                *record["bbox"],
                *(msgspec.structs.astuple(record["gps"]) if "gps" in record else [None] * 3),
                *map(record.get("ground", {}).get, _GROUND_KEYS),
                *((*record["polygon"], *map(record.get("ground", {}).get, DIMENSIONS)) if oriented else ()),
            )
            for record in part
        )


def visdrone_rows(result: SourceResult) -> Iterator[bytes]:
    """A submission's rows. Those of a video start with the frame from 1 and the track id or -1."""
    if not result.source.is_video:
        yield visdrone_text(as_written(result.detections())).encode()
        return
    for number, _, detections, track_ids, _ in result.frames():
        rows = visdrone_text(as_written(detections)).splitlines()
        ids = [-1] * len(rows) if track_ids is None else track_ids[np.argsort(-detections.scores, kind="stable")]
        yield "".join(f"{number + 1},{track},{row}\n" for track, row in zip(ids, rows, strict=True)).encode()


def _placed_records(
    detections: Detections, image_id: str, file_name: str, gps: Position | None, placement: Placement
) -> list[Record]:
    rows = coco_records(as_written(detections), image_id, file_name)
    positions, errors = placement.positions.round(8).tolist(), placement.errors.round(2).tolist()
    for row, (longitude, latitude), error in zip(rows, positions, errors, strict=True):
        if detections.geometry == "point":
            row["point"] = row["bbox"][:2]
        if gps:
            row["gps"] = gps
        if not math.isnan(latitude):
            row["ground"] = {"latitude": latitude, "longitude": longitude}
            if not math.isnan(error):
                row["ground"]["error_m"] = error
    if placement.dimensions is not None:
        for row, values in zip(rows, placement.dimensions.tolist(), strict=True):
            if "ground" in row and not math.isnan(sum(values)):
                row["ground"].update(zip(DIMENSIONS, values, strict=True))
    return rows


def _csv_lines(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _as_text(value: object) -> object:
    return for_spreadsheet(value) if isinstance(value, str) else value
