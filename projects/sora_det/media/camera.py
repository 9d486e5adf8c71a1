"""A photo's camera, from its EXIF and XMP data: position, height, gimbal angles and lens."""

from __future__ import annotations

import math
import re
import struct
from pathlib import Path
from typing import Any

import msgspec
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from sora_det.common.errors import UserError
from sora_det.common.reading import open_file
from sora_det.media.image_headers import Header, read_header
from sora_det.media.pillow_files import open_with_pillow

MIN_HEIGHT = 1.0
"""Metres. A lower height is that of a drone on the ground or below its take-off point, and says nothing."""
MIN_DEPRESSION = 5.0
"""Degrees below the horizon. A flatter ray has no position: one degree of error moves it by a quarter of its range."""

_DAMAGED = (LookupError, OSError, SyntaxError, TypeError, ValueError, AttributeError, ArithmeticError, struct.error)
# Cameras write properties as attributes, and editors rewrite them as elements. Autel uses DJI's names.
_XMP_PROPERTY = re.compile(r"""[\s<](drone(?:-dji)?|Camera):(\w{1,40})(?:\s?=\s?["']|>)([^"'<]{1,300})""")
_FILM_DIAGONAL = math.hypot(36, 24)
_UNIT_MILLIMETRES = {2: 25.4, 3: 10.0, 4: 1.0}
_ROLL_BY_ORIENTATION = {3: 180.0, 6: -90.0, 8: 90.0}
_RTK_FIXED = 50


class Position(msgspec.Struct, frozen=True):
    """The camera's place: degrees north and east in WGS 84, and metres above sea level."""

    latitude: float
    longitude: float
    altitude: float | None = None


class Camera(msgspec.Struct, frozen=True):
    """What is known of the camera that took a photo or frame. None stands for unknown.

    Attributes:
        shape: The upright picture's height and width. The angles and the lens refer to that picture.
        height: Metres above the take-off point.
        yaw: Degrees clockwise from north. Yaw, pitch and roll are applied in that order, as DJI's gimbal gives them.
        pitch: Degrees above the horizon: -90 is straight down.
        roll: Degrees clockwise about the optical axis, seen from behind.
        focal_length: In pixels.
        distortion: The radial coefficients k1, k2 and k3 of Brown's model.
        laser_range: Metres to the ground at the picture's centre.
        position_error: The receiver's own standard deviation along each axis, in metres.
    """

    shape: tuple[int, int]
    position: Position | None = None
    height: float | None = None
    yaw: float | None = None
    pitch: float | None = None
    roll: float = 0.0
    focal_length: float | None = None
    distortion: tuple[float, float, float] = (0.0, 0.0, 0.0)
    laser_range: float | None = None
    position_error: float | None = None

    @property
    def ground_height(self) -> float | None:
        """Metres above the ground in view: by the laser, else taking the ground as level with the take-off point."""
        height = self.height
        if self.laser_range and self.pitch is not None and self.pitch <= -MIN_DEPRESSION:
            height = self.laser_range * math.sin(math.radians(-self.pitch))
        return height if height is not None and height >= MIN_HEIGHT else None

    @property
    def gsd(self) -> float | None:
        """Metres per pixel at the picture's centre, across the line of sight."""
        height = self.ground_height
        if height is None or self.focal_length is None or self.pitch is None:
            return None
        sine = math.sin(math.radians(-self.pitch))
        return height / sine / self.focal_length if sine >= math.sin(math.radians(MIN_DEPRESSION)) else None


def read_camera(path: str | Path) -> Camera | None:
    """None if the file is no photo, or records nothing of its camera. Damaged values count as missing."""
    try:
        header, tags, gps, xmp = _read_metadata(path)
    except (*_DAMAGED, UserError):
        return None
    dji = "DJI" in str(tags.get(Base.Make)).upper() or "drone:RelativeAltitude" in xmp
    yaw, pitch, roll = _angles(xmp)
    laser_works = xmp.get("drone:LRFStatus", "").lower() == "normal"
    camera = Camera(
        shape=header.upright_shape,
        position=_position(gps, trust_void=dji),
        height=_number(xmp.get("drone:RelativeAltitude", xmp.get("Camera:AboveGroundAltitude")), -1e4, 1e5),
        yaw=yaw,
        pitch=pitch,
        roll=roll + _ROLL_BY_ORIENTATION.get(header.orientation, 0.0),
        focal_length=_focal_length(header, tags, xmp, dji),
        distortion=_distortion(xmp),
        laser_range=_number(xmp.get("drone:LRFTargetDistance"), MIN_HEIGHT, 1e4) if laser_works else None,
        position_error=_position_error(gps, xmp),
    )
    known = (camera.position, camera.height, camera.pitch, camera.focal_length)
    return camera if any(value is not None for value in known) else None


def focal_length_in_pixels(focal_35mm: float, shape: tuple[int, int], sensor_aspect: float | None = None) -> float:
    """Convert a 35 mm equivalent, which refers to the whole sensor's diagonal, for its largest crop of `shape`.

    Without `sensor_aspect`, a picture wider than 3:2 is taken as a crop of a 4:3 sensor, and any other as all of one.
    """
    long, short = max(shape), min(shape)
    aspect = sensor_aspect or (long / short if long / short < 1.55 else 4 / 3)
    sensor_width = max(long, short * aspect)
    return focal_35mm * math.hypot(sensor_width, sensor_width / aspect) / _FILM_DIAGONAL


def _read_metadata(path: str | Path) -> tuple[Header, dict[int, Any], dict[int, Any], dict[str, str]]:
    """The header, the EXIF tags, the GPS tags, and XMP properties by names such as "drone:GimbalYawDegree"."""
    exif = Image.Exif()
    with open_file(path) as file:
        header = read_header(file)
        file.seek(0)
        if header.format == "TIFF":
            exif.load_from_fp(file)
            packet = exif.get(Base.XMLPacket, b"")
        else:
            info = open_with_pillow(file, header.format).info
            exif.load(info.get("exif", b""))
            packet = info.get("xmp", b"")
        tags = {Base.Make: exif.get(Base.Make), **exif.get_ifd(IFD.Exif)}
        gps = exif.get_ifd(IFD.GPSInfo)
    text = packet.decode(errors="replace") if isinstance(packet, bytes) else str(packet)
    xmp = {f"{space.removesuffix('-dji')}:{name}": value.strip() for space, name, value in _XMP_PROPERTY.findall(text)}
    return header, tags, gps, xmp


def _number(value: Any, low: float, high: float) -> float | None:
    """A tag's value, which XMP may give as a fraction, if it lies within the bounds."""
    try:
        numerator, _, denominator = value.partition("/") if isinstance(value, str) else (value, "", "")
        number = float(numerator) / float(denominator or 1)
    except _DAMAGED:
        return None
    return number if low <= number <= high else None


def _position(gps: dict[int, Any], *, trust_void: bool) -> Position | None:
    """`trust_void` is for DJI's cameras: some mark good coordinates as void, and write zeros without a fix."""
    try:
        latitude = _degrees(gps[GPS.GPSLatitude], {"N": 1, "S": -1}[gps[GPS.GPSLatitudeRef][0].upper()])
        longitude = _degrees(gps[GPS.GPSLongitude], {"E": 1, "W": -1}[gps[GPS.GPSLongitudeRef][0].upper()])
    except _DAMAGED:
        return None
    fixed = (trust_void or gps.get(GPS.GPSStatus) != "V") and (latitude, longitude) != (0, 0)
    if not (fixed and abs(latitude) <= 90 and abs(longitude) <= 180):
        return None
    altitude = _number(gps.get(GPS.GPSAltitude), -1e6, 1e6)
    if altitude is not None:
        altitude = round(-abs(altitude) if gps.get(GPS.GPSAltitudeRef) in (1, b"\1") else altitude, 3)
    return Position(latitude, longitude, altitude)


def _degrees(parts: tuple[float, ...], sign: int) -> float:
    return round(sign * sum(abs(float(part)) / 60**place for place, part in enumerate(parts)), 8)


def _position_error(gps: dict[int, Any], xmp: dict[str, str]) -> float | None:
    if _number(xmp.get("drone:RtkFlag"), _RTK_FIXED, _RTK_FIXED):
        return max(_number(xmp.get(f"drone:RtkStd{axis}"), 1e-4, 100) or 0.05 for axis in ("Lon", "Lat"))
    return _number(xmp.get("Camera:GPSXYAccuracy", gps.get(GPS.GPSHPositioningError)), 1e-4, 1000)


def _angles(xmp: dict[str, str]) -> tuple[float | None, float | None, float]:
    def angle(name: str) -> float | None:
        return _number(xmp.get(name), -360, 360)

    yaw, pitch, roll = (angle(f"drone:Gimbal{axis}Degree") for axis in ("Yaw", "Pitch", "Roll"))
    if pitch is None and (tilt := angle("Camera:Pitch")) is not None:
        return _from_pix4d(angle("Camera:Yaw"), tilt, angle("Camera:Roll") or 0.0)
    return angle("drone:FlightYawDegree") if yaw is None else yaw, pitch, roll or 0.0


def _from_pix4d(yaw: float | None, pitch: float, roll: float) -> tuple[float | None, float, float]:
    """Pix4D's angles are those of an aircraft whose camera looks straight down, so its roll swings the view aside."""
    if yaw is None or not roll:
        return yaw, pitch - 90, 0.0
    tilt, swing = math.radians(pitch), math.radians(roll)
    forward, right, down = math.sin(tilt) * math.cos(swing), -math.sin(swing), math.cos(tilt) * math.cos(swing)
    return (
        yaw + math.degrees(math.atan2(right, forward)),
        -math.degrees(math.asin(down)),
        math.degrees(math.atan2(math.cos(tilt) * math.sin(swing), math.sin(tilt))),
    )


def _focal_length(header: Header, tags: dict[int, Any], xmp: dict[str, str], dji: bool) -> float | None:
    """In pixels of the picture as it is now, which may be a resized copy."""
    # Phones count digital zoom into the 35 mm equivalent. DJI's cameras do not.
    zoom = _number(tags.get(Base.DigitalZoomRatio), 1, 1000) or 1.0
    calibrated = _number(xmp.get("drone:CalibratedFocalLength"), 10, 1e6)
    centre = _number(xmp.get("drone:CalibratedOpticalCenterX"), 10, 1e5)
    recorded_width = _number(tags.get(Base.ExifImageWidth), 1, 1e6) or header.width
    if calibrated:
        resized = header.width / (2 * centre if centre else recorded_width)
        return calibrated * zoom * (1 if abs(resized - 1) < 0.03 else resized)
    millimetres = _number(tags.get(Base.FocalLength), 0.1, 1e4)
    if equivalent := _number(tags.get(Base.FocalLengthIn35mmFilm), 1, 1e4):
        crop_factor = equivalent / millimetres if millimetres else math.inf
        three_by_two = crop_factor < 1.8 or 2.6 < crop_factor < 2.85  # full frame, APS-C and one inch
        shape = (header.height, header.width)
        return focal_length_in_pixels(equivalent, shape, 1.5 if three_by_two else None) * (zoom if dji else 1)
    density = _number(tags.get(Base.FocalPlaneXResolution), 1, 1e7)
    unit = _UNIT_MILLIMETRES.get(tags.get(Base.FocalPlaneResolutionUnit, 2))
    if millimetres and density and unit:
        return millimetres * density / unit * zoom * header.width / recorded_width
    return None


def _distortion(xmp: dict[str, str]) -> tuple[float, float, float]:
    if xmp.get("drone:DewarpFlag") == "0":  # "date;fx,fy,cx,cy,k1,k2,p1,p2,k3", not yet applied to the pixels
        values = xmp.get("drone:DewarpData", "").split(",")
        values = values[4:6] + values[8:]
    else:
        values = xmp.get("Camera:PerspectiveDistortion", "").split(",")[:3]
    k1, k2, k3 = (_number(value, -10, 10) or 0.0 for value in (*values, 0, 0, 0)[:3])
    return k1, k2, k3
