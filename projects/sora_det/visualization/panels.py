"""Captioned pictures of one shape, laid out as a sheet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sora_det.visualization.lettering import line_mask


class Panel(NamedTuple):
    """`pixels` is uint8 `(H, W, 3)`. If the caption is too long, its `name` loses its start and `detail` stays."""

    name: str
    detail: str
    pixels: np.ndarray


def sheet(rows: Sequence[Sequence[Panel | None]]) -> np.ndarray:
    """uint8 RGB: the rows of panels on white, each panel under its caption. None leaves a place empty."""
    height, width = next(panel for row in rows for panel in row if panel).pixels.shape[:2]
    line = max(16, round(max(height, width) / 32))
    gap = line // 3
    down, across = line + height + gap, width + gap
    canvas = np.full((len(rows) * down + gap, max(map(len, rows)) * across + gap, 3), 255, np.uint8)
    for row, panels in enumerate(rows):
        for column, panel in enumerate(panels):
            if panel:
                place = canvas[gap + row * down :, gap + column * across :][: line + height, :width]
                caption = _caption(panel, line, width)
                place[:line, : caption.shape[1]] = 255 - caption[..., None]
                place[line:] = panel.pixels
    return canvas


def wrapped(panels: Sequence[Panel]) -> list[Sequence[Panel]]:
    """Up to three panels stand in a row; more fill a square."""
    columns = len(panels) if len(panels) <= 3 else math.ceil(math.sqrt(len(panels)))
    return [panels[start : start + columns] for start in range(0, len(panels), columns)]


def _caption(panel: Panel, line: int, width: int) -> np.ndarray:
    mask, name = line_mask([panel.name, panel.detail], line), panel.name
    while mask.shape[1] > width and name:
        name = name[max(1, len(name) // 8) :]
        mask = line_mask([f"…{name}", panel.detail], line)
    return mask[:, :width]
