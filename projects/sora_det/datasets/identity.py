"""Knowing the images that trained a model again, after they were moved, renamed or mixed with others.

An image is known by its bytes, since cameras reuse names. `ModelSpec.trained_on` holds a JSON object: `images` is
base64 of one 6-byte key per whole image, and `windows` base64 of little-endian records of a key, padded to 8 bytes,
and an int32 left, top, width and height. A key is the start of `file_digest`.
"""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.reading import open_file, unreadable
from sora_det.datasets.annotations import Kind, Split
from sora_det.datasets.image_checks import measure_files
from sora_det.geometry.boxes import area, clip, from_xywh, intersection

_KEY_BYTES = 6
_PIECES, _PIECE_BYTES = 64, 1 << 14
_WINDOW = np.dtype([("key", "<u8"), ("window", "<i4", 4)])
_MAX_EDGES = 256
_SHARED_AREA = 0.1
"""The share of a window that training windows may cover before it counts as trained on."""


class _Packed(msgspec.Struct):
    images: bytes = b""
    windows: bytes = b""


def pack_images(split: Split, earlier: str | None = None) -> str:
    """The record of a split's images; with those of `earlier`, the record of the weights that a run starts from."""
    keys, windows = _unpack(earlier)
    own, parts = image_keys(split), _partly_used(split)
    records = [np.array([(own[index], window) for window in _ground(split, index)], _WINDOW) for index in parts]
    keys, windows = np.concatenate([keys, np.delete(own, parts)]), np.unique(np.concatenate([windows, *records]))
    short = np.unique(keys).astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_KEY_BYTES]
    return msgspec.json.encode(_Packed(short.tobytes(), windows.tobytes())).decode()


def was_trained_on(split: Split, packed: str | None) -> np.ndarray:
    """bool `(I,)`: which of a split's images, or the ground in which of its windows, the record holds."""
    whole, windows = _unpack(packed)
    if not len(whole) and not len(windows):
        return np.zeros(len(split), bool)
    keys = image_keys(split)
    trained = np.isin(keys, whole)
    for index in np.flatnonzero(~trained & np.isin(keys, windows["key"])).tolist():
        own = from_xywh(_ground(split, index).astype(np.float64))
        others = from_xywh(windows["window"][windows["key"] == keys[index]].astype(np.float64))
        trained[index] = sum(intersection(box, others).sum() for box in own) > _SHARED_AREA * area(own).sum()
    return trained


def same_bytes(paths: Sequence[str]) -> list[list[int]]:
    """Groups of indices of equal files. Only files that share their length with another are read."""
    lengths = list(map(_length, paths))
    repeats = Counter(lengths)
    suspects = [index for index, length in enumerate(lengths) if length and repeats[length] > 1]
    digests, _ = measure_files("identity", [paths[index] for index in suspects], file_digest, "Comparing images")
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, digest in zip(suspects, digests.tolist(), strict=True):
        groups.setdefault(tuple(digest), []).append(index)
    return [group for digest, group in groups.items() if len(group) > 1 and any(digest)]


def _length(path: str) -> int:
    try:
        return os.path.getsize(path)
    except (OSError, ValueError):
        return 0


def _partly_used(split: Split) -> list[int]:
    """The images that are only part of their files. A raster's unlabelled and held-out ground is marked as regions."""
    if split.windows is not None:
        return list(range(len(split)))
    return np.unique(split.owners[split.kinds == Kind.REGION]).tolist() if split.format in ("gis", "mixed") else []


def _ground(split: Split, index: int) -> np.ndarray:
    """int64 `(R, 4)`: windows of its file that together cover an image without its regions."""
    left, top, width, height = split.window(index) or (0, 0, *split.shapes[index, ::-1].tolist())
    rows = slice(split.offsets[index], split.offsets[index + 1])
    regions = np.rint(clip(split.boxes[rows][split.kinds[rows] == Kind.REGION], width, height)).astype(np.int64)
    xs, ys = (np.unique([0, side, *regions[:, axis::2].ravel()]) for axis, side in enumerate((width, height)))
    xs, ys = (each[np.unique(np.linspace(0, len(each) - 1, _MAX_EDGES).astype(int))] for each in (xs, ys))
    used = np.pad(np.ones((len(ys) - 1, len(xs) - 1), np.int8), ((0, 0), (1, 1)))
    columns = np.searchsorted((xs[1:] + xs[:-1]) / 2, regions[:, 0::2]) + 1
    for (first, last), lines in zip(columns, np.searchsorted((ys[1:] + ys[:-1]) / 2, regions[:, 1::2]), strict=True):
        used[lines[0] : lines[1], first:last] = 0
    (lines, starts), ends = np.nonzero(np.diff(used) > 0), np.nonzero(np.diff(used) < 0)[1]
    return np.stack([left + xs[starts], top + ys[lines], xs[ends] - xs[starts], np.diff(ys)[lines]], axis=1)


def image_keys(split: Split) -> np.ndarray:
    """uint64 `(I,)`: a number for each image's file. A file that cannot be read goes by its name."""
    places = {path: place for place, path in enumerate(dict.fromkeys(split.paths))}
    digests, faults = measure_files("identity", list(places), file_digest, "Identifying images")
    for path in faults:
        digests[places[path]] = _numbers(hashlib.sha256(os.fsencode(os.path.basename(path))).digest())
    keys = digests[:, 0].view(np.uint64) & np.uint64((1 << 8 * _KEY_BYTES) - 1)
    return keys[[places[path] for path in split.paths]]


def file_digest(path: str) -> tuple[int, int]:
    """SHA-256 of a file of up to 1 MiB; of a larger one's length and 64 evenly spread pieces."""
    with open_file(path) as file:
        try:
            size = os.fstat(file.fileno()).st_size
            if size <= _PIECES * _PIECE_BYTES:
                return _numbers(hashlib.sha256(file.read()).digest())
            digest = hashlib.sha256(size.to_bytes(8, "little"))
            for piece in range(_PIECES):
                file.seek(piece * (size - _PIECE_BYTES) // (_PIECES - 1))
                digest.update(file.read(_PIECE_BYTES))
        except OSError as error:
            raise unreadable(path, error) from error
    return _numbers(digest.digest())


def _numbers(digest: bytes) -> tuple[int, int]:
    first, second = np.frombuffer(digest, "<i8")[:2].tolist()
    return first, second


def _unpack(packed: str | None) -> tuple[np.ndarray, np.ndarray]:
    try:
        record = msgspec.json.decode(packed or "{}", type=_Packed)
        short = np.frombuffer(record.images, np.uint8).reshape(-1, _KEY_BYTES)
        return np.pad(short, ((0, 0), (0, 8 - _KEY_BYTES))).view("<u8")[:, 0], np.frombuffer(record.windows, _WINDOW)
    except (ValueError, msgspec.DecodeError) as error:
        raise UserError(f"The weights' list of training images is damaged ({error}). Copy the file again.") from error
