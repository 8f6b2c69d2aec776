"""Trunks: layers, pooling, stems, norms, freezing and activation checkpointing."""

import json
import subprocess
import sys
from copy import deepcopy

import cloudpickle
import pytest
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor

from sslnb.identity.code import name_of
from sslnb.models.build import build_trunk, trunk_from_spec

FAMILIES = ["convnet", "test_resnet", "test_vit", "test_convnext", "test_efficientnet", "test_byobnet", "test_mambaout"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def images(size=32, count=3):
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(1))


class Skip(nn.Module):
    "Uses `first`'s output twice, has a part that is never called, and one that only training uses."

    def __init__(self, width=4):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, width, 1), nn.Conv2d(width, width, 1)
        self.spare, self.noise = nn.Linear(2, 2), nn.Parameter(torch.ones(()))

    def forward(self, x):
        x = self.first(x)
        x = x + self.second(x)
        return x * self.noise if self.training else x


def test_resnet_layers_are_torchvisions_in_the_order_asked():
    net = torchvision.models.resnet18().eval()
    nodes = {"layer4": "res5", "relu": "conv1", "layer2": "res3", "maxpool": "res1", "layer1": "res2", "layer3": "res4"}
    expected = create_feature_extractor(net, nodes | {"flatten": "flatten"})(images(64))
    trunk = build_trunk(net, image_size=64).eval()
    asked = [f"{name}:none" for name in nodes.values()]
    found = trunk.features(images(64), [*asked, asked[0]])
    assert list(found) == asked
    assert_close(list(found.values()), [expected[name] for name in nodes.values()])
    for name in ("flatten", "res5avg", "res5", "layer4"):
        assert_close(trunk.features(images(64), name)[name], expected["flatten"])
    assert_close(trunk(images(64)), expected["flatten"])
    assert isinstance(net.fc, nn.Linear)


def test_one_layer_pooled_in_several_ways():
    trunk = build_trunk("convnet").eval()
    suffixes = [":none", "", ":max", ":avg2x3", ":max_k4_s3_p1", ":avg_k4"]
    x, *pooled = trunk.features(images(), ["block2" + suffix for suffix in suffixes]).values()
    expected = [
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_max_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, (2, 3)),
        F.max_pool2d(x, 4, 3, 1),
        F.avg_pool2d(x, 4),
    ]
    assert_close(pooled, [each.flatten(1) for each in expected])


@pytest.mark.parametrize("args", [{}, {"reg_tokens": 2}])
def test_vit_layers_are_timms_intermediates(args):
    trunk = build_trunk("test_vit", image_size=32, trunk_args=args).eval()
    x = images()[..., :24]
    blocks = trunk.net.forward_intermediates(x, norm=True, return_prefix_tokens=True, intermediates_only=True)
    expected = {
        "lastCLS": blocks[-1][1][:, 0],
        "blkCLS0": blocks[0][1][:, 0],
        "concatCLS2": torch.cat([blocks[-2][1][:, 0], blocks[-1][1][:, 0]], 1),
        "lastMAP:none": blocks[-1][0],
        "blkMAP1": blocks[1][0].mean((2, 3)),
        "lastBLK:none": trunk.net.forward_features(x),
    }
    assert_close(trunk.features(x, expected), expected)
    with pytest.raises(ValueError, match="not a map"):
        trunk.features(x, "lastCLS:avg2x2")


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet", "test_mambaout", "swin_s3_tiny_224"])
def test_stages_of_other_families_are_timms_intermediates(name):
    args = {"depths": (1, 1, 1, 1), "embed_dim": 24} if "swin" in name else {}
    trunk = build_trunk(name, image_size=96, trunk_args=args).eval()
    expected = trunk.net.forward_intermediates(images(96), intermediates_only=True)[-3:]
    assert_close(list(trunk.features(images(96), ["res3:none", "res4:none", "res5:none"]).values()), expected)


def test_nothing_runs_past_the_deepest_layer_and_no_hook_is_left():
    seen = []
    trunk = build_trunk([nn.Conv2d(3, 4, 1), torch.relu_, lambda x: seen.append(1) or x], image_size=8)
    seen.clear()
    found = trunk.features(images(8), ["block2:none", "block1:none"])
    assert not seen and not any(module._forward_hooks for module in trunk.modules())
    assert found["block1:none"].min() < 0 <= found["block2:none"].min()


@pytest.mark.parametrize(
    ("trunk", "settings", "message"),
    [
        ("resnet-18", {}, "Did you mean 'resnet18'"),
        ("convnet", {"stem": "smal"}, "Did you mean 'small'"),
        ("convnet", {"norm": "instance"}, "batch, layer, group"),
        ("convnet", {"freeze": "res4"}, "block1, block2, block3, block4, flatten"),
        ("convnet", {"checkpoint_segments": -1}, "negative"),
        ("convnet", {"weights": "pretrained"}, "no pretrained weights"),
        ("convnet", {"trunk_args": {"width": 3}}, "Check trunk_args"),
        ("resnet18", {"weights": "pretrained", "stem": "small"}, "stock stem"),
        ("test_vit", {"norm": "group"}, "has none"),
        ("test_vit", {"freeze": "lastcls"}, "Did you mean 'lastCLS'.*blkCLS5"),
        ("test_resnet", {"trunk_args": {"widht": 2}}, "widht"),
        ([nn.Conv2d(3, 4, 99)], {"image_size": 32}, "set image_size"),
        ([lambda x: {"out": x}], {}, "returns a dict"),
        ({"a.b": nn.ReLU()}, {}, "cannot name a block"),
        ([nn.Conv2d(3, 4, 3)], {"stem": "small"}, "no stem"),
        (Skip(), {"trunk_args": {"width": 2}}, "already built"),
        (Skip(), {"checkpoint_segments": 1, "image_size": 8}, "not a chain"),
    ],
)
def test_bad_settings_are_named(trunk, settings, message):
    with pytest.raises(ValueError, match=message):
        build_trunk(trunk, **settings)


@pytest.mark.parametrize("name", FAMILIES)
def test_small_trunks_train_on_two_sizes_and_survive_copying(name):
    trunk = build_trunk(name, image_size=32)
    assert trunk.preprocessing.crop_fraction == 1 and trunk.spec["stem"] == ("stock" if name == "convnet" else "small")
    rebuilt = trunk_from_spec(json.loads(json.dumps(trunk.spec)))
    rebuilt.load_state_dict(trunk.state_dict())
    assert rebuilt.spec == trunk.spec and rebuilt.preprocessing == trunk.preprocessing
    for copy in (rebuilt, deepcopy(trunk), cloudpickle.loads(cloudpickle.dumps(trunk))):
        assert torch.equal(copy.eval()(images()), trunk.eval()(images()))
    trunk.train().to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = torch.cat([trunk(images(size).contiguous(memory_format=torch.channels_last)) for size in (32, 18)])
    outputs.float().square().sum().backward()
    assert outputs.shape == (6, trunk.dim) and all(p.grad.isfinite().all() for p in trunk.parameters())


def test_the_small_resnet_stem_is_the_usual_one():
    trunk = build_trunk("resnet18", image_size=64).eval()
    net = torchvision.models.resnet18().eval()
    net.conv1, net.maxpool, net.fc = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity(), nn.Identity()
    net.load_state_dict(trunk.net.state_dict())
    assert_close(trunk(images()), net(images()))
    larger = build_trunk("test_resnet", image_size=65)
    assert (larger.spec["stem"], larger.preprocessing.crop_fraction) == ("stock", 0.875)


@pytest.mark.parametrize("norm", ["group", "layer"])
@pytest.mark.parametrize("name", ["convnet", "test_efficientnet"])
def test_other_norms_ignore_the_batch(name, norm):
    trunk = build_trunk(name, image_size=32, norm=norm)
    assert_close(trunk(images())[:1], trunk(images()[:1]), atol=1e-4, rtol=1e-4)
    groups = {module.num_groups for module in trunk.modules() if isinstance(module, nn.GroupNorm)}
    assert (groups == {1}) == (norm == "layer")
    assert trunk(images()).min() > -0.28  # the SiLU that timm fuses into its norm is still there


@pytest.mark.parametrize(
    ("name", "layer", "first_free"),
    [
        ("test_resnet", "res3", "layer3."),
        ("test_efficientnet", "res3", "blocks.3."),
        ("test_vit", "blkCLS1", "blocks.2."),
        ("convnet", "all", "none"),
    ],
)
def test_frozen_parts_do_not_change_and_the_rest_does(name, layer, first_free):
    trunk = build_trunk(name, image_size=32, freeze=layer).train()
    before = deepcopy(trunk.net.state_dict())
    output = trunk(images())
    assert output.requires_grad == (layer != "all")
    keys = list(before)
    split = next((i for i, key in enumerate(keys) if key.startswith(first_free)), len(keys))
    changed = {key for key, value in trunk.net.state_dict().items() if not torch.equal(value, before[key])}
    changed |= {key for key, parameter in trunk.net.named_parameters() if parameter.requires_grad}
    assert changed == set(keys[split:])
    assert all(parameter.requires_grad for parameter in build_trunk(trunk).parameters())


@pytest.mark.parametrize("segments", [1, 3, 100])
@pytest.mark.parametrize("name", ["convnet", "test_resnet", "test_vit", "test_efficientnet"])
def test_checkpointing_changes_no_output_gradient_statistic_or_input(name, segments):
    args = {} if name == "convnet" else {"drop_path_rate": 0.3}
    plain = build_trunk(name, image_size=32, trunk_args=args)
    results = []
    for trunk in (build_trunk(plain, checkpoint_segments=segments), plain):
        torch.manual_seed(2)
        x = images()
        outputs = [trunk(x), trunk(images(16)), *trunk.features(x, trunk.layer_names[1:3]).values()]
        sum(output.square().sum() for output in outputs).backward()
        assert torch.equal(x, images())
        results.append((outputs, [p.grad for p in trunk.parameters()], trunk.state_dict(), torch.get_rng_state()))
    assert_close(*results)


def test_checkpointing_a_stage_that_reads_the_shapes_between_its_blocks():
    plain = build_trunk("poolformer_s12", image_size=32, stem="stock")
    assert_close(build_trunk(plain, checkpoint_segments=2)(images()), plain(images()))


def test_changes_in_place_are_seen_without_torchs_private_counter(monkeypatch):
    class ShiftsInPlace(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x).add_(1)))

    net = ShiftsInPlace(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1))
    assert build_trunk(net, image_size=8, checkpoint_segments=1).segments == [["0"], ["1", "2"]]
    monkeypatch.setattr(torch.Tensor, "_version", property(), raising=False)
    assert not hasattr(images(), "_version")
    assert build_trunk(net, image_size=8, checkpoint_segments=1).segments == [["0"], ["1", "2"]]


def test_building_works_in_inference_mode():
    with torch.inference_mode():
        trunk = build_trunk("convnet", freeze="block1")
    assert trunk(images()).requires_grad and not trunk.net.block1[0].weight.requires_grad


def test_checkpointing_keeps_far_less_for_the_backward_pass():
    def kept(segments):
        trunk, sizes = build_trunk("test_resnet", image_size=32, checkpoint_segments=segments), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            trunk(images(count=8))
        return sum(sizes)

    assert kept(3) < kept(0) / 5


def test_synchronised_norms_keep_layers_freezing_and_segments():
    trunk = build_trunk("test_efficientnet", image_size=32, freeze="res2", checkpoint_segments=2).eval()
    expected = trunk.features(images(), trunk.layer_names)
    converted = timm.layers.convert_sync_batchnorm(trunk).eval()
    assert_close(converted.features(images(), trunk.layer_names), expected)
    modes = [module.training for module in converted.train().modules() if isinstance(module, nn.SyncBatchNorm)]
    assert not modes[0] and modes[-1]


@pytest.mark.parametrize(("name", "segments"), [(Skip, 0), ("test_vit", 2)])
def test_ddp_finds_no_unused_parameter(name, segments):
    trunk = build_trunk(name, image_size=32, checkpoint_segments=segments)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(trunk)
        for _ in range(2):
            model(images()).sum().backward()
    finally:
        dist.destroy_process_group()
    assert all((p.grad is None) == ("spare" in key) for key, p in trunk.named_parameters())


def test_a_users_code_in_every_form():
    module = Skip(6)
    forms = [(module, {}), (name_of(module), {}), (Skip, {"width": 6}), (name_of(Skip), {"width": 6})]
    for form, args in [*forms, (lambda width: [Skip(width)], {"width": 6})]:
        trunk = build_trunk(form, trunk_args=args, image_size=8)
        rebuilt = trunk_from_spec(json.loads(json.dumps(trunk.spec)))
        assert trunk.dim == rebuilt.dim == 6 and not torch.equal(rebuilt(images()), trunk(images()))
    assert torch.equal(build_trunk(module, freeze="all")(images()), module.eval()(images()).mean((2, 3)))
    assert all(parameter.requires_grad for parameter in module.parameters())


def test_a_spec_cannot_call_just_any_function(tmp_path):
    spec = build_trunk("convnet").spec
    for name in ("os:mkdir", "os:mkdir#0"):
        with pytest.raises(ValueError, match="runs no code that a file names"):
            trunk_from_spec(spec | {"trunk": name, "args": {"path": str(tmp_path / "made")}})
    assert not (tmp_path / "made").exists()
    with pytest.raises(LookupError, match=r"load_trunk\(MyTrunk, weights="):
        trunk_from_spec(spec | {"trunk": "__main__:Gone()#12345678"}, trust=True)


@pytest.mark.slow
def test_a_run_of_the_convnet_imports_no_heavy_library(shapes, tmp_path):
    code = (
        "import sys, sslnb;"
        f"run = sslnb.train({str(shapes)!r}, preset='quick', norm='group', steps=2, out={str(tmp_path)!r});"
        "sslnb.load_trunk(run);"
        "assert not (found := {'timm', 'torchvision', 'sklearn', 'scipy', 'matplotlib'} & {*sys.modules}), found"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
