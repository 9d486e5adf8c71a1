from dataclasses import replace

import pytest

from helpers.deploy_cases import THIN_SPEC, write_weights
from sora_det.compat.telemetry import silence_telemetry
from sora_det.datasets.scenes import write_scenes
from sora_det.models.scales import SCALES
from sora_det.workflows.export import export

silence_telemetry()


@pytest.fixture(scope="session")
def narrow_weights(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("weights") / "narrow.safetensors")


@pytest.fixture(scope="session")
def thin_weights(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("weights") / "thin.safetensors", THIN_SPEC)


@pytest.fixture(scope="session")
def exports(narrow_weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return {to: export(narrow_weights, to, folder / name).path for to, name in (("onnx", "m.onnx"), ("openvino", "m"))}


@pytest.fixture
def shallow_yolov9(monkeypatch):
    """Every kind of block, once each."""
    monkeypatch.setitem(SCALES, "s", replace(SCALES["s"], depth=1))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, 6, 4, 128, 20)
    return folder
