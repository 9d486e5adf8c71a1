import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch

from helpers.dense_loss import dense_loss
from sora_det.models.detectors.network import total_loss
from sora_det.models.detectors.one_stage import head_loss
from sora_det.models.heads.dfl import DFLHead, Predictions
from sora_det.models.losses.assigner import PairListAssigner
from sora_det.models.losses.targets import GroundTruth, make_targets
from sora_det.models.losses.task_aligned import TaskAlignedLoss

STRIDES = (4, 8, 16, 32)
SHAPE = (64, 96)


def random_predictions(seed, batch, shape=SHAPE, classes=3, slope=0.6):
    anchors = [
        ((x + 0.5) * s, (y + 0.5) * s, s) for s in STRIDES for y in range(shape[0] // s) for x in range(shape[1] // s)
    ]
    torch.manual_seed(seed)
    box_logits = torch.randn(batch, len(anchors), 4, 16).sub_(slope * torch.arange(16)).flatten(2)
    class_logits = torch.randn(batch, len(anchors), classes) - 2
    return Predictions(box_logits.requires_grad_(), class_logits.requires_grad_(), torch.tensor(anchors))


def random_boxes(rng, count, shape=SHAPE, largest=60):
    sides = np.exp(rng.uniform(np.log(2), np.log(largest), (count, 2)))
    corners = rng.uniform(0, shape[::-1] - sides)
    return np.concatenate([corners, corners + sides], 1, dtype=np.float32)


def ground_truth(boxes, ignored=()):
    boxes, ignored = (np.array(each, np.float32).reshape(-1, 4) for each in (boxes, ignored))
    return GroundTruth(boxes, np.arange(len(boxes)) % 3, ignored)


def our_loss(predictions, targets, min_weight=0.01):
    return head_loss(predictions, targets, PairListAssigner(min_weight=min_weight), TaskAlignedLoss())


def gradients(terms, predictions):
    return torch.autograd.grad(total_loss(terms), predictions[:2], materialize_grads=True)


@pytest.mark.parametrize("min_weight", [0, 0.01])
@pytest.mark.parametrize("seed", range(12))
def test_loss_and_gradients_equal_the_dense_ones(seed, min_weight):
    rng = np.random.default_rng(seed)
    counts = rng.permutation([0, 3, [8, 90][seed % 2]])
    ground_truths = [ground_truth(random_boxes(rng, count), random_boxes(rng, rng.integers(3))) for count in counts]
    predictions = random_predictions(seed, 3)
    expected = dense_loss(predictions, ground_truths, min_weight)
    expected_gradients = gradients(expected, predictions)
    whole, chunked = (
        make_targets(ground_truths, SHAPE, STRIDES),
        make_targets(ground_truths, SHAPE, STRIDES, max_pairs=20),
    )
    assert len(whole.chunks) == 1 < len(chunked.chunks)
    for targets in (whole, chunked, whole.padded(256, 8192)):
        terms = our_loss(predictions, targets, min_weight)
        torch.testing.assert_close({name: terms[name] for name in expected}, expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(gradients(terms, predictions), expected_gradients, rtol=1e-3, atol=1e-5)


def test_a_batch_without_objects_learns_background():
    predictions = random_predictions(0, 2)
    terms = our_loss(predictions, make_targets([ground_truth([]), ground_truth([])], SHAPE, STRIDES))
    box_gradient, class_gradient = gradients(terms, predictions)
    assert terms["loss_box"] == terms["loss_dfl"] == terms["unassigned"] == 0
    assert (box_gradient == 0).all() and (class_gradient > 0).all()


def test_a_two_pixel_box_is_learned_at_every_offset_by_an_untrained_head():
    places = [*product([0, 0.5, 1, 2, 3, 30, 31, 32.25, 33, 94], [0, 1, 2, 3, 32.5, 62])]
    predictions = random_predictions(0, len(places), slope=0)
    targets = make_targets([ground_truth([x, y, x + 2, y + 2]) for x, y in places], SHAPE, STRIDES)
    assert PairListAssigner()(predictions, targets).weights[:-1].sum(1).min() >= 0.01
    assert gradients(our_loss(predictions, targets), predictions)[0].abs().sum((1, 2)).min() > 1e-3


def test_a_tiny_box_inside_a_neighbour_keeps_an_anchor():
    targets = make_targets([ground_truth([[18, 18, 26, 26], [21, 21, 23, 23]])] * 8, SHAPE, STRIDES)
    predictions = random_predictions(1, 8)
    assert our_loss(predictions, targets, min_weight=0)["unassigned"] > 0.2
    assert our_loss(predictions, targets)["unassigned"] == 0


def test_ignored_regions_give_no_background_gradient_but_their_objects_train():
    predictions = random_predictions(0, 1)
    targets = make_targets([ground_truth([[20, 20, 34, 32]], ignored=[[0, 0, 48, 64]])], SHAPE, STRIDES)
    moved = gradients(our_loss(predictions, targets), predictions)[1][0].abs().sum(1) > 0
    x, y, _ = predictions.anchors.T
    on_object = (x > 20) & (x < 34) & (y > 20) & (y < 32)
    assert moved[x > 48].all() and moved[on_object].any()
    assert not moved[(x < 48) & ~on_object].any()


def test_the_loss_reads_nothing_back_from_the_device():
    """A meta tensor has no values, so anything that a CUDA graph cannot hold raises."""
    predictions = Predictions(*(each.to("meta") for each in random_predictions(0, 1)))
    targets = make_targets([ground_truth([[5, 5, 30, 30]])], SHAPE, STRIDES).to(torch.device("meta"))
    terms = TaskAlignedLoss()(predictions, targets, PairListAssigner()(predictions, targets))
    assert [g.shape for g in gradients(terms, predictions)] == [each.shape for each in predictions[:2]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_2000_boxes_in_each_of_16_images_take_under_1_gib():
    script = f"""
import runpy, resource, sys
sys.path[:0] = {sys.path!r}
globals().update(runpy.run_path({__file__!r}))
predictions, rng = random_predictions(0, 16, (640, 640), 10), np.random.default_rng(0)
before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
for largest in (40, 300):
    truths = [ground_truth(random_boxes(rng, 2000, (640, 640), largest)) for _ in range(16)]
    targets = make_targets(truths, (640, 640), STRIDES)
    assert total_loss(our_loss(predictions, targets)).isfinite()
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(sum(chunk.pairs for chunk in targets.chunks), peak * 1024 - before)
"""
    pairs, growth = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    print(f"{pairs} pairs, {growth / 2**20:.0f} MiB")
    assert pairs > 5_000_000
    assert growth < 2**30


def test_a_class_that_an_image_was_not_labelled_for_gets_no_gradient_there():
    head = DFLHead(3, [8], [8])
    predictions = head([torch.rand(2, 8, 8, 8)])
    predictions.class_logits.retain_grad()
    box, label = np.array([[8, 8, 40, 40]], np.float32), np.array([0])
    known = np.array([[True, False, True], [True, True, True]])
    targets = make_targets([GroundTruth(box, label, box[:0], each) for each in known], (64, 64), [8])
    TaskAlignedLoss()(predictions, targets, PairListAssigner()(predictions, targets))["loss_cls"].backward()
    assert (predictions.class_logits.grad != 0).any(1).tolist() == known.tolist()
