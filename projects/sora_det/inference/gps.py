"""Where a photo was taken, from its EXIF data."""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import Any

import msgspec
from PIL import Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.ExifTags import GPS, IFD

from sora_det.media.image_headers import read_header

# `Image.open` would refuse the largest photos, although no pixel is decoded here.
_OPENERS: dict[str, Any] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
}


class Position(msgspec.Struct, frozen=True):
    """The camera's place: degrees north and east in WGS 84, and metres above sea level."""

    latitude: float
    longitude: float
    altitude: float | None = None


def gps_position(path: str | Path) -> Position | None:
    """None if the photo has no position, or a damaged one, or was taken without a fix."""
    try:
        tags = _gps_tags(path)
        latitude = _degrees(tags[GPS.GPSLatitude], {"N": 1, "S": -1}[tags[GPS.GPSLatitudeRef][0].upper()])
        longitude = _degrees(tags[GPS.GPSLongitude], {"E": 1, "W": -1}[tags[GPS.GPSLongitudeRef][0].upper()])
        altitude = float(tags.get(GPS.GPSAltitude, math.nan))
    except (LookupError, OSError, SyntaxError, TypeError, ValueError, AttributeError, struct.error):
        return None
    fixed = tags.get(GPS.GPSStatus) != "V" and (latitude, longitude) != (0, 0)
    if not (fixed and abs(latitude) <= 90 and abs(longitude) <= 180):
        return None
    if tags.get(GPS.GPSAltitudeRef) in (1, b"\1"):
        altitude = -abs(altitude)
    return Position(latitude, longitude, round(altitude, 3) if math.isfinite(altitude) else None)


def _gps_tags(path: str | Path) -> dict[int, Any]:
    exif = Image.Exif()
    with open(path, "rb") as file:
        kind = read_header(file).format
        file.seek(0)
        if kind == "TIFF":
            exif.load_from_fp(file)
        else:
            exif.load(_OPENERS[kind](file).info["exif"])
        return exif.get_ifd(IFD.GPSInfo)


def _degrees(parts: tuple[float, ...], sign: int) -> float:
    return round(sign * sum(abs(float(part)) / 60**place for place, part in enumerate(parts)), 8)
