"""Images that are read a window at a time, and what scanning one yields."""

from __future__ import annotations

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from sora_det.geometry.detections import Detections


@runtime_checkable
class WindowReader(Protocol):
    """An image that is read by window, in the weights' bands. It may also have `gsd`, its metres per pixel.

    `read` is called from one thread at a time, which need not be the caller's.
    """

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width in pixels."""

    def read(self, top: int, left: int, height: int, width: int) -> np.ndarray | None:
        """uint8 `(height, width, bands)` at full resolution; None if all is nodata. The window lies in the image."""


class Band(NamedTuple):
    """One step of `Detector.scan`.

    Attributes:
        found: finished objects, in pixels of the whole image. No other band repeats or changes them.
        done: steps finished so far. Pass it as `start` to go on after a stop, with the same options.
        total: the number of steps; the last band has `done == total`.
    """

    found: Detections
    done: int
    total: int
