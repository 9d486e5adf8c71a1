"""Text as coverage masks, in a font that has its letters."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_NO_LETTER = "\U0010ffff"


def line_mask(texts: Iterable[str], height: int) -> np.ndarray:
    """uint8 `(height, W)`: how much of each pixel the texts cover, set from left to right."""
    edge = np.zeros((height, 1), np.uint8)
    return np.hstack([edge, *(_text_mask(text, height) for text in texts), edge])


@lru_cache(maxsize=4096)
def _text_mask(text: str, height: int) -> np.ndarray:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    # A font for another script may have no Latin letters or digits.
    runs = [text] if _has_letters(_font_file(text), text) else re.findall("[ -~]+|[^ -~]+", text)
    return np.hstack([_set(run, _font(_font_file(run), height * 0.8), height) for run in runs])


def _set(text: str, font: ImageFont.FreeTypeFont, height: int) -> np.ndarray:
    mask = Image.new("L", (math.ceil(font.getlength(text)), height))
    ImageDraw.Draw(mask).text((0, height * 0.77), text, fill=255, font=font, anchor="ls")
    return np.asarray(mask)


@lru_cache(maxsize=64)
def _font(file: str, size: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@lru_cache(maxsize=4096)
def _font_file(text: str) -> str:
    """Matplotlib's DejaVu Sans, found without the slow import; for scripts that it lacks, a font of the system."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    bundled = str(Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf")
    if _has_letters(bundled, text):
        return bundled
    return next((file for file in _system_fonts() if _has_letters(file, text)), bundled)


@cache
def _system_fonts() -> list[str]:
    """Plain faces first. Last Resort has a placeholder for every letter, and no real one."""
    from matplotlib.font_manager import findSystemFonts

    files = (file for file in findSystemFonts() if "LastResort" not in file)
    return sorted(files, key=lambda file: ("Sans" not in file, "Regular" not in file, file))


def _has_letters(file: str, text: str) -> bool:
    return all(_has_letter(file, letter) for letter in text)


@lru_cache(maxsize=1 << 16)
def _has_letter(file: str, letter: str) -> bool:
    try:
        font = _font(file, 16)
    except OSError:  # fonts of fixed bitmaps, such as emoji, refuse this size
        return False
    return bytes(font.getmask(letter)) != bytes(font.getmask(_NO_LETTER))
