import pytest

from helpers.deploy_cases import write_weights
from sora_det.compat.telemetry import silence_telemetry
from sora_det.datasets.scenes import write_scenes
from sora_det.workflows.export import export

silence_telemetry()


@pytest.fixture(scope="session")
def narrow_weights(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("weights") / "narrow.safetensors")


@pytest.fixture(scope="session")
def exports(narrow_weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return {to: export(narrow_weights, to, folder / name).path for to, name in (("onnx", "m.onnx"), ("openvino", "m"))}


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, 6, 4, 128, 20)
    return folder
