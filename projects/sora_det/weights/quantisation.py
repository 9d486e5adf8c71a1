"""What a weights file says of running in INT8."""

from __future__ import annotations

from typing import Annotated

import msgspec

INT8_PREFIX = "int8."
"""Begins the names of the calibration's tensors in a weights file."""

Count = Annotated[int, msgspec.Meta(ge=0)]
Points = Annotated[float, msgspec.Meta(ge=-100, le=100)]


class Quantisation(msgspec.Struct, frozen=True):
    """What INT8 did on validation.

    Attributes:
        enabled: whether a CPU runs INT8 by default.
        reason: why it does not; empty if it does.
        metric: the name of the protocol's main score, such as "AP".
        score: that score in float32, in percent.
        score_loss: how far it fell in INT8, in points.
        images, objects: how much of the validation split was scored.
    """

    enabled: bool = False
    reason: Annotated[str, msgspec.Meta(max_length=300)] = ""
    metric: Annotated[str, msgspec.Meta(max_length=20)] = "AP"
    score: Points = 0
    score_loss: Points = 0
    images: Count = 0
    objects: Count = 0

    @property
    def finding(self) -> str:
        """Why INT8 is on or off by default, as a clause."""
        change = f"{'lost' if self.score_loss > 0 else 'gained'} {abs(self.score_loss):.2f} {self.metric}"
        return self.reason or f"INT8 {change} on {self.objects:,} validation objects"
