"""Models of any number of channels: what they take from their data, and what they ask of other data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from torch import nn
from torchvision.models import resnet18

import sslnb
from sslnb.settings import Settings
from sslnb.training.plan import open_data

EXACT = {"precision": "fp32", "device": "cpu"}
SMALL = {"preset": "quick", "trunk_args": {"widths": [8, 16], "strides": [2, 2], "neck": []}, "eval_every": 0, **EXACT}


def scenes(count=24, channels=5, seed=0, side=16):
    "Each band has a level and a spread of its own."
    noise = np.random.default_rng(seed).random((count, side, side, channels))
    return (1000 * np.arange(channels) + noise * 300 * np.arange(1, channels + 1)).astype(np.uint16)


def write(folder, pixels, names=None):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(pixels):
        metadata = {"axes": "CYX"} | ({"Channel": {"Name": names}} if names else {})
        tifffile.imwrite(
            f"{folder}/{number:02}.tif", image.transpose(2, 0, 1), ome=True, metadata=metadata, photometric="minisblack"
        )
    return folder


def train(data, **settings):
    return sslnb.train(data, **SMALL | {"steps": 2, "batch_size": 8} | settings)


def extract(model, data, **settings):
    return sslnb.extract_features(model, data, **EXACT | settings)


def by_hand(trunk, pixels):
    "The features by the documented formula."
    how = trunk.preprocessing
    low, high = np.array(how.scale).T
    x = ((pixels - low) / (high - low) - how.mean) / how.std
    with torch.no_grad():
        return trunk(torch.tensor(x, dtype=torch.float32).permute(0, 3, 1, 2)).numpy()


def test_a_model_learns_from_forty_levels_in_one_band():
    random = np.random.default_rng(0)
    labels = np.arange(320) % 2
    pixels = random.integers(65_536, size=(320, 16, 16, 4)).astype(np.uint16)
    stripes = 40 * random.integers(2, size=(320, 16, 1)).repeat(16, 2)
    pixels[..., 2] = 30_000 + np.where(labels[:, None, None], stripes, stripes.transpose(0, 2, 1))
    images = sslnb.open_images(pixels).with_columns({"label": labels})

    def accuracy(images):
        training, test = images.hold_out(0.25, split="test")
        run = train(training, method="supervised", steps=80, batch_size=48, method_args={"min_crop": 0.7})
        return sslnb.extract_predictions(run, test, **EXACT).score.top1

    assert accuracy(images) > 0.95 and accuracy(images.with_channels([0, 1, 3])) < 0.7


@pytest.mark.parametrize("trunk", [None, "test_resnet", "test_vit"])
def test_a_new_trunk_takes_the_channels_and_statistics_of_its_training_images(trunk, capsys):
    pixels = scenes()
    brighter = np.concatenate([pixels, 2 * scenes(8, seed=1)])
    images = sslnb.open_images(brighter).with_columns({"split": ["train"] * 24 + ["val"] * 8})
    run = train(images, **({"trunk": trunk, "trunk_args": {}} if trunk else {}))
    assert "5 channels" in capsys.readouterr().out
    model = sslnb.load_trunk(run)
    low, high = np.array(model.preprocessing.scale).T
    np.testing.assert_allclose(low + (high - low) * model.preprocessing.mean, pixels.mean((0, 1, 2)), rtol=0.02)
    np.testing.assert_allclose((high - low) * model.preprocessing.std, pixels.std((0, 1, 2)), rtol=0.05)
    dimmer = pixels[:4] - np.uint16([0, 100, 100, 100, 100])
    export, scope = sslnb.export_trunk(run, "trunk.safetensors"), {}
    for each in (run, export.path):
        np.testing.assert_allclose(extract(each, dimmer).array, by_hand(model, dimmer), atol=1e-4)
    exec(export.code, scope)
    x = torch.randn(2, 5, 16, 16)
    torch.testing.assert_close(scope["model"](x), model(x), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="black or white"):
        extract(run, pixels.astype(np.float32) / 65_535)
    with pytest.raises(ValueError, match=r"takes 5 channels, and .* has 6"):
        extract(run, scenes(channels=6))


def test_a_run_picks_its_bands_again_by_number_or_by_name():
    pixels, names = scenes(), ["dapi", "actin", "tubulin", "golgi", "mito"]
    run = train(sslnb.open_images(pixels, channels=[3, 1]))
    expected = by_hand(sslnb.load_trunk(run), pixels[..., [3, 1]])
    np.testing.assert_allclose(extract(run, pixels).array, expected, atol=1e-4)

    run = train(write("cells", pixels, names), data_args={"channels": ["golgi", "actin"]})
    for folder in ("cells", write("reversed", pixels[..., ::-1], names[::-1])):
        np.testing.assert_allclose(
            extract(run, folder).array, by_hand(sslnb.load_trunk(run), pixels[..., [3, 1]]), atol=1e-4
        )
    with pytest.raises(ValueError, match="trained on the bands 'golgi', 'actin'"):
        extract(run, write("others", pixels[..., :2], ["a", "b"]))


@pytest.fixture
def rgb_model():
    return sslnb.export_trunk(sslnb.load_trunk("test_resnet", None, image_size=16, stem="stock"), "rgb.pt").path


@pytest.fixture
def rgbn():
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 16, 4), dtype=np.uint8)
    Path("rgbn").mkdir()
    for number, image in enumerate(pixels):
        tifffile.imwrite(f"rgbn/{number:02}.tif", image, photometric="rgb", extrasamples=["unspecified"])
    return pixels


def test_an_rgb_model_gets_the_declared_bands_or_asks(rgb_model, rgbn, capsys):
    np.testing.assert_allclose(
        extract(rgb_model, "rgbn").array, extract(rgb_model, rgbn[..., :3].copy()).array, atol=1e-5
    )
    assert "which the files declare as RGB" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"channels=.*per_channel=True"):
        extract(rgb_model, scenes())
    one, other = (extract(rgb_model, "rgbn", data_args={"channels": picks}) for picks in ([3, 0, 1], [0, 1, 2]))
    np.testing.assert_allclose(one.array, extract(rgb_model, rgbn[..., [3, 0, 1]].copy()).array, atol=1e-5)
    with pytest.raises(ValueError, match="cannot be compared: channels"):
        sslnb.assign_clusters(sslnb.kmeans(one, 2), other)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_per_channel_joins_the_features_of_each_band(rgb_model, device):
    images = sslnb.open_images(scenes())
    joined = extract(rgb_model, images, per_channel=True, layers=["res3:none", "flatten"], device=device)
    alone = [extract(rgb_model, images.with_channels([band]), layers=joined.layers) for band in range(5)]
    for layer in joined.layers:
        np.testing.assert_allclose(joined[layer], np.concatenate([each[layer] for each in alone], 1), atol=1e-4)


@pytest.mark.parametrize("freeze", [None, "all"])
def test_rgb_weights_are_widened(rgb_model, rgbn, freeze):
    run = sslnb.train("rgbn", weights=rgb_model, freeze=freeze, steps=1, lr=0, eval_every=0, **EXACT)
    before, after = (sslnb.load_trunk(each).net for each in (rgb_model, run))
    assert torch.equal(before.layer1[0].conv1.weight, after.layer1[0].conv1.weight)
    old, new = (next(net.parameters()) for net in (before, after))
    torch.testing.assert_close(new.sum(1), old.sum(1))
    assert new.shape[1] == 4 and bool(new[:, 3].any()) == (freeze == "all")  # a frozen layer would never learn of it
    assert freeze or torch.equal(new[:, :3], old)
    with pytest.raises(ValueError, match="is for 4 channels, and these images have 5"):
        sslnb.train(scenes(), weights=run, steps=1)


class Ratio(nn.Module):
    "It makes its own three channels from five."

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)

    def forward(self, x):
        return self.conv(x[:, [0, 2, 4]] - x[:, 1:4])


@pytest.mark.parametrize("trunk", [Ratio, resnet18, [nn.Conv2d(5, 8, 3)]])
def test_a_users_network_is_taken_as_written_or_widened(trunk):
    run = train(scenes(), trunk=trunk, trunk_args={})
    model = sslnb.load_trunk(run)
    assert next(model.parameters()).shape[1] == (3 if trunk is Ratio else 5)
    np.testing.assert_allclose(extract(run, scenes(4)).array, by_hand(model, scenes(4)), atol=1e-4)


def test_deep_grey_is_one_channel_unless_the_weights_are_for_rgb(rgb_model):
    grey = scenes(channels=1)[..., 0]
    assert sslnb.load_trunk(train(grey)).preprocessing.channels == 1
    adapted = sslnb.train(grey, weights=rgb_model, steps=1, lr=0, eval_every=0, **EXACT)
    np.testing.assert_allclose(extract(adapted, grey).array, extract(rgb_model, grey).array, atol=1e-5)


def test_pictures_in_floats_and_in_bytes_may_be_the_two_sides():
    pictures = np.random.default_rng(0).integers(256, size=(32, 16, 16, 3), dtype=np.uint8)
    floats = (pictures + np.float32(0.2)) / 255
    for data, val_data, expected in [(floats, pictures, pictures / 255), (pictures, floats, pictures)]:
        held_out = open_data(Settings(data=data[:24], val_data=val_data[24:])).held_out
        np.testing.assert_allclose(held_out.load(0), expected[24], atol=1e-6)


def test_a_result_keeps_its_scale_when_a_few_brighter_images_come(rgb_model):
    pixels = (scenes(channels=1) * 6.7).astype(np.uint16)
    first = extract(rgb_model, write("scans", pixels[:20]), out="out")
    write("scans", np.concatenate([pixels[:20], (pixels[4:] * 1.5).astype(np.uint16)]))
    assert sslnb.open_images("scans").scale != sslnb.open_images(pixels[:20]).scale
    assert np.array_equal(extract(rgb_model, "scans", out="out").array[:20], first.array)


@pytest.mark.parametrize("trunk", [None, "test_vit"])
def test_a_rectangle_and_a_fit_stay_with_the_run(trunk):
    strips = np.random.default_rng(0).integers(256, size=(16, 20, 90, 3), dtype=np.uint8)
    run = train(strips, image_size="[16, 48]", fit="pad", **({"trunk": trunk, "trunk_args": {}} if trunk else {}))
    assert run.settings["image_size"] == [16, 48]
    for model in (run, sslnb.train(strips, weights=run, steps=1, eval_every=0, **EXACT)):
        features = extract(model, strips, layers="lastMAP:none" if trunk else "block1:none")
        assert (
            features.array.shape[3] == 3 * features.array.shape[2] and features.source["preprocessing"]["fit"] == "pad"
        )


def test_a_run_that_saw_deep_images_in_8_bits_does_not_resume():
    pixels = scenes(channels=1)[..., 0]
    record = Path(train(pixels, out="run"), "run.json")
    record.write_text(
        json.dumps({name: value for name, value in json.loads(record.read_text()).items() if name != "scale"})
    )
    with pytest.raises(ValueError, match="saw these images as 8-bit"):
        train(pixels, out=shutil.copytree("run", "copy"), steps=4)
