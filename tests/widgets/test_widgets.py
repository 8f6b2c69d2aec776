"""The widgets' state and logic, without a browser."""

import csv
import json
import shutil
import threading
from pathlib import Path

import nbformat
import numpy as np
import papermill
import pytest
from matplotlib.path import Path as Polygon
from planted import NAMES, fake_run, planted_features, predictions_of

import sslnb
from sslnb.api.explore import FeatureAnalyses
from sslnb.widgets.explorer import curation
from sslnb.widgets.explorer import view as explorer_module
from sslnb.widgets.explorer.projection import inside


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def features(tmp_path):
    return planted_features(tmp_path)


@pytest.fixture
def clusters(features):
    return sslnb.kmeans(features, 3)


def listed(file):
    images = sslnb.open_images(file)
    return {Path(path).stem: images.classes[label] for path, label in zip(images.paths, images.labels, strict=True)}


def connected(view):
    "The parts that a browser would hold."
    parts = {}
    view.widget.send = lambda message, buffers: parts.update(
        json.loads(message["parts"]), **dict(zip(message["binary"], buffers, strict=True))
    )
    view.receive({"do": "_quietly_connect"})
    return parts


def test_cards_agree_with_plain_counting_after_edits(features):
    clusters = sslnb.kmeans(features, 6)
    explorer = sslnb.explore(clusters)
    explorer.merge(1, into=4)
    explorer.merge(4, into=0)
    explorer.exclude(range(0, 60, 7))
    groups = np.where(np.isin(clusters.assignments, [1, 4]), 0, clusters.assignments)
    groups[::7] = -1
    for by in ("size", "tightness", "purity"):
        explorer.receive({"do": "_sort", "args": [by, False]})
        cards, values = explorer.scene()["cards"]["cards"], []
        assert {card["cluster"] for card in cards} == {0, 2, 3, 5}
        for card in cards:
            rows = groups == card["cluster"]
            purity, tightness = (
                np.bincount(features.labels[rows]).max() / rows.sum(),
                clusters.similarities[rows].mean(),
            )
            assert (card["size"], card["tightness"], card["mix"][0][1]) == pytest.approx(
                (rows.sum(), tightness, purity)
            )
            values.append({"size": rows.sum(), "tightness": tightness, "purity": purity}[by])
        assert values == sorted(values, reverse=True)


def test_edits_stay_with_their_clustering_and_come_back(features):
    explorer = sslnb.explore(features)
    first, assignments = explorer.clusters.k, explorer.clusters.assignments.copy()
    explorer.rename(0, "mine")
    explorer.exclude([5])
    explorer.cluster(3)
    explorer.wait()
    assert explorer.names == {} and explorer.excluded.rows.tolist() == [5]
    explorer.rename(1, "other")

    restarted = sslnb.explore(features.path)
    assert (restarted.clusters.k, restarted.names) == (3, {1: "other"})
    restarted.cluster(first)
    assert restarted.names == {0: "mine"} and np.array_equal(restarted.clusters.assignments, assignments)
    restarted.undo()
    restarted.undo()
    assert restarted.names == {} and not len(restarted.excluded)
    assert sslnb.explore(features).names == {1: "other"}


def test_edits_never_reach_other_clusters_or_images(features, clusters):
    explorer = sslnb.explore(clusters, edits="edits")
    explorer.rename(0, "mine")
    explorer.exclude([3])
    renumbered = sslnb.Clusters.in_memory({"assignments": 2 - clusters.assignments}, **features.about())
    assert sslnb.explore(renumbered, edits="edits").names == {}
    others = sslnb.Features.from_arrays(features.array, paths=features.paths[::-1])
    assert sslnb.explore(others, edits="edits").excluded.paths == features.paths[[3]]
    explorer.receive({"do": "rename", "args": [1, "late", "the key of earlier clusters"]})
    assert explorer.names == {0: "mine"} and "was not made" in str(explorer.error)

    made_up = [f"array/{row}" for row in range(60)]
    sslnb.explore(sslnb.Features.from_arrays(features.array, paths=made_up)).exclude([3])
    assert not len(sslnb.explore(sslnb.Features.from_arrays(-features.array, paths=made_up)).excluded)
    assert len(sslnb.explore(sslnb.Features.from_arrays(features.array, paths=made_up)).excluded) == 1


def test_two_explorers_keep_each_others_edits(clusters):
    one, two = sslnb.explore(clusters), sslnb.explore(clusters)
    one.rename(0, "a")
    two.rename(1, "b")
    assert {"a", "b"} < set(listed(one.export("both.csv")).values())


def test_an_edit_that_cannot_be_saved_is_not_made(clusters):
    Path("file").touch()
    explorer = sslnb.explore(clusters, edits="file")
    with pytest.raises(OSError, match="cannot be saved"):
        explorer.rename(0, "lost")
    assert explorer.names == {}


def test_edits_of_a_newer_format_are_refused(clusters):
    explorer = sslnb.explore(clusters)
    explorer.exclude([0])
    (file,) = explorer.edits.log.folders[0].glob("*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match="Upgrade sslnb"):
        sslnb.explore(clusters)


def test_exports_are_lists_that_train_takes_and_sources_are_untouched(clusters, tiny):
    before = {path: path.read_bytes() for path in Path("images").iterdir()}
    explorer = sslnb.explore(clusters)
    for cluster, name in enumerate(NAMES):
        explorer.rename(cluster, name)
    explorer.exclude([0, 59])
    file = explorer.export("all.csv")
    assert listed(file) == {str(row): NAMES[clusters.assignments[row]] for row in range(1, 59)}
    assert not any(cell.startswith("=") for row in csv.reader(file.read_text().splitlines()) for cell in row)
    explorer.show([2, 0, 30])
    assert listed(explorer.export("some.csv", selection=True, labels="original")) == {"2": "$x_$", "30": "$x_$"}
    with pytest.raises(FileExistsError):
        explorer.export("all.csv")
    with pytest.raises(ValueError, match=r"must end in \.csv"):
        explorer.export("images/1.png", overwrite=True)
    run = sslnb.train(**tiny | {"data": file, "method": "supervised", "steps": 1, "workers": 0})
    assert sorted(run.read("run")["task"]["classes"]) == sorted(NAMES)
    assert before == {path: path.read_bytes() for path in Path("images").iterdir()}


def test_views_find_what_was_planted(clusters):
    explorer = sslnb.explore(clusters)
    explorer.view("wrong labels")
    explorer.wait()
    assert explorer.selection.rows.tolist() == [2] and explorer.scene()["tiles"][0]["note"] == f"→ {NAMES[0]}"
    explorer.view("duplicates")
    explorer.wait()
    explorer.receive({"do": "_tick_copies"})
    explorer.exclude()
    explorer.view("excluded")
    assert explorer.selection.rows.tolist() == [1]
    explorer.restore()
    explorer.view("outliers")
    explorer.wait()
    assert explorer.selection.rows[:50].tolist() == sslnb.find_outliers(clusters.features).rows.tolist()


def test_a_click_starts_no_search_that_takes_hours(clusters, monkeypatch):
    monkeypatch.setattr(explorer_module, "MOST_COMPARED", 10)
    explorer = sslnb.explore(clusters)
    with pytest.raises(ValueError, match=r"sslnb\.find_wrong_labels"):
        explorer.view("wrong labels")
    explorer.view("outliers")
    assert explorer.selection.rows[0] == clusters.similarities.argmin()


def test_errors_are_shown_and_only_actions_can_be_called(clusters):
    explorer = sslnb.explore(clusters)
    parts = connected(explorer)
    explorer.receive({"do": "open", "args": [7]})
    assert parts["status"]["failed"] and "no cluster 7" in parts["status"]["text"]
    explorer.receive({"do": "still"})
    assert "not something that this view does" in parts["status"]["text"]
    explorer.receive({"do": "cluster", "args": [1000]})
    with pytest.raises(ValueError, match="1000"):
        explorer.wait()
    assert "1000" in parts["status"]["text"] and explorer.clusters.k == 3
    explorer.receive({"do": "open", "args": [1]})
    assert not parts["status"]["failed"] and parts["shelf"]["title"] == "cluster 1"


def test_the_layout_does_not_hold_up_the_rest(clusters, monkeypatch):
    go = threading.Event()
    monkeypatch.setattr(explorer_module, "lay_out", lambda array: go.wait(60) and np.zeros((60, 2), np.uint16))
    explorer = sslnb.explore(clusters)
    parts = connected(explorer)
    explorer.receive({"do": "_quietly_start_map"})
    explorer.open(2)
    assert parts["shelf"]["cluster"] == 2 and "places" not in parts
    go.set()
    explorer.wait()
    assert np.flatnonzero(np.unpackbits(np.frombuffer(parts["chosen"], np.uint8))).tolist() == sorted(
        clusters.members(2)
    )


def test_nothing_is_named_or_exported_before_the_clusters_are_there(features, monkeypatch):
    go, made = threading.Event(), sslnb.kmeans(features, 3)
    monkeypatch.setattr(curation, "_AT_ONCE", 10)
    monkeypatch.setattr(FeatureAnalyses, "cluster", lambda self, k: go.wait(60) and made)
    explorer = sslnb.explore(features)
    for call in (lambda: explorer.rename(0, "mine"), lambda: explorer.merge(1, 0), lambda: explorer.export("a.csv")):
        with pytest.raises(ValueError, match="not clustered yet"):
            call()
    go.set()
    explorer.wait()
    assert len(set(listed(explorer.export("a.csv")).values())) == 3


@pytest.mark.parametrize("array", [np.ones((1, 4)), np.eye(2), np.ones((9, 4)), np.arange(1.0, 7)[:, None]])
def test_tiny_and_degenerate_sets_can_be_explored(array):
    explorer = sslnb.explore(array)
    parts = connected(explorer)
    assert explorer.places.shape == (len(array), 2) and "no image paths" in parts["problem"]
    explorer.exclude(range(len(array)))
    assert parts["tiles"] == [] and not parts["status"]["failed"]


def test_moved_images_are_named_and_can_be_pointed_at(clusters):
    Path("elsewhere").mkdir()
    new = Path(shutil.move("images", "elsewhere/renamed")).absolute()
    with pytest.raises(FileNotFoundError, match="give the new folder"):
        clusters.show()
    explorer = sslnb.explore(clusters)
    assert "no longer there" in explorer.scene()["problem"]
    with pytest.raises(FileNotFoundError, match="does not hold these images"):
        explorer.relocate("features")
    explorer.relocate(new)
    assert clusters.show()._repr_png_() and explorer.selection.paths[0].startswith(str(new))
    assert all(tile["url"] for tile in explorer.scene()["tiles"])
    assert sslnb.open_images(explorer.export("moved.csv")).paths[0] == str(new / "0.png")
    explorer.view("duplicates")
    explorer.wait()
    assert explorer.selection.rows.tolist() == [0, 1]


def test_rows_from_an_array_show_once_it_is_given():
    array = np.random.default_rng(0).integers(256, size=(12, 16, 16, 3), dtype=np.uint8)
    clusters = sslnb.kmeans(sslnb.extract_features("convnet", array, weights=None, workers=0), 2)
    with pytest.raises(FileNotFoundError, match="Pass it as images="):
        clusters.show()
    assert clusters.show(0, images=array)._repr_png_() and "12 images" in clusters._repr_html_()
    explorer = sslnb.explore(clusters, images=array)
    assert all(tile["url"] for tile in explorer.scene()["tiles"])
    with pytest.raises(ValueError, match="are not files"):
        explorer.export("list.csv")


def test_search_finds_the_runs_model_and_refuses_another(tiny, shapes):
    run = sslnb.train(**tiny | {"workers": 0})
    features = sslnb.extract_features(run, shapes, workers=0, precision="fp32")
    explorer = sslnb.explore(features)
    explorer.search(shutil.copy(features.paths[9], "outside.png"))
    explorer.wait()
    assert explorer.selection.rows[0] == 9
    explorer = sslnb.explore(features, model=sslnb.load_trunk(run, weights=None))
    explorer.search("outside.png")
    with pytest.raises(ValueError, match="does not give these features"):
        explorer.wait()


def test_a_cell_of_the_confusion_matrix_holds_the_images_that_it_counts(features):
    predictions, true = predictions_of(features), [NAMES[label] for label in features.labels]
    explorer = sslnb.explore(predictions)
    explorer.receive({"do": "_open_cell", "args": [0, 2]})
    count = len(explorer.selection)
    assert count == predictions.confusion().counts[0, 2] == explorer.scene()["confusion"]["counts"][0][2]
    assert {(true[row], predictions.names[row]) for row in explorer.selection.rows} == {(NAMES[2], NAMES[0])}
    explorer.exclude(explorer.selection[:1])
    assert explorer.scene()["confusion"]["counts"][0][2] == count - 1


def test_names_stay_text_in_the_still(clusters):
    markup = sslnb.explore(clusters).still()
    assert "&lt;img src=x&gt;" in markup and "<img src=x" not in markup and "data:image" in markup


def test_watch_shows_the_settings_that_differ_and_waits_for_a_run():
    one = fake_run("$x_$", [{"step": 1, "loss": 3.0}], lr=0.1, seed=0)
    fake_run("b", [{"step": 1, "loss": 2.0, "knn_top1": 0.6}], lr=0.2, seed=0)
    scene = sslnb.watch(one, "b", "queued").scene()
    assert [run.get("settings") for run in scene["runs"]] == [["lr=0.1"], ["lr=0.2"], None]
    assert scene["runs"][2]["status"] == "waiting" and scene["charts"].count("<img") == 2


def test_the_lasso_agrees_with_matplotlib():
    random = np.random.default_rng(0)
    places, angles = random.integers(2**16, size=(20_000, 2), dtype=np.uint16), np.linspace(0, 6.2, 30)
    polygon = 30_000 + random.uniform(8000, 45_000, (30, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    expected = np.flatnonzero(Polygon(polygon).contains_points(places))
    assert len(np.setxor1d(inside(places, polygon), expected)) < 0.02 * len(expected)


@pytest.mark.slow
def test_under_papermill_training_leaves_one_line_and_the_explorer_its_pictures(tiny, clusters):
    code = f"import sslnb\nrun = sslnb.train(**{tiny | {'steps': 60, 'workers': 0}!r})"
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel), "train.ipynb")
    done = papermill.execute_notebook("train.ipynb", "out.ipynb", progress_bar=False)
    (bar,) = [output.data["text/html"] for output in done.cells[0].outputs if "data" in output]
    assert "finished" in bar and len(bar) < 200 and "widgets" not in done.metadata

    notebook, saved = Path(__file__).parents[2] / "nbs/explore.ipynb", str(clusters.save("clusters").path)
    done = papermill.execute_notebook(notebook, "out.ipynb", {"result": saved}, progress_bar=False)
    assert "60 images in 3 clusters" in json.dumps(done) and Path("out.ipynb").stat().st_size < 300_000
