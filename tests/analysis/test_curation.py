"""Duplicates, leaks, neighbours, outliers and wrong labels, on planted cases."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.neighbors import NearestNeighbors

import sslnb
from sslnb import Features
from sslnb.analysis import chunks
from sslnb.data.sources import sample_folder


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setitem(chunks.BLOCK_BYTES, "cpu", 4000)


def colour_features(paths):
    "A weak model, to which many different images look alike."
    colours = [np.asarray(Image.open(path).convert("RGB").resize((3, 3))).ravel() + 1.0 for path in paths]
    return Features.from_arrays(colours, paths=paths)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    "36 letterboxed pieces of photographs, then a small copy of each of 0, 5 and 20, and a large one of 5."
    folder, pieces = tmp_path_factory.mktemp("planted"), []
    for path in sorted(sample_folder("photos").glob("*.jpg")):
        photo = Image.open(path).convert("RGB").resize((480, 360))
        crops = [photo.crop((x, y, x + 160, y + 120)) for x in (0, 160, 320) for y in (0, 120, 240)]
        pieces += [ImageOps.pad(crop, (160, 160), color="white") for crop in crops]
    copies = [pieces[row].resize((side, side)) for row, side in [(0, 100), (5, 100), (20, 100), (5, 300)]]
    paths = [folder / f"{row}.jpg" for row in range(40)]
    for row, image in enumerate(pieces + copies):
        image.save(paths[row], quality=95 if row < 36 else 60)
    return paths


def test_copies_are_grouped_and_nothing_else(planted):
    found = sslnb.find_duplicates(colour_features(planted))
    assert [group.rows.tolist() for group in found.groups()] == [[5, 37, 39], [0, 36], [20, 38]]
    assert found["similarity"].min() > 0.97
    assert sslnb.find_duplicates(colour_features(planted[:36])).groups() == []


def test_leaks_name_the_training_copy(planted, tmp_path):
    leaks = sslnb.find_leaks(colour_features(planted[:18]), colour_features(planted[18:]))
    with leaks.to_csv(tmp_path / "leaks.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:2] == ["path", "label"]
    assert {Path(row["path"]).stem: Path(row["train_path"]).stem for row in rows} == {"36": "0", "37": "5", "39": "5"}


def test_blank_images_are_copies_only_of_the_same_blank(tmp_path):
    paths = [tmp_path / f"{row}.png" for row in range(3)]
    for path, colour in zip(paths, ["black", "white", "black"], strict=True):
        Image.new("RGB", (40, 30), colour).save(path)
    assert sslnb.find_duplicates(colour_features(paths), threshold=1).rows.tolist() == [0, 2]


def test_without_images_the_error_offers_features():
    points = np.random.default_rng(0).normal(size=(50, 16))[[*range(50), *[3] * 60]]
    for paths in (None, [f"moved/{row}.jpg" for row in range(110)]):
        with pytest.raises(ValueError, match="by='features'"):
            sslnb.find_duplicates(Features.from_arrays(points, paths=paths))
    assert [g.rows.tolist() for g in sslnb.find_duplicates(points, by="features").groups()] == [[3, *range(50, 110)]]


@pytest.fixture(scope="module")
def blobs():
    random = np.random.default_rng(0)
    labels = np.arange(200) % 4
    points = random.normal(size=(4, 24))[labels] + 0.4 * random.normal(size=(200, 24))
    points[[17, 150]] = random.normal(size=(2, 24))
    names = np.array(["a", "b", "c", "d"], object)[labels]
    names[[0, 17, 150]], names[[41, 102]] = None, "d"
    return Features.from_arrays(points, names, [f"/photos/{row}.jpg" for row in range(200)])


def test_nearest_images_by_row_path_or_outside_features(blobs):
    peer = NearestNeighbors(n_neighbors=6, metric="cosine").fit(blobs.array)
    expected = peer.kneighbors(blobs.array[9:10])[1][0].tolist()
    for image in (9, -191, "/photos/9.jpg", Path("/photos/x/../9.jpg")):
        assert sslnb.nearest_images(blobs, image, k=5).rows.tolist() == expected[1:]
    for image in (blobs.array[9], Features.from_arrays(blobs.array[9:10])):
        assert sslnb.nearest_images(blobs, image, k=6).paths == [f"/photos/{row}.jpg" for row in expected]
    with pytest.raises(ValueError, match="not among these images"):
        sslnb.nearest_images(blobs, "other.jpg")


def test_ranking_and_outliers(blobs):
    distances, rows = NearestNeighbors(n_neighbors=1, metric="cosine").fit(blobs.array).kneighbors()
    ranking = sslnb.rank_images(blobs)
    np.testing.assert_allclose(ranking["distance"], np.sort(distances[:, 0])[::-1], atol=1e-5)
    assert np.array_equal(ranking["nearest_row"], rows[ranking.rows, 0])
    assert set(sslnb.find_outliers(blobs, 2).rows) == {17, 150}


def test_wrong_labels_are_found_among_unlabelled_rows(blobs):
    found = sslnb.find_wrong_labels(blobs)
    assert dict(zip(found.rows, found["suggested"], strict=True)) == {41: "b", 102: "c"}
    assert repr(found[:0]).startswith("doubtful labels: 0 images")
