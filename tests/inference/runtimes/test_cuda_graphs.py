"""The logic of capture, checking and falling back, with stand-ins for CUDA. tests/gpu runs the real thing."""

import gc
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from helpers.training_cases import narrow_network
from sora_det import UserError
from sora_det.datasets.scenes import draw_scene
from sora_det.engine.data import collate
from sora_det.engine.optim.step import TrainingStep
from sora_det.engine.optim.wrapper import SummingOptimWrapper
from sora_det.inference.runtimes import cuda_graphs
from sora_det.inference.runtimes.cuda_graphs import EAGER_RUNS, GraphCache
from sora_det.models import precision

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_eager_jobs", set())
    monkeypatch.setattr(cuda_graphs, "_failed_graphs", [])


@pytest.fixture
def cuda(monkeypatch):
    """A replay repeats the captured operators on the very tensors of the capture."""
    state = SimpleNamespace(graphs=[], events=[], streams=set(), fault=None)

    class Graph(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.steps = []
            state.graphs.append(self)

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.steps.append((function, args, result := function(*args)))
            return result

        def replay(self):
            for function, args, result in self.steps:
                result.copy_(function(*args) + (state.fault == "replay"))

        def pool(self):
            return self.memory

    @contextmanager
    def capture(graph, stream, pool=None, **_):
        graph.memory = pool
        state.streams.add(stream)
        state.events.append("capture with the collector on" if gc.isenabled() else "capture")
        with graph:
            yield
        if state.fault == "capture":
            state.fault = None
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nSearch for ...")

    stand_ins = {"CUDAGraph": Graph, "graph": capture, "graph_pool_handle": object, "Stream": lambda _: object()}
    for name, stand_in in {**stand_ins, "synchronize": MagicMock(), "device": nullcontext}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: state.events.append("clear"), raising=False)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *_: state.events.append("end"), raising=False)
    yield state
    cuda_graphs._capture_stream.cache_clear()


def doubles_eight_batches(cache, work=lambda batch: batch * 2):
    batches = [torch.full((1, rows, 2), float(value)) for value in range(8) for rows in (2, 3)]
    results = [cache.run("key", work, batch) for batch in batches]
    return all(result.equal(2 * batch) for result, batch in zip(results, batches, strict=True))


def test_a_shape_that_recurs_is_captured_once_and_replayed_on_new_input(cuda, caplog):
    calls = []
    assert doubles_eight_batches(GraphCache(CPU, capture=True), lambda batch: (calls.append(1), batch * 2)[1])
    assert len(calls) == 2 * (EAGER_RUNS + 3)  # the check's eager pass, the rehearsal and the capture
    assert len(cuda.graphs) == 2 and cuda.graphs[0].pool() is cuda.graphs[1].pool()
    assert not caplog.records


def test_each_graph_has_its_own_cublas_workspace_and_none_takes_another_stream(cuda):
    for _ in range(2):
        assert doubles_eight_batches(GraphCache(CPU, capture=True))
    assert cuda.events == ["clear", "capture", "clear"] * 4
    assert len(cuda.streams) == 1 and gc.isenabled()


@pytest.mark.parametrize(("fault", "reason"), [("replay", "differs"), ("capture", "not permitted")])
def test_inference_goes_on_eagerly_with_one_warning(cuda, caplog, fault, reason):
    cuda.fault = fault
    for _ in range(2):  # as in two validations
        assert doubles_eight_batches(GraphCache(CPU, capture=True))
    [warning] = caplog.messages
    assert reason in warning and "\n" not in warning
    assert cuda.events.count("capture") == 1 and ("end" in cuda.events) == (fault == "capture")
    assert gc.isenabled()


def test_rare_shapes_are_neither_captured_nor_hoarded(cuda):
    cache = GraphCache(CPU, capture=True)
    for size in range(1, 200):
        assert cache.run("key", torch.neg, torch.ones(size)).sum() == -size
    assert not cuda.graphs and len(cache._entries) == cuda_graphs.MAX_SHAPES


def _fails(work, _):
    work()
    raise torch.OutOfMemoryError("CUDA out of memory")


def _forgets_the_gradient(work, _):
    terms = work()
    return lambda: terms


@pytest.mark.parametrize("record", [_fails, _forgets_the_gradient])
def test_training_goes_on_eagerly_and_learns_the_same(record, monkeypatch, caplog):
    monkeypatch.setattr("sora_det.engine.optim.capture.record", record)
    states = []
    for capture in (False, True):
        network = narrow_network()
        optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
        wrapper = SummingOptimWrapper(optimizer, precision="float32", capture=capture)
        wrapper.initialize_count_status(network, 0, 0)
        step = TrainingStep(network, wrapper)
        for seed in range(2):
            wrapper.due = seed == 1
            step(collate([draw_scene(seed + 5 * image, (64, 64), 16) for image in range(2)]))
        states.append(network.state_dict())
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-6)
    assert step.captured.recordings == 1
    [warning] = caplog.messages
    assert warning.startswith("Training goes on without a CUDA graph")


@pytest.fixture
def gpus(monkeypatch):
    """Installs cards by capability, beside the default wheel's kernels."""

    def install(*capabilities, built_for="sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120", name="card"):
        answers = {"is_available": True, "device_count": len(capabilities), "current_device": 0}
        for function, answer in {**answers, "get_arch_list": built_for.split(), "get_device_name": name}.items():
            monkeypatch.setattr(torch.cuda, function, MagicMock(return_value=answer))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capabilities[getattr(gpu, "index", gpu)])

    precision._warn_of_unused_gpu.cache_clear()
    return install


def test_a_gpu_without_kernels_is_passed_over_or_refused(gpus, caplog):
    gpus((7, 0), (6, 1), (7, 5), (8, 9), (9, 0), (11, 0), (12, 1), (13, 0))
    assert precision.usable_gpus() == [2, 3, 4, 6, 7]
    assert precision.choose_device() == torch.device("cuda:2")
    with pytest.raises(UserError, match=r"no kernels for GPU 1.*CUDA 12\.6"):
        precision.choose_device("cuda:1")
    gpus((7, 0))
    assert [precision.choose_device(), precision.choose_device()] == [CPU, CPU]
    assert len(caplog.messages) == 1
    gpus((6, 1), built_for="sm_50 sm_60 sm_70 sm_90a")
    assert precision.choose_device() == torch.device("cuda:0")


@pytest.mark.parametrize(
    ("capability", "name", "dtype"),
    [
        ((6, 1), "NVIDIA GeForce GTX 1080", torch.float32),
        ((7, 5), "NVIDIA GeForce GTX 1660", torch.float32),
        ((7, 5), "Tesla T4", torch.float16),
        ((8, 6), "NVIDIA GeForce RTX 3060", torch.bfloat16),
    ],
)
def test_half_precision_needs_tensor_cores(gpus, capability, name, dtype):
    gpus(capability, name=name)
    assert precision.fast_dtype(torch.device("cuda:0")) == dtype
