"""One suite over every shipped config. Configs that share an architecture share its run."""

import copy
import json
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.utils._pytree import tree_leaves

from helpers.training_cases import disturb
from helpers.zoo_cases import loss_of, network_of, noise, spec_of
from sora_det import Detector
from sora_det.datasets.readers.coco import SEADRONESSEE_CLASSES
from sora_det.datasets.readers.voc import DIOR_CLASSES
from sora_det.engine.config import load_config, shipped_configs
from sora_det.engine.settings import describe_run, plain
from sora_det.inference.runtimes.torch_runtime import TorchRuntime
from sora_det.models.build import build_network
from sora_det.models.detectors.network import total_loss
from sora_det.models.fusion import fuse
from sora_det.models.size import count_parameters, measure
from sora_det.weights.spec import ModelSpec, Preprocessing

# At 10 classes: parameters as trained, fused and with PGI, and GFLOPs at 640 px. Worked out from the layer tables
# in the papers' reconstructions; those of YOLOv5, YOLOv8 and YOLOv9 are also Ultralytics'.
SIZES = {
    "sora_det_table4_row1_yolov9_s": (7_291_262, 7_170_942, 7_291_262, 26.7),
    "sora_det_table4_row2_prepconv": (7_216_062, 6_279_070, 7_216_062, 24.4),
    "sora_det_table4_row3_p2": (7_622_312, 6_597_352, 7_622_312, 46.8),
    "sora_det_table4_row4_bifpn": (7_648_936, 6_623_976, 7_648_936, 47.0),
    "sora_det_table4_row5_sbfpn": (7_971_112, 6_945_832, 7_971_112, 48.8),
    "yolov9_s_visdrone": (7_291_262, 7_170_942, 9_934_620, 26.7),
    "yolov9_m_visdrone": (20_165_534, 20_020_206, 32_961_500, 76.5),
    "yolov9_c_visdrone": (25_536_926, 25_326_942, 51_462_716, 102.4),
    "yolov9_e_visdrone": (58_152_606, 57_384_094, 69_606_012, 189.2),
    "yolov9_th_s_visdrone": (6_097_640, 6_059_272, 8_740_998, 36.6),
    "yolov9_th_m_visdrone": (19_784_964, 19_732_488, 32_789_070, 112.1),
    "yolov9_th_c_visdrone": (24_582_184, 24_506_856, 50_804_422, 148.7),
    "yolov9_th_e_visdrone": (45_569_128, 45_407_208, 57_022_534, 223.3),
    "yolov5_x_visdrone": (97_209_022, 97_162_222, 97_209_022, 246.0),
    "yolov8_x_visdrone": (68_162_222, 68_133_182, 68_162_222, 257.4),
}
FUSED_ABLATIONS = {
    "table5_row1_baseline": 20_020_206,
    "table5_row2_hg": 22_718_946,
    "table5_row3_ghost_hg": 19_915_446,
    "table5_row4_gchg": 20_275_446,
    "table6_row1_baseline": 20_020_206,
    "table6_row2_simam": 20_020_206,
    "table6_row3_adaptive_simam": 21_087_246,
    "table7_row1_baseline": 20_020_206,
    "table7_row2_gchg": 20_275_446,
    "table7_row3_attention": 21_087_246,
    "table7_row4_head": 18_274_416,
    "table7_row5_gchg_attention": 21_342_486,
    "table7_row6_gchg_head": 18_529_656,
    "table7_row7_attention_head": 19_477_248,
    "table7_row8_all": 19_732_488,
}

LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")


@cache
def architecture(config):
    return json.dumps(spec_of(config).architecture, sort_keys=True)


@cache
def exercise(text):
    """Build, loss, backward, fuse and predict at full width. Returns the network's size."""
    torch.manual_seed(0)
    spec = ModelSpec(json.loads(text), tuple("abcdefghij"), Preprocessing(96))
    if "rpn_head" in spec.architecture:  # 2,000 proposals would only take longer
        spec.architecture["test_cfg"]["rpn"]["max_per_img"] = 20
        spec.architecture["train_cfg"]["rpn_proposal"]["max_per_img"] = 20
    network, images = build_network(spec.architecture, 10), noise()
    spec = replace(spec, geometry=network.geometry)

    loss = total_loss(loss_of(network, images))
    loss.backward()
    assert 0 < loss < 1e4
    assert [name for name, each in network.named_parameters() if each.grad is None or each.grad.sum().isnan()] == []
    network.zero_grad()

    with torch.no_grad():
        expected = disturb(network).eval()(images[:1])
        size = measure(network) if text in map(architecture, SIZES) else {}
        fused = fuse(network, in_place=True)
        for found, wanted in zip(tree_leaves(fused(images[:1])), tree_leaves(expected), strict=True):
            torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())
        best = fused.candidates(images[:1], 1).scores.item()
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused.modules())
    assert not any(name.startswith("auxiliary") for name in fused.state_dict())
    size.setdefault("params_fused", count_parameters(fused))

    found = Detector(TorchRuntime(fused, spec, "cpu", "float32"), conf=0, scoring=True)(
        images[0].permute(1, 2, 0).numpy()
    )
    assert len(found) and found.scores.max() <= best * 1.001
    inside = np.tile(found.points, 2) if spec.geometry == "oriented" else found.boxes
    assert (inside >= 0).all() and (inside <= [96, 64, 96, 64]).all()
    return size


@pytest.mark.parametrize("config", shipped_configs())
def test_it_trains_fuses_and_predicts(config):
    assert exercise(architecture(config))["params_fused"] > 1e6


@pytest.mark.parametrize("config", SIZES)
def test_parameters_and_gflops(config):
    size = exercise(architecture(config))
    *counts, gflops = SIZES[config]
    assert [size["params_train"], size["params_fused"], size["params_with_auxiliary"]] == counts
    assert size["gflops"] == pytest.approx(gflops, abs=0.056)


@pytest.mark.parametrize("row", FUSED_ABLATIONS)
def test_parameters_of_the_ablations(row):
    assert exercise(architecture(f"yolov9_th_{row}"))["params_fused"] == FUSED_ABLATIONS[row]


def test_parameters_with_the_stride_4_level_and_no_transformers():
    network = network_of("yolov9_th_table7_row4_head", {"model.neck.transformers": []})
    assert count_parameters(fuse(network, in_place=True)) == 19_232_600


@pytest.mark.parametrize("config", [name for name in shipped_configs() if "_table" in name])
def test_an_ablation_changes_only_the_network_and_says_which_row_it_is(config):
    def recipe(name):
        parts = tuple(f"model.{part}" for part in ("backbone", "neck", "bbox_head", "auxiliary"))
        return {key: value for key, value in describe_run(load_config(name)).items() if not key.startswith(parts)}

    family, _, rest = config.partition("_table")
    assert recipe(config) == recipe("sora_det_visdrone" if family == "sora_det" else "yolov9_th_m_visdrone")
    assert f"Table {rest[0]}, row {rest[5]}:" in shipped_configs()[config].read_text().splitlines()[0]


@pytest.mark.parametrize("config", [name for name in shipped_configs() if name.endswith(("_dior", "_seadronessee"))])
def test_other_data_has_its_own_classes_and_folder(config):
    cfg, dior = load_config(config), config.endswith("_dior")
    assert tuple(cfg.model.classes) == (DIOR_CLASSES if dior else SEADRONESSEE_CLASSES)
    assert {cfg[loader].dataset.data_root for loader in LOADERS} == {"data/DIOR" if dior else "data/SeaDronesSee"}
    if dior:
        assert [plain(cfg[loader].dataset.roles) for loader in LOADERS[:2]] == [{"train": "trainval", "val": None}] * 2


def test_pgi_adds_to_the_loss_and_never_runs_at_inference():
    network, images = network_of("yolov9_s_visdrone"), noise()
    without = copy.deepcopy(network)
    without.drop_training_parts()
    terms, main = loss_of(network, images), loss_of(without, images)
    assert terms.pop("loss_aux") > 0
    torch.testing.assert_close(terms, main)
    for part in (network.auxiliary, network.auxiliary_head):
        part.register_forward_pre_hook(lambda *_: pytest.fail("PGI ran at inference"))
    torch.testing.assert_close(network.eval()(images), without.eval()(images))


@pytest.mark.parametrize("config", ["yolov9_th_e_visdrone", "yolov5_x_visdrone", "yolov8_x_visdrone"])
def test_the_loss_reads_nothing_back_from_the_device(config):
    """Meta tensors have no values, so anything that a CUDA graph cannot hold raises. These have every kind of layer."""
    with torch.device("meta"):
        network = network_of(config)
    assert network.capturable
    with mock.patch("torch.autocast"):  # it does not know this device
        total_loss(loss_of(network, noise().to("meta"))).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
