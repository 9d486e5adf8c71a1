import json
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from helpers.deploy_cases import assert_alike, scene
from helpers.predict_cases import records, save_photo, save_video
from sora_det import Detector, UserError
from sora_det.workflows.info import describe

EXACT = {"precision": "float32", "scoring": True}


@pytest.mark.parametrize(
    ("to", "runtime", "options", "sources"),
    [
        ("onnx", "onnxruntime", {"batch": 2}, slice(4)),
        ("onnx", "onnxruntime", {"tta": True}, slice(1)),
        ("onnx", "openvino", {"tile": 128}, slice(3, 4)),
        ("openvino", None, {"batch": 2}, slice(4)),
    ],
)
def test_exports_detect_as_their_weights_do(exports, narrow_weights, to, runtime, options, sources, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr("sora_det.inference.runtimes.openvino_runtime.MAX_COMPILED_SHAPES", 1)
    images = [scene(shape, seed) for seed, shape in enumerate([(96, 128), (150, 60), (96, 128), (70, 300)])][sources]
    wanted = Detector(narrow_weights, **EXACT, **options)(images)
    for pair in zip(wanted, Detector(exports[to], runtime=runtime, **EXACT, **options)(images), strict=True):
        assert_alike(*pair)


def test_commands_run_exports_without_torch_mmdet_or_telemetry(exports, narrow_weights, scenes, tmp_path):
    photo, video = save_photo(tmp_path / "a.jpg", scene((200, 300))), save_video(tmp_path / "b.mp4", [scene()] * 3)
    folder, graph = exports["openvino"].parent, exports["onnx"]
    commands = [
        ["predict", photo, video, "--weights", folder, "--tile", 128, "--conf", 0.02, "--out", tmp_path / "out"],
        ["test", graph, "--data", scenes, "--runtime", "onnxruntime", "--out", tmp_path / "test", "--json"],
        ["info", folder, "--json"],
    ]
    script = f"""
import os, sys
from sora_det.cli.main import main
for command in {[list(map(str, command)) for command in commands]}:
    assert main(command) == 0
assert not {{"torch", "torchvision", "mmdet", "mmengine"}} & set(sys.modules)
assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    scores, facts = map(json.loads, done.stdout.splitlines()[-2:])
    assert "AP" in scores
    assert facts | {"int8": None, "skipping": None} == describe(narrow_weights)  # which exports do not have
    assert {row["file_name"] for row in records(tmp_path / "out")} == {"a.jpg", "b.mp4"}


def test_the_small_install_lists_what_the_package_itself_asks_for():
    root = Path(__file__).parents[2]
    project = (root / "pyproject.toml").read_text().replace("opencv-contrib", "opencv")
    lines = (root / "requirements-detect.txt").read_text().splitlines()
    assert [line for line in lines if not line.startswith("#") and f'"{line}"' not in project] == []


def _external(model):
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights.data")


def _external_in_an_attribute(model):
    tensor = next(node for node in model.graph.node if node.op_type == "Constant").attribute[0].t
    onnx.external_data_helper.set_external_data(tensor, "weights.data")


def _describe(model, **changes):
    model.metadata_props[0].value = json.dumps({**json.loads(model.metadata_props[0].value), **changes})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_external, "tensors in other files"),
        (_external_in_an_attribute, "tensors in other files"),
        (lambda model: setattr(model.graph.node[5], "domain", "com.example"), "custom"),
        (lambda model: model.ClearField("metadata_props"), "no SORA-DET model description"),
        (lambda model: _describe(model, format_version=99), "Upgrade SORA-DET"),
        (lambda model: _describe(model, classes=["one"]), "scores 3 classes and names 1"),
        (lambda model: model.graph.ClearField("initializer"), "cannot be run"),
    ],
)
def test_a_changed_onnx_file_is_refused(exports, tmp_path, change, message):
    model = onnx.load(exports["onnx"])
    change(model)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(UserError, match=message):
        Detector(tmp_path / "m.onnx", runtime="onnxruntime")(scene())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.bin", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "belongs to another export"),
        ("model.xml", lambda data: data[: len(data) // 2], "is damaged"),
        ("model.xml", lambda data: data.replace(b'version="opset1"', b'version="extension"', 1), "custom"),
        ("model.xml", lambda data: data.replace(b'offset="0"', b'offset="999999999"'), "cannot be run"),
        ("model.xml", lambda data: b"<annotation/>", "no SORA-DET model description"),
    ],
)
def test_a_changed_openvino_file_is_refused(exports, tmp_path, name, change, message):
    file = shutil.copytree(exports["openvino"].parent, tmp_path / "m") / name
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(UserError, match=message):
        Detector(tmp_path / "m")


def test_impossible_choices_are_named(exports, narrow_weights, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(exports["onnx"].read_bytes()[:5000])
    for weights, options, message in (
        (tmp_path / "cut.onnx", {}, "is damaged"),
        (tmp_path / "m.engine", {}, "machine code"),
        (exports["openvino"], {"runtime": "onnxruntime"}, "cannot be run by onnxruntime"),
        (exports["openvino"], {"device": "cuda"}, "on the CPU"),
        (exports["onnx"], {"runtime": "onnxruntime", "precision": "bfloat16"}, "in float32"),
        (exports["onnx"], {"device": "cuda:77"}, "cannot use CUDA on GPU 77"),
        (narrow_weights, {"runtime": "openvino"}, "exported models only"),
    ):
        with pytest.raises(UserError, match=message):
            Detector(weights, **options)
