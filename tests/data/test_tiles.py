"""Tiles equal slices of the whole scene, however it is stored, and are known by their scenes and their own pixels."""

import multiprocessing
import pickle
import shutil
import tarfile
import tracemalloc
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import sslnb
from sslnb.data import storage
from sslnb.data.contents import Contents
from sslnb.data.decoding.decoder import UnreadableImage, open_raster
from sslnb.data.decoding.pillow import PillowRaster
from sslnb.data.decoding.tiff import TiffRaster
from sslnb.data.decoding.windows import TiffWindows
from sslnb.data.images import read_path
from sslnb.data.sources import open_images, trainable

GREY = {"photometric": "minisblack"}
NO_DATA = {"extratags": [(42113, "s", 0, "0")]}


def noise(*shape, dtype=np.uint16, seed=0):
    return np.random.default_rng(seed).integers(1, 255 if dtype == np.uint8 else 4000, shape).astype(dtype)


def write(name, pixels, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(name, pixels, **options)
    return name


def assert_tiles_of(tiles, scene, size=(32, 48)):
    "Each tile is its window of `scene`, by row and by path, and together they cover it."
    scene, is_covered = np.atleast_3d(scene), np.zeros(scene.shape[:2], bool)
    for row, (x, y) in enumerate(zip(tiles["x"], tiles["y"], strict=True)):
        window = np.s_[y : y + size[0], x : x + size[1]]
        assert tiles.pixels(row).shape[:2] == size and np.array_equal(tiles.pixels(row), scene[window])
        is_covered[window] = True
    assert is_covered.all()
    if Path(tiles.paths[-1]).is_absolute():
        assert np.array_equal(read_path(tiles.paths[-1], None, tiles.reading), tiles.read(-1))
        again = open_images(tiles.table[::-1], axes=tiles.axes)
        assert again.paths == tiles.paths[::-1] and np.array_equal(again.pixels(0), tiles.pixels(-1))
    with tiles.rows.open(0) as tile:
        assert np.array_equal(open_raster(tile.scene.overview(max(scene.shape) // 3)).pixels(), scene[1::3, 1::3])


@pytest.fixture
def settled(monkeypatch):
    "Files get their stamps at once."
    monkeypatch.setattr(storage, "_TICK_NS", 0)


@pytest.fixture
def calls(monkeypatch):
    "Count the calls of a method."

    def count(kind, name):
        found, method = [], getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args, **options: found.append(1) or method(*args, **options))
        return found

    return count


LAYOUTS = {
    "tiles": {"tile": (16, 32), "planarconfig": "contig"},
    "packed tiles": {"tile": (64, 64), "planarconfig": "contig", "compression": "zlib", "predictor": True},
    "one strip": {"planarconfig": "contig", "byteorder": ">"},
    "packed strips": {"planarconfig": "contig", "compression": "lzw", "rowsperstrip": 7, "bigtiff": True},
    "planes": {"planarconfig": "separate", "tile": (32, 32), "compression": "zstd"},
    "pages": {"rowsperstrip": 20, "compression": "zlib"},
    "plain pages": {"byteorder": ">"},
    "OME": {"ome": True, "metadata": {"axes": "CYX"}, "tile": (32, 32)},
    "ImageJ": {"imagej": True, "metadata": {"axes": "CYX"}, "truncate": True},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiffs_are_read_by_window(layout, calls):
    scene, options = noise(75, 123, 5), LAYOUTS[layout]
    write(
        "scene.tif", scene if options.get("planarconfig") == "contig" else scene.transpose(2, 0, 1), **GREY, **options
    )
    whole_reads = calls(TiffRaster, "read")
    tiles = open_images("scene.tif", tile=(32, 48), stride=(20, 48))
    assert len(tiles) == 4 * 3 and tiles.scale == ((0, 4095),) * 5
    assert_tiles_of(tiles, scene)
    picked = open_images("scene.tif", tile=32, channels=[4, 0])
    assert np.array_equal(picked.load(1), scene[:32, 32:64, [4, 0]]) and not whole_reads


@pytest.mark.parametrize("orientation", range(1, 9))
def test_turned_scenes_are_cut_upright(orientation):
    stored, exif = noise(75, 123, 3, dtype=np.uint8), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save("scene.png", exif=exif)
    write("scene.tif", stored, tile=(16, 16), extratags=[(0x0112, "H", 1, orientation)])
    for name in ("scene.png", "scene.tif"):
        assert_tiles_of(open_images(name, tile=(32, 48)), np.array(ImageOps.exif_transpose(Image.open("scene.png"))))


def test_tiffs_that_need_converting():
    picture = noise(75, 123, 3, dtype=np.uint8)
    write("jpeg.tif", picture, tile=(32, 32), compression="jpeg")
    assert_tiles_of(open_images("jpeg.tif", tile=(32, 48)), tifffile.imread("jpeg.tif"))
    for name, image in {
        "palette.tif": Image.fromarray(picture).quantize(),
        "inks.tif": Image.fromarray(picture).convert("CMYK"),
    }.items():
        image.save(name)
        assert_tiles_of(open_images(name, tile=(32, 48)), np.array(image.convert("RGB")))


def test_arrays_in_files_and_in_memory():
    scene = noise(75, 123, 5)
    kinds = {"last": scene, "first": scene.transpose(2, 0, 1).copy(), "fortran": np.asfortranarray(scene).astype(">u2")}
    for name, array in kinds.items():
        Path(name).mkdir()
        np.save(f"{name}/scene.npy", array)
        assert_tiles_of(open_images(name, tile=(32, 48)), scene)
    np.save("stack.npy", np.stack([scene[::-1], scene]))
    stack = open_images("stack.npy", tile=(32, 48))
    assert_tiles_of(stack[stack["scene"] == "1"], scene)
    for source in ("last/scene.npy", scene, scene[None], [scene]):
        assert_tiles_of(open_images(source, tile=(32, 48)), scene)
    assert_tiles_of(open_images(scene[..., 0], tile=(32, 48)), scene[..., 0])


def test_slices_and_files_for_each_channel(calls):
    volume, whole_reads = noise(2, 3, 75, 123), calls(TiffRaster, "read")
    for name, stack in zip(["dapi", "actin"], volume, strict=True):
        write(f"{name}.tif", stack, **GREY, ome=True, metadata={"axes": "ZYX"}, compression="zlib")
    tiles = open_images("dapi.tif", tile=(32, 48))
    assert len(tiles) == 27 and tiles["scene"].nunique() == 3
    assert_tiles_of(tiles[18:], volume[0, 2])
    Path("wells.csv").write_text("dapi,actin\ndapi.tif,actin.tif\n")
    tiles = open_images("wells.csv", image=["dapi", "actin"], tile=(32, 48))
    assert tiles.bands.names == ("dapi", "actin")
    assert_tiles_of(tiles[9:18], np.dstack(volume[:, 1]))
    assert not whole_reads


def test_archives_and_pictures_are_decoded_once_for_all_their_tiles(calls):
    scene = noise(75, 123, 3, dtype=np.uint8)
    Image.fromarray(scene).save("scene.jpg")
    with tarfile.open("a.tar", "w") as tar, zipfile.ZipFile("b.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        tar.add("scene.jpg")
        archive.write(write("scene.tif", scene, tile=(16, 16)))
    assert_tiles_of(open_images("b.zip", tile=(32, 48)), scene)
    for source in ("scene.jpg", "a.tar"):
        decodings = calls(PillowRaster, "read")
        tiles = open_images(source, tile=(32, 48))
        assert not decodings
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(tiles.load, range(len(tiles))))
        assert len(decodings) == 1
        assert_tiles_of(tiles, np.array(Image.open("scene.jpg")))


def test_a_large_scene_is_parsed_once_and_never_held(calls):
    block, side = noise(256, 256, 4), 256 * 40
    sparse = (block if number % 41 == 0 else None for number in range(40 * 40))
    write("large.tif", sparse, shape=(side, side, 4), dtype=block.dtype, tile=(256, 256), photometric="rgb")
    directories = calls(TiffWindows, "__init__")
    tracemalloc.start()
    try:
        tiles = open_images("large.tif", tile=256)
        tiles.summary()
        assert np.array_equal(tiles.pixels(-1), block) and not tiles.pixels(1).any()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50e6 < side * side * block[0, 0].nbytes / 10 and len(directories) <= 2


def test_an_overview_comes_from_the_pyramid():
    scene = noise(128, 128, 3, dtype=np.uint8)
    with tifffile.TiffWriter("slide.tif") as tiff:
        tiff.write(scene, tile=(32, 32), subifds=2)
        for step in (2, 4):
            tiff.write(np.full_like(scene[::step, ::step], step), tile=(32, 32), subfiletype=1)
    with open_images("slide.tif", tile=64).rows.open(3) as tile:
        assert np.array_equal(open_raster(tile).pixels(), scene[64:, 64:])
        assert [open_raster(tile.scene.overview(side)).pixels().max() for side in (20, 50, 100)] == [4, 2, 254]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_tiles(start):
    scene = noise(64, 64)
    tiles = open_images(write("scene.tif", scene, compression="zlib"), tile=32)
    tiles.pixels(0)
    with multiprocessing.get_context(start).Pool(1) as pool:
        assert np.array_equal(pool.apply(sslnb.Images.pixels, (tiles, 3))[..., 0], scene[32:, 32:])


def test_tiles_keep_what_is_known_of_their_scenes():
    for name in ("a", "b"):
        write(f"{name}.tif", noise(64, 96, seed=ord(name)))
    Path("scenes.csv").write_text("path,label,split,x\na.tif,field,train,east\nb.tif,town,test,west\n")
    table = open_images("scenes.csv", "test", tile=64, stride=32).table.drop(columns="path")
    assert table.to_dict("list") == {
        "label": ["town"] * 2,
        "split": ["test"] * 2,
        "x_2": ["west"] * 2,
        "scene": ["b.tif"] * 2,
        "x": [0, 32],
        "y": [0, 0],
    }
    quarters = open_images(open_images("scenes.csv", tile=64, stride=32)[[1]], tile=32)
    assert quarters["x"].tolist() == [32, 64] * 2 and list(quarters.table)[3:] == ["x_2", "scene", "x", "y"]
    assert np.array_equal(quarters.pixels(3)[..., 0], noise(64, 96, seed=ord("a"))[32:, 64:])


def test_small_and_broken_scenes_are_named():
    write("scenes/large.tif", noise(64, 64))
    write("scenes/small.tif", noise(20, 40))
    Path("scenes/torn.tif").touch()
    with pytest.warns(UserWarning) as said:
        tiles = open_images("scenes", tile=32)
    assert "small.tif (40 x 20)" in str(said[0].message) and "torn.tif: the file is empty" in str(said[1].message)
    assert tiles["scene"].value_counts().tolist() == [4, 2, 1] and tiles.pixels(5).shape == (20, 32, 1)
    with pytest.raises(UnreadableImage, match=r"torn\.tif.*empty"):
        tiles.load(6)
    write("scenes/large.tif", noise(40, 40, seed=1))
    assert np.array_equal(tiles.pixels(0)[..., 0], noise(40, 40, seed=1)[:32, :32])
    with pytest.raises(UnreadableImage, match="outside its scene, which is 40 x 40"):
        tiles.load(3)


@pytest.mark.parametrize("options", [{}, {"tile": (16, 16), "compression": "zlib"}, {"compression": "lzw"}])
def test_tiles_of_nothing_but_no_data_are_counted_and_left_out(options, calls):
    scene = noise(64, 96)
    scene[:, :64] = 0
    scene[63, 40] = 7
    write("scene.tif", scene, **NO_DATA, **options)
    for _ in range(2):
        reads = calls(TiffWindows, "read")
        with pytest.warns(UserWarning, match="Left out: 3 tiles with no data"):
            tiles = open_images("scene.tif", tile=32)
        assert tiles.table[["x", "y"]].to_numpy().tolist() == [[64, 0], [32, 32], [64, 32]]
    assert not reads
    assert len(open_images(write("zeros.tif", scene, **options), tile=32)) == 6
    with pytest.warns(UserWarning, match="Left out: 3 tiles"):
        open_images(np.where(scene, scene, np.nan), tile=32)
    with pytest.raises(ValueError, match="nothing but no-data"):
        open_images(write("empty.tif", 0 * scene, **NO_DATA), tile=32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": 0}, "not a size"),
        ({"tile": True}, "not a size"),
        ({"tile": 32.5}, "not a size"),
        ({"tile": (1, 2, 3)}, "not a size"),
        ({"tile": 32, "stride": -1}, "stride=-1"),
        ({"stride": 32}, "Give their size too"),
        ({"tile": 8, "stride": 1}, "the limit is 10,000,000"),
    ],
)
def test_bad_sizes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        open_images(write("scene.tif", None, shape=(4000, 4000), dtype=np.uint8), **options)


def test_a_tile_is_known_by_its_own_pixels(settled, calls):
    scene = noise(64, 64)
    tiles = open_images(write("scene.tif", scene), tile=32)
    before, others = Contents(tiles.rows), [open_images("scene.tif", tile=32, stride=16), open_images("scene.tif")]
    assert len({*before.read()}) == len({*before.stamps}) == 4
    assert (
        len({each.fingerprint for each in (tiles, *others)}) == len({each.cache_key for each in (tiles, *others)}) == 3
    )
    assert Contents(others[0].rows).digests.astype(bool).sum() == 4
    assert pickle.loads(pickle.dumps(tiles)).cache_key == open_images("scene.tif", tile=32).cache_key
    scene[0, 0] += 1
    write("scene.tif", scene, tile=(16, 16), compression="zlib")
    after = Contents(open_images("scene.tif", tile=32).rows)
    assert not after.digests.any() and (after.read() == before.digests).tolist() == [False, True, True, True]


def test_tiles_of_a_held_out_scene_or_its_copy_are_not_trained_on(calls):
    for number, name in enumerate(["train/own.tif", "train/copy.tif", "test/scene.tif"]):
        write(f"data/{name}", noise(64, 64, seed=min(number, 1)))
    cut_later = open_images(open_images("data"), tile=16)
    for tiles in (open_images("data", tile=32), open_images("data", "all", tile=32), cut_later):
        reads = calls(TiffWindows, "read")
        assert set(trainable(tiles)["scene"]) == {"train/own.tif"} and not reads

    held_out = open_images("data/test", tile=32)[[0]].with_columns({"split": "val"})
    assert len(trainable(open_images("data/train/*.tif", tile=16).kept_from(held_out))) == 32 - 4
    assert trainable(open_images("data/train").kept_from(held_out)).names == ["own.tif"]


@pytest.mark.parametrize(("scenes", "stride"), [(1, 16), (1, 8), (2, 8), (10, 8)])
def test_hold_out_shares_no_pixel(scenes, stride):
    tiles = open_images(noise(scenes, 200, 312, dtype=np.uint8), tile=16, stride=stride)
    features = sslnb.Features.in_memory({"x": np.zeros((len(tiles), 1))}, metadata=tiles.metadata)
    for whole in (features, tiles):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            train, held_out = whole.hold_out(0.2)
        seen = np.zeros((2, scenes, 200, 312), bool)
        for side, part in enumerate([train, held_out]):
            for scene, x, y in part.table[["scene", "x", "y"]].itertuples(index=False):
                seen[side, int(scene), y : y + 16, x : x + 16] = True
        assert not seen.all(0).any() and 0.15 < len(held_out) / len(tiles) < 0.25 and len(train) > 0.65 * len(tiles)
        lost = len(tiles) - len(train) - len(held_out)
        assert bool(lost) == bool(said) == (scenes < 10 and stride < 16) and all(
            str(lost) in str(each.message) for each in said
        )
    assert trainable(train) is train


def test_extracted_tiles_are_reused_and_follow_a_move(settled, calls):
    write("project/scenes/a.tif", noise(64, 96, 3, dtype=np.uint8))
    trunk = sslnb.load_trunk("convnet", weights=None, image_size=16, trunk_args={"widths": [4] * 4})
    options = {"out": "project/features", "workers": 0}
    first = sslnb.extract_features(trunk, "project/scenes", data_args={"tile": 32}, **options)
    reads = calls(TiffWindows, "read")
    tiles = open_images("project/scenes", tile=32)
    again = sslnb.extract_features(trunk, tiles, **options)
    assert np.array_equal(again.array, first.array) and len(reads) <= len(tiles)  # the check that they are readable
    shutil.move("project", "moved")
    moved = sslnb.Features("moved/features")
    assert "/moved/" in moved.paths[0] and moved.pictures().read(5, 32).shape == (32, 32, 3)
