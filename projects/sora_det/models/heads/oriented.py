"""The head for oriented boxes. `sora_det.geometry.decoding` says what it outputs."""

from __future__ import annotations

from sora_det.geometry.decoding import ANGLE_OUTPUTS
from sora_det.models.heads.dfl import DFLHead


class OrientedDFLHead(DFLHead):
    """`DFLHead` with three more outputs at the end of each box branch. They start at 0, which is an upright box."""

    geometry = "oriented"
    angle_outputs = ANGLE_OUTPUTS
    default_assigner, default_loss = "OrientedAssigner", "OrientedLoss"
