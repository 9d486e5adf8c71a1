"""Other libraries' parts in an architecture, which may come from a stranger's file."""

import copy
import sys

import pytest
import torch
from mmcv.cnn import ConvModule
from mmcv.ops import batched_nms
from mmdet.registry import MODELS, TASK_UTILS
from mmyolo.registry import MODELS as YOLO_MODELS

from helpers.training_cases import ARCHITECTURE, disturb
from helpers.zoo_cases import NARROW_BASELINES, network_of, noise, spec_of
from sora_det import UserError
from sora_det.models.build import build_network
from sora_det.models.foreign import build_foreign
from sora_det.models.layers import Conv
from sora_det.weights.files import load_weights, save_weights
from sora_det.weights.spec import ModelSpec

TOUCH = "open('marker', 'w').close()"
MAKE_FOLDER = {"type": "os.mkdir", "path": "marker"}
EVALUATE = {"type": "CameraMotionCompensation", "warp_mode": TOUCH}
TEACHER = {"type": "KnowledgeDistillationSingleStageDetector", "teacher_config": "planted.py"}
EVALUATED_NMS = {"type": f"{TOUCH} or nms", "iou_threshold": 1}
PRETRAINED = {"type": "Pretrained", "checkpoint": "marker"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a module that leaves a marker file when it is run or imported."""
    (tmp_path / "planted.py").write_text(TOUCH)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("planted", None)


def with_entry(architecture, path, value):
    architecture = inner = copy.deepcopy(architecture)
    *parents, last = path.split(".")
    for key in parents:
        inner = inner[int(key) if key.isdecimal() else key]
    inner[last] = value
    return architecture


@pytest.fixture(scope="module")
def cascade():
    return spec_of("cascade_rcnn_visdrone", NARROW_BASELINES["cascade_rcnn_visdrone"]).architecture


@pytest.mark.parametrize(
    "upstream",
    [
        lambda: MODELS.build(MAKE_FOLDER),
        lambda: MODELS.get("planted"),
        lambda: TASK_UTILS.build(EVALUATE),
        lambda: batched_nms(torch.ones(1, 4), torch.ones(1), torch.zeros(1), EVALUATED_NMS),
    ],
)
def test_upstream_alone_runs_what_a_description_says(folder, upstream):
    upstream()
    assert (folder / "marker").exists()


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("backbone", MAKE_FOLDER, "no part is registered"),
        ("backbone", {"type": "planted"}, "no part is registered"),
        ("backbone", {"type": "planted.ResNet"}, "no part is registered"),
        ("backbone", {"type": ["ResNet"]}, "cannot be built"),
        ("backbone", TEACHER, "may not name it"),
        ("backbone", {"type": "mmdet.BertModel", "name": "marker"}, "may not name it"),
        ("backbone._scope_", "planted", "bare words"),
        ("backbone.pretrained", "marker", "may not set pretrained"),
        ("backbone.init_cfg", [PRETRAINED], "may not set init_cfg"),
        ("backbone.norm_cfg", {"type": "planted"}, "no part is registered"),
        ("backbone.plugins", [{"cfg": MAKE_FOLDER, "position": "after_conv1"}], "no part is registered"),
        ("neck.conv_cfg", [["type", "planted"]], "bare words"),
        ("neck.upsample_cfg", {"mode": "../marker"}, "bare words"),
        ("rpn_head.anchor_generator", EVALUATE, "may not name it"),
        ("rpn_head.loss_cls", MAKE_FOLDER, "no part is registered"),
        ("roi_head.bbox_head.2.bbox_coder", {"type": "AppearanceFreeLink", "checkpoint": "marker"}, "may not name it"),
        ("roi_head.bbox_roi_extractor.roi_layer.type", "Linear", "only 'RoIAlign'"),
        ("train_cfg.rcnn.1.sampler", MAKE_FOLDER, "no part is registered"),
        ("train_cfg.rpn_proposal.nms.type", TOUCH, "only 'nms'"),
        ("test_cfg.rpn.nms.type", TOUCH, "only 'nms'"),
        ("test_cfg.rpn.nms.type", "ReLU", "only 'nms'"),
        ("test_cfg.rcnn", {"max_per_img": 100}, "model.max_detections"),
        ("backbone.num_stages", 9, "rejects its arguments"),
    ],
)
def test_a_weights_file_cannot_run_import_or_open_anything(folder, cascade, path, value, cause):
    save_weights("stranger.safetensors", ModelSpec(with_entry(cascade, path, value), ("a",)), {"x": torch.zeros(1)})
    with pytest.raises(UserError, match=f"stranger.safetensors.*{cause}"):
        load_weights("stranger.safetensors").build()
    assert not (folder / "marker").exists()


@pytest.mark.parametrize("path", ["neck", "bbox_head", "auxiliary", "bbox_head.assigner", "bbox_head.loss"])
def test_no_place_in_a_one_stage_network_is_unguarded(folder, path):
    with pytest.raises(ValueError, match="no part is registered"):
        build_network(with_entry(ARCHITECTURE, path, MAKE_FOLDER), 3)
    assert not (folder / "marker").exists()


@MODELS.register_module(force=True)
class OwnBackbone(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.levels = torch.nn.ModuleList(torch.nn.Conv2d(3, width, 1, stride) for stride in (4, 8, 16, 32))

    def forward(self, images):
        return [level(images) for level in self.levels]


@pytest.mark.parametrize(
    "backbone",
    [
        {"type": "OwnBackbone", "width": 8},
        {"type": "SwinTransformer", "embed_dims": 8, "depths": [1, 1, 1, 1], "num_heads": [1, 1, 1, 1]},
    ],
)
def test_any_registered_backbone_fits_our_neck_and_survives_a_weights_file(tmp_path, backbone):
    spec = ModelSpec({**ARCHITECTURE, "backbone": backbone}, ("a", "b"))
    network = disturb(build_network(spec.architecture, 2)).eval()
    save_weights(tmp_path / "w.safetensors", spec, network.state_dict())
    torch.testing.assert_close(load_weights(tmp_path / "w.safetensors").build()(noise()), network(noise()))


@pytest.mark.parametrize("name", ["YOLOv5CSPDarknet", "YOLOv8CSPDarknet"])
def test_mmyolo_computes_the_same_on_our_convolutions(name):
    config = {"type": f"mmyolo.{name}", "widen_factor": 0.125, "deepen_factor": 0.33}
    theirs, ours = disturb(YOLO_MODELS.build(config)), build_foreign(config)
    ours.load_state_dict(theirs.state_dict())
    kinds = [type(module) for module in ours.modules()]
    assert kinds.count(Conv) > 20 and kinds.count(ConvModule) <= 1  # YOLOv5's stem has a padding of its own
    torch.testing.assert_close(ours(noise() / 255), theirs(noise() / 255), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("option", "cause"),
    [({"model.backbone.widen_factor": 0.125}, "does not fit"), ({"model.with_cp": True}, "with_cp")],
)
def test_options_that_cannot_work_are_refused(option, cause):
    with pytest.raises(ValueError, match=cause):
        network_of("yolov8_x_visdrone", {**NARROW_BASELINES["yolov8_x_visdrone"], **option})
