"""VisDrone's rule for ignored regions: a box that lies half or more inside them is left out before matching.

The official toolkit paints the regions into a mask of the image's size. Summing over the grid that the regions' own
edges make gives the same pixel counts, at a cost that does not depend on the image's size.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from sora_det.evaluation.columns import Rows, run_starts

_MOST_ROWS = 256  # of one grid


def outside_regions(rows: Rows, regions: Rows, shapes: np.ndarray) -> np.ndarray:
    """A mask of the rows to keep. Both sets are sorted by image; `shapes` is `(I, 2)`, height and width."""
    keep = np.ones(len(rows), bool)
    if not len(regions):
        return keep
    limits = shapes[:, ::-1].T
    corners, sides = _whole_pixels(regions)
    # The toolkit counts pixels from 1 and includes both ends, so a region starts one pixel early.
    marked = np.stack([corners - 1, corners + sides]).clip(max=limits[:, regions.images])
    corners, sides = _whole_pixels(rows)
    spans = np.stack([corners, corners + sides]).clip(max=limits[:, rows.images])
    halves = sides[0] * sides[1] / 2

    images = regions.images[run_starts(regions.images)]
    bounds = [np.searchsorted(each.images, images, side) for each in (rows, regions) for side in ("left", "right")]
    for start, stop, first, last in zip(*bounds, strict=True):
        keep[start:stop] = _covered(spans[..., start:stop], marked[..., first:last]) < halves[start:stop]
    return keep


def _whole_pixels(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """`(2, N)` top left corners and sides, at least 1, with halves rounded up as MATLAB does."""
    return np.maximum(np.floor(rows.boxes[:, :2].T + 0.5), 1), np.maximum(np.floor(rows.sides + 0.5), 1)


def _covered(spans: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """The area of each box inside the union of the marked ones. Both are `(2, 2, N)`: near or far corner, x or y."""
    xs, ys = np.unique(marked[:, 0]), np.unique(marked[:, 1])
    if len(ys) > _MOST_ROWS:  # in strips, so that memory does not grow with the square of the regions
        total = np.zeros(spans.shape[-1])
        for top, bottom in pairwise([*ys[: -1 : _MOST_ROWS - 1], ys[-1]]):
            near, crossing = (np.flatnonzero((each[0, 1] < bottom) & (each[1, 1] > top)) for each in (spans, marked))
            if len(crossing):
                strip = marked[..., crossing].clip([[0], [top]], [[np.inf], [bottom]])
                total[near] += _covered(spans[..., near], strip)
        return total
    cells = np.zeros((len(ys), len(xs)))
    for left, right, top, bottom in zip(*xs.searchsorted(marked[:, 0]), *ys.searchsorted(marked[:, 1]), strict=True):
        cells[top:bottom, left:right] = 1
    widths, heights = np.diff(xs), np.diff(ys)[:, None]
    above, before, corner = np.zeros((3, *cells.shape))
    above[1:] = np.cumsum(cells[:-1] * heights, axis=0)
    before[:, 1:] = np.cumsum(cells[:, :-1] * widths, axis=1)
    corner[:, 1:] = np.cumsum(above[:, :-1] * widths, axis=1)

    # The marked area above and left of a point is bilinear within a cell.
    x, y = np.maximum(spans[None, :, 0], xs[0]), np.maximum(spans[:, None, 1], ys[0])
    column, row = xs.searchsorted(x, "right") - 1, ys.searchsorted(y, "right") - 1
    x, y, cell = x - xs[column], y - ys[row], row * len(xs) + column
    total = corner.take(cell) + x * above.take(cell) + y * (before.take(cell) + x * cells.take(cell))
    return total[1, 1] - total[1, 0] - total[0, 1] + total[0, 0]
