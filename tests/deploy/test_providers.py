"""ONNX Runtime's GPU providers, with sessions that run on the CPU and say that they have the providers asked for."""

from types import SimpleNamespace

import numpy as np
import pytest

from helpers.deploy_cases import scene
from sora_det import Detector, UserError
from sora_det.compat.telemetry import import_silently
from sora_det.inference.runtimes import onnx_runtime, selection
from sora_det.inference.runtimes.loading import open_runtimes
from sora_det.inference.runtimes.onnx_providers import CPU, CUDA, TENSORRT


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    state = SimpleNamespace(asked=[], runs=[], events=[], fault=None)
    onnxruntime, open_on_cpu = import_silently("onnxruntime"), onnx_runtime.open_session

    def open_session(graph, threads, providers=()):
        session, name = open_on_cpu(graph, threads), providers[0][0] if providers else CPU
        state.asked.append(providers)
        state.events.append(name)

        def run(*arguments):
            state.runs.append(name)
            if state.fault == "kernels" and name != CPU:
                raise RuntimeError("no kernel image is available")
            return session.run(*arguments)

        used = CPU if state.fault == "libraries" else name
        return SimpleNamespace(run=run, get_providers=lambda: [used], get_inputs=session.get_inputs)

    monkeypatch.setenv("SORA_DET_CACHE", str(tmp_path))
    monkeypatch.setattr(onnx_runtime, "open_session", open_session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed", state.events.append("preload")))
    monkeypatch.setattr(selection, "installed_version", lambda _: "1.0")
    return state


def test_the_libraries_are_loaded_first_and_in_silence(exports, gpu, capsys):
    detector = Detector(exports["onnx"], conf=0.01)
    assert (detector.device, gpu.events, capsys.readouterr().out) == ("cuda:0", ["preload", CUDA], "")
    first, _, last = detector([scene()] * 3)
    assert len(first)
    np.testing.assert_array_equal(first.boxes, last.boxes)


@pytest.mark.parametrize(("fault", "reason"), [("libraries", "cannot be loaded"), ("kernels", "no kernel image")])
def test_a_gpu_that_does_not_work_gets_a_warning_or_if_named_an_error(exports, gpu, caplog, fault, reason):
    gpu.fault = fault
    assert Detector(exports["onnx"]).device == "cpu"
    [warning] = caplog.messages
    assert reason in warning
    with pytest.raises(UserError, match=reason):
        Detector(exports["onnx"], device="cuda")
    with pytest.raises(UserError, match="tensorrt<11"):
        Detector(exports["onnx"], runtime="tensorrt")


def test_tensorrt_has_one_profile_and_a_cache_for_each_precision(exports, gpu):
    for precision in ("float32", None):
        [runtime] = open_runtimes(exports["onnx"], "cuda:1", precision, "tensorrt")
    full, half = (providers[0][1] for providers in gpu.asked if providers[0][0] == TENSORRT)
    assert (runtime.device, half["device_id"], half["trt_fp16_enable"], full["trt_fp16_enable"]) == (
        *("cuda:1", 1),
        *(True, False),
    )
    assert half["trt_engine_cache_path"] != full["trt_engine_cache_path"]
    assert [half[f"trt_profile_{name}_shapes"].partition(":")[2] for name in ("min", "opt", "max")] == [
        "1x32x32x3",
        "1x128x128x3",
        "1x1536x1536x3",
    ]
    gpu.runs.clear()
    for count, shape in ((1, (96, 128)), (1, (32, 1600)), (2, (96, 128))):
        runtime.candidates([scene()] * count, shape, 0.25, None)
    assert gpu.runs == [TENSORRT, CUDA, CUDA]


def test_only_models_that_can_use_a_gpu_are_given_one(exports, narrow_weights, monkeypatch):
    cases = [(narrow_weights, None), (narrow_weights, "openvino"), (exports["openvino"], None), (exports["onnx"], None)]
    for build, expected in ((None, [True, False, False, False]), ("1.0", [True, False, False, True])):
        monkeypatch.setattr(selection, "installed_version", lambda _, build=build: build)
        assert [selection.uses_gpu(*case) for case in cases] == expected
