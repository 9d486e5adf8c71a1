"""Where a network's layers respond in an image, as heat maps over it."""

from __future__ import annotations

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from sora_det.common.errors import UserError
from sora_det.geometry.resize import PAD_VALUE, Shape, fitted_shape, padded_shape, resize
from sora_det.models.detectors.network import Network

_PERCENTILES = (1, 99.8)
_OPACITY = 0.75


@torch.inference_mode()
def activations(network: Network, image: np.ndarray, size: int, part: str = "neck") -> dict[int, np.ndarray]:
    """By stride, the root mean square over channels of each map that the `backbone` or `neck` hands on.

    Each is float32 `(H, W)`, in pixels of the image at long side `size`; a cell fills the pixels that it stands for.
    """
    module = next((each for name, each in network.named_modules() if name.rpartition(".")[2] == part), None)
    if module is None:
        raise UserError(f"--features {part}: this network has no {part}. Choose another part.")
    height, width = shape = fitted_shape(image.shape[:2], size)
    canvas = np.full((*padded_shape(shape), image.shape[2]), PAD_VALUE, np.uint8)
    canvas[:height, :width] = resize(image, shape)
    maps: dict[int, np.ndarray] = {}

    def keep(_: nn.Module, __: object, outputs: tuple[Tensor, ...]) -> None:
        for output in outputs:
            if isinstance(output, Tensor):  # a backbone may hand on more, for training
                stride = 1 << round(np.log2(max(canvas.shape[:2]) / max(output.shape[2:])))
                cells = output[0].float().square().mean(0).sqrt().cpu().numpy()
                maps.setdefault(stride, cells.repeat(stride, 0).repeat(stride, 1)[:height, :width])

    device = next(network.parameters()).device
    with module.register_forward_hook(keep):
        network.candidates(torch.from_numpy(canvas)[None].permute(0, 3, 1, 2).to(device), 1)
    return dict(sorted(maps.items()))


def heat_map(image: np.ndarray, activation: np.ndarray) -> np.ndarray:
    """uint8 RGB of `image`'s shape: from dark for a map's weakest cells to bright yellow for its strongest."""
    low, high = np.percentile(activation, _PERCENTILES)
    levels = np.rint(255 * np.clip((activation - low) / max(high - low, 1e-12), 0, 1)).astype(np.uint8)
    shape: Shape = image.shape[0], image.shape[1]
    heat = cv2.applyColorMap(resize(levels, shape), cv2.COLORMAP_INFERNO)[..., ::-1]
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
    return np.rint(_OPACITY * heat + (1 - _OPACITY) * grey).astype(np.uint8)
