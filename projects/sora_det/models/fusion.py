"""Reparameterization: the same function with fewer layers, for inference."""

from __future__ import annotations

import copy
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_weights

from sora_det.models.backbones.pretrained import TimmBackbone
from sora_det.models.layers import Conv, Rep

M = TypeVar("M", bound=nn.Module)


def fuse(model: M, *, in_place: bool = False) -> M:
    """A copy of any model in eval mode, with batch norms folded, parallel branches merged and training parts gone.

    Fusing twice changes nothing. Besides our own layers it knows timm's networks, mmcv's ConvModule, ResNet's
    blocks and MMYOLO's RepVGGBlock.
    """
    with torch.no_grad():
        return _fuse((model if in_place else copy.deepcopy(model)).eval()).eval().requires_grad_(False)  # type: ignore[return-value]


def _fuse(module: nn.Module) -> nn.Module:
    for method in ("drop_training_parts", "switch_to_deploy"):
        if hasattr(module, method):
            getattr(module, method)()
    for name, child in module.named_children():
        is_timm = isinstance(module, TimmBackbone) and name == "pretrained"
        setattr(module, name, _fuse_by_trial(child, module) if is_timm else _fuse(child))
    for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
        if _can_fold(conv, norm) and _feeds(module, conv_name, norm_name):
            setattr(module, norm_name, _fold(conv, norm))
    return _merge(module) if isinstance(module, Rep) else module


def _can_fold(conv: nn.Module, norm: nn.Module) -> bool:
    """Subclasses may compute anything. timm's that are named here only pad otherwise, or add an activation."""
    return (
        type(conv).__name__ in ("Conv2d", "Conv2dSame")
        and isinstance(conv, nn.Conv2d)
        and type(norm).__name__ in ("BatchNorm2d", "BatchNormAct2d")
        and getattr(norm, "running_var", None) is not None
    )


def _fold(conv: Any, norm: Any) -> nn.Module:
    """Put a norm into the convolution before it, and return what is left of the norm."""
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    return getattr(norm, "act", nn.Identity())


def _fuse_by_trial(part: nn.Module, backbone: Any) -> nn.Module:
    """timm's layers have no common names or order, so a trial pass shows which norm reads which convolution.

    If the folded copy then gives other maps, as when something else reads a convolution too, `part` stays as it is.
    """
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in part.modules()):
        return part
    stem, side = next(layer for layer in part.modules() if isinstance(layer, nn.Conv2d)), backbone.window or 64
    if stem.weight.is_meta:
        return part
    image = torch.randn(1, stem.in_channels, side, side, generator=torch.Generator().manual_seed(0)).to(stem.weight)
    folded = copy.deepcopy(part)
    names = {layer: name for name, layer in folded.named_modules()}
    outputs: list[tuple[Tensor, nn.Module]] = []
    pairs: list[tuple[nn.Module, nn.Module]] = []

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            outputs.append((output, layer))
        else:
            pairs.extend((conv, layer) for made, conv in outputs if made is inputs[0] and _can_fold(conv, layer))

    hooks = [layer.register_forward_hook(note) for layer in names if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
    expected = folded(image)
    for hook in hooks:
        hook.remove()
    for conv, norm in dict.fromkeys(pairs):
        folded.set_submodule(names[norm], _fold(conv, norm))
    maps = folded(image)
    alike = len(maps) == len(expected) and all(
        (after - before).norm() <= 1e-3 * before.norm() for before, after in zip(expected, maps, strict=True)
    )
    return folded if alike else part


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
