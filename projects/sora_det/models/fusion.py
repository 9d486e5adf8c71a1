"""Reparameterization: the same function with fewer layers, for inference."""

from __future__ import annotations

import copy
from itertools import pairwise
from typing import TypeVar

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_weights

from sora_det.models.layers import Conv, Rep

M = TypeVar("M", bound=nn.Module)


def fuse(model: M, *, in_place: bool = False) -> M:
    """A copy of any model in eval mode, with batch norms folded, parallel branches merged and training parts gone.

    Fusing twice changes nothing. Besides our own layers it knows mmcv's ConvModule, ResNet's blocks and MMYOLO's
    RepVGGBlock.
    """
    with torch.no_grad():
        return _fuse((model if in_place else copy.deepcopy(model)).eval()).eval().requires_grad_(False)  # type: ignore[return-value]


def _fuse(module: nn.Module) -> nn.Module:
    for method in ("drop_training_parts", "switch_to_deploy"):
        if hasattr(module, method):
            getattr(module, method)()
    for name, child in module.named_children():
        setattr(module, name, _fuse(child))
    for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
        if type(conv) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d) and _feeds(module, conv_name, norm_name):
            if norm.running_mean is None or norm.running_var is None:
                continue
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            setattr(module, norm_name, nn.Identity())
    return _merge(module) if isinstance(module, Rep) else module


def _feeds(parent: nn.Module, conv_name: str, norm_name: str) -> bool:
    """Whether a convolution's output goes straight into the norm that is declared next."""
    if tuple(getattr(parent, "order", ("conv", "norm")))[:2] != ("conv", "norm"):
        return False
    return isinstance(parent, nn.Sequential) or (conv_name.startswith("conv") and norm_name == f"bn{conv_name[4:]}")


def _merge(rep: Rep) -> Conv:
    """Add the small kernel into the centre of the big one. Both already hold their norms."""
    big, small = rep.big.conv, rep.small.conv
    assert big.bias is not None and small.bias is not None
    big.weight += F.pad(small.weight, [(big.kernel_size[0] - small.kernel_size[0]) // 2] * 4)
    big.bias += small.bias
    rep.big.act = True
    return rep.big
