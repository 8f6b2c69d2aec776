"""Our optimisers against their references, and what they do with a step that overflows."""

import pytest
import timm.optim
import torch
from gpus import counting

from sslnb.methods.base import Task
from sslnb.methods.simclr import SimCLR
from sslnb.models.build import build_trunk
from sslnb.settings import Settled
from sslnb.training.optimisers import load_optimiser, make_optimiser


def make(name, device="cpu", weight_decay=0.01):
    torch.manual_seed(0)
    method = SimCLR(build_trunk("convnet", trunk_args={"widths": [4], "strides": [2]}), Task(16, 99, 8, 9), hidden=8)
    numbers = {"lr": 0.1, "trunk_lr_scale": 1, "weight_decay": weight_decay, "warmup": 0, "lars_trust": 0.02}
    optimiser = make_optimiser(method.to(device), Settled(optimizer=name, batch_size=8, image_size=16, **numbers))
    for group in optimiser.param_groups:
        group["lr"] = group["peak"]
    return list(method.parameters()), optimiser


def take_step(parameters, optimiser, seed):
    torch.manual_seed(seed)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimiser.step()


@pytest.mark.parametrize("weight_decay", [0, 0.01])
@pytest.mark.parametrize("has_foreach", [True, False])
def test_lars_is_timms_and_carries_on_from_its_checkpoints(weight_decay, has_foreach, monkeypatch):
    "Runs in format 1 were stored by timm's."
    if not has_foreach:
        monkeypatch.delattr(torch, "_foreach_norm")
    (ours, lars), (theirs, template) = make("lars", weight_decay=weight_decay), make("lars", weight_decay=weight_decay)
    kept = ("params", "lr", "peak", "weight_decay")
    groups = [
        {name: group[name] for name in kept} | {"always_adapt": group["matrices"]} for group in template.param_groups
    ]
    reference = timm.optim.Lars(groups, momentum=0.9, trust_coeff=0.02)
    take_step(theirs, reference, 0)
    for mine, other in zip(ours, theirs, strict=True):
        mine.data.copy_(other)
    load_optimiser(lars, torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, reference.state_dict()))
    for seed in (1, 2):
        take_step(theirs, reference, seed)
        take_step(ours, lars, seed)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sgd", "lars", "adamw", "muon"])
def test_a_step_that_overflows_leaves_no_trace_and_needs_no_wait(name):
    def weights_after(factors):
        parameters, optimiser = make(name, "cuda")
        scaler = torch.amp.GradScaler("cuda", init_scale=4)
        for factor in factors:
            with counting() as counts:
                scaler.scale(factor * sum((parameter - 0.3).square().sum() for parameter in parameters)).backward()
                scaler.unscale_(optimiser)
                scaler.step(optimiser)
                scaler.update()
                optimiser.zero_grad()
            assert not counts.waits
        return [parameter.detach().cpu() for parameter in parameters]

    expected = weights_after([1, 1])
    torch.testing.assert_close(weights_after([torch.inf, 1, torch.nan, 1]), expected)
    assert not torch.equal(expected[0], weights_after([1])[0])
