import copy
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from helpers.deploy_cases import NARROW_SPEC, THIN, lively_network, scene
from sora_det import Detector, UserError
from sora_det.deploy.calibration import record
from sora_det.geometry.resize import resize
from sora_det.inference.runtimes import int8_layers, torch_runtime
from sora_det.inference.runtimes.int8_layers import MEANS, RANGES, Calibration, Int8Conv, quantise_layers
from sora_det.inference.runtimes.int8_maps import ACTIVATIONS, Grid, Int8Map, Part
from sora_det.inference.runtimes.onednn import has_kernels
from sora_det.models.fusion import fuse
from sora_det.models.layers import upsample
from sora_det.weights.files import Weights
from sora_det.weights.quantisation import Quantisation
from sora_det.weights.spec import ModelSpec, Preprocessing

pytestmark = pytest.mark.skipif(not has_kernels(torch.float32), reason="INT8 needs an x86 processor with AVX2")

FOUR_BANDS = Preprocessing(
    128, bands=("red", "green", "blue", "nir"), mean=(0.5, 0.4, 0.3, 0.6), std=(0.2, 0.3, 0.2, 0.4)
)
NETWORKS = {
    "sora-det": NARROW_SPEC,
    "oriented": ModelSpec({**THIN, "bbox_head": {"type": "OrientedDFLHead"}}, ("a",), geometry="oriented"),
    "timm": ModelSpec({**THIN, "backbone": {"type": "TimmBackbone", "name": "test_resnet"}}, ("a",), FOUR_BANDS),
}


def random_map(rng, widths, shape=(2, 9, 11), grids=None, origin="x"):
    grid = [Grid(rng.uniform(0.01, 0.03), int(rng.choice([0, 9, 128]))) for _ in widths]
    parts = [
        Part(rng.integers(256, size=(*shape, n), dtype=np.uint8), each) for n, each in zip(widths, grid, strict=True)
    ]
    return Int8Map(parts, origin, grids)


def test_the_kernels_get_the_largest_sums_right():
    assert int8_layers.has_int8_kernels()


@pytest.mark.parametrize("seed", range(16))
@torch.no_grad()
def test_a_convolution_matches_float_at_every_cell(seed):
    rng, activation = np.random.default_rng(seed), ["none", *ACTIVATIONS][seed % 4]
    torch.manual_seed(seed)
    widths = [[16], [5, 11], [8, 1, 7]][rng.integers(3)]
    side, stride, dilation, groups = (int(rng.choice(each)) for each in ([1, 3, 5], [1, 2], [1, 2], [1, 1, 2, 16]))
    conv = nn.Conv2d(16, 32, side, stride, (side // 2 * dilation, side // 2), dilation, groups, bias=seed % 3 > 0)
    x = random_map(rng, widths)
    expected = ACTIVATIONS.get(activation, lambda y: y)(conv(x.float()))
    ranges = {f"c.{activation}": (expected.min().item(), expected.max().item())}
    layer = Int8Conv(conv, "c", Calibration(ranges, {"c": x.float().mean((0, 2, 3))}), activation)
    in_float, rounded = layer(x), layer(x)
    assert rounded.parts() and rounded.shape == expected.shape
    assert 0 < (in_float.float() - expected).abs().max() < 0.02 * expected.abs().max()
    step, zero = rounded.parts()[0].grid
    assert (rounded.float() - in_float.float().clamp(-zero * step, (255 - zero) * step)).abs().max() <= 0.51 * step


@pytest.mark.parametrize(
    ("operation", "steps"),
    [
        (lambda x, y: torch.cat([y, x], 1).chunk(3, 1)[1], 0),
        (lambda x, y: x[:1, 3:9, 2:, :-3], 0),
        (lambda x, y: upsample(x, 4), 0),
        (lambda x, y: F.max_pool2d(x, 5, 1, 2), 0),
        (lambda x, y: nn.MaxPool2d(3, 2, 1)(x), 0),
        (lambda x, y: F.avg_pool2d(x[:, 2:], 2, 1), 0.5),
        (lambda x, y: x + y, 1),
        (lambda x, y: F.relu(x + y, inplace=True), 1),
        (lambda x, y: F.silu(x + y), 1),
    ],
)
def test_operations_in_8_bits_match_those_on_tensors(operation, steps):
    rng, grids = np.random.default_rng(0), Calibration({}, {})
    grids._grids = {"x+y.none": Grid(0.06, 60), "x+y.relu": Grid(0.06, 0), "x+y.swish": Grid(0.06, 5)}
    x, y = random_map(rng, [5, 7], grids=grids), random_map(rng, [8, 4], grids=grids, origin="y")
    result = operation(x, y)
    assert result.parts()
    torch.testing.assert_close(result.float(), operation(x.float(), y.float()), rtol=0, atol=1e-5 + 0.031 * steps)


def test_any_other_operation_gets_a_tensor():
    def operation(x):
        gate = (1 - x * x.mean((2, 3), keepdim=True) / 2).sigmoid() + x
        parts = [gate, torch.tanh(x), F.avg_pool2d(x, 3, 1, 1), x + 1, x[:, [0, 0]], x + x]
        return F.interpolate(torch.cat([x, *parts], dim=1), scale_factor=1.5, mode="bilinear")

    x = random_map(np.random.default_rng(0), [3, 4], grids=Calibration({}, {}))
    torch.testing.assert_close(operation(x), operation(x.float()))


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_runs_in_int8_and_stays_near_float(name):
    spec = NETWORKS[name]
    images = [scene(seed=seed, bands=len(spec.preprocessing.bands)) for seed in range(2)]
    exact = fuse(lively_network(spec))
    calibration = Calibration.read(record(exact, images).tensors(), exact, "w")
    quantise_layers(rounded := copy.deepcopy(exact), calibration)
    canvas = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    with torch.inference_mode():
        for before, after in zip(exact(canvas)[:2], rounded(canvas)[:2], strict=True):
            assert 0 < (after - before).std() < 0.2 * before.std(1).mean()
    kernels = [each for layer in rounded.modules() for each in getattr(layer, "_kernels", {}).values()]
    assert len(kernels) == len(calibration.means)
    assert np.mean([isinstance(each, int8_layers._Kernel) for each in kernels]) > (0.9 if name == "timm" else 0.999)


@pytest.fixture(scope="module")
def weights():
    network = lively_network(NARROW_SPEC)
    spec = msgspec.structs.replace(NARROW_SPEC, int8=Quantisation(True, score=30, score_loss=0.1, objects=1200))
    return Weights(spec, network.state_dict(), Path("w"), record(fuse(network), [scene()]).tensors())


def how(detector):
    [execution] = detector.executions
    return execution.precision, execution.precision_reason


def test_int8_is_the_default_and_float32_is_exact(weights):
    options, image = {"device": "cpu", "conf": 0.02}, scene()
    default, exact = Detector(weights, **options), Detector(weights, precision="float32", **options)
    assert how(default) == ("int8", "INT8 lost 0.10 AP on 1,200 validation objects")
    expected, found = Detector(weights.without("int8"), precision="float32", **options)(image), default(image)
    np.testing.assert_array_equal(exact(image).scores, expected.scores)
    assert 0 < np.abs(found.scores[:20] - expected.scores[:20]).mean() < 0.03


def test_tta_runs_in_int8(weights, monkeypatch):
    monkeypatch.setattr("sora_det.deploy.calibration.RANGE_QUANTILE", 1)
    views = [resize(each, (side * 3 // 4, side)) for side in (96, 128, 160) for each in (scene(), scene()[:, ::-1])]
    weights = replace(weights, extras=record(fuse(weights.build()), views).tensors())
    found, expected = (Detector(weights, precision=each, tta=True, conf=0.02)(scene()) for each in ("int8", "float32"))
    assert 0 < np.abs(found.scores[:20] - expected.scores[:20]).mean() < 0.03


def test_int8_runs_only_where_it_was_allowed_or_is_asked_for(weights, monkeypatch):
    monkeypatch.setattr(torch_runtime, "fast_dtype", lambda _: torch.float32)
    refused = replace(weights, spec=msgspec.structs.replace(weights.spec, int8=Quantisation(reason="INT8 lost 2 AP")))
    assert how(Detector(refused, device="cpu")) == ("float32", "INT8 lost 2 AP")
    assert how(Detector(refused, precision="int8")) == ("int8", "as asked")
    assert how(Detector.for_scoring(weights, device="cpu")) == ("float32", "scoring takes no shortcuts")
    assert how(Detector(replace(weights, extras={}), device="cpu"))[0] == "float32"
    with pytest.raises(UserError, match=r"w: cannot run in int8.*sora-det calibrate"):
        Detector(weights.without("int8"), precision="int8")
    monkeypatch.setattr(torch_runtime, "has_int8_kernels", lambda: False)
    assert how(Detector(weights, device="cpu")) == ("float32", "INT8 needs an x86 processor with AVX2")


def test_a_processor_without_the_kernels_records_the_same_calibration(weights, monkeypatch):
    monkeypatch.setattr(int8_layers, "has_kernels", lambda _: False)
    tensors = record(fuse(weights.build()), [scene()]).tensors()
    torch.testing.assert_close(tensors, dict(weights.extras), rtol=0.02, atol=0.02)


def test_maps_without_a_range_stay_in_float(weights):
    extras = {name: value for name, value in weights.extras.items() if not name.startswith(f"{RANGES}neck")}
    found, expected = (
        Detector(replace(weights, extras=extras), conf=0.02, precision=each)(scene()) for each in ("int8", "float32")
    )
    assert 0 < np.abs(found.scores[:20] - expected.scores[:20]).mean() < 0.03


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (f"{RANGES}any", torch.tensor([0, float("nan")])),
        (f"{RANGES}any", torch.tensor([0, 1e30])),
        (f"{RANGES}any", torch.tensor([2.0, 1.0])),
        (f"{RANGES}any", torch.zeros(0)),
        (f"{RANGES}any", torch.tensor([0, 1])),
        (f"{MEANS}no.such.layer", torch.zeros(3)),
        (f"{MEANS}backbone.stages.downs.0.conv", torch.zeros(4)),
        (f"{MEANS}backbone.stages.downs.0.conv", torch.full((3,), float("inf"))),
    ],
)
def test_a_damaged_calibration_is_refused(weights, name, value):
    with pytest.raises(UserError, match=r"w: its INT8 calibration is damaged.*--precision float32"):
        Detector(replace(weights, extras={**weights.extras, name: value}), device="cpu")
