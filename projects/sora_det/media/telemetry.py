"""DJI's video telemetry: subtitles, in an .SRT file or a track of the video, that give the camera's pose over time."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.reading import read_file
from sora_det.media.camera import Camera, Position, focal_length_in_pixels
from sora_det.media.locations import is_address
from sora_det.media.placing import GPS_ERROR

MAX_TELEMETRY_BYTES = 256 << 20
"""An hour at 60 frames a second takes about 70 MiB."""
MAX_GAP = 3.0
"""Seconds. A frame further than this from any position has none."""

# Something must follow a number, since a file that was cut short may end within one.
_NUMBER = r"([-+]?\d{1,9}(?:\.\d{1,20})?)(?=[^\d.])"
_CUE = re.compile(r"(\d{1,3}):(\d\d):(\d\d)[,.](\d{1,3})[ \t]{0,9}-->")
_PAIR = re.compile(rf"(?<![a-z_])([a-z_]{{5,12}}) ?: ?{_NUMBER}", re.IGNORECASE)
_GPS = re.compile(rf"(?:GPS|RTK) ?\( ?{_NUMBER}, ?{_NUMBER}(?:, ?{_NUMBER} ?(M)?)?", re.IGNORECASE)
_HEIGHT = re.compile(rf"\b(?:H|Hb)[ :=]{_NUMBER} ?(ft)?")
_GIMBAL = re.compile(rf"G\.PRY ?\({_NUMBER}[^,]{{0,4}}, ?{_NUMBER}[^,]{{0,4}}, ?{_NUMBER}")
_FIELDS = ("longitude", "latitude", "altitude", "height", "yaw", "pitch", "roll", "focal_length", "zoom")
_ANGLES = ("longitude", "yaw", "roll")
_BOUNDS = {"longitude": 180, "latitude": 90, "yaw": 360, "pitch": 180, "roll": 360}
_SYNONYMS = {
    "longtitude": "longitude",
    "abs_alt": "altitude",
    "rel_alt": "height",
    "barometer": "height",
    "gb_yaw": "yaw",
    "gb_pitch": "pitch",
    "gb_roll": "roll",
}
_ROUNDING_ERROR = 11.1 / math.sqrt(12)


class Telemetry:
    """A video's poses. `cues` are the start in seconds and the text of each subtitle."""

    def __init__(self, cues: Iterable[tuple[float, str]]) -> None:
        rows = [(time, *map(_parse_cue(text).get, _FIELDS)) for time, text in cues]
        table = np.array(rows, np.float64).reshape(-1, 1 + len(_FIELDS))
        table = table[np.argsort(table[:, 0], kind="stable")]
        self._series: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for name, column in zip(_FIELDS, table.T[1:], strict=True):
            times, values = table[np.isfinite(column), 0], column[np.isfinite(column)]
            self._series[name] = times, np.unwrap(values, period=360) if name in _ANGLES else values
        # Some models round to four decimals, which is 11 m.
        degrees = np.concatenate([self._series[name][1] for name in ("longitude", "latitude")])
        rounded = np.allclose(degrees.round(4), degrees, rtol=0, atol=1e-9)
        self._position_error = math.hypot(GPS_ERROR, _ROUNDING_ERROR) if rounded else None

    def __len__(self) -> int:
        """The number of subtitles with a position."""
        return len(self._series["latitude"][0])

    def camera_at(self, seconds: float, shape: tuple[int, int]) -> Camera | None:
        """The camera of the frame at that time, interpolated between subtitles. None if it has no position."""
        longitude, latitude, altitude, height, yaw, pitch, roll, focal, zoom = (self._at(n, seconds) for n in _FIELDS)
        if longitude is None or latitude is None:
            return None
        return Camera(
            shape,
            Position(round(latitude, 8), round(longitude, 8), altitude and round(altitude, 3)),
            height=height,
            yaw=yaw,
            pitch=pitch,
            roll=roll or 0.0,
            focal_length=focal_length_in_pixels(focal, shape) * (zoom or 1) if focal else None,
            position_error=self._position_error,
        )

    def _at(self, name: str, seconds: float) -> float | None:
        times, values = self._series[name]
        after = int(np.searchsorted(times, seconds))
        near = slice(max(after - 1, 0), after + 1)
        close = np.abs(times[near] - seconds) <= MAX_GAP
        if not close.any():
            return None
        value = float(np.interp(seconds, times[near][close], values[near][close]))
        return (value + 180) % 360 - 180 if name in _ANGLES else value


def read_telemetry(video: str | Path) -> Telemetry | None:
    """From the .SRT file of the same name, else from a subtitle track. None if neither holds a position."""
    if is_address(str(video)):
        return None
    video = Path(video).expanduser()
    for file in (video.with_suffix(suffix) for suffix in (".SRT", ".srt", ".Srt")):
        if file.exists() and (telemetry := read_srt(file)):
            return telemetry
    return Telemetry(_track_cues(video)) or None


def read_srt(path: str | Path) -> Telemetry:
    """The telemetry is empty if the subtitles hold no position."""
    text = read_file(path, MAX_TELEMETRY_BYTES).decode(errors="replace").replace("\xa0", " ")
    _, *parts = _CUE.split(text)
    if not parts and text.strip("\ufeff\r\n "):
        raise UserError(f"{path}: holds no subtitles in UTF-8. Restore the drone's own file, or remove this one.")
    cues = (parts[start : start + 5] for start in range(0, len(parts), 5))
    return Telemetry((int(h) * 3600 + int(m) * 60 + float(f"{s}.{ms}"), cue) for h, m, s, ms, cue in cues)


def _track_cues(video: Path) -> Iterator[tuple[float, str]]:
    """Up to any damage, which is for the decoder of the frames to report."""
    import av

    from sora_det.media.video import open_container

    with suppress(av.FFmpegError, UserError), open_container(str(video)) as container:
        for stream in container.streams.subtitles[:1]:
            for packet in container.demux(stream):
                if packet.pts is not None and packet.time_base:
                    yield float(packet.pts * packet.time_base), bytes(packet).decode(errors="replace") + "\n"


def _parse_cue(text: str) -> dict[str, float]:
    """The values that one subtitle gives, under the names of `_FIELDS`."""
    written = {_SYNONYMS.get(name.lower(), name.lower()): value for name, value in _PAIR.findall(text)}
    values = {name: float(value) for name, value in written.items() if name in _FIELDS}
    if found := _GPS.search(text):
        first, second = float(found[1]), float(found[2])
        # The Matrice, whose third number is in metres, puts the latitude first.
        latitude_first = abs(second) > 90 or (found[4] and abs(first) <= 90)
        values["latitude"], values["longitude"] = (first, second) if latitude_first else (second, first)
    if found := _HEIGHT.search(text):
        values["height"] = float(found[1]) * (0.3048 if found[2] else 1)
    if found := _GIMBAL.search(text):
        values["pitch"], values["roll"], values["yaw"] = map(float, found.groups())
    values |= _lens(written.get("focal_len", "0"), written.get("dzoom_ratio", "1"))
    values = {name: value for name, value in values.items() if abs(value) <= _BOUNDS.get(name, 1e5)}
    position = values.get("longitude"), values.get("latitude")
    if None in position or position == (0, 0):
        return {name: value for name, value in values.items() if name not in ("longitude", "latitude")}
    return values


def _lens(focal_length: str, zoom: str) -> dict[str, float]:
    """Older models write whole numbers: tenths of a millimetre, and ten thousand times the zoom."""
    if "." not in focal_length and float(focal_length) >= 100:
        return {"focal_length": float(focal_length) / 10, "zoom": max(float(zoom) / 10000, 1)}
    # Newer ones do not say whether the focal length includes the zoom.
    return {"focal_length": float(focal_length)} if float(zoom) <= 1 and float(focal_length) > 0 else {}
