"""Running a stored gate."""

from __future__ import annotations

import numpy as np
import torch

from sora_det.geometry.resize import padded_shape
from sora_det.inference.runtimes.onednn import pack_convolutions
from sora_det.models.fusion import fuse
from sora_det.models.gate import Gate
from sora_det.weights.files import Weights, check_fit
from sora_det.weights.skipping import GATE_PREFIX


class GateRunner:
    """The gate of these weights, in float32 on the CPU."""

    def __init__(self, weights: Weights) -> None:
        with torch.device("meta"):
            gate = Gate(len(weights.spec.preprocessing.bands))
        state = {name: value for name, value in weights.extras.items() if name.startswith(GATE_PREFIX)}
        expected = gate.state_dict(prefix=GATE_PREFIX)
        check_fit(weights.path, state, expected)
        state = {
            name.removeprefix(GATE_PREFIX): state[name].to(like.dtype, copy=True) for name, like in expected.items()
        }
        gate.load_state_dict(state, assign=True)
        self._gate = fuse(gate, in_place=True).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        pack_convolutions(self._gate)

    @torch.inference_mode()
    def __call__(self, image: np.ndarray) -> np.ndarray:
        """A logit for each cell of a uint8 `(H, W, bands)` input, once padded. Grey padding would open its edge."""
        height, width = padded_shape(image.shape[:2])
        image = np.pad(image, [(0, height - image.shape[0]), (0, width - image.shape[1]), (0, 0)], "symmetric")
        with torch.autocast("cpu", enabled=False):
            return self._gate(torch.from_numpy(image)[None].permute(0, 3, 1, 2))[0].numpy()
