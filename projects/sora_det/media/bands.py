"""What a source's bands are called, and which of them serve the bands that a network needs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sora_det.common.errors import UserError

RGB = ("red", "green", "blue")
GREY, NIR, ALPHA = "grey", "nir", "alpha"

Bands = Sequence[str | int]
"""Bands by name, or by number from 1."""

# In order: "near infra red" and "red edge" are not red, nor "coastal blue" blue.
_NAMES = {
    "thermal": r"\b(thermal|lwir|tir)\b",
    "swir": r"\b(swir|short ?wave)\b",
    NIR: r"\b(nir|ir|infra ?red|nearinfrared|nearir)\b|^(n|b ?08)$",
    "red edge": r"\bred ?edge\b|^re$",
    "coastal": r"\bcoastal\b",
    "red": r"\bred\b|^(r|b ?04)$",
    "green": r"\bgreen\b|^(g|b ?03)$",
    "blue": r"\bblue\b|^(b|b ?02)$",
    ALPHA: r"^alpha$",
}
_NUMBERED = re.compile(r"(?:band ?)?([0-9]{1,9})")


def known_name(description: str | None) -> str | None:
    """The band that a description such as "Near-Infrared", "Red (668 nm)" or Sentinel-2's "B04" means."""
    words = " ".join(re.findall(r"[a-z]+|[0-9]+", (description or "")[:200].lower()))
    return next((name for name, pattern in _NAMES.items() if re.search(pattern, words)), None)


def name_bands(descriptions: Sequence[str | None], colours: Sequence[str | None]) -> tuple[str, ...]:
    """A name for each band, from its description, else its colour interpretation, else its place.

    Writers mark the first bands as red, green and blue unasked, so descriptions that name any colour overrule them.
    """
    names = [known_name(description) for description in descriptions]
    marks = [known_name(colour) for colour in colours]
    if set(names) & set(RGB):
        marks = [None if mark in RGB else mark for mark in marks]
    names = [name or mark for name, mark in zip(names, marks, strict=True)]
    data = [place for place, name in enumerate(names) if name != ALPHA]
    if len(data) <= 1:
        only = data[0] if data else 0
        names[only] = GREY if names[only] in (None, ALPHA) else names[only]
    if len(data) >= 3 and not set(names) & set(RGB) and not any(names[place] for place in data[:3]):
        for place, name in zip(data, RGB, strict=False):
            names[place] = name
    if len(data) == 4 and names[data[3]] is None and set(RGB) <= set(names):
        names[data[3]] = NIR
    first = {name: place for place, name in reversed(list(enumerate(names)))}
    return tuple(
        name if name and (name == ALPHA or first[name] == place) else f"band {place + 1}"
        for place, name in enumerate(names)
    )


def is_alpha(values: np.ndarray) -> bool:
    """Whether a band that is marked alpha is one: mostly opaque where it is not clear. GDAL marks infrared so too."""
    shown = values[values > 0]
    return not shown.size or bool((shown == shown.max()).mean() >= 0.5)


def choose_bands(path: str | Path, names: Sequence[str], wanted: Bands) -> list[int]:
    """The places, from 0, of the `wanted` bands among a source's `names`.

    A grey source serves as red, green and blue. For one grey band of a colour source, these three are given, and
    the caller mixes them.
    """
    places = [_place(names, band) for band in wanted]
    if None not in places:
        return [place for place in places if place is not None]
    data = [place for place, name in enumerate(names) if name != ALPHA]
    if set(wanted) <= set(RGB) and (len(data) == 1 or [names[place] for place in data] == ["band 1", "band 2"]):
        return data[:1] * len(wanted)
    if len(wanted) == len(data) == 1 and isinstance(wanted[0], str) and GREY in (wanted[0], names[data[0]]):
        return data
    if tuple(wanted) == (GREY,) and set(RGB) <= set(names):
        return [names.index(colour) for colour in RGB]
    missing = [band for band, place in zip(wanted, places, strict=True) if place is None]
    has = f"{path}: has bands 1 to {len(names)} ({', '.join(names[:20])}{', ...' * (len(names) > 20)})"
    if any(isinstance(band, int) for band in missing):
        raise UserError(f"{has}, and --bands is {','.join(map(str, wanted))}. Name bands that it has.")
    raise UserError(
        f"{has}, and no {' or '.join(map(str, missing))}. Needed are {', '.join(map(str, wanted))}. Give a source "
        "with those bands, or if this one has them under other names, give their numbers with --bands."
    )


def bands_for(needed: Sequence[str], chosen: Bands | None) -> tuple[str | int, ...]:
    """The bands to read for a network that needs `needed`, if the user has `chosen` some. One serves as grey RGB."""
    if chosen is None:
        return tuple(needed)
    if len(chosen) == len(needed) or (len(chosen) == 1 and tuple(needed) == RGB):
        return tuple(chosen) * (len(needed) // len(chosen))
    raise UserError(
        f"--bands is {','.join(map(str, chosen))}, and the weights take {len(needed)}: {', '.join(needed)}. "
        f"Name a band for each{', or one for grey' if tuple(needed) == RGB else ''}."
    )


def _place(names: Sequence[str], band: str | int) -> int | None:
    if isinstance(band, str):
        if not (numbered := _NUMBERED.fullmatch(band.lower())):
            name = band if band in names else known_name(band)
            return names.index(name) if name in names else None
        band = int(numbered[1])
        if 1 <= band <= len(names) and names[band - 1] == ALPHA:
            return None
    return band - 1 if 1 <= band <= len(names) else None
