"Tables as sources, and the table that every source makes: which images, with which labels and columns."

import io
import json
import os
import pickle
import shutil
import tarfile
import zipfile

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import sslnb
from sslnb import open_images
from sslnb.data import archives
from sslnb.data.decoding.decoder import UnreadableImage
from sslnb.data.images import read_path

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def noise(seed, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(12, 12, 3), dtype=np.uint8)).save(file, kind)
    return file.getvalue()


def mask(seed):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(2, size=(12, 12), dtype=np.uint8) * 255).save(file, "PNG")
    return file.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def tar(path, files):
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def zipped(path, files, **options):
    with zipfile.ZipFile(path, "w", **{"compression": zipfile.ZIP_DEFLATED} | options) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def seeds(images):
    "Which of `noise`'s images each row is."
    known = {np.asarray(Image.open(io.BytesIO(noise(seed)))).tobytes(): seed for seed in range(12)}
    return [known[images.read(row).tobytes()] for row in range(len(images))]


def cells(images, column):
    return [None if pd.isna(value) else value for value in images.table[column]]


@pytest.fixture
def four(tmp_path):
    return write(tmp_path, {f"{name}.png": noise(seed) for seed, name in enumerate("abcd")})


def table(root, text, **arguments):
    return open_images(write(root, {"t.csv": text}) / "t.csv", **arguments)


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("path,patient\na.png,p1\nb.png,p2\n", ["patient"]),
        ("patient,path\n#P1,a.png\n# none yet,\n#P2,b.png\n", ["patient"]),
        ("patient,image_id\n#1,a\n#2,b\n", ["patient"]),
        ("path,fold\na.png,0\nb.png,1\n", ["fold"]),
        ("path,x,y\na.png,3,4\nb.png,5,6\n", ["x", "y"]),
        ("path,x,y,species\na.png,3,4,cat\nb.png,5,6,dog\n", ["x", "y", "species"]),
        ("path,phase,test\na.png,G1,PCR\nb.png,S,swab\n", ["phase", "test"]),
        ("path,arm,status\na.png,control,valid\nb.png,test,invalid\n", ["arm", "status"]),
        ("path,bus,train\na.png,0,1\nb.png,1,0\n", ["bus", "train"]),
        ("path,test_positive,slide\na.png,0,1.1\nb.png,1,1.10\n", ["test_positive", "slide"]),
        ('path,notes\na.png,"as in\nb.png"\nb.png,\n', ["notes"]),
        ("a.png 0 1 0\nb.png 1 1 0\n", ["column_2", "column_3", "column_4"]),
        ("a.png,cat,7\nb.png,dog,8\n", ["column_2", "column_3"]),
        ("a.png c.png\nb.png d.png\n", ["column_2"]),
        ("0,a.png\n1,b.png\n", ["column_1"]),
    ],
)
def test_a_column_that_is_not_named_label_is_metadata(four, text, columns):
    images = table(four, text)
    assert images.labels is None and list(images.table) == ["path", "label", "split", *columns]
    assert seeds(images) == [0, 1] and "label=" in images.summary()


@pytest.mark.parametrize(
    "labels", [["road|river", "river|road"], ["road;river", "road"], ["haze water", "water haze"], ["0.5", "12.25"]]
)
def test_tags_and_measurements_are_never_classes(four, labels):
    text = "path,labels\n" + "".join(f"{name}.png,{label}\n" for name, label in zip("abcd", labels, strict=False))
    with pytest.warns(UserWarning, match="kept as metadata"):
        images = table(four, text)
    assert images.labels is None and [str(value) for value in images.table["labels"]] == labels
    with pytest.raises(ValueError, match="cannot be the labels"):
        table(four, text, label="labels")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["-1", "+1", "1"], ["-1", "1", "1"]),
        (["-2", "-1", "0"], ["-2", "-1", "0"]),
        (["0", "-1", "NA", "2"], ["0", None, None, "2"]),
        (["NA", "EU", "", "N/A"], ["NA", "EU", None, None]),
        (["Aves;Corvus", "Aves;Pica", "[unknown]"], ["Aves;Corvus", "Aves;Pica", "[unknown]"]),
        (['"shark, tiger"', "snow leopard", "007"], ["shark, tiger", "snow leopard", "007"]),
    ],
)
def test_labels_keep_their_meaning(four, labels, expected):
    text = "path,label\n" + "".join(f"{name}.png,{label}\n" for name, label in zip("abcd", labels, strict=False))
    assert cells(table(four, text), "label") == expected


def test_columns_get_types_that_lose_nothing(four):
    images = table(four, "path,patient,age,dose,ok,label\na.png,007,41,0.5,True,x\nb.png,12,NA,1,False,y\n")
    found = {name: cells(images, name) for name in ("patient", "age", "dose", "ok")}
    assert found == {"patient": ["007", "12"], "age": [41, None], "dose": [0.5, 1], "ok": [True, False]}
    assert isinstance(found["age"][0], int)
    other = open_images(four / "t.csv", label="Patient")
    assert other.classes == ["007", "12"] and cells(other, "label_2") == ["x", "y"]
    with pytest.raises(ValueError, match="Did you mean 'patient'"):
        open_images(four / "t.csv", label="patients")
    with pytest.raises(ValueError, match="come with no table"):
        open_images(four, label="patient")


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("path,class,category\na.png,cat,pet\nb.png,dog,pet\nc.png,fox,wild\n", "class"),
        ("path,label\na.png,tumour\nb.png,stroma\nc.png,tumour stroma\n", "label"),
    ],
)
def test_labels_that_are_in_doubt_are_asked_for(four, text, label):
    with pytest.warns(UserWarning, match=f"label='{label}'"):
        assert table(four, text).labels is None
    assert len(table(four, text, label=label).classes) == 3


def test_ids_that_look_like_numbers_stay_apart(four):
    images = table(four, "path,slide,well,dose\na.png,1.1,1E2,0.50\nb.png,1.10,10E1,2\n")
    assert [cells(images, name) for name in ("slide", "well", "dose")] == [["1.1", "1.10"], ["1E2", "10E1"], [0.5, 2]]


def test_whatever_pandas_keeps_in_a_column_can_be_stored(four):
    ages = pd.Series([5, 15, 25, 35])
    columns = {"band": pd.cut(ages, [0, 20, 40]), "day": pd.to_datetime(ages * 3, unit="D")}
    columns |= {"month": columns["day"].dt.to_period("M"), "tags": [["a"], [], ["b", "c"], None], "extra": [{}] * 4}
    frame = pd.DataFrame({"path": sorted(four.iterdir()), "dose": pd.array([1, None, 0, 2]), **columns})
    for images in (open_images(frame), open_images(four).with_columns(dict(frame.drop(columns="path")))):
        stored = sslnb.Features.in_memory({"x": np.eye(4)}, metadata=images.metadata).save(four / ".out")
        assert cells(stored, "band") == ["(0, 20]"] * 2 + ["(20, 40]"] * 2 and cells(stored, "month")[0] == "1970-01"
        assert cells(stored, "day") == columns["day"].tolist() and list(stored.table["tags"][2]) == ["b", "c"]
        assert seeds(images[images.table["dose"] > 0]) == [0, 3] and len(images.hold_out(0.5, by="month")[1]) == 2
    assert open_images(frame, label="band").classes == ["(0, 20]", "(20, 40]"] and "0 images" in images[[]].summary()


def test_a_reordered_series_is_not_taken_by_position(four):
    images = open_images(four).with_columns({"age": [4, 3, 2, 1]})
    ages = images.table.sort_values("age")["age"]
    for use in (lambda: images[ages > 2], lambda: images.with_columns({"years": ages})):
        with pytest.raises(ValueError, match="sort_index"):
            use()
    assert seeds(images[(ages > 2).sort_index()]) == [0, 1]


def test_a_decimal_comma_is_read_unless_it_could_mark_thousands(four):
    images = table(four, "path;dose;count;is_test\na.png;0,5;1,234;0,0\nb.png;12;2,000;1.0e+00\n", split="all")
    assert [cells(images, name) for name in ("dose", "count", "split")] == [
        [0.5, 12],
        ["1,234", "2,000"],
        ["train", "test"],
    ]


def test_a_row_for_each_box_gives_each_image_once(four):
    text = (
        "path,label,x,site,split\na.png,cat,1,n,train\nb.png,cat,2,s,train\na.png,cat,3,n,train\nb.png,dog,2,s,test\n"
    )
    with pytest.warns(UserWarning, match="4 rows for 2 images.*no value for 'label', 'x'"):
        images = table(four, text, split="all")
    assert seeds(images) == [0, 1]
    found = [cells(images, name) for name in ("label", "x", "site", "split")]
    assert found == [["cat", None], [None, 2], ["n", "s"], ["train", "test"]]


FRAME = pd.DataFrame({"image_id": ["a", "b", "c"], "site": ["n", "n", "s"], "year": [2016, 2020, 2016]})
SAVERS = {
    "csv": lambda file: FRAME.to_csv(file, index=False),
    "tsv": lambda file: FRAME.to_csv(file, sep="\t", index=False),
    "parquet": FRAME.to_parquet,
    "jsonl": lambda file: FRAME.to_json(file, orient="records", lines=True),
}


@pytest.mark.parametrize("kind", [*SAVERS, "frame", "indexed", "arrow"])
def test_ids_without_a_suffix_in_every_kind_of_table(tmp_path, kind):
    files = {f"tiles/{name}.tif": noise(seed) for seed, name in enumerate("abcd")}
    write(tmp_path, files | {f"masks/{name}.png": mask(0) for name in "abcd"})
    source = {"frame": FRAME, "indexed": FRAME.set_index("image_id"), "arrow": pa.table(FRAME)}.get(kind)
    if source is None:
        SAVERS[kind](source := tmp_path / f"list.{kind}")
    images = open_images(source, label="site", root=None if kind in SAVERS else tmp_path)
    assert seeds(images) == [0, 1, 2] and images.classes == ["n", "s"] and cells(images, "year") == [2016, 2020, 2016]
    assert open_images(images.table).table.equals(images.table)


def test_ids_that_fit_two_images_or_none(tmp_path):
    write(tmp_path, {"x/1.png": noise(0), "y/1.png": noise(1), "y/2.png": noise(2), "t.csv": "tile\n1\n2\nTotal\n"})
    with pytest.raises(ValueError, match=r"'1' in .* could be .*x/1\.png or .*y/1\.png"):
        open_images(tmp_path / "t.csv", image="tile")
    with pytest.warns(UserWarning, match="1 row with no image.*line 4: 'Total'"):
        assert seeds(open_images(tmp_path / "t.csv", image="tile", root=tmp_path / "y")) == [1, 2]


def test_a_table_looks_first_in_the_folder_of_its_name(tmp_path):
    write(tmp_path, {"train_images/1.png": noise(0), "test_images/1.png": noise(1), "train.csv": "id,label\n1,cat\n"})
    assert seeds(open_images(tmp_path / "train.csv")) == [0]


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize("packed", [False, True])
def test_an_image_folder_takes_its_labels_from_its_metadata(tmp_path, kind, packed):
    files = {}
    for start, split in [(0, "train"), (3, "test")]:
        frame = pd.DataFrame({"file_name": ["part0/1.png", "part1/1.png", "part1/2.png"], "label": list("yxx")})
        frame["caption"] = split[0] + frame["file_name"].str[:5]
        text = frame.to_csv(index=False) if kind == "csv" else frame.to_json(orient="records", lines=True)
        files |= {f"{split}/{name}": noise(start + n) for n, name in enumerate(frame["file_name"])}
        files[f"{split}/metadata.{kind}"] = text
    source = zipped(tmp_path / "set.zip", files) if packed else write(tmp_path / "set", files)
    images, theirs = open_images(source, "test"), write(tmp_path / "theirs", files)
    assert seeds(images) == [3, 4, 5] and images.classes == ["x", "y"] and cells(images, "label") == list("yxx")
    assert open_images(source, label="folder").classes == ["part0", "part1"]
    peer = datasets.load_dataset("imagefolder", data_dir=theirs, split="test", cache_dir=tmp_path / "hub")
    assert cells(images, "caption") == list(peer["caption"]) and cells(images, "label") == list(peer["label"])
    assert seeds(open_images(peer)) == [3, 4, 5] and open_images(peer).cache_key


@pytest.fixture
def hub_dataset():
    features = {"jpg": datasets.Image(), "label": datasets.ClassLabel(names=["zebra", "ant", "unseen"])}
    columns = {"jpg": [{"bytes": noise(seed), "path": f"{seed}.png"} for seed in range(4)], "label": [1, 0, -1, 1]}
    features = datasets.Features(features | {"site": datasets.Value("string")})
    return datasets.Dataset.from_dict(columns | {"site": list("nnss")}, features)


def test_a_hugging_face_dataset_keeps_its_class_names(hub_dataset):
    images = pickle.loads(pickle.dumps(open_images(hub_dataset)))
    assert seeds(images) == [0, 1, 2, 3] and cells(images, "site") == list("nnss")
    assert images.classes == ["zebra", "ant", "unseen"] and images.labels.tolist() == list(hub_dataset["label"])
    assert seeds(open_images(hub_dataset.select([3, 1]).with_format("torch"))) == [3, 1]
    both = datasets.DatasetDict(train=hub_dataset.select([0, 1]), test=hub_dataset.select([2]))
    assert seeds(open_images(both, "test")) == [2] and open_images(both, label="site").classes == ["s", "n"]
    flipped = hub_dataset.with_transform(lambda rows: {"image": [np.asarray(each)[::-1] for each in rows["jpg"]]})
    assert np.array_equal(open_images(flipped).read(1), images.read(1)[::-1])
    assert open_images(flipped).classes == images.classes


def test_parquet_with_image_bytes(hub_dataset, tmp_path):
    for name, rows in [("train-00000-of-00002", [0, 1]), ("train-00001-of-00002", [2]), ("test-00000-of-00001", [3])]:
        hub_dataset.select(rows).to_parquet(tmp_path / f"data/{name}.parquet")
    images = open_images(tmp_path)
    assert seeds(images) == [0, 1, 2] and seeds(open_images(tmp_path, "test")) == [3]
    assert images.classes == ["zebra", "ant", "unseen"] and images.labels.tolist() == [1, 0, -1]
    assert cells(images, "file_name") == ["0.png", "1.png", "2.png"] and cells(images, "site") == list("nns")
    sslnb.clear_cache()
    assert seeds(images) == seeds(open_images(images.table)) == [0, 1, 2]
    assert np.array_equal(read_path(images.paths[1]), images.read(1))
    assert seeds(open_images(pd.read_parquet(tmp_path / "data/train-00000-of-00002.parquet"))) == [0, 1]


def test_parquet_with_two_columns_of_images_asks(tmp_path):
    pq.write_table(pa.table({"before": [noise(0)], "after": [noise(1)]}), tmp_path / "pairs.parquet")
    with pytest.raises(ValueError, match="image='before'"):
        open_images(tmp_path / "pairs.parquet")
    assert seeds(open_images(tmp_path / "pairs.parquet", image="after")) == [1]


@pytest.mark.parametrize("pack", [tar, zipped])
def test_labels_and_columns_in_a_shards_json(tmp_path, pack):
    files = {}
    for seed, about in enumerate([{"label": "cat", "site": 3, "exif": {"iso": 100}}, {"label": "dog", "site": "x"}]):
        files |= {f"{seed}.png": noise(seed), f"{seed}.json": json.dumps(about).encode()}
    shard = pack(tmp_path / ("s.tar" if pack is tar else "s.zip"), files)
    images = open_images(shard)
    assert seeds(images) == [0, 1] and cells(images, "label") == ["cat", "dog"] and cells(images, "site") == ["3", "x"]
    assert open_images(shard, label="site").classes == ["3", "x"]
    images.table.to_csv(tmp_path / "list.csv", index=False)
    assert seeds(open_images(tmp_path / "list.csv")) == [0, 1]


def test_a_zip_is_read_in_place_and_damage_is_named(tmp_path):
    files = {"pets/dog/1.png": noise(1), "pets/cat/1.png": noise(0), "__MACOSX/pets/cat/._1.png": b"x"}
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        images = open_images(archive := zipped(tmp_path / f"{compression}.zip", files, compression=compression))
        assert seeds(images) == [0, 1] and images.classes == ["cat", "dog"]
        content = bytearray(archive.read_bytes())
        content[200] ^= 255
        archive.write_bytes(content)
        with pytest.raises(UnreadableImage, match="damaged"):
            images.read(1)
    with pytest.raises(ValueError, match="Unpack it first"):
        open_images(zipped(tmp_path / "lzma.zip", files, compression=zipfile.ZIP_LZMA))
    with pytest.raises(ValueError, match="not a whole zip"):
        open_images(write(tmp_path, {"cut.zip": content[:300]}) / "cut.zip")


@pytest.mark.parametrize("name", ["set.tar.gz", "set.tgz", "set.tar"])
def test_a_compressed_tar_is_refused_with_its_command(four, name):
    (folder := four / "my data").mkdir()
    with tarfile.open(folder / name, "w:gz") as archive:
        archive.add(four / "a.png", "a.png")
    for source in (folder / name, folder):
        with pytest.raises(ValueError, match=f"tar -xf '{folder / name}' -C '{folder}'"):
            open_images(source)


def test_shards_are_indexed_once_and_again_when_they_change(tmp_path, monkeypatch):
    shard = tar(tmp_path / "s.tar", {"1.png": noise(0)})
    assert seeds(open_images(shard)) == [0]
    with monkeypatch.context() as patch:
        patch.setattr(tarfile, "open", None)
        assert seeds(open_images(shard)) == [0]
    assert seeds(open_images(tar(shard, {"0.png": noise(2), "1.png": noise(1)}))) == [2, 1]


@pytest.mark.slow
def test_shards_are_indexed_by_several_processes(tmp_path, monkeypatch):
    for seed in range(3):
        tar(tmp_path / f"s-{seed}.tar", {f"{seed}.png": noise(seed), f"{seed}.cls": b"%d" % seed})
    monkeypatch.setattr(archives, "_WORTH_PROCESSES", 0)
    monkeypatch.setattr(tarfile, "open", None)  # in this process
    images = open_images(tmp_path)
    assert seeds(images) == images.labels.tolist() == [0, 1, 2]


def test_previews_beside_shards_are_refused_and_a_download_beside_its_copy_is_not(tmp_path):
    files = {f"{seed}.png": noise(seed) for seed in range(4)}
    tar(write(tmp_path, {"preview.png": noise(9)}) / "s.tar", files)
    with pytest.raises(ValueError, match=r"1 image beside 1 archive that hold 4.*\*\.tar.*\*\.png"):
        open_images(tmp_path)
    assert seeds(open_images(f"{tmp_path}/*.tar")) == [0, 1, 2, 3]
    assert "1 other file (1 .tar)" in open_images(write(tmp_path, files)).summary()


@pytest.mark.parametrize(
    ("image", "its_mask", "classes"),
    [
        ("image/{}.png", "label/{}.png", []),
        ("set/images/{}.png", "set/masks/other_{}.png", []),
        ("photos/{}.png", "gt/{}_mask.png", []),
        ("images/{}.png", "outlines/{}.png", []),
        ("{}/images/1.png", "{}/masks/1.png", []),
        ("{}.bmp", "{}.png", []),
        ("{1}/{0}.png", "{1}/{0}_mask.png", ["benign", "malignant"]),
        ("images/{1}/{0}.png", "masks/{1}/{0}.png", ["benign", "malignant"]),
    ],
)
def test_masks_are_left_out_aloud(tmp_path, image, its_mask, classes):
    files = {}
    for seed in range(4):
        place = seed, ["benign", "malignant"][seed // 2]
        files |= {image.format(*place): noise(seed), its_mask.format(*place): mask(seed)}
    for source in (write(tmp_path / "d", files), f"{tmp_path}/d/**/*", zipped(tmp_path / "d.zip", files)):
        with pytest.warns(UserWarning, match="4 masks"):
            images = open_images(source)
        assert seeds(images) == [0, 1, 2, 3] and images.classes == classes


@pytest.mark.parametrize(
    "folders",
    [["mask", "bare"], ["label_0", "label_1"], ["with_mask", "without_mask"], ["good_images", "label_missing"]],
)
def test_classes_with_names_like_masks_are_classes(tmp_path, folders):
    write(tmp_path, {f"{folder}/{n}.png": noise(2 * place + n) for place, folder in enumerate(folders) for n in (0, 1)})
    assert open_images(tmp_path).classes == sorted(folders) and len(open_images(tmp_path)) == 4


@pytest.mark.parametrize(("image", "other"), [("{}.bmp", "{}.png"), ("images/{}.png", "depth/{}.png")])
def test_twins_that_may_or_may_not_be_masks_are_refused(tmp_path, image, other):
    write(tmp_path, {name.format(n): noise(n) for name in (image, other) for n in range(3)})
    with pytest.raises(ValueError, match="masks or copies"):
        open_images(tmp_path)


def test_files_that_are_not_read_are_counted(tmp_path):
    write(tmp_path, {"a.png": noise(0), "1.nii": "", "2.nii": "", "3.npy": ""})
    with pytest.warns(UserWarning, match=r"3 other files \(2 \.nii, 1 \.npy\)"):
        assert "3 other files" in open_images(tmp_path).summary()


def test_input_past_a_limit_is_refused_at_once(four):
    for first in range(9):
        (four / f"loop/{first}").mkdir(parents=True)
        for second in range(9):
            (four / f"loop/{first}/to{second}").symlink_to(f"../{second}")
    (four / "deep" / ("d/" * 101)).mkdir(parents=True)
    write(four, {"wide.csv": "a.png" + ",1" * 16_383})
    sources = ["loop/**/*.png", "loop", "{0..9999999999}.tar", "{0..999}{0..999}", "deep", "wide.csv", "**/*/" * 4]
    for source in sources:
        with pytest.raises(ValueError, match="limit"):
            open_images(f"{four}/{source}")


def test_a_simple_loop_of_links_is_walked_once(four):
    (four / "again").symlink_to(four)
    (four / "itself").symlink_to(four / "itself")
    assert seeds(open_images(f"{four}/**/*.png")) == [0, 1, 2, 3]


def test_subsets_keep_their_columns(four):
    images = open_images(four).with_columns({"year": [2016, 2017, 2018, 2019], "label": list("xyxy")})
    for rows in (slice(1, None, 2), [1, -1], np.array([False, True, False, True]), images.table.label == "y"):
        part = images[rows]
        assert seeds(part) == [1, 3] and cells(part, "year") == [2017, 2019] and part.classes == ["x", "y"]
    assert seeds(images[2]) == [2] and images["year"].sum() == 8070
    with pytest.raises(IndexError, match="Give one value a row"):
        images[[True, False]]
    with pytest.raises(ValueError, match="3 values for 4 rows"):
        images.with_columns({"year": [1, 2, 3]})


def test_columns_are_joined_by_path_however_it_is_spelt(four, tmp_path_factory):
    (link := tmp_path_factory.mktemp("elsewhere") / "link").symlink_to(four)
    images = open_images(four).with_columns({"label": "x"})
    for names in (["c", "a"], ["c.png", "a.png"], [four / "c.png", four / "a.png"], [link / "c.png", link / "a.png"]):
        joined = images.with_columns(pd.DataFrame({"path": names, "dose": [3, 1], "label": ["z", "y"]}))
        assert cells(joined, "dose") == [1, None, 3, None] and cells(joined, "label") == list("yxzx")
    more = joined.with_columns(write(four, {"t.csv": "file,dose\nb.png,2\n"}) / "t.csv")
    assert cells(more, "dose") == [1, 2, 3, None]
    with pytest.raises(ValueError, match="No row of a DataFrame names one of these images"):
        images.with_columns(pd.DataFrame({"path": ["z.png"], "dose": [1]}))


def test_joined_sources_keep_every_column(four):
    first, second = table(four, "path,site\na.png,1\n"), table(four, "path,site,year\nb.png,x,2020\n")
    both = open_images([first, second, four / "c.png"])
    assert cells(both, "site") == ["1", "x", None] and cells(both, "year") == [None, 2020, None]
    with pytest.warns(UserWarning, match="5 rows for 4 images"):
        assert cells(open_images([four, second]), "year") == [None, 2020, None, None]


def test_names_that_are_not_utf8_survive_the_table(tmp_path):
    odd = os.fsdecode(b"\xff")
    images = open_images(write(tmp_path / "d", {f"{odd}/{odd}.png": noise(0), "b/1.png": noise(1)}))
    stored = sslnb.Features.in_memory({"x": np.eye(2)}, metadata=images.metadata).save(tmp_path / "out")
    assert stored.paths == images.paths and cells(stored, "label") == ["b", odd]
    assert seeds(open_images(stored.table.drop(columns="label"))) == [1, 0] and images.summary().encode()


def test_a_folder_called_none_is_that_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(f"{tiny['data']}/train", tmp_path / "none").parent)
    run = sslnb.train(**tiny | {"data": "none", "steps": 1, "eval_every": 0})
    assert run.read("run")["contents"]["data"]["images"] == 72
