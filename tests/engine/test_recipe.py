"""The optimiser's side of the recipe, against values worked out by hand or by plain PyTorch."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from helpers.training_cases import narrow_network
from sora_det.datasets.scenes import draw_scene
from sora_det.engine.data import collate
from sora_det.engine.hooks.schedule import ScheduleHook
from sora_det.engine.optim.ema import ModelEMA
from sora_det.engine.optim.groups import GroupingConstructor
from sora_det.engine.optim.step import TrainingStep
from sora_det.engine.optim.wrapper import SummingOptimWrapper
from sora_det.models.detectors import one_stage
from sora_det.models.detectors.network import total_loss
from sora_det.models.losses.targets import make_targets

SGD = {"type": torch.optim.SGD, "lr": 0.01, "momentum": 0.937, "nesterov": True, "weight_decay": 5e-4}


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: a replay repeats the recorded operators on the very tensors of the recording."""

    def __init__(self, work, device):
        super().__init__()
        self.steps = []
        with self:
            self.terms = work()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value back"
        self.steps.append((function, args, kwargs or {}, result := function(*args, **(kwargs or {}))))
        return result

    @torch.no_grad()
    def __call__(self):
        for function, args, kwargs, result in self.steps:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.terms


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    monkeypatch.setattr("sora_det.engine.optim.capture.record", Tape)


def wrap(network, **options):
    wrapper = GroupingConstructor({"type": SummingOptimWrapper, "optimizer": SGD, "precision": "float32", **options})(
        network
    )
    wrapper.initialize_count_status(network, 0, 0)
    return wrapper


def batch(seed, length=16):
    return collate([draw_scene(seed + i, (96, 96), length) for i in range(2)])


@pytest.mark.parametrize("max_norm", [10, 1e9])
@pytest.mark.parametrize("capture", [False, True])
def test_a_step_sums_clips_and_decays_as_plain_pytorch_does(capture, max_norm):
    network = narrow_network().to(memory_format=torch.channels_last)
    plain = copy.deepcopy(network)
    wrapper = wrap(network, capture=capture, max_norm=max_norm)
    step = TrainingStep(network, wrapper)
    kernels = [module.weight for module in plain.modules() if isinstance(module, torch.nn.Conv2d)]
    rest = [parameter for parameter in plain.parameters() if not any(parameter is kernel for kernel in kernels)]
    groups = [{"params": kernels, "weight_decay": 5e-4}, {"params": rest}]
    optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.937, nesterov=True)

    # The last batch is far more crowded, so a captured pass has to make room.
    for index, each in enumerate([batch(0), batch(2), batch(4, length=5)]):
        wrapper.due = index == 2
        terms = step(each)
        expected = plain.loss(each.images, plain.make_targets(each.ground_truths, (96, 96)))
        torch.testing.assert_close(terms, expected)
        total_loss(expected).backward()
    assert torch.nn.utils.clip_grad_norm_(plain.parameters(), max_norm) > 10
    optimizer.step()
    torch.testing.assert_close(network.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-6)
    assert not wrapper.flat_gradient.any()
    assert not capture or step.captured.recordings == 2


def test_a_batch_too_large_to_capture_runs_whole(monkeypatch):
    steps = [TrainingStep(network := narrow_network(), wrap(network, capture=capture)) for capture in (False, True)]
    for seed, max_pairs in enumerate([10**6, 40, 10**6]):
        monkeypatch.setattr(one_stage, "make_targets", lambda *args, n=max_pairs: make_targets(*args, n))
        torch.testing.assert_close(*(step(batch(seed)) for step in steps), rtol=1e-3, atol=1e-5)
    assert steps[1].captured.recordings == 2


def test_the_mean_gradient_of_several_processes_steps_as_their_sum(monkeypatch):
    monkeypatch.setattr("sora_det.engine.optim.wrapper.get_world_size", lambda: 4)
    for mean, applied in ((0.5, 2), (5, 10)):  # the second sum, 20, is clipped
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        wrap(model).update_params(model.weight.sum() * mean)
        assert model.weight.item() == pytest.approx(-0.01 * applied * 1.937)


def test_float16_scales_the_loss_and_survives_an_overflow():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    wrapper = wrap(model, precision="float16")
    for factor in (1000.0, 2.0):  # times the scale of 128, the first is past float16's range
        with wrapper.autocast():
            loss = model(torch.ones(1)).float().sum() * factor
        wrapper.update_params(loss)
    assert (wrapper.steps, wrapper.scaler.get_scale()) == (1, 64)
    assert model.weight.item() == pytest.approx(-0.01 * 2 * 1.937)


def follow(hook, epochs, per_epoch, batch_size):
    """(weights' lr, biases' lr, momentum, whether it steps) for every iteration."""
    wrapper = wrap(narrow_network())
    loader = type("Loader", (), {"batch_size": batch_size, "__len__": lambda _: per_epoch})()
    runner = SimpleNamespace(
        train_loop=None, optim_wrapper=wrapper, train_dataloader=loader, max_epochs=epochs, max_iters=epochs * per_epoch
    )
    runner.param_schedulers = None
    hook.before_train(runner)
    rows, (weights, _, biases) = [], wrapper.param_groups
    for iteration in range(runner.max_iters):
        runner.iter = iteration
        runner.epoch, index = divmod(runner.iter, per_epoch)
        hook.before_train_iter(runner, index)
        rows.append((weights["lr"], biases["lr"], weights["momentum"], wrapper.due))
    return rows, weights["weight_decay"]


def test_the_schedule_of_sora_det():
    rows, decay = follow(ScheduleHook(), epochs=10, per_epoch=100, batch_size=4)
    assert rows[0] == (0, 0.1, 0.8, True)
    assert rows[150][:3] == pytest.approx((0.00901 / 2, (0.1 + 0.00901) / 2, 0.8685))
    assert rows[500][:3] == rows[599][:3] == pytest.approx((0.00505, 0.00505, 0.937))
    assert [index for index in range(100) if rows[400 + index][3]] == [15, 31, 47, 63, 79, 95, 99]
    assert sum(row[3] for row in rows[:100]) > sum(row[3] for row in rows[200:300]) > 7
    assert decay == 5e-4


def test_the_cosine_schedule_and_the_decay_of_a_large_batch():
    rows, decay = follow(ScheduleHook("cosine", 0.12, 2, warmup_bias_lr=0), epochs=30, per_epoch=10, batch_size=128)
    assert rows[0][:2] == (0, 0)
    assert rows[99][0] < rows[100][0] * 1.1 and rows[50][0] < 0.005  # warm-up lasts 100 iterations, not 20
    assert rows[100][0] == pytest.approx(0.01 * (0.12 + 0.88 * 0.75))
    assert all(row[3] for row in rows) and decay == 1e-3


def test_the_average_follows_weights_and_statistics():
    network = narrow_network()
    norm = network.neck.nodes.x3.bn
    norm.weight.data.zero_(), norm.running_mean.zero_()
    average, expected = ModelEMA(network, 0.9, 2), 0
    for step in (1, 2, 3):
        norm.weight.data.fill_(step), norm.running_mean.fill_(step)
        average.update()
        decay = 0.9 * (1 - math.exp(-step / 2))
        expected = decay * expected + (1 - decay) * step
    averaged = average.network.neck.nodes.x3.bn
    assert [averaged.weight[0].item(), averaged.running_mean[0].item()] == pytest.approx([expected] * 2)
