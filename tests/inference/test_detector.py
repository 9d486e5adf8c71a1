import argparse
import subprocess
import sys
import threading
from itertools import count, islice

import numpy as np
import pytest
import torch
from PIL import Image

from helpers.painted import ShapeFinder, assert_boxes, assert_same, paint
from sora_det import Detector, UserError
from sora_det.cli.detector_options import add_detector_options, detector_options
from sora_det.datasets.dataset import open_dataset
from sora_det.evaluation.protocols import score
from sora_det.geometry.resize import resize
from sora_det.media.images import read_image
from sora_det.weights.files import load_weights

BOX = [20, 10, 50, 30]


def noise(shape, seed=0):
    return resize(np.random.default_rng(seed).integers(256, size=(20, 30, 3), dtype=np.uint8), shape)


@pytest.fixture(scope="module")
def detector():
    return Detector(size=96, conf=0.001)


def test_another_threshold_gives_what_a_new_detector_would_and_leaves_the_first_alone():
    image = noise((70, 110))
    before = Detector(size=96, conf=0.001)
    everything = before(image)
    conf = float(np.median(everything.scores))
    raised = before.with_conf(conf)(image)
    assert 0 < len(raised) < len(everything) == len(before(image))
    assert_same(raised, Detector(size=96, conf=conf)(image))
    with pytest.raises(UserError, match="is not a score"):
        before.with_conf(25)


def test_paths_arrays_and_pil_images_give_the_same_result(detector, tmp_path):
    image = noise((70, 110))
    rgba = np.dstack([image, np.full(image.shape[:2], 255, np.uint8)])
    turned = Image.Exif()
    turned[0x112] = 6
    Image.fromarray(np.rot90(image)).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(image).save(tmp_path / "plain.tif")
    sources = [
        rgba,
        image[::-1].copy()[::-1],
        Image.fromarray(rgba),
        tmp_path / "turned.png",
        str(tmp_path / "plain.tif"),
    ]
    expected = detector(image)
    assert len(expected) and (np.diff(expected.scores) <= 0).all()
    assert (expected.boxes.dtype, expected.scores.dtype, expected.labels.dtype) == (np.float32, np.float32, np.int64)
    with Image.open(tmp_path / "turned.png") as opened:
        for found in detector([*sources, opened]):
            assert_same(found, expected)


def test_grey_and_palette_images_are_seen_as_rgb(detector):
    grey, palette = noise((70, 110))[..., 0], Image.fromarray(noise((70, 110))).quantize()
    for source in (grey, grey[..., None], Image.fromarray(grey), Image.fromarray(grey).convert("LA")):
        assert_same(detector(source), detector(np.dstack([grey] * 3)))
    assert_same(detector(palette), detector(np.asarray(palette.convert("RGB"))))


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (3000, 2)])
def test_boxes_stay_inside_any_image(detector, shape):
    found = detector(noise(shape))
    assert ((found.boxes >= 0) & (found.boxes <= shape[::-1] * 2)).all()
    assert (found.boxes[:, 2:] > found.boxes[:, :2]).all()


@pytest.mark.parametrize("precision", ["float32", None])
def test_results_do_not_depend_on_the_batch_size(precision):
    images = [noise(shape, seed) for seed, shape in enumerate([(60, 90)] * 4 + [(128, 300), (90, 60)])]
    single, batched = (Detector(size=64, tile=128, conf=0.01, batch=n, precision=precision)(images) for n in (1, 3))
    assert sum(map(len, single)) > 10
    for found, expected in zip(batched, single, strict=True):
        assert_same(found, expected, within=1e-5)


def test_from_network_agrees_and_leaves_the_network_alone():
    weights, options = load_weights(), {"size": 96, "conf": 0.001, "precision": "float32"}
    network = weights.build().train()
    before = {name: value.clone() for name, value in network.state_dict().items()}
    with torch.autocast("cpu"):
        found = Detector.from_network(network, weights.spec, **options)(noise((70, 110)))
    assert_same(found, Detector(**options)(noise((70, 110))))
    assert network.training
    torch.testing.assert_close(dict(network.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("streams", [1, 3])
def test_a_stream_is_lazy_batched_and_in_order_even_from_one_reused_buffer(streams):
    drawn, buffer, finder = count(), paint((64, 128), []), ShapeFinder(streams=streams)

    def frames():
        for index in drawn:
            buffer[:] = paint((64, 128), [index % 100, 5, index % 100 + 9, 20])
            yield buffer

    threads = threading.active_count()
    stream = Detector(finder).stream(frames())
    assert [found.boxes[0, 0] for found in islice(stream, 30)] == list(range(30))
    stream.close()
    assert next(drawn) < 60
    assert {size for size, _ in finder.passes} == {4}
    assert threading.active_count() == threads


@pytest.mark.parametrize("good", [0, 1, 6])
def test_an_unreadable_file_raises_after_the_results_before_it(tmp_path, good):
    Image.fromarray(paint((64, 128), BOX)).save(tmp_path / "good.png")
    (tmp_path / "bad.png").write_bytes(b"no picture")
    stream = Detector(ShapeFinder(streams=2)).stream(
        [tmp_path / name for name in ["good.png"] * good + ["bad.png", "good.png"]]
    )
    for _ in range(good):
        assert_boxes(next(stream), BOX)
    with pytest.raises(UserError, match=r"bad\.png"):
        next(stream)


@pytest.mark.parametrize(
    "option",
    [
        *({"size": size} for size in (0, 16, 10**5, 640.5, "640")),
        *({"tile": tile} for tile in ("on", "640", 8, None, False)),
        *({"conf": conf} for conf in (-0.1, 25, float("nan"), "0.5", True)),
        *({"weights": weights} for weights in ([], 3)),
        {"batch": 0},
        *({"gsd": gsd} for gsd in (0, float("inf"), "5cm")),
        *({"classes": classes} for classes in ([], "boat", 3)),
        {"max_detections": 0},
        {"precision": "int4"},
        {"device": "tpu"},
        {"classifier": True},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(UserError, match=next(iter(option))):
        Detector(**option)


@pytest.mark.parametrize(
    "source",
    [
        None,
        b"bytes",
        np.zeros((3, 64, 64)),
        np.zeros((2, 9, 9, 3)),
        np.zeros((0, 9, 3)),
        np.zeros(9),
        torch.zeros(9, 9),
    ],
)
def test_what_is_no_image_is_refused(source):
    with pytest.raises(UserError, match="not an image"):
        Detector(ShapeFinder())(source)


def test_command_line_options_reach_the_detector():
    parser = argparse.ArgumentParser()
    add_detector_options(parser, tile="off")
    assert detector_options(parser.parse_args([]))["tile"] == "off"
    finder = ShapeFinder()
    options = detector_options(parser.parse_args(["--size", "64", "--tile", "128", "--batch", "2"]))
    Detector(finder, **options)(paint((128, 224), []))
    assert finder.passes[0] == (2, (64, 64))


def test_detecting_imports_no_training_stack_and_the_detector_itself_no_torch():
    script = """
import sys, numpy
from sora_det import Detector
assert "torch" not in sys.modules
Detector(size=32)(numpy.zeros((32, 32), "uint8"))
assert not {"mmdet", "mmengine", "mmcv", "torchvision", "rasterio", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_real_frames_score_alike_in_every_precision_and_better_in_tiles(real_data):
    split = open_dataset(real_data / "VisDrone").split("val").subset([0, 40, 80, 120])
    images = [read_image(path) for path in split.paths]

    def ap(**options):
        return score(split, Detector.for_scoring(max_detections=500, **options)(images), "coco", warn=False).summary[
            "AP"
        ]

    plain = ap(size=640)
    assert plain == pytest.approx(ap(size=640, tile="off", precision="float32"), abs=0.5)
    assert ap(tile=768) > plain + 1
