"""The extractors against plain loops and timm's pipeline, on several ranks, and after kills."""

import csv
import os
import shutil
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from processes import started
from torch import nn
from torchvision.transforms import v2

import sslnb
from sslnb.extraction import target
from sslnb.runtime.locks import BusyError, claim

EXACT = {"precision": "fp32", "device": "cpu"}


class Watched(nn.Module):
    "Notes each batch of real images in the file $SEEN, and sends itself $SIGNAL at the fourth."

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.Dropout(0.5)

    def forward(self, x):
        if torch.is_inference_mode_enabled() and "SEEN" in os.environ:
            with Path(os.environ["SEEN"]).open("a") as file:
                print(len(x), file=file)
            if "SIGNAL" in os.environ and len(seen()) == 4:
                signal.raise_signal(signal.Signals[os.environ["SIGNAL"]])
        return self.drop(self.norm(self.conv(x)))


def seen():
    return list(map(int, Path(os.environ["SEEN"]).read_text().split()))


def watched(data, **settings):
    return sslnb.extract_features(Watched, data, image_size=16, **EXACT | settings)


@pytest.fixture(autouse=True)
def counted(tmp_path, monkeypatch):
    (tmp_path / "seen").touch()
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))


@pytest.fixture
def own(shapes, tmp_path):
    "24 images that a test may change."
    return shutil.copytree(shapes / "val", tmp_path / "images")


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory):
    small = {
        "preset": "quick",
        "trunk_args": {"widths": [8, 16], "strides": [2, 2], "neck": []},
        "image_size": 16,
        **EXACT,
    }
    return {
        method: sslnb.train(
            shapes, method=method, steps=steps, batch_size=24, out=tmp_path_factory.mktemp(method), **small
        )
        for method, steps in [("supervised", 40), ("swav", 6)]
    }


def prepared(paths, trunk):
    "The images by torchvision's usual recipe."
    how = trunk.preprocessing
    steps = [v2.Resize(how.size), v2.CenterCrop(how.size), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps, v2.Normalize(how.mean, how.std)])
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])


def assert_same(found, expected):
    assert found.paths == expected.paths and np.array_equal(found.labels, expected.labels)
    np.testing.assert_allclose(found.array, expected.array, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_small_patch16_224.dino"])
def test_features_match_timm(name, tmp_path):
    import timm

    try:
        model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    except OSError:
        pytest.skip("the weights cannot be downloaded")
    photos = sslnb.open_images(sslnb.sample_folder("photos"), limit=4)
    for row, size in enumerate([(3011, 2003), (333, 500), (150, 2900), (120, 97)]):
        Image.fromarray(photos.read(row)).resize(size).save(tmp_path / f"{row}.jpg")
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    with torch.no_grad():
        expected = model(torch.stack([transform(Image.open(file)) for file in sorted(tmp_path.glob("*.jpg"))]))
    for precision, least in [("fp32", 0.9999), ("auto", 0.995)]:
        found = sslnb.extract_features(name, tmp_path, precision=precision, device="cpu", fit="crop").array
        assert torch.cosine_similarity(torch.tensor(found), expected).min() >= least


def test_layers_and_heads_match_a_plain_forward_pass(runs, shapes):
    layers = ["heads", "block2:none", "block1:avg2x2", "heads", "flatten"]
    features, model = sslnb.extract_features(runs["swav"], shapes, layers, **EXACT), sslnb.load_model(runs["swav"])
    assert features.layers == layers[:3] + layers[4:] and len(features) == 72
    x, net = prepared(features.paths, model.trunk), model.trunk.net
    with torch.no_grad():
        grid = nn.AdaptiveAvgPool2d(2)(net.block1(x)).flatten(1)
        expected = [model.project(model.trunk(x)), net(x), grid, net(x).mean((2, 3))]
    for layer, values in zip(features.layers, expected, strict=True):
        np.testing.assert_allclose(features[layer], values, atol=0.02)  # Pillow's resizing is off by a level at most


def test_batch_size_and_workers_change_nothing_and_the_callers_module_is_left_alone(shapes):
    module = Watched()
    before, random = {name: value.clone() for name, value in module.state_dict().items()}, torch.get_rng_state()
    one, other = (
        sslnb.extract_features(module, shapes, image_size=16, batch_size=size, workers=workers, **EXACT)
        for size, workers in [(1, 0), (50, 1)]
    )
    assert_same(one, other)
    assert module.training and module.conv.weight.is_contiguous() and torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_without_out_nothing_is_left(shapes, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "empty"))
    features = watched(shapes)
    assert features.path is None and not list(Path().iterdir())
    assert_same(features.save("kept"), features)


def test_splits(shapes, tmp_path, capsys):
    assert len(watched(shapes)) == 72 and "training split" in capsys.readouterr().out
    both = watched(shapes, split=["val", "train"], out=tmp_path / "out")
    assert {name: len(found) for name, found in both.items()} == {"val": 24, "train": 72}
    assert_same(sslnb.Features(tmp_path / "out/val"), watched(shapes, split="val"))
    assert list(watched(shapes, split=["val"])) == ["val"]


def test_a_rerun_reuses_only_the_very_same_result(own, tmp_path):
    out = tmp_path / "out"
    first = np.array(watched(own, out=out).array)
    assert np.array_equal(watched(own, out=out, batch_size=3).array, first) and sum(seen()) == 24
    assert not (out / ".parts").exists()
    for change, named in [({"seed": 1}, "trunk.weights"), ({"layers": "conv"}, "layers"), ({"mean": 0.5}, "pre.*mean")]:
        with pytest.raises(FileExistsError, match=f"other features: {named} was"):
            watched(own, out=out, **change)
    assert np.array_equal(sslnb.Features(out).array, first)
    out = tmp_path / "edited"
    Image.new("RGB", (20, 20)).save(own / "across/0.bmp")
    black = np.array(watched(own, out=out).array[0])
    Image.new("RGB", (20, 20), "white").save(own / "across/0.bmp")  # the same name and size
    assert not np.allclose(watched(own, out=out).array[0], black)


def test_unreadable_images_are_named_and_rows_stay_aligned(own, capsys):
    whole = watched(own)
    broken = whole.paths[[0, 4, 5, 6, 7, 23]]
    for path in broken:
        Path(path).write_bytes(Path(path).read_bytes()[:60])
    found, kept = watched(own, batch_size=4), [path not in broken for path in whole.paths]
    assert list(found.skipped) == broken and "skipped: 6" in capsys.readouterr().out
    assert_same(found, sslnb.Features.from_arrays(whole.array[kept], whole.labels[kept], whole.paths[kept]))
    for path in whole.paths[8:20]:
        Path(path).write_bytes(b"")
    with pytest.raises(ValueError, match="mostly unreadable"):
        watched(own)


def test_deep_images_are_scaled_by_the_trunks_range(tmp_path):
    levels = np.random.default_rng(0).integers(100, size=(16, 16), dtype=np.uint16)
    Image.fromarray(levels * 16).save(tmp_path / "deep.png")
    trunk = sslnb.load_trunk(Watched, image_size=16)
    trunk.preprocessing = replace(trunk.preprocessing, scale=[(0, 255 * 16)])
    deep, plain = (sslnb.extract_features(trunk, data, **EXACT) for data in (tmp_path, levels[None].astype(np.uint8)))
    np.testing.assert_allclose(deep.array, plain.array, atol=1e-6)
    with pytest.raises(ValueError, match="with_value_range"):  # all of these would turn black
        sslnb.extract_features(trunk, levels[None].astype(np.float32) / 100)


def test_per_image_files_keep_their_folders_and_are_never_partial_or_stale(own, tmp_path, monkeypatch):
    out, save = tmp_path / "out", np.save

    def full_disk(file, *args, **options):
        if str(file).endswith("down/3.png.npy"):
            raise OSError("No space left on device")
        save(file, *args, **options)

    (own / "across/1.png").write_bytes(b"")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(target.np, "save", full_disk)
        watched(own, out=out, per_image=True)
    assert not (out / "per_image").exists()
    features = watched(own, out=out, per_image=True)
    assert sum(seen()) == len(list((out / "per_image").rglob("*.npy"))) == 23
    for path, row in zip(features.paths, features.array, strict=True):
        assert np.array_equal(np.load(out / f"per_image/flatten/{Path(path).relative_to(own)}.npy"), row)
    (own / "down/3.png").unlink()
    watched(own, out=out)
    assert len(list((out / "per_image").rglob("*.npy"))) == 22
    (out / "per_image/notes.txt").touch()
    (own / "down/4.png").unlink()
    with pytest.raises(FileExistsError, match=r"notes\.txt was not written by sslnb"):
        watched(own, out=out)


def test_an_interrupted_extraction_resumes_and_its_parts_serve_no_other(shapes, tmp_path, monkeypatch):
    for out in ("resumed", "other"):
        (tmp_path / "seen").write_text("")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setenv("SIGNAL", "SIGINT")
            watched(shapes, out=tmp_path / out, batch_size=5)
    with pytest.raises(ValueError, match="no finished"):
        sslnb.Features(tmp_path / "resumed")
    resumed = watched(shapes, out=tmp_path / "resumed", batch_size=7)
    assert sum(seen()) == 72
    assert_same(resumed, watched(shapes))
    assert_same(watched(shapes, out=tmp_path / "other", seed=1), watched(shapes, seed=1))


@pytest.mark.slow
def test_a_killed_extraction_resumes_on_three_ranks(shapes, tmp_path):
    code = "import test_extraction as t, sslnb.extraction.rank as loop; loop._PART_SECONDS = 0; "
    code += f"t.watched({str(shapes)!r}, out='out', batch_size=5, limit=71)"
    with started([sys.executable, "-c", code], tmp_path, SIGNAL="SIGKILL") as job:
        assert job.top.wait(120) == -signal.SIGKILL
    resumed = watched(shapes, out=tmp_path / "out", limit=71, gpus=3, batch_size=12)
    assert sum(seen()[4:]) == 71 - 10  # the third batch was not yet stored, and the fourth never finished
    assert_same(resumed, watched(shapes, limit=71))


@pytest.mark.slow
def test_ranks_of_a_launch_all_get_every_row(shapes):
    def on_each_rank():
        found = [watched(shapes, limit=limit, batch_size=3) for limit in (2, 71)]
        with pytest.raises(ValueError, match="different models or data"):
            watched(shapes, seed=torch.distributed.get_rank())
        return [sslnb.Features.from_arrays(np.array(each.array), each.labels, list(each.paths)) for each in found]

    returned = sslnb.launch(on_each_rank, gpus=3, device="cpu")
    assert sum(seen()) == 2 + 71
    for found in returned:
        assert_same(found[0], watched(shapes, limit=2))
        assert_same(found[1], watched(shapes, limit=71))


@pytest.mark.slow
def test_two_machines(shapes, tmp_path):
    call = (
        f"import test_extraction as t; assert len(t.watched({str(shapes)!r}, out='out', nodes=2, batch_size=8)) == 72"
    )
    with started([sys.executable, "-c", call], tmp_path) as one, started([sys.executable, "-c", call], tmp_path) as two:
        one.succeeds()
        two.succeeds()
    assert sum(seen()) == 72
    assert_same(sslnb.Features(tmp_path / "out"), watched(shapes))


def test_predictions(runs, shapes, tmp_path):
    run, model = runs["supervised"], sslnb.load_model(runs["supervised"])
    found = sslnb.extract_predictions(run, shapes, split="val", **EXACT)
    with torch.no_grad():
        expected = model.head(model.trunk(prepared(found.paths, model.trunk))).softmax(1)
    np.testing.assert_allclose(found.probabilities, expected, atol=0.01)
    assert found.score.top1 == pytest.approx(run.metrics[-1]["top1"]) and found.score.top1 > 0.6
    with found.to_csv(tmp_path / "table.csv").open() as file:
        assert [row["label"] for row in csv.DictReader(file)] == [["across", "down"][i] for i in expected.argmax(1)]
    assert sslnb.extract_predictions(model.train(), shapes, top_k=1).top_classes.shape == (72, 1) and model.training


@pytest.mark.parametrize("is_kept", [False, True])
def test_prototype_clusters_bring_their_features(runs, shapes, tmp_path, is_kept):
    found = sslnb.extract_clusters(runs["swav"], shapes, tmp_path / "out" if is_kept else None, **EXACT)
    found = sslnb.Clusters(tmp_path / "out") if is_kept else found
    heads = sslnb.extract_features(runs["swav"], shapes, "heads", **EXACT)
    assert_same(found.features, heads)
    cosines = nn.functional.normalize(torch.tensor(heads.array)).numpy() @ found.centroids.T
    assert np.array_equal(found.assignments, cosines.argmax(1))
    np.testing.assert_allclose(found.similarities, cosines.max(1), atol=1e-5)
    assert np.array_equal(sslnb.assign_clusters(found, heads).assignments, found.assignments)


def test_mistakes_are_refused_with_the_remedy(runs, own, tmp_path):
    diverged = Watched()
    diverged.conv.bias.data[0] = torch.nan
    for call, message in [
        (lambda: sslnb.extract_predictions(runs["swav"], own), "method='supervised'"),
        (lambda: sslnb.extract_clusters(runs["supervised"], own), "Use kmeans"),
        (lambda: watched(own, layers="heads"), "is not a run"),
        (lambda: watched(own, layers="cnov"), "Did you mean 'conv'"),
        (lambda: watched(own, top_k=2), "no setting 'top_k'"),
        (lambda: watched(own, per_image=True), "Give out"),
        (lambda: watched(own, nodes=2), "Give out"),
        (lambda: watched(own, out=own), "new or empty folder"),
        (lambda: sslnb.extract_features(diverged, own, image_size=16), "NaN or infinity in flatten for .*0.png"),
    ]:
        with pytest.raises((ValueError, FileExistsError, FloatingPointError), match=message):
            call()
    (tmp_path / "out/.parts").mkdir(parents=True)
    with claim(tmp_path / "out", "writer"), pytest.raises(BusyError):
        watched(own, out=tmp_path / "out")


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_gpus_give_the_cpus_results(runs, shapes, ranks):
    def extract_all(**settings):
        features = sslnb.extract_features(runs["swav"], shapes, ["block1:avg2x2", "heads"], batch_size=16, **settings)
        clusters = sslnb.extract_clusters(runs["swav"], shapes, **settings)
        predictions = sslnb.extract_predictions(runs["supervised"], shapes, **settings)
        assert features.paths == clusters.paths == predictions.paths
        return {
            name: np.array(array) for each in (features, clusters, predictions) for name, array in each.arrays.items()
        }

    if ranks == 1:
        found = extract_all(device="cuda", precision="fp32")
    else:
        found = sslnb.launch(lambda: extract_all(device="cuda", precision="fp32"), gpus=ranks)[0]
    torch.testing.assert_close(found, extract_all(**EXACT), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_gpu_extracts_in_reduced_precision(runs, shapes, precision):
    expected = torch.tensor(sslnb.extract_features(runs["swav"], shapes, **EXACT).array)
    found = torch.tensor(sslnb.extract_features(runs["swav"], shapes, device="cuda", precision=precision).array)
    assert torch.cosine_similarity(found, expected).min() > 0.995 and not torch.equal(found, expected)
