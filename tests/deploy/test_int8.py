import json
import shutil
from dataclasses import replace

import msgspec
import onnx
import pytest
import torch

from helpers.deploy_cases import NARROW_SPEC, THIN, lively_network, scene, write_weights
from sora_det import UserError
from sora_det.cli.main import main
from sora_det.compat.signal_stack import openvino_core
from sora_det.deploy.calibration import calibrations
from sora_det.deploy.exporter import Exporter
from sora_det.inference.runtimes.int8_layers import convolutions
from sora_det.inference.runtimes.openvino_runtime import OpenVINORuntime, read_model
from sora_det.models.fusion import fuse
from sora_det.weights.files import Weights
from sora_det.weights.spec import ModelSpec, Preprocessing
from sora_det.workflows import export as workflow

SPOILT = "backbone.stages.blocks.2.units.0.0"
BANDS = ("red", "green", "blue", "nir")
SPEC = ModelSpec(
    {**THIN, "backbone": NARROW_SPEC.architecture["backbone"]}, NARROW_SPEC.classes, Preprocessing(128, bands=BANDS)
)


def network_with_a_spike():
    """One input of a Rep is dead, and its small kernel huge there: the float network is none the worse for it."""
    network = lively_network(SPEC)
    norm = network.backbone.stages.blocks[2].enter.bn
    with torch.no_grad():
        norm.weight[0] = norm.bias[0] = 0
        network.get_submodule(SPOILT).small.conv.weight[:, 0] = 300
    return network


def class_logits(export, image, integer_kernels=True):
    """Without them OpenVINO rounds as the graph says, and computes in float."""
    model = OpenVINORuntime(export, "cpu", "float32")._model
    model.reshape([1, *image.shape])
    settings = {"INFERENCE_PRECISION_HINT": "f32", "LP_TRANSFORMS_MODE": integer_kernels}
    return openvino_core().compile_model(model, "CPU", settings)(image[None])[1][0]


@pytest.mark.parametrize("target", ["openvino", "tensorrt"])
def test_a_kernel_that_rounding_would_spoil_is_found_and_left_in_float(target, tmp_path, monkeypatch):
    network, images = network_with_a_spike(), [scene(seed=seed, bands=4) for seed in range(2)]
    exporter, fused = Exporter(network, SPEC, target, tmp_path / "m", nms=False), fuse(network)
    monkeypatch.setattr("sora_det.deploy.calibration.calibration_crops", lambda *_: images)
    first, last = calibrations(Weights(SPEC, {}, tmp_path), fused, None, (0, 0.5))
    noisy = convolutions(fused).keys() - first.means.keys()
    assert f"{SPOILT}.conv" in noisy
    assert last.means.keys() < first.means.keys()

    export = exporter.in_int8(first)
    exporter.check(export)
    if target == "openvino":
        nodes = read_model(openvino_core(), export).get_ops()
        kernels = [
            node.input_value(1).get_node().get_type_name() for node in nodes if node.get_type_name() == "Convolution"
        ]
        in_float = [kind == "Constant" for kind in kernels]
    else:
        graph = onnx.load_model_from_string(export.graph).graph
        in_float = [node.input[1].endswith(".weight") for node in graph.node if node.op_type == "Conv"]
    assert len(noisy) == sum(in_float) < len(in_float) / 10

    exact, rounded = class_logits(exporter.in_float(), images[0]), class_logits(export, images[0], False)
    noise, spread = (rounded - exact).std(), exact.std(0).mean()
    assert noise < 0.2 * spread
    # Products that saturate, as 8-bit weights' do without VNNI, would multiply the noise.
    assert (class_logits(export, images[0]) - exact).std() < 1.2 * noise


def test_the_command_prints_both_scores(thin_weights, scenes, tmp_path, capsys):
    arguments = ["--to", "openvino", "--out", tmp_path / "m.xml", "--int8", scenes, "--json"]
    assert main(list(map(str, ["export", thin_weights, *arguments]))) == 0
    printed = json.loads(capsys.readouterr().out)
    assert main(list(map(str, ["test", tmp_path / "m.xml", "--data", scenes, "--out", tmp_path, "--json"]))) == 0
    assert json.loads(capsys.readouterr().out)["AP50"] == printed["int8"]["AP50"]
    assert abs(printed["float"]["AP"] - printed["int8"]["AP"]) <= 0.7
    assert b"FakeQuantize" in (tmp_path / "m.xml").read_bytes()


def test_more_layers_stay_in_float_until_the_loss_is_small(thin_weights, scenes, tmp_path, monkeypatch):
    counts, score = [], workflow._score

    def in_int8(self, calibration):
        counts.append(len(calibration.means))
        return self.in_float()

    monkeypatch.setattr(Exporter, "in_int8", in_int8)
    monkeypatch.setattr(Exporter, "check", lambda *_: (0, 0))
    points = iter([30, 21, 29.5, 30, 21, 25, 27, 26])
    monkeypatch.setattr(workflow, "_score", lambda *a, **k: replace(score(*a, **k), summary={"AP": next(points)}))
    monkeypatch.setattr("sora_det.inference.runtimes.selection.find_spec", lambda name: name == "onnxruntime" or None)
    result = workflow.export(thin_weights, "onnx", tmp_path / "m.onnx", int8=scenes)
    assert counts[0] > counts[1] >= counts[0] - len(result.float_layers)
    assert "AP       30.00   29.50   -0.50" in result.table()
    with pytest.raises(UserError, match=r"loses at least 3\.00 AP"):
        workflow.export(thin_weights, "onnx", tmp_path / "other.onnx", int8=scenes)
    assert not (tmp_path / "other.onnx").exists()


def test_int8_is_never_scored_on_its_calibration_images(scenes, tmp_path, monkeypatch):
    data = shutil.copytree(scenes, tmp_path / "data", ignore=shutil.ignore_patterns("val"))
    lines = (data / "data.yaml").read_text().splitlines()
    (data / "data.yaml").write_text("\n".join(line for line in lines if not line.startswith("val")))
    weights = write_weights(tmp_path / "w", msgspec.structs.replace(NARROW_SPEC, held_out=("val", "of other data")))

    def stop(_exporter, _original, train, val, *_):
        raise StopIteration(len(train), len(val), len({*train.paths, *val.paths}))

    monkeypatch.setattr(workflow, "_quantise", stop)
    with pytest.raises(StopIteration) as stopped:
        workflow.export(weights, "onnx", tmp_path / "m.onnx", int8=data)
    train, val, both = stopped.value.args
    assert 0 < val < train and train + val == both == 6
