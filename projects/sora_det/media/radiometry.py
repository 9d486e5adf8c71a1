"""Mapping values of any type to 8 bits, by a range that fill values, fires and glints do not move."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sora_det.common.errors import UserError

ValueRange = tuple[float, float]
"""The values that become 0 and 255; one pair for all bands, so that colours stay."""

MAX_SAMPLES = 1 << 16

_PERCENTILES = (0.5, 99.5)
_CORE = (0.15, 0.85)  # up to 15% of a band's values, at either end, can be outliers
_GAP = 0.5  # of the width so far: values beyond a nearly empty stretch this wide are outliers
_LONG_TAIL, _CUT_TAIL = 4.0, 1.0  # in widths of the core
_FILL_SHARES = (0.005, 0.95)
_FEW_LEVELS = 16


class GivenRange(tuple[float, float]):
    """A range that the user gave. Unlike one stored by training, it holds for every source, also of 8 bits."""

    __slots__ = ()


def given_range(value: Sequence[float] | str) -> GivenRange:
    """Check a user's `LOW,HIGH`."""
    try:
        low, high = map(float, value.split(",") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (math.isfinite(high - low) and low < high):
        raise UserError(f"range {value!r}: is not a range. Give the values of black and of white, such as 0,4095.")
    return GivenRange((low, high))


def sample_values(values: np.ndarray, valid: np.ndarray | None = None, count: int = MAX_SAMPLES) -> np.ndarray:
    """`(N, bands)`: about `count` of the `(H, W, bands)` pixels where `valid`; the same ones on every run."""
    places = None if valid is None else np.flatnonzero(valid)
    total = values.shape[0] * values.shape[1] if places is None else len(places)
    chosen = np.arange(total) if total <= count else np.random.default_rng(0).integers(total, size=count)
    return values[np.divmod(chosen if places is None else places[chosen], values.shape[1])]


def robust_range(samples: np.ndarray) -> ValueRange:
    """The 0.5th and 99.5th percentiles of `(N, bands)` pixels, without fill, outliers, NaN and infinities."""
    bands = [np.sort(band[np.isfinite(band)].astype(np.float64)) for band in _without_fill(samples).T]
    bands = [band for band in bands if band.size]
    if not bands:
        return 0.0, 1.0
    values = np.concatenate([_without_outliers(band) for band in bands])
    low, high = np.percentile(values, _PERCENTILES)
    if low == high:  # a flat scene: the few pixels that differ are the picture
        low, high = values.min(), values.max()
    return float(low), float(high if high > low else low + max(1, abs(low) / 2**20))


def shows_nothing(stored: ValueRange, own: ValueRange) -> bool:
    """Whether `stored` would leave a source blank whose robust range is `own`, as one in other units would be."""
    if own[1] == own[0] + 1:  # it is flat anyway
        return False
    clipped = min(stored[1], own[1]) - max(stored[0], own[0]) < (own[1] - own[0]) / 4
    return clipped or max(map(abs, own)) < (stored[1] - stored[0]) / 64


def to_uint8(values: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    """Map `value_range` linearly to 0..255; NaN is black. None leaves uint8 values as they are."""
    if value_range is None:
        return values
    low, high = value_range
    if values.dtype.kind == "u" and values.dtype.itemsize <= 2 and values.size > 4 << 8 * values.dtype.itemsize:
        return to_uint8(np.arange(1 << 8 * values.dtype.itemsize, dtype=np.float32), value_range)[values]
    scaled = values.astype(np.promote_types(values.dtype, np.float32))
    with np.errstate(over="ignore", invalid="ignore"):
        scaled -= low
        scaled *= 255 / (high - low)
    np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled)
    return np.rint(scaled, out=scaled).astype(np.uint8)


def _without_fill(samples: np.ndarray) -> np.ndarray:
    """Fill is the lowest or highest value, in every band, of many pixels.

    Where nearly all pixels have it, it is rather the plain ground of a few objects, unless no sensor would give it.
    """
    for extreme in (np.min, np.max, np.min):  # a mosaic may have two fill values, such as -9999 and 0
        finite = samples[np.isfinite(samples)]
        if not finite.size:
            break
        value = extreme(finite)
        rest = samples[(samples != value).any(axis=1)]
        share = 1 - len(rest) / len(samples)
        unreal = float(value) <= -999 or float(value) in (32767, 65535) or float(value) >= 2**31 - 1
        if share < _FILL_SHARES[0] or not rest.size:
            continue
        if unreal or (share <= _FILL_SHARES[1] and len(np.unique(rest[:: len(rest) // 4096 + 1])) > _FEW_LEVELS):
            samples = rest
    return samples


def _without_outliers(values: np.ndarray) -> np.ndarray:
    """Of sorted values, those that are reached by growing outwards from the central ones."""
    bottom, top = low, high = values[[int(share * len(values)) for share in _CORE]]
    core = values[values.searchsorted(low) : values.searchsorted(high, "right")]
    if np.count_nonzero(np.diff(core)) < 3:  # a plain ground says nothing of what lies on it
        return values
    for _ in range(32):
        margin = _GAP * (high - low)
        kept = values[values.searchsorted(low - margin) : values.searchsorted(high + margin, "right")]
        first, last = kept[[int(percent / 100 * len(kept)) for percent in _PERCENTILES]]
        if first >= low and last <= high:
            break
        low, high = min(low, first), max(high, last)
    # A fire can also fade into the scene without a gap.
    width = top - bottom
    if high > top + _LONG_TAIL * width:
        kept = kept[kept <= top + _CUT_TAIL * width]
    if low < bottom - _LONG_TAIL * width:
        kept = kept[kept >= bottom - _CUT_TAIL * width]
    return kept
