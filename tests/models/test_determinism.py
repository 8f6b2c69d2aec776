"""Trunks on a GPU under `deterministic=True`: resizing and adaptive pooling in their repeatable forms."""

from copy import deepcopy

import gpus
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import sslnb
from sslnb.models.build import build_trunk
from sslnb.models.determinism import repeatable_gradients
from sslnb.runtime.device import Gpu, find_device

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    device = Gpu(find_device("cuda").where, "fp32")
    with device.tuned(deterministic=True):
        torch.manual_seed(0)
        yield device


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    with repeatable_gradients():
        y = function(x)
    y.backward(noise(*y.shape).to(y.device))
    return y.detach().cpu(), x.grad.cpu()


OPERATIONS = {
    "timm's positions, shrunk": lambda x: F.interpolate(x, size=[3, 4], mode="bicubic", antialias=True),
    "timm's positions, grown": lambda x: F.interpolate(x, size=(16, 9), mode="bicubic", antialias=True),
    "to one place": lambda x: F.interpolate(x, 1, mode="bicubic", antialias=True),
    "from one row": lambda x: F.interpolate(x[:, :, :1], 4, mode="bicubic", antialias=True),
    "DINO's scale": lambda x: F.interpolate(x, scale_factor=(3.1 / 7, 5.1 / 9), mode="bicubic"),
    "recomputed scale": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear", recompute_scale_factor=True),
    "aligned corners": nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
    "antialiased bilinear": lambda x: F.interpolate(x, (2, 5), mode="bilinear", antialias=True),
    "one axis": lambda x: F.interpolate(x[0], 13, mode="linear"),
    "three axes": lambda x: F.interpolate(x[None], (2, 4, 11), mode="trilinear"),
    "area": lambda x: F.interpolate(x, (3, 4), mode="area"),
    "average grid": nn.AdaptiveAvgPool2d((3, None)),
    "average onto a larger grid": nn.AdaptiveAvgPool2d(11),
    "global average": nn.AdaptiveAvgPool2d(1),
    "maximum grid": nn.AdaptiveMaxPool2d((3, 4)),
    "maximum with ties": lambda x: F.adaptive_max_pool2d(x + (x.round() - x).detach(), 2),
    "global maximum": lambda x: F.adaptive_max_pool2d(x, 1),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_gradients_are_those_of_torchs_cpu_kernels(gpu, name):
    x = (noise(2, 3, 7, 9) * 64).round() / 64  # so that rounding makes exact ties
    assert_close(value_and_gradient(OPERATIONS[name], x.to(gpu.where)), value_and_gradient(OPERATIONS[name], x))


def test_positions_keep_single_precision_under_autocast(gpu):
    resize, x = OPERATIONS["timm's positions, shrunk"], noise(2, 3, 7, 9)
    with Gpu(gpu.where, "bf16").autocast(), repeatable_gradients():
        resized = resize(x.to(gpu.where).requires_grad_())
    assert_close(resized.cpu(), resize(x))


def multi_crop_step(trunk, crops):
    "The features of each size of crop, and the gradients of their sum of cubes."
    trunk.zero_grad()
    outputs = [trunk(crop) for crop in crops]
    sum(output.pow(3).mean() for output in outputs).backward()
    return outputs + [parameter.grad for parameter in trunk.parameters()]


TINY_VIT = {"depth": 2, "embed_dim": 24, "num_heads": 2}
TRUNKS = [
    ("test_vit", TINY_VIT, 0),
    ("deit_tiny_distilled_patch16_224", TINY_VIT, 2),
    ("eva02_tiny_patch14_224", TINY_VIT, 0),
    ("sam2_hiera_tiny", {"embed_dim": 8, "stages": (1, 1, 1, 1), "global_att_blocks": ()}, 0),
    ("pvt_v2_b2_li", {"depths": (1, 1, 1, 1), "embed_dims": (8, 16, 20, 32)}, 2),
    ("test_resnet", {"global_pool": "avgmax", "act_layer": "silu"}, 0),
]


@pytest.mark.parametrize(("name", "args", "segments"), TRUNKS, ids=[name for name, *_ in TRUNKS])
def test_a_multi_crop_step_repeats_and_gives_the_cpus_values(gpu, name, args, segments):
    trunk = build_trunk(name, image_size=64, trunk_args=args, checkpoint_segments=segments)
    crops = [noise(2, 3, 64, 64), noise(4, 3, 32, 32)]
    on_gpu, gpu_crops = deepcopy(trunk).to(gpu.where), [crop.to(gpu.where) for crop in crops]
    first, second = multi_crop_step(on_gpu, gpu_crops), multi_crop_step(on_gpu, gpu_crops)
    assert_close(second, first, rtol=0, atol=0)
    assert_close([each.cpu() for each in first], multi_crop_step(trunk, crops), rtol=1e-3, atol=1e-4)


def test_a_later_step_neither_waits_nor_uploads_and_the_network_is_as_it_was(gpu):
    trunk = build_trunk("test_vit", image_size=32, trunk_args=TINY_VIT).to(gpu.where)
    crops = [noise(2, 3, size, size).to(gpu.where) for size in (32, 20)]
    before = repr(trunk.net), list(trunk.state_dict()), set(vars(trunk.net))
    multi_crop_step(trunk, crops)
    with gpus.counting() as counts:
        multi_crop_step(trunk, crops)
    assert counts.operators and not counts.waits and not counts.uploads
    assert (repr(trunk.net), list(trunk.state_dict()), set(vars(trunk.net))) == before


def test_layers_pooled_to_a_grid_have_a_gradient(gpu):
    trunk, x = build_trunk("test_vit", image_size=32, trunk_args=TINY_VIT), noise(2, 3, 20, 20)

    def pooled(x):
        return torch.cat(list(trunk.to(x.device).features(x, ["lastMAP:avg2x2", "blkMAP0:max2x2"]).values()))

    assert_close(value_and_gradient(pooled, x.to(gpu.where)), value_and_gradient(pooled, x), rtol=1e-3, atol=1e-4)


def test_dino_trains_a_vit_on_two_sizes_and_repeats(tiny, tmp_path):
    views = {"local_views": 2, "local_size": 8}
    settings = tiny | {"method": "dino", "method_args": views, "trunk": "test_vit", "trunk_args": TINY_VIT}
    settings |= {"device": "cuda", "gpus": 1, "steps": 2, "eval_every": 0, "deterministic": True}
    runs = [sslnb.train(**settings | {"out": tmp_path / name}) for name in "ab"]
    assert [run.status for run in runs] == ["finished", "finished"]
    assert_close(runs[0].checkpoint()["trunk"], runs[1].checkpoint()["trunk"], rtol=0, atol=0)
