"""Knowing the images that trained a model again, after they were moved, renamed or mixed with others.

An image is known by its bytes, since cameras reuse names. `ModelSpec.trained_on` holds a JSON object: `images` is
base64 of one 6-byte key per whole image, and `windows` base64 of little-endian records of a key, padded to 8 bytes,
and an int32 left, top, width and height. A key is the start of `file_digest`.
"""

from __future__ import annotations

import hashlib
import os

import msgspec
import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.reading import open_file, unreadable
from sora_det.datasets.annotations import Split
from sora_det.datasets.image_checks import measure_files
from sora_det.geometry.boxes import from_xywh, intersection

_KEY_BYTES = 6
_PIECES, _PIECE_BYTES = 64, 1 << 14
_WINDOW = np.dtype([("key", "<u8"), ("window", "<i4", 4)])
_SHARED_AREA = 0.1
"""The share of a window that training windows may cover before it counts as trained on."""


class _Packed(msgspec.Struct):
    images: bytes = b""
    windows: bytes = b""


def pack_images(split: Split, earlier: str | None = None) -> str:
    """The record of a split's images; with those of `earlier`, the record of the weights that a run starts from."""
    keys, windows = _unpack(earlier)
    if split.windows is None:
        keys = np.concatenate([keys, image_keys(split)])
    else:
        own = np.zeros(len(split), _WINDOW)
        own["key"], own["window"] = image_keys(split), split.windows
        windows = np.unique(np.concatenate([windows, own]))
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
        window = np.array(split.window(index) or (0, 0, *split.shapes[index, ::-1]), np.float64)
        others = windows["window"][windows["key"] == keys[index]].astype(np.float64)
        trained[index] = intersection(from_xywh(window), from_xywh(others)).sum() > _SHARED_AREA * window[2:].prod()
    return trained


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
