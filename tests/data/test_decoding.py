"Awkward files, written byte by byte where Pillow cannot write them, against the values that went in."

import io
import pickle
import re
import struct
import zlib
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from sslnb.data.decoding.decoder import UnreadableImage, to_rgb
from sslnb.data.images import read_path
from sslnb.data.sources import open_images, sample_folder

PHOTO = min(sample_folder("photos").glob("*.jpg"))
RGB = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
TWELVE_BITS = np.random.default_rng(1).integers(0, 4096, (12, 20, 3)).astype(np.uint16)


def png(rows, width, height, depth, colour, transparency=b""):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    head += chunk(b"tRNS", transparency) if transparency else b""
    body = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + head + body + chunk(b"IEND", b"")


def png16(pixels, transparency=b""):
    height, width, bands = pixels.shape
    rows = [row.astype(">u2").tobytes() for row in pixels]
    return png(rows, width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[bands], transparency)


def tiff(pixels, order="<", deflate=False, extra=None, planar=1):
    height, width, bands = pixels.shape
    data = pixels.astype(pixels.dtype.newbyteorder(order)).tobytes()
    data = zlib.compress(data) if deflate else data
    data += bytes(len(data) % 2)
    tags = {256: width, 257: height, 258: 8 * pixels.itemsize, 259: 8 if deflate else 1, 262: 2 if bands > 2 else 1}
    tags |= {273: 8, 277: bands, 278: height, 279: len(data), 284: planar} | ({} if extra is None else {338: extra})
    tags[339] = {"u": 1, "i": 2, "f": 3}[pixels.dtype.kind]
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return head + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def encoded(image, format, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(data, *args, **options):
        (tmp_path / "image.png").write_bytes(data)
        return read_path(tmp_path / "image.png", *args, **options)

    return read


def distance(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(float) - b).mean()


@pytest.mark.parametrize(
    ("format", "filling_is_on"),
    [*product(["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM"], [False, True]), ("JPEG2000", False)],
)
def test_whole_files_match_pillow_and_cut_ones_are_refused(read, monkeypatch, format, filling_is_on):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", filling_is_on)
    data = encoded(read_path(PHOTO, 64), format)
    pixels = read(data)
    assert np.array_equal(pixels, np.array(Image.open(io.BytesIO(data)).convert("RGB")))
    assert pixels.flags.writeable and pixels.flags.c_contiguous and pixels.dtype == np.uint8
    with pytest.raises(UnreadableImage, match=r"image\.png"):
        read(data[: len(data) * 2 // 3])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(read, format, orientation):
    up = read_path(PHOTO, 64)
    stored = [up, up[:, ::-1], up[::-1, ::-1], up[::-1]][(orientation - 1) % 4]
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(stored.swapaxes(0, 1) if orientation > 4 else stored, format, exif=exif)
    assert distance(read(data), up) < 8
    assert distance(read(data, 32), read_path(PHOTO, 32)) < 8


def test_broken_exif_spoils_nothing(read):
    assert read(encoded(RGB, "JPEG", exif=b"Exif\0\0garbage!")).shape == RGB.shape


@pytest.mark.parametrize("side", [17, 32, 100, 224])
def test_short_side_is_close_to_a_full_decode_and_resize(side):
    small, full = read_path(PHOTO, side), Image.open(PHOTO)
    assert min(small.shape[:2]) == side and small.shape[1] / small.shape[0] == pytest.approx(
        full.width / full.height, 0.03
    )
    assert distance(small, np.array(full.resize(small.shape[1::-1], Image.Resampling.BILINEAR))) < 3
    assert np.array_equal(read_path(PHOTO, 5000), np.array(full))


def test_shrinking_is_antialiased(read):
    chequers = (np.indices((90, 90)).sum(axis=0) % 2 * 255).astype(np.uint8)
    assert np.abs(read(encoded(chequers, "PNG"), 10).astype(int) - 128).max() < 6


def test_transparency_is_composited_on_white(read):
    alpha = RGB[:, :, :1]
    expected = RGB * (alpha / 255) + 255 - alpha
    assert distance(read(encoded(np.dstack([RGB, alpha]), "PNG")), expected) < 0.5
    assert distance(read(png16(np.dstack([RGB, alpha]).astype(np.uint16) * 257)), expected) < 0.5
    assert (
        distance(read(png16(np.dstack([RGB[:, :, 1], alpha]).astype(np.uint16) * 257))[..., 1], expected[..., 1]) < 0.5
    )
    palette = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    for format in ("PNG", "GIF"):
        assert read(encoded(palette, format, transparency=0))[0, :, 0].tolist() == [255, 1]
    assert read(png16(np.array([[[7], [0]]]), b"\0\7"))[0, :, 0].tolist() == [255, 0]
    assert read(png([b"\x50"], 2, 1, 4, 0, b"\0\5"))[0, :, 0].tolist() == [255, 0]


def test_cmyk(read):
    up = read_path(PHOTO, 64)
    assert distance(read(encoded(Image.fromarray(up).convert("CMYK"), "JPEG", quality=95)), up) < 3


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize(
    "write",
    [png16, tiff, lambda x: tiff(x, ">"), lambda x: tiff(x, deflate=True), lambda x: tiff(x, ">", deflate=True)],
)
def test_twelve_bits_in_sixteen(read, write, bands):
    pixels = TWELVE_BITS[:, :, :bands]
    assert np.array_equal(read(write(pixels))[:, :, :bands], np.round(pixels / 4095 * 255))
    assert np.array_equal(read(write(pixels), reading=(0, 65535))[:, :, :bands], np.round(pixels / 257))


def test_float_and_signed_files(read):
    assert read(encoded(np.array([[0, 0.25, 1, np.nan]], np.float32), "TIFF"))[0, :, 0].tolist() == [0, 64, 255, 0]
    assert read(encoded(np.array([[-1024, 0, 3072]], np.int32), "TIFF"))[0, :, 0].tolist() == [0, 64, 255]


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.float32])
@pytest.mark.parametrize(("order", "deflate"), list(product("<>", [False, True])))
def test_byte_order_and_compression_do_not_matter(read, dtype, order, deflate):
    pixels = TWELVE_BITS[:, :, :1]
    assert np.array_equal(read(tiff(pixels.astype(dtype), order, deflate))[:, :, :1], np.round(pixels / 4095 * 255))


def test_a_dim_sensor_is_not_black(read):
    assert read(tiff(TWELVE_BITS[:, :, :1] >> 7)).max() == 255


def test_one_range_serves_a_set_and_its_splits(tmp_path):
    for name, value in {"train/bright": 4000, "train/dim": 400, "test/dim": 400}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.png").write_bytes(png16(np.full((4, 4, 1), value)))
    train, test = open_images(tmp_path), open_images(tmp_path, "test")
    assert [train.read(0).max(), train.read(1).max(), test.read(0).max()] == [249, 25, 25]
    assert train.subset([1]).value_range == (0, 4095)
    assert train.with_value_range([0, 400]).read(1).max() == 255
    assert train.with_value_range([0, 400]).cache_key != train.cache_key
    sent = pickle.dumps(open_images(tmp_path))
    (tmp_path / "train/bright.png").unlink()
    assert pickle.loads(sent).read(1).max() == 25


def test_a_few_deep_files_among_many(tmp_path):
    shallow = encoded(RGB, "PNG")
    for n in range(1500):
        (tmp_path / f"{n}.png").write_bytes(shallow)
    assert open_images(tmp_path).value_range is None
    (tmp_path / "z.tif").write_bytes(tiff(TWELVE_BITS))
    images = open_images(tmp_path)
    assert images.value_range == (0, 4095) and images.read(-1).max() == 255 and np.array_equal(images.read(0), RGB)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not a JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a JPEG"),
        (tiff(TWELVE_BITS, planar=2), "strips or tiles are missing"),
        (encoded(RGB[:, :, 0], "TIFF", description="ImageJ=1.54\nimages=5\nchannels=5\n"), "pages .* are missing"),
        (png([b""], 50_000, 50_000, 8, 2), "50000 x 50000 is past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_file_and_the_cause(read, data, reason):
    with pytest.raises(UnreadableImage, match=reason) as caught:
        read(data)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.path.endswith("image.png") and re.search(reason, error.reason)


@pytest.mark.filterwarnings("error")
def test_photographs_are_not_held_to_pillows_limit(read, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read(PHOTO.read_bytes()).size > 10_000 and Image.MAX_IMAGE_PIXELS == 100


def test_to_rgb_takes_every_layout():
    tensor = torch.from_numpy(RGB).permute(2, 0, 1)
    for image in (RGB, Image.fromarray(RGB), tensor, tensor / 255, tensor.numpy(), RGB / 255, RGB * np.uint16(257)):
        assert np.array_equal(to_rgb(image), RGB) and to_rgb(image).flags.c_contiguous
    assert distance(to_rgb((tensor / 255).bfloat16().requires_grad_()), RGB) < 0.5
    assert np.array_equal(to_rgb(RGB[:, :, 0]), RGB[:, :, [0, 0, 0]])
    assert np.array_equal(to_rgb(RGB / 255, value_range=(0, 1)), RGB)
    with pytest.raises(ValueError, match="normalisation"):
        to_rgb(tensor / 64 - 2)
