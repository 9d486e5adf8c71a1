"""Networks built from the shipped configs, narrow forms of the baselines, and a batch for them."""

import numpy as np
import torch

from sora_det.engine.config import load_config
from sora_det.engine.settings import plain
from sora_det.models.build import build_network
from sora_det.models.losses.targets import GroundTruth
from sora_det.weights.spec import ModelSpec, Preprocessing

NO_BOXES = np.zeros((0, 4), np.float32)

_YOLO = {
    f"model.{part}.{factor}": value
    for part in ("backbone", "neck")
    for factor, value in (("widen_factor", 0.0625), ("deepen_factor", 0.1))
}
_RCNN = {
    "model.backbone": {"depth": 18, "base_channels": 8},
    "model.neck": {"in_channels": [8, 16, 32, 64], "out_channels": 16},
    "model.rpn_head": {"in_channels": 16, "feat_channels": 16},
    "model.roi_head.bbox_roi_extractor.out_channels": 16,
    "model.train_cfg.rpn_proposal": {"nms_pre": 100, "max_per_img": 50},
    "model.test_cfg.rpn": {"nms_pre": 100, "max_per_img": 50},
}
_BOX_HEAD = {"in_channels": 16, "fc_out_channels": 64}
NARROW_BASELINES = {
    "yolov5_x_visdrone": _YOLO,
    "yolov8_x_visdrone": _YOLO,
    "faster_rcnn_visdrone": {**_RCNN, "model.roi_head.bbox_head": _BOX_HEAD},
    "cascade_rcnn_visdrone": {**_RCNN, **{f"model.roi_head.bbox_head.{stage}": _BOX_HEAD for stage in range(3)}},
}


def spec_of(config, options=None):
    model = plain(load_config(config, options).model)
    settings = {key: model.pop(key) for key in ("type", "classes", "size", "nms_iou", "max_detections")}
    model.pop("preprocessing", None)
    return ModelSpec(model, tuple(settings["classes"]), Preprocessing(settings["size"]), settings["nms_iou"])


def network_of(config, options=None, classes=10, seed=0):
    torch.manual_seed(seed)
    return build_network(spec_of(config, options).architecture, classes)


def noise(height=64, width=96, count=2):
    pixels = np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def ground_truth(boxes=NO_BOXES, ignored=NO_BOXES):
    boxes, ignored = (np.asarray(each, np.float32) for each in (boxes, ignored))
    return GroundTruth(boxes, np.arange(len(boxes)) % 3, ignored)


def loss_of(network, images, ground_truths=None):
    """By default the first image has a tiny, a small and a large box and a region, and the second has nothing."""
    ground_truths = ground_truths or [
        ground_truth([[3, 3, 5, 5], [10, 12, 26, 30], [30, 2, 92, 62]], [[0, 40, 24, 64]]),
        ground_truth(),
    ]
    targets = network.make_targets(ground_truths, images.shape[2:])
    return network.loss(images, [each.to(images.device) for each in targets])
