"""Ultralytics as the training benchmarks run it: offline, and on a copy of the data in its own format."""

import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from sora_det.datasets.annotations import Kind
from sora_det.datasets.dataset import open_dataset
from sora_det.geometry.boxes import to_xywh
from sora_det.geometry.oriented import corners


def offline_yolo(model: str, folder: Path) -> Any:
    """The peer's model of that name. It keeps its settings in `folder` and downloads nothing."""
    os.environ.update(YOLO_CONFIG_DIR=str(folder), YOLO_OFFLINE="1", YOLO_VERBOSE="0", YOLO_AUTOINSTALL="0")
    from matplotlib.font_manager import findfont
    from ultralytics import YOLO, utils

    utils.USER_CONFIG_DIR.mkdir(parents=True, exist_ok=True)  # the first folder that this process gave
    shutil.copy(findfont("DejaVu Sans"), utils.USER_CONFIG_DIR / "Arial.ttf")  # or it would download one
    return YOLO(model)


def write_yolo(data: Path, folder: Path, oriented: bool = False) -> str:
    """The training split in the peer's format. An oriented object is written as its four corners."""
    split = open_dataset(data).for_training()[0]
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for index, path in enumerate(map(Path, split.paths)):
        (folder / "images" / path.name).symlink_to(path)
        sides = split.shapes[index, ::-1]
        if oriented:
            rows = [row for row in range(*split.offsets[index : index + 2]) if split.kinds[row] == Kind.OBJECT]
            boxes = (corners(split.oriented_boxes()[rows]) / sides).reshape(-1, 8).clip(0, 1)
            labels = split.labels[rows]
        else:
            boxes, labels = split.objects(index)
            boxes = to_xywh(boxes / np.tile(sides, 2))
            boxes[:, :2] += boxes[:, 2:] / 2
        np.savetxt(folder / "labels" / f"{path.stem}.txt", np.column_stack([labels, boxes]), "%g")
    (folder / "data.yaml").write_text(yaml.safe_dump({"train": "images", "val": "images", "names": [*split.classes]}))
    return str(folder / "data.yaml")
