import msgspec
import numpy as np
import pytest

from helpers.deploy_cases import NARROW_SPEC, assert_alike, lively_network, scene
from sora_det import Detector
from sora_det.deploy.exporter import Exporter
from sora_det.deploy.int8 import Plan
from sora_det.geometry.resize import to_canvas
from sora_det.inference.runtimes import openvino_head, openvino_runtime
from sora_det.inference.runtimes.loading import load_model
from sora_det.inference.runtimes.openvino_runtime import OpenVINORuntime

_HEAD = {**NARROW_SPEC.architecture["bbox_head"], "box_width": 32}
THIN_BOXES = msgspec.structs.replace(NARROW_SPEC, architecture={**NARROW_SPEC.architecture, "bbox_head": _HEAD})


@pytest.mark.parametrize("int8", [False, True])
def test_boxes_at_chosen_cells_are_the_whole_graphs(exports, int8, tmp_path, monkeypatch):
    export = load_model(exports["onnx"])
    if int8:
        exporter = Exporter(lively_network(THIN_BOXES), THIN_BOXES, "openvino", tmp_path / "m.xml")
        export = exporter.in_int8([scene()], Plan(("head.box.0.1.conv",)))
    canvas = to_canvas([scene(seed=seed) for seed in range(2)], (96, 128))
    sparse = OpenVINORuntime(export, "float32")._run(canvas, False)[0]
    monkeypatch.setattr(openvino_runtime, "split_boxes", lambda model: (model, None))
    whole = OpenVINORuntime(export, "float32")._run(canvas, False)[0]
    for cost in (0, 10**6):  # every cell as a patch, edges and corners too; then the level as a map
        monkeypatch.setattr(openvino_head, "_CELL_COST", cost)
        for ours, wanted in zip(sparse, whole, strict=True):
            assert isinstance(ours, openvino_head.BoxLogits)
            for anchors in (np.arange(len(wanted)), np.array([5, len(wanted) - 1]), np.zeros(0, int)):
                np.testing.assert_allclose(ours[anchors], wanted[anchors], atol=0.05 if int8 else 1e-4)


def test_another_kind_of_head_is_run_whole(tmp_path):
    network = lively_network(NARROW_SPEC)
    conv = network.head.box[0][1].conv
    conv.dilation = conv.padding = (2, 2)
    exporter = Exporter(network, NARROW_SPEC, "openvino", tmp_path / "m.xml")
    export = exporter.in_float()
    assert OpenVINORuntime(export, None)._branch is None
    assert exporter.check(export).is_small


def test_a_box_branch_narrower_than_its_output_gives_the_same_boxes_in_pytorch_and_openvino(tmp_path):
    network, exact = lively_network(THIN_BOXES), {"precision": "float32", "conf": 0.001}
    assert network.head.box[0][2].weight.shape[:2] == (64, 32)
    export = Exporter(network, THIN_BOXES, "openvino", tmp_path / "m.xml").in_float()
    assert OpenVINORuntime(export, None)._branch is not None
    assert_alike(Detector.from_network(network, THIN_BOXES, **exact)(scene()), Detector(export, **exact)(scene()))
