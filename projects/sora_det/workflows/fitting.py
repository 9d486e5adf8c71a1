"""Fitting a config that has `fit_to_data` to the data, the machine and the weights that it starts from."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dist import all_gather_object

from sora_det.common.memory import available_memory
from sora_det.datasets.annotations import Split
from sora_det.datasets.crops import Cropping
from sora_det.datasets.objects import Objects
from sora_det.datasets.scale import choose_side, choose_size
from sora_det.engine.settings import dotted, plain
from sora_det.weights.files import load_weights

SIZE = "model.size"
SIDE = "train_dataloader.dataset.crops.side"
BATCH = "train_dataloader.batch_size"
GPU_BATCH = 32

_NETWORK = ("backbone", "neck", "bbox_head", "auxiliary")
_BYTES_PER_PIXEL = 2000  # of a batch, in training the paper's network

logger = logging.getLogger("sora_det")


def fitted_options(
    cfg: Config, given: Mapping[str, Any], split: Split, device: torch.device, *, from_scratch: bool
) -> dict[str, Any]:
    """Options for whatever is not `given`. They are stored with the run, so a resume does not choose again."""
    if not len(Objects.of(split).labels):
        return {}  # building the training set refuses such data
    given = dotted(given)
    chosen: dict[str, Any] = {
        SIZE: cfg.model.size if SIZE in given else choose_size(split, cfg.fit_to_data.object_pixels)
    }
    side = chosen[SIZE]
    if crops := cfg.train_dataloader.dataset.get("crops"):
        side = chosen[SIDE] = crops.side if SIDE in given else choose_side(split, chosen[SIZE], crops.side)
        native = int(np.median(split.shapes.max(1)))
        if native > chosen[SIZE] * max(crops.get("zoom", Cropping.zoom)):
            chosen["model.source_size"] = native
    chosen[BATCH] = given.get(BATCH) or min(
        all_gather_object(_choose_batch(cfg.train_dataloader.batch_size, side, device))
    )
    narrow = from_scratch and device.type == "cpu" and not _shapes_network(given)
    logger.info(
        "The recipe: images at %d px, crops of %d px, batch %d%s.",
        chosen[SIZE],
        side,
        chosen[BATCH],
        ", and the narrow network, which learns sooner on a CPU" if narrow else "",
    )
    if narrow:
        chosen |= dotted(plain(cfg.fit_to_data.cpu_network), "model.")
    return {key: value for key, value in chosen.items() if key not in given}


def follow_weights(cfg: Config, given: Mapping[str, Any], path: str | Path) -> None:
    """Train the network that these weights are of, with this recipe's assignment and loss."""
    given = dotted(given)
    if _shapes_network(given):
        return
    weights = load_weights(path)
    weights.build()  # so that nothing but a network's description goes from the file into the config
    architecture = {key: value for key, value in weights.spec.architecture.items() if key != "with_cp"}
    if "bbox_head" in architecture:
        recipe = {key: value for key, value in cfg.model.bbox_head.items() if key in ("assigner", "loss")}
        architecture["bbox_head"] = {**architecture["bbox_head"], **recipe}
    cfg.model = {**{key: value for key, value in cfg.model.items() if key not in _NETWORK}, **architecture}
    # An option that contradicts the weights is then refused, not dropped.
    own = ("model.bbox_head.", "model.auxiliary")
    cfg.merge_from_dict({key: value for key, value in given.items() if key.startswith(own) and "_delete_" not in key})


def _shapes_network(given: Mapping[str, Any]) -> bool:
    return any(key.startswith(("model.backbone", "model.neck")) for key in given)


def _choose_batch(on_cpu: int, side: int, device: torch.device) -> int:
    """A CPU gains most from many small steps, and a GPU needs more work per step. Either gets half of its memory."""
    batch, free = (
        (GPU_BATCH, torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else (on_cpu, available_memory())
    )
    while batch > 2 and batch * side**2 * _BYTES_PER_PIXEL > free / 2:
        batch //= 2
    return batch
