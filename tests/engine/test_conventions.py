"""What MMDetection's users type, tested by its effect. Where it can be, the answer is that of mmengine's own part."""

import argparse
import copy
import json
import pickle
import shutil
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from mmdet.registry import HOOKS, MODELS
from mmengine.hooks import Hook
from mmengine.optim import build_optim_wrapper
from mmengine.visualization import Visualizer

from helpers.training_cases import ARCHITECTURE, NARROW, as_arguments, disturb
from helpers.zoo_cases import loss_of, noise
from sora_det import Detector, UserError
from sora_det.cli import runner_test as test_tool
from sora_det.cli.main import execute, main
from sora_det.engine.config import load_config
from sora_det.engine.optim.groups import GroupingConstructor
from sora_det.inference.runtimes.torch_runtime import TorchRuntime
from sora_det.models.build import build_network
from sora_det.models.necks.pyramid import SBFPN
from sora_det.weights.files import load_weights, save_weights
from sora_det.workflows import runner_test
from sora_det.workflows.train import train

TINY = {**NARROW, "model.backbone.depth": 0, "model.neck.depth": 0, "train_dataloader.batch_size": 5}
NO_VALIDATION = {"val_cfg": None, "val_dataloader": None, "val_evaluator": None}
CLASSIC = """
_base_ = "sora_det::sora_det_fast.py"
fit_to_data = None
model = dict(test_cfg=dict(score_thr=0.0005, nms=dict(type="nms", iou_threshold=0.4), max_per_img=3))
train_dataloader = dict(sampler=dict(type="DefaultSampler", shuffle=True), dataset=dict(crops=dict(side=64)))
val_dataloader = dict(batch_size=3)
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=3, val_interval=1)
val_cfg = dict(type="ValLoop")
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0), bbox_head=dict(lr_mult=2))))
auto_scale_lr = dict(base_batch_size=10)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.5, by_epoch=False, end=2),
    dict(type="MultiStepLR", milestones=[2], gamma=0.1),
]
default_hooks = dict(
    checkpoint=dict(type="CheckpointHook", interval=1, max_keep_ckpts=2, save_best="loss", rule="greater"),
    param_scheduler=dict(type="ParamSchedulerHook"),
    logger=dict(interval=1),
)
custom_hooks = [dict(type="Recorder"), dict(type="CheckInvalidLossHook", interval=1), dict(type="EMAHook", momentum=1)]
"""


@HOOKS.register_module(force=True)
class Recorder(Hook):
    """Leaves what the latest run did in `Recorder.seen`."""

    def before_train(self, runner):
        first = copy.deepcopy(runner.model.network.state_dict())
        Recorder.seen = SimpleNamespace(runner=runner, first=first, rates=[], types=set())
        runner.model.network.neck.register_forward_hook(lambda _, x, maps: Recorder.seen.types.add(maps[0].dtype))

    def before_train_iter(self, runner, batch_idx, data_batch):
        Recorder.seen.rates.append([group["lr"] for group in runner.optim_wrapper.param_groups])


def tool(*arguments):
    """The exit status of tools/test.py."""
    test_tool.add_arguments(parser := argparse.ArgumentParser())
    parser.set_defaults(run=test_tool.run)
    return execute(parser, list(map(str, arguments)))


def model_of(options, config="sora_det_visdrone"):
    model = MODELS.build(load_config(config, {**TINY, "model.classes": list("abc"), **options}).model)
    model.init_weights()
    return model


@pytest.fixture(scope="module")
def classic(scenes, tmp_path_factory):
    """A classic config on top of the fast recipe: three epochs of two iterations."""
    folder = tmp_path_factory.mktemp("classic")
    (config := folder / "mine.py").write_text(CLASSIC)
    batches, candidates = [], TorchRuntime.candidates
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TorchRuntime, "candidates", lambda *a: batches.append(len(a[1])) or candidates(*a))
        train(config, scenes, work_dir=folder / "run", options=TINY, auto_scale_lr=True)
    return SimpleNamespace(**vars(Recorder.seen), config=config, folder=folder / "run", batches=batches)


def test_the_rate_follows_param_scheduler_auto_scale_lr_and_paramwise_cfg(classic):
    rate = load_config("sora_det_fast").optim_wrapper.optimizer.lr * 5 / 10
    assert [each[0] for each in classic.rates] == pytest.approx([rate * x for x in (0.5, 1, 1, 1, 0.1, 0.1)])
    assert sorted(set(classic.rates[2])) == pytest.approx([0, rate, 2 * rate])
    trained = dict(classic.runner.model.network.named_parameters())
    moved = {name.partition(".")[0] for name, value in trained.items() if not torch.equal(value, classic.first[name])}
    assert moved == {"neck", "head"} and type(classic.runner.optim_wrapper.optimizer).__name__ == "Muon"


def test_checkpoints_follow_save_best_and_max_keep_ckpts(classic):
    losses = [row["loss"] for row in json.loads((classic.folder / "history.json").read_text())]
    best = f"best_loss_epoch_{losses.index(max(losses)) + 1}.pth"
    assert {path.name for path in classic.folder.glob("*.pth")} == {best, "epoch_2.pth", "epoch_3.pth", "last.pth"}
    states = (load_weights(classic.folder / name).state for name in (best, "best.safetensors"))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_validation_follows_test_cfg_and_batch_size_and_the_hooks_theirs(classic):
    detections = classic.runner.val_loop.evaluator.metrics[0].detections
    spec = load_weights(classic.folder / "last.safetensors").spec
    assert {len(each) for each in detections} == {3} and min(each.scores.min() for each in detections) > 0.0005
    assert (spec.nms_iou, spec.max_detections) == (0.4, 3) and classic.batches[-2:] == [3, 2]
    assert next(classic.folder.rglob("*.log")).read_text().count("Epoch(train)") == 6
    model = classic.runner.model  # an EMA of momentum 1 is the live weights
    torch.testing.assert_close(list(model.averaged.parameters()), list(model.network.parameters()))


def test_an_earlier_epoch_resumes_with_its_schedulers(classic, tmp_path):
    folder = shutil.copytree(classic.folder, tmp_path / "run")
    train(classic.config, resume=folder / "epoch_2.pth")
    assert Recorder.seen.rates == classic.rates[4:]
    torch.testing.assert_close(*(load_weights(each / "last.pth").state for each in (folder, classic.folder)))


@pytest.mark.parametrize(
    "settings",
    [
        {"accumulative_counts": 2, "clip_grad": {"max_norm": 0.5, "norm_type": 1}},
        {"clip_grad": {"type": "value", "clip_value": 0.01}},
        {"paramwise_cfg": {"norm_decay_mult": 0, "bias_lr_mult": 3, "custom_keys": {"neck": {"decay_mult": 5}}}},
    ],
)
def test_a_stock_wrapper_steps_as_mmengines_does(settings):
    config = {"type": "OptimWrapper", "optimizer": {"type": "SGD", "lr": 0.1, "weight_decay": 0.1}, **settings}
    torch.manual_seed(0)
    parts = {"backbone": torch.nn.Conv2d(3, 4, 1), "norm": torch.nn.GroupNorm(2, 4), "neck": torch.nn.Conv2d(4, 4, 1)}
    theirs = torch.nn.Sequential(OrderedDict(parts))
    ours, given = copy.deepcopy(theirs), copy.deepcopy(config)
    wrappers = GroupingConstructor(given, given.pop("paramwise_cfg", None))(ours), build_optim_wrapper(theirs, config)
    wrappers[0].initialize_count_status(ours, 0, 2)
    for index, images in enumerate(torch.randn(2, 2, 3, 4, 4)):
        counts = settings.get("accumulative_counts", 1)
        wrappers[0].due, wrappers[0].accumulated = (index + 1) % counts == 0, counts
        for model, wrapper in zip((ours, theirs), wrappers, strict=True):
            wrapper.update_params(model(images).square().sum())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_amp_a_training_pipeline_and_a_validation_pipeline(scenes, tmp_path):
    """The validation images are resized to 32 px, and the boxes come back in the files' 96."""
    load, pack = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations"}], {"type": "PackDetInputs"}
    options = {
        f"{role}_dataloader.dataset.pipeline": [*load, {"type": "Resize", "scale": (side, side)}, pack]
        for role, side in (("train", 64), ("val", 32))
    }
    options |= {**TINY, "custom_hooks": [{"type": "Recorder"}], "model.score_thr": 0}
    folder = train("sora_det_visdrone", scenes, work_dir=tmp_path, epochs=1, amp=True, options=options)
    runner, shapes = Recorder.seen.runner, []
    assert torch.bfloat16 in Recorder.seen.types and load_weights(folder / "best.safetensors").spec.thresholds
    runner.model.averaged.backbone.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape[2:]))
    runner.val_loop.run()
    assert shapes == [(32, 32)] * 5
    assert 64 < max(each.boxes.max() for each in runner.val_loop.evaluator.metrics[0].detections) <= 96


def test_init_cfg_loads_and_initialises_parts_and_stays_out_of_the_weights(tmp_path):
    source = disturb(model_of({}).network)
    torch.save({"state_dict": source.state_dict()}, path := tmp_path / "my file.pth")
    model = model_of(
        {
            "model.backbone.init_cfg": {"type": "Pretrained", "checkpoint": str(path), "prefix": "backbone."},
            "model.neck.init_cfg": {"type": "Constant", "layer": "Conv2d", "val": 0.25},
        }
    )
    torch.testing.assert_close(model.network.backbone.state_dict(), source.backbone.state_dict())
    assert (model.network.neck.nodes.x3.conv.weight == 0.25).all() and "init_cfg" not in model.spec.to_json()
    whole = model_of({"model.init_cfg": {"type": "Pretrained", "checkpoint": str(path)}})
    torch.testing.assert_close(whole.network.neck.nodes.x3.conv.weight, source.neck.nodes.x3.conv.weight)
    with pytest.raises(UserError, match=r"my file.pth: has no tensor that fits model.neck"):
        model_of({"model.neck.init_cfg": {"type": "Pretrained", "checkpoint": str(path), "prefix": "absent"}})


def test_a_pretrained_resnet_sees_what_it_sees_in_torchvision(tmp_path):
    from torchvision.models import resnet18
    from torchvision.transforms.functional import normalize

    theirs, images = disturb(resnet18()).eval(), noise()
    torch.save(theirs.state_dict(), tmp_path / "resnet18.pth")
    init_cfg = {"type": "Pretrained", "checkpoint": str(tmp_path / "resnet18.pth")}
    model = model_of({"model.backbone": {"_delete_": True, "type": "ResNet", "depth": 18, "init_cfg": init_cfg}})
    save_weights(tmp_path / "w.safetensors", model.spec, model.network.state_dict())
    network = load_weights(tmp_path / "w.safetensors").build()
    x = normalize(images / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = theirs.layer1(theirs.maxpool(theirs.relu(theirs.bn1(theirs.conv1(x)))))
    torch.testing.assert_close(network.backbone(network.normalise(images))[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bgr_to_rgb", [False, True])
def test_data_preprocessor_gives_the_input_that_mmdetections_does(bgr_to_rgb):
    config = {"type": "DetDataPreprocessor", "mean": [100, 110, 120], "std": [50, 60, 70], "bgr_to_rgb": bgr_to_rgb}
    expected = MODELS.build(config)({"inputs": list(noise().flip(1)), "data_samples": None})["inputs"]
    network = model_of({"model.data_preprocessor": config}).network
    torch.testing.assert_close(network.normalise(noise()), expected, rtol=0, atol=1e-4)


def test_any_number_of_bands_reaches_the_backbone_and_stays_out_of_muon():
    bands = {"bands": ["red", "green", "blue", "nir", "band 5"], "mean": [0.5] * 5, "std": [0.25] * 5}
    model = model_of({"model.preprocessing": bands, "model.geometry": "point"})
    images = torch.full((2, 5, 64, 96), 255, dtype=torch.uint8)
    assert (model.network.normalise(images) == 2).all() and loss_of(model.network, images)["loss_box"] > 0
    wrapper = GroupingConstructor({"optimizer": {"type": "Muon"}})(model)
    [inner] = (group["params"] for group in wrapper.param_groups if group["role"] == "inner")
    assert all(kernel.shape[1] != 5 for kernel in inner) and model.spec.geometry == "point"


@pytest.mark.parametrize("ours", [True, False])
def test_load_from_takes_what_fits_of_any_checkpoint(unbroken, scenes, tmp_path, ours):
    source = load_weights(path := unbroken / "last.pth")
    if not ours:  # as mmengine writes them, with an object that torch.load refuses
        torch.save({"state_dict": dict(source.state), "log": argparse.Namespace()}, path := tmp_path / "theirs.pth")
    options = {**NARROW, **NO_VALIDATION, "model.neck.depth": 0, "load_from": str(path)}
    options |= {"train_dataloader.batch_size": 9, "custom_hooks": [{"type": "Recorder", "priority": "LOW"}]}
    train("sora_det_visdrone", scenes, work_dir=tmp_path / "run", epochs=1, options=options)
    name = "backbone.stages.downs.1.conv.weight"
    assert torch.equal(Recorder.seen.first[name], source.state[name])


def test_a_replaced_part_is_built_from_configs_and_from_weights(unbroken, monkeypatch):
    class Mine(SBFPN):
        pass

    monkeypatch.setitem(MODELS.module_dict, "SBFPN", SBFPN)  # to be put back
    MODELS.register_module(name="SBFPN", module=Mine, force=True)
    networks = model_of({}).network, load_weights(unbroken / "last.pth").build(), build_network(ARCHITECTURE, 3)
    assert [type(network.neck) for network in networks] == [Mine] * 3
    monkeypatch.setitem(HOOKS.module_dict, "ReportHook", Recorder)
    assert load_config("sora_det_visdrone").default_hooks.report.type is Recorder


def test_a_config_may_name_what_a_weights_file_may_not(tmp_path):
    class FromFile(torch.nn.Identity):
        pass

    neck = {"_delete_": True, "type": FromFile, "path": "~/any/file.yaml"}
    model = model_of({"model.neck": neck})
    assert type(model.network.neck) is FromFile
    save_weights(tmp_path / "w.safetensors", model.spec, model.network.state_dict())
    with pytest.raises(UserError, match="cannot be built"):
        load_weights(tmp_path / "w.safetensors").build()
    with pytest.raises(ValueError, match="may not set init_cfg"):
        build_network({**ARCHITECTURE, "neck": {**ARCHITECTURE["neck"], "init_cfg": {"type": "Pretrained"}}}, 3)


def test_the_stock_config_trains_resumes_and_scores(scenes, tmp_path, capsys):
    options = {key: value for key, value in TINY.items() if key != "optim_wrapper.images_per_step"}
    options |= {f"{role}_dataloader.num_workers": 0 for role in ("train", "val", "test")}
    options |= {"model.score_thr": 0, "model.max_detections": 20, "custom_hooks.0.momentum": 0.5}
    arguments = ["train", "sora_det_stock", "--work-dir", str(tmp_path)]
    assert main([*arguments, "--data", str(scenes), "--epochs", "1", *as_arguments(options)]) == 0
    hooks = {"custom_hooks": [*load_config("sora_det_stock").custom_hooks, {"type": "Recorder"}]}
    train("sora_det_stock", work_dir=tmp_path, epochs=2, resume=True, amp=True, options=hooks)
    runner = Recorder.seen.runner
    assert len(Recorder.seen.rates) == 2 and torch.bfloat16 in Recorder.seen.types
    loops = [runner.train_loop, runner.val_loop, runner.train_dataloader.dataset, runner.val_evaluator.metrics[0]]
    parts = [*loops, *runner.train_dataloader.dataset.pipeline.transforms, *runner.hooks]
    assert all(type(part).__module__.startswith("mm") for part in parts if not isinstance(part, Recorder))
    assert Detector(tmp_path / "epoch_2.pth").classes == ("car", "boat", "tent")

    capsys.readouterr()
    outputs = ["--work-dir", tmp_path / "t", "--out", tmp_path / "all.pkl", "--show-dir", tmp_path / "drawn", "--json"]
    assert tool("sora_det_stock", tmp_path / "epoch_2.pth", "--data", scenes, *outputs, *as_arguments(options)) == 0
    assert (
        json.loads(capsys.readouterr().out)["coco/bbox_mAP"]
        == runner.message_hub.get_scalar("val/coco/bbox_mAP").current()
    )
    samples = pickle.loads((tmp_path / "all.pkl").read_bytes())
    assert len(samples) == len(list((tmp_path / "drawn").iterdir())) == 5 and len(
        samples[0]["pred_instances"]["scores"]
    )


@pytest.mark.parametrize("display", [True, False])
def test_show_opens_each_image_or_else_draws_it(unbroken, scenes, tmp_path, monkeypatch, display):
    shown = []
    monkeypatch.setattr(runner_test, "_has_display", lambda: display)
    monkeypatch.setattr(Visualizer, "show", lambda _, image, win_name, wait_time: shown.append(wait_time))
    options = ["--cfg-options", "model.test_cfg.max_per_img=2", f"load_from={unbroken / 'last.pth'}"]
    outputs = ["--work-dir", tmp_path, "--out", tmp_path / "all.pkl", "--show", "--wait-time", 0.5]
    assert tool("sora_det_visdrone", "--data", scenes, *outputs, *options) == 0
    assert (shown, len(list(tmp_path.glob("shown/*")))) == (([0.5] * 5, 0) if display else ([], 5))
    assert {len(each["pred_instances"]["bboxes"]) for each in pickle.loads((tmp_path / "all.pkl").read_bytes())} == {2}


def test_a_config_without_weights_scores_no_other_model(classic, scenes, capsys):
    resumed = classic.folder.parent / "resumed.py"
    resumed.write_text(f"{(classic.folder / 'mine.py').read_text()}\nload_from = 'bundled'")
    assert tool(resumed, "--data", scenes) == 2 and "holds no weights" in capsys.readouterr().err
    assert tool("yolov9_s_visdrone", "--data", scenes) == 2
    assert "work_dirs/yolov9_s_visdrone/best.safetensors" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "options", "advice"),
    [
        ("sora_det_visdrone", {"train_cfg": {"type": "IterBasedTrainLoop", "max_iters": 9}}, "train_cfg.max_epochs"),
        ("sora_det_visdrone", {"train_dataloader.dataset.ann_file": "a.json"}, "type='CocoDataset'"),
        ("sora_det_visdrone", {"default_hooks.checkpoint.by_epoch": False}, "sora_det_stock"),
        ("sora_det_stock", {"train_cfg.minutes": 5}, "--epochs"),
    ],
)
def test_what_has_no_counterpart_says_what_to_write(config, options, advice):
    with pytest.raises(UserError, match=advice):
        load_config(config, options)
