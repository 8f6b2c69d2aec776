"A held-out image never reaches a training batch, and nothing is scored against itself or chosen by test images."

import itertools
import json
import shutil
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import FakeData, ImageFolder

import sslnb
from sslnb import Clusters, Features, open_images
from sslnb.figures.curves import panels
from sslnb.results.run import History
from sslnb.runtime.ranks import World
from sslnb.settings import Settings, validate
from sslnb.training.plan import make_plan, open_data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = {"preset": "quick", "trunk_args": {"widths": [4], "strides": [2], "neck": []}, "image_size": 8, "device": "cpu"}
COUNT = 24


def make_photos(root):
    "Image n is the flat grey 10 n, which no crop changes. The last six are the test split."
    for n in range(COUNT):
        (folder := root / ("train" if n < 18 else "test") / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 10 * n).save(folder / f"{n:02}.png")
    return root


def numbers(images):
    return [int(images.read(row)[0, 0, 0]) // 10 for row in range(len(images))]


def trained_on(data, **more):
    "The images in the batches of a whole run."
    asked = {"data": data, "batch_size": 2, "epochs": 4, "transform": transforms.Resize(8), "workers": 0}
    plan = make_plan(validate(Settings, SMALL | asked | {"cache": False} | more))
    prepared, seen = plan.method.trunk.preprocessing, set()
    with closing(plan.loader(World()).batches(plan.sampler(World()))) as batches:
        for batch in batches:
            greys = 255 * (batch.views[0][:, 0, 0, 0] * prepared.std[0] + prepared.mean[0])
            seen.update((greys / 10).round().int().tolist())
    return seen


@pytest.fixture
def photos(tmp_path):
    return make_photos(tmp_path / "photos")


def as_result(images):
    return Clusters.in_memory({"assignments": np.arange(len(images)) % 2}, metadata=images.metadata)


def through_explorer(images, place):
    return sslnb.explore(as_result(images), edits=place / "edits").export(place / "list.csv")


def through_frame(images, place):
    images.table.to_parquet(place / "list.parquet")
    return place / "list.parquet"


def through_vissl(images, place):
    return sslnb.write_vissl(
        Features.in_memory({"x": np.ones((len(images), 2))}, metadata=images.metadata), place / "v"
    )


EXPORTS = {
    "csv": lambda images, place: as_result(images).to_csv(place / "list.csv"),
    "dataset": lambda images, place: as_result(images).save_as_dataset(place / "set"),
    "links": lambda images, place: as_result(images).save_as_links(place / "links"),
    "stored": lambda images, place: Clusters(as_result(images).save(place / "clusters").path),
    "its table": lambda images, place: as_result(images).save(place / "clusters").path / "table.parquet",
    "frame": lambda images, place: images.table,
    "parquet": through_frame,
    "explorer": through_explorer,
    "vissl": through_vissl,
}


def unmarked(images, place, how):
    "The same images somewhere else, with nothing in their paths to say which are held out."
    for row, path in enumerate(images.paths):
        file = place / f"{row}.png"
        if how == "symlink":
            file.symlink_to(path)
        elif how == "hardlink":
            file.hardlink_to(Path(path).resolve())
        else:
            shutil.copy(path, file)
    return Path(shutil.make_archive(place, how, place)) if how in ("zip", "tar") else place


@settings(derandomize=True, max_examples=120, database=None, deadline=None)
@given(st.data())
def test_a_held_out_image_never_reaches_a_training_batch(data):
    def one_of(*options):
        return data.draw(st.sampled_from(options))

    with TemporaryDirectory() as scratch:
        photos, counter = make_photos(Path(scratch, "photos")), itertools.count()

        def place():
            (folder := Path(scratch, f"step{next(counter)}")).mkdir()
            return folder

        files = sorted(photos.glob("*/*/*.png"))
        flags = pd.DataFrame({"path": files, "is_test": [int(file.stem) >= 18 for file in files]})
        images = everything = open_images(one_of(photos, f"{photos}/**/*.png", files, flags), "all")
        images = images.with_columns({"site": [number // 3 for number in numbers(images)]})
        held, val_data, are_files = set(range(18, COUNT)), None, True
        for step in data.draw(st.lists(st.sampled_from(["subset", "hold", "export", "join", "columns"]), max_size=5)):
            if step == "subset":  # An export can only speak of its own rows, so the held-out ones are kept for it.
                mask = np.array(data.draw(st.lists(st.booleans(), min_size=len(images), max_size=len(images))))
                images = images[mask | np.isin(numbers(images), [0, 1, 2, 3, 6, 9, *held])]
            elif step == "hold" and images["site"][images["split"] == "train"].nunique() > 2:
                by = one_of(None, "site") if images["site"].notna().all() else None
                parts = images.hold_out(0.45, by, one_of(0, 1), one_of("val", "test"))
                held |= set(numbers(parts[1]))
                images = open_images(list(parts))
            elif step == "export" and are_files:
                images = open_images(EXPORTS[one_of(*EXPORTS)](images, place()), "all")
                assert images["site"].notna().any()
            elif step == "join":
                how = one_of("symlink", "hardlink", "copy", "zip", "tar")
                other = unmarked(everything[one_of(slice(0, 9), slice(12, None), slice(None))], place(), how)
                images = open_images(data.draw(st.permutations([images, open_images(other)])))
                are_files &= how not in ("zip", "tar")
            elif step == "columns":
                images = images.with_columns(images.table.assign(split="train").drop(columns="label"))
        if one_of(False, True):
            val_data = unmarked(everything[7:9], place(), one_of("symlink", "copy", "zip"))
            held |= set(numbers(everything[7:9]))
        source = one_of(images, images[images["split"] == "train"], images.table)
        if len(free := set(numbers(images)) - held) > 1:
            assert set(numbers(open_data(Settings(data=source, val_data=val_data)).images)) == free
            assert trained_on(source, val_data=val_data) <= free


@pytest.mark.parametrize("export", EXPORTS)
def test_every_export_keeps_splits_and_columns(photos, tmp_path, export):
    images = open_images(photos, "all")
    images = images.with_columns({"year": [2000 + number for number in numbers(images)], "note": "=1+1"})
    source = EXPORTS[export](open_images(list(images.hold_out(0.5))), tmp_path)
    again = open_images(source, "all")
    found = again.table.assign(number=numbers(again))
    assert len(found) == COUNT and (found["year"] == 2000 + found["number"]).all() and set(found["note"]) == {"=1+1"}
    assert found["split"].value_counts().to_dict() == {"train": 12, "val": 6, "test": 6}
    assert trained_on(source) == set(found["number"][found["split"] == "train"])


@pytest.mark.parametrize("way", ["link", "copy", "list", "Subset", "transformed Subset", "subclass"])
def test_val_data_is_not_trained_on_however_it_is_reached(photos, tmp_path, way):
    class WithPaths(ImageFolder):
        pass

    data, inside = photos / "train", photos / "train/b"
    if way in ("link", "copy"):
        val_data = tmp_path / "elsewhere"
        val_data.symlink_to(inside) if way == "link" else shutil.copytree(inside, val_data)
    elif way == "list":
        val_data = sorted(inside.iterdir())
    else:
        kind, transform = (
            WithPaths if way == "subclass" else ImageFolder,
            None if way == "Subset" else transforms.ToTensor(),
        )
        data, val_data = kind(data, transform), Subset(kind(data), range(9, 18))
    assert trained_on(data, val_data=val_data) == set(range(0, 18, 2))


def test_the_overlap_is_looked_for_once_and_again_when_a_file_changes(photos, monkeypatch):
    monkeypatch.setattr("sslnb.data.storage._TICK_NS", 0)
    assert len(open_data(Settings(data=photos)).images) == 18
    with monkeypatch.context() as patch:
        patch.setattr("sslnb.data.storage.Files.stored", None)
        assert len(open_data(Settings(data=photos)).images) == 18
    shutil.copy(photos / "train/a/00.png", photos / "test/a/18.png")
    for _ in range(2):
        assert numbers(open_data(Settings(data=photos)).images)[:2] == [2, 4]


def test_files_that_agree_in_size_and_in_the_middle_are_told_apart(tmp_path):
    for name, corner in [("train/1.bmp", 0), ("train/2.bmp", 1), ("train/3.bmp", 2), ("test/1.bmp", 1)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        picture = Image.new("L", (200, 200))
        picture.putpixel((0, 0), corner)
        picture.save(tmp_path / name)
    assert open_data(Settings(data=tmp_path)).images.names == ["train/1.bmp", "train/3.bmp"]


class Wrapped:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return transforms.RandomHorizontalFlip()(self.inner[index])


def test_images_in_memory_are_known_by_what_they_are():
    array = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
    tensors, fake = TensorDataset(torch.from_numpy(array).permute(0, 3, 1, 2)), FakeData(12, (3, 8, 8))
    for data, val_data in [
        (array, array[8:].copy()),
        (tensors, Subset(tensors, range(8, 12))),
        (fake, Subset(fake, range(8, 12))),
    ]:
        assert [
            path.rpartition("/")[2] for path in open_data(Settings(data=data, val_data=val_data)).images.paths
        ] == list("01234567")
    pictures = list(map(Image.fromarray, array))
    for kind in (list, Wrapped):
        assert len(open_data(Settings(data=kind(pictures), val_data=kind(pictures[8:]))).images) == 8
    assert len(open_data(Settings(data=fake, val_data=FakeData(12, (3, 8, 8), random_offset=99))).images) == 12


def test_neither_the_val_nor_the_test_rows_of_val_data_are_trained_on(photos):
    rows = pd.DataFrame({"path": [photos / "train/a/00.png", photos / "train/b/01.png"], "split": ["val", "test"]})
    assert trained_on(photos / "train", val_data=rows) == set(range(2, 18))
    with pytest.raises(ValueError, match="none is left to train on"):
        trained_on(photos / "train", val_data=photos / "train")


@pytest.mark.parametrize(
    ("column", "cells", "split"),
    [
        ("is_validation", ["0", "1"], "val"),
        ("holdout", ["", "x"], "test"),
        ("test", ["False", "True"], "test"),
        ("is_training_img", ["1", "0"], "test"),
        ("Valid Set", ["no", "yes"], "val"),
        ("split", ["", "test"], "test"),
        ("remark", ["", "validation"], "val"),
        ("dataset", ["train_val", "external_test"], "test"),
        ("source", ["train", "external_test"], "test"),
        ("fold", ["3", "test"], "test"),
        ("test_flag", ["0", "1"], "test"),
        ("is_test_patient", ["0", "1"], "test"),
        ("is_dev", ["0", "1"], "val"),
        ("Usage", ["Training", "PublicTest"], "test"),
    ],
)
def test_a_column_that_marks_held_out_rows(photos, column, cells, split):
    rows = [f"{path},{cells[int(path.stem) == 4]}" for path in sorted(photos.glob("train/*/*"))]
    (photos / "list.csv").write_text("\n".join([f"path,{column}", *rows]))
    assert numbers(open_images(photos / "list.csv", split)) == [4] and len(open_images(photos / "list.csv")) == 17
    frame = pd.read_csv(photos / "list.csv", dtype=str).fillna("")
    assert numbers(open_images(frame, split)) == [4]
    assert numbers(open_images(open_images(photos).with_columns({column: frame[column]}), split)) == [4]


@pytest.mark.parametrize(("column", "cells"), [("set", ["development", "test"]), ("train_test_split", [0, 1])])
def test_a_column_that_may_mark_them_is_refused(photos, column, cells):
    with pytest.raises(ValueError, match="is no split"):
        open_images(pd.DataFrame({"path": sorted(photos.glob("train/a/*"))[:2], column: cells}))


def test_all_that_val_data_lists_is_held_out_whichever_folder_it_is_in(photos):
    files = [photos / "train/a/00.png", photos / "train/b/01.png", photos / "test/a/18.png"]
    pd.DataFrame({"path": files}).to_csv(photos / "fold0.csv")
    for val_data in (files, photos / "fold0.csv", open_images(files, "all"), open_images(files, "all").table):
        assert trained_on(photos / "train", val_data=val_data) == set(range(2, 18))
    assert trained_on(photos, val_data=photos) == trained_on(ImageFolder(photos)) == set(range(18))


def test_an_export_replaces_every_split_of_the_one_before(photos, tmp_path):
    images = open_images(photos, "all").with_columns({"year": 2020})
    as_result(images).save_as_dataset(tmp_path / "set")
    as_result(images[:4].with_columns({"split": "train"})).save_as_dataset(tmp_path / "set")
    assert open_images(tmp_path / "set", "all").table["split"].tolist() == ["train"] * 4


def test_held_out_images_are_trained_on_only_when_the_user_says_so(photos):
    assert trained_on(open_images(photos, "all")) == set(range(18))
    with pytest.raises(ValueError, match=r"with_columns\(\{'split': 'train'\}\)"):
        trained_on(open_images(photos / "test"))
    assert trained_on(open_images(photos, "all").with_columns({"split": "train"})) == set(range(COUNT))
    assert trained_on(photos / "test") == set(range(18, COUNT))


@settings(derandomize=True, max_examples=40, database=None, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=8, max_size=60), st.floats(0.05, 0.95), st.integers(0, 9))
def test_hold_out_keeps_groups_whole_and_comes_near_its_share(groups, share, seed):
    groups = [*groups, 10, 11]
    rows = Features.from_arrays(np.arange(len(groups))[:, None], np.array(groups) % 3).with_columns({"site": groups})
    train, held = rows.hold_out(share, by="site", seed=seed)
    assert sorted([*train.array[:, 0], *held.array[:, 0]]) == list(range(len(groups)))
    assert set(train.table["site"]).isdisjoint(held.table["site"])
    assert (set(train.table["split"]), set(held.table["split"])) == ({"train"}, {"val"})
    assert abs(len(held) - share * len(groups)) <= np.bincount(groups).max()
    assert held.table.equals(rows.hold_out(share, by="site", seed=seed)[1].table)


def test_hold_out_takes_from_every_class_and_refuses_what_it_cannot_keep_apart(photos):
    images = open_images(photos)
    assert np.bincount(images.hold_out(1 / 3)[1].labels).tolist() == [3, 3]
    assert numbers(images.hold_out(1 / 3, seed=1)[1]) != numbers(images.hold_out(1 / 3)[1])
    for columns, message in [({"site": "x"}, "only one value of site"), ({"site": [None, *range(17)]}, "have no site")]:
        with pytest.raises(ValueError, match=message):
            images.with_columns(columns).hold_out(0.2, by="site")
    with pytest.raises(ValueError, match="not between 0 and 1"):
        images.hold_out(20)


@pytest.fixture
def noise(tmp_path):
    "Sixty images with labels that mean nothing."
    for n, pixels in enumerate(np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)):
        (folder := tmp_path / "noise" / "abc"[n % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{n:02}.png")
    return tmp_path / "noise"


@pytest.mark.parametrize("kind", ["copied files", "arrays", "paths", "paths that are gone"])
def test_an_image_on_both_sides_does_not_vote(noise, tmp_path, kind):
    images = open_images(noise)
    pixels = np.stack([images.read(row) for row in range(60)])
    if kind.startswith("paths"):
        paths = images.paths if kind == "paths" else [f"gone/{row}.png" for row in range(60)]
        train = Features.from_arrays(pixels.reshape(60, -1) - 127.5, images.labels, paths)
        test = train[::2]
    else:
        copies = open_images(shutil.copytree(noise, tmp_path / "copy"))[::2]
        sides = [(pixels, images.labels), (pixels[::2], images.labels[::2])] if kind == "arrays" else [images, copies]
        train, test = (sslnb.extract_features("convnet", side, weights="random", image_size=8) for side in sides)
    apart = Features.from_arrays(train.array[1::2], train.labels[1::2], classes=train.classes)
    for score in (lambda *sides: sslnb.knn(*sides, k=1), sslnb.linear_probe, sslnb.low_shot):
        found = score(train, test)
        assert (found.protocol["shared_images"], found.protocol["train_images"]) == (30, 30)
        assert found.top1 == score(apart, test).top1 < 0.6
    assert sslnb.retrieval(test, train).top1 == sslnb.retrieval(test, apart).top1
    again = train[::-1]
    assert sslnb.knn(train, again, k=1).top1 == sslnb.retrieval(train).top1 < 0.6
    with pytest.raises(ValueError, match="hold_out"):
        sslnb.linear_probe(train, again)


class Worsening(sslnb.Callback):
    "Makes each evaluation's kNN look worse than the one before, and notes which images it saw."

    def __init__(self):
        self.paths = set()

    def on_evaluate(self, trainer):
        self.paths.update(trainer.evaluation.paths)
        trainer.log(1e6, knn_top1=1 / (1 + trainer.step))


def test_nothing_is_chosen_by_test_images(tiny, shapes, tmp_path):
    data = {"train": shapes / "train", "test": shapes / "val"}
    runs = {
        "val": tiny,
        "test": tiny | {"data": data},
        "named test": tiny | {"data": shapes / "train", "val_data": shutil.copytree(shapes / "val", tmp_path / "test")},
    }
    for name, asked in runs.items():
        run = sslnb.train(**asked | {"out": tmp_path / f"run {name}"}, eval_every=2, callbacks=[Worsening()])
        assert run.checkpoint("best")["step"] == (2 if name == "val" else 6)
    run = sslnb.train(**runs["test"], eval_every=2, patience=1, callbacks=[seen := Worsening()])
    assert run.read("run")["evaluated_on"] == "train" and all("/train/" in path for path in seen.paths)


def test_training_accuracy_is_called_so(tiny, capsys):
    run = sslnb.train(**tiny | {"data": f"{tiny['data']}/train"}, method="supervised")
    assert "train_top1" in run.metrics[-1] and not {"top1", "knn_top1"} & set(run.metrics[-1])
    labels = {line.label for lines in panels([History(run).read()]).values() for line in lines}
    assert "training top-1" in labels and not {"held out", "top-1"} & labels
    assert "nothing is held out" in capsys.readouterr().out


@pytest.mark.parametrize(
    "where", [{}, pytest.param({"device": "cuda", "gpus": 2}, marks=[pytest.mark.gpu, pytest.mark.slow])]
)
def test_labelled_val_data_scores_a_run_on_unlabelled_images(tiny, shapes, capsys, where):
    run = sslnb.train(**tiny | {"data": sorted(shapes.glob("train/*/*"))} | where, val_data=shapes / "val")
    features = sslnb.extract_features(run, shapes / "val", precision="fp32")
    unit = features.array / np.linalg.norm(features.array, axis=1, keepdims=True)
    similarities = unit @ unit.T - 9 * np.eye(len(unit))
    nearest = np.argsort(-similarities, axis=1)[:, :20]
    weights = np.exp(np.take_along_axis(similarities, nearest, 1) / 0.1)
    votes = np.stack([(weights * (features.labels[nearest] == label)).sum(1) for label in (0, 1)], 1)
    assert run.metrics[-1]["knn_top1"] == pytest.approx((votes.argmax(1) == features.labels).mean())
    assert "kNN is among themselves" in capsys.readouterr().out


def test_a_stored_run_that_trained_on_its_val_data_opens_but_does_not_go_on(tiny):
    run = sslnb.train(**tiny)
    record, rows = json.loads((run.path / "run.json").read_text()), run.metrics
    inside = f"{tiny['data']}/train/down"
    record["contents"]["val_data"] = {"images": 36, "fingerprint": open_images(inside).fingerprint}
    (run.path / "run.json").write_text(json.dumps(record | {"format": 1}))
    with pytest.raises(ValueError, match="was trained on images that are held out"):
        sslnb.train(**tiny, val_data=inside)
    assert sslnb.Run(run.path).metrics == rows and sslnb.load_trunk(run).dim == 16
