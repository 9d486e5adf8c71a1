"""Complete IoU (Zheng et al., 2020) of matched boxes.

torchvision's version indexes with a mask, which reads a size back from the device and so cannot be captured.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

EPS = 1e-7


def ciou(a: Tensor, b: Tensor) -> Tensor:
    """IoU less penalties for the distance between centres and for unlike aspect ratios; `(..., 4)` xyxy to `(...)`."""
    ax1, ay1, ax2, ay2 = a.unbind(-1)
    bx1, by1, bx2, by2 = b.unbind(-1)
    a_width, a_height, b_width, b_height = ax2 - ax1, ay2 - ay1, bx2 - bx1, by2 - by1
    shared_width = torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)
    shared_height = torch.minimum(ay2, by2) - torch.maximum(ay1, by1)
    shared = shared_width.clamp(min=0) * shared_height.clamp(min=0)
    iou = shared / (a_width * a_height + b_width * b_height - shared + EPS)
    diagonal = (a_width + b_width - shared_width).square() + (a_height + b_height - shared_height).square() + EPS
    distance = ((ax1 + ax2 - bx1 - bx2).square() + (ay1 + ay2 - by1 - by2).square()) / 4
    aspect = (torch.atan(b_width / (b_height + EPS)) - torch.atan(a_width / (a_height + EPS))).square() * 4 / math.pi**2
    return iou - distance / diagonal - aspect * (aspect / (1 - iou + aspect + EPS)).detach()
