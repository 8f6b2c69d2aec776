"""Result folders and their exports: whole or refused, never stale, and never at the cost of someone's files."""

import csv
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import NAMES, fake_run, planted_features, predictions_of
from sklearn.metrics import confusion_matrix

import sslnb
from sslnb import Clusters, Features, Predictions, Score
from sslnb.data.sources import sample_folder
from sslnb.data.tables.labels import encode_labels
from sslnb.data.tables.paths import Paths


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_blocks_round_trip(tmp_path):
    random = np.random.default_rng(0)
    layers = {"../res4:none": random.random((7, 3, 2, 2)).astype(np.float16), "../res4/none": random.random((4, 7)).T}
    about = {"classes": ["a", "b"], "skipped": {"bad\udcff.jpg": "truncated"}, "source": {"value_range": [0, 4095]}}
    blocks = ({name: array[a:b] for name, array in layers.items()} for a, b in [(0, 3), (3, 3), (3, 7)])
    paths, labels = [f"é\udcff/{i}.jpg" for i in range(7)], [0, 1, -1, 0, 1, 1, 0]
    Features.write(tmp_path / "out", blocks, rows=7, paths=iter(paths), labels=labels, **about)
    stored = Features(tmp_path / "out")
    assert stored.layers == list(layers) and [entry.name for entry in tmp_path.iterdir()] == ["out"]
    for name, array in layers.items():
        assert isinstance(stored[name], np.memmap) and stored[name].dtype == array.dtype
        assert np.array_equal(stored[name], array)
    assert stored.paths == paths and stored.labels.tolist() == labels and stored.labels.dtype == np.int64
    assert {name: getattr(stored, name) for name in about} == about


def test_writing_holds_one_block_at_a_time(tmp_path):
    blocks = ({"res5": np.ones((1000, 64), np.float32)} for _ in range(200))
    tracemalloc.start()
    stored = Features.write(tmp_path, blocks, rows=200_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stored.array.nbytes / 20


def test_a_new_result_moves_only_the_old_one(tmp_path):
    (tmp_path / ".parts").mkdir()
    old = Features.from_arrays({"a": np.eye(3), "b": np.eye(3)}, [0, 1, 2], list("xyz")).save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert old.save(tmp_path).paths == list("xyz")
    new = Features.from_arrays({"c": np.ones((2, 2))}).save(tmp_path)
    assert (new.layers, new.labels, new.paths) == (["c"], None, None) and np.array_equal(old.array, np.eye(3))
    names = {entry.name for entry in tmp_path.iterdir()}
    assert names == {".parts", ".writer.lease", "notes.txt", "0_c.npy", "table.parquet", "result.json", "replaced-1"}


def test_other_things_are_never_overwritten(tmp_path):
    features = Features.from_arrays(np.eye(3), [0, 1, 2])
    sslnb.kmeans(features, 2, out=tmp_path / "clusters")
    Features.from_arrays({"a": np.eye(3)}).save(tmp_path / "mixed")
    (tmp_path / "own").mkdir()
    for name in ("own", "mixed"):
        np.save(tmp_path / name / "0_features.npy", [7])
    for name, message in [("clusters", "holds sslnb clusters"), ("own", "holds 0_features"), ("mixed", "not part of")]:
        before = contents(tmp_path / name)
        with pytest.raises((FileExistsError, ValueError), match=message):
            features.save(tmp_path / name)
        assert contents(tmp_path / name) == before


def test_named_clusters_outlive_whatever_is_saved_over_them(tmp_path, caplog):
    points = np.random.default_rng(0).normal(size=(30, 4))
    features = Features.from_arrays(points, paths=[f"{row}.jpg" for row in range(30)])
    first = sslnb.kmeans(features, 3, out=tmp_path / "out")
    explorer = sslnb.explore(tmp_path / "out")
    explorer.rename(1, "cats")
    explorer.merge(2, into=1)
    explorer.exclude([7])

    again = sslnb.kmeans(features, 3, out=tmp_path / "out")
    assert sslnb.explore(again.path).names == {1: "cats"} and not list(tmp_path.glob("out/replaced*"))
    assert not caplog.text

    other_k = sslnb.explore(sslnb.kmeans(features, 5, out=tmp_path / "out").path)
    assert other_k.names == {} and other_k.excluded.paths == ["7.jpg"] and "replaced-1" in caplog.text
    fewer = Features.from_arrays(points[1:], paths=features.paths[1:])
    assert len(sslnb.kmeans(fewer, 3).save(tmp_path / "out")) == 29

    kept = sslnb.explore(tmp_path / "out" / "replaced-1")
    assert kept.names == {1: "cats"} and kept.excluded.paths == ["7.jpg"] and len(kept.edits.log.standing()) == 3
    assert np.array_equal(kept.clusters.assignments, first.assignments)
    assert Clusters(tmp_path / "out" / "replaced-2").k == 5


def test_a_folder_of_something_else_says_what_is_wanted(tmp_path):
    (tmp_path / "a.jpg").touch()
    with pytest.raises(ValueError, match=r"holds no features\. Give what sslnb\.extract_features"):
        Features(tmp_path)
    (tmp_path / "run.json").touch()
    with pytest.raises(ValueError, match=r"is a run, not clusters\. Give what sslnb\.kmeans"):
        Clusters(tmp_path)


@pytest.mark.parametrize("second", [{"a": np.ones((1, 3))}, {"b": np.ones((1, 2))}, {"a": np.ones((2, 2))}])
def test_blocks_that_do_not_fit_are_refused(tmp_path, second):
    with pytest.raises(ValueError, match="rows"):
        Features.write(tmp_path, [{"a": np.ones((1, 2))}, second], rows=2)
    assert [entry.name for entry in tmp_path.iterdir()] == [".writer.lease"]


def test_a_file_cut_short_is_named(tmp_path):
    Features.from_arrays(np.eye(30)).save(tmp_path)
    (tmp_path / "0_features.npy").write_bytes((tmp_path / "0_features.npy").read_bytes()[:500])
    with pytest.raises(ValueError, match=r"0_features\.npy is missing or cut short"):
        Features(tmp_path)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.text()), st.slices(8))
def test_packed_paths_act_as_a_list(names, part):
    paths = Paths.of(names)
    assert list(paths) == names and list(paths[part]) == names[part]


@pytest.mark.parametrize(
    ("labels", "numbers", "classes"),
    [
        (["b", "", "a", None, float("nan")], [1, -1, 0, -1, -1], ["a", "b"]),
        (np.array([[1.0], [np.nan], [0.0]]), [1, -1, 0], ["0", "1"]),
        ([1, None, 1], [1, -1, 1], ["0", "1"]),
        ([10**12, 5, -1], [1, 0, -1], ["5", str(10**12)]),
    ],
)
def test_labels_as_users_give_them(labels, numbers, classes):
    found = encode_labels(labels)
    assert (found[0].tolist(), found[1]) == (numbers, classes)


def test_predictions_are_scored_by_name_and_survive_saving(tmp_path):
    softmax = np.tile(np.arange(7, 0, -1) / 28, (5, 1))
    Predictions.in_memory(
        Predictions.block(softmax, k=1),
        model_classes=["=1+1", *"bcdefg"],
        paths=["@a.jpg", "-b.jpg", "+c.jpg", 'd,"\n.jpg', "e.jpg"],
        labels=["=1+1", "e", "f", "new", None],
    ).save(tmp_path / "out")
    predictions = Predictions(tmp_path / "out")
    assert (predictions.score.top1, predictions.score.top5) == (1 / 4, 2 / 4)
    with predictions.to_csv(tmp_path / "table.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["path", "label", "confidence", "true_label", "split"]
    assert rows[0] == ["'@a.jpg", "'=1+1", "0.25", "'=1+1", "train"]
    assert [row[0] for row in rows[1:]] == ["'-b.jpg", "'+c.jpg", 'd,"\n.jpg', "e.jpg"]
    assert Predictions.in_memory(Predictions.block(softmax)).score is None


def test_the_confusion_matrix_agrees_with_scikit_learn(tmp_path):
    predictions = predictions_of(planted_features(tmp_path))
    matrix, true = predictions.confusion(), [NAMES[label] for label in predictions.labels]
    assert np.array_equal(matrix.counts, confusion_matrix(true, predictions.names, labels=matrix.names))
    assert np.allclose(matrix.shares, confusion_matrix(true, predictions.names, labels=matrix.names, normalize="true"))


@pytest.mark.slow
def test_opening_and_summarising_import_neither_torch_nor_matplotlib(tmp_path):
    features = planted_features(tmp_path)
    predictions_of(features).save(tmp_path / "predictions")
    Clusters.in_memory({"assignments": features.labels}, **features.about()).save(tmp_path / "clusters")
    fake_run(tmp_path / "run", [{"step": 1, "loss": 3.0}], method="simclr", trunk="convnet")
    code = """
import sys, sslnb
opened = [sslnb.Features("features"), sslnb.Predictions("predictions"), sslnb.Clusters("clusters"), sslnb.Run("run")]
assert not {"torch", "matplotlib", "pandas", "sslnb.data.images"} & set(sys.modules)
assert all(repr(each) and each._repr_html_() for each in opened)
assert not {"torch", "matplotlib"} & set(sys.modules)
assert opened[2].show()._repr_png_() and "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_probe_score_survives_saving(tmp_path):
    features = Features.from_arrays({"a": np.eye(2).repeat(5, 0), "b": np.ones((10, 2))}, np.arange(10) // 5)
    score = sslnb.linear_probe(features, features[:], C=np.float32(1))
    score.save(tmp_path / "probe.json")
    assert Score.load(tmp_path / "probe.json") == score and (score.top1, score.layers["b"].top1) == (1, 0.5)


@pytest.fixture
def clusters():
    paths = sorted(map(str, sample_folder("photos").glob("*.jpg")))
    arrays = {"assignments": np.array([2, 0, 2, 1]), "similarities": np.array([0.5, 1, 0.9, 1])}
    return Clusters.in_memory(arrays, paths=paths)


@pytest.mark.parametrize("export", [Clusters.save_as_dataset, lambda c, folder: c.to_csv(folder / "clusters.csv")])
def test_exported_clusters_open_as_a_data_set(clusters, tmp_path, export):
    images = sslnb.open_images(export(clusters, tmp_path))
    names = {path: images.classes[label] for path, label in zip(images.paths, images.labels, strict=True)}
    assert names == dict(zip(clusters.paths, "2021", strict=True))


def test_links_are_replaced_but_files_among_them_are_not(clusters, tmp_path):
    clusters.save_as_links(tmp_path)
    assert [str(link.readlink()) for link in sorted((tmp_path / "2").iterdir())] == clusters.paths[[2, 0]]
    together = Clusters.in_memory({"assignments": np.zeros(4, int)}, paths=clusters.paths)
    together.save_as_links(tmp_path)
    assert [link.parent.name for link in tmp_path.glob("*/*")] == ["0"] * 4
    (tmp_path / "0" / "mine.jpg").write_text("mine")
    with pytest.raises(FileExistsError, match=r"mine\.jpg"):
        clusters.save_as_links(tmp_path)
    assert len(list(tmp_path.glob("*/*"))) == 5
