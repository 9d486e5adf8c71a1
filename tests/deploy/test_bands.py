import numpy as np
import pytest
import torch

from helpers.deploy_cases import THIN_SPEC, assert_found, lively_network, scene
from sora_det.deploy.exporter import Exporter
from sora_det.deploy.saving import save
from sora_det.inference.runtimes.loading import load_model, open_runtimes
from sora_det.inference.runtimes.torch_runtime import TorchRuntime
from sora_det.weights.spec import ModelSpec, Preprocessing, Scale


@pytest.mark.parametrize(("count", "target", "name"), [(1, "onnx", "m.onnx"), (16, "openvino", "m.xml")])
def test_any_bands_and_the_whole_description_pass_through_an_export(tmp_path, count, target, name):
    bands, mean = tuple(f"band {band + 1}" for band in range(count)), tuple(np.linspace(0.3, 0.6, count).tolist())
    scale = Scale(frames=False, zoom=0.5, gsd=0.6, object_sides=(8, 9, 10))
    preprocessing = Preprocessing(64, scale=scale, bands=bands, value_range=(0, 4095), mean=mean, std=(0.25,) * count)
    spec = ModelSpec(THIN_SPEC.architecture, THIN_SPEC.classes, preprocessing, thresholds=(0.1, 0.2, 0.3))
    network, image = lively_network(spec), scene((64, 96), bands=count)
    with torch.no_grad():
        plain = [column[0] for column in network.candidates(torch.from_numpy(image).permute(2, 0, 1)[None], 10**6)]

    exporter = Exporter(network, spec, target, tmp_path / name)
    save(export := exporter.in_float())
    assert exporter.check(export).is_small
    assert load_model(tmp_path / name).spec == spec
    for runtime in (*open_runtimes(tmp_path / name, "cpu", "float32"), TorchRuntime(network, spec, "cpu", "float32")):
        [detections] = runtime.candidates([image], (64, 96), 0, None)
        assert_found(detections, *plain, share=1)
