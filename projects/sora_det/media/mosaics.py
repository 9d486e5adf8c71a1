"""VRT mosaics and band stacks of local rasters.

A VRT can also name addresses, read any file as raw bytes and run Python. So GDAL never sees the user's document, only
one rebuilt from the elements of a plain mosaic, in which each source is a checked local raster with its driver named.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, SubElement, tostring

import numpy as np
from defusedxml.ElementTree import fromstring
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError
from rasterio.windows import Window

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_SIDE_FILE_BYTES, MAX_VRT_SOURCES
from sora_det.common.reading import read_file
from sora_det.media.locations import public_name
from sora_det.media.photos import header_of
from sora_det.media.raster_files import DRIVERS, check_storage, open_with_gdal
from sora_det.media.side_files import parse_crs

_SOURCES = ("SimpleSource", "ComplexSource", "AveragedSource")
_RECT = ("xOff", "yOff", "xSize", "ySize")
_BAND_VALUES = ("Description", "ColorInterp", "NoDataValue", "HideNoDataValue")
_SOURCE_VALUES = (
    *("SourceBand", "NODATA", "UseMaskBand", "ColorTableComponent", "LUT"),
    *("ScaleOffset", "ScaleRatio", "Exponent", "SrcMin", "SrcMax", "DstMin", "DstMax"),
)
_CONVERT = "Make one raster of it: gdal_translate -of COG IN.vrt OUT.tif"
_MAX_DEPTH = 4


class _Member(NamedTuple):
    """A checked source: GDAL's name for it, its width and height, and the files that are seen with all of it."""

    name: str
    size: tuple[float, float]
    files: set[str]


class Mosaic:
    """A checked VRT.

    Attributes:
        files: the rasters that it is made of, as real paths.
        whole_files: those of them that it shows in full.
    """

    def __init__(self, path: Path, depth: int = 0) -> None:
        self._path, self._depth = path, depth
        self.files: set[str] = set()
        self.whole_files: set[str] = set()
        self._members: dict[str, _Member] = {}
        self._sources: dict[Element, list[tuple[Element, list[float]]]] = {}
        self._size = 0
        try:
            self._root = self._dataset(fromstring(read_file(path, MAX_SIDE_FILE_BYTES)))
        except (ValueError, LookupError, ParseError) as error:
            raise UserError(f"{path}: is damaged ({str(error)[:200]}). Build it again with gdalbuildvrt.") from error
        self._rects = {band: np.reshape([rect for _, rect in each], (-1, 4)) for band, each in self._sources.items()}

    def document(self, window: Window | None = None) -> str:
        """The VRT with only the sources that reach into `window`, so that opening it is quick however many it has."""

        def copy(element: Element) -> Element:
            made = Element(element.tag, element.attrib)
            made.text = element.text
            made.extend([*map(copy, element)])
            if element in self._sources:
                left, top, width, height = self._rects[element].T
                near = np.ones(len(left), bool)
                if window is not None:
                    near = (left < window.col_off + window.width) & (left + width > window.col_off)
                    near &= (top < window.row_off + window.height) & (top + height > window.row_off)
                made.extend(self._sources[element][index][0] for index in np.flatnonzero(near))
            return made

        return tostring(copy(self._root), "unicode")

    def _dataset(self, given: Element) -> Element:
        if given.tag != "VRTDataset":
            raise ValueError("it has no VRTDataset")
        self._refuse_subclass(given, ())
        root = _copy(given, ("rasterXSize", "rasterYSize"), ("GeoTransform",))
        if crs := parse_crs(given.findtext("SRS", ""), self._path):
            SubElement(root, "SRS").text = crs.to_wkt()
        root.extend([self._band(band) for band in given.iterfind("VRTRasterBand")])
        if len({band.get("dataType") for band in root.iterfind("VRTRasterBand")}) > 1:  # rasterio reads one type
            for band in root.iterfind("VRTRasterBand"):
                band.set("dataType", "Float32")
        if (mask := given.find("MaskBand/VRTRasterBand")) is not None:
            SubElement(root, "MaskBand").append(self._band(mask))
        return root

    def _band(self, given: Element) -> Element:
        self._refuse_subclass(given, ("VRTSourcedRasterBand",))
        band = _copy(given, ("dataType", "band"), _BAND_VALUES)
        if entries := given.findall("ColorTable/Entry"):
            SubElement(band, "ColorTable").extend(_copy(entry, ("c1", "c2", "c3", "c4"), ()) for entry in entries)
        sources = [each for each in given if each.tag.lower().endswith("source")]
        if not sources:
            raise UserError(f"{self._path}: has a band without a source. Build it again with gdalbuildvrt.")
        self._sources[band] = [self._source(source) for source in sources]
        return band

    def _source(self, given: Element) -> tuple[Element, list[float]]:
        name = given.find("SourceFilename")
        if given.tag not in _SOURCES or name is None:
            raise UserError(f"{self._path}: has a {given.tag[:50]} that is not a plain raster file. {_CONVERT}")
        self._count(1)
        source = _copy(given, ("resampling",), _SOURCE_VALUES)
        path = (name.text or "").strip()
        if name.get("relativeToVRT", name.get("relativetoVRT")) == "1":
            path = os.path.join(self._path.resolve().parent, path)
        if path not in self._members:
            self._members[path] = self._member(path, name.text or "")
        member = self._members[path]
        SubElement(source, "SourceFilename").text = member.name
        self._count(len(member.name) // 200)  # a VRT within is written out each time that it is used
        source.extend(_copy(rect, _RECT, ()) for tag in ("SrcRect", "DstRect") for rect in given.findall(tag)[:1])
        part, place = source.find("SrcRect"), source.find("DstRect")
        if part is None or (
            float(part.attrib["xSize"]) >= member.size[0] and float(part.attrib["ySize"]) >= member.size[1]
        ):
            self.whole_files |= member.files
        return source, [0, 0, np.inf, np.inf] if place is None else [float(place.attrib[key]) for key in _RECT]

    def _member(self, path: str, written: str) -> _Member:
        if not os.path.isfile(path) or "?" in (real := os.path.realpath(path)):
            raise UserError(
                f"{self._path}: names {public_name(written)[:200]}, which is missing or not a local file. "
                f"Restore it, or: {_CONVERT[0].lower()}{_CONVERT[1:]}"
            )
        try:
            kind = header_of(real).format
        except UserError as error:
            raise UserError(f"{self._path}: names a file that is not a raster: {error}") from error
        self.files.add(real)
        if kind == "VRT":
            if self._depth == _MAX_DEPTH:
                raise UserError(f"{self._path}: holds itself, or VRT files over {_MAX_DEPTH} deep. {_CONVERT}")
            inner = Mosaic(Path(real), self._depth + 1)
            self._count(inner._size)
            self.files |= inner.files
            width, height = (inner._root.get(key, "0") for key in ("rasterXSize", "rasterYSize"))
            return _Member(inner.document(), (float(width), float(height)), {real, *inner.whole_files})
        if kind not in DRIVERS:
            raise UserError(f"{self._path}: names the {kind} file {real}. {_CONVERT}")
        try:
            with open_with_gdal(real, DRIVERS[kind]) as file:
                check_storage(file, real)
                size = file.width, file.height
                elsewhere = bool(file.tags(ns="OVERVIEWS"))  # GDAL would open them, wherever they are, to resample
        except (RasterioError, CPLE_BaseError, UnicodeError) as error:
            raise UserError(f"{self._path}: its raster {real} is damaged. Replace that file.") from error
        if elsewhere:
            raise UserError(f"{self._path}: its raster {real} names another file for its overviews. {_CONVERT}")
        return _Member(f"vrt://{real}?if={DRIVERS[kind]}", size, {real})

    def _count(self, sources: int) -> None:
        self._size += sources
        if self._size > MAX_VRT_SOURCES:
            raise UserError(f"{self._path}: has over {MAX_VRT_SOURCES:,} sources. Cut it into parts.")

    def _refuse_subclass(self, element: Element, allowed: tuple[str, ...]) -> None:
        for key, value in element.items():
            if key.lower() == "subclass" and value not in allowed:
                raise UserError(f"{self._path}: is a {value[:50]}, and only plain mosaics are read. {_CONVERT}")


def _copy(given: Element, attributes: tuple[str, ...], values: tuple[str, ...]) -> Element:
    """An element with only those attributes, and those children that hold a plain value."""
    made = Element(given.tag, {key: value for key, value in given.items() if key in attributes})
    for tag in values:
        if text := given.findtext(tag):
            SubElement(made, tag).text = text
    return made
