"""The oriented head's decoding, assignment and loss."""

from unittest import mock

import numpy as np
import pytest
import shapely
import torch

from helpers.oriented_cases import turned
from helpers.training_cases import ARCHITECTURE, narrow_network
from helpers.zoo_cases import NO_BOXES, loss_of, noise, spec_of
from sora_det.geometry import oriented
from sora_det.geometry.decoding import ANGLE_SCALE, decode_rows, encode_rows
from sora_det.models.build import build_network, oriented_architecture
from sora_det.models.detectors.network import total_loss
from sora_det.models.detectors.one_stage import head_loss
from sora_det.models.heads.dfl import BINS, Predictions, decode_boxes
from sora_det.models.heads.oriented import OrientedDFLHead
from sora_det.models.losses.assigner import PairListAssigner
from sora_det.models.losses.oriented import OrientedAssigner, OrientedLoss, oriented_ciou
from sora_det.models.losses.targets import GroundTruth, make_targets
from sora_det.models.losses.task_aligned import TaskAlignedLoss
from sora_det.weights.files import Weights, save_weights
from sora_det.weights.finetune import adopt_weights
from sora_det.weights.spec import ModelSpec
from sora_det.weights.transfer import transfer_weights

STRIDES = (4, 8)
ANCHORS = OrientedDFLHead(1, (8, 8), STRIDES)([torch.zeros(2, 8, 64 // s, 64 // s) for s in STRIDES]).anchors


def iou(a, b):
    first, second = (shapely.Polygon(turned(*row[:4], np.degrees(row[4]))) for row in (a, b))
    return first.intersection(second).area / first.union(second).area


def random_boxes(count, seed=0):
    rng = np.random.default_rng(seed)
    long = rng.uniform(8, 50, count)
    aspect = rng.choice([1, 1.05, 2, 12], count)
    angle = np.where(rng.random(count) < 0.3, rng.integers(-4, 5, count) * np.pi / 4, rng.uniform(-4, 4, count))
    return np.column_stack([rng.uniform(20, 44, (count, 2)), long, long / aspect, angle]).astype(np.float32)


def predictions(seed=0):
    generator = torch.Generator().manual_seed(seed)
    box_logits = torch.randn(1, len(ANCHORS), 4 * BINS + 3, generator=generator)
    box_logits[..., : 4 * BINS] -= 0.5 * (torch.arange(4 * BINS) % BINS)
    box_logits[..., 4 * BINS :] /= ANGLE_SCALE
    return Predictions(box_logits, torch.randn(1, len(ANCHORS), 2, generator=generator) - 3, ANCHORS)


def targets_of(boxes, ignored=NO_BOXES, known=None):
    boxes = np.array(boxes, np.float32)
    return make_targets([GroundTruth(boxes, np.zeros(len(boxes), int), ignored, known)], (64, 64), STRIDES)


def terms_of(outputs, targets):
    return head_loss(outputs, targets, OrientedAssigner(), OrientedLoss())


@pytest.mark.parametrize("xp", [np, torch])
def test_the_outputs_that_a_box_asks_for_decode_to_it(xp):
    rows = random_boxes(200)
    moments, angles = encode_rows(rows, np)
    sides = np.hstack([rows[:, :2] - moments[:, :2], moments[:, 2:] - rows[:, :2]]) / 4
    logits = np.log((1 - np.abs(sides[..., None] - np.arange(BINS))).clip(1e-12)).reshape(len(rows), -1)
    outputs, anchors = np.hstack([logits, angles]), np.column_stack([rows[:, :2], np.full(len(rows), 4)])
    decoded = np.asarray(decode_rows(*(xp.asarray(each.astype(np.float32)) for each in (outputs, anchors)), xp))
    assert min(map(iou, rows, decoded)) > 0.998


def test_the_moment_box_has_the_variances_of_the_pixels_in_the_box():
    row = np.array([0, 0, 40, 12, 0.5])
    points = np.mgrid[-25:25:0.1, -25:25:0.1].reshape(2, -1)
    covariance = np.cov(points[:, shapely.contains_xy(shapely.Polygon(turned(*row[:4], np.degrees(0.5))), *points)])
    box, (shear, *_) = encode_rows(row, np)
    assert (box[2:] - box[:2]) ** 2 / 12 == pytest.approx(np.diag(covariance), rel=0.01)
    assert np.tanh(ANGLE_SCALE * shear) == pytest.approx(
        covariance[0, 1] / np.sqrt(np.diag(covariance).prod()), abs=0.01
    )


def test_the_overlap_is_close_to_the_true_iou():
    rng = np.random.default_rng(0)
    labels = random_boxes(300)
    labels = labels[labels[:, 2] > 1.5 * labels[:, 3]]
    guesses = labels + rng.normal(0, 0.1, labels.shape) * np.column_stack(
        [labels[:, [3, 3, 2, 3]], 2 * labels[:, 3] / labels[:, 2]]
    )
    boxes, angles = encode_rows(guesses, np)
    moments = torch.tensor(np.column_stack([boxes, np.tanh(ANGLE_SCALE * angles[:, 0])]), dtype=torch.float32)
    errors = oriented_ciou(moments, torch.from_numpy(labels)).numpy() - [*map(iou, guesses, labels)]
    assert np.abs(errors).mean() < 0.05 and np.abs(errors).max() < 0.15


@pytest.mark.parametrize("quarters", [1, 2, -1])
def test_every_description_of_a_box_has_the_same_loss(quarters):
    rows = random_boxes(6)
    others = rows[:, [0, 1, 3, 2, 4] if quarters % 2 else slice(None)] + [0, 0, 0, 0, quarters * np.pi / 2]
    first, second = (terms_of(predictions(), targets_of(each)) for each in (rows, others))
    torch.testing.assert_close(first, second, rtol=1e-4, atol=1e-5)


def test_at_angle_0_assignment_and_loss_are_the_upright_ones():
    boxes = np.array([[3, 3, 5, 5], [10.5, 12.5, 27, 31], [30.5, 3, 63, 61]], np.float32)
    outputs = predictions()
    outputs.box_logits[..., 4 * BINS :] = 0
    upright = outputs._replace(box_logits=outputs.box_logits[..., : 4 * BINS])
    terms = terms_of(outputs, targets_of(oriented.from_xyxy(boxes)))
    assert terms.pop("loss_angle") > 0
    expected = head_loss(upright, targets_of(boxes), PairListAssigner(), TaskAlignedLoss())
    torch.testing.assert_close(terms, expected, rtol=1e-4, atol=1e-5)


def test_ships_side_by_side_get_only_their_own_anchors_and_a_tiny_box_gets_one():
    rows = np.array([[28, 36, 60, 9, np.pi / 4], [35, 29, 60, 9, np.pi / 4], [55.9, 8.1, 2, 1, 1]])
    assignment = OrientedAssigner(topk=200)(predictions(), targets_of(rows))
    chosen = [ANCHORS[anchors[weights > 0], :2].numpy() for anchors, weights in zip(*assignment, strict=True)]
    for row, centres in zip(rows[:2], chosen, strict=False):
        assert len(centres) > 9 and shapely.contains_xy(shapely.Polygon(turned(*row[:4], 45)), *centres.T).all()
    assert len(chosen[2]) and not len(chosen[3])


def test_ignored_regions_and_unlabelled_classes_get_no_gradient():
    outputs = predictions()
    outputs.class_logits.requires_grad_()
    targets = targets_of([[45, 30, 20, 8, 1]], np.array([[0, 0, 24, 64]]), np.array([True, False]))
    total_loss(terms_of(outputs, targets)).backward()
    moved = outputs.class_logits.grad[0] != 0
    assert torch.equal(moved[:, 0], ANCHORS[:, 0] > 24) and not moved[:, 1].any()


def test_padding_for_a_captured_graph_changes_nothing():
    targets = targets_of(random_boxes(5))
    padded = targets.padded(16, 2 * targets.chunks[0].pairs)
    torch.testing.assert_close(terms_of(predictions(), padded), terms_of(predictions(), targets))


def test_descending_the_loss_finds_squares_slivers_and_boxes_at_45_degrees():
    rows = torch.tensor([[0, 0, 20, 20, 0.5], [0, 0, 21, 20, -0.7], [0, 0, 60, 4, np.pi / 4], [0, 0, 9, 30, 0.8]])
    logits, anchors = torch.zeros(4, 4 * BINS + 3, requires_grad=True), torch.tensor([[1.0, 1, 4]] * 4)
    optimiser = torch.optim.Adam([logits])
    for step in range(100):
        optimiser.param_groups[0]["lr"] = 0.3 * (1 - step / 100)
        optimiser.zero_grad()
        terms = OrientedLoss().box_terms(logits, anchors, rows, torch.ones(4))
        sum(total * gain for total, gain in terms.values()).backward()
        optimiser.step()
    assert min(map(iou, rows.numpy(), decode_boxes(logits.detach(), anchors).numpy())) > 0.95


@pytest.mark.parametrize("how", ["weights", "transfer"])
def test_from_upright_weights_it_starts_with_their_boxes_at_angle_0(tmp_path, how):
    upright, spec = narrow_network().eval(), ModelSpec(ARCHITECTURE, tuple("abc"))
    network, path = build_network(oriented_architecture(ARCHITECTURE), 3).eval(), tmp_path / "w.safetensors"
    if how == "weights":
        adopt_weights(network, spec.classes, Weights(spec, upright.state_dict(), path))
    else:
        save_weights(path, spec, upright.state_dict())
        assert not transfer_weights(network, path).fresh
    with torch.no_grad():
        before, after = (each.candidates(noise(), 50) for each in (upright, network))
    assert torch.equal(before.scores, after.scores) and not after.boxes[..., 4].any()
    np.testing.assert_allclose(oriented.bounds(after.boxes.numpy()), before.boxes, atol=0.01)


def test_the_auxiliary_head_is_oriented_too_and_the_loss_reads_nothing_back():
    with torch.device("meta"):
        network = build_network(oriented_architecture(spec_of("yolov9_s_visdrone").architecture), 3)
    assert type(network.head) is type(network.auxiliary_head) is OrientedDFLHead
    with mock.patch("torch.autocast"):  # it does not know this device
        assert "loss_aux" in loss_of(network, noise().to("meta"))


def test_images_without_objects_train():
    network = build_network(oriented_architecture(ARCHITECTURE), 3)
    nothing = GroundTruth(np.zeros((0, 5), np.float32), np.zeros(0, int), NO_BOXES)
    total_loss(loss_of(network, noise(), [nothing] * 2)).backward()
    assert all(each.grad.isfinite().all() for each in network.parameters())


def test_an_upright_loss_does_not_go_with_an_oriented_head():
    head = {"type": "OrientedDFLHead", "loss": {"type": "TaskAlignedLoss"}}
    with pytest.raises(ValueError, match="only with each other"):
        build_network({**ARCHITECTURE, "bbox_head": head}, 3)
