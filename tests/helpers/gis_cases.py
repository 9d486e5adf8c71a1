"""Made-up rasters with bright squares on them, and layers that label the squares."""

import numpy as np
import pyogrio
import rasterio
import shapely
from rasterio.transform import Affine
from rasterio.warp import transform_geom

UTM = "EPSG:32612"
EAST, NORTH = 500_000, 4_000_000


def grid(columns, rows, gap=32):
    """Centres in metres east and south of the corner, at half a metre per pixel."""
    return np.array([(x * gap + gap / 2, y * gap + gap / 2) for x in range(columns) for y in range(rows)]) / 2


def write_raster(path, centres, metres=(384, 256), gsd=0.5, bands=3, east=0, dtype="uint8"):
    """Squares of 6 m, bright in the last band only."""
    width, height = (round(side / gsd) for side in metres)
    pixels = np.full((bands, height, width), 20, dtype)
    for x, y in (np.reshape(centres, (-1, 2)) - [east, 0]) / gsd:
        left, right, top, bottom = (max(0, round(v)) for v in (x - 3 / gsd, x + 3 / gsd, y - 3 / gsd, y + 3 / gsd))
        pixels[-1, top:bottom, left:right] = 250
    path.parent.mkdir(parents=True, exist_ok=True)
    place = {"crs": UTM, "transform": Affine(gsd, 0, EAST + east, 0, -gsd, NORTH)}
    with rasterio.open(path, "w", "GTiff", width, height, bands, dtype=dtype, **place) as raster:
        raster.write(pixels)
    return path


def on_ground(centres, half=3):
    x, y = (np.reshape(centres, (-1, 2)) * [1, -1] + [EAST, NORTH]).T
    return shapely.box(x - half, y - half, x + half, y + half) if half else shapely.points(x, y)


def write_shapes(path, shapes, crs=UTM, layer=None, **fields):
    if crs != UTM:
        shapes = [shapely.geometry.shape(transform_geom(UTM, crs, each.__geo_interface__)) for each in shapes]
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = [np.array(values, object if isinstance(values[0], str) else None) for values in fields.values()]
    kind = shapes[0].geom_type if len({each.geom_type for each in shapes}) == 1 else "Unknown"
    pyogrio.raw.write(path, shapely.to_wkb(shapes), columns, list(fields), crs=crs, geometry_type=kind, layer=layer)
    return path
