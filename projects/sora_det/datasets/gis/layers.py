"""Reading vector layers: GeoJSON, GeoPackage and shapefiles. A layer's file never makes us open another source."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import shapely
from rasterio.crs import CRS
from rasterio.errors import CRSError

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_COCO_BYTES, MAX_COORDINATE
from sora_det.common.reading import open_file, read_file
from sora_det.media import georeference

# GDAL picks its driver by content, and some drivers follow addresses. These openings fit no such driver.
_MAGIC = {".gpkg": b"SQLite format 3\0", ".shp": b"\0\0\x27\x0a"}
_EPSG = re.compile(
    r"EPSG[:/]+(?:[\d.]+[:/])?(\d{1,9})(?:$|,)", re.IGNORECASE
)  # of several, the horizontal one is first
_SAVE_AGAIN = "Save it again from your GIS, as GeoPackage, GeoJSON or a shapefile."


@dataclass(frozen=True, eq=False)
class VectorLayer:
    """N features.

    Attributes:
        name: the layer's own in a GeoPackage, else the file's stem.
        geometries: `(N,)` shapely geometries, x east and y north; None for a feature without one.
        fields: `(N,)` values under each name.
        crs: None if the file does not say.
    """

    path: str
    name: str
    geometries: np.ndarray
    fields: dict[str, np.ndarray]
    crs: CRS | None

    def to_crs(self, crs: CRS) -> VectorLayer:
        """A layer that names no CRS is taken to be in this one."""
        return replace(self, geometries=reproject(self.geometries, self.crs or crs, crs), crs=crs)


class _Feature(msgspec.Struct):
    geometry: msgspec.Raw = msgspec.Raw(b"null")
    properties: dict[str, Any] | None = None


class _NamedCRS(msgspec.Struct):
    properties: dict[str, Any] = {}


class _GeoJSON(_Feature, kw_only=True):
    type: Literal["FeatureCollection", "Feature", "Polygon", "MultiPolygon"]
    features: list[_Feature] = []
    crs: _NamedCRS | None = None


def read_layers(path: str | Path) -> list[VectorLayer]:
    """Every layer of the file that has geometries."""
    path = os.path.abspath(os.path.expanduser(path))
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in (".geojson", ".json", *_MAGIC):
        raise UserError(f"{path}: is not a vector layer that can be read. {_SAVE_AGAIN}")
    layers = _read_with_gdal(path, _MAGIC[suffix]) if suffix in _MAGIC else [_read_geojson(path)]
    for layer in layers:
        if not (np.abs(shapely.get_coordinates(layer.geometries)) <= MAX_COORDINATE).all():
            raise UserError(f"{path}: has coordinates that are no place on Earth. Correct or remove those features.")
    return [replace(layer, crs=_named_crs("CRS84")) if _in_degrees(layer) else layer for layer in layers]


def _in_degrees(layer: VectorLayer) -> bool:
    return layer.crs is None and bool((np.abs(shapely.get_coordinates(layer.geometries)) <= (360, 90)).all())


def read_layer(path: str | Path, crs: CRS | None = None) -> VectorLayer:
    """The file's one layer, in `crs` if that is given."""
    layers = read_layers(path)
    if len(layers) != 1:
        names = ", ".join(layer.name for layer in layers) or "none"
        raise UserError(f"{path}: must hold one layer, and holds {names}. Save the one you mean as a file of its own.")
    return layers[0] if crs is None else layers[0].to_crs(crs)


def reproject(geometries: Any, source: CRS, target: CRS) -> Any:
    """What has no place in `target` goes far outside any raster."""
    if source is target or source == target:
        return geometries
    return shapely.transform(geometries, lambda xy: np.nan_to_num(georeference.reproject(xy, source, target), nan=1e12))


def _read_geojson(path: str) -> VectorLayer:
    """Not through GDAL, which fetches the address in a `crs` member."""
    try:
        text = read_file(path, MAX_COCO_BYTES).decode("utf-8-sig")
        content = msgspec.json.decode(text, type=_GeoJSON)
        whole: dict[str, list[_Feature]] = {"FeatureCollection": content.features, "Feature": [content]}
        features = whole.get(content.type, [_Feature(msgspec.Raw(text))])
        shapes = [None if (raw := bytes(each.geometry)) == b"null" else raw for each in features]
        geometries: Any = shapely.from_geojson(np.array(shapes, object))
    except UnicodeError as error:
        raise UserError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error
    except (msgspec.DecodeError, RecursionError, shapely.errors.ShapelyError) as error:
        raise UserError(f"{path}: is not valid GeoJSON ({error}). {_SAVE_AGAIN}") from error
    rows = [each.properties or {} for each in features]
    names = dict.fromkeys(name for row in rows for name in row)
    fields = {name: np.fromiter((row.get(name) for row in rows), object, len(rows)) for name in names}
    crs = None
    if content.crs is not None:
        try:
            crs = _named_crs(str(content.crs.properties.get("name") or f"EPSG:{content.crs.properties.get('code')}"))
        except CRSError as error:
            raise UserError(f"{path}: its crs member names no known EPSG code. {_SAVE_AGAIN}") from error
    return VectorLayer(path, Path(path).stem, geometries, fields, crs)


@lru_cache(64)
def _named_crs(name: str) -> CRS:
    if name.upper().endswith("CRS84"):
        return CRS.from_epsg(4326)
    if code := _EPSG.search(name):
        return CRS.from_epsg(int(code[1]))
    raise CRSError(name)


def _read_with_gdal(path: str, magic: bytes) -> list[VectorLayer]:
    import pyogrio

    with open_file(path, MAX_COCO_BYTES) as file:
        if file.read(len(magic)) != magic:
            raise UserError(f"{path}: is not what its name says, or is damaged. {_SAVE_AGAIN}")
    for suffix in (".shx", ".dbf") if path.lower().endswith(".shp") else ():
        if not any(os.path.exists(path[:-4] + each) for each in (suffix, suffix.upper())):
            raise UserError(f"{path}: its {suffix} file is missing. Copy all files of that name into the folder.")
    source = f"/vsisubfile/0,{path}" if "!" in path else path  # pyogrio takes "!" for the end of an archive's name
    layers = []
    try:
        for name, kind in pyogrio.list_layers(source):
            if kind is not None:
                facts, _, shapes, columns = pyogrio.raw.read(source, layer=name, force_2d=True)
                crs = CRS.from_user_input(facts["crs"]) if facts["crs"] else None
                crs = crs if crs and (crs.is_projected or crs.is_geographic) else None
                fields = dict(zip(facts["fields"], columns, strict=True))
                layers.append(VectorLayer(path, name, shapely.from_wkb(shapes), fields, crs))
    except (RuntimeError, ValueError, shapely.errors.ShapelyError) as error:
        raise UserError(f"{path}: cannot be read ({error}). {_SAVE_AGAIN}") from error
    return layers
