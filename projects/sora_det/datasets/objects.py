"""A split's objects in columns, for whatever looks at all of them at once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sora_det.datasets.annotations import Kind, Split


@dataclass(frozen=True, eq=False)
class Objects:
    """The N objects of a split that training uses.

    Attributes:
        images: int64 `(N,)`, indices into the split.
        labels: int64 `(N,)`.
        boxes: float64 `(N, 4)`, xyxy, clipped.
        long_sides: int64 `(N,)`, the long side of each one's image.
        oriented: float64 `(N, 5)`, not clipped, with the long side as width; None unless the split is oriented.
    """

    images: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray
    long_sides: np.ndarray
    oriented: np.ndarray | None = None

    @classmethod
    def of(cls, split: Split) -> Objects:
        keep = (split.kinds == Kind.OBJECT) & ~split.flaws()[0]
        images = split.owners[keep]
        oriented = split.oriented_boxes()[keep] if split.geometry == "oriented" else None
        return cls(images, split.labels[keep], split.clipped_boxes()[keep], split.shapes.max(axis=1)[images], oriented)

    @property
    def sides(self) -> np.ndarray:
        """`(N, 2)`: widths and heights in the images' own pixels."""
        return self.boxes[:, 2:] - self.boxes[:, :2] if self.oriented is None else self.oriented[:, 2:4]

    def short_sides(self, size: int | None = None) -> np.ndarray:
        """In pixels, once each image's long side is `size`; by default in the images' own."""
        sides = self.sides.min(1)
        return sides if size is None else sides * size / self.long_sides
