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
    """

    images: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray
    long_sides: np.ndarray

    @classmethod
    def of(cls, split: Split) -> Objects:
        keep = (split.kinds == Kind.OBJECT) & ~split.flaws()[0]
        images = split.owners[keep]
        return cls(images, split.labels[keep], split.clipped_boxes()[keep], split.shapes.max(axis=1)[images])

    def short_sides(self, size: int | None = None) -> np.ndarray:
        """In pixels, once each image's long side is `size`; by default in the images' own."""
        sides = np.minimum(self.boxes[:, 2] - self.boxes[:, 0], self.boxes[:, 3] - self.boxes[:, 1])
        return sides if size is None else sides * size / self.long_sides
