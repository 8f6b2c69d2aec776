"""Augmentation against torchvision, the cache, and the loader."""

import os
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gpus import counting
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, default_collate
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

import sslnb
from sslnb.data.devices import OnDevice, Prefetched
from sslnb.data.loading import cache
from sslnb.data.loading.augmentation import COLOUR_DRAWS, draw_changes, plan_recolouring, recolour, uploaded
from sslnb.data.loading.batch import TrainSampler, View
from sslnb.data.loading.cache import Cached, Decoded, cached
from sslnb.data.loading.crops import CROP_DRAWS, crop_boxes, cut, cut_batch
from sslnb.data.loading.loader import TrainLoader
from sslnb.data.preprocessing import Preprocessing
from sslnb.runtime.device import find_device
from sslnb.runtime.ranks import World
from sslnb.settings import Settings

seeded = settings(derandomize=True, deadline=None, max_examples=30, database=None)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
VIEWS = [View(16, blur=0.5), View(16, solarise=0.2), View(8, scale=(0.05, 0.3))]


@pytest.fixture
def folder(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("SSLNB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_CHUNK", 8)
    return shutil.copytree(shapes / "train", tmp_path / "images")


def batches(source, world=None, steps=4, **options):
    images, world = sslnb.open_images(source), world or World()
    loader = TrainLoader(images, VIEWS, Settings(**options), world, passes=9)
    return list(loader.batches(TrainSampler(len(images), 20, steps, world)))


@pytest.mark.parametrize("device", DEVICES)
def test_colour_matches_torchvision_to_a_fiftieth_of_a_grey_level(device):
    rng = np.random.default_rng(0)
    pixels = torch.from_numpy(rng.integers(256, size=(120, 3, 20, 20), dtype=np.uint8))
    pixels[::4] = pixels[::4] // 128 * 255  # pure colours, black and white: the corners of the hue's hexagon
    view = View(20, strengths=(0.8, 0.8, 0.8, 0.5), blur=0.5)
    changes = draw_changes(rng.random((120, COLOUR_DRAWS)), view)
    adjust = [tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue]
    (plan,) = uploaded([plan_recolouring(changes, 2, 20)], find_device(device))
    ours = recolour(pixels.to(device), plan).cpu()
    for mine, x, flip, jitter, factors, order, grey, sigma, _ in zip(ours, pixels / 255, *changes, strict=True):
        x = tv.hflip(x) if flip else x
        for kind in order if jitter else []:
            x = adjust[kind](x, factors[kind])
        x = tv.rgb_to_grayscale(x, 3) if grey else x
        x = tv.gaussian_blur(x, 13, float(sigma)) if sigma else x
        assert (mine - 255 * x).abs().max() < 0.02


def test_changes_are_drawn_as_the_view_says():
    changes = draw_changes(np.random.default_rng(0).random((20_000, COLOUR_DRAWS)), View(8, blur=0.3, solarise=0.1))
    shares = [
        values.mean() for values in (changes.flip, changes.jitter, changes.grey, changes.sigma > 0, changes.solarise)
    ]
    assert shares == pytest.approx([0.5, 0.8, 0.2, 0.3, 0.1], abs=0.015)
    assert [*changes.factors.min(0), *changes.factors.max(0)] == pytest.approx(
        [0.6] * 3 + [-0.1] + [1.4] * 3 + [0.1], abs=0.01
    )
    assert len(np.unique(changes.order, axis=0)) == 24


@seeded
@given(st.integers(1, 90), st.integers(1, 90), st.integers(4, 40), st.integers(0, 1000))
def test_any_crop_is_inside_its_image_and_matches_torchvision(height, width, size, seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
    box = crop_boxes(rng.random((1, 1, CROP_DRAWS)), np.array([[height, width]]), [View(size)], Preprocessing(size))[
        0, 0
    ].tolist()
    assert 0 <= box[0] < box[0] + box[2] <= height and 0 <= box[1] < box[1] + box[3] <= width
    planes = torch.from_numpy(image).permute(2, 0, 1).float()
    expected = tv.resized_crop(planes, *box, [size, size], antialias=True)
    assert (torch.from_numpy(cut(image, box, (size, size))).permute(2, 0, 1) - expected).abs().max() < 1.1
    assert (cut_batch(planes[None], torch.tensor([box]), (size, size))[0] - expected).abs().max() < 0.02


def test_shrinking_a_checkerboard_gives_grey():
    board = (np.indices((99, 99)).sum(0) % 2 * 255).astype(np.uint8)[..., None].repeat(3, 2)
    on_device = cut_batch(
        torch.from_numpy(board).permute(2, 0, 1)[None].float(), torch.tensor([[0, 0, 99, 99]]), (11, 11)
    )
    assert np.abs(cut(board, (0, 0, 99, 99), (11, 11)) - 127.5).max() < 3 and (on_device - 127.5).abs().max() < 3


@pytest.mark.parametrize("options", [{}, {"collate": default_collate}], ids=["resident", "cut on the host"])
def test_batches_do_not_depend_on_ranks_or_the_cache(folder, options):
    (folder / "down/3.png").write_bytes(b"not a picture")
    whole = batches(folder, cache=False, **options)
    parts = [batches(folder, World(rank, 3, machines=("",) * 3), **options) for rank in range(3)]
    for batch, *shares in zip(whole, *parts, strict=True):
        assert torch.equal(torch.cat([share.indices for share in shares]), batch.indices)
        assert torch.equal(batch.labels, batch.indices // 36)
        for i, view in enumerate(batch.views):
            torch.testing.assert_close(torch.cat([share.views[i] for share in shares]), view)


def test_views_never_repeat(folder):
    views = [view for batch in batches(folder, steps=9, shuffle=False) for view in torch.cat(batch.views[:2])]
    assert len({view.numpy().tobytes() for view in views}) == len(views) == 360


@pytest.mark.parametrize(
    "start_method",
    ["fork", pytest.param("spawn", marks=pytest.mark.slow), pytest.param("forkserver", marks=pytest.mark.slow)],
)
def test_a_transform_and_a_collate_from_a_cell_reach_the_workers(folder, start_method):
    crop = v2.Compose([v2.RandomResizedCrop(12), v2.ColorJitter(0.5)])
    options = {
        "transform": lambda image: crop(image),
        "collate": lambda samples: default_collate(samples) | {"pid": os.getpid(), "luck": torch.rand(2)},
    }
    here, there = (
        batches(folder, workers=0, **options),
        batches(folder, workers=2, start_method=start_method, **options),
    )
    torch.testing.assert_close([b.views for b in there], [b.views for b in here], rtol=0, atol=0)
    assert all(torch.equal(a.extras["luck"], b.extras["luck"]) for a, b in zip(here, there, strict=True))
    assert len({batch.extras["pid"] for batch in there} - {os.getpid()}) == 2  # the same two, across an epoch's end
    assert there[0].views[0].shape == (20, 3, 12, 12) and not torch.equal(*there[0].views[:2])


def test_albumentations(folder, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations as A

    steps = [A.RandomResizedCrop(size=(12, 12)), A.ColorJitter(p=1)]
    plain, normalised = (batches(folder, transform=A.Compose(each))[0] for each in (steps, [*steps, A.Normalize()]))
    torch.testing.assert_close(normalised.views, plain.views, atol=1.1 / 255, rtol=0)
    assert not torch.equal(*plain.views[:2])


def test_a_transform_without_a_fixed_size_is_refused(folder):
    with pytest.raises(ValueError, match="different sizes"):
        batches(folder, transform=v2.RandomHorizontalFlip())


def contents(source):
    return [None if (pixels := source.get(row)) is None else pixels.tobytes() for row in range(len(source.images))]


def test_the_cache_is_never_stale(folder):
    def check():
        source = cached(Decoded(sslnb.open_images(folder), 16))
        assert isinstance(source, Cached) and contents(source) == contents(Decoded(sslnb.open_images(folder), 16))

    target = folder / "down/a.bmp"
    Image.new("RGB", (20, 20), "red").save(target)
    check()
    before = target.stat()
    Image.new("RGB", (20, 20), "blue").save(target)  # the same size and, as after `cp -p`, the same date
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))
    check()
    target.unlink()
    check()
    assert len(sslnb.list_cache()) == 3 and sslnb.clear_cache() > 0 and not sslnb.list_cache()


def test_builders_share_the_work_and_pick_up_after_a_killed_one(folder, monkeypatch):
    images, decoded, read = sslnb.open_images(folder), [], Decoded.read

    def die_halfway(done):
        if done > 0.5:
            raise SystemExit

    with pytest.raises(SystemExit):
        cached(Decoded(images, 16), on_progress=die_halfway)
    (sslnb.list_cache()[0]["path"] / "7.u8").write_bytes(b"pixels without their record")
    monkeypatch.setattr(Decoded, "estimate_bytes", lambda self: 1)
    monkeypatch.setattr(Decoded, "read", lambda self, row: decoded.append(row) or read(self, row))
    builders = [threading.Thread(target=cached, args=[Decoded(images, 16)]) for _ in range(3)]
    [builder.start() for builder in builders], [builder.join() for builder in builders]
    from_cache = contents(cached(Decoded(images, 16)))
    assert sorted(decoded) == list(range(40, 72)) and from_cache == contents(Decoded(images, 16))


def test_the_cache_makes_room_or_streams(folder, monkeypatch):
    images = sslnb.open_images(folder)
    cached(Decoded(images, 16))
    size = sslnb.list_cache()[0]["bytes"]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1.5 * size))
    assert type(cached(Decoded(images, 30))) is Decoded and [entry["side"] for entry in sslnb.list_cache()] == [16]
    assert isinstance(cached(Decoded(images, 15)), Cached) and [entry["side"] for entry in sslnb.list_cache()] == [15]


def test_an_unusable_cache_folder_means_streaming(folder, monkeypatch, caplog):
    monkeypatch.setenv("SSLNB_CACHE", str(folder / "down/0.png"))
    assert len(batches(folder)) == 4 and "Streaming" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("wrapper", [OnDevice, Prefetched])
def test_device_wrappers_keep_every_batch_and_its_shape(wrapper, device):
    loader = DataLoader(
        [{"x": (torch.full([1000], n), [torch.tensor(n)]), "name": f"{n}.jpg"} for n in range(7)], batch_size=2
    )
    for found, expected in zip(wrapper(loader, device), loader, strict=True):
        assert found["name"] == expected["name"] and found["x"][1][0].device.type == device
        torch.testing.assert_close(found["x"], expected["x"], check_device=False)


@pytest.mark.parametrize("size", [5, 16, 33])
def test_blur_is_torchvisions_at_any_size_and_is_no_convolution(size):
    "cuDNN would tune a convolution again for each number of images, and without oneDNN it is 22 times slower."
    pixels = torch.from_numpy(np.random.default_rng(0).integers(256, size=(3, 3, size, size), dtype=np.uint8))
    changes = draw_changes(
        np.random.default_rng(0).random((3, COLOUR_DRAWS)), View(size, flip=0, jitter=0, grey=0, blur=1)
    )
    (plan,) = uploaded([plan_recolouring(changes, 2, size)], find_device("cpu"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours = recolour(pixels, plan)
    operators = {event.name for event in profile.events()}
    assert "aten::bmm" in operators and "aten::convolution" not in operators
    for mine, x, sigma in zip(ours, pixels.float(), changes.sigma, strict=True):
        assert (mine - tv.gaussian_blur(x, min(13, 2 * size - 1), float(sigma))).abs().max() < 0.001


@pytest.mark.gpu
@pytest.mark.parametrize("size", [32, 80], ids=["resident", "streamed"])
def test_swavs_views_take_a_gpu_few_operators_and_uploads(folder, size):
    views = [View(size, blur=0.5, solarise=0.2)] * 2 + [View(16, scale=(0.05, 0.14), blur=0.5)] * 6
    images, made = sslnb.open_images(folder), {}
    for name in ("cpu", "cuda"):
        world = World(device=find_device(name))
        loader = TrainLoader(images, views, Settings(workers=0), world)
        assert bool(loader.resident) == (size == 32)
        stream = loader.batches(TrainSampler(len(images), 32, 4, world))
        next(stream)
        with counting() as counts:
            made[name] = next(stream)
    assert 0 < counts.operators.total() <= 300 and 0 < counts.uploads.total() <= 10 and not counts.waits
    assert made["cuda"].views[0].is_cuda
    torch.testing.assert_close([view.cpu() for view in made["cuda"].views], made["cpu"].views, rtol=0, atol=1e-3)


def test_benchmark_data_reports_each_round_and_worker_count(folder):
    options = {"preset": "quick", "batch_size": 8, "rounds": 2, "round_s": 0.05, "device": "cpu"}
    speed = sslnb.benchmark_data(folder, transform=v2.RandomResizedCrop(16), try_workers=[0, 1], **options)
    assert [(trial.workers, len(trial.rounds)) for trial in speed.trials] == [(0, 2), (1, 2)]
    assert speed.ms_per_image == pytest.approx(1000 / speed.images_per_s) and speed.bottleneck in ("data", "model")
    assert speed.bottleneck in repr(speed) and speed.show() is not None
