"""Result files, made from journals a part at a time, so that memory does not grow with the job."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from sora_det.common.names import for_spreadsheet
from sora_det.evaluation.results import coco_records, json_list, visdrone_text
from sora_det.geometry.detections import Detections, best_first, concatenate
from sora_det.inference.sources import Source
from sora_det.outputs.journal import Journal

if TYPE_CHECKING:
    from sora_det.media.rasters import Raster

Classes = tuple[str, ...]
Record = dict[str, Any]

_CHUNK = 20000
_CSV_KEYS = ("image_id", "file_name", "frame", "time", "track_id", "category_id", "category_name", "score")
_CSV_HEADER = (*_CSV_KEYS, "x", "y", "width", "height", "gps_latitude", "gps_longitude", "gps_altitude")


def whole_picture(journal: Journal, classes: Classes) -> Detections:
    """The objects of a photo or of all bands of a raster, best first."""
    return best_first(concatenate([part.detections(classes) for part in journal.parts()], classes))


def records(source: Source, journal: Journal, classes: Classes) -> Iterator[list[Record]]:
    """A source's COCO records, with `gps` for a photo that has it, and `frame`, `time` and `track_id` for video."""
    if not source.is_video:
        extra = {"gps": journal.begin.gps} if journal.begin and journal.begin.gps else {}
        for detections in _chunks(whole_picture(journal, classes)):
            yield [record | extra for record in coco_records(detections, source.name, source.file_name)]
        return
    for part in journal.parts():
        rows = coco_records(part.detections(classes), f"{source.name}/{part.frame:06d}", source.file_name)
        for index, row in enumerate(rows):
            row.update(frame=part.frame, time=part.time)
            if part.track_ids is not None:
                row["track_id"] = part.track_ids[index] if part.track_ids[index] > 0 else None
        yield rows


def csv_table(parts: Iterable[list[Record]]) -> Iterator[bytes]:
    yield _csv_lines([_CSV_HEADER])
    for part in parts:
        yield _csv_lines(
            (
                *(_as_text(record.get(key)) for key in _CSV_KEYS),
                *record["bbox"],
                *(msgspec.structs.astuple(record["gps"]) if "gps" in record else [None] * 3),
            )
            for record in part
        )


def yolo_text(detections: Detections, shape: Sequence[int]) -> bytes:
    """Rows of class, centre and size. There is no score, because readers take a longer row for a polygon."""
    corners = detections.boxes.reshape(-1, 2, 2) / np.array([shape[1], shape[0]])
    rows = np.column_stack([corners.mean(axis=1), corners[:, 1] - corners[:, 0]]).tolist()
    lines = (
        f"{label} {x:.8f} {y:.8f} {w:.8f} {h:.8f}\n"
        for label, (x, y, w, h) in zip(detections.labels.tolist(), rows, strict=True)
    )
    return "".join(lines).encode()


def visdrone_video_text(journal: Journal, classes: Classes) -> Iterator[bytes]:
    """VisDrone's rows for video: the frame from 1 and the track id or -1, then an image's columns."""
    for part in journal.parts():
        assert part.frame is not None
        rows = visdrone_text(part.detections(classes)).splitlines()
        ids = np.array(part.track_ids or [-1] * len(rows))[np.argsort(-np.array(part.scores), kind="stable")]
        yield "".join(f"{part.frame + 1},{track},{row}\n" for track, row in zip(ids, rows, strict=True)).encode()


def geojson_text(detections: Detections, raster: Raster) -> Iterator[bytes]:
    from sora_det.inference.geo import to_geojson

    yield b'{"type":"FeatureCollection","features":'
    yield from json_list(to_geojson(chunk, raster)["features"] for chunk in _chunks(detections))
    yield b"}"


def _chunks(detections: Detections) -> Iterator[Detections]:
    return (detections[start : start + _CHUNK] for start in range(0, len(detections), _CHUNK))


def _csv_lines(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _as_text(value: object) -> object:
    return for_spreadsheet(value) if isinstance(value, str) else value
