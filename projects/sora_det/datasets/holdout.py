"""Choosing validation images where the data has none. Near-copies on both sides would flatter the score.

The images are grouped in ever finer ways, and the first way that gives about a tenth in whole groups is taken.
"""

from __future__ import annotations

import hashlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sora_det.common.files import common_folder
from sora_det.datasets.annotations import NO_CLASS, Kind, Split
from sora_det.datasets.image_checks import measure_files
from sora_det.datasets.readers.folders import stem

SHARE = 0.1

_LARGEST_FLIGHT, _LARGEST_FOLDER = 0.34, 0.2
"""The most of the images that one group may be, and still be held out."""
_LEAST_GROUPS, _LEAST_FOR_RUNS, _COMMON_CLASS = 3, 20, 10
_LEAST_OBJECTS, _LEAST_SIDE = 20, 32
_SITE_GAP = 300
"""Metres without a photo that part two places."""
_METRES_PER_DEGREE, _NOWHERE = 111_320, (1, 1)
_FLIGHT_FOLDER = re.compile(r"flight|mission|sortie|seq|video|clip|dji|media", re.IGNORECASE)
_COPY_MARKS = re.compile(r"^[0-9a-f]{8}(-|__)|(_[a-zA-Z]{3,4})?\.rf\.\w+$")  # Label Studio's and Roboflow's
_NUMBER = re.compile(r"\d+")


def hold_out(split: Split, seed: int) -> tuple[np.ndarray, str]:
    """bool `(I,)`: the images to validate on, the same wherever the data lies; and words for how they were chosen."""
    objects = split.kinds == Kind.OBJECT
    for how, groups, largest in _groupings(split):
        held = _draw(groups, split.owners[objects], split.labels[objects], largest, seed)
        if held is not None:
            return held, how
    return hold_out_singly(split, seed), "at random"


def hold_out_singly(split: Split, seed: int) -> np.ndarray:
    """A tenth by the hash of the files' names. Weights of format version 1 were validated on this draw."""
    keys = [_hashed(seed, os.path.basename(path)) for path in split.paths]
    order = np.array(sorted(range(len(split)), key=keys.__getitem__))
    with_objects = np.isin(order, split.owners[split.kinds == Kind.OBJECT])
    held = np.zeros(len(split), bool)
    # Images with and without objects are drawn apart, so that both parts have objects if two images do.
    groups = (order[with_objects], order[~with_objects]) if with_objects.sum() > 1 else (order[~with_objects],)
    for group in groups:
        held[group[: round(len(group) * SHARE)]] = True
    held[groups[0][0]] = True
    return held


def cut_in_two(split: Split) -> tuple[Split, Split] | None:
    """A split's one image as two windows, the second with a fifth of the objects. None if it is too small for that."""
    shape, objects = split.shapes[0], split.kinds == Kind.OBJECT
    axis = int(shape[0] > shape[1])
    length, centres = int(shape[1 - axis]), split.boxes[:, axis::2].mean(axis=1)
    if objects.sum() < _LEAST_OBJECTS:
        return None
    cut = int(np.quantile(centres[objects], 0.8))
    if not _LEAST_SIDE <= cut <= length - _LEAST_SIDE:
        return None
    parts = []
    for start, end in ((0, cut), (cut, length)):
        rows = np.flatnonzero((split.boxes[:, axis + 2] >= start) & (split.boxes[:, axis] < end))
        own = (centres[rows] >= start) & (centres[rows] < end)  # the other part's objects reach in as regions
        shift, sides = np.eye(2, dtype=np.int64)[axis] * start, shape[::-1].copy()
        sides[axis] = end - start
        part = replace(
            split,
            windows=np.array([[*(shift + (split.window(0) or (0, 0))[:2]), *sides]]),
            shapes=sides[None, ::-1],
            offsets=np.array([0, len(rows)]),
            boxes=np.clip(split.boxes[rows] - np.tile(shift, 2), 0, np.tile(sides, 2)),
            labels=np.where(own, split.labels[rows], NO_CLASS),
            kinds=np.where(own, split.kinds[rows], Kind.REGION).astype(np.uint8),
            areas=split.areas[rows],
            polygons=split.polygons and split.polygons.take(rows).shifted(-shift),
            angles=None if split.angles is None else split.angles[rows],
        )
        parts.append(part)
    return parts[0], parts[1]


def _hashed(seed: int, name: str) -> bytes:
    return hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest()


def _groupings(split: Split) -> Iterator[tuple[str, Sequence[str], float]]:
    """Words for a way of grouping, each image's group, and the largest share that a group may be."""
    folders = [path.rpartition(os.sep)[0] for path in split.paths]
    start = len(common_folder(set(folders)))
    folders = [folder[start:].replace(os.sep, "/") for folder in folders]
    names = [_COPY_MARKS.sub("", stem(path)) for path in split.paths]
    if split.groups is not None:
        stated = zip(split.groups.astype(str).tolist(), folders, names, strict=True)
        groups = [(folder if os.sep in group else group) or name for group, folder, name in stated]
        yield "as whole sequences or places", groups, _LARGEST_FLIGHT
    flights = all(map(_FLIGHT_FOLDER.search, set(folders)))
    yield "as whole folders", folders, _LARGEST_FLIGHT if flights else _LARGEST_FOLDER
    starts = [[number.start() for number in _NUMBER.finditer(name)] or [len(name)] for name in names]
    for place in range(min(max(map(len, starts)), 8)):
        prefixes = [name[: each[min(place, len(each) - 1)]] for name, each in zip(names, starts, strict=True)]
        yield "as whole flights or scenes, by their names", prefixes, _LARGEST_FLIGHT
    if (positions := _positions(split)) is not None:
        yield "as whole places, by their positions", _sites(positions), _LARGEST_FLIGHT
        yield "as a block of ground, by their positions", _blocks(positions), _LARGEST_FOLDER
    if len(split) >= _LEAST_FOR_RUNS:
        for count in (10, 50):
            yield "in runs of consecutive images", _runs(folders, names, starts, count), _LARGEST_FOLDER
    yield "at random, with their copies", [f"{a}/{b}" for a, b in zip(folders, names, strict=True)], _LARGEST_FLIGHT


def _draw(
    groups: Sequence[str], owners: np.ndarray, labels: np.ndarray, largest: float, seed: int
) -> np.ndarray | None:
    """Whole groups that come near a tenth, if training keeps half of each class and validation sees most classes."""
    places = {name: place for place, name in enumerate(sorted(set(groups), key=lambda name: _hashed(seed, name)))}
    if not _LEAST_GROUPS <= len(places) <= len(groups) * 0.75:
        return None
    of_image = np.array([places[name] for name in groups])
    sizes, target = np.bincount(of_image), SHARE * len(groups)
    order = np.argsort(of_image[owners], kind="stable")
    rows = np.searchsorted(of_image[owners][order], np.arange(len(sizes) + 1))
    totals = np.bincount(labels, minlength=1)
    taken, held, count = np.zeros_like(totals), np.zeros(len(sizes), bool), 0
    for last_resort in (False, True):
        for group in np.argsort(sizes, kind="stable") if last_resort else range(len(sizes)):
            room = largest * len(groups) - count if last_resort else 2 * (target - count) - 1e-9
            if not held[group] and sizes[group] <= room and count < target / (1 + last_resort):
                own = np.bincount(labels[order[rows[group] : rows[group + 1]]], minlength=len(totals))
                if (2 * (taken + own) <= totals).all():
                    taken, held[group], count = taken + own, True, count + sizes[group]
    common = totals >= _COMMON_CLASS
    return (
        held[of_image]
        if 2 * count >= target and taken.any() and 2 * np.sum(taken[common] > 0) >= common.sum()
        else None
    )


def _runs(folders: Sequence[str], names: Sequence[str], starts: Sequence[list[int]], count: int) -> list[str]:
    """Each sequence of numbered names, cut into `count` runs."""
    sequences: dict[str, set[str]] = defaultdict(set)
    keys = [f"{folder}/{name[: each[0]]}" for folder, name, each in zip(folders, names, starts, strict=True)]
    for key, name in zip(keys, names, strict=True):
        sequences[key].add(name)
    runs = {
        (key, name): f"{key}/{place * count // len(members)}"
        for key, members in sequences.items()
        for place, name in enumerate(
            sorted(members, key=lambda name: _NUMBER.sub(lambda number: number[0].zfill(20), name) + name)
        )
    }
    return [runs[pair] for pair in zip(keys, names, strict=True)]


def _positions(split: Split) -> np.ndarray | None:
    """float64 `(I, 2)`: metres east and north, if every image tells where it was taken."""
    if split.windows is not None or len(split) < _LEAST_GROUPS:
        return None
    for paths in (split.paths[:: len(split) // 3], split.paths):  # most data has none, which a few files show
        values = measure_files("positions", paths, _position, "Reading positions")[0]
        known = (values > 1).all(axis=1)
        if known.mean() < (0.9 if paths is split.paths else 0.5):
            return None
    # A photo without a fix goes with the one before it.
    values = values[np.maximum.accumulate(np.where(known, np.arange(len(values)), known.argmax()))]
    degrees = values / 1e7 - 360
    return degrees * _METRES_PER_DEGREE * (math.cos(math.radians(np.median(degrees[:, 1]))), 1)


def _position(path: str) -> tuple[int, int]:
    """Longitude and latitude, plus 360, in units of 1e-7 degrees."""
    from sora_det.media.camera import read_camera
    from sora_det.media.pixels import describe

    if path.lower().endswith((".jpg", ".jpeg")) or not (source := describe(path)).georeference:
        camera = read_camera(path)
        place = (camera.position.longitude, camera.position.latitude) if camera and camera.position else None
    else:
        from sora_det.media.georeference import WGS84

        place = tuple(source.georeference.to_ground(np.array(source.shape[::-1]) / 2, WGS84))
    if place is None or not np.isfinite(place).all():
        return _NOWHERE
    return round((place[0] + 360) * 1e7), round((place[1] + 360) * 1e7)


def _sites(positions: np.ndarray) -> list[str]:
    """Places that a gap parts from all others, from west to east or from south to north."""
    sites = np.zeros(len(positions), np.int64)
    for axis in (0, 1, 0, 1):
        order = np.lexsort((positions[:, axis], sites))
        apart = (np.diff(sites[order]) != 0) | (np.diff(positions[order, axis]) > _SITE_GAP)
        sites[order] = np.concatenate([[0], np.cumsum(apart)])
    return list(map(str, sites.tolist()))


def _blocks(positions: np.ndarray) -> list[str]:
    """Ten blocks with as many images each: five along the longer side, each in two halves."""
    along = int(np.ptp(positions, axis=0).argmax())
    blocks = np.empty(len(positions), object)
    if np.ptp(positions[:, along]) < 1:  # a hovering drone, or a position that was never updated
        return [""] * len(positions)
    for strip, members in enumerate(np.array_split(np.argsort(positions[:, along], kind="stable"), 5)):
        across = members[np.argsort(positions[members, 1 - along], kind="stable")]
        for half, part in enumerate(np.array_split(across, 2)):
            blocks[part] = f"{strip}/{half}"
    return blocks.tolist()
