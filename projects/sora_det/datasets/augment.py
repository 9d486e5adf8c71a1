"""The papers' augmentation: mosaic, scale, shift, flip, MixUp and colour jitter; and rotation, for oriented boxes.

The usual mosaic pastes four images on a canvas of twice the input size and then warps it. Here the canvas is
only a frame of reference: each image is warped once, straight into its part of the output.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from sora_det.common.limits import MAX_SIZE
from sora_det.datasets.rotation import Turn, check_rotation, draw_turn, move_oriented, move_regions
from sora_det.geometry import oriented
from sora_det.geometry.boxes import area
from sora_det.geometry.resize import PAD_MULTIPLE, PAD_VALUE

MIN_SIDE = 2.0
MIN_VISIBLE = 0.1
MAX_ASPECT = 100


class Sample(NamedTuple):
    """uint8 `(H, W, bands)`; float32 `(N, 4)` boxes, int64 labels and `(M, 4)` ignored regions, in its pixels.

    Oriented boxes are `(N, 5)`, and their ignored regions upright all the same.
    `known` is bool `(C,)`, the classes that it was labelled for; None for all.
    """

    image: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray
    known: np.ndarray | None = None


class Piece(NamedTuple):
    """A sample drawn at `point * gain + offset`, and then turned, inside `window`, whose rows are its two corners."""

    part: Sample
    gain: np.ndarray
    offset: np.ndarray
    window: np.ndarray
    turn: Turn | None = None


@dataclass(frozen=True)
class Augmentation:
    """The defaults are SORA-DET's recipe.

    Attributes:
        size: the side of the square output, and the images' long side before scaling.
        mosaic: the chance of four images instead of one.
        close_mosaic: the number of final epochs without mosaic and MixUp; at most a quarter of the run.
        mixup: the chance that a mosaic is blended with a second one.
        scale: the range of the random zoom.
        translate: the largest shift, as a fraction of `size`.
        flip: the chance of a horizontal flip.
        hsv: the largest change of hue (in turns), and of saturation and value (as fractions).
        rotate: the largest rotation of an image, in degrees either way; 180 gives any angle. For oriented boxes only.
        rotate_chance: the chance that an image is rotated.
    """

    size: int = 640
    mosaic: float = 1.0
    close_mosaic: int = 10
    mixup: float = 0.0
    scale: Sequence[float] = (0.5, 1.5)
    translate: float = 0.1
    flip: float = 0.5
    hsv: Sequence[float] = (0.015, 0.7, 0.4)
    rotate: float = 0
    rotate_chance: float = 0.5

    def __post_init__(self) -> None:
        check_side("size", self.size)
        check_zoom("scale", self.scale)
        check_rotation(self.rotate, self.rotate_chance)


def check_side(name: str, side: int) -> None:
    if side % PAD_MULTIPLE or not 2 * PAD_MULTIPLE <= side <= MAX_SIZE:
        raise ValueError(f"{name} is {side}; use a multiple of {PAD_MULTIPLE} from 64 to {MAX_SIZE}")


def check_zoom(name: str, zoom: Sequence[float]) -> None:
    if len(zoom) != 2 or not 0 < zoom[0] <= zoom[1]:
        raise ValueError(f"{name} is {zoom}; give the least and the greatest zoom, above 0")


def compose(
    parts: Sequence[Sample],
    settings: Augmentation,
    rng: np.random.Generator,
    long_sides: Sequence[float] | None = None,
    point_side: float | None = None,
    round_classes: np.ndarray | None = None,
) -> Sample:
    """One image in the middle of the canvas, or four around a random point; zoomed, shifted and perhaps flipped.

    `long_sides` are the parts' on the canvas; by default `settings.size`.
    """
    size = settings.size
    meeting = rng.uniform(size / 2, 3 * size / 2, 2)
    zoom = rng.uniform(settings.scale[0], settings.scale[1]) * np.array([-1 if rng.random() < settings.flip else 1, 1])
    shift = size * (0.5 + rng.uniform(-settings.translate, settings.translate, 2)) - size * zoom

    pieces = []
    for quadrant, part in enumerate(parts):
        pixels = np.array(part.image.shape[1::-1])
        fit = (long_sides[quadrant] if long_sides else size) / pixels.max()
        extent = pixels * fit
        corner = size - extent / 2 if len(parts) == 1 else meeting - extent * [1 - quadrant % 2, 1 - quadrant // 2]
        on_canvas = np.clip([corner, corner + extent], 0, 2 * size)
        window = np.clip(np.sort(on_canvas * zoom + shift, axis=0), 0, size).round().astype(int)
        turn = draw_turn(settings.rotate, settings.rotate_chance, window.mean(0), round_classes, rng)
        pieces.append(Piece(part, fit * zoom, corner * zoom + shift, window, turn))
    return assemble(pieces, size, point_side)


def assemble(pieces: Sequence[Piece], side: int, point_side: float | None = None) -> Sample:
    """A square sample that shows the pieces, and padding elsewhere. Points become boxes of `point_side`."""
    image = np.full((side, side, pieces[0].part.image.shape[2]), PAD_VALUE, np.uint8)
    placed = [_place(image, piece, point_side) for piece in pieces if (piece.window[1] > piece.window[0]).all()]
    columns = pieces[0].part.boxes.shape[1]
    nothing = np.zeros((0, columns), np.float32), np.zeros(0, np.int64), np.zeros((0, 4), np.float32)
    return Sample(image, *map(np.concatenate, zip(nothing, *placed, strict=True)))


def _place(output: np.ndarray, piece: Piece, point_side: float | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw a piece, and return the boxes, labels and regions that show."""
    part, gain, offset, window, turn = piece
    matrix = np.column_stack([np.diag(gain), offset])
    matrix = matrix if turn is None else turn.after(matrix)
    _draw(output, part.image, matrix, window, turned=turn is not None)
    if part.boxes.shape[1] == 5:
        return _oriented_labels(piece, matrix)

    def move(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        whole = np.sort(boxes.reshape(-1, 2, 2) * gain + offset, axis=1)
        return whole.reshape(-1, 4), np.clip(whole, window[0], window[1]).reshape(-1, 4).astype(np.float32)

    whole, boxes = move(part.boxes)
    if point_side is None:
        keep = _learnable(boxes[:, 2:] - boxes[:, :2], area(whole))
    else:  # not clipped, which would move its centre
        keep = (np.abs(whole - boxes) < 0.5).all(1)
        boxes = boxes + np.array([-0.5, -0.5, 0.5, 0.5], np.float32) * np.float32(point_side)
    ignored = move(part.ignored)[1]
    return boxes[keep], part.labels[keep], ignored[area(ignored) > 0]


def _draw(output: np.ndarray, image: np.ndarray, matrix: np.ndarray, window: np.ndarray, *, turned: bool) -> None:
    """An image that is not turned fills its window, and one that is may leave corners of padding."""
    (left, top), (right, bottom) = window.tolist()
    # OpenCV counts from pixel centres, and boxes from pixel edges.
    shift = matrix[:, 2] - window[0] + (matrix[:, :2].sum(1) - 1) / 2
    border = cv2.BORDER_CONSTANT if turned else cv2.BORDER_REPLICATE
    matrix, sides = np.column_stack([matrix[:, :2], shift]), (right - left, bottom - top)
    warped = cv2.warpAffine(image, matrix, sides, borderMode=border, borderValue=(PAD_VALUE,) * 4)
    output[top:bottom, left:right] = np.atleast_3d(warped)


def _oriented_labels(piece: Piece, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A box that an edge cuts keeps its angle, and shrinks to the part that shows."""
    part, window, turn = piece.part, piece.window.ravel(), piece.turn
    boxes, ignored, frame = part.boxes.astype(np.float64), part.ignored, np.array([0, 0, *part.image.shape[1::-1]])
    whole = oriented.area(boxes) * np.abs(piece.gain.prod())
    if turn is not None:  # the part's own edges may then cross the window
        boxes, ignored = oriented.clip(boxes, frame), np.clip(ignored, 0, np.tile(frame[2:], 2))
    boxes = move_oriented(boxes, matrix)
    if turn is not None and turn.round_classes is not None:
        boxes[turn.round_classes[part.labels], 4] = 0
    boxes = oriented.clip(boxes, window).astype(np.float32)
    keep = _learnable(boxes[:, 2:4], whole)
    ignored = np.clip(move_regions(ignored, matrix), np.tile(window[:2], 2), np.tile(window[2:], 2))
    return boxes[keep], part.labels[keep], ignored[area(ignored) > 0].astype(np.float32)


def _learnable(sides: np.ndarray, whole_areas: np.ndarray) -> np.ndarray:
    """Which boxes, cut to these `(N, 2)` sides, show enough of their object."""
    short, long = np.sort(sides).T
    return (short > MIN_SIDE - 1e-3) & (long < MAX_ASPECT * short) & (short * long >= MIN_VISIBLE * whole_areas)


def mix(a: Sample, b: Sample, rng: np.random.Generator) -> Sample:
    """MixUp: a nearly even blend that has the objects of both."""
    share = rng.beta(32, 32)
    image = cv2.addWeighted(a.image, share, b.image, 1 - share, 0)
    return Sample(np.atleast_3d(image), *map(np.concatenate, zip(a[1:4], b[1:4], strict=True)))


def transpose(sample: Sample) -> Sample:
    """With flips along both axes, this gives every quarter turn."""
    swapped = [1, 0, 3, 2]
    image = np.ascontiguousarray(sample.image.swapaxes(0, 1))
    if sample.boxes.shape[1] == 5:
        boxes = move_oriented(sample.boxes, np.array([[0, 1, 0], [1, 0, 0]])).astype(np.float32)
    else:
        boxes = sample.boxes[:, swapped]
    return sample._replace(image=image, boxes=boxes, ignored=sample.ignored[:, swapped])


def jitter_colours(image: np.ndarray, limits: Sequence[float], rng: np.random.Generator) -> None:
    """Change hue, saturation and value in place, through one lookup table.

    Other than three bands have no hue. They share the change of value, and each gets a little of its own.
    """
    if not any(limits):
        return
    hue, saturation, value = rng.uniform(-1, 1, 3) * limits
    levels = np.arange(256)
    if image.shape[2] != 3:
        gains = (1 + value) * (1 + rng.uniform(-1, 1, image.shape[2]) * limits[1] / 10)
        image[...] = np.atleast_3d(
            cv2.LUT(image, (levels[:, None] * gains).clip(0, 255).round().astype(np.uint8)[None])
        )
        return
    table = np.stack([(levels + round(180 * hue)) % 180, levels * (1 + saturation), levels * (1 + value)], 1)
    hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table.clip(0, 255).round().astype(np.uint8)[None])
    cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB, dst=image)
