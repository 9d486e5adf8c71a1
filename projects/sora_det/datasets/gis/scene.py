"""One raster with its labels, in its pixels; and cutting such scenes into the windows of a split."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import shapely
from rasterio.crs import CRS

from sora_det.common.files import common_folder
from sora_det.datasets.annotations import NO_CLASS, Kind, Polygons, Split, offsets_of
from sora_det.datasets.gis.area import AreaGrid, window_polygon
from sora_det.datasets.gis.layers import reproject
from sora_det.datasets.readers.folders import stem
from sora_det.geometry.boxes import area as box_area
from sora_det.media.georeference import Georeference

Window = tuple[int, int, int, int]
"""Left, top, width and height."""

TRAINING_WINDOW = 4096
HELD_OUT_SHARE = 0.15
ENOUGH_HELD_OUT = 2000
"""Objects. More would only make validation slow."""

_BLOCKS = 16


@dataclass(frozen=True, eq=False)
class Scene:
    """Attributes:

    shapes: `(N,)` shapely geometries, in pixels.
    boxes: float64 `(N, 4)`, their bounds.
    labels: int64 `(N,)`; `NO_CLASS` for a feature that is to be ignored.
    area: None if the whole raster was labelled.
    """

    path: str
    shape: tuple[int, int]
    georeference: Georeference
    gsd: float | None
    shapes: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    area: AreaGrid | None = None

    @property
    def centres(self) -> np.ndarray:
        return (self.boxes[:, :2] + self.boxes[:, 2:]) / 2

    @property
    def whole(self) -> Window:
        return 0, 0, self.shape[1], self.shape[0]

    def labelled_area(self) -> AreaGrid:
        return self.area or AreaGrid.of_polygons(self.shape, window_polygon((0, 0, 2**30, 2**30)))

    def windows(self, side: int = TRAINING_WINDOW) -> list[Window]:
        return (
            [self.whole]
            if self.area is None and max(self.shape) <= side
            else self.labelled_area().windows(side, self.shape)
        )

    def on_ground(self, window: Window, crs: CRS) -> shapely.Polygon:
        outline = shapely.segmentize(window_polygon(window), max(window[2:]) / 8)
        return reproject(shapely.transform(outline, self.georeference.to_ground), self.georeference.crs, crs)

    def in_pixels(self, shapes: np.ndarray, crs: CRS) -> np.ndarray:
        return shapely.transform(reproject(shapes, crs, self.georeference.crs), self.georeference.to_pixels)


def hold_out(scenes: Sequence[Scene]) -> tuple[list[Scene], list[tuple[Scene, Window]]]:
    """The scenes without some blocks of ground, and those blocks. No scene keeps that ground, whichever shows it."""
    labelled = sum(scene.labelled_area().cells.sum() * scene.labelled_area().step ** 2 for scene in scenes)
    longest = np.percentile(np.concatenate([(s.boxes[:, 2:] - s.boxes[:, :2]).max(1) for s in scenes]), 90)
    side = 2 ** round(math.log2(max(min(math.sqrt(labelled / _BLOCKS), 1024), 4 * longest, 64)))
    blocks = []
    for scene in scenes:
        area, step = scene.labelled_area(), max(side, scene.labelled_area().step)
        cells, counts = np.unique(scene.centres[scene.labels != NO_CLASS] // step, axis=0, return_counts=True)
        objects = dict(zip(map(tuple, cells.tolist()), counts.tolist(), strict=True))
        for window in scene.windows(side):
            cell = window[0] // step, window[1] // step
            full = area.share(window) * window[2] * window[3] > 0.6 * min(step**2, math.prod(scene.shape))
            order = hashlib.sha256(os.fsencode(f"{os.path.basename(scene.path)}{cell}")).digest()
            blocks.append((not full, order, objects.get(cell, 0), scene, window))
    total = sum(block[2] for block in blocks)
    held: list[tuple[Scene, Window]] = []
    count = empty = 0
    for *_, objects_in_block, scene, window in sorted(blocks, key=lambda block: block[:2]):
        if count >= min(HELD_OUT_SHARE * total, ENOUGH_HELD_OUT):
            break
        if count + objects_in_block <= total / 2 and (
            objects_in_block or empty < HELD_OUT_SHARE * min(len(blocks), 200)
        ):
            held.append((scene, window))
            count, empty = count + objects_in_block, empty + (not objects_in_block)

    crs = scenes[0].georeference.crs
    ground = np.array([scene.on_ground(window, crs) for scene, window in held], object)
    kept = []
    for scene in scenes:
        near = ground[shapely.intersects(ground, scene.on_ground(scene.whole, crs))]
        if len(near):
            taken = AreaGrid.of_polygons(scene.shape, scene.in_pixels(near, crs))
            scene = replace(scene, area=scene.labelled_area().without(taken))
        kept.append(scene)
    return kept, held


def to_split(
    name: str, parts: Sequence[tuple[Scene, Window]], classes: tuple[str, ...], geometry: Literal["box", "point"]
) -> Split:
    """An object belongs to the window and area that hold its centre. Where it shows besides, it is ignored."""
    boxes, labels, shapes = [], [], []
    for scene, window in parts:
        corner, sides = np.array(window[:2]), np.array(window[2:])
        rows = np.flatnonzero(((scene.boxes[:, 2:] >= corner) & (scene.boxes[:, :2] <= corner + sides)).all(1))
        moved = scene.boxes[rows] - np.tile(corner, 2)
        centres = (moved[:, :2] + moved[:, 2:]) / 2
        at_edge = corner + sides == scene.shape[::-1]
        own = (((centres >= 0) | (corner == 0)) & ((centres < sides) | at_edge)).all(1)
        gaps = np.zeros((0, 4))
        if scene.area is not None:
            own &= scene.area.holds(centres + corner)
            gaps = scene.area.gaps(window)
        boxes.append(np.vstack([np.clip(moved, 0, np.tile(sides, 2)), gaps]))
        labels.append(np.concatenate([np.where(own, scene.labels[rows], NO_CLASS), np.full(len(gaps), NO_CLASS)]))
        shapes += [
            shapely.transform(scene.shapes[rows], lambda xy, corner=corner: xy - corner),
            np.full(len(gaps), None),
        ]
    windows = np.array([window for _, window in parts], np.int64).reshape(-1, 4)
    all_boxes, all_labels = np.vstack([np.zeros((0, 4)), *boxes]), np.concatenate([np.zeros(0, np.int64), *labels])
    whole = [window == scene.whole for scene, window in parts]
    return Split(
        name,
        "gis",
        classes,
        tuple(range(1, len(classes) + 1)),
        _image_ids(parts),
        [scene.path for scene, _ in parts],
        shapes=windows[:, :1:-1].copy(),
        offsets=offsets_of([len(each) for each in boxes]),
        boxes=all_boxes,
        labels=all_labels,
        kinds=np.where(all_labels == NO_CLASS, Kind.REGION, Kind.OBJECT).astype(np.uint8),
        areas=box_area(all_boxes),
        windows=None if all(whole) else windows,
        gsds=np.array([scene.gsd or np.nan for scene, _ in parts], np.float64),
        geometry=geometry,
        polygons=_outlines(np.concatenate([np.zeros(0, object), *shapes])) if geometry == "box" else None,
    )


def _image_ids(parts: Sequence[tuple[Scene, Window]]) -> list[int | str]:
    paths = {scene.path for scene, _ in parts}
    unique = len(set(map(stem, paths))) == len(paths)
    root = "" if unique else common_folder(list(paths))
    return [
        (stem(scene.path) if unique else os.path.relpath(scene.path, root) if root else scene.path)
        + ("" if window == scene.whole else f"@{window[0]},{window[1]}")
        for scene, window in parts
    ]


def _outlines(shapes: np.ndarray) -> Polygons | None:
    """Of the shapes that are not upright rectangles; the convex hull for one of several parts."""
    drawn = shapely.area(shapes) < 0.99 * shapely.area(shapely.envelope(shapes))
    if not drawn.any():
        return None
    shapes = np.where(
        shapely.get_num_geometries(shapes) > 1, shapely.convex_hull(shapes), shapely.get_geometry(shapes, 0)
    )
    vertices, rows = shapely.get_coordinates(
        shapely.get_exterior_ring(np.where(drawn, shapes, None)), return_index=True
    )
    unclosed = np.append(rows[1:] == rows[:-1], False)[: len(rows)]
    return Polygons(offsets_of(np.bincount(rows[unclosed], minlength=len(shapes))), vertices[unclosed])
