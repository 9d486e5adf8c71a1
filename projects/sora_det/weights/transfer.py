"""Starting a network from another one's weights, wherever the two have the same block in the same place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from sora_det.common.errors import UserError
from sora_det.common.names import normalise_name
from sora_det.models.backbones.gelan import Composite, Stages
from sora_det.models.detectors.network import Network
from sora_det.models.necks.pyramid import Pyramid
from sora_det.models.size import count_parameters
from sora_det.weights.angles import fit_angle_outputs
from sora_det.weights.foreign_names import to_our_names
from sora_det.weights.tensor_files import NamedTensors, read_tensors

MIN_SHARE = 0.05
"""Any two of our networks may share a stem. Below this share of the parameters, the file is for another model."""

_GROUPS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, Stages, Composite, Pyramid)
_STEP_COUNT = "num_batches_tracked"


@dataclass(frozen=True)
class Transfer:
    """What a transfer did.

    Attributes:
        copied: each block that was copied, and its number of parameters.
        fresh: each block that keeps its initial weights, and why.
        parameters: the number in the whole network.
    """

    source: str
    copied: dict[str, int]
    fresh: dict[str, str]
    parameters: int

    @property
    def share(self) -> float:
        return sum(self.copied.values()) / self.parameters

    def __str__(self) -> str:
        return (
            f"Copied {len(self.copied)} of {len(self.copied) + len(self.fresh)} blocks, {self.share:.1%} of the "
            f"parameters, from {self.source}."
        )


def transfer_weights(network: Network, source: str | Path, classes: Sequence[str] | None = None) -> Transfer:
    """Copy every block of `network` that the file has with the same name and shapes. A block is copied whole or not.

    Args:
        source: our weights or checkpoint; YOLOv9 from Ultralytics or its own repository; an MMDetection or MMYOLO
            checkpoint; or torchvision's ResNet.
        classes: the network's. If the file names others, the class layers stay fresh.
    """
    theirs, their_classes = read_source(source)
    ours = network.state_dict()
    theirs = fit_angle_outputs(theirs, ours)
    class_layers = network.class_layers(ours)
    other_classes = (
        classes and their_classes and [*map(normalise_name, classes)] != [*map(normalise_name, their_classes)]
    )
    chosen: dict[str, Tensor] = {}
    copied, fresh = {}, {}
    for name, block in _blocks(network, "", class_layers):
        wanted, offered = _under(ours, name), _under(theirs, name)
        head = name.partition(".")[0]
        if not offered:
            fresh[name] = "not in the file"
        elif _levels(ours, head) != _levels(theirs, head):
            fresh[name] = "the file's head has other levels"
        elif other_classes and name in class_layers:
            fresh[name] = "the file has other classes"
        elif _shapes(wanted) != _shapes(offered):
            fresh[name] = "the file's has other layers or widths"
        else:
            chosen |= offered
            copied[name] = count_parameters(block)

    result = Transfer(str(source), copied, fresh, count_parameters(network))
    if result.share < MIN_SHARE:
        raise UserError(
            f"{source}: fits only {result.share:.1%} of this model. Give unfused weights of the same family and "
            "scale: YOLOv9-m's for YOLOv9-TH-m, a ResNet's for an R-CNN."
        )
    for name, value in chosen.items():
        if not (value.is_floating_point() and value.float().isfinite().all()):
            raise UserError(f"{source}: {name} does not hold finite numbers. Give weights from a run that succeeded.")
    with torch.no_grad():
        for name, value in chosen.items():
            ours[name].copy_(value)
    return result


def read_source(source: str | Path) -> NamedTensors:
    """A file's tensors under our names."""
    path = Path(source).expanduser()
    if not path.is_file():
        raise UserError(f"{path}: no such file to transfer from. Give weights that you have, such as yolov9s.pt.")
    state, classes = read_tensors(path)
    return NamedTensors(to_our_names(state), classes)


def _blocks(module: nn.Module, prefix: str, class_layers: Sequence[str]) -> Iterator[tuple[str, nn.Module]]:
    """The nodes of the network's graph. What holds a class layer is taken apart, so that the rest can be copied."""
    for name, child in module.named_children():
        path = prefix + name
        if not prefix or isinstance(child, _GROUPS) or any(layer.startswith(f"{path}.") for layer in class_layers):
            yield from _blocks(child, f"{path}.", class_layers)
        elif count_parameters(child):
            yield path, child


def _under(state: Mapping[str, Tensor], block: str) -> dict[str, Tensor]:
    start = f"{block}."
    return {name: value for name, value in state.items() if name.startswith(start) and not name.endswith(_STEP_COUNT)}


def _shapes(state: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in state.items()}


def _levels(state: Mapping[str, Tensor], head: str) -> int:
    """Levels are numbered from the finest, so with a stride-4 level the same name means another stride."""
    return sum(f"{head}.box.{level}.2.bias" in state for level in range(8))
