"""Fitting a config to the data, the machine and the weights that it starts from."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dist import all_gather_object, get_world_size
from msgspec import structs

from sora_det.common.errors import UserError
from sora_det.common.memory import available_memory
from sora_det.common.names import normalise_name
from sora_det.datasets import scale as scaling
from sora_det.datasets.annotations import Split
from sora_det.datasets.objects import Objects
from sora_det.datasets.resolution import with_raster_gsds
from sora_det.engine.budget import Budget
from sora_det.engine.settings import dotted, plain
from sora_det.geometry.kinds import GEOMETRIES
from sora_det.weights.files import Weights
from sora_det.weights.spec import ModelSpec, Scale
from sora_det.workflows.fitting_geometry import check_network, choose_geometry, geometry_options
from sora_det.workflows.fitting_inputs import backbone_options, input_options

SIZE = "model.size"
SCALE = "model.preprocessing.scale"
CROPS = "train_dataloader.dataset.crops"
SIDE = f"{CROPS}.side"
BATCH = "train_dataloader.batch_size"
RATE = "optim_wrapper.optimizer.lr"
GPU_BATCH = 32
TILE = 1024
"""The `size` for mosaics."""

_NETWORK = ("backbone", "neck", "bbox_head", "auxiliary")
_BYTES_PER_PIXEL = 2000  # of a batch, in training the paper's network
_PIXELS_PER_CORE_MINUTE = 15_000_000  # nominal, so that the choices do not vary with the machine's load
_CORES_PER_GPU = 100
_NARROW_CORE_MINUTES = 600
_MAP_NMS_IOU = 0.5  # from straight above, objects do not hide each other
_ANGLE_RATE_SHARE = 0.25  # the least, for weights that have yet to learn angles
_FEW_OBJECTS = 500  # on a mosaic, whose held-out blocks then have under 100

logger = logging.getLogger("sora_det")


def fit(
    cfg: Config,
    options: Mapping[str, Any],
    training_split: Callable[[], Split],
    device: torch.device,
    *,
    start: Weights | None = None,
    resuming: bool = False,
    transfer: bool = False,
    backbone: str | None = None,
    bands: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Change `cfg` in whatever the `options` leave open, and return them with those choices added.

    The choices are stored with the run, so a resume does not make them again. Every config follows the data's bands
    and geometry; one with `fit_to_data` also gets its scale, crops, batch, rate and network.
    """
    options = dict(options)
    if not resuming:
        if backbone and (start or transfer):
            raise UserError(f"--backbone {backbone}: the run already starts from other weights. Give one of the two.")
        given, split = dotted(options), with_raster_gsds(training_split())
        spec = start.spec if start else None
        split = choose_geometry(cfg, split, spec)
        chosen = geometry_options(cfg, split) | input_options(cfg, split, bands, spec)
        if cfg.get("fit_to_data"):
            chosen |= recipe_options(cfg, given, split, device, spec, from_scratch=not (start or transfer))
        chosen = {key: value for key, value in chosen.items() if key not in given}
        if backbone:
            chosen = {key: value for key, value in chosen.items() if not key.startswith("model.backbone.")}
            chosen |= backbone_options(cfg, {**chosen, **given}, backbone, device)
        cfg.merge_from_dict({key: plain(value) for key, value in chosen.items()})
        options |= chosen
    if start and (cfg.get("fit_to_data") or start.spec.architecture["backbone"]["type"] == "TimmBackbone"):
        follow_weights(cfg, options, start)
    check_network(cfg)
    return options


def recipe_options(
    cfg: Config,
    given: Mapping[str, Any],
    split: Split,
    device: torch.device,
    start: ModelSpec | None = None,
    *,
    from_scratch: bool,
) -> dict[str, Any]:
    """The fast recipe's choices. `given` are the user's own options, dotted."""
    objects = Objects.of(split)
    if not (count := len(objects.labels)):
        return {}  # building the training set refuses such data
    cores = get_world_size() * (_CORES_PER_GPU if device.type == "cuda" else torch.get_num_threads())
    core_minutes = min(all_gather_object(cores)) * _minutes(cfg)
    known = start is not None and _knows(start, split, objects)
    size, scale = _choose_scale(cfg, given, split, core_minutes, start if known else None)
    chosen: dict[str, Any] = {SIZE: size, **dotted(structs.asdict(scale), f"{SCALE}.")}
    new_angles = start is not None and split.geometry == "oriented" != start.geometry
    side, few = size, cfg.fit_to_data.get("few_labels")
    few = few if few and known and not new_angles and count < few.objects else None
    if crops := cfg.train_dataloader.dataset.get("crops"):
        least = few.crops.side if few else crops.side
        if scale.gsd:  # seen from straight above, at a scale that prediction will match
            chosen |= dotted(plain(cfg.fit_to_data.get("map_crops", {})), f"{CROPS}.")
        if few:
            chosen |= dotted(plain(few.crops), f"{CROPS}.")
        side = chosen[SIDE] = crops.side if SIDE in given else scaling.choose_side(split, size, scale, least)
    on_cpu = max(1, cfg.train_dataloader.batch_size // (2 if few else 1))  # as many pixels, in its larger crops
    chosen[BATCH] = given.get(BATCH) or min(all_gather_object(_choose_batch(on_cpu, side, device)))
    if (split.geometry == "oriented" or (scale.gsd and split.geometry == "box")) and _seldom_overlap(split, objects):
        chosen["model.nms_iou"] = min(cfg.model.nms_iou, _MAP_NMS_IOU)
    if split.geometry == "point":
        chosen |= dotted(plain(cfg.fit_to_data.get("point_head", {})), "model.bbox_head.")
    if split.windows is not None and count < _FEW_OBJECTS:
        logger.info("So few labels cannot tell epochs apart, so only the last is validated.")
        chosen["train_cfg.val_interval"] = 10**6
    if few:
        chosen |= {RATE: few.rate, "default_hooks.frozen_norms": {"type": "FrozenNormHook"}}
    elif known:  # fewer labels can only adjust what many have taught
        share = min(math.sqrt(count / cfg.fit_to_data.get("full_rate_objects", 1)), 1)
        share = max(share, _ANGLE_RATE_SHARE) if new_angles else share
        chosen[RATE] = float(f"{cfg.optim_wrapper.optimizer.lr * share:.2g}")
    narrow = (
        from_scratch and device.type == "cpu" and core_minutes < _NARROW_CORE_MINUTES and not _shapes_network(given)
    )
    logger.info(
        "The recipe: images at %s, crops of %d px, batch %d, rate %g%s.",
        f"{scale.gsd:.3g} m per pixel" if scale.gsd else f"{size} px" if scale.frames else f"{scale.zoom:.3g} x",
        side,
        chosen[BATCH],
        given.get(RATE) or chosen.get(RATE) or cfg.optim_wrapper.optimizer.lr,
        ", and the narrow network, which learns sooner on a CPU" if narrow else "",
    )
    return chosen | (dotted(plain(cfg.fit_to_data.cpu_network), "model.") if narrow else {})


def follow_weights(cfg: Config, given: Mapping[str, Any], weights: Weights) -> None:
    """Train the network that these weights are of, with this recipe's assignment and loss."""
    given = dotted(given)
    if _shapes_network(given):
        return
    weights.build()  # so that nothing but a network's description goes from the file into the config
    architecture = {key: value for key, value in weights.spec.architecture.items() if key != "with_cp"}
    # A config's own `items` would import its classes, which the run's copy of the config could then not name.
    if "bbox_head" in architecture:
        recipe = {key: value for key, value in dict.items(cfg.model.bbox_head) if key in ("assigner", "loss")}
        architecture["bbox_head"] = {**architecture["bbox_head"], **recipe}
    cfg.model = {**{key: value for key, value in dict.items(cfg.model) if key not in _NETWORK}, **architecture}
    # An option that contradicts the weights is then refused, not dropped.
    own = ("model.bbox_head.", "model.auxiliary")
    cfg.merge_from_dict({key: value for key, value in given.items() if key.startswith(own) and "_delete_" not in key})


def _seldom_overlap(split: Split, objects: Objects) -> bool:
    """Whether under 1% of the labels come near the NMS threshold for maps. Moored ships, as upright boxes, do."""
    groups = objects.images * len(split.classes) + objects.labels
    boxes = objects.boxes if objects.oriented is None else objects.oriented
    first, _ = GEOMETRIES[split.geometry].pairs(boxes, groups, _MAP_NMS_IOU / 2)
    return len(first) < 0.01 * len(groups)


def _minutes(cfg: Config) -> float:
    minutes = cfg.train_cfg.get("minutes")
    return 0 if minutes is None else Budget(minutes).seconds / 60


def _knows(start: ModelSpec, split: Split, objects: Objects) -> bool:
    """Whether the weights have learned every class that has objects here."""
    present = {normalise_name(split.classes[label]) for label in np.unique(objects.labels)}
    alike = (start.geometry == "point") == (split.geometry == "point")
    return alike and present <= set(map(normalise_name, start.classes))


def _choose_scale(
    cfg: Config, given: Mapping[str, Any], split: Split, core_minutes: float, start: ModelSpec | None
) -> tuple[int, Scale]:
    """Weights that know the classes keep their scale, where it can be told what that is for this data."""
    native, mosaic = scaling.typical_side(split), scaling.is_mosaic(split)
    zoom = given.get(f"{SCALE}.zoom")
    if zoom is None and SIZE in given and not mosaic:
        return cfg.model.size, scaling.measure_scale(split, cfg.model.size)
    if zoom is None and start and (theirs := start.preprocessing.scale):
        ours = scaling.measure_scale(split, TILE)
        if ours.gsd and theirs.gsd:
            zoom = min(ours.zoom * ours.gsd / theirs.gsd, scaling.MAX_ENLARGEMENT)
        elif ours.frames and theirs.frames:
            zoom = min(start.preprocessing.size / native, scaling.MAX_ENLARGEMENT)
    pixels = cfg.fit_to_data.object_pixels
    pixels = (pixels, pixels) if isinstance(pixels, int | float) else pixels
    zoom = zoom or scaling.choose_zoom(split, pixels, core_minutes * _PIXELS_PER_CORE_MINUTE)
    if mosaic or zoom * native > scaling.GREATEST_SIZE or f"{SCALE}.zoom" in given:
        size = cfg.model.size if SIZE in given else TILE
        return size, scaling.measure_scale(split, size, zoom)
    size = scaling.rounded(zoom * native)
    return size, scaling.measure_scale(split, size)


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
