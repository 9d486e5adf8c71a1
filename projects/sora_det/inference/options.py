"""Checks of `Detector`'s options. Each returns the value in a plain type, or raises a `UserError` that names it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Integral, Real

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_SIZE
from sora_det.datasets.annotations import class_places
from sora_det.inference.tiling.grid import MIN_TILE


def whole_number(name: str, value: object, least: int, most: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise UserError(f"{name} {value!r}: is out of range. Give a whole number from {least} to {most:,}.")
    return int(value)


def checked_tile(tile: str | int) -> str | int:
    if tile is None or (isinstance(tile, str) and tile not in ("auto", "off")):
        raise UserError(f'tile {tile!r}: is unknown. Give "auto", "off" or the side of a tile in pixels.')
    return whole_number("tile", None if isinstance(tile, str) else tile, MIN_TILE, MAX_SIZE) or tile


def checked_conf(conf: float | None) -> float | None:
    if conf is not None and not (_is_number(conf) and 0 <= conf <= 1):
        raise UserError(f"conf {conf!r}: is not a score. Give a number from 0 to 1, such as 0.25.")
    return None if conf is None else float(conf)


def checked_gsd(gsd: float | None) -> float | None:
    if gsd is not None and not (_is_number(gsd) and gsd > 0):
        raise UserError(f"gsd {gsd!r}: is not a pixel's size. Give metres above 0, such as 0.05.")
    return None if gsd is None else float(gsd)


def checked_switch(name: str, value: object) -> bool | None:
    if value is not None and not isinstance(value, bool | np.bool_):
        raise UserError(f"{name} {value!r}: is not a switch. Give True, False or None.")
    return None if value is None else bool(value)


def class_mask(wanted: str | Iterable[str] | None, classes: tuple[str, ...]) -> np.ndarray:
    """bool `(C,)`: which of `classes` are named, in any letter case. None names them all."""
    if wanted is None:
        return np.ones(len(classes), bool)
    names = list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
    places = class_places([str(name) for name in names], classes)
    if not names or places.min() < 0:
        fault = f"{names[places.argmin()]!r} is not a class of these weights" if names else "the list is empty"
        raise UserError(f"classes: {fault}. Choose from {', '.join(classes)}.")
    return np.isin(np.arange(len(classes)), places)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
