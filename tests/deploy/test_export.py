import json

import cv2
import numpy as np
import onnx
import pytest
import torch

from helpers.deploy_cases import (
    NARROW_SPEC,
    SIZE,
    THIN,
    assert_alike,
    assert_found,
    crowd_weights,
    run_alone,
    scene,
    write_weights,
)
from helpers.zoo_cases import NARROW_BASELINES, spec_of
from sora_det import Detector, UserError
from sora_det.cli.main import main
from sora_det.deploy import exporter, graph, operators
from sora_det.deploy.tensorrt import check_limits
from sora_det.geometry.resize import fitted_shape, to_canvas
from sora_det.inference.runtimes import graph_runtime
from sora_det.inference.runtimes.onnx_runtime import open_session
from sora_det.inference.scale import ScaleRule, SourceFacts
from sora_det.weights.spec import ModelSpec, Preprocessing, Scale
from sora_det.workflows import export as workflow
from sora_det.workflows.export import export

EXACT = {"precision": "float32", "scoring": True}


@pytest.mark.parametrize("to", ["onnx", "openvino"])
def test_the_graph_alone_takes_raw_images_to_the_boxes_of_the_weights(exports, narrow_weights, to):
    # Doubled pixels shrink back exactly, so both sides see the same input.
    images = np.stack([scene((70, 128), seed).repeat(2, 0).repeat(2, 1) for seed in range(3)])
    outputs = run_alone(exports[to], images, INFERENCE_PRECISION_HINT="f32")
    assert [each.shape for each in outputs] == [(3, 500, 4), (3, 500), (3, 500)]
    for expected, *columns in zip(Detector(narrow_weights, **EXACT)(list(images)), *outputs, strict=True):
        assert_found(expected, *columns)


def test_openvinos_default_precision_does_not_move_pixels_or_boxes(tmp_path):
    path = export(crowd_weights(tmp_path / "w.safetensors"), "openvino", tmp_path / "m.xml", frame=(672, 896)).path
    boxes, scores, _ = run_alone(path, cv2.resize(scene(), (896, 672))[None])
    cells = boxes[0] / (4 * 7)
    assert (scores > 0.5).sum() == 500
    np.testing.assert_allclose(cells, cells.round(), atol=0.1 / (4 * 7))
    with pytest.raises(RuntimeError, match="shape"):
        run_alone(path, scene()[None])
    assert Detector(path)(scene()).names == ["car"] * 768


def test_the_graph_resizes_as_opencv_does(exports):
    model = onnx.load(exports["onnx"])
    model.graph.output.append(onnx.ValueInfoProto(name="canvas"))
    session = open_session(model.SerializeToString(), 1)
    rng = np.random.default_rng(0)
    for shape in [
        (1, 1),
        (2, 900),
        (128, 128),
        (133, 256),
        (135, 256),
        *map(tuple, rng.integers(3, 700, (12, 2)).tolist()),
    ]:
        image = rng.integers(256, size=(*shape, 3), dtype=np.uint8)
        [canvas] = session.run(["canvas"], {"images": image[None]})
        np.testing.assert_allclose(canvas, to_canvas([image], fitted_shape(shape, SIZE)), atol=1, err_msg=str(shape))


@pytest.mark.parametrize("to", ["onnx", "tensorrt"])
def test_hundreds_of_one_class_survive_a_static_export(tmp_path, to, capsys):
    weights, path = crowd_weights(tmp_path / "w.safetensors"), tmp_path / "m.onnx"
    rows = ["--max-detections", "700"] if to == "onnx" else []
    assert main(["export", str(weights), "--to", to, "--out", str(path), "--static", "256x192", "--json", *rows]) == 0
    assert json.loads(capsys.readouterr().out)["path"] == str(path)
    image = scene((192, 256))
    _, scores, labels = run_alone(path, image[None])
    assert ((scores > 0.5) & (labels == 0)).sum() == (700 if rows else 500)
    with pytest.raises(Exception, match=r"(?i)dimension|shape"):
        run_alone(path, scene()[None])
    assert Detector(path, runtime="onnxruntime")(scene()).names == ["car"] * 768


def test_without_nms_the_graph_ends_at_the_candidates(thin_weights, tmp_path):
    path = export(thin_weights, "onnx", tmp_path / "m.onnx", nms=False, size=64, frame=(48, 64), batch=2).path
    assert "NonMaxSuppression" not in {node.op_type for node in onnx.load(path).graph.node}
    _, scores, _ = run_alone(path, np.stack([scene((48, 64))] * 2))
    assert scores.shape == (2, 10_000)
    assert 500 < (scores[0] > 0).sum() <= 3 * (16**2 + 8**2 + 4**2 + 2**2)
    assert_alike(
        Detector(thin_weights, size=64, **EXACT)(scene()), Detector(path, runtime="onnxruntime", **EXACT)(scene())
    )


@pytest.mark.parametrize(("to", "name"), [("tensorrt", "m.onnx"), ("openvino", "m.xml")])
def test_yolov9_th_keeps_its_windows_at_every_size(tmp_path, to, name, shallow_yolov9):
    spec = ModelSpec(spec_of("yolov9_th_s_visdrone").architecture, ("car",), Preprocessing(96))
    weights = write_weights(tmp_path / "w.safetensors", spec)
    path = export(weights, to, tmp_path / name).path
    options = {**EXACT, "size": 128}
    assert_alike(Detector(weights, **options)(scene((128, 128))), Detector(path, **options)(scene((128, 128))))


@pytest.mark.parametrize("config", ["faster_rcnn_visdrone", "cascade_rcnn_visdrone"])
def test_an_rcnn_exports_to_onnx(config, tmp_path):
    spec = ModelSpec(spec_of(config, NARROW_BASELINES[config]).architecture, NARROW_SPEC.classes, Preprocessing(SIZE))
    weights = write_weights(tmp_path / "w.safetensors", spec)
    path = export(weights, "onnx", tmp_path / "m.onnx").path
    assert_alike(Detector(weights, **EXACT)(scene((128, 70))), Detector(path, **EXACT)(scene((128, 70))))
    with pytest.raises(UserError, match="cannot run an R-CNN"):
        export(weights, "openvino", tmp_path / "m.xml")


@pytest.mark.parametrize(
    ("backbone", "to", "name"),
    [
        ({"name": "test_resnet", "deepest": 16}, "onnx", "m.onnx"),
        ({"name": "test_vit", "window": 64}, "openvino", "m.xml"),
    ],
)
def test_a_timm_backbone_exports(tmp_path, backbone, to, name):
    architecture = {**THIN, "backbone": {"type": "TimmBackbone", **backbone}}
    spec = ModelSpec(architecture, NARROW_SPEC.classes, Preprocessing(96, mean=(0.5, 0.4, 0.3), std=(0.2,) * 3))
    result = export(write_weights(tmp_path / "w.safetensors", spec), to, tmp_path / name, nms=False)
    assert 0 < result.pixels < 0.01


def test_another_size_multiplies_the_stored_scale_as_it_does_for_a_detector():
    scale = Scale(frames=False, zoom=0.5, gsd=0.6, object_sides=(8,))
    before = ModelSpec(THIN, ("tree",), Preprocessing(128, scale=scale))
    after = workflow._changed(before, 256, None).preprocessing
    assert after.scale.object_sides == (16,)
    for gsd in (None, 0.15):
        source = SourceFacts((900, 4000), gsd)
        plans = [rule.plan(source) for rule in (ScaleRule(before.preprocessing, 256), ScaleRule(after))]
        assert plans[0].windows == plans[1].windows


def _shifted_fusion(network, fuse=exporter.fuse):
    fused = fuse(network)
    fused.head.cls[0][2].bias += 0.2
    return fused


@pytest.mark.parametrize(
    ("module", "name", "fault", "stage"),
    [
        (exporter, "fuse", _shifted_fusion, "its candidates differ"),
        (graph_runtime, "to_canvas", lambda *given: to_canvas(*given)[:, ::-1].copy(), "SORA-DET's runtime differ"),
        (graph, "PAD_VALUE", 0, "resizes images wrongly"),
        (graph, "suppress", lambda found, n, _, *rest: operators.suppress(found, n, 0.2, *rest), "final boxes differ"),
    ],
)
def test_an_export_that_differs_is_not_written(thin_weights, tmp_path, monkeypatch, module, name, fault, stage):
    (tmp_path / "m.onnx").write_bytes(b"earlier")
    monkeypatch.setattr(module, name, fault)
    with pytest.raises(UserError, match=stage):
        export(thin_weights, "onnx", tmp_path / "m.onnx")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"m.onnx": b"earlier"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--to", "tensorrt", "--out", "m.engine"], "ends in .onnx"),
        (["--to", "openvino", "--out", "m.onnx"], "an .xml file or a folder"),
        (["--to", "openvino", "--out", "other.xml"], "no part of an earlier export"),
        (["--to", "onnx", "--out", "m.onnx", "--static", "90000x64"], "--static: 90000 is out of range"),
        (["--to", "onnx", "--out", "m.onnx", "--static", "4000x3000", "--batch", "8"], "Lower --batch"),
        (["--to", "onnx", "--out", "m.onnx", "--int8", "absent"], "absent"),
        (["--to", "onnx", "--out", "m.onnx", "--max-drop", "1"], "is for --int8"),
    ],
)
def test_mistakes_get_one_message(thin_weights, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.bin").write_bytes(b"mine")
    assert main(["export", str(thin_weights), *arguments]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["other.bin"]


def test_tensorrts_limits_catch_a_graph_for_another_runtime(exports):
    with pytest.raises(UserError, match="constant K up to 3839"):
        check_limits(onnx.load(exports["onnx"]))
    for body, fault in (("y = Relu(x)", "Relu does not take UINT8"), ("y = Unique(x)", "Unique is not among")):
        with pytest.raises(UserError, match=fault):
            check_limits(
                onnx.parser.parse_model(f'<opset_import: ["": 17]> g (uint8[4] x) => (uint8[N] y) {{ {body} }}')
            )


def test_whole_number_fitting_agrees_with_the_hosts():
    for shape in np.random.default_rng(0).integers(1, 5000, (300, 2)).tolist():
        assert tuple(graph.fitted(torch.tensor(shape), 640).tolist()) == fitted_shape(shape, 640)


def test_a_full_temporary_folder_is_named(thin_weights, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("basic_ios::clear: iostream error")  # all that OpenVINO says of it

    monkeypatch.setattr("openvino.save_model", fail)
    with pytest.raises(UserError, match="TMPDIR"):
        export(thin_weights, "openvino", tmp_path / "model")
    assert not list(tmp_path.iterdir())
