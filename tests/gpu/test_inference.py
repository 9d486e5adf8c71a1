import gc

import numpy as np
import pytest
import torch

from helpers.deploy_cases import NARROW_SPEC, THIN, assert_alike, crowd_weights, lively_network, scene, write_weights
from helpers.zoo_cases import NARROW_BASELINES, spec_of
from sora_det import Detector
from sora_det.inference.runtimes import cuda_graphs
from sora_det.inference.runtimes.cuda_graphs import EAGER_RUNS, GraphCache
from sora_det.inference.runtimes.selection import installed_version
from sora_det.weights.spec import ModelSpec, Preprocessing
from sora_det.workflows.export import export

EXACT = {"precision": "float32", "scoring": True, "batch": 1}
PHOTOS = [scene(seed=seed) for seed in range(EAGER_RUNS + 3)]


def spec_named(name):
    if name.endswith("_visdrone"):
        architecture = spec_of(name, NARROW_BASELINES.get(name)).architecture
    else:
        architecture = {**THIN, "backbone": {"type": "TimmBackbone", "name": name}}
    return ModelSpec(architecture, NARROW_SPEC.classes, Preprocessing(128, mean=(0.5,) * 3, std=(0.25,) * 3))


def graphs_of(detector):
    return [entry.graph for entry in detector._lead._graphs._entries.values() if entry.graph]


@pytest.mark.parametrize(
    "name", ["sora_det_visdrone", "yolov9_th_s_visdrone", "faster_rcnn_visdrone", "resnet18", "vit_tiny_patch16_224"]
)
def test_eager_passes_and_replays_give_the_cpus_boxes(name, gpu):
    network = lively_network(spec := spec_named(name))
    on_cpu, on_gpu = (Detector.from_network(network, spec, device=str(each), **EXACT) for each in ("cpu", gpu))
    for pair in zip(on_cpu(PHOTOS), on_gpu(PHOTOS), strict=True):
        assert_alike(*pair, share=0.95)
    assert len(graphs_of(on_gpu)) == network.capturable


def test_the_default_precision_scores_as_float32_does():
    network = lively_network(NARROW_SPEC)
    exact, fast = (
        Detector.from_network(network, NARROW_SPEC, scoring=True, precision=each)(PHOTOS) for each in ("float32", None)
    )
    for expected, detections in zip(exact, fast, strict=True):
        np.testing.assert_allclose(detections.scores[:50], expected.scores[:50], rtol=0.15)


def test_a_crowd_is_not_cut_at_the_first_top_k(tmp_path):
    detector = Detector(crowd_weights(tmp_path / "w.safetensors"), size=384, batch=1)
    assert [len(each) for each in detector(PHOTOS)] == [96 * 72] * len(PHOTOS)


def test_a_graph_outlives_forty_others(gpu):
    """As the training graph must outlive each validation's. All multiply matrices, in a cuBLAS workspace."""
    weight = torch.randn(16384, 256, device=gpu, dtype=torch.float16) / 128
    batch = torch.randn(1, 64, 16384, dtype=torch.float16)

    def captured():
        cache = GraphCache(gpu, capture=True)
        eager, *_ = [cache.run("key", lambda x: x @ weight, batch) for _ in range(EAGER_RUNS + 1)]
        return cache, eager

    kept, expected = captured()
    for _ in range(40):
        captured()
        torch.cuda.empty_cache()
        torch.testing.assert_close(kept.run("key", None, batch), expected, atol=0.02, rtol=0.02)
    assert not cuda_graphs._eager_jobs


def test_large_sources_keep_no_memory_and_a_detector_gives_all_back():
    network = lively_network(NARROW_SPEC)
    gc.collect()
    before = torch.cuda.memory_allocated()
    detector = Detector.from_network(network, NARROW_SPEC, tile="off", batch=2)
    for shape in ((3000, 4000), (2160, 3840)):
        detector([np.zeros((*shape, 3), np.uint8)] * 2 * (EAGER_RUNS + 1))
    assert len(graphs_of(detector)) == 2
    assert torch.cuda.memory_allocated() - before < 3000 * 4000 * 3 + 2**26  # cuBLAS may keep a workspace
    del detector
    gc.collect()
    assert torch.cuda.memory_allocated() - before < 2**26


def test_after_a_capture_that_fails_the_gpu_still_works(gpu, caplog):
    cache, batch = GraphCache(gpu, capture=True), torch.ones(1, 2, 2)
    for _ in range(EAGER_RUNS + 2):
        assert cache.run("key", lambda x: x * x.sum().item(), batch).equal(4 * batch)  # no graph can read a value
    assert sum("capture failed" in message for message in caplog.messages) == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.randn(1000, device=gpu).std() > 0.5
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("to", "runtime"), [("onnx", "onnxruntime"), ("tensorrt", "tensorrt")])
def test_an_export_runs_on_the_gpu(to, runtime, gpu, tmp_path):
    if not installed_version("onnxruntime-gpu"):
        pytest.skip("no onnxruntime-gpu")
    if to == "tensorrt":
        pytest.importorskip("tensorrt")
    weights = write_weights(tmp_path / "w.safetensors", ModelSpec(THIN, NARROW_SPEC.classes, Preprocessing(128)))
    detector = Detector(export(weights, to, tmp_path / "m.onnx").path, device=str(gpu), runtime=runtime, **EXACT)
    for image in (scene(), scene((128, 70))):
        expected = Detector(weights, device="cpu", **EXACT)(image)
        np.testing.assert_allclose(detector(image).scores[:50], expected.scores[:50], rtol=0.03)  # it uses TF32
