"""The review page's map: a rough mosaic of the pictures on the ground or, if none has a place, side by side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from sora_det.geometry.resize import fitted_shape
from sora_det.inference.tiling.windows import WindowReader
from sora_det.media.terrain import LocalFrame
from sora_det.survey.crops import shrink

if TYPE_CHECKING:
    from sora_det.survey.review import Picture

_PIXELS, _PIXELS_PER_PICTURE, _MAX_SIDE = 12_000_000, 1_000_000, 8192
_BACKGROUND = (23, 26, 31)
_SLOT, _GUTTER = 1000, 30
_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float64)


@dataclass(eq=False)
class Tile:
    """The mosaic of a group of overlapping pictures.

    Attributes:
        origin: The map's x and y of its top left corner.
        step: The map's units per pixel.
        nearness: How near the centre of its own picture each pixel is. The nearest picture is the one shown.
    """

    origin: np.ndarray
    step: float
    pixels: np.ndarray
    nearness: np.ndarray


class Basemap:
    """The map's x runs right and y down. On the ground, they are metres east and south."""

    def __init__(self, pictures: Sequence[Picture]) -> None:
        self._pictures = pictures
        known = (each for picture in pictures for each in (picture.corners, picture.footprint, picture.positions))
        first = next((row for each in known if each is not None for row in each if np.isfinite(row).all()), None)
        self._frame = None if first is None else LocalFrame(*first.tolist())
        if self._frame:
            drawn = {i: picture.corners for i, picture in enumerate(pictures) if picture.corners is not None}
            self._quads = {i: self._project(corners) for i, corners in drawn.items() if np.isfinite(corners).all()}
        else:
            self._quads = _contact_sheet({i: each.shape for i, each in enumerate(pictures) if len(each.detections)})
        self._tiles: dict[int, Tile] = {}
        self.tiles: list[Tile] = []
        for group in self._groups():
            self.tiles.append(self._new_tile(group))
            self._tiles |= dict.fromkeys(group, self.tiles[-1])

    def shows(self, index: int) -> bool:
        return index in self._quads

    def thumbnail(self, index: int, pixels: WindowReader) -> np.ndarray | None:
        """A picture at about the size at which it is drawn. Any thread may call this."""
        if not self.shows(index):
            return None
        quad, shape = self._quads[index], self._pictures[index].shape
        side = np.hypot(*(quad - np.roll(quad, 1, axis=0)).T).max() / self._tiles[index].step
        return shrink(pixels, fitted_shape(shape, min(math.ceil(side), max(shape))))

    def paste(self, index: int, thumbnail: np.ndarray | None) -> None:
        if thumbnail is None:
            return
        tile, (height, width) = self._tiles[index], thumbnail.shape[:2]
        quad = (self._quads[index] - tile.origin) / tile.step
        left, top = np.maximum(quad.min(axis=0), 0).astype(int)
        area = np.s_[top : math.ceil(quad[:, 1].max()), left : math.ceil(quad[:, 0].max())]
        if not tile.nearness[area].size:
            return
        ends = _CORNERS * (width, height) - 0.5, quad - (left, top) - 0.5
        matrix = cv2.getPerspectiveTransform(ends[0].astype(np.float32), ends[1].astype(np.float32))
        distance = np.hypot(np.linspace(-1, 1, width), np.linspace(-1, 1, height)[:, None])
        size = tile.nearness[area].shape[::-1]
        nearness = cv2.warpPerspective((255 - 170 * distance).astype(np.uint8), matrix, size, flags=cv2.INTER_NEAREST)
        warped = cv2.warpPerspective(thumbnail, matrix, size, borderMode=cv2.BORDER_REPLICATE)
        np.copyto(tile.pixels[area], warped, where=(nearness > tile.nearness[area])[..., None])
        np.maximum(tile.nearness[area], nearness, out=tile.nearness[area])

    def locate(self, positions: np.ndarray, pictures: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """`(M, 2)`: the map's x and y of objects, from their positions, or else from a picture and a box of each."""
        if self._frame or not len(boxes):
            return self._project(positions)
        quads = np.array([self._quads[index] for index in pictures])
        widths = np.array([self._pictures[index].shape[1] for index in pictures])
        return quads[:, 0] + (boxes[:, :2] + boxes[:, 2:]) / 2 * ((quads[:, 1, 0] - quads[:, 0, 0]) / widths)[:, None]

    def describe(self) -> dict[str, Any]:
        footprints = [picture.footprint for picture in self._pictures if picture.footprint is not None]
        return {
            "onGround": self._frame is not None,
            "tiles": [[*t.origin.tolist(), *(t.step * side for side in t.nearness.shape[::-1])] for t in self.tiles],
            "footprints": [self._project(footprint).round(1).tolist() for footprint in footprints],
        }

    def _project(self, degrees: np.ndarray) -> np.ndarray:
        return self._frame.to_metres(degrees) * (1, -1) if self._frame else degrees

    def _groups(self) -> list[list[int]]:
        """Pictures that lie together. Each group has its own tile, so that far sites cost no pixels between them."""
        import shapely

        indices = list(self._quads)
        if not (self._frame and indices):
            return [indices] if indices else []
        outlines = shapely.convex_hull(shapely.multipoints(list(self._quads.values())))
        areas = shapely.get_parts(shapely.union_all(shapely.buffer(outlines, 1, quad_segs=1)))
        groups: dict[int, list[int]] = {}
        for outline, area in shapely.STRtree(areas).query_nearest(shapely.centroid(outlines), all_matches=False).T:
            groups.setdefault(area, []).append(indices[outline])
        return list(groups.values())

    def _new_tile(self, group: list[int]) -> Tile:
        quads = np.array([self._quads[index] for index in group])
        origin, extent = quads.min(axis=(0, 1)), np.maximum(np.ptp(quads, axis=(0, 1)), 1e-3)
        allowed = min(_PIXELS / len(self._quads), _PIXELS_PER_PICTURE * (1 + 3 / len(self._quads))) * len(group)
        native = sum(math.prod(self._pictures[index].shape) for index in group)
        step = max(math.sqrt(extent.prod() / min(allowed, 2 * native)), float(extent.max()) / _MAX_SIDE)
        width, height = np.ceil(extent / step).astype(int)
        return Tile(
            origin, step, np.full((height, width, 3), _BACKGROUND, np.uint8), np.zeros((height, width), np.uint8)
        )


def _contact_sheet(shapes: dict[int, tuple[int, int]]) -> dict[int, np.ndarray]:
    """The corners of each picture, in rows that make about a square."""
    quads, columns = {}, math.ceil(math.sqrt(len(shapes)))
    top = bottom = 0.0
    for place, (index, shape) in enumerate(shapes.items()):
        top = top if place % columns else bottom + _GUTTER
        quads[index] = _CORNERS * shape[::-1] * _SLOT / max(shape) + (place % columns * (_SLOT + _GUTTER), top)
        bottom = max(bottom, quads[index][2, 1])
    return quads
