import json
import shutil

import numpy as np
import pytest
import torch
from mmdet.models.task_modules import AnchorGenerator, MaxIoUAssigner
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import ConfigDict, DefaultScope
from mmengine.structures import InstanceData
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from helpers.training_cases import disturb
from helpers.zoo_cases import NARROW_BASELINES, ground_truth, loss_of, network_of, noise, spec_of
from sora_det.compat import max_iou
from sora_det.compat.max_iou import ChunkedMaxIoUAssigner
from sora_det.engine.config import load_config
from sora_det.engine.optim.wrapper import NOMINAL_BATCH
from sora_det.media.images import write_jpeg
from sora_det.models.detectors.network import total_loss
from sora_det.models.heads.decode import Candidates, suppress
from sora_det.weights.files import Weights
from sora_det.weights.finetune import adopt_weights
from sora_det.weights.spec import ModelSpec
from sora_det.workflows import test as testing
from sora_det.workflows.train import train

RCNNS = ["faster_rcnn_visdrone", "cascade_rcnn_visdrone"]


def narrow(config, classes=3):
    return network_of(config, NARROW_BASELINES[config], classes)


def random_boxes(rng, count, side, longest):
    """On whole pixels, so that ties are common."""
    corners = rng.integers(side - longest, size=(count, 2))
    return torch.tensor(np.hstack([corners, corners + rng.integers(2, longest, size=(count, 2))])).float()


def anchors_on(side):
    strides = [4, 8, 16]
    generator = AnchorGenerator(strides, [0.5, 1, 2], [2.5])
    return InstanceData(priors=torch.cat(generator.grid_priors([(side // s,) * 2 for s in strides], device="cpu")))


def instances(boxes):
    boxes = torch.as_tensor(boxes).float().reshape(-1, 4)
    return InstanceData(bboxes=boxes, labels=torch.arange(len(boxes)) % 3)


class Largest(TorchDispatchMode):
    """Notes the size of the largest tensor that is made."""

    bytes = 0

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        sizes = (each.untyped_storage().nbytes() for each in tree_leaves(result) if torch.is_tensor(each))
        self.bytes = max([self.bytes, *sizes])
        return result


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    """Two images of red and blue boxes, to train and to validate on."""
    folder = tmp_path_factory.mktemp("squares")
    (folder / "labels" / "train").mkdir(parents=True)
    for name, corners in (("a", [(4, 6), (38, 10), (20, 40)]), ("b", [(40, 38), (8, 34), (26, 4)])):
        image, rows = np.full((64, 64, 3), 90, np.uint8), []
        for index, (x, y) in enumerate(corners, ord(name)):
            image[y : y + 18, x : x + 20] = (30, 30, 230) if index % 2 else (230, 30, 30)
            rows.append(f"{index % 2} {(x + 10) / 64} {(y + 9) / 64} {20 / 64} {18 / 64}\n")
        write_jpeg(folder / "images" / "train" / f"{name}.jpg", image)
        (folder / "labels" / "train" / f"{name}.txt").write_text("".join(rows))
    for kind in ("images", "labels"):
        shutil.copytree(folder / kind / "train", folder / kind / "val")
    (folder / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [red, blue]\n")
    return folder


@pytest.mark.parametrize("config", NARROW_BASELINES)
def test_a_baseline_fits_two_images_and_its_weights_file_scores_the_same(config, squares, tmp_path):
    options = {
        **NARROW_BASELINES[config],
        "train_dataloader.dataset.augmentation": {"mosaic": 0, "scale": (1, 1), "translate": 0, "flip": 0},
        "train_dataloader.dataset.augmentation.hsv": (0, 0, 0),
        # Such narrow networks would take SGD many more steps.
        "optim_wrapper.optimizer": {"_delete_": True, "type": "Adam", "lr": 0.003 if config in RCNNS else 0.01},
        "default_hooks.param_scheduler": {"warmup_epochs": 0, "warmup_bias_lr": 0},
        "train_cfg.val_interval": 1000,
        "default_hooks.checkpoint.interval": 1000,
    }
    # YOLO's running statistics move slowly, and are biased on maps of 2 x 2.
    epochs, size = (200, 64) if config in RCNNS else (200, 128)
    folder = train(config, squares, work_dir=tmp_path, epochs=epochs, size=size, batch=2, options=options)
    last = json.loads((folder / "history.json").read_text())[-1]
    assert last["AP50"] > 80
    scores = testing.test([folder / "best.safetensors"], squares, out=folder)
    assert scores.summary["AP"] == pytest.approx(last["AP"], abs=1e-6)


@pytest.mark.parametrize("config", RCNNS)
def test_an_rcnn_equals_mmdetections_own_detector(config):
    ours, images = disturb(narrow(config)), noise()
    parts = json.dumps(spec_of(config, NARROW_BASELINES[config]).architecture)
    parts = parts.replace("ChunkedMax", "Max").replace('"Shared2FCBBoxHead"', '"Shared2FCBBoxHead", "num_classes": 3')
    parts = ConfigDict(json.loads(parts), type="CascadeRCNN" if "cascade" in config else "FasterRCNN")
    del parts["network"]
    parts.test_cfg.rcnn = {"score_thr": 0.0, "nms": {"iou_threshold": 0.5}, "max_per_img": 30}
    with DefaultScope.overwrite_default_scope("mmdet"):
        theirs = MODELS.build(parts)
    theirs.load_state_dict(ours.state_dict())
    boxes = [[[10, 12, 26, 30], [30, 2, 92, 62]], [[3, 3, 9, 12]]]
    meta = {"img_shape": (64, 96), "pad_shape": (64, 96)}
    samples = [DetDataSample(metainfo=meta, gt_instances=instances(each)) for each in boxes]
    inputs = (images - torch.tensor([123.675, 116.28, 103.53])[:, None, None]) / 255
    inputs = inputs / torch.tensor([0.229, 0.224, 0.225])[:, None, None]

    torch.manual_seed(1)
    mean = theirs.parse_losses(theirs.loss(inputs, samples))[0]
    torch.manual_seed(1)
    torch.testing.assert_close(
        total_loss(loss_of(ours, images, [*map(ground_truth, boxes)])), 2 * mean, rtol=1e-4, atol=0
    )

    with torch.no_grad():
        expected = theirs.eval().predict(inputs, samples, rescale=False)
        for sample, *columns in zip(expected, *ours.eval().candidates(images, 1000), strict=True):
            found, wanted = suppress(Candidates(*columns), 0, 0.5, 30), sample.pred_instances
            torch.testing.assert_close(found.scores, wanted.scores)
            torch.testing.assert_close(found.boxes, wanted.bboxes, rtol=0, atol=1e-2)
            assert torch.equal(found.labels, wanted.labels)


def test_the_summed_recipe_takes_mmdetections_step():
    wrapper = load_config("cascade_rcnn_visdrone").optim_wrapper
    images, lr = wrapper.images_per_step, wrapper.optimizer.lr
    decay = wrapper.optimizer.weight_decay * images / NOMINAL_BATCH
    assert (images, lr * images, lr * decay) == pytest.approx((16, 0.02, 0.02 * 1e-4))


@pytest.mark.parametrize("config", RCNNS)
def test_an_image_that_is_all_ignored_teaches_nothing(config):
    network, images = narrow(config), noise(count=1)
    terms = loss_of(network, images, [ground_truth(ignored=[[-999, -999, 999, 999]])])
    assert list(terms) == list(plain := loss_of(network, images, [ground_truth()]))
    assert total_loss(terms) == 0 < total_loss(plain)
    total_loss(terms).backward()
    assert not any(each.grad.any() for each in network.parameters() if each.grad is not None)


def test_proposals_stay_exact_under_autocast():
    """bfloat16 has only every fourth whole number from 512 to 1024."""
    network, images = narrow("faster_rcnn_visdrone"), noise(64, 1024, 1)
    seen = []
    network.roi_head.bbox_roi_extractor.register_forward_pre_hook(
        lambda _, inputs: seen.extend([*inputs[0], inputs[1]])
    )
    with torch.autocast("cpu"):
        assert total_loss(loss_of(network, images, [ground_truth([[1001, 9, 1006, 15]])])).isfinite()
    assert {each.dtype for each in seen} == {torch.float32}
    assert [0, 1001, 9, 1006, 15] in seen[-1].tolist()


def test_images_with_few_or_no_proposals_are_padded_with_score_0():
    network = narrow("cascade_rcnn_visdrone").eval()
    network.rpn_head.test_cfg.min_bbox_size = 1000
    found = network.candidates(noise(), 100)
    assert found.boxes.shape == (2, 1, 4) and not found.scores.any()


@pytest.mark.parametrize("config", RCNNS)
def test_fine_tuning_on_other_classes_keeps_all_but_the_class_layers(config, tmp_path):
    old, new = disturb(narrow(config, 3)), narrow(config, 5)
    adopt_weights(new, list("vwxyz"), Weights(ModelSpec({}, tuple("abc")), old.state_dict(), tmp_path))
    changed = {name for name, value in new.state_dict().items() if not torch.equal(value, old.state_dict()[name])}
    assert {name.split(".")[-2] for name in changed} == ({"fc_cls"} if "cascade" in config else {"fc_cls", "fc_reg"})


@pytest.mark.parametrize("seed", range(12))
def test_chunked_assignment_equals_mmdetections(seed, monkeypatch):
    rng, anchors = np.random.default_rng(seed), anchors_on(64)
    monkeypatch.setattr(max_iou, "MAX_PAIRS", len(anchors) * (1 + seed % 5))
    boxes = random_boxes(rng, [0, 1, 40, 80][seed % 4], 64, 24)
    objects = instances(torch.cat([boxes, boxes[:3]]))
    settings = (0.7, 0.3, 0.3 * (seed % 2)) if seed % 3 else (0.5, 0.5, 0.5)
    ours, theirs = (
        kind(*settings, match_low_quality=bool(seed % 3)).assign(anchors, objects)
        for kind in (ChunkedMaxIoUAssigner, MaxIoUAssigner)
    )
    for name in ("gt_inds", "labels", "max_overlaps"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name))


def test_a_region_hides_background_but_not_the_objects_in_it():
    anchors, region = anchors_on(64), instances([0, 0, 40, 40])
    inside = (anchors.priors[:, :2] >= 0).all(1) & (anchors.priors[:, 2:] <= 40).all(1)
    outside = (anchors.priors[:, :2] >= 40).any(1)
    ours, theirs = ChunkedMaxIoUAssigner(0.7, 0.3), MaxIoUAssigner(0.7, 0.3, 0.3, ignore_iof_thr=0.5)
    for objects in (instances([11, 11, 21, 21]), instances([])):
        assigned = ours.assign(anchors, objects, region).gt_inds
        assert (assigned[inside] != 0).all() and (assigned[outside] == 0).all()
        assert (assigned > 0).any() == len(objects)
        upstream = theirs.assign(anchors, objects, region).gt_inds
        assert not (upstream > 0).any() if len(objects) else (upstream == 0).all()


def test_a_lone_box_of_2_px_has_an_anchor_at_every_offset():
    assigner, anchors = narrow("faster_rcnn_visdrone").rpn_head.assigner, anchors_on(64)
    for x, y in np.ndindex(4, 4):
        assert (assigner.assign(anchors, instances([20 + x, 20 + y, 22 + x, 22 + y])).gt_inds == 1).any()


def test_upstream_holds_every_pair():
    anchors, objects = anchors_on(128), instances(random_boxes(np.random.default_rng(0), 300, 128, 20))
    with Largest() as largest:
        MaxIoUAssigner(0.7, 0.3).assign(anchors, objects)
    assert largest.bytes >= 8 * len(anchors) * len(objects)


def largest_in_a_step(boxes, side):
    network, images = narrow("cascade_rcnn_visdrone"), noise(side, side, 1)
    with Largest() as largest:
        loss = total_loss(loss_of(network, images, [ground_truth(boxes)]))
    assert loss.isfinite()
    return largest.bytes


def test_2000_boxes_take_bounded_memory():
    """All pairs would take 3.3 GB in one tensor."""
    assert largest_in_a_step(random_boxes(np.random.default_rng(0), 2000, 640, 40), 640) <= 32 << 20


def test_the_most_crowded_visdrone_image_takes_bounded_memory(real_data):
    files = (real_data / "odd-annotations").glob("*.txt")
    rows = np.loadtxt(max(files, key=lambda file: file.stat().st_size), delimiter=",", usecols=range(4))
    boxes = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:]])
    assert len(boxes) == 914
    assert largest_in_a_step(boxes * 640 / boxes.max(), 640) <= 32 << 20
