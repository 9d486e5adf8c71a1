"""Vector layers: shapely geometries with flat fields, as GeoPackage, GeoJSON, KML or CSV."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS

from sora_det.common.errors import UserError
from sora_det.common.names import for_spreadsheet, one_line
from sora_det.media.georeference import WGS84, reproject

_DEGREE_DECIMALS = 8  # about 1 mm
_DRIVERS: dict[str, dict[str, Any]] = {
    # GDAL before 3.7 warns about later versions of GeoPackage.
    ".gpkg": {"driver": "GPKG", "dataset_options": {"VERSION": "1.2"}},
    ".geojson": {
        "driver": "GeoJSON",
        "layer_options": {"RFC7946": "YES", "COORDINATE_PRECISION": _DEGREE_DECIMALS, "SIGNIFICANT_FIGURES": 15},
    },
    ".kml": {"driver": "KML"},
    ".csv": {"driver": "CSV", "layer_options": {"STRING_QUOTING": "IF_NEEDED"}},
}
# XML cannot hold control characters, and a spreadsheet would run a formula.
_SAFE_TEXT: dict[str, Callable[[str], str]] = {".kml": one_line, ".csv": for_spreadsheet}
_gdal_options = threading.Lock()


@dataclass(frozen=True, eq=False)
class Layer:
    """N features.

    Attributes:
        geometries: N shapely geometries, with x east and y north whatever the axis order of the CRS.
            None is a feature without a place.
        fields: N numbers or N texts under each name; None and NaN are null. A shapefile keeps ten letters of a name.
        crs: a rasterio `CRS`, or anything that one can be made from.
    """

    geometries: np.ndarray | Sequence[shapely.Geometry | None]
    fields: Mapping[str, np.ndarray | Sequence[Any]]
    crs: CRS | str = WGS84


def write_layer(path: str | Path, layer: Layer, name: str | None = None) -> None:
    """Write a new `.gpkg` in the layer's CRS, or a `.geojson` (RFC 7946), `.kml` or `.csv` in WGS 84.

    A table starts with the `longitude` and `latitude` of each feature's centre, in place of its geometry.
    Equal layers give equal bytes. The write is not atomic: give it a path from `atomic_path` or
    `ResultsFolder.writing`, and then also a `name`, which is the file's stem by default.

    Raises:
        OSError: the file cannot be written. Those two context managers turn it into a `UserError`.
    """
    path = Path(path)
    if path.suffix.lower() not in _DRIVERS:
        raise UserError(f"{path}: is not named like a layer. End the name in one of {', '.join(_DRIVERS)}.")
    # pyogrio takes some paths for addresses or archives, so GDAL writes to memory.
    path.write_bytes(_encode(layer, path.suffix.lower(), name or path.stem))


def feature_collection(layer: Layer) -> dict[str, Any]:
    """The content of the layer's GeoJSON file."""
    features = msgspec.json.decode(_encode(layer, ".geojson", "layer"))["features"]
    return {"type": "FeatureCollection", "features": features}


def _encode(layer: Layer, suffix: str, name: str) -> memoryview:
    geometries, crs = np.asarray(layer.geometries, object), layer.crs
    if suffix != ".gpkg":
        geometries, crs = (
            shapely.transform(geometries, lambda xy: _wrap_longitudes(reproject(xy, layer.crs, WGS84))),
            WGS84,
        )
    fields, table = dict(layer.fields), suffix == ".csv"
    if table:
        centres = shapely.centroid(geometries)
        fields = {"longitude": shapely.get_x(centres), "latitude": shapely.get_y(centres)} | fields
    columns = [_column(values, _SAFE_TEXT.get(suffix, str)) for values in fields.values()]
    content = io.BytesIO()
    with _gdal_options:
        date = pyogrio.get_gdal_config_option("OGR_CURRENT_DATE")
        pyogrio.set_gdal_config_options({"OGR_CURRENT_DATE": "1970-01-01T00:00:00.000Z"})
        try:
            pyogrio.raw.write(
                content,
                None if table else shapely.to_wkb(geometries),
                [values for values, _ in columns],
                list(fields),
                [null for _, null in columns],
                layer=name,
                geometry_type=None if table else _geometry_type(geometries),
                crs=CRS.from_user_input(crs).to_wkt(),
                **_DRIVERS[suffix],
            )
        except (DataLayerError, DataSourceError) as error:
            raise OSError(str(error)) from error
        finally:
            pyogrio.set_gdal_config_options({"OGR_CURRENT_DATE": date})
    return content.getbuffer()


def _wrap_longitudes(points: np.ndarray) -> np.ndarray:
    """Within -180 to 180. GDAL then cuts a GeoJSON polygon that crosses the antimeridian."""
    points[:, 0] -= 360 * np.round(points[:, 0] / 360)
    return points.round(_DEGREE_DECIMALS)


def _column(values: np.ndarray | Sequence[Any], safe: Callable[[str], str]) -> tuple[np.ndarray, np.ndarray | None]:
    """A field in a type that every driver has, and the mask of its nulls."""
    column, null = np.asarray(values, None if isinstance(values, np.ndarray) else object), None
    if column.dtype == object:
        null = np.array([value is None or value != value for value in column], bool)
        if not null.all() and all(isinstance(value, int | float | np.number) for value in column[~null]):
            column = np.array(np.where(null, 0, column).tolist())
    if column.dtype.kind in "biu":
        small = not len(column) or np.abs(column).max() < 2**31
        return column.astype(np.int32 if small else np.int64), null
    if column.dtype.kind == "f":
        return column.astype(np.float64), null
    return np.array([safe(str(text)) for text in column], object), null


def _geometry_type(geometries: np.ndarray) -> str:
    present = geometries[~shapely.is_missing(geometries)]
    return present[0].geom_type if len(np.unique(shapely.get_type_id(present))) == 1 else "Unknown"
