"""The user's polygons: the area to search, and the zones to count in."""

from __future__ import annotations

import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from sora_det.common.errors import UserError
from sora_det.datasets.gis.area import AreaGrid
from sora_det.datasets.gis.layers import VectorLayer, read_layer
from sora_det.geometry.detections import Detections
from sora_det.media.georeference import Georeference
from sora_det.media.pixels import PixelReader
from sora_det.outputs.ground import corners
from sora_det.outputs.journal import digest

_MARGIN = 64
"""Pixels around an area that are searched too, so that an object on its edge is seen whole."""


class PolygonLayer:
    """A layer of polygons, in whichever CRS is asked for. Features without a geometry are left out."""

    def __init__(self, path: str | Path) -> None:
        layer = read_layer(path)
        present = ~(shapely.is_missing(layer.geometries) | shapely.is_empty(layer.geometries))
        if not present.any():
            raise UserError(f"{path}: holds no polygon. Draw at least one, and save the layer.")
        if (flat := present & (shapely.get_dimensions(layer.geometries) < 2)).any():
            raise UserError(
                f"{path}: feature {flat.argmax() + 1} is a {layer.geometries[flat.argmax()].geom_type}, which has no "
                "inside. Give a layer of polygons; buffer points and lines first."
            )
        fields = {name: values[present] for name, values in layer.fields.items()}
        self.layer: VectorLayer = replace(layer, geometries=layer.geometries[present], fields=fields)
        self._trees: dict[CRS, shapely.STRtree] = {}

    def in_crs(self, crs: CRS) -> shapely.STRtree:
        """An index whose `geometries` are the polygons, mended where an outline crosses itself."""
        if crs not in self._trees:
            polygons = shapely.make_valid(self.layer.to_crs(crs).geometries, method="structure", keep_collapsed=False)
            self._trees[crs] = shapely.STRtree(polygons)
        return self._trees[crs]

    def meeting(self, georeference: Georeference) -> tuple[np.ndarray, np.ndarray]:
        """The indices and the geometries, in the raster's CRS, of the polygons that meet a raster."""
        tree = self.in_crs(georeference.crs)
        indices = np.sort(tree.query(outline(georeference), "intersects"))
        return indices, tree.geometries[indices]


class Area(PolygonLayer):
    """The ground to search: all the polygons together."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self._lock = threading.Lock()  # GEOS geometries are not safe to share between threads

    @property
    def fingerprint(self) -> str:
        return digest(shapely.to_wkb(self.layer.geometries).tolist(), self.layer.crs and self.layer.crs.to_wkt())

    def in_pixels(self, georeference: Georeference) -> shapely.Geometry:
        """The polygons that meet a raster, as one geometry in its pixels."""
        with self._lock:
            return shapely.transform(shapely.union_all(self.meeting(georeference)[1]), georeference.to_pixels)

    def window(self, georeference: Georeference) -> tuple[int, int, int, int] | None:
        """The area's `window_around`."""
        return window_around(self.in_pixels(georeference), georeference.shape)

    def unsearched(self, georeference: Georeference) -> np.ndarray:
        """`(M, 4)`: xyxy rectangles that cover what a raster has outside the area."""
        height, width = georeference.shape
        return AreaGrid.of_polygons((height, width), self.in_pixels(georeference)).gaps((0, 0, width, height))

    def reader(self, raster: PixelReader) -> AreaReader:
        return AreaReader(raster, self)


class AreaReader:
    """A raster whose windows outside the area read as nodata. It keeps the raster's shape, and so its tiles."""

    def __init__(self, raster: PixelReader, area: Area) -> None:
        assert raster.georeference is not None
        self.shape, self.gsd, self.gsd_reason = raster.shape, raster.gsd, raster.gsd_reason
        self.georeference, self._raster = raster.georeference, raster
        self._inside, self._near = area.in_pixels(raster.georeference), area.in_pixels(raster.georeference)
        shapely.prepare(self._near)

    def read(self, top: int, left: int, height: int, width: int) -> np.ndarray | None:
        window = shapely.box(left - _MARGIN, top - _MARGIN, left + width + _MARGIN, top + height + _MARGIN)
        return self._raster.read(top, left, height, width) if self._near.intersects(window) else None

    def keep(self, detections: Detections) -> Detections:
        """The objects whose centres lie in the area."""
        return detections[contains(self._inside, detections.points)]


def outline(georeference: Georeference) -> shapely.Polygon:
    """A raster's rectangle in its own CRS."""
    return shapely.Polygon(georeference.to_ground(corners(*georeference.shape)))


def window_around(region: shapely.Geometry, shape: tuple[int, int]) -> tuple[int, int, int, int] | None:
    """Left, top, width and height of the part of a raster around a region in its pixels; None if they do not meet."""
    part = region.intersection(shapely.box(0, 0, shape[1], shape[0]))
    if part.is_empty:
        return None
    bounds = np.reshape(part.bounds, (2, 2)) + np.array([[-_MARGIN], [_MARGIN]])
    (left, top), (right, bottom) = np.clip(bounds, 0, shape[::-1]).round().astype(int).tolist()
    return left, top, right - left, bottom - top


def contains(region: shapely.Geometry, pixels: np.ndarray) -> np.ndarray:
    """bool `(N,)`. The nudge gives a point on the border of two neighbours to exactly one of them."""
    shapely.prepare(region)
    return shapely.contains_xy(region, pixels.astype(np.float64) + np.array([1e-4, 0.618e-4]))
