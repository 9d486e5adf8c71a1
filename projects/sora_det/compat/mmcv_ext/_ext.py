"""Installed as `mmcv._ext`: stands in for the compiled operators that mmcv-lite lacks.

`import mmdet.models` only needs their names to exist. NMS comes from torchvision; any other operator says
what is missing when it is called. A compiled `_ext` beside this file takes priority over it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from torch import Tensor


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    from torchvision.ops import nms as suppress

    boxes = boxes.float()
    return suppress(boxes + boxes.new_tensor([0, 0, offset, offset]), scores.float(), iou_threshold)


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_args: object, **_kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"The operator {name!r} needs compiled mmcv, which SORA-DET does not install. Replace mmcv-lite with "
            "mmcv 2.0.1 built for your PyTorch; for RoIAlign, set use_torchvision=True instead."
        )

    return missing
