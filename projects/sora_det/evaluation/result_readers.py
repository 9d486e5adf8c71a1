"""Reading anyone's result files: COCO's JSON list, VisDrone's text and DOTA's Task1 files."""

from __future__ import annotations

import codecs
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, Annotated, Any

import msgspec
import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_COORDINATE, MAX_RESULT_BYTES, MAX_TEXT_BYTES, in_units
from sora_det.common.reading import open_file, read_file_or_pipe
from sora_det.datasets.annotations import NO_CLASS, Kind, Split, class_places, offsets_of
from sora_det.datasets.readers import text, visdrone
from sora_det.datasets.readers.layout import check_box_counts, check_class_count, warn_about
from sora_det.evaluation import task1
from sora_det.evaluation.columns import group_order
from sora_det.evaluation.quadrilaterals import least_rectangles, with_quadrilaterals
from sora_det.evaluation.result_checks import BY_NAME, ResultCheck
from sora_det.evaluation.result_images import ABSENT, find_images, find_stems, images_by_stem, pair_files
from sora_det.geometry.boxes import from_xywh
from sora_det.geometry.detections import Detections
from sora_det.geometry.kinds import GEOMETRIES, GeometryName

_NUMBERED_FORMATS = ("coco", "yolo", "visdrone", "visdrone-vid", "seadronessee")
_UNSCORED_IDS = {"visdrone": {n: visdrone.CATEGORIES[n] for n in (0, 11)}, "seadronessee": {0: "ignored"}}

_Position = Annotated[float, msgspec.Meta(gt=-MAX_COORDINATE, lt=MAX_COORDINATE)]
_Side = Annotated[float, msgspec.Meta(ge=0, lt=MAX_COORDINATE)]
# Numbers or pairs of them. They are checked later: msgspec 0.23 crashes on a union of a bounded number and a tuple.
_Corners = Annotated[list[Any], msgspec.Meta(max_length=8)]


class _Result(msgspec.Struct, gc=False):
    score: _Position
    bbox: tuple[_Position, _Position, _Side, _Side] | None = None
    polygon: _Corners | None = None
    image_id: int | str | None = None
    file_name: str | None = None
    category_id: int | None = None
    category_name: str | None = None
    frame: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)] | None = None
    track_id: Annotated[int, msgspec.Meta(gt=-(1 << 31), lt=1 << 31)] | None = None


def read_coco(path: Path, split: Split) -> list[Detections]:
    """A COCO results list. `file_name` and `category_name` win over ids, which tools assign in different ways."""
    detections, images, _, polygons = _read_coco(path, split)
    return _by_image(detections, images, len(split), polygons)


def read_coco_rows(path: Path, split: Split) -> tuple[Detections, np.ndarray, list[_Result]]:
    """All detections in the file's order, the image of each (or `ABSENT`), and the records themselves."""
    return _read_coco(path, split)[:3]


def _read_coco(path: Path, split: Split) -> tuple[Detections, np.ndarray, list[_Result], np.ndarray | None]:
    results = _parse_json(path)
    for each in results:
        each.category_name = each.category_name and each.category_name.strip()
    boxes, polygons = _coco_shapes(path, results)
    keys = [(each.image_id, each.file_name) for each in results]
    images = find_images(path, split, keys)
    names = _names_by_id(path, split, {each.category_id for each in results if not each.category_name})
    labels: dict[str, int] = {}
    rows = [labels.setdefault(each.category_name or names[each.category_id], len(labels)) for each in results]
    check_class_count(len(labels), path)
    check_box_counts([str(path)] * len(split), np.bincount(images[images != ABSENT]))
    scores = np.array([each.score for each in results], np.float64)
    geometry: GeometryName = "box" if polygons is None else "oriented"
    detections = Detections(boxes, scores, np.array(rows, np.int64), tuple(labels) or split.classes, geometry)
    check = ResultCheck(path, split, detections)
    if (by_stem := images_by_stem(split, keys)) is not None and (by_stem != images).any():
        images = check.choose_images(images, by_stem)
    check.check(images, image_ids=not all(name for _, name in keys), category_ids=bool(names))
    return detections, images, results, polygons


def _coco_shapes(path: Path, results: Sequence[_Result]) -> tuple[np.ndarray, np.ndarray | None]:
    """The records' xyxy boxes and None; or, if any has a `polygon`, oriented boxes and their `(N, 4, 2)` corners."""
    outlined = np.array([each.polygon is not None for each in results], bool)
    upright = [each.bbox or () for each in results if each.polygon is None]
    if not all(upright):
        raise UserError(f"{path}: a detection has neither `bbox` nor `polygon`. Add one of them.")
    boxes_xywh = np.fromiter(chain.from_iterable(upright), np.float64).reshape(-1, 4)
    if not outlined.any():
        _refuse_fractions(path, boxes_xywh, "bbox")
        return from_xywh(boxes_xywh), None
    polygons = np.empty((len(results), 4, 2))
    polygons[~outlined] = GEOMETRIES["box"].corners(from_xywh(boxes_xywh))
    try:
        corners = np.array([each.polygon for each in results if each.polygon is not None], np.float64)
        if corners.shape[1:] not in ((8,), (4, 2)) or not np.abs(corners).max() < MAX_COORDINATE:
            raise ValueError(corners.shape)
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"{path}: a `polygon` is not x and y of four corners. Write each as eight numbers.") from error
    polygons[outlined] = corners.reshape(-1, 4, 2)
    _refuse_fractions(path, polygons, "polygon")
    return least_rectangles(polygons), polygons


def _refuse_fractions(path: Path, shapes: np.ndarray, name: str) -> None:
    if len(shapes) > 1 and 0 < shapes.max() <= 1:
        raise UserError(f"{path}: every {name} lies within one pixel. Multiply fractions by the image's size.")


def read_texts(source: Path, files: Sequence[str], split: Split) -> list[Detections]:
    """DOTA's Task1 files, one per class, if any file is named like one; else VisDrone's, one per image."""
    if by_class := task1.class_files(source, files):
        return _read_task1(source, by_class, lambda file: (file, open_file(file, MAX_RESULT_BYTES)), split)
    return _read_text(source, pair_files(source, files, split), split)


def read_zip(path: Path, split: Split) -> list[Detections]:
    """A submission. Of VisDrone's, only the split's own files are unpacked, under names of our making."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with open_file(path, MAX_RESULT_BYTES) as packed, zipfile.ZipFile(packed) as archive:
                if by_class := task1.class_files(path, archive.namelist()):
                    _check_members(path, [archive.getinfo(name) for name in by_class.values()], MAX_RESULT_BYTES)
                    return _read_task1(path, by_class, lambda name: (f"{path}/{name}", archive.open(name)), split)
                members = pair_files(path, archive.namelist(), split)
                _check_members(path, [archive.getinfo(name) for name in members.values()], MAX_TEXT_BYTES)
                files = {image: str(Path(scratch, f"{image}.txt")) for image in members}
                for image, name in members.items():
                    with archive.open(name) as member:  # asked for everything, it inflates a gigabyte at a time
                        Path(files[image]).write_bytes(member.read(MAX_TEXT_BYTES + 1))
        except (OSError, EOFError, RuntimeError, ValueError, OverflowError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"{path}: cannot be unpacked ({error}). Unpack it, and give the folder.") from error
        try:
            return _read_text(path, files, split)
        except UserError as error:
            message = str(error)
            for image, file in files.items():
                message = message.replace(file, f"{path}/{members[image]}")
            raise UserError(message) from error


def _check_members(path: Path, members: Sequence[zipfile.ZipInfo], limit: int) -> None:
    sizes = [member.file_size for member in members]
    if max(sizes) > limit or sum(sizes) > MAX_RESULT_BYTES:
        raise UserError(
            f"{path}: unpacks to over {in_units(limit)} in one file or {in_units(MAX_RESULT_BYTES)} in "
            "all. Keep fewer detections."
        )
    # Python inflates the other kinds without bound, whatever size they state.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise UserError(f"{path}: is not compressed with deflate, as zips usually are. Unpack it, and give the folder.")


def _parse_json(path: Path) -> list[_Result]:
    data = read_file_or_pipe(path, MAX_RESULT_BYTES).removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(data, type=list[_Result], strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        line = text.json_line(data, error)
        raise UserError(
            f"{path}{line}: is not a COCO results file ({error}). It should be a JSON list, in UTF-8, of objects with "
            "image_id, category_id, score, and bbox (x, y, width, height) or polygon (x and y of four corners)."
        ) from error


def _names_by_id(path: Path, split: Split, used: set[int | None]) -> dict[int | None, str]:
    """What each category id means. Ids that are off by one would score near zero, so doubt is refused."""
    if None in used:
        raise UserError(f"{path}: a detection has neither `category_id` nor `category_name`. Add one of them.")
    ids, count = sorted(n for n in used if n is not None), len(split.classes)
    names = dict(zip(split.category_ids, split.classes, strict=True))
    if not ids or (count == 1 and len(ids) == 1 and ids[0] in (0, 1)):
        return dict.fromkeys(ids, split.classes[0])
    if split.format not in _NUMBERED_FORMATS:
        raise UserError(
            f"{path}: has only category ids, and {split.format} data does not number its classes. {BY_NAME}"
        )
    if split.format == "yolo":
        if ids[0] > 0 and ids[-1] <= max(names):
            raise UserError(f"{path}: its category ids, {ids[0]} to {ids[-1]}, may count from 0 or from 1. {BY_NAME}")
        # A gap is an entry of the class list that is no class, such as DontCare.
        names = {n + (ids[0] > 0): names.get(n, "ignored") for n in range(max(names) + 1)}
    elif ids[0] != 0 or ids[-1] >= max(names):
        names = _UNSCORED_IDS.get(split.format, {}) | names
    if unknown := [n for n in ids if n not in names]:
        listed = ", ".join(f"{n} {name}" for n, name in sorted(names.items())[:20])
        raise UserError(f"{path}: the category_id {unknown[0]} is not among the data's ({listed}). {BY_NAME}")
    return {n: names[n] for n in ids}


def _read_task1(
    source: Path, files: dict[str, str], opener: Callable[[str], tuple[str, IO[bytes]]], split: Split
) -> list[Detections]:
    """`files` are by the class in their names. `opener` gives a file's name for messages, and the open file."""
    stems: dict[str, int] = {}
    tables, total = [], 0
    for file in files.values():
        name, stream = opener(file)
        with stream:
            tables.append(task1.read_rows(name, stream, stems, total))
        total += len(tables[-1])
    rows = np.concatenate(tables)
    warn_about([] if total else [str(source)], "its Task1 files are empty, so nothing detected")
    images, polygons = (
        find_stems(source, split, list(stems))[rows[:, 0].astype(np.int64)],
        rows[:, 2:].reshape(-1, 4, 2),
    )
    _refuse_fractions(source, polygons, "polygon")
    check_box_counts([str(source)] * len(split), np.bincount(images[images != ABSENT]))

    # A file's name holds a class as the data spells it, or as we write it.
    own = class_places(list(files), split.classes)
    places = np.where(own != NO_CLASS, own, class_places(list(files), task1.class_words(split.classes))).tolist()
    classes = tuple(name if n == NO_CLASS else split.classes[n] for name, n in zip(files, places, strict=True))
    if len(set(classes)) < len(classes):
        raise UserError(f"{source}: has two files for {max(classes, key=classes.count)!r}. Give one set of results.")
    absent = set(split.labels[split.kinds == Kind.OBJECT].tolist()) - {NO_CLASS, *places}
    warn_about([split.classes[n] for n in sorted(absent)], "no Task1 file, so nothing detected")
    labels = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    detections = Detections(least_rectangles(polygons), rows[:, 1], labels, classes, "oriented")
    ResultCheck(source, split, detections).check(images, image_ids=False, category_ids=False)
    return _by_image(detections, images, len(split), polygons)


def _read_text(source: Path, files: dict[int, str], split: Split) -> list[Detections]:
    """VisDrone's text. Rows keep their order, which decides what the toolkit's cap keeps."""
    paths = list(files.values())
    table = text.read_rows(paths, 8, ",", _parse_line)
    rows, refuse = table["rows"][:, :6], partial(text.refuse_rows, paths, table["counts"])
    refuse(~(np.abs(rows).max(axis=1) < MAX_COORDINATE), "holds a number that is no position or score. Correct it")
    refuse(np.minimum(rows[:, 2], rows[:, 3]) < 0, "has a width or height below 0. Correct it")
    refuse(
        ~np.isin(rows[:, 5], range(len(visdrone.CATEGORIES))),
        "has a category outside 0 to 11. Correct the sixth number",
    )
    categories = rows[:, 5].astype(np.int64)
    if categories.max(initial=0) < len(visdrone.CLASSES):
        refuse(categories == 0, f"has category 0, and no row of {source.name} has 10. Count the classes from 1, not 0")
    detections = Detections(from_xywh(rows[:, :4]), rows[:, 4], categories, visdrone.CATEGORIES)
    images = np.repeat(list(files), table["counts"])
    ResultCheck(source, split, detections).check(images, image_ids=False, category_ids=False)
    return _by_image(detections, images, len(split))


def _parse_line(line: str) -> list[float]:
    fields = line.split(",")
    if len(fields) not in (6, 8):
        raise ValueError("should be left,top,width,height,score,category,-1,-1. Correct or remove it")
    return [*text.numbers(fields[:6]), -1, -1]


def _by_image(
    detections: Detections, images: np.ndarray, count: int, polygons: np.ndarray | None = None
) -> list[Detections]:
    detections = detections if polygons is None else with_quadrilaterals(detections, polygons)
    kept = np.flatnonzero(images != ABSENT)
    detections = detections[kept[group_order(images[kept])]]
    return [detections[start:stop] for start, stop in pairwise(offsets_of(np.bincount(images[kept], minlength=count)))]
