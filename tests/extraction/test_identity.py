"""What an extraction takes for the same model and the same images, and what follows those images."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

import sslnb
from sslnb.data import storage


class Counting(nn.Conv2d):
    images = 0

    def __init__(self):
        super().__init__(3, 6, 3)

    def forward(self, x):
        Counting.images += len(x) * torch.is_inference_mode_enabled()
        return super().forward(x).relu()


def extract(data="photos", out=None, model=Counting, **settings):
    Counting.images = 0
    return sslnb.extract_features(model, data, out=out, **{"image_size": 16, "precision": "fp32"} | settings)


@pytest.fixture(autouse=True)
def photos(shapes, in_a_folder_of_its_own, monkeypatch):
    monkeypatch.setattr(storage, "_TICK_NS", 0)
    return shutil.copytree(shapes / "val", Path("photos"))


def add_photo(name="photos/down/new.png"):
    Image.new("RGB", (20, 20), "teal").save(name)


def test_only_what_is_new_is_read_and_the_changes_are_said(capsys, monkeypatch):
    extract(out="out")
    add_photo()
    Image.new("RGB", (20, 20), "red").save("photos/down/1.png")
    Path("photos/down/2.png").rename("photos/across/was_down.png")
    Path("photos/down/3.png").unlink()
    sslnb.clear_cache()  # the result remembers its own images
    read, stored = [], storage.Files.stored
    monkeypatch.setattr(storage.Files, "stored", lambda rows, row: read.append(rows.names[row]) or stored(rows, row))
    features = extract(out="out")
    assert Counting.images == 2 and sorted(read) == ["across/was_down.png", "down/1.png", "down/new.png"]
    assert "1 added, 1 changed, 1 renamed or moved, 1 removed" in capsys.readouterr().out
    assert features.table.set_index("path")["label"][str(Path("photos/across/was_down.png").absolute())] == "across"
    read.clear()
    extract(out="out")
    assert "already finished" in capsys.readouterr().out and not read and not list(Path("out").glob("replaced-*"))


def test_losing_many_images_keeps_the_earlier_rows_and_other_images_are_refused(shapes):
    extract(out="out")
    with pytest.raises(FileExistsError, match="they are of photos, and most of those images are not among these"):
        extract(shapes / "train", "out")
    shutil.rmtree("photos/down")
    assert len(extract(out="out")) == 12 and len(sslnb.Features("out/replaced-1")) == 24


def test_the_same_images_in_an_archive_or_a_longer_array_keep_their_rows():
    first = np.array(extract(out="out").array)
    with tarfile.open("photos.tar", "w") as tar:
        tar.add("photos", ".")
    assert np.array_equal(extract("photos.tar", "out").array, first) and Counting.images == 0
    pixels = np.random.default_rng(0).integers(256, size=(9, 8, 8, 3), dtype=np.uint8)
    extract(pixels[:6], "array")
    grown = extract(pixels[::-1], "array")
    assert Counting.images == 3 and np.allclose(grown.array, extract(pixels[::-1]).array, atol=1e-6)


def test_rows_that_went_through_a_transform_are_never_used_again():
    turned = ImageFolder("photos", transforms.RandomVerticalFlip(1))
    extract(out="out")
    for data in (turned, turned, "photos"):
        again = extract(data, "out")
        assert Counting.images == 24 and np.allclose(again.array, extract(data).array, atol=1e-6)


def test_a_repaired_file_gets_its_row_and_a_broken_one_starts_no_job(capsys):
    content = Path("photos/down/1.png").read_bytes()
    Path("photos/down/1.png").write_bytes(content[:60])
    extract(out="out")
    assert len(extract(out="out").skipped) == 1 and "already finished" in capsys.readouterr().out
    Path("photos/down/1.png").write_bytes(content)
    assert not extract(out="out").skipped and Counting.images == 1


def test_labels_and_columns_that_were_saved_with_a_result_follow_their_images():
    features = extract("photos/down", "out")
    names = [Path(path).stem for path in features.paths]
    features.with_columns({"label": [f"kind {name}" for name in names], "was": names}).save("out")
    Path("photos/down/3.png").rename("photos/down/x.png")
    add_photo()
    table = extract("photos/down", "out").table
    table.index = [Path(path).stem for path in table["path"]]
    assert table.loc["x", ["label", "was"]].tolist() == ["kind 3", "3"] and table["label"].isna().sum() == 1


def test_corrections_outlast_a_rerun_and_an_absence_and_the_data_decides_the_rest():
    features = extract(out="out")
    labels, splits = features.table["label"].tolist(), ["val"] * 2 + ["train"] * 22
    labels[0] = "unsure"
    features.with_columns({"label": labels, "split": splits}).save("out")
    Path(features.paths[0]).rename("away.png")
    assert len(extract(out="out")) == 23
    Path("away.png").rename(features.paths[0])
    Path(features.paths[23]).rename("photos/across/z.png")
    table = extract(out="out").table
    assert table["split"].tolist() == splits and table["label"].tolist() == ["unsure"] + ["across"] * 12 + ["down"] * 11


def test_a_model_is_what_it_computes_and_not_how_it_prints(monkeypatch):
    extract(out="out")
    monkeypatch.setattr(nn.Conv2d, "extra_repr", lambda self: "as a later torch might")
    assert len(extract(out="out")) == 24 and Counting.images == 0
    monkeypatch.setattr(Counting, "forward", nn.Conv2d.forward)
    with pytest.raises(FileExistsError, match="the network computes something else"):
        extract(out="out")


def test_a_vit_with_other_heads_is_another_model():
    torch.manual_seed(0)
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_classes": 0}
    two, three = (timm.models.VisionTransformer(num_heads=heads, **shape) for heads in (2, 3))
    three.load_state_dict(two.state_dict())
    features = extract(out="out", model=two)
    with pytest.raises(FileExistsError, match="computes something else"):
        extract(out="out", model=three)
    with pytest.raises(ValueError, match="computes something else"):
        sslnb.knn(features, extract(model=three))


@pytest.mark.parametrize(
    ("other", "named"),
    [({"seed": 1}, "trunk.weights"), ({"image_size": 20}, "size is 16 against 20"), ({"std": 1}, "std")],
)
def test_features_of_two_models_are_never_compared(shapes, other, named):
    train, test = extract(shapes / "train"), extract(**other)
    for compare in (sslnb.knn, sslnb.linear_probe, sslnb.low_shot, sslnb.find_leaks):
        with pytest.raises(ValueError, match=f"cannot be compared.*{named}"):
            compare(train, test)
    for call in (
        lambda: sslnb.retrieval(train, test),
        lambda: sslnb.assign_clusters(sslnb.kmeans(train, 2), test),
        lambda: sslnb.nearest_images(train, test[:1]),
    ):
        with pytest.raises(ValueError, match="cannot be compared"):
            call()
    assert sslnb.knn(train, sslnb.Features.from_arrays(test.array, test.labels, classes=test.classes)).top1 >= 0


def test_features_on_two_scales_are_never_compared():
    pixels = np.random.default_rng(0).integers(2000, size=(8, 8, 8), dtype=np.uint16)
    dim, bright = (extract(each).with_columns({"label": [0, 1] * 4}) for each in (pixels, pixels * 2))
    with pytest.raises(ValueError, match=r"different scales.*with_scale"):
        sslnb.knn(dim, bright)
    alike = sslnb.open_images(pixels * 2).with_scale(dim.source["preprocessing"]["scale"])
    assert sslnb.knn(dim, extract(alike).with_columns({"label": [0, 1] * 4})).protocol["test_images"] == 8


def test_k_follows_the_set():
    random = np.random.default_rng(0)
    for count, classes, k in [(200, 5, 14), (200, 50, 4), (41_000, 10, 200)]:
        train = sslnb.Features.from_arrays(random.normal(size=(count, 4)), np.arange(count) % classes)
        assert sslnb.knn(train, sslnb.Features.from_arrays(np.eye(4), [0, 1, 2, 3])).protocol["k"] == k


def test_a_moved_project_finds_its_images_features_and_edits(monkeypatch, tmp_path):
    sslnb.explore(sslnb.kmeans(extract(out="runs/features"), 2, out="runs/clusters")).exclude([3])
    for carry in (shutil.copytree, shutil.move):
        monkeypatch.chdir(carry(Path.cwd(), tmp_path / carry.__name__))
        clusters = sslnb.Clusters("runs/clusters")
        assert clusters.features.path == Path("runs/features").absolute()
        assert sslnb.explore(clusters).excluded.paths == [sslnb.open_images("photos").paths[3]]


def test_a_result_that_moved_alone_does_not_take_other_images_of_the_same_names(shapes):
    before = list(extract(out="out").paths)
    shutil.copytree(shapes / "train", "other/photos")
    assert sslnb.Features(shutil.move("out", "other/out")).paths == before


@pytest.mark.parametrize("knows_contents", [True, False])
def test_the_new_place_of_the_images_is_remembered(knows_contents):
    features = extract()
    if not knows_contents:
        features = sslnb.Features.from_arrays(features.array, paths=features.paths)
    sslnb.explore(features.save("out")).exclude([5])
    for place in ("elsewhere", "again"):
        Path("photos" if place == "elsewhere" else "elsewhere").rename(place)
        expected = [sslnb.open_images(place).paths[5]]
        assert sslnb.explore("out", images=place).excluded.paths == expected == sslnb.explore("out").excluded.paths


def test_excluding_a_leak_from_one_split_leaves_it_in_the_other(shapes):
    shutil.copytree(shapes, "both")
    shutil.copy("both/val/down/0.png", "both/train/down/leak.png")
    train, val = extract("both/train"), extract("both", split="val")
    leak = [path.endswith("leak.png") for path in train.paths].index(True)
    sslnb.explore(train).exclude([leak])
    assert not len(sslnb.explore(val).excluded) and sslnb.explore(train).excluded.rows.tolist() == [leak]


def test_edits_reach_other_results_unless_they_are_given_a_folder():
    features = extract(out="out")
    sslnb.explore(features, edits="apart").exclude([1])
    sslnb.explore(features).exclude([2])
    bare = sslnb.Features.from_arrays(np.eye(24)[::-1], paths=features.paths[::-1])
    assert sslnb.explore(bare).excluded.paths == features.paths[[2]]
    assert sslnb.explore(features, edits="apart").excluded.rows.tolist() == [1]


def test_names_reach_assigned_images_and_a_part_is_clustered_anew(shapes):
    features = extract(out="out")
    clusters = sslnb.kmeans(features, 3, out="clusters")
    sslnb.explore(clusters).rename(1, "stripes")
    assert sslnb.explore(sslnb.assign_clusters(clusters, extract(shapes / "train"))).names == {1: "stripes"}
    for other in (sslnb.kmeans(features[:20], 3), sslnb.kmeans(extract(shapes / "train"), 3)):
        assert not np.array_equal(other.centroids, clusters.centroids) and not sslnb.explore(other).names
    add_photo()
    grown = sslnb.kmeans(extract(out="out"), 3, out="clusters")
    assert np.array_equal(grown.centroids, clusters.centroids) and not Path("clusters/replaced-1").exists()
    assert not np.array_equal(sslnb.kmeans("out", 3, seed=1).centroids, clusters.centroids)


def test_named_clusters_are_kept_only_for_the_images_that_they_are_of(shapes):
    everything = extract(shapes, split="all")
    named = sslnb.kmeans(everything, 3, out="clusters")
    sslnb.explore(named).rename(0, "mine")
    for other, out in [(extract(shapes), None), (extract(np.random.default_rng(0).random((9, 8, 8, 3))), "clusters")]:
        assert not np.array_equal(sslnb.kmeans(other, 3, out=out).centroids, named.centroids)


def test_names_of_a_part_outlast_new_images():
    def cluster():
        features = extract(out="out")
        return sslnb.explore(sslnb.kmeans(features[features.table["label"] == "down"], 2, out="clusters"))

    cluster().rename(0, "mine")
    add_photo()
    assert cluster().names == {0: "mine"} and not sslnb.explore("out").names


def test_clusters_are_explored_with_the_images_that_remain():
    sslnb.explore(sslnb.kmeans(extract(out="out"), 2, out="clusters")).rename(1, "mine")
    Path("photos/down/3.png").unlink()
    features = extract(out="out")
    for explorer in (sslnb.explore("clusters"), sslnb.explore("clusters", features="out")):
        assert explorer.names == {1: "mine"} and np.array_equal(explorer.analyses.array, features.array)


def test_an_exclusion_follows_its_image_into_another_split_and_spares_a_copy_outside_its_part(shapes):
    shutil.copytree(shapes, "both")
    shutil.copy("both/train/across/0.png", "both/train/down/twin.png")
    features = extract("both", split="all")
    names = [path.rpartition("both/")[2] for path in features.paths]
    sslnb.explore(features).exclude([names.index("train/across/1.png")])
    sslnb.explore(features[[names.index("train/down/twin.png"), 5]]).exclude([0])
    Path("both/train/across/1.png").rename("both/val/across/moved.png")
    add_photo("both/train/across/1.png")
    excluded = sslnb.explore(extract("both", split="all")).excluded.paths
    assert [Path(path).name for path in excluded] == ["twin.png", "moved.png"]


def test_a_result_that_does_not_say_where_it_was_finds_its_project(tmp_path):
    manifest = extract(out="runs/out").path / "result.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"folder": None}))
    moved = Path(shutil.move(Path.cwd(), tmp_path / "moved"))
    assert sslnb.Features(moved / "runs/out").paths == sslnb.open_images(moved / "photos").paths
