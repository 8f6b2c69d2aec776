"""Batch norm and sums over several ranks, against the same on the whole batch."""

import copy
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from gpus import counting
from torch import nn

import sslnb
from sslnb.data.loading.batch import Batch, Draw
from sslnb.methods.base import Task
from sslnb.methods.dino import DINO
from sslnb.models.build import build_trunk
from sslnb.runtime.collectives import share_statistics
from sslnb.runtime.ranks import current_world, enter_world
from sslnb.runtime.rendezvous import Place
from sslnb.settings import Compute

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"affine": False, "track_running_stats": False}], ids=["usual", "bare"])
@pytest.mark.parametrize("missing", [[], ["batch_norm_update_stats", "batch_norm_stats"]], ids=["kernels", "public"])
def test_our_batch_norm_in_a_group_of_one_is_torchs(device, dtype, options, missing, monkeypatch):
    for name in missing:
        monkeypatch.delattr(torch, name)
    x, upstream = torch.randn(2, 8, 3, 5, 5, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    x = (x + 2).contiguous(memory_format=torch.channels_last).requires_grad_()
    plain = nn.BatchNorm2d(3, **options).to(device)
    shared = copy.deepcopy(plain)
    share_statistics(shared, None)

    def outcome(norm):
        y = norm(x)
        return y, *torch.autograd.grad(y, [x, *norm.parameters()], upstream), *norm.buffers()

    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    with enter_world(Compute(device=device), Place("test", 0, 1, 0)):
        outcome(copy.deepcopy(shared))  # NCCL connects at its first use
        with counting() if device == "cuda" else nullcontext() as counts:
            found = outcome(shared)
    torch.testing.assert_close(found, outcome(plain), atol=tolerance, rtol=tolerance)
    assert device == "cpu" or not counts.waits


@pytest.mark.slow
def test_dino_exchanges_a_few_rows_whatever_the_batch():
    def largest_exchanges():
        rows, largest = current_world().share(64), {}
        for centring in ("mean", "sinkhorn"):
            method = DINO(build_trunk("convnet"), Task(32, 999, 64, 9), prototypes=100, hidden=8, centring=centring)
            batch = Batch.of([torch.zeros(32, 1)])
            batch.draw = Draw(0, 0, batch.draw.indices, rows, 64)
            with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
                method.loss([list(scores) for scores in torch.randn(2, 2, 32, 100)], batch)
            largest[centring] = max(call.args[0].numel() for call in spy.call_args_list)
        return largest

    assert sslnb.launch(largest_exchanges, gpus=2, device="cpu")[0] == {"mean": 100, "sinkhorn": 200}
