import copy

import pytest
import torch

from helpers.zoo_cases import ground_truth, loss_of, network_of, noise
from sora_det.engine.optim.capture import CapturedPass
from sora_det.engine.optim.wrapper import SummingOptimWrapper
from sora_det.models.detectors.network import total_loss


@pytest.fixture(scope="module")
def networks():
    return [network_of("yolov9_th_s_visdrone", {"model.with_cp": with_cp}) for with_cp in (False, True)]


def gradients(network):
    return [parameter.grad for parameter in network.parameters()]


@pytest.mark.parametrize("low_precision", [False, True])
def test_gradients_and_running_statistics_are_unchanged(networks, low_precision):
    plain, recomputing = copy.deepcopy(networks)
    for network in (plain, recomputing):
        with torch.autocast("cpu", enabled=low_precision):
            loss = total_loss(loss_of(network, noise()))
        loss.backward()
    torch.testing.assert_close(gradients(recomputing), gradients(plain), rtol=0, atol=0)
    torch.testing.assert_close(recomputing.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert all(gradient is None for gradient in gradients(networks[1])), "a copy must run its own blocks"


def test_it_also_holds_in_the_pass_that_a_gpu_captures(networks):
    plain, recomputing = copy.deepcopy(networks)
    for network in (plain, recomputing):
        wrapper = SummingOptimWrapper(torch.optim.SGD(network.parameters()), precision="float32")
        CapturedPass(network, wrapper)(
            noise(), network.make_targets([ground_truth([[9, 9, 30, 30]]), ground_truth()], (64, 96))
        )
    torch.testing.assert_close(gradients(recomputing), gradients(plain), rtol=0, atol=0)
    torch.testing.assert_close(recomputing.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_less_than_half_is_kept_for_the_backward_pass(networks):
    def kept(network):
        weights, sizes = {each.data_ptr() for each in network.parameters()}, {}

        def note(tensor):
            if tensor.data_ptr() not in weights:
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss_of(network, noise())
        return sum(sizes.values())

    plain, recomputing = map(kept, copy.deepcopy(networks))
    assert recomputing < plain / 2
