import copy
import json

import pytest
import torch

from helpers.training_cases import NARROW, as_arguments, narrow_network
from sora_det.cli.main import main
from sora_det.datasets.scenes import draw_scene, write_scenes
from sora_det.engine.data import collate
from sora_det.engine.optim.step import TrainingStep
from sora_det.engine.optim.wrapper import SummingOptimWrapper
from sora_det.inference.runtimes import cuda_graphs


@pytest.mark.parametrize("precision", ["float32", "float16", None])
def test_replays_give_the_eager_gradient_also_after_a_batch_outgrows_the_graph(precision, gpu):
    start, gradients = narrow_network().to(gpu, memory_format=torch.channels_last), []
    for capture in (False, True):
        network = copy.deepcopy(start)
        optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
        wrapper = SummingOptimWrapper(optimizer, precision=precision, capture=capture)
        wrapper.due, step = False, TrainingStep(network, wrapper)
        for seed, length in enumerate([16, 16, 5, 16]):
            step(collate([draw_scene(2 * seed + image, (96, 96), length) for image in range(2)]))
        gradients.append(wrapper.flat_gradient.nan_to_num(0, 0, 0))
    assert (gradients[1] - gradients[0]).norm() < 0.03 * gradients[0].norm()
    assert step.captured.recordings == 2 and not step.captured.gave_up


def test_a_run_with_more_validations_than_there_are_streams_keeps_its_graphs(tmp_path, capsys):
    write_scenes(tmp_path / "data", 4, 4, 128, 20)
    options = {
        **NARROW,
        "train_cfg.val_interval": 1,
        "train_dataloader.num_workers": 0,
        "default_hooks.deploy.batch": 1,
    }
    data, run = ["--data", str(tmp_path / "data")], tmp_path / "run"
    assert (
        main(["train", "sora_det_visdrone", *data, "--work-dir", str(run), "--epochs", "34", *as_arguments(options)])
        == 0
    )
    assert not cuda_graphs._eager_jobs
    capsys.readouterr()
    assert main(["test", str(run / "last.safetensors"), *data, "--out", str(tmp_path / "test"), "--json"]) == 0
    assert "AP" in json.loads(capsys.readouterr().out)
