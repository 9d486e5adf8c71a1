"""What a user names for detection: finding the files, telling them apart, and opening them."""

from __future__ import annotations

import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np

from sora_det.common.errors import UserError
from sora_det.media.bands import RGB, Bands
from sora_det.media.images import DRAWING_MARK, IMAGE_SUFFIXES, read_image
from sora_det.media.locations import identity, is_address, printable, public_name
from sora_det.media.photos import header_of
from sora_det.media.pixels import mosaic_members

if TYPE_CHECKING:
    from sora_det.media.rasters import Raster

VIDEO_SUFFIXES = frozenset(
    {".avi", ".flv", ".h264", ".h265", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm"}
)

_READ_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".vrt"}
_RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".iiq", ".nef", ".orf", ".raf", ".rw2")
_UNREAD_SUFFIXES = frozenset({".avif", ".ecw", ".gif", ".heic", ".mxf", ".sid", ".wmv", *_RAW_SUFFIXES})
_MAX_NAME_BYTES = 200
_log = logging.getLogger("sora_det")


@dataclass(frozen=True)
class Source:
    """One photo, raster, video or stream of a job.

    Attributes:
        location: the path or address to open.
        name: its stem, with what is needed to tell it from the job's other sources. Its results are named so.
        file_name: the file's name, with its folders if another source has the same name.
    """

    location: str
    name: str
    file_name: str

    @property
    def is_stream(self) -> bool:
        return is_address(self.location) and self.is_video

    @property
    def is_video(self) -> bool:
        return not is_still(self.location)


def is_still(location: str) -> bool:
    """Whether a path or address is of a photo or raster. An address is if it ends like a TIFF's name."""
    if is_address(location):
        return public_name(location).lower().endswith((".tif", ".tiff", ".jp2", ".vrt"))
    return Path(location).suffix.lower() not in VIDEO_SUFFIXES


def still_location(path: str | os.PathLike[str]) -> str:
    """The path or address to give to `open_pixels`. Raises for video."""
    location = os.fspath(path)
    streamed = is_address(location) and not location.lower().startswith(("http:", "https:"))
    if streamed or Path(public_name(location)).suffix.lower() in VIDEO_SUFFIXES:
        raise UserError(f"{public_name(location)}: is not an image file. For video, use sora_det.inference.video.")
    return location if is_address(location) else os.path.expanduser(location)


def open_source(path: str | Path, bands: Bands | None = None) -> np.ndarray | Raster:
    """A photo as upright RGB pixels, or a raster as a window reader. `bands` chooses among a raster's bands."""
    location = still_location(path)
    bands = RGB if bands is None else [*bands] * (3 if len(bands) == 1 else 1)
    header = None if is_address(location) else header_of(location)
    if header and not header.is_raster:
        return read_image(location)
    from sora_det.media.rasters import Raster

    raster = Raster(location, bands)
    return raster.whole() if header and header.orientation != 1 else raster.load()


def find_sources(patterns: Iterable[str | Path]) -> tuple[list[Source], list[str]]:
    """The sources that files, folders, globs and addresses name, each once, and a message for each that names none."""
    locations: dict[str, str] = {}
    problems: list[str] = []
    drawings, unread = 0, Counter[str]()
    for pattern in patterns:
        if not isinstance(pattern, str | os.PathLike):
            raise UserError(f"A {type(pattern).__name__} is not a path. Give arrays and PIL images to `Detector`.")
        pattern = os.fspath(pattern)
        if is_address(pattern):
            locations[pattern] = pattern
            continue
        found = list(_expand(os.path.expanduser(pattern), problems, unread))
        wanted = [path for path in found if not Path(path).stem.lower().endswith(DRAWING_MARK)]
        drawings += len(found) - len(wanted)
        for path in wanted if os.path.isfile(pattern) else _without_mosaics_parts(wanted):
            locations.setdefault(identity(path), path)
        if not found:
            cause = "holds no photo, raster or video" if os.path.exists(pattern) else "matches no file"
            problems.append(printable(f"{pattern}: {cause}. Check the path."))
    for suffix in sorted(_UNREAD_SUFFIXES & unread.keys()):
        _log.warning("Left out %d %s file(s). Convert them to JPEG, TIFF or MP4.", unread[suffix], suffix)
    if drawings:
        _log.info("Left out %d drawing(s) named *%s.*. To detect in one, rename it.", drawings, DRAWING_MARK)
    return _name_sources(list(locations.values())), problems


def _without_mosaics_parts(paths: list[str]) -> list[str]:
    """A folder often holds a VRT beside its rasters, whose objects would be counted twice."""
    members = set().union(*(mosaic_members(path, whole=True) for path in paths if path.lower().endswith(".vrt")))
    kept = [path for path in paths if os.path.realpath(path) not in members] if members else paths
    if len(kept) < len(paths):
        _log.info("%d raster(s) are searched as parts of a VRT, and not alone.", len(paths) - len(kept))
    return kept


def _expand(pattern: str, problems: list[str], unread: Counter[str]) -> Iterator[str]:
    """Pipes and devices are left out, since opening one can wait for ever. A broken link stays, to be reported."""
    if os.path.isfile(pattern):
        yield pattern
        return
    for match in [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True)):
        for path in _walk(match, problems) if os.path.isdir(match) else [match]:
            suffix = os.path.splitext(path)[1].lower()
            if suffix not in _READ_SUFFIXES:
                unread[suffix] += 1
            elif os.path.isfile(path) or not os.path.exists(path):
                yield path


def _walk(root: str, problems: list[str]) -> Iterator[str]:
    def report(error: OSError) -> None:
        problems.append(printable(f"{error.filename}: cannot be listed ({error.strerror}). Check its permissions."))

    seen = set()
    for folder, folders, files in os.walk(root, onerror=report, followlinks=True):
        if os.path.realpath(folder) in seen:
            folders.clear()
            continue
        seen.add(os.path.realpath(folder))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (os.path.join(folder, name) for name in sorted(files) if not name.startswith("."))


def _name_sources(locations: list[str]) -> list[Source]:
    """Names differ in more than case, which some disks ignore."""
    namesakes: dict[str, list[str]] = {}
    for location in locations:
        namesakes.setdefault(_stem(location).casefold(), []).append(location)
    sources, used = {}, Counter(namesakes.keys())
    for group in namesakes.values():
        for location, file_name in zip(group, _file_names(group), strict=True):
            name = _stem(location)
            if len(group) > 1:
                name = base = name if is_address(location) else _cut(re.sub(r"[/.:]", "_", file_name))
                while used[name.casefold()]:
                    used[base.casefold()] += 1
                    name = f"{base}_{used[base.casefold()] - 1}"
                used[name.casefold()] = 1
            sources[location] = Source(location, name, file_name)
    return [sources[location] for location in locations]


def _file_names(namesakes: list[str]) -> list[str]:
    """Each file's path below the folder that they all share."""
    paths = {each: Path(os.path.abspath(each)).parts for each in namesakes if not is_address(each)}
    levels = zip(*(parts[:-1] for parts in paths.values()), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    return [public_name("/".join(paths[each][shared:]) if each in paths else each) for each in namesakes]


def _stem(location: str) -> str:
    if is_address(location) and is_still(location):
        return _cut(re.sub(r"[^\w.-]+", "_", unquote(public_name(location).rpartition("/")[2]).rpartition(".")[0]))
    if is_address(location):
        return _cut(re.sub(r"\W+", "_", public_name(location)).strip("_"))
    return _cut(Path(location).stem)


def _cut(name: str) -> str:
    """Leave room for suffixes within the 255 bytes that a file's name may have."""
    return printable(name).encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")
