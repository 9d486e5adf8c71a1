"""Pretrained backbones from the Hugging Face hub or from disk. Nothing in their files is unpickled or run."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import torch

from sora_det.common.errors import UserError
from sora_det.common.reading import open_file
from sora_det.models.backbones.pretrained import TimmBackbone
from sora_det.weights.bands import widen_stems
from sora_det.weights.spec import RGB, Positive
from sora_det.weights.tensor_files import read_tensors

_TENSORS, _CONFIG = "model.safetensors", "config.json"
_MAX_CONFIG_BYTES = 2**24
_EXAMPLES = "such as timm/resnet18.a1_in1k or timm/vit_small_patch14_dinov2.lvd142m"


class Pretrained(NamedTuple):
    """A file of timm's, its architecture, and the mean and deviation of its RGB input, from 0 to 1."""

    path: Path
    name: str
    mean: Sequence[float]
    std: Sequence[float]


class _Input(msgspec.Struct):
    mean: Annotated[tuple[float, ...], msgspec.Meta(min_length=3, max_length=3)]
    std: Annotated[tuple[Positive, ...], msgspec.Meta(min_length=3, max_length=3)]


class _Config(msgspec.Struct):
    architecture: str
    pretrained_cfg: _Input


def find_backbone(source: str | Path) -> Pretrained:
    """By timm's name, a repository of the hub, a copy of one on disk, or a file that is named after its network."""
    import timm

    path = Path(source).expanduser()
    if path.is_dir():
        path /= _TENSORS
    elif not path.is_file() and path.suffix not in (".safetensors", ".pth", ".pt", ".bin"):
        path = _download(str(source))
    if not path.is_file():
        raise UserError(f"{path}: no such backbone file. Give a file of timm's, or a name {_EXAMPLES}.")
    if timm.is_model(path.stem):
        name = path.stem.partition(".")[0]
        known: Any = timm.get_pretrained_cfg(path.stem if path.stem in timm.list_pretrained() else name)
        return Pretrained(path, name, known.mean, known.std)
    if not path.with_name(_CONFIG).is_file():
        raise UserError(
            f"{path}: does not say which network it is. Put its {_CONFIG} beside it, or name it after the network, "
            "such as resnet18.a1_in1k.safetensors."
        )
    with open_file(path.with_name(_CONFIG), _MAX_CONFIG_BYTES) as file:
        try:
            config = msgspec.json.decode(file.read().decode("utf-8-sig"), type=_Config)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise UserError(f"{source}: its {_CONFIG} is not timm's ({error}). Give a model {_EXAMPLES}.") from error
    return Pretrained(path, config.architecture, config.pretrained_cfg.mean, config.pretrained_cfg.std)


def load_backbone(backbone: TimmBackbone, source: Pretrained, bands: Sequence[str]) -> None:
    """Give timm's part its pretrained weights, with its stem widened to `bands`."""
    overlay = {"state_dict": read_tensors(source.path).state}
    logging.getLogger("timm").setLevel(logging.ERROR)  # it lists the classifier's tensors as unexpected
    try:
        with torch.random.fork_rng(devices=[]):
            fresh = backbone.create(len(RGB)).state_dict()
        state = backbone.create(len(RGB), pretrained=True, pretrained_cfg_overlay=overlay).state_dict()
        # timm renames and resamples what it loads, and passes over what is missing: that stays as it was drawn.
        for name, value in state.items():
            if value.ndim > 1 and name.endswith("weight") and value.any() and torch.equal(value, fresh[name]):
                raise LookupError(f"{name} is missing")
    except (RuntimeError, LookupError, ValueError, AssertionError) as error:
        raise UserError(
            f"{source.path}: does not hold the weights of timm's {backbone.name} ({str(error)[:200]}). "
            "Give the file that was published for that network."
        ) from error
    if not all(value.isfinite().all() for value in state.values()):
        raise UserError(f"{source.path}: holds numbers that are not finite. Download it again.")
    backbone.pretrained.load_state_dict(widen_stems(state, backbone.pretrained.state_dict(), RGB, bands))


def _download(name: str) -> Path:
    import timm
    from huggingface_hub import hf_hub_download

    repository = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "/" not in repository:
        if not timm.is_model(repository):
            raise UserError(f"--backbone {name}: is no file, and no network of timm's. Give a name {_EXAMPLES}.")
        tag = repository.partition(".")[2] or getattr(timm.get_pretrained_cfg(repository), "tag", "")
        repository = f"timm/{repository.partition('.')[0]}.{tag}"
    try:
        hf_hub_download(repository, _CONFIG)
        return Path(hf_hub_download(repository, _TENSORS))
    except Exception as error:  # the hub's client raises its own kinds, and those of its HTTP library
        raise UserError(
            f"--backbone {name}: {repository} cannot be had from the Hugging Face hub ({type(error).__name__}). Check "
            f"the name and the network, or give a folder that holds its {_TENSORS} and {_CONFIG}."
        ) from error
