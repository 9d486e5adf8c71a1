"""A split's images and their labels at the scale of training, whole or by window."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sora_det.datasets.angles import round_classes
from sora_det.datasets.annotations import Split
from sora_det.datasets.augment import Sample
from sora_det.datasets.image_cache import ImageCache
from sora_det.datasets.rotation import move_oriented
from sora_det.datasets.scale import image_zooms, measure_scale
from sora_det.geometry import oriented
from sora_det.geometry.training_scale import Scale


class TrainingImages:
    """Args:

        scale: by default that at which a typical image has a long side of `size`.
        detail: the pixels to keep per input pixel, for augmentation that zooms in.
        cache: makes the `ImageCache` from the split and each image's factor.

    Attributes:
        zooms: `(I,)`, input pixels per pixel of each image.
        point_side: in input pixels, of the box that stands for a point; None if the objects are boxes.
        round_classes: bool `(C,)`, the classes whose boxes rotation leaves upright; None unless the split is oriented.
        label_sets: `(I,)`, equal for images that were labelled for the same classes. Only those share a sample.
    """

    def __init__(
        self,
        split: Split,
        size: int,
        scale: Scale | None = None,
        detail: float = 1,
        cache: Callable[[Split, np.ndarray], ImageCache] = ImageCache,
    ) -> None:
        self.split, self.scale = split, scale or measure_scale(split, size)
        self.zooms = image_zooms(split, size, self.scale)
        self.cache = cache(split, np.minimum(self.zooms * detail, 1))
        self.point_side = None
        if split.geometry == "point":
            self.point_side = max(self.scale.object_sides or measure_scale(split, size, self.scale.zoom).object_sides)
        self.round_classes = round_classes(split) if split.geometry == "oriented" else None
        self.label_sets = np.zeros(len(split), np.int64)
        if split.known is not None:
            self.label_sets = np.unique(split.known, axis=0, return_inverse=True)[1].ravel()

    def known(self, index: int) -> np.ndarray | None:
        return None if self.split.known is None else self.split.known[index]

    def load(self, index: int, region: np.ndarray | None = None) -> tuple[Sample, np.ndarray]:
        """The pixels that cover a region of an image, with the labels there; and the region that they do cover.

        A region's rows are its two corners, in the image's own pixels.
        """
        image, covered = self.cache.read(index, region)
        factors = np.tile(image.shape[1::-1] / (covered[1] - covered[0]), 2).astype(np.float32)
        origin = np.tile(covered[0], 2).astype(np.float32)

        def near(boxes: np.ndarray) -> np.ndarray:
            return ((boxes[:, 2:] >= covered[0]) & (boxes[:, :2] <= covered[1])).all(1)

        if self.split.geometry == "oriented":
            boxes, labels = self.split.oriented_objects(index)
            shown = near(oriented.bounds(boxes))
            matrix = np.column_stack([np.diag(factors[:2]), -(origin * factors)[:2]])
            boxes = move_oriented(boxes[shown], matrix).astype(np.float32)
        else:
            boxes, labels = self.split.objects(index)
            shown = near(boxes)
            boxes = (boxes[shown] - origin) * factors
        ignored = self.split.ignored(index)
        return Sample(image, boxes, labels[shown], (ignored[near(ignored)] - origin) * factors), covered
