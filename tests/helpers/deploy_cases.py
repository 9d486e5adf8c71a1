"""Small networks whose outputs follow their input, and ways to compare what two detectors find."""

import numpy as np
import torch

from helpers.training_cases import ARCHITECTURE
from sora_det.compat.signal_stack import openvino_core
from sora_det.datasets.scenes import CLASSES, draw_scene
from sora_det.geometry.kinds import GEOMETRIES
from sora_det.inference.runtimes.onnx_runtime import open_session
from sora_det.models.build import build_network, oriented_architecture
from sora_det.weights.files import save_weights
from sora_det.weights.spec import ModelSpec, Preprocessing

SIZE = 128
NARROW_SPEC = ModelSpec(ARCHITECTURE, CLASSES, Preprocessing(SIZE))
THIN = {
    **{part: {**ARCHITECTURE[part], "depth": 0} for part in ("backbone", "neck")},
    "bbox_head": {"type": "DFLHead", "box_width": 16},
}
"""With fewer layers still, for tests of what surrounds the network: tracing and converting cost by the layer."""
THIN_SPEC = ModelSpec(THIN, CLASSES, Preprocessing(SIZE))
ORIENTED_SPEC = ModelSpec(oriented_architecture(THIN), CLASSES, Preprocessing(64), geometry="oriented")


def scene(shape=(96, 128), seed=0, bands=3):
    return np.dstack([draw_scene(seed + 100 * part, shape, 16).image for part in range(-(-bands // 3))])[..., :bands]


def lively_network(spec):
    """Fresh weights with batch norms set on scenes, so that scores spread out and boxes are a few cells wide."""
    torch.manual_seed(0)
    network = build_network(spec.architecture, len(spec.classes), spec.preprocessing)
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.uniform_(0.3, 0.6)
            module.bias.data.normal_(0.5, 0.2)
        elif name.startswith("head.cls") and name.endswith(".2") and name.count(".") == 3:
            module.weight.data.mul_(8)
            module.bias.data.fill_(-4)
        elif name.startswith("head.box") and name.endswith(".2") and name.count(".") == 3:
            module.bias.data[:64] = -0.7 * torch.arange(16.0).repeat(4)
            module.weight.data[64:].normal_(0, 0.5)  # an oriented head's angles
    with torch.no_grad():
        images = np.stack([scene(seed=seed, bands=len(spec.preprocessing.bands)) for seed in range(2)])
        network.train()(torch.from_numpy(images).permute(0, 3, 1, 2))
    return network.eval()


def write_weights(path, spec=NARROW_SPEC, network=None):
    save_weights(path, spec, (network or lively_network(spec)).state_dict())
    return path


def crowd_weights(path):
    """Every cell of the finest level holds one 4 px box of the first class, whatever the image: 768 in 128 x 96."""
    network = lively_network(THIN_SPEC)
    for level, (box, cls) in enumerate(zip(network.head.box, network.head.cls, strict=True)):
        box[2].weight.data.zero_()
        box[2].bias.data = torch.tensor([20.0, 20.0] + [0.0] * 14).repeat(4)
        cls[2].weight.data.div_(8)
        cls[2].bias.data = torch.tensor([-20.0 if level else 2.0, -20.0, -20.0])
    return write_weights(path, THIN_SPEC, network)


def run_alone(path, images, **settings):
    """As a program without SORA-DET would."""
    if path.suffix == ".onnx":
        return open_session(path.read_bytes(), 1).run(None, {"images": images})
    return openvino_core().compile_model(path, "CPU", settings)(images).to_tuple()


def assert_found(expected, boxes, scores, labels, share=0.98, least=20):
    """As many boxes, and nearly each with a twin within 0.5 px and 0.001: NMS may settle a near tie either way."""
    boxes, scores, labels = (np.asarray(column) for column in (boxes, scores, labels))
    assert len(expected) >= least
    assert abs(len(expected) - (scores > 0).sum()) <= (1 - share) * len(expected) + 1e-9
    own, other = np.nonzero((np.abs(expected.scores[:, None] - scores) <= 0.001) & (expected.labels[:, None] == labels))
    corners = GEOMETRIES[expected.geometry].corners(boxes)[other]
    turns = range(4) if expected.geometry == "oriented" else [0]
    gaps = np.min([np.abs(expected.polygons[own] - np.roll(corners, turn, 1)).max((1, 2)) for turn in turns], 0)
    assert len(np.unique(own[gaps <= 0.5])) >= share * len(expected)


def assert_alike(expected, found, **limits):
    assert found.classes == expected.classes
    assert_found(expected, found.boxes, found.scores, found.labels, **limits)
