"""Any channels and depth from the file to the model's input, and the ways of fitting an image to it."""

import json
import zlib
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from gpus import counting
from PIL import Image
from torch.utils.data import default_collate
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

import sslnb
from sslnb.data.loading.augmentation import COLOUR_DRAWS, draw_changes
from sslnb.data.loading.band_changes import BAND_DRAWS, draw_band_changes
from sslnb.data.loading.batch import Stream, TrainSampler, View
from sslnb.data.loading.cache import Cached, Decoded, cached
from sslnb.data.loading.crops import CROP_DRAWS, crop_boxes
from sslnb.data.loading.fitting import fitted
from sslnb.data.loading.loader import TrainLoader
from sslnb.data.loading.resizing import resized
from sslnb.data.preprocessing import Preprocessing
from sslnb.extraction.inference import infer, plain_batches
from sslnb.runtime.device import find_device
from sslnb.runtime.ranks import World
from sslnb.settings import Reading, Settings

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CUTTERS = pytest.mark.parametrize("options", [{}, {"collate": default_collate}], ids=["resident", "cut on the host"])
WHOLE = View(16, scale=(1, 1), ratio=(1, 1), flip=0, jitter=0, grey=0)
VIEWS = [View(16, blur=0.5), View(16, solarise=0.2), View(8, scale=(0.05, 0.3))]
LOWS = {"uint8": 100, "uint16": 40_000, "int16": -20_000, "float32": 30_000}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SSLNB_CACHE", str(tmp_path / "cache"))


def faint(dtype="uint16", channels=5, shape=(16, 16)):
    "Twelve images with 40 levels on a large offset, and the preprocessing that suits them."
    pixels = (LOWS[dtype] + np.random.default_rng(0).integers(41, size=(12, *shape, channels))).astype(dtype)
    if dtype == "uint8":
        return pixels, Preprocessing(16, (120 / 255,) * channels, (10 / 255,) * channels)
    scale = ((LOWS[dtype], LOWS[dtype] + 40),) * channels
    return pixels, Preprocessing(16, (0.5,) * channels, (0.25,) * channels, scale=scale)


def saved(pixels, folder):
    folder.mkdir(exist_ok=True)
    for number, image in enumerate(pixels):
        layout = {"planarconfig": "contig"} if image.shape[2] > 1 else {}
        tifffile.imwrite(folder / f"{number:02}.tif", image.squeeze(), photometric="minisblack", **layout)
    return sslnb.open_images(folder)


def pictures(pixels, folder):
    folder.mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{number:02}.png")
    return sslnb.open_images(folder)


def first_batch(images, views, preprocessing, world=None, **options):
    world = world or World()
    loader = TrainLoader(images, views, Settings(**{"workers": 0} | options), world, preprocessing, passes=9)
    (batch,) = loader.batches(TrainSampler(len(images), len(images), 1, world, shuffle=False))
    return batch


def model_inputs(images, preprocessing, device="cpu"):
    world = World(device=find_device(device).at("bf16"))
    batches = plain_batches(images, [range(len(images))], preprocessing, Reading(workers=0), world)
    ((batch, arrays),) = infer(lambda x: {"x": x}, batches, preprocessing, world.device)
    return batch, arrays["x"]


@pytest.mark.parametrize("device", DEVICES)
@CUTTERS
@pytest.mark.parametrize("dtype", LOWS)
def test_every_level_of_a_faint_signal_reaches_the_model(tmp_path, dtype, options, device):
    pixels, how = faint(dtype)
    images, expected = saved(pixels, tmp_path / "images"), (pixels.transpose(0, 3, 1, 2) - (LOWS[dtype] + 20.0)) / 10
    with torch.autocast(device, torch.bfloat16):
        batch = first_batch(images, [WHOLE], how, World(device=find_device(device)), **options)
    np.testing.assert_allclose(batch.views[0].cpu(), expected, atol=2e-3)
    plain, found = model_inputs(images, replace(how, crop_fraction=1), device)
    assert plain.pixels.dtype == getattr(torch, dtype)
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("channels", [1, 2, 13])
@pytest.mark.parametrize("dtype", LOWS)
def test_resizing_is_torchvisions_to_the_nearest_level(dtype, channels):
    image = faint(dtype, channels, (37, 23))[0][0]
    for shape in [(9, 40), (50, 5), (37, 24)]:
        expected = tv.resize(torch.from_numpy(image.astype(np.float64)).permute(2, 0, 1), shape).permute(1, 2, 0)
        found = resized(image, shape)
        assert found.dtype == dtype and np.abs(found - expected.numpy()).max() < (1.1 if dtype == "uint8" else 0.52)


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 1), ("uint16", 13), ("int16", 1), ("float32", 2)])
def test_the_cache_and_the_budgets_count_the_files_own_bytes(tmp_path, dtype, channels):
    pixels, how = faint(dtype, channels)
    images = saved(pixels, tmp_path / "images")
    source = cached(Decoded(images, 32))
    assert isinstance(source, Cached) and source.get(7).dtype == dtype and np.array_equal(source.get(7), pixels[7])
    assert sslnb.list_cache()[0]["bytes"] == source.estimate_bytes() == pixels.nbytes
    loader = TrainLoader(images, [WHOLE], Settings(), World(), how)
    assert loader.resident.pixels.nbytes == pixels.nbytes <= loader.batch_bytes(12) <= 3 * pixels.nbytes


def test_an_entry_from_before_types_is_not_read(tmp_path):
    pixels = faint("uint8", 3)[0]
    images = pictures(pixels, tmp_path / "images")
    cached(Decoded(images, 32))
    entry = sslnb.list_cache()[0]["path"]
    old = entry.rename(entry.with_name(entry.name.removesuffix("-uint8")))
    record = json.loads((old / "0.json").read_text())
    (old / "0.json").write_text(json.dumps(record | {"shapes": [[16, 16]] * 12}))
    assert np.array_equal(cached(Decoded(images, 32)).get(7), pixels[7]) and len(sslnb.list_cache()) == 2


@CUTTERS
def test_a_bright_spot_survives_and_a_hot_pixel_is_cut_off(tmp_path, options):
    pixels, how = faint("float32", 2)
    pixels[:, 3, 3], pixels[:, 8, 8], pixels[:, 12, 12] = 30_100, 1e9, np.finfo(np.float32).min
    images = saved(pixels, tmp_path / "images")
    for clip, expected in [(how.clip, [2.5, 4]), ((0, 1), [1, 1])]:
        view = first_batch(images, [WHOLE], replace(how, clip=clip), **options).views[0] * 0.25 + 0.5
        assert view[0, 0, [3, 8], [3, 8]].tolist() == pytest.approx(expected, abs=1e-3)
    assert all(view.abs().max() < 50 for view in first_batch(images, VIEWS, how, **options).views)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("channels", "model"), [(5, 5), (1, 1), (1, 3)])
def test_band_changes_follow_their_formula(tmp_path, channels, model, device):
    pixels, how = faint(channels=channels)
    pixels[:, 0, :2] = [[39_990], [40_060]]  # beyond the scale
    if model == 3:
        how = replace(how, mean=(0.4, 0.5, 0.6), std=(0.2, 0.25, 0.3))
    view = replace(WHOLE, flip=0.5, jitter=0.8, grey=0.5, blur=0.5, strengths=(0.4, 0.4, 0.4, 0))
    images, world = saved(pixels, tmp_path / "images"), World(device=find_device(device))
    batch = first_batch(images, [view], how, world)
    changes = draw_changes(batch.draw.uniform(Stream.COLOUR, COLOUR_DRAWS), view)
    drawn = draw_band_changes(batch.draw.uniform(Stream.BANDS, BAND_DRAWS, channels), changes, view)
    assert (drawn.gain == 0).any() == (channels > 1) and drawn.gain.any(1).all()
    mean, std = torch.tensor([how.mean, how.std])[..., None, None]
    for row, found in enumerate(batch.views[0].cpu()):
        x = torch.from_numpy(pixels[row].astype(np.float32) - 40_000).permute(2, 0, 1) / 40
        gain, offset, gamma = (torch.tensor(values[row]).float()[:, None, None] for values in drawn[:3])
        x = tv.hflip(x) if drawn.flip[row] else x
        x = tv.gaussian_blur(x, 13, float(drawn.sigma[row])) if drawn.sigma[row] else x
        x = 0.5 + gain * (x.sign() * x.abs() ** gamma - 0.5**gamma) + 0.25 * offset
        torch.testing.assert_close(found, (x - mean) / std, atol=2e-3, rtol=0)


def test_noise_is_measured_in_each_channels_deviation_and_never_repeats(tmp_path):
    pixels, how = faint()
    images, how = saved(pixels, tmp_path / "images"), replace(how, std=(0.01, 0.1, 0.2, 0.4, 0.8))
    noisy = replace(WHOLE, jitter=1, strengths=(0, 0, 0, 0.2))
    clean, *others = first_batch(images, [WHOLE, noisy, noisy], how).views
    noise = torch.cat([view - clean for view in others])
    assert noise.std((2, 3)).mean(0).tolist() == pytest.approx([0.1] * 5, abs=0.035)
    assert (torch.corrcoef(noise.flatten(1)) - torch.eye(24)).abs().max() < 0.2


@CUTTERS
def test_views_of_bands_do_not_depend_on_ranks_or_workers(tmp_path, options):
    pixels, how = faint(shape=(20, 27))
    images = saved(pixels, tmp_path / "images")
    whole = first_batch(images, VIEWS, how, cache=False, workers=1, start_method="fork", **options)
    shares = [first_batch(images, VIEWS, how, World(rank, 5, machines=("",) * 5), **options) for rank in range(5)]
    for place, view in enumerate(whole.views):
        torch.testing.assert_close(torch.cat([share.views[place] for share in shares]), view, atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_only_declared_colours_are_mixed(tmp_path, dtype):
    pixels, how = faint(dtype, 3)
    other = pixels.copy()
    other[..., 1] = other[:, ::-1, :, 1]
    for photometric, is_mixed in [("minisblack", False), ("rgb", True)]:
        reds = []
        for name, stack in [("a", pixels), ("b", other)]:
            (folder := tmp_path / f"{photometric}-{name}").mkdir()
            for number, image in enumerate(stack):
                tifffile.imwrite(folder / f"{number}.tif", image, photometric=photometric, planarconfig="contig")
            reds.append(first_batch(sslnb.open_images(folder), VIEWS, how).views[0][:, 0])
        assert torch.equal(*reds) != is_mixed


@pytest.mark.parametrize("fit", ["auto", "pad"])
@pytest.mark.parametrize("size", [16, 72], ids=["resident", "cut on the host"])
@pytest.mark.parametrize("coloured", [0, 1], ids=["all grey", "one in colour"])
def test_grey_pictures_stay_one_channel_and_give_what_rgb_gives(tmp_path, coloured, size, fit):
    grey = np.random.default_rng(0).integers(256, size=(12, 30, 41), dtype=np.uint8)
    rgb = grey[..., None].repeat(3, 3)
    rgb[:coloured, ..., 0] = 9
    sets = pictures([*rgb[:coloured], *grey[coloured:]], tmp_path / "grey"), pictures(rgb, tmp_path / "rgb")
    how, views = Preprocessing(size, fit=fit), [View(size, blur=0.5), View(size)]
    found, expected = (first_batch(images, views, how).views for images in sets)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    (batch, found), (same, expected) = (model_inputs(images, how) for images in sets)
    assert batch.pixels.shape[3] == (3 if coloured or fit == "pad" else 1) and np.array_equal(found, expected)
    assert batch.digests.tolist() == [zlib.crc32(each) << 32 | zlib.adler32(each) for each in same.pixels.numpy()]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [32, 80], ids=["resident", "streamed"])
def test_views_of_bands_take_a_gpu_few_operators_and_uploads(tmp_path, size):
    pixels, how = faint(channels=13)
    views = [View(size, blur=0.5)] * 2 + [View(16, scale=(0.05, 0.14), blur=0.5)] * 6
    images, made = saved(pixels, tmp_path / "images"), {}
    for name in ("cpu", "cuda"):
        world = World(device=find_device(name))
        stream = TrainLoader(images, views, Settings(workers=0), world, how).batches(TrainSampler(12, 12, 4, world))
        next(stream)
        with counting() as counts:
            made[name] = next(stream)
    assert 0 < counts.operators.total() <= 200 and 0 < counts.uploads.total() <= 10 and not counts.waits
    torch.testing.assert_close([view.cpu() for view in made["cuda"].views], made["cpu"].views, rtol=0, atol=2e-3)


def test_a_transform_gets_bands_at_full_depth(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations as A

    pixels, how = faint()
    images = saved(pixels, tmp_path / "images").with_scale(how.scale)
    expected = first_batch(images, [WHOLE], how).views[0].flip(3)
    for transform in [
        v2.Compose([v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, scale=True)]),
        v2.Compose([v2.RandomHorizontalFlip(1), v2.Normalize([0.1] * 5, [0.01] * 5)]),
        A.Compose([A.HorizontalFlip(p=1)]),
        A.Compose([A.HorizontalFlip(p=1), A.Normalize([0.1] * 5, [0.01] * 5, max_pixel_value=1)]),
        A.Compose([A.HorizontalFlip(p=1), A.Normalize([0.1] * 5, [0.01] * 5)]),
    ]:
        torch.testing.assert_close(first_batch(images, [WHOLE], how, transform=transform).views[0], expected)
    for transform in [lambda x: x[:3], v2.ToDtype(torch.uint8, scale=True)]:
        with pytest.raises(ValueError, match="it gets floats with 5 channels"):
            first_batch(images, [WHOLE], how, transform=transform)
    with pytest.raises(ValueError, match="floats from 0 to 1"):
        first_batch(images, [WHOLE], how, transform=lambda x: (x - 0.5) / 0.25)


def test_a_model_that_does_not_suit_the_images_is_refused(tmp_path):
    pixels, how = faint()
    images = saved(pixels, tmp_path / "images")
    with pytest.raises(ValueError, match="have 5 channels, but the model takes 3"):
        model_inputs(images, Preprocessing(16))
    with pytest.raises(ValueError, match=r"are uint16, but .* no scale"):
        first_batch(images, [WHOLE], replace(how, scale=None))


def test_strips_that_differ_outside_the_centre_differ_unless_cropped(tmp_path):
    strips = np.random.default_rng(0).integers(256, size=(1, 256, 1600, 3), dtype=np.uint8).repeat(2, 0)
    strips[1, :, :100] = 0
    images = pictures(strips, tmp_path / "strips")
    for fit, differ in [("auto", True), ("squash", True), ("pad", True), ("crop", False)]:
        assert np.array_equal(*model_inputs(images, Preprocessing(32, fit=fit))[1]) != differ


@pytest.mark.parametrize("shape", [(32, 32), (24, 56), (48, 32)])
@pytest.mark.parametrize("found", [(90, 131), (131, 90), (40, 250), (20, 900)])
def test_each_fit_is_timms_or_pillows(found, shape):
    from timm.data import create_transform

    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8)).resize(
        found[::-1]
    )
    how = Preprocessing(shape[0], width=shape[1])
    crop, squash, pad, auto = (
        fitted(np.array(picture), replace(how, fit=fit)) for fit in ("crop", "squash", "pad", "auto")
    )
    timms = create_transform((3, *shape), crop_pct=0.875, normalize=False)(picture).permute(1, 2, 0).numpy()
    assert np.abs(crop - timms.astype(int)).max() <= 2
    assert np.abs(squash - np.array(picture.resize(shape[::-1], Image.Resampling.BILINEAR), int)).max() <= 1
    longer = found[1] / found[0] / (shape[1] / shape[0])
    assert np.array_equal(auto, crop if 0.5 <= longer <= 2 else squash)
    is_image = (pad != [124, 116, 104]).any(2)
    assert is_image.mean() == pytest.approx(min(longer, 1 / longer), abs=0.03) and pad.shape == (*shape, 3)


@pytest.mark.parametrize("min_crop", [0.08, 0.6])
@pytest.mark.parametrize(("fit", "proportions"), [("auto", 6.25), ("squash", 6.25), ("pad", 6.25), ("crop", 1)])
def test_crops_reach_the_ends_of_a_strip_and_have_the_proportions_of_extraction(fit, proportions, min_crop):
    uniform, view = np.random.default_rng(0).random((2000, 1, CROP_DRAWS)), View(32, scale=(min_crop, 1))
    boxes = crop_boxes(uniform, np.tile([256, 1600], (2000, 1)), [view], Preprocessing(32, fit=fit))
    top, left, height, width = boxes[:, 0].T
    assert (left < 100).mean() > 0.05 and (left + width > 1500).mean() > 0.05
    assert (top + height).max() <= 256 and (left + width).max() <= 1600
    assert np.median(width / height) == pytest.approx(proportions, rel=0.07)


@CUTTERS
@pytest.mark.parametrize("fit", ["auto", "squash", "pad"])
@pytest.mark.parametrize("kind", ["picture", "bands"])
def test_a_whole_view_is_what_extraction_shows(tmp_path, kind, fit, options):
    pixels, how = faint("uint8", 3, (12, 110)) if kind == "picture" else faint(shape=(12, 110))
    images = (pictures if kind == "picture" else saved)(pixels, tmp_path / "images")
    how = replace(how, width=40, fit=fit)
    whole, small = first_batch(images, [WHOLE, View(8, blur=1)], how, **options).views
    assert whole.shape[2:] == (16, 40) and small.shape[2:] == (8, 20)
    np.testing.assert_allclose(whole, model_inputs(images, how)[1], atol=0.11)
