"""What the files beside a raster say of it: `.aux.xml`, a world file and `.prj`.

They are parsed here, with GDAL's order of precedence. GDAL itself would follow the names of other files and
addresses that they can hold.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import fromstring

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_SIDE_FILE_BYTES
from sora_det.common.reading import read_file

if TYPE_CHECKING:
    from rasterio.crs import CRS

    from sora_det.media.georeference import Georeference

Transform = tuple[float, ...]
"""GDAL's order: x of the corner, x per column, x per row, y of the corner, y per column, y per row."""


@dataclass(frozen=True)
class AuxFile:
    """The content of `NAME.aux.xml`, which overrules the raster's own. Bands are counted from 0."""

    crs: str | None = None
    transform: Transform | None = None
    nodata: dict[int, float] = field(default_factory=dict)
    descriptions: dict[int, str] = field(default_factory=dict)
    colours: dict[int, str] = field(default_factory=dict)


def read_aux(path: str | Path) -> AuxFile:
    name = _beside(str(path), ".aux.xml")
    if name is None or not (text := read_file(name, MAX_SIDE_FILE_BYTES).strip()):
        return AuxFile()
    with _naming(name):
        root = fromstring(text)
        transform = _numbers(text) if (text := root.findtext("GeoTransform")) else None
        aux = AuxFile(root.findtext("SRS") or root.findtext(".//SpatialReference/WKT"), transform)
        for band in root.iterfind("PAMRasterBand"):
            place = int(band.get("band", 0)) - 1
            if (nodata := band.find("NoDataValue")) is not None:
                aux.nodata[place] = _nodata(nodata)
            for values, tag in ((aux.descriptions, "Description"), (aux.colours, "ColorInterp")):
                if value := band.findtext(tag):
                    values[place] = value
        return aux


def file_stamps(path: str | Path, *others: str) -> list[str]:
    """The size and time of a file, of its side files and of any `others`, as far as they exist."""
    stamps, prj = [], _beside(os.path.splitext(path)[0], ".prj")
    for name in filter(None, (path, _beside(str(path), ".aux.xml"), mask_file(path), _world_name(path), prj, *others)):
        with suppress(OSError, ValueError):
            status = os.stat(name)
            stamps.append(f"{status.st_size} {status.st_mtime_ns}")
    return stamps


def mask_file(path: str | Path) -> str | None:
    return _beside(str(path), ".msk")


def find_georeference(
    path: str | Path, shape: tuple[int, int], crs: CRS | None = None, transform: Transform | None = None
) -> Georeference | None:
    """By `.aux.xml`, else the file's own `crs` and `transform`, else its world file and `.prj`."""
    aux = read_aux(path)
    transform = aux.transform or transform or _world_file(path)
    if transform is None:
        return None
    from rasterio.transform import Affine

    from sora_det.media.georeference import make_georeference

    if aux.crs:
        crs = parse_crs(aux.crs, f"{path}.aux.xml")
    elif not crs and (name := _beside(os.path.splitext(path)[0], ".prj")):
        with _naming(name):
            crs = parse_crs(read_file(name, MAX_SIDE_FILE_BYTES).decode("utf-8-sig", "replace"), name)
    return make_georeference(crs, Affine.from_gdal(*transform), shape)


def is_placed(path: str | Path) -> bool:
    """Whether side files give a transform. Like any map, the picture is then not turned by its orientation tag."""
    return bool(read_aux(path).transform or _world_file(path))


def parse_crs(text: str, source: str | Path) -> CRS | None:
    """WKT or an EPSG code. GDAL's general parser would also take a file's name or an address."""
    import rasterio
    from rasterio.crs import CRS

    if not (text := text.strip()):
        return None
    with _naming(source), rasterio.Env():
        code = re.fullmatch(r"EPSG:([0-9]{1,9})", text, re.IGNORECASE)
        return CRS.from_epsg(int(code[1])) if code else CRS.from_wkt(text)


def _world_name(path: str | Path) -> str | None:
    stem, suffix = os.path.splitext(path)
    return _beside(stem, f"{suffix[:2]}{suffix[-1:]}w".lower(), f"{suffix}w".lower(), ".wld") if suffix else None


def _world_file(path: str | Path) -> Transform | None:
    if (name := _world_name(path)) is None:
        return None
    with _naming(name):
        lines = read_file(name, MAX_SIDE_FILE_BYTES).decode("utf-8-sig").replace(",", ".").split(maxsplit=6)
        a, d, b, e, x, y = _numbers(",".join(lines[:6]))
    return x - (a + b) / 2, a, b, y - (d + e) / 2, d, e  # a world file gives the first pixel's centre


def _beside(stem: str, *suffixes: str) -> str | None:
    names = (stem + spelling for suffix in suffixes for spelling in (suffix, suffix.upper()))
    return next(filter(os.path.isfile, names), None)


def _numbers(text: str) -> Transform:
    numbers = tuple(map(float, text.split(",")))
    if len(numbers) != 6:
        raise ValueError("a transform has six numbers")
    return numbers


def _nodata(element: Element) -> float:
    exact = element.get("le_hex_equiv")
    return struct.unpack("<d", bytes.fromhex(exact))[0] if exact else float(element.text or "")


@contextmanager
def _naming(name: str | Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, ParseError, struct.error) as error:
        raise UserError(f"{name}: is damaged ({str(error)[:200]}). Mend or remove the file.") from error
