"""Taking a head's weights from upright boxes to oriented ones, and back."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from sora_det.geometry.decoding import ANGLE_OUTPUTS

_LAST_BOX_LAYER = re.compile(r"(auxiliary_)?head\.box\.\d+\.2\.(weight|bias)")


def fit_angle_outputs(state: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state`, with the angle outputs dropped or added as `wanted` has them. New ones are 0, which is angle 0."""
    fitted = dict(state)
    for name, value in state.items():
        if _LAST_BOX_LAYER.fullmatch(name) and name in wanted and value.ndim:
            missing = len(wanted[name]) - len(value)
            if missing == ANGLE_OUTPUTS:
                fitted[name] = torch.cat([value, value.new_zeros(missing, *value.shape[1:])])
            elif missing == -ANGLE_OUTPUTS:
                fitted[name] = value[:missing]
    return fitted
