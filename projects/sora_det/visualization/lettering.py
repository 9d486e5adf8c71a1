"""Text as coverage masks, in a font that has its letters."""

from __future__ import annotations

from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_NO_LETTER = "\U0010ffff"


@lru_cache(maxsize=4096)
def text_mask(text: str, height: int) -> np.ndarray:
    """uint8 `(height, W)`: how much of each pixel one line of text covers. Shared between callers, so read-only."""
    text = " ".join(text.split())
    font = _font(_font_file(frozenset(letter for letter in text if not letter.isascii())), max(height * 0.8, 1))
    mask = Image.new("L", (int(font.getlength(text)) + 2, height))
    ImageDraw.Draw(mask).text((1, height * 0.77), text, fill=255, font=font, anchor="ls")
    return np.asarray(mask)


@lru_cache(maxsize=64)
def _font(file: str, size: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@cache
def _font_file(letters: frozenset[str]) -> str:
    """Matplotlib's DejaVu Sans, found without the slow import; for scripts that it lacks, a font of the system."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    bundled = str(Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf")
    if _has_letters(bundled, letters):
        return bundled
    from matplotlib.font_manager import findSystemFonts

    plain_first = sorted(findSystemFonts(), key=lambda file: ("Sans" not in file, "Regular" not in file, file))
    return next((file for file in plain_first if _has_letters(file, letters)), bundled)


def _has_letters(file: str, letters: frozenset[str]) -> bool:
    try:
        font = _font(file, 16)
    except OSError:  # fonts of fixed bitmaps, such as emoji, refuse this size
        return False
    missing = bytes(font.getmask(_NO_LETTER))
    return all(bytes(font.getmask(letter)) != missing for letter in letters)
