"""Models of any number of channels: what they take from their data, and what they ask of other data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch import nn
from torchvision.models import resnet18

import sslnb
from sslnb.data.decoding.survey import sample_rows
from sslnb.settings import Settings
from sslnb.training.plan import open_data

EXACT = {"precision": "fp32", "device": "cpu"}
STAINS = ["dapi", "gfp"]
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


def same(one, other):
    return np.allclose(one.array, other.array, atol=1e-5)


def opened(data, val_data, **data_args):
    return open_data(Settings(data=data, val_data=val_data, data_args=data_args))


@pytest.mark.parametrize("picks", [[3], [3, 0, 1]])
def test_a_model_of_pictures_picks_its_bands_again(rgb_model, rgbn, picks):
    run = train("rgbn", weights=rgb_model, trunk_args={}, data_args={"channels": picks})
    assert same(extract(run, "rgbn"), extract(run, rgbn[..., picks].copy()))


@pytest.mark.parametrize("picks", [None, [0, 1, 2]])
def test_blue_green_red_is_extracted_in_the_order_of_training(rgb_model, picks):
    pixels = scenes(channels=3)
    run = train(
        write("bgr", pixels, ["blue", "green", "red"]), weights=rgb_model, trunk_args={}, data_args={"channels": picks}
    )
    assert sslnb.load_trunk(run).preprocessing.bands[0] == ("blue" if picks else "red")
    assert same(extract(run, "bgr"), extract(run, pixels if picks else pixels[..., ::-1].copy()))


def test_held_out_bands_are_matched_by_name_or_refused():
    pixels = scenes(8, 2, seed=1)
    (
        write("train", scenes(8, 2), STAINS),
        write("turned", pixels[..., ::-1], STAINS[::-1]),
        write("other", pixels, ["a", "b"]),
    )
    assert np.array_equal(opened("train", "turned").held_out.pixels(0), pixels[0])
    assert np.array_equal(opened("train", "other", channels=[0, 1]).held_out.pixels(0), pixels[0])
    with pytest.raises(ValueError, match="Give channels="):
        opened("train", "other")
    with pytest.raises(ValueError, match="same kind"):
        opened("train", "turned", channels=[0])


def test_all_bands_in_their_own_order_count_as_a_choice():
    pixels = scenes(channels=2)
    run = train(write("train", pixels, STAINS))
    assert same(extract(run, write("other", pixels, ["a", "b"]), data_args={"channels": [0, 1]}), extract(run, "train"))


def test_held_out_images_on_another_scale_are_refused_unless_they_are_given_one():
    pixels = scenes(channels=2)
    floats = sslnb.open_images(scenes(8, 2, seed=1) / np.float32(4096))
    with pytest.raises(ValueError, match="black or white"):
        opened(pixels, floats)
    assert opened(pixels, floats.with_value_range((0, 1))).held_out.value_range == (0, 1)


def test_features_of_other_bands_are_not_compared(rgb_model, rgbn):
    pixels, pictures = scenes(8, 2), rgbn[..., :3].copy()
    folders = write("one", pixels, STAINS), write("turned", pixels[..., ::-1], STAINS[::-1])
    pairs = [[extract(rgb_model, folder, per_channel=True) for folder in folders]]
    pairs += [
        [extract(rgb_model, pictures), extract(rgb_model, sslnb.open_images(pictures, channels=picks))]
        for picks in ([2, 1, 0], [1])
    ]
    for one, other in pairs:
        with pytest.raises(ValueError, match=r"cannot be compared: .*channels is"):
            sslnb.assign_clusters(sslnb.kmeans(one, 2), other)
    clusters = sslnb.kmeans(extract(rgb_model, pictures), 2)
    assert np.array_equal(sslnb.assign_clusters(clusters, extract(rgb_model, "rgbn")).assignments, clusters.assignments)


def test_held_out_files_of_channels_are_not_trained_on():
    Path("wells").mkdir()
    for number, image in enumerate(scenes(8, 2)):
        tifffile.imwrite(f"wells/A{number}_w1.tif", image[..., 0])
        tifffile.imwrite(f"wells/A{number}_w2.tif", 0 * image[..., 1])  # a channel that all have in common
    both = sslnb.open_images("wells", image=["w1", "w2"])
    first = sslnb.open_images("wells/*_w1.tif")
    assert len(opened(both, both[:2]).images) == 6
    assert len(opened(first, both[:2].with_channels("w1")).images) == 6
    assert len(opened(both.with_channels("w1"), first[:2]).images) == 6
    assert len(opened(sslnb.open_images("wells", image=["w2", "w1"]), both[:2]).images) == 6


def test_a_tile_is_extracted_again_when_its_scene_gets_a_no_data_value(rgb_model):
    scene = scenes(1, 1, side=32)[0, ..., 0]
    scene[:5] = 9999
    for tags in ([], [(42113, "s", 0, "9999", True)]):
        tifffile.imwrite("scene.tif", scene, extratags=tags)
        tiles = sslnb.open_images("scene.tif", tile=16).with_value_range((0, 400))
        assert same(extract(rgb_model, tiles, out="tiles"), extract(rgb_model, tiles))


def test_the_images_of_a_result_keep_its_scale(rgb_model):
    images = sslnb.open_images(write("cells", scenes()), channels=[4, 2, 0]).with_value_range((0, 30_000))
    assert sslnb.open_images(extract(rgb_model, images)).scale == images.scale
    with pytest.raises(ValueError, match="different scales"):
        sslnb.open_images([images[:4], images[4:].with_value_range((0, 100))])


def test_a_picture_in_colour_among_grey_ones_suits_a_model_of_one_channel():
    run, pictures = (
        train(scenes(channels=1)),
        np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8),
    )
    odd = min(set(range(40)) - set(sample_rows(40, 16)))
    for folder in ("grey", "mixed"):
        Path(folder).mkdir()
        for number, pixels in enumerate(pictures):
            picture = Image.fromarray(pixels).convert("RGB" if (folder, number) == ("mixed", odd) else "L")
            picture.save(f"{folder}/{number:02}.bmp")
    np.testing.assert_allclose(extract(run, "mixed").array, extract(run, "grey").array, atol=0.02)
    assert sslnb.load_trunk(train("mixed", weights=run, trunk_args={}, steps=5)).preprocessing.channels == 3


def test_a_rectangular_transform_gives_a_rectangular_model():
    run = train(scenes(), transform=lambda image: image[..., :8, :] if image.shape[0] == 5 else image[:8])
    assert sslnb.load_trunk(run).preprocessing.shape == (8, 16)
