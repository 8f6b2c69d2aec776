"""Results of any channels show a composite on their own scale, in the bands that are asked for."""

from pathlib import Path

import numpy as np
import pytest
import tifffile

import sslnb
from sslnb.data.decoding.decoder import UnreadableImage
from sslnb.figures.summary import data_url

NAMES = ["dapi", "<b>actin", "tubulin", "$x_$", "golgi"]


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    "Twelve images of five named channels, of which the last is a copy of the first, and their pixels."
    folder = tmp_path_factory.mktemp("cells")
    pixels = np.random.default_rng(0).integers(0, 4000, (12, 5, 4, 4), np.uint16).repeat(8, 2).repeat(8, 3)
    pixels[-1] = pixels[0]
    for number, planes in enumerate(pixels):
        tifffile.imwrite(
            folder / f"{number:02}.tif", planes, ome=True, metadata={"axes": "CYX", "Channel": {"Name": NAMES}}
        )
    return folder, pixels.transpose(0, 2, 3, 1)


def trunk(channels=None):
    return sslnb.load_trunk("convnet", weights=None, image_size=16, channels=channels, trunk_args={"widths": [8] * 4})


@pytest.fixture(scope="module")
def features(cells):
    return sslnb.extract_features(trunk(5), cells[0], workers=0)


def stretched(pixels, bands):
    return ((pixels[:, :, bands] / 4095) ** 0.6 * 255).round().astype(np.uint8)


def found_by(explorer):
    explorer.wait()
    return explorer.selection


def first_tile(plot):
    "The colour in the corner of a grid's first picture."
    sheet = np.asarray(plot.axes[0].images[0].get_array())
    return sheet[36, np.flatnonzero((sheet[36] != 255).any(1))[0] + 2]


def test_pictures_are_stretched_composites_of_the_chosen_bands(cells, features):
    pixels = cells[1]
    assert np.array_equal(features.pictures().read(3, 32), stretched(pixels[3], [0, 1, 2]))
    assert np.array_equal(features.pictures(bands=["golgi", 0, 3]).read(3, 32), stretched(pixels[3], [4, 0, 3]))
    assert data_url(stretched(pixels[0], [0, 1, 2])) in features._repr_html_()
    clusters, grey = sslnb.kmeans(features[[3]], 1), stretched(pixels[3], [4] * 3)[0, 0]
    figures = [
        clusters.show(bands="golgi"),
        sslnb.show_neighbours(features, [3], k=2, bands=4),
        sslnb.find_outliers(features[[3, 3]], k=1).show(bands=4),
        sslnb.Predictions.in_memory(sslnb.Predictions.block(np.ones((1, 1))), **clusters.about()).show(bands=4),
    ]
    assert all(np.array_equal(first_tile(plot), grey) for plot in figures)
    with pytest.raises(ValueError, match="Did you mean 'golgi'"):
        clusters.show(bands="golgy")
    with pytest.raises(ValueError, match="more than a picture can show"):
        sslnb.explore(clusters, bands=[0, 1, 2, 3])


def test_picked_bands_and_arrays_are_shown_as_they_were_read(cells):
    pixels = cells[1]
    features = sslnb.extract_features(trunk(2), sslnb.open_images(pixels, channels=[4, 1]), workers=0)
    assert np.array_equal(features[5:].pictures(pixels, bands=0).read(0, 32), stretched(pixels[5], [4] * 3))


def test_an_earlier_result_keeps_its_range():
    tifffile.imwrite("deep.tif", np.full((8, 8), 100, np.uint16))
    about = {"paths": [Path("deep.tif").absolute()], "source": {"value_range": [0, 500]}}
    assert (sslnb.Features.in_memory({"x": np.ones((1, 2))}, **about).pictures().read(0, 8) == 51).all()


def test_the_explorer_shows_other_bands_and_finds_copies(cells, features):
    explorer = sslnb.explore(features, bands="golgi")
    explorer.show([3])
    assert explorer.scene()["header"]["bands"] == {"names": NAMES, "shown": (4,)}
    assert explorer.scene()["tiles"][0]["url"] == data_url(stretched(cells[1][3], [4] * 3))
    cards = explorer.scene()["cards"]
    explorer.bands()
    assert explorer.scene()["tiles"][0]["url"] == data_url(stretched(cells[1][3], [0, 1, 2]))
    assert explorer.scene()["cards"] != cards
    explorer.view("duplicates")
    assert found_by(explorer).rows.tolist() == [0, 11]


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_search_by_a_file_of_the_same_kind(cells, per_channel):
    folder, pixels = cells
    model = trunk(None if per_channel else 2)
    features = sslnb.extract_features(model, folder, data_args={"channels": [3, 1]}, per_channel=per_channel, workers=0)
    explorer = sslnb.explore(features, model=model)
    np.save("query.npy", pixels[4])
    explorer.receive({"do": "_search", "args": ["query.npy"]}, [Path("query.npy").read_bytes()])
    found = found_by(explorer)
    assert found.rows[0] == 4 and found["similarity"][0] > 0.9999
    explorer.search([tifffile.imwrite(f"{band}.tif", pixels[7, :, :, band]) or f"{band}.tif" for band in range(5)])
    assert found_by(explorer).rows[0] == 7
    with pytest.raises(UnreadableImage, match="it has 1 channel, and the other images have 5"):
        explorer.search("0.tif")


def test_tiles_are_explored_searched_and_exported_and_keep_their_edits(cells):
    model, tiles = trunk(5), sslnb.open_images(cells[0] / "03.tif", tile=16)
    explorer = sslnb.explore(sslnb.extract_features(model, tiles, workers=0), model=model)
    explorer.search(tiles.paths[2])
    assert found_by(explorer).rows[0] == 2 and explorer.scene()["tiles"][0]["text"] == "0, 16 in 03.tif"
    explorer.exclude([1])
    kept = sslnb.open_images(explorer.export("kept.csv"))
    assert kept["x"].tolist() == [0, 0, 16] and np.array_equal(kept.pixels(2), cells[1][3, 16:, 16:])
    denser = sslnb.extract_features(model, sslnb.open_images(cells[0], tile=16, stride=8), workers=0)
    assert sslnb.explore(denser).excluded.paths == [tiles.paths[1]]
