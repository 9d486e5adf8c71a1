"""Result files: COCO's JSON list, VisDrone's text and DOTA's Task1 files. Each is written in one place, here."""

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
from sora_det.common.files import atomic_path, common_folder, write_file
from sora_det.common.names import one_line
from sora_det.datasets.annotations import NO_CLASS, Split, class_places
from sora_det.datasets.readers.visdrone import CATEGORIES
from sora_det.evaluation import result_readers, task1
from sora_det.evaluation.columns import geometry_of
from sora_det.geometry.boxes import to_xywh
from sora_det.geometry.detections import Detections, best_first

PREDICTIONS = "predictions.json"
_BOX_DECIMALS, _SCORE_DECIMALS = 3, 6
_SUBMISSION_KEYS = ("image_id", "category_id", "bbox", "score")


def results_source(path: str | Path | Sequence[str | Path]) -> Path:
    """The file or folder of some results; for several files, the folder that holds them."""
    return Path(path if isinstance(path, str | Path) else common_folder(map(str, path)))


def read_results(path: str | Path | Sequence[str | Path], split: Split) -> list[Detections]:
    """One `Detections` per image of the split, each in the order of its file.

    `path` is a COCO results file, a folder with a `predictions.json`, or DOTA's Task1 or VisDrone's text files: one or
    several, or a folder or zip of them. Task1 files, and COCO results with `polygon`, give oriented boxes.
    """
    paths = [Path(each).expanduser() for each in ([path] if isinstance(path, str | Path) else path)]
    for each in paths:
        if not os.path.exists(each):
            raise UserError(
                f"{each}: does not exist. Give a COCO results file, or a folder or zip of DOTA's or VisDrone's text."
            )
        if len(paths) > 1 and each.suffix.lower() != ".txt":
            raise UserError(f"{each}: is one of several results, and only text files are joined. Score it alone.")
    path = results_source(paths)
    if len(paths) > 1:
        return result_readers.read_texts(path, list(map(str, dict.fromkeys(paths))), split)
    if os.path.isfile(path / PREDICTIONS):
        path = path / PREDICTIONS
    if path.is_dir():
        return result_readers.read_texts(path, [str(file) for file in path.rglob("*")], split)
    if path.suffix.lower() == ".txt":
        return result_readers.read_texts(path, [str(path)], split)
    if path.suffix.lower() == ".zip":
        return result_readers.read_zip(path, split)
    return result_readers.read_coco(path, split)


def coco_records(
    detections: Detections, image_id: int | str, file_name: str, category_ids: Sequence[int] | None = None
) -> list[dict[str, Any]]:
    """One image's entries of `predictions.json`. `category_ids` has an id for each of the detections' classes.

    An oriented box has its upright bounds as `bbox`, and x and y of its four corners as `polygon`.
    """
    ids = range(1, len(detections.classes) + 1) if category_ids is None else category_ids
    detections = _finite(detections)
    records = [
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
    if detections.geometry == "oriented":
        for record, polygon in zip(records, flat_polygons(detections).tolist(), strict=True):
            record["polygon"] = polygon
    return records


def flat_polygons(detections: Detections) -> np.ndarray:
    """`(N, 8)`: x and y of each box's corners, rounded as in all result files."""
    return detections.polygons.astype(np.float64).reshape(-1, 8).round(_BOX_DECIMALS) + 0.0  # no "-0.0"


def visdrone_text(detections: Detections, category_ids: Sequence[int] | None = None) -> str:
    """One image's rows of a VisDrone submission, best first, because the toolkit's cap goes by file order."""
    ids = _visdrone_ids(detections.classes) if category_ids is None else category_ids
    rows = _rows(_finite(best_first(detections)))
    # The JSON encoder prints numbers several times faster than Python does.
    lines = msgspec.json.Encoder().encode_lines((*box, score, ids[label], -1, -1) for box, score, label in rows)
    return lines.translate(None, b"[]").decode()


def task1_files(classes: Sequence[str], images: Iterable[tuple[str, Detections]]) -> dict[str, list[bytes]]:
    """The lines of a DOTA submission, by file name, from each image's stem and detections. Every class has a file."""
    lines: list[list[bytes]] = [[] for _ in classes]
    for stem, detections in images:
        start, detections = one_line(stem).encode(), _finite(detections)
        rows = np.column_stack([detections.scores.astype(np.float64).round(_SCORE_DECIMALS), flat_polygons(detections)])
        for label in np.unique(detections.labels).tolist():
            text = msgspec.json.Encoder().encode_lines(rows[detections.labels == label].tolist())
            lines[label].append(text.translate(None, b"]").replace(b",", b" ").replace(b"[", start + b" "))
    return dict(zip(task1.file_names(classes), lines, strict=True))


def json_list(parts: Iterable[list[dict[str, Any]]]) -> Iterator[bytes]:
    """One JSON list from many, encoded one by one so that their dicts are never all in memory."""
    yield b"["
    for index, part in enumerate(filter(None, parts)):
        yield b"," * (index > 0) + msgspec.json.encode(part)[1:-1]
    yield b"]"


def write_results(split: Split, detections: Sequence[Detections], out_dir: str | Path) -> list[Path]:
    """Write `predictions.json`, and a submission for VisDrone, SeaDronesSee or oriented boxes. Returns the files.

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
        texts = (visdrone_text(each, split.category_ids).encode() for each in known)
        _write_zip(files[1], zip((f"{stem}.txt" for stem in split.image_ids), texts, strict=True))
    elif geometry_of(detections) == "oriented":
        files.append(Path(out_dir, "submission.zip"))
        stems = (
            n if isinstance(n, str) else Path(path).stem for n, path in zip(split.image_ids, split.paths, strict=True)
        )
        by_class = task1_files(split.classes, zip(stems, known, strict=True))
        _write_zip(files[1], ((name, b"".join(lines)) for name, lines in by_class.items()))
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


def _write_zip(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, True, 1) as archive:
        for name, content in members:
            archive.writestr(name, content)


def _finite(detections: Detections) -> Detections:
    """Without the rows of a network that has diverged, which scoring leaves out too."""
    finite = np.isfinite(detections.boxes.sum(axis=1) + detections.scores)
    return detections if finite.all() else detections[finite]


def _rows(detections: Detections) -> zip[tuple[list[float], float, int]]:
    boxes_xywh = to_xywh(detections.bounds.astype(np.float64)).round(_BOX_DECIMALS)
    scores = detections.scores.astype(np.float64).round(_SCORE_DECIMALS)
    return zip(boxes_xywh.tolist(), scores.tolist(), detections.labels.tolist(), strict=True)
