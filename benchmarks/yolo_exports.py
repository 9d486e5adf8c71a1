"""How far SORA-DET's boxes are from Ultralytics' own, on its ONNX exports of YOLOv8, YOLO11 and YOLO26.

The upright and oriented models are built from its YAML files with random weights, so that nothing is downloaded.
Needs the `benchmark` extra. The exit status is 1 if a box has no twin whose corners are within 0.5 px.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from sora_det import Detector
from sora_det.compat.telemetry import silence_telemetry
from sora_det.datasets.scenes import draw_scene
from sora_det.geometry.boxes import area, clip
from sora_det.geometry.kinds import GEOMETRIES
from sora_det.geometry.resize import resize
from sora_det.inference.runtimes.onnx_graphs import with_valid_top_k

SIZE = 320
MAX_PIXELS = 0.5
SHAPES = ((765, 1360), (1033, 701), (151, 203), (3000, 4000))
EXPORTS: dict[str, list[dict[str, Any]]] = {
    "yolov8n": [{"simplify": True}, {"imgsz": (192, SIZE), "batch": 2}, {"nms": True}],
    "yolo11n": [{}, {"dynamic": True}, {"dynamic": True, "nms": True}],
    "yolo26n": [{}, {"nms": False, "simplify": True}, {"nms": True}],
    "yolov8n-obb": [{}, {"nms": True}],
    "yolo11n-obb": [{"dynamic": True}, {"dynamic": True, "nms": True}],
    "yolo26n-obb": [{}, {"nms": False}, {"nms": True}],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", choices=("onnxruntime", "openvino"), help="ours (default: as Detector chooses)")
    parser.add_argument("--only", nargs="+", choices=EXPORTS, default=list(EXPORTS), help="these models (default: all)")
    args = parser.parse_args()
    images, worst = [resize(draw_scene(seed, (256, 384), 24).image, shape) for seed, shape in enumerate(SHAPES)], 0.0
    with tempfile.TemporaryDirectory() as folder:
        silence_telemetry()
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=folder)
        from ultralytics import YOLO

        for name in args.only:
            weights = write_random_weights(Path(folder, f"{name}.pt"), images)
            for options in EXPORTS[name]:
                path = YOLO(weights).export(format="onnx", **{"imgsz": SIZE, "simplify": False, **options})
                ours = Detector(path, runtime=args.runtime)
                onnx.save(with_valid_top_k(onnx.load(path)), path)  # or the peer cannot load its own oriented NMS
                peer = YOLO(path)
                gaps = np.concatenate([distances(peer, ours, image, options.get("batch", 1)) for image in images])
                worst = max(worst, gaps.max())
                print(f"{name:11} {options!s:38} {len(gaps) // 2:6,} boxes, within {gaps.max():.4f} px", flush=True)
    return int(worst > MAX_PIXELS)


def write_random_weights(path: Path, images: list[np.ndarray]) -> Path:
    """Fresh weights score every anchor alike. With norms set on images, scores spread and boxes differ."""
    from ultralytics import YOLO

    torch.manual_seed(0)
    yolo: Any = YOLO(f"{path.stem}.yaml")
    for module in yolo.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.uniform_(0.3, 0.6)
            module.bias.data.normal_(0.5, 0.2)
    head = yolo.model.model[-1]
    for prefix in ("", "one2one_"):
        for box, cls in zip(*(getattr(head, prefix + part, None) or [] for part in ("cv2", "cv3")), strict=True):
            cls[-1].weight.data.mul_(8)
            cls[-1].bias.data.fill_(-6)
            box[-1].bias.data = -0.7 * torch.arange(16.0).repeat(4) if head.reg_max > 1 else torch.full((4,), 1.5)
        for angle in getattr(head, f"{prefix}cv4", None) or []:
            angle[-1].weight.data.mul_(8)
    batch = torch.from_numpy(np.stack([resize(image, (SIZE, SIZE)) for image in images[:2]]))
    with torch.no_grad():
        yolo.model.train()(batch.permute(0, 3, 1, 2) / 255)
    yolo.ckpt = {}
    yolo.save(path)
    return path


def distances(peer: Any, ours: Detector, image: np.ndarray, batch: int) -> np.ndarray:
    """From each box of either side to the other's nearest of that class and score, in pixels of the image."""
    result = peer.predict([image[..., ::-1].copy()] * batch, imgsz=SIZE, max_det=10_000)[0].numpy()
    theirs, detections = result.boxes if result.obb is None else result.obb, ours(image)
    theirs = theirs[area(clip(theirs.xyxy, *image.shape[1::-1])) > 0]  # it keeps boxes that lie wholly in the padding
    corners = GEOMETRIES["box"].corners(theirs.xyxy) if result.obb is None else theirs.xyxyxyxy
    alike = (theirs.cls[:, None] == detections.labels) & (np.abs(theirs.conf[:, None] - detections.scores) < 1e-3)
    first, second = np.nonzero(alike)
    gaps = np.full(alike.shape, np.inf)
    gaps[alike] = np.abs(corners[first, :, None] - detections.polygons[second, None]).max(3).min(2).max(1)
    return np.concatenate([gaps.min(axis, initial=np.inf) for axis in (0, 1)])


if __name__ == "__main__":
    sys.exit(main())
