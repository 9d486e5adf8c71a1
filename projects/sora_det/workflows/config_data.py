"""Pointing a config's loaders at the data that a command names."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier, is_main_process

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.datasets.annotations import Split
from sora_det.datasets.dataset import Dataset, open_dataset
from sora_det.engine.config import DEFAULT_DATA, Data, set_data
from sora_det.engine.conventions import dataset_of, metrics_of, reads_any_format
from sora_det.engine.settings import type_name


def follow_data(
    cfg: Config,
    data: Data | None,
    reading: Mapping[str, Any],
    splits: Sequence[str] | None,
    order: Sequence[str] | None,
    folder: Path,
) -> Dataset | None:
    """Point the config at the data, and give the head its classes, in the resumed `order` if there is one.

    Args:
        reading: fields of `DataOptions`.
        splits: the names of the splits to train and to validate on.
        folder: the run's, where MMDetection's data sets get their annotation files.

    Returns the data, or None if one of MMDetection's data sets reads the config's own files.
    """
    training, validation = dataset_of(cfg, "train"), dataset_of(cfg, "val")
    if training is None:
        raise UserError(f"{cfg.filename}: has no train_dataloader. Start from a shipped config.")
    roles = dict(zip(("train", "val"), splits, strict=True) if splits else training.get("roles") or {})
    dataset = None
    if reads_any_format(cfg, "train"):
        root = data or training.data_root
        if not data and isinstance(root, str) and not Path(root).expanduser().exists():
            raise UserError(f"{root}: no such folder. Say where the data set is with --data.")
        if not data and reads_any_format(cfg, "val") and validation.data_root not in (root, DEFAULT_DATA):
            validation.update(roles=None, split=None)  # a data set of its own, of which nothing needs holding out
        elif data or reads_any_format(cfg, "val"):
            set_data(cfg, root)
        set_data(cfg, None, reading)
        dataset = open_dataset(root, training.get("options"))
    elif data:
        dataset = open_dataset(data, reading)
    classes = order or (dataset.classes if dataset else (training.get("metainfo") or {}).get("classes", ()))
    if classes and type_name(cfg.model) == "AerialDetector":
        cfg.model.classes = list(classes)
    if dataset is None:
        if splits:
            raise UserError(f"--splits: {cfg.filename} names its own annotation files. Add --data.")
        return None
    for name in splits or ():
        dataset.split(name)  # a name in a config may be missing, but not one that the user has typed
    for role in ("train", "val") if splits else ():
        if reads_any_format(cfg, role):
            dataset_of(cfg, role).update(roles=roles, **({"split": role} if role == "val" else {}))
    if is_main_process():
        dataset.report()
    if reads_any_format(cfg, "train") and type_name(training) != "AerialTrainingSet":
        training.classes = list(classes)
    for index, role in enumerate(("train", "val")):
        if data and dataset_of(cfg, role) and not reads_any_format(cfg, role):
            give_as_coco(cfg, role, dataset.for_training(**roles)[index].with_classes(classes), folder)
    return dataset


def give_as_coco(cfg: Config, role: str, split: Split, folder: Path) -> None:
    """Write the split's annotations into `folder`, for the config's `CocoDataset` and `CocoMetric` of this role."""
    dataset, path = dataset_of(cfg, role), (folder / "annotations" / f"{role}.json").absolute()
    if type_name(dataset) != "CocoDataset":
        raise UserError(f"--data: cannot be given to a {type_name(dataset)}. Set its paths in {cfg.filename}.")
    if split.windows is not None or split.geometry != "box":
        raise UserError("--data: CocoDataset takes boxes on whole images only. Use sora_det_fast for this data.")
    if is_main_process():
        write_file(path, json.dumps(_as_coco(split)))
    barrier()
    dataset.update(data_root=None, ann_file=str(path), metainfo={"classes": tuple(split.classes)})
    dataset.data_prefix = {"img": ""}
    for metric in metrics_of(cfg, role, "CocoMetric"):
        metric.ann_file = str(path)


def _as_coco(split: Split) -> dict[str, Any]:
    images = []
    annotations: list[dict[str, Any]] = []
    for index, (path, (height, width)) in enumerate(zip(split.paths, split.shapes.tolist(), strict=True)):
        images.append({"id": index, "file_name": path, "height": height, "width": width})
        for (x1, y1, x2, y2), label in zip(*(column.tolist() for column in split.objects(index)), strict=True):
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "image_id": index, "category_id": label + 1, **box})
    categories = [{"id": number, "name": name} for number, name in enumerate(split.classes, 1)]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}
