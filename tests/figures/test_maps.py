"""Maps put each tile's group where the tile lies, over a picture of the scene."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

import sslnb
from sslnb.figures.maps import group_colours, owner_of_pixels


def scenes(count=2, **options):
    "Tiles of scenes that have four bands and are bright in band 3 on their right."
    scene = np.random.default_rng(0).integers(0, 100, (64, 96, 4), np.uint16)
    scene[:, 64:, 3] += 3900
    Path("scenes").mkdir()
    for number in range(count):
        tifffile.imwrite(
            f"scenes/${number}$.tif", scene, photometric="minisblack", planarconfig="contig", tile=(32, 32)
        )
    return sslnb.open_images("scenes", tile=32, **options)


def clusters_of(tiles, groups):
    about = {"metadata": tiles.metadata, "source": {"reading": tiles.reading}}
    return sslnb.Clusters.in_memory({"assignments": np.asarray(groups, int)}, **about)


def at(axes, x, y):
    "The colour at a pixel of the scene."
    pixels, (_, width, height, _) = axes.images[0].get_array(), axes.images[0].get_extent()
    return np.asarray(pixels[int(y / height * len(pixels)), int(x / width * pixels.shape[1])], float) / 255


def group_at(axes, x, y):
    "The group whose colour is laid over the grey of the scene."
    colour = at(axes, x, y)
    return None if np.ptp(colour) < 0.01 else int(np.corrcoef(colour, group_colours(8))[0, 1:].argmax())


def legend(plot):
    return [text.get_text() for text in plot.legends[0].get_texts()]


def test_a_pixel_shows_the_nearest_tile_that_covers_it():
    random = np.random.default_rng(0)
    windows = np.column_stack([random.uniform(0, 50, (30, 2)), np.full((30, 2), 10)])
    points = np.indices((60, 60))[::-1].reshape(2, -1).T + 0.5
    offsets = points[:, None] - (windows[:, :2] + 5)
    covers, distances = (np.abs(offsets) <= 5).all(2), np.linalg.norm(offsets, axis=2)
    owners, nearest = owner_of_pixels(windows, (60, 60), (60, 60)).ravel(), distances.argmin(1)
    is_covered, is_plain = covers.any(1), covers[np.arange(len(points)), nearest]
    assert np.array_equal(owners >= 0, is_covered) and covers[is_covered, owners[is_covered]].all()
    assert np.array_equal(owners[is_plain], nearest[is_plain])
    assert (owner_of_pixels(np.array([[20_000, 100, 8, 8]]), (40_000, 40_000), (50, 50)) == 0).sum() == 1


def test_clusters_are_painted_where_their_tiles_lie():
    tiles = scenes(4, stride=16)
    clusters = clusters_of(tiles, (tiles["x"] >= 48) + 2 * (tiles["y"] == 32))
    plot = clusters.show_map(bands=3)
    assert [axes.get_title("left") for axes in plot.axes[:4]] == ["$0$.tif", "15 tiles", "$1$.tif", "15 tiles"]
    assert "3 scenes, the first of 4" in plot.get_suptitle() and plot._repr_png_()
    scene, painted = plot.axes[:2]
    assert at(scene, 10, 10).max() < 0.1 and at(scene, 80, 10).min() > 0.9
    assert [group_at(painted, *place) for place in [(54, 38), (58, 38), (54, 42), (95, 63)]] == [0, 1, 2, 3]
    assert legend(plot)[0] == "cluster 0  40.0%"

    part = clusters[(tiles["scene"] == "$2$.tif") & (tiles["x"] == 0)].show_map("$2$.tif")
    assert [group_at(part.axes[1], x, 5) for x in (31, 33, 95)] == [0, None, None] and len(legend(part)) == 2
    assert [axes.get_title("left") for axes in clusters.show_map([-1, "scenes/$1$.tif"]).axes[::2]] == [
        "$3$.tif",
        "$1$.tif",
    ]


def test_predictions_name_their_commonest_classes():
    tiles = scenes(1, stride=8)
    names = [f"$class_{number}" for number in range(100)]
    block = sslnb.Predictions.block(np.eye(100)[np.minimum(np.arange(len(tiles)), 40)])
    plot = sslnb.Predictions.in_memory(block, metadata=tiles.metadata, model_classes=names).show_map()
    assert legend(plot)[-2:] == ["$class_40  11.1%", "and 17 smaller"] and plot._repr_png_()


def test_scenes_that_moved_or_were_arrays():
    tiles = scenes()
    clusters = clusters_of(tiles, tiles["x"] // 32)
    before = clusters.show_map(0).axes[0].images[0].get_array()
    shutil.move("scenes", "elsewhere")
    plot = clusters.show_map(0)
    assert plot.axes[0].texts[0].get_text() == "the scene cannot be read" and group_at(plot.axes[1], 90, 5) == 2
    assert np.array_equal(clusters.show_map(0, images="elsewhere").axes[0].images[0].get_array(), before)

    array = tifffile.imread("elsewhere/$0$.tif")
    tiles = sslnb.open_images(array, tile=32)
    plot = clusters_of(tiles, tiles["x"] // 32)[1:].show_map(images=array)
    assert np.array_equal(plot.axes[0].images[0].get_array(), before)


def test_what_cannot_be_mapped_is_refused():
    tiles = scenes()
    clusters = clusters_of(tiles, tiles["x"])
    with pytest.raises(ValueError, match="a map is made of tiles"):
        clusters_of(sslnb.open_images("scenes"), [0, 1]).show_map()
    with pytest.raises(ValueError, match=r"no scene '1\.tiff'\. Did you mean '\$1\$\.tif'"):
        clusters.show_map("1.tiff")
    with pytest.raises(IndexError, match="from 0 to 1"):
        clusters.show_map(2)
    with pytest.raises(ValueError, match="parts of a file"):
        clusters.save_as_links("links")
