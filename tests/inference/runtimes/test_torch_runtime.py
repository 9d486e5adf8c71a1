from contextlib import contextmanager, nullcontext
from functools import cache
from threading import Thread
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from helpers.deploy_cases import lively_network
from sora_det import Detector, UserError
from sora_det.geometry.resize import PAD_VALUE, fitted_shape, padded_shape, resize
from sora_det.inference.runtimes import cuda_graphs
from sora_det.inference.runtimes.cuda_graphs import EAGER_RUNS, GraphCache
from sora_det.inference.runtimes.device_resize import DeviceResize
from sora_det.inference.runtimes.torch_runtime import TorchRuntime, _whole_pass
from sora_det.models.detectors.network import Network
from sora_det.models.heads.decode import Candidates
from sora_det.weights.files import load_weights
from sora_det.weights.spec import ModelSpec

weights = cache(load_weights)


def noise(shape, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(shape[0] // 6 + 1, shape[1] // 6 + 1, 3), dtype=np.uint8)
    return resize(coarse, shape)


def runtime(precision="float32"):
    return TorchRuntime(weights().build(), weights().spec, "cpu", precision)


def plain_candidates(image, limit):
    """From the unfused network, with a dense head and no oneDNN operators of ours."""
    with torch.no_grad():
        found = weights().build().candidates(torch.from_numpy(image).permute(2, 0, 1)[None], limit)
    return [column[0].numpy() for column in found]


def assert_among(found, boxes, scores, labels, pixels, share):
    """Near ties may swap places, so each candidate is looked for."""
    distances = np.abs(found.boxes[:, None] - boxes).max(2)
    alike = (
        (distances < pixels) & (found.labels[:, None] == labels) & (np.abs(found.scores[:, None] / scores - 1) < share)
    )
    assert alike.any(1).all()


def test_the_fast_path_gives_the_plain_networks_candidates_at_every_cell():
    image = noise((64, 96))
    everything = plain_candidates(image, 10**6)
    [found] = runtime().candidates([image], (64, 96), 0, 10**6)
    assert len(found) == len(everything[1]) == 5100
    np.testing.assert_allclose(found.scores, everything[1], rtol=1e-3)
    assert_among(found[::5], *everything, pixels=0.01, share=1e-3)


def test_yolov9s_rewritten_blocks_give_the_plain_networks_candidates():
    parts = {"backbone": {"type": "YOLOv9Backbone"}, "neck": {"type": "YOLOv9Neck"}, "bbox_head": {"type": "DFLHead"}}
    spec, images = ModelSpec(parts, ("a", "b")), [noise((64, 96), seed) for seed in range(2)]
    network = lively_network(spec)
    with torch.no_grad():
        plain = network.candidates(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), 1000)
    for image, found in enumerate(TorchRuntime(network, spec, "cpu", "float32").candidates(images, (64, 96), 0, 1000)):
        assert len(found) == 252
        assert_among(found, *(column[image].numpy() for column in plain), pixels=0.01, share=1e-3)


@pytest.mark.parametrize(("precision", "pixels", "share"), [("float32", 0.01, 1e-3), ("bfloat16", 2, 0.3)])
def test_the_limit_and_the_threshold_keep_the_best(precision, pixels, share):
    image, run = noise((96, 160)), runtime(precision)
    boxes, scores, labels = plain_candidates(image, 400)
    [limited] = run.candidates([image], (96, 160), 0, 40)
    [above] = run.candidates([image], (96, 160), float(limited.scores[19:21].mean()), 1000)
    assert (len(limited), len(above)) == (40, 20)
    np.testing.assert_allclose(limited.scores, scores[:40], rtol=share)
    assert_among(above, boxes, scores, labels, pixels, share)


@pytest.mark.parametrize("seed", range(3))
def test_resizing_on_the_device_matches_opencv(seed):
    random = np.random.default_rng(seed)
    shapes = [(765, 1360), (64, 128), (1, 300), (3, 2), *random.integers(1, 400, (12, 2)).tolist()]
    for shape in map(tuple, shapes):
        image, target = random.integers(256, size=(*shape, 3), dtype=np.uint8), fitted_shape(shape, 64 << seed)
        expected = np.full((*padded_shape(target), 3), PAD_VALUE)
        expected[: target[0], : target[1]] = resize(image, target)
        fitted = DeviceResize(shape, target)(torch.from_numpy(image)[None])
        assert fitted.dtype == torch.uint8
        assert np.abs(fitted[0].permute(1, 2, 0).numpy() - expected).max() <= 1


def test_the_gpus_path_gives_the_cpus_candidates():
    images, run = [noise((90, 150), seed) for seed in range(2)], runtime()
    on_device = run.run_resizing_on_device(images, (90, 150), 200)
    for found, candidates in zip(run.candidates(images, (90, 150), 0, 100), on_device, strict=True):
        assert_among(found, *(column.numpy() for column in candidates), pixels=0.01, share=1e-3)


def test_a_whole_pass_depends_on_no_value_and_makes_no_tensor_on_the_host():
    """Either would break a CUDA graph. On the meta device there are no values to read."""
    run = runtime()
    run._network = weights().build().to("meta")
    fit, batch = (
        DeviceResize((90, 150), (58, 96)).to("meta"),
        torch.empty((2, 90, 150, 3), dtype=torch.uint8, device="meta"),
    )
    devices = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            devices.update(arg.device.type for arg in args if isinstance(arg, torch.Tensor) and arg.ndim)
            return function(*args, **kwargs or {})

    with torch.no_grad(), Watch():
        assert _whole_pass(run._network, fit, 50, batch).shape == (2, 50, 6)
    assert devices == {"meta"}


@pytest.fixture
def graphs(monkeypatch):
    """Stands in for CUDA graphs: a replay repeats the captured operators on the very tensors of the capture."""
    made = []

    class Graph(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.steps = []
            made.append(self)

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.steps.append((function, args, result := function(*args)))
            return result

        def replay(self):
            for function, args, result in self.steps:
                result.copy_(function(*args))

        def pool(self):
            return self.shared or id(self)

    @contextmanager
    def capture(graph, pool, **_):
        graph.shared = pool
        with graph:
            yield

    stand_ins = {"CUDAGraph": Graph, "graph": capture, "Stream": MagicMock(), "current_stream": MagicMock()}
    for name, stand_in in {**stand_ins, "device": nullcontext, "stream": nullcontext}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return made


def test_a_shape_that_recurs_is_captured_once_and_replayed_on_new_input(graphs):
    cache, calls = GraphCache(torch.device("cpu"), capture=True), []

    def double(batch):
        calls.append(1)
        return batch * 2

    batches = [torch.full((size,), float(value)) for value in range(8) for size in (2, 3)]
    results = [cache.run("key", lambda: double, batch) for batch in batches]
    assert [each.tolist() for each in results] == [[2.0 * value] * size for value in range(8) for size in (2, 3)]
    assert len(calls) == 2 * (EAGER_RUNS + 2)
    assert len(graphs) == 2 and graphs[0].pool() == graphs[1].pool()


def test_rare_shapes_are_neither_captured_nor_hoarded(graphs):
    cache = GraphCache(torch.device("cpu"), capture=True)
    for size in range(1, 200):
        assert cache.run("key", lambda: torch.neg, torch.ones(size)).sum() == -size
    assert not graphs and len(cache._entries) == cuda_graphs.MAX_SHAPES


def test_lanes_share_the_threads_out_and_leave_the_setting_alone():
    before, seen = torch.get_num_threads(), []
    torch.set_num_threads(4)
    try:
        run = runtime()
        for work in (run.enter_stream, lambda: None):
            thread = Thread(target=lambda work=work: (work(), seen.append(torch.get_num_threads())))
            thread.start()
            thread.join()
        assert (run.streams, seen, torch.get_num_threads()) == (2, [2, 4], 4)
    finally:
        torch.set_num_threads(before)


class Brightness(Network):
    """Not static, and not ours: one box whose score is the image's brightness, and one row of padding."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(gain))

    make_targets = loss = None

    def candidates(self, images, limit):
        assert self.gain.dtype == torch.float32
        scores = (self.normalise(images) * self.gain).mean((1, 2, 3))[:, None] * torch.tensor([1, 0])
        boxes = torch.tensor([8.0, 8, 16, 24]).expand(len(images), 2, 4)
        return Candidates(boxes, scores, torch.full((len(images), 2), 3))


def test_any_network_works():
    found = Detector.from_network(Brightness(), weights().spec, size=32, conf=0)(np.full((64, 64), 204, np.uint8))
    assert (found.boxes.tolist(), found.names) == ([[16, 16, 32, 48]], ["car"])
    assert found.scores == pytest.approx([0.8])


def test_output_that_is_not_a_number_is_an_error_and_not_an_empty_result():
    broken = weights().build()
    broken.head.cls[1][2].bias.data[0] = np.nan
    for network in (broken, Brightness(np.nan)):
        with pytest.raises(UserError, match="not a number"):
            Detector.from_network(network, weights().spec, size=64)(noise((64, 64)))


@pytest.mark.parametrize("sparse", [False, True])
def test_without_a_limit_every_candidate_above_the_threshold_comes_back(sparse, monkeypatch):
    monkeypatch.setattr("sora_det.inference.runtimes.torch_runtime.FIRST_TOP_K", 300)
    monkeypatch.setattr("sora_det.inference.runtimes.sparse_head.SparseHeadNetwork.fits", lambda _: sparse)
    image, run = noise((64, 96)), runtime()
    scores = plain_candidates(image, 10**6)[1]
    for min_score, count in ((float(scores[999:1001].mean()), 1000), (0, 5100)):
        assert len(run.candidates([image], (64, 96), min_score, None)[0]) == count
