"""Result files: COCO's JSON list and VisDrone's text. Each format is written in one place, here."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.files import atomic_path, write_file
from sora_det.datasets.annotations import NO_CLASS, Split, class_places
from sora_det.datasets.readers.visdrone import CATEGORIES
from sora_det.evaluation import result_readers
from sora_det.geometry.boxes import to_xywh
from sora_det.geometry.detections import Detections

PREDICTIONS = "predictions.json"
_BOX_DECIMALS, _SCORE_DECIMALS = 3, 6
_SUBMISSION_KEYS = ("image_id", "category_id", "bbox", "score")


def read_results(path: str | Path, split: Split) -> list[Detections]:
    """One `Detections` per image of the split, each in the order of its file.

    `path` is a COCO results file, a folder with a `predictions.json`, or VisDrone text: a folder, a zip or one file.
    """
    path = Path(path).expanduser()
    if not os.path.exists(path):
        raise UserError(f"{path}: does not exist. Give a COCO results file, or a folder or zip of VisDrone's text.")
    if os.path.isfile(path / PREDICTIONS):
        path = path / PREDICTIONS
    if path.is_dir():
        return result_readers.read_visdrone(path, [str(file) for file in path.rglob("*")], split)
    if path.suffix.lower() == ".txt":
        return result_readers.read_visdrone(path, [str(path)], split)
    if path.suffix.lower() == ".zip":
        return result_readers.read_visdrone_zip(path, split)
    return result_readers.read_coco(path, split)


def coco_records(
    detections: Detections, image_id: int | str, file_name: str, category_ids: Sequence[int] | None = None
) -> list[dict[str, Any]]:
    """One image's entries of `predictions.json`. `category_ids` has an id for each of the detections' classes."""
    ids = range(1, len(detections.classes) + 1) if category_ids is None else category_ids
    return [
        {
            "image_id": image_id,
            "file_name": file_name,
            "category_id": ids[label],
            "category_name": detections.classes[label],
            "bbox": box,
            "score": score,
        }
        for box, score, label in _rows(detections)
    ]


def visdrone_text(detections: Detections, category_ids: Sequence[int] | None = None) -> str:
    """One image's rows of a VisDrone submission, best first, because the toolkit's cap goes by file order."""
    ids = _visdrone_ids(detections.classes) if category_ids is None else category_ids
    rows = _rows(detections[np.argsort(-detections.scores, kind="stable")])
    # The JSON encoder prints numbers several times faster than Python does.
    lines = msgspec.json.Encoder().encode_lines((*box, score, ids[label], -1, -1) for box, score, label in rows)
    return lines.translate(None, b"[]").decode()


def json_list(parts: Iterable[list[dict[str, Any]]]) -> Iterator[bytes]:
    """One JSON list from many, encoded one by one so that their dicts are never all in memory."""
    yield b"["
    for index, part in enumerate(filter(None, parts)):
        yield b"," * (index > 0) + msgspec.json.encode(part)[1:-1]
    yield b"]"


def write_results(split: Split, detections: Sequence[Detections], out_dir: str | Path) -> list[Path]:
    """Write `predictions.json`, and for VisDrone and SeaDronesSee a submission. Returns the files.

    Detections of classes that the data lacks have no id in it, and are left out.
    """
    lookups = {classes: class_places(classes, split.classes) for classes in {each.classes for each in detections}}
    relabelled = (
        replace(each, labels=lookups[each.classes][each.labels], classes=split.classes) for each in detections
    )
    known = [each[each.labels != NO_CLASS] for each in relabelled]

    def records() -> Iterator[list[dict[str, Any]]]:
        for each, image_id, path in zip(known, split.image_ids, split.paths, strict=True):
            yield coco_records(each, image_id, Path(path).name, split.category_ids)

    files = [Path(out_dir, PREDICTIONS)]
    _write_list(files[0], records())
    if split.format == "seadronessee":
        files.append(Path(out_dir, "submission.json"))
        _write_list(files[1], ([{key: each[key] for key in _SUBMISSION_KEYS} for each in part] for part in records()))
    elif split.format == "visdrone":
        files.append(Path(out_dir, "submission.zip"))
        with atomic_path(files[1]) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, True, 1) as archive:
            for each, stem in zip(known, split.image_ids, strict=True):
                archive.writestr(f"{stem}.txt", visdrone_text(each, split.category_ids))
    return files


@cache
def _visdrone_ids(classes: tuple[str, ...]) -> Sequence[int]:
    """VisDrone's numbers by name, and its "others" for the rest. Classes wholly unlike its own count from 1."""
    ids = class_places(classes, CATEGORIES)
    if (ids == NO_CLASS).all():
        return range(1, len(classes) + 1)
    return tuple(np.where(ids == NO_CLASS, CATEGORIES.index("others"), ids).tolist())


def _write_list(path: Path, parts: Iterable[list[dict[str, Any]]]) -> None:
    write_file(path, b"".join(json_list(parts)))


def _rows(detections: Detections) -> zip[tuple[list[float], float, int]]:
    detections = detections[np.isfinite(detections.boxes.sum(axis=1) + detections.scores)]  # as in scoring
    boxes_xywh = to_xywh(detections.boxes.astype(np.float64)).round(_BOX_DECIMALS)
    scores = detections.scores.astype(np.float64).round(_SCORE_DECIMALS)
    return zip(boxes_xywh.tolist(), scores.tolist(), detections.labels.tolist(), strict=True)
