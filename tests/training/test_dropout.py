"""Masks follow an image's place in the global batch, in every kind of random layer."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

import sslnb
from sslnb.data.loading.batch import Draw
from sslnb.methods.simclr import SimCLR
from sslnb.models.build import build_trunk
from sslnb.training.dropout import Masks


class Functional(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


def swin():
    options = {"img_size": 32, "patch_size": 2, "window_size": 4, "embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2)}
    rates = {"drop_path_rate": 0.5, "attn_drop_rate": 0.3, "proj_drop_rate": 0.3}
    return timm.models.SwinTransformer(num_classes=0, **options, **rates)


NETWORKS = {
    "channels": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout2d(0.5), nn.Dropout(0.2, inplace=True)),
    "functional": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), Functional()),
    "torchvision": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), torchvision.ops.StochasticDepth(0.5, "row")),
    "swin's windows": swin,
    "torch's attention": lambda: torchvision.models.VisionTransformer(32, 16, 1, 2, 8, 8, attention_dropout=0.3),
}


def draw_of(rows, total=5, step=0):
    return Draw(seed=0, step=step, indices=np.arange(total)[rows], rows=rows, total=total)


@pytest.mark.parametrize(("name", "segments"), [*((name, 0) for name in NETWORKS), ("swin's windows", 2)])
def test_ranks_drop_what_one_rank_would(name, segments):
    torch.manual_seed(0)
    net, views = NETWORKS[name](), torch.randn(3, 5, 3, 32, 32)

    def outcome(rows, segments=0, step=0):
        trunk = build_trunk(net, image_size=32, stem="stock", checkpoint_segments=segments).train()
        masks = Masks(trunk)
        torch.manual_seed(rows.start)
        with masks.drawing(draw_of(rows, step=step)):
            features = torch.cat([trunk(views[:2, rows].flatten(0, 1)), trunk(x=views[2, rows])])
            features.pow(3).sum().backward()
        return features.detach().unflatten(0, (3, -1)), torch.cat([p.grad.flatten() for p in trunk.parameters()])

    features, gradient = outcome(slice(0, 5))
    first, second = (outcome(rows, segments) for rows in (slice(0, 2), slice(2, 5)))
    torch.testing.assert_close(torch.cat([first[0], second[0]], 1), features, rtol=1e-4, atol=1e-4)
    assert (first[1] + second[1] - gradient).norm() < 1e-4 * gradient.norm()
    assert not torch.allclose(outcome(slice(0, 5), step=1)[0], features)


def test_masks_have_their_rate_and_are_independent():
    layers = nn.ModuleList([nn.Dropout(0.3), nn.Dropout(0.3)])
    with Masks(layers).drawing(draw_of(slice(0, 300), total=300)):
        first, second = (layer(torch.ones(600, 500)) for layer in layers)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7]) and first.mean() == pytest.approx(1, abs=0.01)
    for a, b in [(first, second), (first[:300], first[300:]), (first[:-1], first[1:]), (first[:, :-1], first[:, 1:])]:
        assert torch.stack([a.flatten(), b.flatten()]).corrcoef()[0, 1].abs() < 0.01


def test_only_layers_that_may_draw_are_slowed_and_only_during_a_pass():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.0))
    masks = Masks(model)
    assert masks.random_modules() == set()
    model[1].p = 0.1  # as a schedule would
    with masks.drawing(draw_of(slice(0, 5))):
        assert ["forward" in vars(module) for module in model.modules()] == [False, False, True]
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.slow
def test_a_users_dropout_that_starts_late_resumes_and_ignores_the_ranks(tiny, tmp_path):
    class Late(SimCLR):
        def loss(self, outputs, batch):
            self.made_late = nn.Identity()
            return super().loss([F.dropout(z, 0.5 * batch.progress, self.training) for z in outputs], batch)

    class Stop(sslnb.Callback):
        def on_step_end(self, trainer):
            if trainer.step == 2:
                trainer.request("stop")

    settings = tiny | {"method": Late, "optimizer": "sgd", "lr": 0.01, "steps": 4, "eval_every": 0}
    whole = sslnb.train(**settings)
    for gpus in (1, 2):
        resumed = sslnb.train(**settings | {"out": tmp_path / "resumed"}, callbacks=[Stop()], gpus=gpus)
    assert [row["loss"] for row in resumed.metrics] == pytest.approx([row["loss"] for row in whole.metrics], abs=1e-4)
