"""Ultralytics' exports, as small graphs of their form. benchmarks/yolo_exports.py compares real ones with the peer."""

import json
import pickle
import zipfile

import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from helpers.predict_cases import save_raster
from sora_det import Detector, UserError
from sora_det.cli.main import main
from sora_det.inference.runtimes.probiou import fast_nms

NAMES = {0: "car", 1: "it's a van"}


def write_graph(path, nodes, constants, shape, dtype=np.float32, **metadata):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes,
        "main_graph",
        [helper.make_tensor_value_info("images", kind, shape)],
        [helper.make_tensor_value_info("output0", kind, [None] * 3)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    facts = {"author": "Ultralytics", "task": "detect", "stride": 32, "imgsz": [64, 64], "names": NAMES, **metadata}
    helper.set_model_props(model, {key: str(value) for key, value in facts.items()})
    onnx.save(model, path)
    return path


def fixed_output(path, output, shape=(1, 3, 64, 64), dtype=np.float32, **metadata):
    """Gives `output` for every image."""
    nodes = [
        helper.make_node("ReduceMax", ["images"], ["peak"], axes=[1, 2, 3], keepdims=0),
        helper.make_node("Unsqueeze", ["peak", "axes"], ["column"]),
        helper.make_node("Mul", ["column", "zero"], ["zeros"]),
        helper.make_node("Add", ["zeros", "rows"], ["output0"]),
    ]
    constants = {"axes": [1, 2], "zero": dtype(0), "rows": np.array(output, dtype)}
    return write_graph(path, nodes, constants, shape, dtype, **metadata)


def pixel_finder(path, shape, **metadata):
    """Each pixel of the input is an anchor: a 1 px box at (red, green), whose scores are its blue and 0."""
    weights = np.zeros((6, 3, 1, 1), np.float32)
    weights[0, 0], weights[1, 1], weights[4, 2] = 255, 255, 1
    nodes = [
        helper.make_node("Conv", ["images", "weights", "bias"], ["maps"]),
        helper.make_node("Reshape", ["maps", "flat"], ["output0"]),
    ]
    constants = {"weights": weights, "bias": np.float32([0, 0, 1, 1, 0, 0]), "flat": [0, 6, -1]}
    return write_graph(path, nodes, constants, shape, **metadata)


# Centre, size and two scores. The second overlaps the first by 0.82, and the third is the first in another class.
ANCHORS = np.array(
    [[20, 30, 10, 8, 0.9, 0.6], [21, 30, 10, 8, 0.8, 0], [20, 30, 10, 8, 0, 0.5], [60, 44, 12, 12, 0.3, 0]]
    + [[9, 20, 4, 4, 0.2, 0.1]] * 3
).T
WIDE = np.zeros((100, 200, 3), np.uint8)  # fits 64 px as 32 x 64, below 16 rows of padding


@pytest.mark.parametrize(("runtime", "dtype"), [(None, np.float32), ("openvino", np.float32), (None, np.float16)])
def test_anchors_get_their_best_class_and_nms_and_leave_the_letterbox(tmp_path, runtime, dtype):
    detections = Detector(fixed_output(tmp_path / "m.onnx", ANCHORS, dtype=dtype), runtime=runtime)(WIDE)
    assert detections.names == ["car", "it's a van", "car"]
    np.testing.assert_allclose(detections.scores, [0.9, 0.5, 0.3], atol=1e-3)
    expected = np.array([[15, 10, 25, 18], [15, 10, 25, 18], [54, 22, 64, 32]]) * 200 / 64
    np.testing.assert_allclose(detections.boxes, expected, atol=1e-3)


@pytest.mark.parametrize("metadata", [{"end2end": True}, {"args": {"nms": True, "opset": None}}])
def test_final_rows_are_not_suppressed_again_and_their_limits_are_told(tmp_path, metadata, caplog):
    rows = [[8, 24, 24, 40, 0.9, 1], [8, 24, 24, 41, 0.8, 1], [0, 16, 8, 24, 0.3, 0]]
    detector = Detector(fixed_output(tmp_path / "m.onnx", rows, **metadata))
    assert detector(WIDE, conf=0.5).boxes.tolist() == [[25, 25, 75, 75], [25, 25, 75, 78.125]]
    assert not caplog.messages
    assert [len(detector(WIDE, conf=0.1)) for _ in range(2)] == [3, 3]
    assert sum("at most 3 boxes" in message for message in caplog.messages) == 1
    assert sum("below 0.25" in message for message in caplog.messages) == ("args" in metadata)


# Centre, size, two scores and angle. By ProbIoU the second clashes with the first, and the third with only the second.
# The fourth lies beside the first, and the fifth is the first in another class.
SHIPS = np.array(
    [
        [20, 32, 24, 4, 0.9, 0, np.pi / 4],
        [23, 35, 24, 4, 0.8, 0, np.pi / 4],
        [26, 38, 24, 4, 0.7, 0, np.pi / 4],
        [24, 28, 4, 24, 0.6, 0, -np.pi / 4],
        [20, 32, 24, 4, 0, 0.5, np.pi / 4],
    ]
)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("final", [False, True])
def test_oriented_boxes_get_fast_nms_unless_they_are_final(tmp_path, runtime, final):
    rows = np.column_stack([SHIPS[:, :4], SHIPS[:, 4:6].max(1), SHIPS[:, 4:6].argmax(1), SHIPS[:, 6]])
    path = fixed_output(tmp_path / "m.onnx", rows if final else SHIPS.T, task="obb", end2end=final)
    detections, kept = Detector(path, runtime=runtime)(WIDE), slice(None) if final else [0, 3, 4]
    assert (detections.geometry, detections.labels.tolist()) == ("oriented", rows[kept, 5].tolist())
    expected = [[x * 3.125, (y - 16) * 3.125, 75, 12.5, np.pi / 4] for x, y in SHIPS[kept, :2]]
    np.testing.assert_allclose(detections.boxes, expected, atol=1e-3)


def test_a_sort_that_was_exported_with_a_scalar_k_runs(tmp_path):
    nodes = [
        helper.make_node("Size", ["scores"], ["count"]),
        helper.make_node("TopK", ["scores", "count"], ["sorted", "order"]),
        helper.make_node("Gather", ["rows", "order"], ["output0"], axis=1),
    ]
    rows = np.float32([[[20, 32, 24, 4, 0.5, 0, 1], [40, 32, 24, 4, 0.9, 1, 1]]])
    constants, facts = {"rows": rows, "scores": rows[0, :, 4]}, {"task": "obb", "args": {"nms": True}}
    path = write_graph(tmp_path / "m.onnx", nodes, constants, (1, 3, 64, 64), **facts)
    assert Detector(path)(WIDE).labels.tolist() == [1, 0]


def test_an_oriented_boxs_sides_are_scaled_as_ultralytics_scales_them(tmp_path):
    path = fixed_output(tmp_path / "m.onnx", [[32, 32, 40, 8, 0.9, 0, 1.2]], task="obb", end2end=True)
    [box] = Detector(path)(np.zeros((105, 640, 3), np.uint8)).boxes  # seen as 10 x 64, below 27 rows of padding
    np.testing.assert_allclose(box, [320, 52.5, 400, 84, 1.2], atol=1e-3)


@pytest.mark.parametrize("threshold", [0.2, 0.7])
def test_fast_nms_agrees_with_gaussians_compared_on_a_grid(threshold):
    rng = np.random.default_rng(0)
    rows, labels = rng.uniform([-4, -4, 8, 4, -2], [4, 4, 14, 9, 2], (60, 5)), rng.integers(2, size=60)
    rows[:, :2] *= 1 if threshold > 0.5 else 5
    x, y = np.mgrid[-40:40:0.5, -40:40:0.5].reshape(2, 1, -1) - rows.T[:2, :, None]
    width, height, angle = rows.T[2:, :, None]
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    density = np.exp(-6 * ((along / width) ** 2 + (across / height) ** 2))
    roots = np.sqrt(density / density.sum(1, keepdims=True))
    clash = (1 - np.sqrt((1 - roots @ roots.T).clip(min=0)) > threshold) & (labels[:, None] == labels)
    kept = fast_nms(rows, labels, threshold)
    assert 10 < kept.sum() < 50 and kept.tolist() == (~np.triu(clash, 1).any(0)).tolist()


@pytest.mark.parametrize(
    ("shape", "source", "resized", "corner", "canvas"),
    [
        ((1, 3, 64, 64), (101, 200), (32, 64), (16, 0), (64, 64)),
        ((1, 3, 64, 64), (30, 17), (64, 36), (0, 14), (64, 64)),
        ((2, 3, 32, 64), (90, 99), (32, 35), (0, 14), (32, 64)),
        (("batch", 3, "height", "width"), (65, 200), (21, 64), (5, 0), (32, 64)),
    ],
)
def test_the_graph_is_fed_bilinear_rgb_in_the_middle_of_grey(tmp_path, shape, source, resized, corner, canvas):
    runtime = Detector(pixel_finder(tmp_path / "m.onnx", shape))._lead
    image, outputs = np.random.default_rng(0).integers(256, size=(*source, 3), dtype=np.uint8), []
    run = runtime._run
    runtime._run = lambda *given, **options: outputs.append(run(*given, **options)) or outputs[-1]
    assert len(Detector(runtime, conf=0.9)([image] * 3)) == 3
    expected = np.full((*canvas, 3), 114)
    expected[corner[0] :, corner[1] :][: resized[0], : resized[1]] = cv2.resize(image, resized[::-1])
    seen = outputs[-1][0][0, [0, 1, 4]].T * [1, 1, 255]
    np.testing.assert_allclose(seen.reshape(*canvas, 3), expected, atol=1e-3)


@pytest.mark.parametrize(("task", "output"), [("detect", ANCHORS), ("obb", SHIPS.T)])
def test_the_commands_take_it(tmp_path, scenes, capsys, task, output):
    classes = Detector(fixed_output(tmp_path / "m.onnx", output, shape=(1, 1, 64, 64), task=task)).classes
    photo = next(scenes.rglob("*.jpg"))
    for command in (
        ["predict", photo, "--weights", tmp_path / "m.onnx", "--out", tmp_path / "out"],
        ["test", tmp_path / "m.onnx", "--data", scenes, "--out", tmp_path / "test"],
        ["info", tmp_path / "m.onnx"],
        ["info", tmp_path / "m.onnx", "--json"],
    ):
        assert main(list(map(str, command))) == 0
    assert tuple(json.loads(capsys.readouterr().out.splitlines()[-1])["classes"]) == classes == tuple(NAMES.values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "obb"}, "names 2 classes.*yolo export"),
        ({"task": "segment"}, "masks"),
        ({"head": "RTDETRDecoder"}, "RT-DETR"),
        ({"shape": (1, 10, 64, 64)}, "takes 10 bands"),
        ({"shape": (1, 3, 64, 10**6)}, "its input is not"),
        ({"names": {0: "car"}}, "names 1 classes.*yolo export"),
        ({"names": {1: "car", 2: "van"}}, "not numbered from 0"),
        ({"names": "{0: open('made', 'w')}"}, "metadata is damaged"),
        ({"names": "[" * 5000}, "metadata is damaged"),
        ({"imgsz": "big"}, "metadata is damaged"),
    ],
)
def test_other_graphs_are_refused(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        Detector(fixed_output(tmp_path / "m.onnx", ANCHORS, **changes))(WIDE)
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_a_pt_file_is_refused_unread_with_the_command_that_exports_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.load", None)
    with zipfile.ZipFile("my best.pt", "w") as archive:
        archive.writestr("best/data.pkl", pickle.dumps({"model": TensorProto}))
    (tmp_path / "cut.pt").write_bytes((tmp_path / "my best.pt").read_bytes()[:40])
    for name, argument in (("my best.pt", "'model=my best.pt'"), ("cut.pt", "model=cut.pt"), ("n.pt", "model=n.pt")):
        with pytest.raises(UserError, match=f"yolo export {argument} format=onnx$"):
            Detector(name)


def test_a_raster_is_cut_into_tiles_that_a_fixed_input_holds_unshrunk(tmp_path, caplog):
    raster = save_raster(tmp_path / "ortho.tif", np.zeros((200, 300, 3), np.uint8))
    detections = Detector(fixed_output(tmp_path / "m.onnx", ANCHORS), conf=0.85)(raster)
    assert detections.scale.zoom == 1 and len(detections) >= 4 * 5
    np.testing.assert_allclose(np.median(detections.boxes[:, 2:] - detections.boxes[:, :2], 0), [10, 8], atol=0.01)
    assert not caplog.messages
