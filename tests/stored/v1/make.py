"""How `samples.tar.xz` and `expected.json` were made, with the release of commit d58964d.

They stand for what users hold, so they are never made again. A new format version gets a folder of its own.
"""

import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import torch
from sora_det.common.spec import ModelSpec
from sora_det.models.classifier import ClassifierSpec, CropClassifier
from sora_det.models.weights import load_checkpoint, save_weights

from sora_det import Detector
from sora_det.datasets.scenes import CLASSES, write_scenes
from sora_det.models.build import build_network
from sora_det.workflows.export import export
from sora_det.workflows.info import describe
from sora_det.workflows.score import score_results
from sora_det.workflows.test import test
from sora_det.workflows.train import train

HERE = Path(__file__).absolute().parent
EPOCHS = 150
IMAGE = "data/images/val/0000.jpg"
ARCHITECTURE = {
    "backbone": {"type": "SORABackbone", "widths": [8, 8, 8, 8, 8], "depth": 1},
    "neck": {"type": "SBFPN", "widths": [8, 8, 8, 8], "depth": 1},
    "bbox_head": {"type": "DFLHead"},
}
# Every step sees the same four images unchanged, so a resume depends on the checkpoint and on no random draw.
OPTIONS = {
    **{f"model.{part}.{key}": ARCHITECTURE[part][key] for part in ("backbone", "neck") for key in ("widths", "depth")},
    "train_dataloader.dataset.augmentation": {
        "mosaic": 0,
        "scale": (1, 1),
        "translate": 0,
        "flip": 0,
        "hsv": (0, 0, 0),
    },
    "optim_wrapper.images_per_step": 4,
    "optim_wrapper.precision": "float32",
    "optim_wrapper.optimizer.lr": 0.02,
    "default_hooks.param_scheduler.warmup_epochs": 0,
    "default_hooks.ema.ramp": 100,
    "default_hooks.checkpoint.interval": 50,
    "train_cfg.val_interval": 50,
}
KEPT = [
    "data",
    *(f"run/{name}" for name in ("last.pth", "last.safetensors", "best.safetensors", "last_checkpoint")),
    *(f"run/{name}" for name in ("history.json", "scores.json", "sora_det_visdrone.py")),
    *(f"run/test/{name}" for name in ("scores.json", "predictions.json")),
    "model.onnx",
    "openvino",
    "classifier.safetensors",
]


def thin(module, kept):
    """Zero all but a few channels of layers whose width is fixed. They stay zero in training, and so compress."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data[kept:] = 0
        elif isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.weight.data[:, kept:] = 0
            if layer.bias is None:
                layer.weight.data[kept:] = 0


def found(weights, **options):
    each = Detector(weights, precision="float32", device="cpu", conf=0.05, **options)(IMAGE)
    return {"boxes": each.boxes.tolist(), "scores": each.scores.tolist(), "names": each.names}


def main():
    torch.manual_seed(0)
    data = write_scenes(Path("data"), train=4, val=0, size=96, length=16)
    for kind in ("images", "labels"):
        shutil.copytree(data / kind / "train", data / kind / "val")
    network = build_network(ARCHITECTURE, len(CLASSES))
    thin(network.head.box, 8)
    save_weights("start.safetensors", ModelSpec(ARCHITECTURE, CLASSES), network.state_dict())
    train(
        "sora_det_visdrone", data, work_dir="run", epochs=EPOCHS, size=96, weights="start.safetensors", options=OPTIONS
    )
    test(["run/best.safetensors"], data, out="run", precision="float32", max_detections=20)
    export("run/best.safetensors", "onnx", "model.onnx")
    export("run/best.safetensors", "openvino", "openvino")
    classifier = CropClassifier(ClassifierSpec(CLASSES, 0.6))
    thin(classifier, 3)
    classifier.resnet.fc.weight.data *= 20
    for _ in range(30):
        classifier(torch.rand(4, 64, 64, 3) * 255)
    classifier.save("classifier.safetensors")

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(HERE / "samples.tar.xz", "w:xz", preset=9) as archive:
        for name in KEPT:
            archive.add(name, filter=anonymous)

    models = ("run/best.safetensors", "run/last.pth", "model.onnx", "openvino")
    expected = {
        "info": describe(models[0]),
        "found": {name: found(name) for name in models},
        "rescored": found(models[0], classifier="classifier.safetensors"),
        "scores": score_results(data, "run/test").summary,
    }
    before = load_checkpoint("run/last.pth")
    train("sora_det_visdrone", data, work_dir="run", epochs=EPOCHS + 1, resume=True)
    after = load_checkpoint("run/last.pth")
    name = "network.head.cls.0.2.weight"
    expected["resumed"] = {
        "loss": after["training"]["history"][-1]["loss"],
        "tensor": name,
        "live_step": (after["training"]["live"][name] - before["training"]["live"][name]).flatten().tolist(),
        "averaged_step": (after["state_dict"][name] - before["state_dict"][name]).flatten().tolist(),
    }
    rounded = json.loads(json.dumps(expected), parse_float=lambda text: float(f"{float(text):.6g}"))
    (HERE / "expected.json").write_text(json.dumps(rounded) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
