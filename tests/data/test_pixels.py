"Scientific images, written by tifffile, pydicom and NumPy, against the values that went in."

import io
import json
import pickle
import shutil
import sys
import tarfile
import zipfile
from functools import partial

import imagecodecs
import numpy as np
import pandas as pd
import pillow_heif
import pydicom
import pytest
import tifffile
import torch
from PIL import Image, PngImagePlugin

from sslnb import extract_features
from sslnb.data.contents import Contents
from sslnb.data.decoding.decoder import UnreadableImage
from sslnb.data.images import read_path
from sslnb.data.sources import open_apart, open_images, trainable
from sslnb.data.sources.arguments import SourceArgs

GDAL_METADATA, GDAL_NO_DATA = 42112, 42113


def noise(*shape, top=4000, dtype=np.uint16, seed=0):
    return np.random.default_rng(seed).integers(0, top, shape).astype(dtype)


def last(planes):
    return np.moveaxis(planes, 0, -1)


@pytest.fixture
def save(tmp_path):
    "Write a TIFF or a .npy file below `tmp_path`."

    def save(name, array, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, array) if path.suffix == ".npy" else tifffile.imwrite(path, array, **options)
        return path

    return save


def is_shown_again(images):
    reading, sent = json.loads(json.dumps(images.reading)), pickle.loads(pickle.dumps(images))
    return all(np.array_equal(read_path(path, 8, reading), sent.read(row, 8)) for row, path in enumerate(images.paths))


LAYOUTS = {
    "interleaved": lambda x: (last(x), {"planarconfig": "contig", "photometric": "minisblack", "metadata": None}),
    "planar": lambda x: (x, {"planarconfig": "separate", "photometric": "minisblack", "metadata": None}),
    "pages": lambda x: (x, {"metadata": None}),
    "array": lambda x: (x, {}),
    "array with channels last": lambda x: (last(x), {}),
    "ome": lambda x: (x, {"ome": True, "metadata": {"axes": "CYX"}}),
    "imagej": lambda x: (x, {"imagej": True, "metadata": {"axes": "CYX"}}),
    "lzw, big-endian": lambda x: (x, {"compression": "lzw", "byteorder": ">"}),
    "tiled zstd": lambda x: (x, {"compression": "zstd", "tile": (16, 16), "bigtiff": True}),
}


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_tiff_layout_keeps_its_values(save, layout, dtype):
    planes = noise(13, 24, 40, top=250, dtype=dtype)
    array, options = LAYOUTS[layout](planes)
    images = open_images(save("a.tif", array, **options))
    assert (len(images), images.channels, images.bands.dtype) == (1, 13, dtype) and is_shown_again(images)
    for pixels in (images.pixels(0), images.load(0), images.load_with_digest(0)[0]):
        assert np.array_equal(pixels, last(planes)) and pixels.dtype == dtype
        assert pixels.flags.writeable and pixels.flags.c_contiguous


@pytest.mark.parametrize("dtype", ["float64", "float16", "int32", "uint32"])
def test_other_types_are_float32_for_models(save, dtype):
    images = open_images(save("a.tif", planes := noise(5, 24, 20, top=2000, dtype=dtype)))
    assert images.pixels(0).dtype == dtype and images.load(0).dtype == "float32"
    assert np.array_equal(images.load(0), last(planes))


def test_shrinking_keeps_the_depth():
    planes = 30_000 + noise(1, 5, 64, 96, top=40)
    expected = torch.nn.functional.interpolate(torch.tensor(planes / 1), (16, 24), mode="bilinear", antialias=True)
    assert np.abs(open_images(planes).load(0, 16) - last(expected[0].numpy())).max() < 0.51


def test_pyramids_and_thumbnails_are_not_pages(tmp_path):
    planes = noise(2, 64, 64)
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(noise(16, 16, 3, top=255, dtype=np.uint8))
        for plane in planes:
            file.write(plane)
    with tifffile.TiffWriter(tmp_path / "b.ome.tif") as file:
        file.write(planes, subifds=1, metadata={"axes": "CYX"})
        file.write(planes[:, ::2, ::2], subfiletype=1)
    with tifffile.TiffWriter(tmp_path / "c.tif") as file:
        file.write(last(planes), planarconfig="contig", metadata=None)
        file.write(last(planes)[::2, ::2], planarconfig="contig", metadata=None, subfiletype=1)
    images = open_images(tmp_path)
    assert len(images) == 3 and all(np.array_equal(images.pixels(row), last(planes)) for row in range(3))
    tifffile.imwrite(tmp_path / "a.tif", noise(60, 50), append=True)
    with pytest.raises(UnreadableImage, match="images of different kinds"):
        images.pixels(0)


def test_palettes_and_white_is_zero(save):
    grey, colours = noise(8, 9, top=256, dtype=np.uint8), noise(3, 256, top=256) * 257
    for path in (save("p.tif", grey, colormap=colours), save("w.tif", grey, photometric="miniswhite")):
        assert np.array_equal(open_images(path).read(0), np.array(Image.open(path).convert("RGB")))
    deep = open_images(save("deep.tif", grey * np.uint16(257), photometric="miniswhite"))
    assert np.array_equal(deep.pixels(0)[:, :, 0], grey * np.uint16(257))
    assert np.array_equal(deep.read(0)[:, :, 0], 255 - grey)
    mask = open_images(save("mask.tif", grey > 100))
    assert np.array_equal(mask.read(0), np.array(Image.open(mask.paths[0]).convert("RGB")))


def test_gdal_names_colours_and_no_data(save):
    bands = {"B2": "blue", "B3": "green", "B4": "red", "NIR": "undefined"}
    items = "".join(
        f'<Item name="DESCRIPTION" sample="{n}" role="description">{name}</Item>'
        f'<Item name="COLORINTERP" sample="{n}" role="colorinterp">{colour}</Item>'
        for n, (name, colour) in enumerate(bands.items())
    )
    pixels = (noise(40, 40, 4, top=1000) * [1, 2, 4, 16]).astype(np.int16)
    pixels[:20] = -32768
    tags = [(GDAL_METADATA, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>"), (GDAL_NO_DATA, "s", 0, "-32768")]
    images = open_images(save("a.tif", pixels, photometric="minisblack", planarconfig="contig", extratags=tags))
    assert (images.bands.names, images.bands.rgb) == (tuple(bands), (2, 1, 0))
    assert images.scale == ((0, 4095),) * 3 + ((0, 16383),)
    assert np.array_equal(images.pixels(0), pixels) and not images.load(0)[:20].any()
    assert np.array_equal(images.read(0)[20:], np.round(pixels[20:, :, 2::-1] / 4095 * 255))
    valid = pixels[20:].reshape(-1, 4) / [4095, 4095, 4095, 16383]
    assert np.allclose(images.statistics(), np.column_stack([valid.mean(0), valid.std(0)]), atol=1e-3)
    picked = open_images(images, channels=["nir", "red", 0])
    assert picked.bands.names == ("NIR", "B4", "B2") and np.array_equal(picked.pixels(0), pixels[:, :, [3, 2, 0]])
    assert picked.scale[0] == (0, 16383) and is_shown_again(picked)
    assert np.array_equal(picked.read(0, bands="NIR"), images.read(0, bands=[3, 3, 3]))
    assert picked.fingerprint != images.fingerprint and picked.cache_key != images.cache_key
    assert images.with_channels(range(4)).fingerprint == images.fingerprint
    for wrong, reason in [([4], "from 0 to 3"), (["NIR2"], "Did you mean 'NIR'"), ([], "no band"), ([-1], "from 0")]:
        with pytest.raises(ValueError, match=reason):
            images.with_channels(wrong)


def test_nan_and_infinity_are_filled():
    array = noise(3, 16, 16, 5, dtype=np.float32) + 10_000
    array[0, :8], array[1, 0, 0] = np.nan, np.inf
    images = open_images(array)
    assert min(images.load(0).min(), images.load(1, 8).min()) > 9000 and images.load(1).max() < 15_000
    assert np.isnan(images.pixels(0)).any() and np.isfinite(images.statistics()).all()


def test_a_fourth_band_is_alpha_only_if_it_is_a_mask(save, tmp_path):
    tiles = noise(4, 16, 16, 4, top=230, dtype=np.uint8)
    tiles[0, :, :, 3] = 255  # snow, which the other tiles outvote
    for n, tile in enumerate(tiles):
        save(f"rgbn/{n}.tif", tile)
    for images in (open_images(tmp_path / "rgbn"), open_images(tiles)):
        assert np.array_equal([images.load(row) for row in range(4)], tiles) and "Band 3 is kept" in images.summary()
    cut_out = tiles[1].copy()
    cut_out[:, :, 3] = np.repeat([0, 128, 255, 255], 4)
    Image.fromarray(cut_out).save(tmp_path / "cut.png")
    expected = Image.alpha_composite(Image.new("RGBA", (16, 16), "white"), Image.fromarray(cut_out)).convert("RGB")
    for source in (save("cut.tif", cut_out), tmp_path / "cut.png", cut_out[None]):
        images = open_images(source)
        assert images.bands.is_picture and np.array_equal(images.load(0), expected)
        assert np.array_equal(open_images(source, channels=[3, 0]).load(0), cut_out[:, :, [3, 0]])


@pytest.mark.parametrize(("shape", "is_first"), [((3, 64, 64), 1), ((64, 64, 5), 0), ((13, 20, 30), 1), ((50, 40), 0)])
def test_one_npy_for_each_image(save, tmp_path, shape, is_first):
    arrays, root = noise(4, *shape), tmp_path / "tiles"
    paths = [save(f"tiles/{'ab'[n // 2]}/{n}.npy", array) for n, array in enumerate(arrays)]
    pd.DataFrame({"path": paths, "label": list("aabb")}).to_csv(tmp_path / "paths.csv", index=False)
    pd.DataFrame({"id": range(4), "label": list("aabb")}).to_csv(tmp_path / "ids.csv", index=False)
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as zipped, tarfile.open(tmp_path / "t.tar", "w") as tar:
        for path in paths:
            zipped.write(path, path.relative_to(root)), tar.add(path, str(path.relative_to(root)))
    named = [tmp_path / name for name in ("paths.csv", "ids.csv", "t.zip", "t.tar")]
    for source in (root, f"{root}/*/*.npy", (paths, list("aabb")), list(zip(paths, "aabb", strict=True)), *named):
        images = open_images(source)
        assert images.labels.tolist() == [0, 0, 1, 1] and is_shown_again(images)
        assert np.array_equal(images.pixels(3), last(arrays[3]) if is_first else np.atleast_3d(arrays[3]))


def test_arrays_that_are_not_one_image_each(save, tmp_path):
    for split in ("train", "test"):
        save(f"sets/x_{split}.npy", noise(10, 28, 28, seed=len(split)))
    assert len(open_images(f"{tmp_path}/sets/*.npy")) == len(open_images(tmp_path / "sets/x_train.npy")) == 10
    assert open_images(tmp_path / "sets/x_train.npy", axes="CYX").channels == 10
    with pytest.raises(ValueError, match="Name a table or an array itself"):
        open_images(tmp_path / "sets")
    save("photos/1.tif", noise(8, 8)), save("photos/1.npy", noise(8, 8))
    assert open_images(tmp_path / "photos").names == ["1.tif"]


def test_arrays_tensors_and_datasets_of_many_channels():
    array = noise(4, 13, 20, 24, dtype=np.float32)
    tensor = torch.from_numpy(array)
    for source in (array, array.transpose(0, 2, 3, 1), tensor, torch.utils.data.TensorDataset(tensor), list(array)):
        assert np.array_equal(open_images(source).load(2), last(array[2]))
    with pytest.raises(ValueError, match="axes='CYX'"):
        open_images(noise(2, 8, 8, 8))
    assert np.array_equal(open_images(noise(2, 8, 8, 8), axes="CYX").pixels(1), last(noise(2, 8, 8, 8)[1]))
    with pytest.raises(ValueError, match="has 100 channels, and the limit is 64"):
        open_images(noise(1, 128, 128, 100))
    assert open_images(noise(1, 128, 128, 100), channels=range(0, 100, 2)).channels == 50


def test_mixed_counts_are_refused_by_name(save, tmp_path):
    save("a.tif", noise(13, 20, 20)), save("b.tif", noise(5, 20, 20))
    with pytest.raises(ValueError, match=r"a\.tif has 13, and .*b\.tif has 5"):
        open_images(tmp_path)
    images = open_images(tmp_path / "a.tif")
    shutil.copy(tmp_path / "b.tif", tmp_path / "a.tif")
    with pytest.raises(UnreadableImage, match=r"a\.tif: it has 5 channels, and the other images have 13"):
        images.load(0)


@pytest.mark.parametrize(
    "options", [{"imagej": True}, {"ome": True}, {"ome": True, "compression": "zlib"}, {"truncate": True}]
)
def test_a_stack_opens_as_its_slices(save, tmp_path, options):
    films = noise(3, 4, 5, 2, 12, 16)
    for n, film in enumerate(films):
        save(f"films/{'ab'[n % 2]}/{n}.tif", film, metadata={"axes": "TZCYX"}, **options)
    save("films/b/still.tif", films[0, 0, 0] + 1, planarconfig="separate")
    images = open_images(tmp_path / "films")
    assert (len(images), images.channels, images.names[27]) == (61, 2, "a/2.tif/7")
    assert np.array_equal(images.pixels(27), last(films[2, 1, 2])) and is_shown_again(images[[3, 60]])
    assert len(set(Contents(images.rows).read().tolist())) == 61
    train, held_out = images.hold_out(0.4, by="file")
    assert set(train.table["file"]).isdisjoint(held_out.table["file"])
    images.table.to_csv(tmp_path / "listed.csv", index=False)
    listed = open_images(tmp_path / "listed.csv")
    assert listed.table.equals(images.table) and np.array_equal(listed.pixels(27), images.pixels(27))
    assert np.array_equal(listed.rows.sizes(), open_images(list(images.paths)).rows.sizes())
    assert np.array_equal(listed.rows.sizes(), images.rows.sizes())


def test_held_out_slices_are_found_in_another_stack(save, tmp_path):
    volume = noise(70, 12, 12)
    save("train/a.tif", volume), save("test/b.tif", volume[5:8], imagej=True, metadata={"axes": "ZYX"})
    kept = trainable(open_apart(tmp_path, None, SourceArgs())["train"])
    assert sorted(set(range(70)) - set(kept.table["slice"])) == [5, 6, 7]


@pytest.mark.parametrize("name", ["a.tif", "a.npy"])
def test_unnamed_axes_are_asked_about(save, tmp_path, name):
    save(name, planes := noise(30, 80, 72))
    with pytest.raises(ValueError, match=rf"{name}.*axes='CYX' for 30 channels, or axes='ZYX' for 30 slices"):
        open_images(tmp_path)
    assert np.array_equal(open_images(tmp_path, axes="CYX").pixels(0), last(planes))
    slices = open_images(tmp_path, axes="ZYX")
    assert np.array_equal(slices.pixels(29)[:, :, 0], planes[29]) and is_shown_again(slices[:2])
    with pytest.raises(ValueError, match="does not name"):
        open_images(tmp_path, axes="ZZYX")


def test_one_stack_among_many_files_is_never_cut(save, tmp_path, monkeypatch):
    plain = save("0.tif", noise(8, 8)).read_bytes()
    for n in range(1, 400):
        (tmp_path / f"{n}.tif").write_bytes(plain)
    save("stack.tif", noise(3, 8, 8), imagej=True, metadata={"axes": "ZYX"})
    assert len(open_images(tmp_path)) == 403
    monkeypatch.setattr("sslnb.data.sources.stacks._MOST_SIZES", 0)
    with pytest.raises(UnreadableImage, match=r"stack\.tif: it is a stack of 3 slices.*axes='ZYX'"):
        open_images(tmp_path).load(-1)
    assert len(open_images(tmp_path, axes="ZYX")) == 403


def test_a_file_for_each_channel(save, tmp_path):
    fields, root = noise(3, 2, 12, 16), tmp_path / "plate"
    stains = {stain: [f"{stain}/{n} +.tif" for n in range(3)] for stain in ("dapi", "actin")}
    for channel, names in enumerate(stains.values()):
        for name, field in zip(names, fields, strict=True):
            save(f"plate/{name}", field[channel])
    pd.DataFrame(stains | {"label": list("aab")}).to_csv(root / "fields.csv", index=False)
    for source in (root, root / "fields.csv"):
        images = open_images(source, image=["actin", "dapi"])
        assert images.bands.names == ("actin", "dapi") and list(images.table) == ["path", "label", "split"]
        assert np.array_equal(images.load(2), last(fields[2, ::-1])) and is_shown_again(images)
        assert np.array_equal(open_images(list(images.paths)).pixels(1), images.pixels(1))
    assert images.labels.tolist() == [0, 0, 1]
    key, digests = images.cache_key, Contents(images.rows).read()
    save("plate/dapi/1 +.tif", fields[0, 0])
    assert open_images(images).cache_key != key and (Contents(images.rows).read() != digests).tolist() == [0, 1, 0]
    save("plate/dapi/1 +.tif", noise(5, 5))
    with pytest.raises(UnreadableImage, match="differ in size"):
        images.load(1)
    with pytest.raises(ValueError, match="a table of paths or a folder"):
        open_images(fields, image=["a", "b"])


def test_a_result_opens_with_the_bands_that_it_was_made_from(save, tmp_path):
    for name in ("a_w1", "a_w2", "a_w3"):
        save(f"{name}.tif", noise(20, 8, 8, seed=int(name[-1])))
    images = open_images(tmp_path, image=["w1", "w2", "w3"], axes="ZYX", channels=["w3", "w1"])
    features = extract_features(torch.nn.Conv2d(3, 4, 1), images, per_channel=True, image_size=8, workers=0)
    again = open_images(features[[3, 7]])
    assert again.bands == images.bands and np.array_equal(again.pixels(1), images.pixels(7))


def test_names_that_look_like_channels_are_pointed_out(save, tmp_path):
    for name in ("A01_w1", "A01_w2", "A02_w1", "A02_w2"):
        save(f"{name}.tif", noise(8, 8))
    with pytest.warns(UserWarning, match=r"give image=\['w1', 'w2'\]"):
        assert len(open_images(tmp_path)) == 4
    save("A03_w1.tif", noise(8, 8))
    with pytest.warns(UserWarning, match=r"1 file in no whole set.*A03_w1"):
        assert len(open_images(tmp_path, image=["w1", "w2"])) == 2


def dicom(path, pixels, colours="MONOCHROME2", compression=None, **tags):
    scan = pydicom.Dataset()
    scan.set_pixel_data(pixels, colours, 8 if pixels.itemsize == 1 else 12)
    scan.update({"SOPClassUID": pydicom.uid.CTImageStorage, "PatientName": "Doe^Jane", "PatientID": "P77", **tags})
    if compression:
        scan.compress(compression)
    scan.save_as(path, enforce_file_format=True)
    return path


def test_dicom_in_its_own_units(tmp_path):
    stored = noise(3, 12, 16)
    dicom(tmp_path / "ct.dcm", stored, compression=pydicom.uid.RLELossless, RescaleSlope=0.5, RescaleIntercept=-1024)
    images = open_images(tmp_path)
    assert len(images) == 3 and np.array_equal(images.pixels(2)[:, :, 0], stored[2] * 0.5 - 1024)
    assert images.scale == ((-1024, 1024),) and is_shown_again(images)
    assert not any(word in f"{images.table.to_csv()}{images.reading}{images.summary()}" for word in ("Doe", "P77"))


@pytest.mark.parametrize("syntax", [pydicom.uid.JPEGLSLossless, pydicom.uid.JPEGLosslessSV1])
def test_compressed_signed_dicom(tmp_path, syntax):
    frames = noise(2, 12, 16, dtype=np.int16) - 2000
    scan, bits = pydicom.dcmread(dicom(tmp_path / "a.dcm", frames)), frames.view(np.uint16) & 4095
    lossless_jpeg = partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=12)
    encode = imagecodecs.jpegls_encode if syntax == pydicom.uid.JPEGLSLossless else lossless_jpeg
    scan.PixelData, scan.file_meta.TransferSyntaxUID = pydicom.encaps.encapsulate(list(map(encode, bits))), syntax
    scan.save_as(tmp_path / "a.dcm")
    assert np.array_equal(open_images(tmp_path).pixels(1)[:, :, 0], frames[1])


def test_dicom_without_a_suffix_and_with_white_for_zero(tmp_path):
    stored = noise(12, 16)
    dicom(tmp_path / "IM1", stored), dicom(tmp_path / "1.2.840.7", 4095 - stored, "MONOCHROME1")
    images = open_images(tmp_path)
    assert np.array_equal(images.load(0), images.load(1)) and np.array_equal(images.pixels(0)[:, :, 0], 4095 - stored)


def test_dicom_with_a_palette(tmp_path):
    indices, palette = noise(12, 16, top=256, dtype=np.uint8), noise(3, 256, top=256) * 257
    tags = {}
    for colour, entries in zip(("Red", "Green", "Blue"), palette, strict=True):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tags[f"{colour}PaletteColorLookupTableData"] = entries.tobytes()
    images = open_images(dicom(tmp_path / "a.dcm", indices, "PALETTE COLOR", **tags))
    assert images.bands.is_picture and np.array_equal(images.read(0), palette.T[indices] // 257)


def test_heic_and_missing_extras(tmp_path, monkeypatch):
    photo = Image.merge("RGB", [Image.linear_gradient("L").resize((48, 32))] * 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(photo).save(tmp_path / "a.heic", quality=95, exif=exif.tobytes())
    upright = np.rot90(np.array(photo), -1)
    assert np.abs(open_images(tmp_path).read(0).astype(int) - upright).max() < 8
    dicom(tmp_path / "a.dcm", noise(4, 4))
    for name, package in [("a.heic", "pillow-heif"), ("a.dcm", "pydicom")]:
        monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
        with pytest.raises(ImportError, match=f"pip install {package}"):
            open_images(tmp_path / name)


def test_orientation_in_a_png_text_chunk(tmp_path):
    pixels, exif, text = noise(6, 9, 3, top=256, dtype=np.uint8), Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    text.add_text("Raw profile type exif", f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}\n", zip=True)
    Image.fromarray(pixels).save(tmp_path / "a.png", pnginfo=text)
    assert np.array_equal(open_images(tmp_path).read(0), np.rot90(pixels, -1))


def test_a_tiff_is_not_held_to_pillows_limit(save, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert open_images(save("a.tif", noise(90, 90, top=255, dtype=np.uint8))).read(0, 30).shape == (30, 30, 3)


def test_a_header_that_claims_too_much_is_refused_unread(tmp_path):
    file = io.BytesIO()
    tifffile.imwrite(file, noise(8, 8), metadata=None)
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        for tag in ("ImageWidth", "ImageLength"):
            tiff.pages.first.tags[tag].overwrite(60_000)
    (tmp_path / "a.tif").write_bytes(file.getvalue())
    with pytest.raises(UnreadableImage, match=r"past the limit.*tile="):
        open_images(tmp_path).load(0)


def test_the_scale_resists_outliers():
    array = noise(200, 2, 32, 32) // np.array([1, 20], np.uint16)[:, None, None]
    clean = open_images(array.copy())
    array[::100] = noise(2, 2, 32, 32, top=65535)  # another camera
    array[7] *= 15
    array[:, :, 3, 4] = 65535  # a hot pixel
    images = open_images(array)
    assert images.scale == clean.scale == open_images(array[:190]).scale == ((0, 4095), (0, 255))
    assert np.allclose(images.statistics(), clean.statistics(), atol=0.01)
    assert np.array_equal(images.load(100), last(array[100]))
    assert "2 channels of uint16, on scales from 0 to 4095, 0 to 255" in images.summary()


@pytest.mark.parametrize(("floor", "divisor"), [(0, 1), (100, 1), (30_000, 1), (65_490, 1), (30_000, 65535.0)])
def test_a_faint_signal_fills_the_scale(floor, divisor):
    array = floor + noise(8, 16, 16, top=40)
    ((low, high),) = open_images(array if divisor == 1 else array / divisor).scale
    assert 0.5 < 40 / divisor / (high - low) <= 1.05 and low <= floor / divisor


def test_sparse_spots_survive():
    spots = 100 + noise(8, 128, 128, top=10)
    spots[:, 60:63, 60:63] = 9000
    ((low, high),) = open_images(spots).scale
    assert 1 < (9000 - low) / (high - low) <= 4
    counts = np.zeros((8, 64, 64), np.float32)
    counts[:, 5, 5] = 30
    assert open_images(np.stack([counts] * 2, axis=1)).scale == ((0, 32),) * 2


def test_pictures_in_wider_types_keep_their_scale():
    dark = noise(4, 16, 16, 3, top=60, dtype=np.uint8) + 40
    for array, top in [(dark / 255 + 1e-4, 1), (dark.astype(np.int64), 255), (dark.astype(np.float32), 255)]:
        images = open_images(array)
        assert images.scale == ((0, top),) * 3 and np.array_equal(images.read(1), dark[1])
    for images in (open_images(dark), open_images(torch.from_numpy(dark).permute(0, 3, 1, 2) / 255)):
        assert images.bands.is_picture and images.scale is None and np.array_equal(images.load(1), dark[1])
        assert np.allclose(images.statistics()[0], (dark[..., 0].mean() / 255, dark[..., 0].std() / 255), atol=1e-3)


def test_a_scale_from_the_training_rows_alone():
    array = noise(8, 16, 16, top=1000)
    array[4:] *= 16
    images = open_images(array)
    assert images[:4].scale == ((0, 16383),) and images[:4].measured().scale == ((0, 1023),)
    assert images[:4].with_value_range((0, 500)).measured().scale == ((0, 500),)
    with pytest.raises(ValueError, match="is for 2 channels"):
        images.with_scale([(0, 1), (0, 2)])


def test_a_picture_among_deep_files_is_spread_over_the_scale(save, tmp_path):
    save("a.tif", noise(8, 8)), save("b.tif", noise(8, 8)), save("c.tif", np.full((8, 8), 255, np.uint8))
    assert open_images(tmp_path).load(2).tolist() == np.full((8, 8, 1), 4095).tolist()
