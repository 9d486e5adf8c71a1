"""A network's first weights: `init_cfg` as MMDetection means it, with files read as safely as `--transfer` does."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import torch
from mmengine.model import initialize
from mmengine.runner import checkpoint as checkpoints
from torch import nn

from sora_det.common.errors import UserError
from sora_det.models.detectors.network import Network
from sora_det.weights.tensor_files import read_tensors
from sora_det.weights.transfer import transfer_weights

logger = logging.getLogger("sora_det")


def initialise(network: Network, init_cfg: Any, classes: Sequence[str]) -> None:
    """Each part's `init_weights` and `init_cfg`, and then the whole model's `init_cfg`."""
    for name, part in network.named_children():
        configs = _as_list(getattr(part, "init_cfg", None))
        own = getattr(part, "init_weights", None)
        # A class with an `init_weights` of its own may convert the file, as Swin does.
        plain = own is None or own.__module__.startswith("mmengine.")
        if plain:
            part.init_cfg = [each for each in configs if not _is_pretrained(each)]  # type: ignore[assignment]
        if own is not None:
            own()
        elif configs:
            initialize(part, part.init_cfg)
        for each in filter(_is_pretrained, configs if plain else ()):
            _load_part(part, name, each["checkpoint"], each.get("prefix"))
    for each in _as_list(init_cfg):
        if _is_pretrained(each):
            logger.info("%s", transfer_weights(network, local_file(each["checkpoint"]), classes))
        else:
            initialize(network, each)


def local_file(name: str | Path) -> Path:
    """The file that a config names. An address, or mmengine's short form of one, is downloaded once."""
    scheme, _, model = str(name).partition("://")
    address = str(name)
    if scheme == "torchvision":
        address = checkpoints.get_torchvision_models().get(model, "")
    elif scheme in ("open-mmlab", "openmmlab"):
        address = checkpoints.get_external_models().get(model, "")
    elif scheme not in ("http", "https"):
        return Path(name).expanduser()
    folder = Path(torch.hub.get_dir(), "checkpoints")
    file_name = PurePosixPath(urlsplit(address).path).name
    if scheme in ("http", "https"):  # two addresses may end alike; the model zoos' names hold a digest already
        file_name = f"{hashlib.sha256(address.encode()).hexdigest()[:8]}-{file_name}"
    if not (folder / file_name).is_file():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(address, str(folder / file_name))
        except (OSError, ValueError) as error:
            raise UserError(f"{name}: cannot be downloaded ({error}). Give the path of a copy instead.") from error
    return folder / file_name


def _load_part(part: nn.Module, name: str, source: str, prefix: str | None) -> None:
    """Every tensor whose name and shape fit. Without a `prefix`, a whole detector gives its part of this name."""
    path = local_file(source)
    if not path.is_file():
        raise UserError(f"{path}: no such file. Correct the init_cfg of model.{name}.")
    theirs, ours = read_tensors(path).state, part.state_dict()
    starts = [f"{prefix.removeprefix('network.').rstrip('.')}."] if prefix else ["", f"{name}."]
    state = {
        key: theirs[start + key]
        for start in starts
        for key in ours
        if start + key in theirs and theirs[start + key].shape == ours[key].shape
    }
    if not state:
        raise UserError(f"{source}: has no tensor that fits model.{name}. Check its init_cfg's checkpoint and prefix.")
    part.load_state_dict(state, strict=False)
    logger.info("Loaded %d of the %s's %d tensors from %s.", len(state), name, len(ours), source)


def _as_list(init_cfg: Any) -> list[Any]:
    return [init_cfg] if isinstance(init_cfg, Mapping) else list(init_cfg or ())


def _is_pretrained(init_cfg: Mapping[str, Any]) -> bool:
    return getattr(init_cfg["type"], "__name__", init_cfg["type"]) in ("Pretrained", "PretrainedInit")
