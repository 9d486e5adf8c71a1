import gc
import json
import runpy
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
import torch
from mmdeploy.apis import inference_model, torch2onnx
from mmdeploy.core import RewriterContext
from mmdeploy.pytorch.functions.multi_head_attention_forward import scaled_dot_product_attention__default
from mmdeploy.utils import IR

from helpers.deploy_cases import ORIENTED_SPEC, SIZE, THIN, assert_found, crowd_weights, scene, write_weights
from helpers.predict_cases import save_photo
from helpers.zoo_cases import NARROW_BASELINES, spec_of
from sora_det import Detector, UserError
from sora_det.deploy.tensorrt import check_limits
from sora_det.engine.config import load_config
from sora_det.weights.spec import ModelSpec, Preprocessing
from sora_det.workflows.mmdeploy import convert, load_deploy_config

ROOT = Path(__file__).parents[2]


@pytest.fixture
def photo(tmp_path):
    return save_photo(tmp_path / "photo.png", scene((192, 256)))


def infer(deploy, config, files, image):
    """Through mmdeploy's own API, from the config files."""
    paths = ROOT / "configs" / f"{config}.py", ROOT / "configs" / "deploy" / f"{deploy}.py"
    [sample] = inference_model(*map(str, paths), list(map(str, files)), image, "cpu")
    return sample.pred_instances.bboxes, sample.pred_instances.scores, sample.pred_instances.labels


@pytest.mark.parametrize(
    ("config", "deploy"),
    [
        ("yolov9_s_visdrone", "openvino_dynamic"),
        ("yolov9_th_s_visdrone", "onnxruntime_dynamic"),
        ("cascade_rcnn_visdrone", "onnxruntime_dynamic"),
    ],
)
def test_each_kind_of_model_runs_under_mmdeploy_at_another_size(config, deploy, photo, tmp_path, shallow_yolov9):
    spec = ModelSpec(spec_of(config, NARROW_BASELINES.get(config)).architecture, ("a", "b"), Preprocessing(SIZE))
    weights = write_weights(tmp_path / "w.safetensors", spec)
    files = convert(deploy, config, weights, photo, work_dir=tmp_path / "out")
    tall = scene((150, 70))
    wanted = Detector(weights, precision="float32", scoring=True)(tall)
    assert_found(wanted, *infer(deploy, config, files, tall[..., ::-1]))


def test_the_tool_keeps_hundreds_of_one_class(photo, tmp_path, monkeypatch):
    deploy = tmp_path / "deploy.py"
    base = str(ROOT / "configs" / "deploy" / "onnxruntime_static.py")
    deploy.write_text(f"_base_ = [{base!r}]\nonnx_config = dict(input_shape=(128, 96))\n")
    model, out = ROOT / "configs" / "sora_det_visdrone.py", tmp_path / "out"
    arguments = [deploy, model, crowd_weights(tmp_path / "w.safetensors"), photo, "--work-dir", out, "--dump-info"]
    monkeypatch.setattr(sys, "argv", ["deploy.py", *map(str, arguments)])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "tools" / "deploy.py"), run_name="__main__")
    [sample] = inference_model(str(model), str(deploy), [str(out / "end2end.onnx")], str(photo), "cpu")
    assert sample.pred_instances.labels.tolist() == [0] * 500
    assert {"output_onnxruntime.jpg", "output_pytorch.jpg", "deploy.json"} < {path.name for path in out.iterdir()}
    assert json.loads((out / "pipeline.json").read_text())["pipeline"]["tasks"][0]["transforms"][1]["size"] == [128, 96]


@pytest.mark.parametrize("deploy", ["tensorrt_static", "tensorrt_dynamic"])
def test_the_tensorrt_configs_give_a_graph_within_its_limits(deploy, thin_weights, photo, tmp_path):
    configs = load_deploy_config(deploy), load_config("sora_det_visdrone")
    torch2onnx(str(photo), str(tmp_path), "m.onnx", *configs, str(thin_weights), "cuda:0")
    model = onnx.load(tmp_path / "m.onnx")
    check_limits(model)
    assert [output.name for output in model.graph.output] == ["dets", "labels"]


def test_two_static_models_in_one_folder_each_keep_their_own_size(thin_weights, photo, tmp_path):
    small = write_weights(tmp_path / "small.safetensors", ModelSpec(THIN, ("a",), Preprocessing(64)))
    first = convert("openvino_static", "sora_det_visdrone", thin_weights, photo, work_dir=tmp_path)
    second = convert("onnxruntime_static", "sora_det_visdrone", small, photo, work_dir=tmp_path)
    assert [side.dim_value for side in onnx.load(second[0]).graph.input[0].type.tensor_type.shape.dim] == [1, 3, 64, 64]
    square = scene((200, 200))
    wanted = Detector(thin_weights, precision="float32", scoring=True, tile="off")(square)
    assert_found(wanted, *infer("openvino_static", "sora_det_visdrone", first, square[..., ::-1]))


def test_tensorrt_is_asked_for_the_models_size_and_version_10_is_refused(thin_weights, photo, tmp_path, monkeypatch):
    def build(_backend, _graphs, _folder, deploy, **_):
        raise InterruptedError(deploy.backend_config.model_inputs[0].input_shapes.input)

    arguments = "tensorrt_static", "sora_det_visdrone", thin_weights, photo
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UserError, match="sees 0 GPUs"):
        convert(*arguments, work_dir=tmp_path, device="cuda:0")
    monkeypatch.setattr("sora_det.workflows.mmdeploy.choose_device", torch.device)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(UserError, match="needs onnxruntime-gpu"):
        convert("onnxruntime_static", *arguments[1:], work_dir=tmp_path, device="cuda:0")
    monkeypatch.setattr("mmdeploy.backend.tensorrt.TensorRTManager.is_available", lambda: True)
    monkeypatch.setattr("mmdeploy.apis.utils.to_backend", build)
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(ICudaEngine=(engine := SimpleNamespace())))
    with pytest.raises(UserError, match="TensorRT 10 removed"):
        convert(*arguments, work_dir=tmp_path, device="cuda:0")
    engine.get_binding_index = None
    with pytest.raises(InterruptedError) as stopped:
        convert(*arguments, work_dir=tmp_path, device="cuda:0")
    assert [tuple(shape) for shape in stopped.value.args[0].values()] == [(1, 3, SIZE, SIZE)] * 3


def test_a_conversion_that_differs_leaves_nothing(thin_weights, photo, tmp_path, monkeypatch):
    monkeypatch.setattr("sora_det.deploy.graph.NMS_FLOOR", 0.9)
    with pytest.raises(UserError, match="differs from"):
        convert("onnxruntime_dynamic", "sora_det_visdrone", thin_weights, photo, work_dir=tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_a_check_without_boxes_claims_no_agreement(thin_weights, photo, tmp_path, monkeypatch, caplog):
    for module in ("graph", "check"):
        monkeypatch.setattr(f"sora_det.deploy.{module}.NMS_FLOOR", 1.0)
    caplog.set_level("INFO", "sora_det")
    convert("onnxruntime_dynamic", "sora_det_visdrone", thin_weights, photo, work_dir=tmp_path)
    assert "checks no box" in caplog.text and "is within" not in caplog.text


def test_an_export_is_not_converted_again(photo):
    with pytest.raises(UserError, match="an export already"):
        convert("onnxruntime_dynamic", "sora_det_visdrone", "model.onnx", photo)


def test_oriented_weights_are_refused(photo, tmp_path):
    weights = write_weights(tmp_path / "w.safetensors", ORIENTED_SPEC)
    with pytest.raises(UserError, match="only upright ones"):
        convert("onnxruntime_dynamic", "sora_det_visdrone", weights, photo, work_dir=tmp_path / "out")


def test_rewriters_reach_every_holder_of_a_function_in_few_heap_walks(monkeypatch):
    config, walks, walk = load_deploy_config("onnxruntime_dynamic"), [], gc.get_referrers
    import_module("sora_det.compat.mmdeploy_repairs")
    monkeypatch.setattr(gc, "get_referrers", lambda *targets: walks.append(1) or walk(*targets))
    holder, before = {"export": torch.onnx.export}, (torch.onnx.export,)
    with RewriterContext(config, "onnxruntime", ir=IR.ONNX):
        assert holder["export"] is torch.onnx.export is not before[0]
    assert holder["export"] is torch.onnx.export is before[0]
    assert len(walks) <= 6


def test_the_upstream_faults_are_still_there():
    tokens = torch.ones(1, 1, 2, 4)
    with pytest.raises(RuntimeError, match="ambiguous"):
        scaled_dot_product_attention__default(tokens, tokens, tokens, torch.ones(1, 2, dtype=torch.bool))
    assert find_spec("openvino.inference_engine") is None


def test_tensorboard_starts_beside_mmdeploys_pins():
    pytest.importorskip("tensorboard")
    subprocess.run([sys.executable, "-m", "tensorboard.main", "--version"], check=True, capture_output=True)
