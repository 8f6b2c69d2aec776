"""Trunk weights: other tools' checkpoints, runs, downloads, exports and timm's pretrained models."""

import argparse
import sys
import threading
import types
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from sslnb import Run, export_trunk, load_trunk
from sslnb.data.preprocessing import Preprocessing
from sslnb.files import write_record
from sslnb.models.build import build_trunk
from sslnb.results.run import checkpoint_path, write_checkpoint

X = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
HEAD = torch.ones(2, 2)
SHALLOW = {"depth": 2}


def trained(net):
    "`net` in eval mode, with no tensor left at its initial value."
    generator = torch.Generator().manual_seed(5)
    for value in net.state_dict().values():
        if value.is_floating_point():
            value += 0.1 * torch.rand(value.shape, generator=generator) * (1 if value.ndim < 2 else value.std())
    return net.eval()


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def zeroed(state):
    return {key: torch.zeros_like(value) for key, value in state.items()}


def saved(tmp_path, checkpoint, **options):
    torch.save(checkpoint, tmp_path / "checkpoint.pth", **options)
    return tmp_path / "checkpoint.pth"


def with_range(trunk):
    "The spec of `trunk`, with the one range that `make_run` stores as format 1 did."
    return trunk.spec | {"preprocessing": trunk.spec["preprocessing"] | {"scale": [[0, 4095]] * 3}}


def make_run(folder, last, best=None):
    write_record(folder / "run.json", "run", {"settings": {}})
    for which, trunk in [(5, last), ("best", best or last)]:
        state = {"trunk_spec": trunk.spec, "trunk": trunk.state_dict(), "value_range": [0, 4095], "step": 5}
        write_checkpoint(checkpoint_path(folder, which), state)
    return Run(folder)


def resnet(stem_padding=None):
    net = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
    net.fc = nn.Identity()
    if stem_padding:
        net.conv1, net.maxpool = nn.Conv2d(3, 64, 3, padding=stem_padding, bias=False), nn.Identity()
    return trained(net)


def load_resnet(weights, **args):
    return load_trunk("resnet18", weights, image_size=32, trunk_args={"layers": [1, 1, 1, 1], **args})


def vissl(trunk, loss=None):
    return {"type": "consolidated", "classy_state_dict": {"base_model": {"model": {"trunk": trunk}}, "loss": loss}}


RESNET_LAYOUTS = {
    "torchvision": lambda s: s | {"fc.weight": HEAD},
    "vissl": lambda s: vissl(under("_feature_blocks.", s), {"queue": HEAD}),
    "vissl model": lambda s: {"model_state_dict": under("base_model._feature_blocks.", s)},
    "moco": lambda s: {
        "state_dict": under("module.encoder_k.", zeroed(s)) | under("module.encoder_q.", s | {"fc.0.weight": HEAD})
    },
    "moco v3": lambda s: {
        "state_dict": under("module.base_encoder.", s) | under("module.momentum_encoder.", zeroed(s))
    },
    "simsiam": lambda s: {
        "state_dict": under("module.encoder.", s | {"fc.6.bias": HEAD}) | {"module.predictor.0": HEAD}
    },
    "swav": lambda s: under("module.", s | {"projection_head.0.weight": HEAD, "prototypes.weight": HEAD}),
    "deepcluster": lambda s: {"state_dict": under("module.", s | {"prototypes.prototypes0.weight": HEAD})},
    "dino": lambda s: {"student": under("module.backbone.", zeroed(s)), "teacher": under("module.backbone.", s)},
    "vicreg": lambda s: {"model": under("module.backbone.", s) | {"module.projector.0.weight": HEAD}},
    "solo-learn": lambda s: {"state_dict": under("momentum_backbone.", zeroed(s)) | under("backbone.", s)},
    "no batch counts": lambda s: {key: value for key, value in s.items() if "num_batches" not in key},
}


@pytest.mark.parametrize("layout", RESNET_LAYOUTS)
def test_resnet_layouts_give_torchvisions_features(tmp_path, layout):
    net = resnet()
    assert_close(load_resnet(saved(tmp_path, RESNET_LAYOUTS[layout](net.state_dict())))(X), net(X))


def test_lightlys_numbered_children(tmp_path):
    net = resnet()
    state = under("backbone.", nn.Sequential(*list(net.children())[:-1]).state_dict())
    assert_close(load_resnet(saved(tmp_path, {"state_dict": state}))(X), net(X))


def test_stem_padding_is_recognised_or_asked_for(tmp_path):
    for padding, heads in [(2, ["classifier.weight", "projector.0.weight"]), (1, ["projection_head.layers.0.weight"])]:
        net = resnet(padding)
        state = under("backbone.", net.state_dict())
        path = saved(tmp_path, {"state_dict": state | dict.fromkeys(heads, HEAD)})
        assert_close(load_resnet(path)(X), net(X))
        if padding == 2:
            with pytest.raises(ValueError, match="stem_padding=2, but this trunk has 1"):
                load_trunk(resnet(1), path, image_size=32)
            pooling = resnet(2)
            pooling.maxpool = nn.MaxPool2d(3, 2, 1)
            with pytest.raises(ValueError, match="stem_max_pool=False, but this trunk has True"):
                load_trunk(pooling, path, image_size=32)


@pytest.mark.parametrize("prefix", ["", "backbone.", "encoder."])
def test_a_stripped_small_stem_is_not_guessed(tmp_path, prefix):
    net = resnet(2)
    state = under(prefix, net.state_dict())
    with pytest.raises(ValueError, match="does not show its padding"):
        load_resnet(saved(tmp_path, state))
    assert_close(load_resnet(tmp_path / "checkpoint.pth", stem_padding=2)(X), net(X))
    assert_close(load_trunk(resnet(2), tmp_path / "checkpoint.pth", image_size=32)(X), net(X))
    assert_close(load_resnet(saved(tmp_path, state | {f"{prefix}fc.weight": HEAD}))(X), resnet_like(net, 1)(X))
    if prefix:
        heads = {"classifier.weight": HEAD, "projector.0.weight": HEAD}
        assert_close(load_resnet(saved(tmp_path, state | heads))(X), net(X))


def resnet_like(net, stem_padding):
    other = resnet(stem_padding)
    other.load_state_dict(net.state_dict())
    return other


def vit(**args):
    return trained(timm.create_model("vit_small_patch16_224", num_classes=0, img_size=32, **SHALLOW, **args))


def vissl_names(state):
    return {{"cls_token": "class_token", "pos_embed": "pos_embedding"}.get(k, k): v for k, v in state.items()}


ARGS = argparse.Namespace(lr=np.float64(0.1), epoch=np.int64(3), schedule=np.ones(3))
VIT_LAYOUTS = {
    "dino": lambda s: {"teacher": under("backbone.", s) | {"head.mlp.0.weight": HEAD}, "args": ARGS},
    "mae": lambda s: {"model": s | {"mask_token": HEAD, "decoder_blocks.0.norm1.weight": HEAD}, "args": ARGS},
    "vissl": lambda s: vissl(vissl_names(s)),
    "vissl dino": lambda s: vissl(zeroed(s), under("momentum_teacher.module.trunk.", vissl_names(s))),
}


@pytest.mark.parametrize("layout", VIT_LAYOUTS)
def test_vit_layouts_give_timms_features(tmp_path, layout):
    net, allowed = vit(patch_size=8), set(torch.serialization.get_safe_globals())
    trunk = load_trunk(
        "vit_small_patch16_224", saved(tmp_path, VIT_LAYOUTS[layout](net.state_dict())), trunk_args=SHALLOW
    )
    assert_close(trunk(X), net(X))
    assert (trunk.preprocessing.size, trunk.preprocessing.mean) == (32, (0.485, 0.456, 0.406))
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_moco_v3_vit_small_has_twelve_heads(tmp_path):
    net = vit(num_heads=12)
    path = saved(tmp_path, {"state_dict": under("module.base_encoder.", net.state_dict() | {"head.0.weight": HEAD})})
    assert_close(load_trunk("vit_small_patch16_224", path, trunk_args=SHALLOW)(X), net(X))
    with pytest.raises(ValueError, match="num_heads=12, but this trunk has 6"):
        load_trunk(vit(), path, image_size=32)


@pytest.mark.parametrize(("indexing", "heads"), [("ij", 12), ("xy", 6)], ids=["moco v3", "mae"])
@pytest.mark.parametrize("drift", [0, 0.05])
def test_bare_keys_show_moco_v3_by_its_positions(tmp_path, indexing, heads, drift):
    net = vit(patch_size=8, num_heads=heads)
    first, second = (
        np.outer(at, 10_000 ** -(np.arange(96) / 96)) for at in np.meshgrid(*[range(4)] * 2, indexing=indexing)
    )
    net.pos_embed.data[0, 1:] = torch.from_numpy(
        np.hstack([np.sin(first), np.cos(first), np.sin(second), np.cos(second)])
    )
    net.pos_embed.data += drift * torch.randn(net.pos_embed.shape, generator=torch.Generator().manual_seed(0))
    assert_close(load_trunk("vit_small_patch16_224", saved(tmp_path, net.state_dict()), trunk_args=SHALLOW)(X), net(X))


def test_weights_that_timm_evaluates_on_padded_images_get_the_whole_image():
    net = timm.create_model("test_resnet", pretrained_cfg_overlay={"crop_pct": 1.15})
    assert load_trunk(net).preprocessing.crop_fraction == 1


@pytest.mark.parametrize("registers", [False, True])
def test_dinov2_with_chunked_blocks(tmp_path, registers):
    name, x = f"vit_small_patch14{'_reg4' * registers}_dinov2", X[..., :28, :28]
    net = trained(timm.create_model(name, img_size=28, **SHALLOW))
    state = {key.replace("blocks.", "blocks.0."): value for key, value in net.state_dict().items()}
    if registers:  # DINOv2 gives the class token a position, and timm folds that into the token
        state["register_tokens"] = state.pop("reg_token")
        state["pos_embed"] = torch.cat([state["cls_token"] / 2, state["pos_embed"]], 1)
        state["cls_token"] = state["cls_token"] / 2
    path = saved(tmp_path, {"teacher": under("backbone.", state | {"mask_token": HEAD})})
    assert_close(load_trunk(name, path, trunk_args=SHALLOW)(x), net(x))


def test_vissls_settings_object_in_an_old_style_file(tmp_path, monkeypatch):
    module = types.ModuleType("vissl.config.attr_dict")
    module.AttrDict = type("AttrDict", (dict,), {"__module__": module.__name__})
    net = resnet()
    with monkeypatch.context() as patch:
        for name in ("vissl", "vissl.config", module.__name__):
            patch.setitem(sys.modules, name, module)
        checkpoint = vissl(net.state_dict()) | {"config": module.AttrDict(seed=module.AttrDict(value=1))}
        path = saved(tmp_path, checkpoint, _use_new_zipfile_serialization=False)
    assert_close(load_resnet(path)(X), net(X))


def test_a_users_own_part_named_backbone(tmp_path):
    blocks = {"backbone": nn.Conv2d(3, 4, 1), "head": nn.Conv2d(4, 2, 1)}
    net = trained(build_trunk(blocks).net)
    save_file(net.state_dict(), tmp_path / "mine.safetensors")
    assert_close(load_trunk(blocks, tmp_path / "mine.safetensors")(X), net(X).mean((2, 3)))


def test_files_that_do_not_fit_are_refused(tmp_path):
    state = resnet().state_dict()
    broken = {key: value for key, value in state.items() if key != "bn1.running_var"} | {"extra.weight": HEAD}
    for checkpoint, message in [
        (broken | {"bn1.bias": HEAD}, r"(?s)missing \(1\): bn1.running_var.*extra.weight.*bn1.bias is \(2, 2\)"),
        (vissl(state) | {"type": "shard"}, "Consolidate"),
        ({"network": state, "epoch": 3}, "keys network, epoch, but no weights"),
        ([1, 2], "holds a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_resnet(saved(tmp_path, checkpoint))
    whole = saved(tmp_path, state).read_bytes()
    for content in (b"", b"<html>Sign in</html>", whole[:5000], b"\x10\0\0\0\0\0\0\0{"):
        (tmp_path / "bad.pth").write_bytes(content)
        with pytest.raises(ValueError, match=r"bad\.pth is damaged"):
            load_resnet(tmp_path / "bad.pth")
    with pytest.raises(FileNotFoundError, match=r"no file or run gone\.pth"):
        load_resnet("gone.pth")
    with pytest.raises(FileNotFoundError, match="is not a run"):
        load_trunk(tmp_path)
    with pytest.raises(ValueError, match="does not say which network"):
        load_trunk(tmp_path / "checkpoint.pth")


def test_pickled_code_is_not_run(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    with pytest.raises(ValueError, match="could run code"):
        load_resnet(saved(tmp_path, {"state_dict": resnet().state_dict(), "hook": MakesAFile()}))
    assert not (tmp_path / "made").exists()


def test_urls_are_cached_apart_and_tokens_stay_out_of_errors(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    trunks = {name: load_trunk("convnet", None, seed=seed) for seed, name in enumerate("ab")}
    for name, trunk in trunks.items():
        export_trunk(trunk, tmp_path / name / "checkpoint.pth")
    (tmp_path / "page.pth").write_text("<html>Sign in</html>")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        for name in ("gone.pth", "page.pth"):
            with pytest.raises((OSError, ValueError), match=name) as error:
                load_trunk("convnet", f"{site}/{name}?token=secret")
            assert "secret" not in str(error.value)
        for name, trunk in trunks.items():
            assert torch.equal(load_trunk("convnet", f"{site}/{name}/checkpoint.pth")(X), trunk(X))
        server.shutdown()
    assert torch.equal(load_trunk(f"{site}/a/checkpoint.pth")(X), trunks["a"](X))
    assert len(list((tmp_path / "home/hub/sslnb").iterdir())) == 2


def test_a_run_brings_its_architecture_preprocessing_and_range(tmp_path, monkeypatch):
    last, best = (trained(build_trunk("test_vit", image_size=32, trunk_args={"num_heads": 4})) for _ in range(2))
    run, state = make_run(tmp_path / "test_vit", last, best), torch.get_rng_state()
    file = checkpoint_path(run.path, 5)
    for trunk in (load_trunk(run), load_trunk(str(run.path)), load_trunk(file), load_trunk("test_vit", run)):
        assert torch.equal(trunk(X), last(X)) and not trunk.training
        assert trunk.spec == with_range(last)
    assert torch.equal(load_trunk(run, checkpoint="best")(X), best(X))
    assert load_trunk(run, image_size=48).preprocessing.size == 48
    untrained = load_trunk(run, None)
    assert untrained.spec == with_range(last)
    assert torch.equal(untrained(X), load_trunk(run, None)(X)) and not torch.equal(untrained(X), last(X))
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(ValueError, match="holds a test_vit, not a test_vit2"):
        load_trunk("test_vit2", run)
    with pytest.raises(ValueError, match="was made with 'small'"):
        load_trunk("test_vit", run, stem="stock")
    with pytest.raises(ValueError, match="among a run's checkpoints"):
        export_trunk(run, file)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="both a trunk and a run folder"):
        load_trunk("test_vit")


def test_a_run_of_a_trunk_from_a_cell_opens_with_that_trunk(tmp_path):
    def make():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))

    trunk = trained(build_trunk(make(), image_size=32, norm="group"))
    trunk.architecture["trunk"] = "__main__:Net()#12345678"
    run = make_run(tmp_path, trunk)
    with pytest.raises(ValueError, match="MyTrunk, weights="):
        load_trunk(run)
    loaded = load_trunk(make(), weights=run)
    assert torch.equal(loaded(X), trunk(X)) and replace(loaded.preprocessing, scale=None) == trunk.preprocessing


def test_modules_keep_their_weights_unless_none_are_asked_for():
    for source in (trained(nn.Conv2d(3, 4, 3)).train(), trained(build_trunk("test_vit", image_size=32)).train()):
        expected = source(X) if source(X).ndim == 2 else source(X).mean((2, 3))
        assert_close(load_trunk(source)(X), expected)
        assert not torch.allclose(load_trunk(source, None)(X), expected) and source.training


@pytest.mark.parametrize("suffix", [".safetensors", ".PT"])
@pytest.mark.parametrize(
    ("name", "settings", "library"),
    [
        ("resnet18", {"trunk_args": {"layers": [1, 1, 1, 1]}}, "timm"),
        ("test_vit", {"trunk_args": {"num_heads": 4}}, "timm"),
        ("test_convnext", {}, "timm"),
        ("test_efficientnet", {}, "sslnb"),
        ("test_resnet", {"norm": "group", "stem": "stock"}, "sslnb"),
    ],
)
def test_exports_load_with_the_code_shown(tmp_path, name, settings, library, suffix):
    trunk = trained(build_trunk(name, image_size=32, **settings)).to(memory_format=torch.channels_last)
    export, scope = export_trunk(make_run(tmp_path, trunk), tmp_path / f"it's{suffix}"), {}
    exec(export.code, scope)
    assert type(scope["model"]).__module__.startswith(library)
    assert_close(scope["model"](X), trunk(X), atol=1e-4, rtol=1e-4)
    again = load_trunk(export.path)
    assert again.spec == with_range(trunk)


def test_torchvision_loads_an_export_and_no_stock_model_takes_a_changed_stride(tmp_path):
    trunk = trained(build_trunk("resnet18", image_size=32, stem="stock"))
    net = torchvision.models.resnet18().eval()
    net.fc = nn.Identity()
    net.load_state_dict(torch.load(export_trunk(trunk, tmp_path / "r.pt").path, weights_only=True), strict=True)
    assert_close(net(X), trunk(X))
    small = trained(build_trunk("test_efficientnet", image_size=32))
    state = load_file(export_trunk(small, tmp_path / "e.safetensors").path)
    with pytest.raises(RuntimeError, match="small_stem"):
        timm.create_model("test_efficientnet", num_classes=0).load_state_dict(state)
    assert_close(load_trunk("test_efficientnet", saved(tmp_path, state))(X), small(X))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_small_patch16_224.dino"])
def test_pretrained_trunks_are_timms(name):
    try:
        net = timm.create_model(name, pretrained=True, num_classes=0).eval()
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    trunk, config, x = load_trunk(name), timm.data.resolve_model_data_config(net), torch.randn(1, 3, 224, 224)
    assert_close(trunk(x), net(x))
    expected = (config["input_size"][1], config["mean"], config["std"], config["crop_pct"], config["interpolation"])
    assert trunk.preprocessing == Preprocessing(*expected)
    assert load_trunk(name, image_size=32).spec["stem"] == "stock"
    with pytest.raises(ValueError, match="do not fit these trunk_args"):
        load_trunk(name, trunk_args={"depth": 13} if "vit" in name else {"layers": [2, 2, 2, 3]})


def test_preprocessing_can_be_overruled_and_stays_with_the_trunk(tmp_path):
    trunk = build_trunk(nn.Conv2d(3, 4, 3), image_size=32, mean=0.5, std=[0.1, 0.2, 0.3], crop_fraction=0.9)
    expected = {"mean": [0.5] * 3, "std": [0.1, 0.2, 0.3], "crop_fraction": 0.9}
    path = export_trunk(trunk, tmp_path / "trunk.safetensors")
    assert load_trunk(path).spec["preprocessing"].items() >= expected.items() and "(0.1, 0.2, 0.3)" in repr(trunk)
    assert load_trunk(path, mean=[0]).spec["preprocessing"].items() >= (expected | {"mean": [0] * 3}).items()
    for wrong in ({"mean": [0.5, 0.5]}, {"mean": "grey"}, {"std": 0}, {"std": float("nan")}, {"crop_fraction": 2}):
        with pytest.raises(ValueError, match=f"^{next(iter(wrong))}="):
            load_trunk(trunk, **wrong)
