"""Whether a run learns upright boxes, oriented boxes or points, and the options that follow."""

from __future__ import annotations

import logging
from typing import Any

from mmengine.config import Config

from sora_det.common.errors import UserError
from sora_det.datasets.angles import OBLIQUE_ROTATION, choose_rotation, count_rotated, seems_rotated
from sora_det.datasets.annotations import Split
from sora_det.engine.conventions import dataset_of
from sora_det.engine.settings import config_name, type_name
from sora_det.models.build import network_kind
from sora_det.weights.spec import ModelSpec

_POINT_OVERLAP = 0.5
"""Two points are one object if they are nearer than 1 minus this, times the labels' usual spacing."""

logger = logging.getLogger("sora_det")


def check_network(cfg: Config) -> None:
    """Refuse oriented boxes for a network or a data pipeline that has none."""
    if _asked(cfg) != "oriented":
        return
    if type_name(cfg.model) != "AerialDetector" or network_kind(cfg.model) != "one_stage":
        network = "an R-CNN" if "rpn_head" in cfg.model else f"a {type_name(cfg.model)}"
        raise UserError(
            f"--oriented: is for our one-stage networks, and this run's is {network}. Use sora_det_fast or a YOLO "
            "config, or leave it out."
        )
    if type_name(dataset_of(cfg, "train")) != "AerialTrainingSet":
        raise UserError(
            f"--oriented: {config_name(cfg)} trains through MMDetection's pipelines, which hold upright boxes only. "
            "Use sora_det_fast, or another config whose data set is an AerialTrainingSet."
        )


def wanted_geometry(cfg: Config, start: ModelSpec | None) -> str | None:
    """The one that the config states, or else that of the starting weights."""
    return _asked(cfg) or (start.geometry if start else None)


def choose_geometry(cfg: Config, split: Split, start: ModelSpec | None) -> Split:
    """The split as it is to be learned. Oriented weights that are given points learn points."""
    if _asked(cfg) == "oriented":
        split = split.as_oriented()
        if not count_rotated(split):
            raise UserError(
                f"--oriented: no label of {split.paths[0]} or the other training images is a rotated box or a "
                "polygon, so there is no angle to learn. Name such labels with --labels, or train upright boxes."
            )
        return split
    if wanted_geometry(cfg, start) == "oriented" and split.geometry == "box":
        split = split.as_oriented()
        if not count_rotated(split):
            logger.warning(
                "The weights are oriented and no label is rotated, so they will learn to give every box angle 0. "
                "For upright weights, add --cfg-options model.geometry=box."
            )
    elif split.geometry == "box" and seems_rotated(split):
        logger.info("Rotated boxes and polygons train as the upright boxes around them. --oriented learns the angles.")
    return split


def geometry_options(cfg: Config, split: Split) -> dict[str, Any]:
    """For oriented boxes also the rotation that suits the data, unless the config has one."""
    if split.geometry == "point":
        return {"model.geometry": "point", "model.nms_iou": _POINT_OVERLAP}
    if split.geometry == "box":
        return {}
    chosen: dict[str, Any] = {"model.geometry": "oriented"}
    dataset = dataset_of(cfg, "train")
    section = "augmentation" if dataset.get("crops") is None else "crops"
    if type_name(dataset) == "AerialTrainingSet" and "rotate" not in (dataset.get(section) or {}):
        key, degrees = f"train_dataloader.dataset.{section}", choose_rotation(split)
        chosen |= {f"{key}.rotate": degrees} if dataset.get(section) else {key: {"_delete_": True, "rotate": degrees}}
        if degrees == OBLIQUE_ROTATION:
            logger.info("The labels show an oblique view, so images are rotated by %d degrees at most.", degrees)
        elif degrees:
            logger.info("The labels show a view from above, so images are rotated by any angle.")
    return chosen


def _asked(cfg: Config) -> str | None:
    """The geometry that the config and its options state, if any."""
    by_head = "oriented" if type_name(cfg.model.get("bbox_head")) == "OrientedDFLHead" else None
    return cfg.model.get("geometry") or by_head
