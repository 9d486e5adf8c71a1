"""Oriented weights in each runtime and export."""

import msgspec
import numpy as np
import onnx
import pytest
import torch
from shapely import Polygon

from helpers.deploy_cases import (
    ORIENTED_SPEC,
    assert_alike,
    assert_found,
    lively_network,
    run_alone,
    scene,
    write_weights,
)
from sora_det import Detector, UserError
from sora_det.deploy import check, graph
from sora_det.deploy.calibration import record
from sora_det.deploy.exporter import Exporter
from sora_det.deploy.saving import save
from sora_det.geometry import oriented
from sora_det.geometry.detections import Detections, suppress
from sora_det.inference.runtimes.sparse_head import SparseHeadNetwork
from sora_det.inference.runtimes.torch_runtime import TorchRuntime
from sora_det.models.fusion import fuse
from sora_det.workflows.export import export

EXACT = {"precision": "float32", "scoring": True}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("oriented") / "w.safetensors", ORIENTED_SPEC)


@pytest.mark.parametrize("sparse", [True, False], ids=["the CPU's pass", "a GPU's pass"])
def test_pytorch_gives_the_plain_networks_oriented_candidates(sparse, monkeypatch):
    network, image = lively_network(ORIENTED_SPEC), scene((32, 64))
    with torch.no_grad():
        plain = [column[0] for column in network.candidates(torch.from_numpy(image).permute(2, 0, 1)[None], 10**6)]
    assert SparseHeadNetwork.fits(network)
    monkeypatch.setattr(SparseHeadNetwork, "fits", lambda _: sparse)
    monkeypatch.setattr("sora_det.inference.runtimes.torch_runtime.FIRST_TOP_K", 16)
    [detections] = TorchRuntime(network, ORIENTED_SPEC, "cpu", "float32").candidates([image], (32, 64), 0, None)
    assert detections.geometry == "oriented" and np.ptp(detections.boxes[:, 4]) > 1
    assert_found(detections, *plain, share=1)


def assert_like_the_weights(path, weights):
    """In our runtime, and in another program that applies NMS to the graph's candidates."""
    image = scene((32, 64)).repeat(2, 0).repeat(2, 1)  # doubled pixels shrink back exactly
    expected = Detector(weights, **EXACT)(image)
    assert_alike(expected, Detector(path, device="cpu", **EXACT)(image))
    boxes, scores, labels = (column[0] for column in run_alone(path, image[None], INFERENCE_PRECISION_HINT="f32"))
    candidates = Detections(boxes, scores, labels.astype(np.int64), expected.classes, "oriented")[scores > 0.001]
    assert_alike(expected, suppress(candidates, ORIENTED_SPEC.nms_iou, 500))


def test_an_onnx_graph_is_within_tensorrts_limits_and_ends_at_the_candidates(weights, tmp_path, caplog):
    caplog.set_level("INFO", "sora_det")
    path = export(weights, "tensorrt", tmp_path / "m.onnx").path
    assert "another program must too" in caplog.text
    assert_like_the_weights(path, weights)

    model = onnx.load(path)
    assert [side.dim_value for side in model.graph.output[0].type.tensor_type.shape.dim][1:] == [3839, 5]
    model.metadata_props[0].value = msgspec.structs.replace(ORIENTED_SPEC, geometry="box").to_json()
    onnx.save(model, path)
    with pytest.raises(UserError, match="its boxes are not of the geometry"):
        Detector(path, runtime="onnxruntime")(scene())


def test_openvino_exports_in_float_and_int8(weights, tmp_path):
    exporter = Exporter(lively_network(ORIENTED_SPEC), ORIENTED_SPEC, "openvino", tmp_path / "m.xml")
    save(exporter.in_float())
    assert_like_the_weights(tmp_path / "m.xml", weights)
    image = scene((64, 64))
    int8 = exporter.in_int8(record(fuse(lively_network(ORIENTED_SPEC)), [image]))
    assert exporter.check(int8).is_small
    exact, rounded = (Detector(model, **EXACT)(image) for model in (weights, int8))
    assert np.median(oriented.iou(exact.boxes[:30, None], rounded.boxes).max(1)) > 0.8


def test_the_graph_undoes_a_resize_as_the_host_does_and_drops_only_boxes_outside():
    rows = np.random.default_rng(0).uniform([-20, -20, 1, 1, -0.8], [90, 90, 40, 40, 0.8], (300, 5)).astype(np.float32)
    boxes, visible = graph._restore_oriented(torch.from_numpy(rows), torch.tensor([3, 3.02]), torch.tensor([192, 115]))
    expected = oriented.scale(rows, 3, 3.02)
    np.testing.assert_allclose(oriented.canonical(boxes.numpy()), expected, atol=1e-3)
    left, top, right, bottom = np.array([Polygon(corners).bounds for corners in oriented.corners(expected)]).T
    assert visible.tolist() == ((left < 192) & (top < 115) & (right > 0) & (bottom > 0)).tolist()


def test_the_check_sees_a_mirrored_angle_and_not_another_description():
    def one(*row):
        return Detections(np.float32([row]), np.float32([0.9]), np.zeros(1, np.int64), ("ship",), "oriented")

    ship = one(50, 50, 40, 10, 0.5)
    assert check.compare(ship, one(50, 50, 10, 40, 0.5 - np.pi / 2), 10).pixels < 1e-3
    assert not check.compare(ship, one(50, 50, 40, 10, -0.5), 10).is_small  # the two have the same bounds
