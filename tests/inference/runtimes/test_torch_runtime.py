from functools import cache
from threading import Thread

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from helpers.deploy_cases import lively_network
from sora_det import Detector, UserError
from sora_det.geometry.resize import resize
from sora_det.inference.runtimes.torch_runtime import TorchRuntime, candidate_rows, for_inference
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


def test_the_gpus_pass_gives_the_cpus_candidates():
    images, run = [noise((96, 160), seed) for seed in range(2)], runtime()
    with torch.inference_mode():
        batch = candidate_rows(run._network, 200, torch.from_numpy(np.stack(images))).numpy()
    for detections, rows in zip(run.candidates(images, (96, 160), 0, 100), batch, strict=True):
        assert_among(detections, rows[:, :4], rows[:, 4], rows[:, 5], pixels=0.01, share=1e-3)


def test_the_gpus_pass_depends_on_no_value_and_makes_no_tensor_on_the_host():
    """Either would break a CUDA graph. On the meta device there are no values to read."""
    network = weights().build()
    network.set_normalisation([0.5] * 3, [0.2] * 3)
    network, devices = network.to("meta"), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            devices.update(arg.device.type for arg in args if isinstance(arg, torch.Tensor) and arg.ndim)
            return function(*args, **kwargs or {})

    with torch.no_grad(), Watch():
        canvas = torch.empty((2, 64, 96, 3), dtype=torch.uint8, device="meta")
        assert candidate_rows(network, 50, canvas).shape == (2, 50, 6)
    assert devices == {"meta"}


def test_half_precision_does_not_round_the_mean():
    network = Brightness()
    network.set_normalisation([0.4859] * 3, [0.01] * 3)
    network = for_inference(network, torch.device("cpu"), torch.bfloat16)
    assert network.normalise(torch.full((1, 3, 1, 1), 124))[0, 0].item() == pytest.approx(0.0375, abs=0.001)


def test_a_detector_leaves_its_hosts_allocator_alone(monkeypatch):
    settings = []
    monkeypatch.setattr("sora_det.common.allocator._set", settings.append)
    runtime().candidates([noise((64, 64))], (64, 64), 0.25, None)
    assert settings == []


def test_streams_share_the_threads_out_and_leave_the_setting_alone():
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
    """Not ours: one box whose score is the image's brightness, and one row of padding."""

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
