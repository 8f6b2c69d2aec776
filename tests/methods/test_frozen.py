"""A network that a method keeps for its targets stays as it was, and a momentum teacher uses batch statistics."""

from copy import deepcopy

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import sslnb
from sslnb.methods.base import Task
from sslnb.methods.names import find_method
from sslnb.models.build import build_trunk

SMALL = {"widths": [4, 8], "strides": [2, 2]}
TASK = Task(16, 100, 8, 10)


def kept_networks():
    def loaded():
        return sslnb.load_trunk("convnet", None, trunk_args=SMALL, seed=1)

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        plain = timm.create_model("test_resnet", drop_rate=0.5)
    kept = {"loaded": loaded(), "all": loaded().train().freeze("all"), "fixed": loaded().train().requires_grad_(False)}
    return nn.ModuleDict(kept | {"timm": plain.requires_grad_(False)})


class Distil(sslnb.Method):
    def build(self):
        self.head, self.kept = nn.Linear(self.trunk.dim, 8), kept_networks()

    def forward(self, batch):
        with torch.no_grad():
            targets = sum(network(batch.views[0])[:, :8] for network in self.kept.values())
        return self.head(self.trunk(batch.views[0])), targets

    def loss(self, outputs, batch):
        return nn.functional.mse_loss(*outputs)


@pytest.mark.parametrize("optimizer", ["adamw", "lars", "muon"])
def test_kept_networks_stay_as_they_were(tiny, optimizer):
    settings = tiny | {"steps": 3, "eval_every": 0, "optimizer": optimizer, "lr": 0.01, "weight_decay": 0.1}
    model = sslnb.load_model(sslnb.train(**settings, method=Distil))
    assert_close(model.kept.state_dict(), kept_networks().state_dict(), rtol=0, atol=0)
    x = torch.randn(4, 3, 16, 16)
    assert model.train().trunk.training and torch.equal(model.kept["timm"](x), model.kept["timm"](x))


def test_teachers_and_heads_use_batch_statistics():
    class Own(sslnb.Method):
        def build(self):
            self.head = nn.Sequential(nn.Linear(self.trunk.dim, 4), nn.BatchNorm1d(4).requires_grad_(False))
            self.teacher = deepcopy(nn.Sequential(self.trunk, self.head)).requires_grad_(False)

    for method in (Own, *map(find_method, ["byol", "moco", "dino"])):
        built = method(build_trunk("convnet", trunk_args=SMALL).eval(), TASK).eval().train()
        assert all(module.training for module in built.modules() if hasattr(module, "running_mean")), method
