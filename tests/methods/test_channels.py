"""Every method on any number of channels, and on rectangles."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

import sslnb
from sslnb.data.loading.loader import TrainLoader
from sslnb.methods.mae import patches
from sslnb.methods.names import METHODS
from sslnb.runtime.ranks import World
from sslnb.settings import Settings
from sslnb.training.plan import make_plan

CONVNET, VIT = {"widths": [8, 16], "strides": [2, 2], "neck": []}, {"embed_dim": 24, "depth": 1}


def settings_for(method, channels, image_size):
    pixels = np.random.default_rng(0).integers(30_000, 30_040, (24, 20, 36, channels), np.uint16)
    return {
        "data": sslnb.open_images(pixels).with_columns({"label": ["a", "b"] * 12}),
        "method": method,
        "method_args": {"local_views": 2, "local_size": 8} if method in ("swav", "dino", "deepclusterv2") else {},
        "preset": "quick",
        "trunk_args": VIT if method == "mae" else CONVNET,
        "image_size": image_size,
        "batch_size": 8,
        "steps": 4,
        "precision": "fp32",
        "device": "cpu",
    }


def first_step(method, channels, image_size):
    plan = make_plan(Settings(**settings_for(method, channels, image_size)))
    with closing(plan.loader(World()).batches(plan.sampler(World()))) as batches:
        return plan.method, next(batches)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_on_thirteen_bands_and_on_rectangles(method):
    size = 16 if method == "rotnet" else (16, 32)
    run = sslnb.train(**settings_for(method, 13, size))
    assert run.status == "finished" and np.isfinite([run.metrics[-1][name] for name in ("loss", "eval_loss")]).all()
    assert sslnb.load_trunk(run).preprocessing.channels == 13


@pytest.mark.parametrize("channels", [1, 5])
@pytest.mark.parametrize("method", METHODS)
def test_the_loss_reaches_the_weights_of_every_channel(method, channels):
    model, batch = first_step(method, channels, 16)
    model.loss(model(batch), batch).backward()
    first = next(weight for weight in model.trunk.parameters() if weight.ndim == 4)
    assert first.shape[1] == channels and first.grad.abs().sum((0, 2, 3)).all()


def test_small_views_have_the_models_proportions():
    _, batch = first_step("swav", 5, (16, 32))
    assert [view.shape[1:] for view in batch.views] == [(5, 16, 32)] * 2 + [(5, 8, 16)] * 2


def test_mae_paints_every_band_of_a_rectangle():
    model, batch = first_step("mae", 5, (16, 32))
    (painted, shown, hidden), side = model(batch), model.patch
    row, column = divmod(int(hidden[3, 0]), 32 // side)
    expected = batch.views[0][3, :, row * side :, column * side :][:, :side, :side].flatten(1).T
    truth = patches(batch.views[0], side)[torch.arange(8)[:, None], hidden]
    assert painted.shape == truth.shape and torch.equal(truth[3, 0], expected)
    assert model.loss((truth, shown, hidden), batch) == 0


def test_methods_without_colour_changes_leave_bands_alone():
    settings = settings_for("supervised", 5, (20, 36)) | {"method_args": {"min_crop": 1, "flip": 0}}
    plan = make_plan(Settings(**settings))
    views = [replace(view, ratio=(1, 1)) for view in plan.method.views()]
    loader = TrainLoader(plan.images, views, plan.settings, World(), plan.method.trunk.preprocessing)
    (batch, *_) = loader.batches(plan.sampler(World()))
    expected = np.stack([plan.images.pixels(row) for row in batch.indices.tolist()])
    np.testing.assert_allclose(loader.normalise.undone(batch.views[0]), expected, atol=0.02, rtol=0)


def test_shapes_that_a_method_cannot_use_are_refused():
    with pytest.raises(ValueError, match="would give the turn away"):
        first_step("rotnet", 5, (16, 32))
    with pytest.raises(ValueError, match=r"Use image_size=\(16, 32\)"):
        first_step("mae", 5, (16, 33))
