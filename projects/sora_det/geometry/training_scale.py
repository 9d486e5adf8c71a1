"""The scale of training, which `datasets` measures, weights store, and `inference` follows."""

from __future__ import annotations

from typing import Annotated

import msgspec

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


class Scale(msgspec.Struct, frozen=True):
    """The sizes at which training showed objects to the network.

    Attributes:
        frames: True if the images were camera frames, each resized to a long side of `Preprocessing.size`. False if
            they were chips or rasters, whose size says nothing.
        zoom: input pixels per pixel of a typical training image.
        gsd: metres per input pixel, where the data tells.
        object_sides: each class's median root of area, in input pixels; 0 for a class without objects.
    """

    frames: bool
    zoom: Positive
    gsd: Positive | None = None
    object_sides: tuple[Annotated[float, msgspec.Meta(ge=0, le=1e9)], ...] = ()
