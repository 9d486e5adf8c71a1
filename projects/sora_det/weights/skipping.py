"""What a weights file says of its gate, the small network that finds the ground worth searching."""

from __future__ import annotations

from typing import Annotated

import msgspec

GATE_PREFIX = "gate."
"""Begins the names of the gate's tensors in a weights file."""

CELL = 8
"""The gate gives a logit for each square of this side."""

Count = Annotated[int, msgspec.Meta(ge=0)]


class Skipping(msgspec.Struct, frozen=True):
    """A gate's threshold, and what skipping did on validation.

    Attributes:
        threshold: the logit above which a cell is open.
        enabled: whether skipping is on by default.
        reason: why it is not; empty if it is.
        found: the labelled objects that the dense pass found.
        lost: how many of them skipping did not find.
        isolated, isolated_lost: the same for objects with no other near them.
        score_loss: how far the protocol's main score fell, in points.
        skipped: the share of the network's input that was skipped.
    """

    threshold: Annotated[float, msgspec.Meta(ge=-1e4, le=1e4)]
    enabled: bool = False
    reason: str = ""
    found: Count = 0
    lost: Count = 0
    isolated: Count = 0
    isolated_lost: Count = 0
    score_loss: float = 0
    skipped: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0
