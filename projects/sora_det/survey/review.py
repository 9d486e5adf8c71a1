"""`review.html`: one file, with no use of the network, in which to accept, reject and reclassify objects."""

from __future__ import annotations

import base64
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.pipeline import ordered_map
from sora_det.common.progress import progress
from sora_det.geometry.detections import Detections, concatenate
from sora_det.inference.inputs import as_reader
from sora_det.inference.tiling.windows import WindowReader
from sora_det.media.locations import printable
from sora_det.outputs.journal import digest, stamp
from sora_det.survey.basemap import Basemap
from sora_det.survey.crops import SHEET_SIDE, cell_size, crop_sides, cut_crops, encode_jpeg, sheets
from sora_det.visualization.drawing import class_hex_colour

MAX_OBJECTS = 50_000
"""The page shows this many, the best. In saved labels, the rest count as undecided."""
MAX_CROPS = 40
"""Of one object, the best."""

_TEMPLATES = Path(__file__).with_name("templates")
_WORKERS = min(os.cpu_count() or 1, 4)
_log = logging.getLogger("sora_det")


@dataclass(frozen=True, eq=False)
class Picture:
    """A photo or raster, and its N detections.

    Attributes:
        shape: Height and width.
        open: Gives its upright RGB pixels. It is called at most once, in a thread.
        positions: `(N, 2)`, longitude and latitude; NaN for a detection without a position.
        errors: `(N,)`, metres.
        footprint: `(K, 2)`, longitude and latitude of the outline of its ground.
        corners: `(4, 2)`, longitude and latitude of its corners, clockwise from the top left. With them, the
            picture itself is drawn on the map.
        unsearched: `(M, 4)`, xyxy. Saved labels leave these out of the background.
    """

    name: str
    path: Path
    shape: tuple[int, int]
    detections: Detections
    open: Callable[[], np.ndarray | WindowReader]
    positions: np.ndarray | None = None
    errors: np.ndarray | None = None
    footprint: np.ndarray | None = None
    corners: np.ndarray | None = None
    unsearched: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class ReviewObjects:
    """M objects, each seen in one picture or several. An object's id is its place here, from 1.

    Attributes:
        owners: int `(N,)`: the object of each detection, with the pictures' detections in a row.
        labels, scores, positions, errors: One for each object, as in `Detections` and `Picture`.
        missed: `(K, 6)`: an object, a picture that should show it but has no detection of it, and the xyxy box
            where it would be. Saved labels leave these out of the background.
        dimensions: `(M, 3)`: length, width and heading of oriented objects.
    """

    owners: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    positions: np.ndarray
    errors: np.ndarray
    missed: np.ndarray = field(default_factory=lambda: np.zeros((0, 6)))
    dimensions: np.ndarray | None = None


def review_page(pictures: Sequence[Picture], title: str, objects: ReviewObjects | None = None) -> Iterator[bytes]:
    """The page, in pieces. The pictures share their classes. Without `objects`, each detection is one."""
    import jinja2

    classes = pictures[0].detections.classes if pictures else ()
    detections = concatenate([picture.detections for picture in pictures], classes)
    counts = [len(picture.detections) for picture in pictures]
    sources = np.repeat(np.arange(len(pictures)), np.array(counts, int))
    objects = objects or _one_each(pictures, detections)
    shown = np.argsort(-objects.scores, kind="stable")[:MAX_OBJECTS]
    ranks = np.full(len(objects.scores), -1)
    ranks[shown] = np.arange(len(shown))
    owners = ranks[objects.owners]
    cropped = _best_of_each(owners, detections.scores)
    crops = np.where(cropped, np.cumsum(cropped) - 1, -1)
    cell = cell_size(int(cropped.sum()))
    basemap = Basemap(pictures)

    def look_at(job: tuple[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
        index, boxes = job
        if len(boxes) or basemap.shows(index):
            try:
                pixels = as_reader(pictures[index].open())
                return cut_crops(pixels, boxes, cell), basemap.thumbnail(index, pixels)
            except UserError as error:
                _log.warning("The review page has no crops of %s", error)
        return np.zeros((len(boxes), cell, cell, 3), np.uint8), None

    def all_crops() -> Iterator[np.ndarray]:
        parts = zip(pictures, np.split(cropped, np.cumsum(counts)), strict=False)
        jobs = enumerate(picture.detections.bounds[wanted] for picture, wanted in parts)
        results = progress(ordered_map(look_at, jobs, _WORKERS), "review page", total=len(pictures))
        for index, (cells, thumbnail) in enumerate(results):
            basemap.paste(index, thumbnail)
            yield from cells

    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_TEMPLATES), autoescape=True)
    yield environment.get_template("review.html").render(title=printable(title)).encode()
    for sheet in sheets(all_crops(), cell):
        yield _embed("sheet", base64.b64encode(encode_jpeg(sheet)))
    for tile in basemap.tiles:
        yield _embed("tile", base64.b64encode(encode_jpeg(tile.pixels)))

    first_rows = np.unique(objects.owners, return_index=True)[1][shown]
    places = basemap.locate(objects.positions[shown], sources[first_rows], detections.bounds[first_rows])
    missed = objects.missed[ranks[objects.missed[:, 0].astype(int)] >= 0]
    data: dict[str, Any] = {
        "title": printable(title),
        "classes": [printable(name) for name in classes],
        "colours": [class_hex_colour(label) for label in range(len(classes))],
        "points": detections.geometry == "point",
        "total": len(ranks),
        "sheetSide": SHEET_SIDE,
        "map": basemap.describe(),
        "pictures": [_describe(picture) for picture in pictures],
        "objects": {
            "id": (shown + 1).tolist(),
            "label": objects.labels[shown].tolist(),
            "score": _rounded(objects.scores[shown], 4),
            "position": _rounded(objects.positions[shown], 8),
            "error": _rounded(objects.errors[shown], 2),
            "place": _rounded(places, 2),
        },
        "sightings": {
            "object": owners.tolist(),
            "picture": sources.tolist(),
            "label": detections.labels.tolist(),
            "score": _rounded(detections.scores, 3),
            "box": _rounded(detections.bounds, 1),
            "crop": crops.tolist(),
            "side": crop_sides(detections.bounds).tolist(),
        },
        "missed": np.column_stack([ranks[missed[:, 0].astype(int)], missed[:, 1:]]).round().astype(int).tolist(),
    }
    if detections.geometry == "oriented":
        data["sightings"]["polygon"] = _rounded(detections.polygons.reshape(-1, 8), 2)
        if objects.dimensions is not None:
            data["objects"]["dimensions"] = objects.dimensions[shown].tolist()
    yield _embed("data", msgspec.json.encode(data).replace(b"<", rb"\u003c"))
    yield b"<script>\n" + (_TEMPLATES / "review.js").read_bytes() + b"</script>\n</body>\n</html>\n"


def _one_each(pictures: Sequence[Picture], detections: Detections) -> ReviewObjects:
    count, start = len(detections), 0
    positions, errors = np.full((count, 2), np.nan), np.full(count, np.nan)
    for picture in pictures:
        rows = slice(start, start := start + len(picture.detections))
        positions[rows] = np.nan if picture.positions is None else picture.positions
        errors[rows] = np.nan if picture.errors is None else picture.errors
    return ReviewObjects(np.arange(count), detections.labels, detections.scores, positions, errors)


def _best_of_each(owners: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Which detections are among the best `MAX_CROPS` of an object that is shown."""
    order = np.lexsort((-scores, owners))
    places = np.empty(len(owners), int)
    places[order] = np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
    return (owners >= 0) & (places < MAX_CROPS)


def _describe(picture: Picture) -> dict[str, Any]:
    """Decisions are stored under `key`, so that they outlast a new run on the same file."""
    path = os.path.abspath(picture.path)
    return {
        "name": printable(picture.name),
        "path": printable(path),
        "key": digest(path, (stamp(path) or ())[:1])[:10],
        "height": int(picture.shape[0]),
        "width": int(picture.shape[1]),
        "unsearched": [] if picture.unsearched is None else picture.unsearched.tolist(),
    }


def _rounded(values: np.ndarray, decimals: int) -> list[Any]:
    return values.astype(np.float64).round(decimals).tolist()


def _embed(kind: str, content: bytes) -> bytes:
    return b'<script type="text/plain" class="%s">%s</script>\n' % (kind.encode(), content)
