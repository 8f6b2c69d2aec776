"Every kind of source. Each test image is one flat grey, so a read says which image it was."

import io
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import FakeData, ImageFolder

from sslnb import Clusters, Features
from sslnb.data.decoding.decoder import UnreadableImage
from sslnb.data.images import read_path
from sslnb.data.sources import open_images, open_splits
from sslnb.data.storage import unique_names
from sslnb.data.tables.paths import Paths


def grey(value):
    file = io.BytesIO()
    Image.new("L", (6, 5), value).save(file, "PNG")
    return file.getvalue()


def tree(root, *names):
    for value, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(grey(value))
    return root


def tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def zipped(root):
    return Path(shutil.make_archive(root.with_name("zipped"), "zip", root))


def values(images):
    return [int(images.read(row)[0, 0, 0]) for row in range(len(images))]


def classes(images):
    return [None] * len(images) if images.labels is None else [[*images.classes, None][n] for n in images.labels]


def by_split(source):
    return {split: values(images) for split, images in open_splits(source).items()}


def test_a_folder_has_torchvisions_order_and_labels(tmp_path):
    tree(
        tmp_path,
        "b/2.png",
        "b/10.PNG",
        "a/z.png",
        "a/sub/a.png",
        "a/sub-2/a.png",
        "a/sub/x/a.png",
        "a-b/1.png",
        "B/1.png",
    )
    images, peer = open_images(tmp_path), ImageFolder(tmp_path)
    assert list(zip(images.paths, images.labels, strict=True)) == peer.samples and images.classes == peer.classes


def test_litter_is_skipped_and_odd_names_are_kept(tmp_path):
    odd = ["a b/é.JPG", "a b/new\nline.png", os.fsdecode(b"a b/\xff.png"), "c.png/1.Tiff", "loose.png"]
    tree(tmp_path, *odd, ".ipynb_checkpoints/1.png", "__MACOSX/c/1.png", "a b/._é.JPG", "a b/Thumbs.db")
    (tmp_path / "empty").mkdir()
    images = open_images(tmp_path)
    assert sorted(values(images)) == [0, 1, 2, 3, 4] and set(images.names) == set(odd)
    assert images.classes == ["a b", "c.png"] and images.labels[0] == -1


def test_links_are_followed_but_not_in_circles(tmp_path):
    tree(tmp_path, "data/1.png", "elsewhere/2.png")
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/up").symlink_to(tmp_path)
    assert open_images(tmp_path / "data").names == ["1.png", "linked/2.png"]


def test_opening_stats_no_file_and_both_hashes_share_one_pass(tmp_path, monkeypatch):
    tree(tmp_path, "a/1.png", "a/2.png")
    stat, calls = os.stat, []
    monkeypatch.setattr(os, "stat", lambda path, **options: calls.append(str(path)) or stat(path, **options))
    images = open_images(tmp_path)
    assert not [path for path in calls if path.endswith(".png")]
    assert images.fingerprint != images.cache_key
    assert [path for path in calls if path.endswith(".png")] == list(images.paths)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("train/a Valid/a TEST/a", {"train": [0], "val": [1], "test": [2]}),
        ("Training/a Validation/a Testing/a", {"train": [0], "val": [1], "test": [2]}),
        ("train2017 val2017 test_images", {"train": [0], "val": [1], "test": [2]}),
        ("seg_train/seg_train/a seg_test/seg_test/a", {"train": [0], "test": [1]}),
        ("pets/v2/train/a pets/v2/test/a", {"train": [0], "test": [1]}),
        ("x/train/a x/test/a y/train/a y/val/a z/a", {"train": [0, 2, 4], "val": [3], "test": [1]}),
        ("cat/train cat/test dog/train dog/test", {"train": [0, 2], "test": [1, 3]}),
        ("train/a train/val/a", {"train": [0], "val": [1]}),
        ("control placebo test", {"train": [0, 1, 2]}),
        ("cat dog test/cat", {"train": [0, 1], "test": [2]}),
        ("cat dog val test", {"train": [0, 1], "val": [2], "test": [3]}),
        ("train/a dev/a", {"train": [0], "val": [1]}),
        ("photos test", {"train": [0], "test": [1]}),
        ("train/control train/test test/control test/test", {"train": [0, 1], "test": [2, 3]}),
        ("train/bus train/train test/bus test/train", {"train": [0, 1], "test": [2, 3]}),
        ("test/a train/a unlabeled", {"train": [1, 2], "test": [0]}),
        ("bullet_train bus test_tube train train_station", {"train": [0, 1, 2, 3, 4]}),
        ("invalid valid", {"train": [0, 1]}),
    ],
)
def test_split_folders_however_they_are_reached(tmp_path, folders, expected):
    names = [f"{folder}/1.png" for folder in folders.split()]
    root = tree(tmp_path / "d", *names)
    archive = tar(tmp_path / "d.tar", {name: grey(value) for value, name in enumerate(names)})
    for source in (
        root,
        [root],
        f"{root}/*",
        f"{root}/**/*.png",
        archive,
        zipped(root),
        [root / name for name in names],
    ):
        assert {split: sorted(found) for split, found in by_split(source).items()} == expected


@pytest.mark.parametrize(
    ("folders", "train", "test"),
    [
        ("train/a train/b train/c test/c test/d", ["a", "b", "c"], ["c", "d"]),
        ("train/bus train/train test/train", ["bus", "train"], ["train"]),
        ("cat/train dog/train dog/test", ["cat", "dog"], ["dog"]),
        ("train/a/images train/b/images test/images", ["a", "b"], [None]),
        ("pets/train/train pets/test/test", [None], [None]),
    ],
)
def test_labels_match_by_name_across_splits(tmp_path, folders, train, test):
    splits = open_splits(tree(tmp_path, *(f"{folder}/1.png" for folder in folders.split())))
    assert (classes(splits["train"]), classes(splits["test"])) == (train, test)
    assert splits["train"].classes == splits["test"].classes


def test_a_wrapper_folder_is_no_class(tmp_path):
    assert classes(open_images(tree(tmp_path, "photos/a/1.png", "photos/b/1.png"))) == ["a", "b"]


def test_what_lies_beside_the_splits_is_left_out_aloud(tmp_path):
    tree(tmp_path, "train/1.png", "test/1.png", "unseen/1.png", "preview.png")
    with pytest.warns(UserWarning, match=r"2 images .* not for training"):
        assert values(open_images(tmp_path)) == [0]
    assert len(open_images(tmp_path, "all")) == 4


def test_held_out_images_are_served_only_by_name(tmp_path):
    tree(tmp_path, "test/a/1.png")
    with pytest.raises(ValueError, match=r"no train split\. Use split='test'"):
        open_images(tmp_path)
    assert values(open_images(tmp_path, "Testing")) == values(open_images(tmp_path / "test")) == [0]


def test_joins_keep_splits_and_match_classes(tmp_path):
    tree(tmp_path, "x/train/cat/1.png", "x/test/cat/1.png", "y/ant/1.png", "y/cat/1.png")
    x, y = tmp_path / "x", tmp_path / "y"
    images = open_images([x, y, np.full((1, 5, 6), 9, np.uint8)])
    assert values(images) == [0, 2, 3, 9] and classes(images) == ["cat", "ant", "cat", None]
    assert values(images.subset([3, 0, 2])) == [9, 0, 3] and images.cache_key is None
    assert by_split([x / "train", x / "test"]) == by_split([x / "train/cat", x / "test/cat"]) == by_split(x)
    assert by_split(f"[{y}, {x}/test]") == by_split({"train": y, "test": x / "test"}) == {"train": [2, 3], "test": [1]}
    with pytest.warns(UserWarning, match="4 rows for 2 images"):
        assert values(open_images([y, y])) == [2, 3]
    with pytest.warns(UserWarning, match="also listed as held out"):
        assert by_split({"train": y, "val": y / "cat"}) == {"train": [2], "val": [3]}


def test_lists_beside_the_images_split_a_folder(tmp_path):
    tree(tmp_path, "images/1.png", "images/2.png")
    (tmp_path / "train.csv").write_text("path,label\nimages/1.png,a\n")
    (tmp_path / "test.csv").write_text("path\nimages/2.png\n")
    assert by_split(tmp_path) == {"train": [0], "test": [1]}
    (tmp_path / "test.csv").write_text("id\n2\n")
    assert by_split(tmp_path) == {"train": [0], "test": [1]}
    (tmp_path / "test.csv").write_text("id\n3\n")
    with pytest.raises(ValueError, match="seems to be split by"):
        open_images(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimg/a b.png,cat\nimg/2.png,-ve\n",
        "\ufeffLabel;File Name\r\ncat;img\\a b.png\r\n;\r\n'-ve;img\\2.png\r\n",
        'Field trip, 2024\n\n,Image,Notes,Class\n0,"img/a b.png","x, y",cat\n1,./img/2.png,, -ve \n',
        "sep=;\nphoto;class\nimg/a b.png;cat\nphoto;class\nimg/2.png;-ve",
        "img/a b.png\tcat\nimg/2.png\t-ve\n",
        "cat\timg/a b.png\n-ve\timg/2.png\n",
        "# path label\nimg/a b.png cat\n# img/old.png cat\nimg/2.png   -ve\n",
        "mask,path,label\nimg/2.png,img/a b.png,cat\nimg/a b.png,img/2.png,-ve\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    tree(tmp_path, "img/a b.png", "img/2.png")
    (tmp_path / "list.CSV").write_bytes(text.encode())
    images = open_images(tmp_path / "list.CSV")
    assert values(images) == [0, 1] and classes(images) == ["cat", "-ve"]


@pytest.mark.parametrize(
    "text",
    [
        "path,Split\ntrain/1.png,Training\ntest/2.png,TEST\n",
        "path,kind\ntrain/1.png,train\ntest/2.png,test\n",
        "path,is_train\ntrain/1.png,True\ntest/2.png,False\n",
        "train/1.png,a,train\ntest/2.png,b,test\n",
        "train/1.png\ntest/2.png\n",
        'path,notes,split\ntrain/1.png,"two\nlines",train\ntest/2.png,,test\n',
    ],
)
def test_tables_with_splits(tmp_path, text):
    (tree(tmp_path, "train/1.png", "test/2.png") / "list.txt").write_text(text)
    assert by_split(tmp_path / "list.txt") == {"train": [0], "test": [1]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "lists no images"),
        (b"path,label\n", "lists no images"),
        (b'path,label\n1.png,"cat\n1.png,dog\n1.png,dog', "quote opens near line 2"),
        (b"path,label\n1.png,cat\nTotal,1\n", "line 3: 'Total' has no image's path"),
        (b"tile,label\n1,cat\n", "no column of image paths among 'tile', 'label'. Name it with image="),
        (b"id,label\n7,cat\n", "Name their folder with root="),
        (b"before,after\n1.png,1.png\n", "Choose one, as in image='before'"),
        (b"path,label\n1.png,cat\n1.png,shark, tiger\n", "line 3 has 3 cells"),
        (b"1.png,cat\n1.png,dog\n1.png,shark, tiger\n", "line 3 has 3 cells"),
        (b"path,valid\n1.png,1\n", "Rename it to is_val"),
        (b"path,is_test\n1.png,maybe\n", "line 2: 'maybe' is no split"),
        (b"path,split\n1.png,2\n", "line 2: '2' is no split"),
        (b"path,a,b\n1.png,train,test\n1.png,test,train\n", "different splits in 'a', 'b'"),
        (b"path,label\n1.png,cat\n,dog\n", "line 3"),
        (b"path,split\n1.png,train\n1.png,\n", "line 3: '' is no split"),
        (b"path\n/old/1.png\n", "relocate"),
        (b"path\nhttps://me:secret@example.org/1.png\n", "such as https://example.org/1.png"),
        ("path,label\n1.png,é".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_tables_that_cannot_be_read_say_why(tmp_path, data, message):
    (tree(tmp_path, "1.png") / "list.csv").write_bytes(data)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        open_images(tmp_path / "list.csv")


@pytest.mark.parametrize(
    "text",
    [
        "1.png snow leopard train\n2.png cat test\n3.png freight train train\n",
        "path split label\n1.png train snow leopard\n2.png test cat\n3.png train freight train\n",
        "path label is_test\n1.png snow leopard 0\n2.png cat 1\n3.png freight train 0\n",
    ],
)
def test_a_split_in_a_list_separated_by_spaces_is_no_part_of_the_label(tmp_path, text):
    (tree(tmp_path, "1.png", "2.png", "3.png") / "list.txt").write_text(text)
    assert by_split(tmp_path / "list.txt") == {"train": [0, 2], "test": [1]}
    assert classes(open_images(tmp_path / "list.txt", "all")) == ["snow leopard", "cat", "freight train"]


def test_labels_that_differ_only_in_case_are_named(tmp_path):
    (tree(tmp_path, "1.png", "2.png") / "list.csv").write_text("1.png,Cat\n2.png,cat\n")
    with pytest.warns(UserWarning, match="'Cat' and 'cat', which count as two classes"):
        assert open_images(tmp_path / "list.csv").classes == ["Cat", "cat"]


def test_numbers_as_labels_and_names_of_awkward_rows(tmp_path):
    tree(tmp_path, "a/1.png", "b/1,2.png", "lists/3.png")
    (tmp_path / "lists/l.txt").write_text("../a/1.png 1.00e+01\n../b/1,2.png 2.0\n../a/2.png '-1\n3.png\ngone.png 2\n")
    images = open_images(tmp_path / "lists/l.txt")
    assert images.labels.tolist() == [10, 2, -1, -1, 2] and images.classes[10] == "10"
    assert images.names == ["a/1.png", "b/1,2.png", "a/2.png", "lists/3.png", "lists/gone.png"]
    with pytest.raises(UnreadableImage, match=r"gone\.png: No such file"):
        images.read(4)


def test_vissl_file_lists_and_catalog(tmp_path):
    tree(tmp_path, "new/1.png", "new/2.png", "new/held/dog/3.png")
    np.save(tmp_path / "train_images.npy", ["/old/1.png", "/old/2.png"])
    np.save(tmp_path / "train_labels.npy", ["dog", "cat"])
    pair, move = [tmp_path / "train_images.npy", tmp_path / "train_labels.npy"], ("/old", tmp_path / "new")
    catalog = tmp_path / "dataset_catalog.json"
    entry = {"train": [path.name for path in pair], "val": ["/old/held", "<lbl_path>"]}
    catalog.write_text(json.dumps({"pets": entry, "unused": {"train": ["<img_path>", "<lbl_path>"]}}))
    for source in (pair, f"[{pair[0]}, {pair[1]}]", tmp_path, f"{catalog}:pets"):
        images = open_images(source, relocate=move)
        assert values(images) == [0, 1] and images.labels.tolist() == [1, 0] and images.classes == ["cat", "dog"]
    assert open_images(f"{catalog}:pets", "TEST", relocate=move).labels.tolist() == [1]
    with pytest.raises(ValueError, match="placeholders"):
        open_images(f"{catalog}:unused")
    with pytest.raises(FileNotFoundError, match="relocate"):
        open_images(pair, relocate=("/ol", tmp_path))


def test_object_arrays_are_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    np.save(tmp_path / "images.npy", np.array([Trap()]))
    with pytest.raises(ValueError, match="never unpickles"):
        open_images(tmp_path / "images.npy")
    assert not (tmp_path / "sprung").exists()


@pytest.fixture
def shards(tmp_path):
    for n, name in enumerate(["train-000", "train-001", "val-000"]):
        key = "long" * 30 + str(n)
        sample = {f"{key}.cls": f"{2 - n}\n".encode(), f"{key}.png": grey(n), f"{key}.mask.png": grey(99)}
        tar(tmp_path / f"shards/pets-{name}.tar", sample | {f"{key}.json": b"{}", "../../up.png": grey(10 + n)})
    return tmp_path / "shards"


def test_shards(shards):
    for source in (shards, f"{shards}/*.tar", f"{shards}/pets-train-{{000..001}}.tar", sorted(shards.iterdir())):
        images = open_images(source)
        assert values(images) == [0, 10, 1, 11] and images.labels.tolist() == [2, -1, 1, -1]
        assert [read_path(path).max() for path in images.paths] == values(images)
        assert not any(".." in name for name in images.names)
    assert values(open_images(shards, "val")) == values(open_images(f"{shards}/*-val-*.tar")) == [2, 12]
    with pytest.raises(FileNotFoundError, match=r"pets-train-002\.tar does not exist"):
        open_images(f"{shards}/pets-train-{{000..002}}.tar")


@pytest.mark.parametrize("length", [1024, 1100, 1540])
def test_a_cut_shard_is_refused(tmp_path, length):
    os.truncate(tar(tmp_path / "s.tar", {"1.png": grey(1), "2.png": grey(2)}), length)
    with pytest.raises(ValueError, match="not a whole"):
        open_images(tmp_path / "s.tar")


PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 10, 3), np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
LABELS = [2, 0, 1, 1, 0, 2]


@pytest.mark.parametrize(
    "source",
    [
        (PIXELS, LABELS),
        [TENSOR / 255, torch.tensor(LABELS)],
        (PIXELS * np.uint16(257), np.array(LABELS)[:, None]),
        (list(map(Image.fromarray, PIXELS)), LABELS),
        list(zip(PIXELS, LABELS, strict=True)),
        TensorDataset(TENSOR, torch.tensor(LABELS)),
        ConcatDataset([Subset(TensorDataset(TENSOR, torch.tensor(LABELS)), rows) for rows in ([0, 1], [2, 3, 4, 5])]),
    ],
)
def test_images_in_memory(source):
    images = pickle.loads(pickle.dumps(open_images(source)))
    images.read(0).fill(0)
    assert np.array_equal([images.read(row) for row in range(6)], PIXELS) and images.labels.tolist() == LABELS
    assert images.read(1, short_side=4).shape == (4, 5, 3) and images.cache_key is None
    assert images.fingerprint == open_images(source).fingerprint != images.subset([0, 1, 2, 4, 3, 5]).fingerprint


def test_a_data_sets_normalisation_is_undone():
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    images = open_images(FakeData(3, (3, 8, 8), transform=transforms.Compose([transforms.ToTensor(), normalise])))
    assert np.array_equal([images.read(row) for row in range(3)], [image for image, _ in FakeData(3, (3, 8, 8))])


def test_fingerprints_in_memory_follow_content_but_not_random_transforms():
    for wrap in (lambda tensor: tensor, TensorDataset):
        assert open_images(wrap(TENSOR)).fingerprint != open_images(wrap(TENSOR // 2)).fingerprint
    noisy = FakeData(4, (3, 8, 8), transform=lambda image: np.random.default_rng().random((8, 8)))
    assert open_images(noisy).fingerprint == open_images(noisy).fingerprint


def test_an_array_on_disk_travels_as_its_path(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(200, dtype=np.uint8).repeat(1024).reshape(200, 32, 32))
    sent = pickle.dumps(open_images(tmp_path / "x.npy").subset(range(199, 0, -2)))
    assert len(sent) < 10_000 and values(pickle.loads(sent))[:2] == [199, 197]


def test_torchvision_folders_and_lists_of_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tree(tmp_path, "a/1.png", "b/1.png"))
    plain, transformed = open_images(ImageFolder(".")), open_images(ImageFolder(".", transforms.ToTensor()))
    assert plain.paths == open_images(".").paths and plain.cache_key
    assert values(transformed) == [0, 1] and classes(transformed) == classes(plain) == ["a", "b"]
    assert open_images(ImageFolder(".", target_transform=lambda n: 1 - n)).labels.tolist() == [1, 0]
    listed = open_images(["b/1.png", Path("a/1.png")])
    assert classes(open_images([("b/1.png", "x"), ("a/1.png", "y")])) == ["x", "y"]
    assert values(open_images(Path().glob("*/*.png"))) == [0, 1]
    monkeypatch.chdir("/")
    assert values(listed) == [1, 0] and open_images(listed) is listed


def test_limit_is_seeded_and_balanced():
    source = (np.arange(100, dtype=np.uint8).repeat(25).reshape(100, 5, 5), [0] * 80 + [1] * 18 + [2] * 2)
    ten = open_images(source, limit=10)
    assert np.bincount(ten.labels).tolist() == [4, 4, 2]
    assert values(ten) == values(open_images(source, limit=10)) != values(open_images(source, limit=10, seed=1))
    assert set(values(ten)) < set(values(open_images(source, limit=20))) and len(open_images(source, limit=500)) == 100


def test_with_classes(tmp_path):
    images = open_images(tree(tmp_path, "0.png", "b/1.png", "c/1.png")).with_classes(["c", "a"])
    assert images.classes == ["c", "a", "b"] and images.labels.tolist() == [-1, 2, 0]


def test_a_copy_shares_the_fingerprint_and_any_change_alters_the_cache_key(tmp_path):
    root = tree(tmp_path / "d", "a/1.png", "b/1.png")
    images, copy = open_images(root), open_images(shutil.copytree(root, tmp_path / "copy"))
    assert copy.fingerprint == images.fingerprint and copy.cache_key != images.cache_key == open_images(root).cache_key
    file, keys, fingerprint = root / "a/1.png", {images.cache_key}, images.fingerprint
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_bytes(file.read_bytes()[::-1])
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    keys.add(open_images(images).cache_key)
    file.write_bytes(b"another size")
    keys.add(open_images(root).cache_key)
    assert len(keys) == 3 and open_images(root).fingerprint != fingerprint


def test_check_allows_some_bad_files_but_not_most(tmp_path):
    tree(tmp_path, *(f"{n}.png" for n in range(10)))
    for n in range(5):
        (tmp_path / f"{n}.png").write_bytes(b"")
    open_images(tmp_path).check()
    (tmp_path / "5.png").write_bytes(b"")
    with pytest.raises(ValueError, match=r"6 of the 10 .* the file is empty"):
        open_images(tmp_path).check()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("", {}, "not a path"),
        ("s3://bucket/photos", {}, "on a disk"),
        ("scan", {}, "Did you mean 'scans'"),
        ("scans", {}, r"no images, only 1 other file \(1 \.nii\)"),
        ("scans/1.nii", {}, "is not a folder"),
        ("*.tar", {}, "Nothing matches"),
        ([], {}, "empty"),
        (7, {}, "from a int"),
        (PIXELS[0], {}, "not as shape"),
        ((PIXELS, [0, 1]), {}, "6 images, but the labels"),
        (PIXELS, {"limit": 0}, "limit=0"),
        (PIXELS, {"split": "tset"}, "Did you mean 'test'"),
        (PIXELS, {"split": "val"}, "no val split"),
        (PIXELS, {"relocate": "/new"}, "not a pair"),
    ],
)
def test_bad_sources_say_why(tmp_path, monkeypatch, source, options, message):
    monkeypatch.chdir(tree(tmp_path, "scans/1.nii"))
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        open_images(source, **options)


class Reads:
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return self.images.read(row).max()


@pytest.mark.slow
def test_threads_and_forked_workers_share_nothing(shards):
    images = cloudpickle.loads(cloudpickle.dumps(open_images(shards).subset([0, 1, 2, 3] * 50)))
    assert values(images) == [0, 10, 1, 11] * 50 and len(set(images.names)) == 200
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(Reads(images).__getitem__, range(200))) == values(images)
    loader = DataLoader(Reads(images), 10, num_workers=2, multiprocessing_context=multiprocessing.get_context("fork"))
    assert torch.cat(list(loader)).tolist() == values(images)


@pytest.mark.slow
def test_a_fresh_process_reads_without_torch(shards):
    code = "import pickle, sys, sslnb.data.sources\n"
    code += "print(pickle.load(sys.stdin.buffer).read(1).max(), 'torch' in sys.modules)"
    sent = pickle.dumps(open_images(shards))
    assert subprocess.check_output([sys.executable, "-c", code], input=sent).split() == [b"10", b"False"]


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(st.lists(st.text("a~2./é", max_size=4), min_size=1), st.data())
def test_packed_text_behaves_like_a_list(texts, data):
    rows = data.draw(st.lists(st.integers(0, len(texts) - 1)))
    assert list(Paths.of(texts)[np.array(rows, int)]) == [texts[row] for row in rows]
    assert Paths.of(texts)[::-1] == texts[::-1] and len(set(unique_names(texts))) == len(texts)


@pytest.mark.parametrize("depths", [[0], [1], [3], [0, 1, 2]])
def test_folders_and_repeats_of_many_paths(depths):
    random = np.random.default_rng(0)
    names = ["".join(f"{part}/" for part in random.integers(3, size=random.choice(depths))) for _ in range(3000)]
    names = [f"{folder}{row}-é{'x' * (row % 20)}.png" for row, folder in enumerate(names)]
    folders, places = Paths.of(names).folders
    assert [folders[place] for place in places] == [name[: name.rfind("/") + 1] for name in names]
    assert not Paths.of(names).has_repeats
    assert all(Paths.of([*names, names[row]]).has_repeats for row in (0, 1, 19, 2999))


@pytest.mark.parametrize("result", [Features.from_arrays(np.eye(3)), Clusters.in_memory({"assignments": np.arange(3)})])
def test_a_result_with_no_files_says_what_to_give(result):
    with pytest.raises(ValueError, match="came from an array or a data set"):
        open_images(result)


def test_opening_images_imports_neither_torch_nor_results():
    code = """
import sys, sslnb.data.images, sslnb.data.sources, sslnb.data.decoding.decoder, sslnb.data.decoding.decoder
sslnb.open_images(sslnb.sample_folder("photos")).read(0)
print([name for name in ("torch", "pandas", "sslnb.results") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
