"""Files that the first release wrote, which every later version has to open. Never write them again."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from torch.utils._pytree import tree_map_only

import sslnb
from sslnb.files import FORMAT

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
SMALL = {"preset": "quick", "trunk_args": {"widths": [4, 8], "strides": [2, 2]}, "batch_size": 8, "steps": 6}
SMALL |= {"precision": "fp32", "device": "cpu", "log_every": 1}
SIMCLR = SMALL | {"method_args": {"hidden": 8, "dim": 4}}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))


def extracted(model, **settings):
    return sslnb.extract_features(model, "photos", precision="fp32", device="cpu", **settings)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


def test_a_run_opens_and_is_returned_as_finished():
    checkpoint = Path("run/checkpoints/step-00000006.pt").read_bytes()
    run = sslnb.train("photos", out="run", **SIMCLR)
    assert (run.status, run.settings["trunk"], run.environment["sslnb"]) == ("finished", "convnet", "0.1.0")
    assert [row["loss"] for row in run.metrics] == EXPECTED["losses"]
    assert run.checkpoint()["step"] == 6 and run.checkpoint("best")["trunk"]
    assert sslnb.train("photos", out="run", trunk="convnet", **SIMCLR).metrics == run.metrics  # a default, spelt out
    assert Path("run/checkpoints/step-00000006.pt").read_bytes() == checkpoint


def test_a_stopped_run_resumes_and_ends_where_the_unbroken_one_did():
    assert sslnb.Run("stopped").status == "stopped"
    run = sslnb.train("photos", out="stopped", **SIMCLR)
    assert run.status == "finished"
    assert_close([row["loss"] for row in run.metrics], EXPECTED["losses"])
    torch.testing.assert_close(run.checkpoint()["trunk"], sslnb.Run("run").checkpoint()["trunk"], rtol=0, atol=1e-3)


def test_a_run_that_left_everything_to_the_preset_keeps_its_trunk_and_optimiser():
    assert_close(extracted("defaults").array[:2], EXPECTED["defaults"])
    assert_close(extracted(sslnb.load_model("defaults")).array[:2], EXPECTED["defaults"])
    (checkpoint,) = Path("defaults/checkpoints").iterdir()
    torch.save(tree_map_only(torch.Tensor, torch.Tensor.contiguous, torch.load(checkpoint)), checkpoint)
    before = sslnb.Run("defaults").settings
    run = sslnb.train("photos", out="defaults", preset="quick", steps=6, precision="fp32", device="cpu")
    assert (run.status, run.progress["step"]) == ("finished", 6)
    assert all(run.settings[name] == before[name] for name in ("optimizer", "lr", "batch_size", "image_size"))


@pytest.mark.parametrize("model", ["run", "trunk.safetensors"])
def test_the_trunk_gives_the_stored_features(model):
    features = extracted(model, layers=["block1", "flatten"])
    for layer, expected in EXPECTED["features"].items():
        assert_close(features[layer], expected)


def test_training_goes_on_from_the_stored_weights():
    run = sslnb.train("photos", weights="run", out="more", steps=1, freeze="all", method="supervised", device="cpu")
    assert_close(extracted(run).array, EXPECTED["features"]["flatten"])


def test_features_and_their_score_open():
    features = sslnb.Features("features")
    assert {layer: features[layer].tolist() for layer in features.layers} == EXPECTED["features"]
    assert features.paths == EXPECTED["paths"] and features.classes == ["ankle-boot", "bag"]
    assert features.labels.tolist() == [0] * 8 + [1] * 8
    assert features.table["label"].tolist() == ["ankle-boot"] * 8 + ["bag"] * 8 and set(features.table["split"]) == {
        "train"
    }
    bare = [sslnb.Features.from_arrays(features.array, features.labels) for _ in range(2)]  # each votes for itself
    assert sslnb.knn(*bare, k=3).top1 == sslnb.Score.load("score.json").top1 == EXPECTED["knn_top1"]


@pytest.mark.parametrize(
    ("data", "folders", "splits"),
    [
        ("photos (test)", ["a", "b"], ["test", "test"]),
        ("data/val", ["a", "b"], ["val", "val"]),
        ("photos", ["train", "test"], ["train", "test"]),
    ],
)
def test_features_get_the_splits_that_they_came_from(data, folders, splits):
    manifest = json.loads(Path("features/result.json").read_text())
    manifest["record"]["source"]["data"] = data
    Path("features/result.json").write_text(json.dumps(manifest))
    paths = [f"/photos/{folders[row // 8]}/{row}.png".encode() for row in range(16)]
    np.save("features/path_text.npy", np.frombuffer(b"".join(paths), np.uint8))
    np.save("features/path_offsets.npy", np.cumsum([0, *map(len, paths)]))
    assert sslnb.Features("features").table["split"].tolist() == [splits[0]] * 8 + [splits[1]] * 8


def test_saving_in_the_newest_format_keeps_the_rows_and_their_edits():
    before = sslnb.Clusters("clusters")
    after = before.save("clusters")
    assert after.table.equals(before.table) and sslnb.explore("clusters").names == {0: "boots", 1: "bags"}


def test_the_same_extraction_takes_the_stored_features_for_its_own():
    again = extracted("run", layers=["block1", "flatten"], out="features")
    assert_close(again.array, EXPECTED["features"]["flatten"])


@pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="format 1's hash covers how torch prints a model")
def test_edits_follow_their_images_when_the_stored_features_grow():
    shutil.copy(sslnb.sample_folder("photos") / "cat.jpg", "photos/ankle-boot/0.jpg")
    features = extracted("run", layers=["block1", "flatten"], out="features")
    protocol = sslnb.Clusters("clusters").protocol
    explorer = sslnb.explore(sslnb.kmeans(features, sslnb.Clusters("clusters").k, pca=protocol["pca"], out="clusters"))
    assert explorer.names == {0: "boots", 1: "bags"} and explorer.excluded.rows.tolist() == [3, 12]
    assert explorer.clusters.assignments[1:].tolist() == EXPECTED["assignments"]
    with pytest.raises(ValueError, match="cannot be compared"):
        sslnb.assign_clusters("clusters/replaced-1", extracted("classifier"))


def test_stored_features_are_not_scored_against_another_runs_heads():
    with pytest.raises(ValueError, match="cannot be compared"):
        sslnb.assign_clusters("clusters", extracted("stopped", layers=["heads", "flatten"]))


def test_predictions_open_and_the_classifier_repeats_them():
    predictions, expected = sslnb.Predictions("predictions"), np.array(EXPECTED["probabilities"])
    assert predictions.probabilities.tolist() == expected.tolist() and predictions.paths == EXPECTED["paths"]
    assert predictions.names == [["ankle-boot", "bag"][best] for best in expected.argmax(1)]
    assert_close(sslnb.extract_predictions("classifier", "photos", precision="fp32").probabilities, expected)


def test_clusters_open_with_their_features_and_take_new_images():
    clusters = sslnb.Clusters("clusters")
    assert clusters.assignments.tolist() == EXPECTED["assignments"] and clusters.features.layers[0] == "block1"
    assert sslnb.assign_clusters(clusters, "features").assignments.tolist() == EXPECTED["assignments"]


def test_names_merges_and_exclusions_come_back():
    explorer = sslnb.explore("clusters")
    assert explorer.names == {0: "boots", 1: "bags"} and explorer.excluded.rows.tolist() == [2, 11]
    exported = explorer.export("again.csv").read_text().replace(f"{Path.cwd()}/", "")
    assert re.sub(",(split|train)$", "", exported, flags=re.MULTILINE) == Path("curated.csv").read_text()
    explorer.undo()
    assert explorer.excluded.rows.tolist() == [2, 5, 11]
    explorer.wait()


def make_newer(path):
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": FORMAT + 1}))
    elif path.suffix == ".pt":
        torch.save(torch.load(path) | {"format": FORMAT + 1}, path)
    else:
        with safetensors.safe_open(path, "pt") as file:
            note = json.loads(file.metadata()["sslnb"]) | {"format": FORMAT + 1}
        tensors = safetensors.torch.load(path.read_bytes())
        safetensors.torch.save_file(tensors, path, {"sslnb": json.dumps(note)})


@pytest.mark.parametrize(
    ("pattern", "use"),
    [
        ("run/run.json", lambda: sslnb.Run("run")),
        ("run/run.json", lambda: sslnb.train("photos", out="run", **SIMCLR)),
        ("run/status.json", lambda: sslnb.Run("run").status),
        ("run/environment.json", lambda: sslnb.Run("run").environment),
        ("run/checkpoints/step-*", lambda: sslnb.load_trunk("run")),
        ("run/checkpoints/best.pt", lambda: sslnb.load_model("run", "best")),
        ("run/checkpoints/best.pt", lambda: sslnb.load_trunk("convnet", weights="run/checkpoints/best.pt")),
        ("stopped/checkpoints/step-*", lambda: sslnb.train("photos", out="stopped", **SIMCLR)),
        ("trunk.safetensors", lambda: sslnb.load_trunk("trunk.safetensors")),
        ("features/result.json", lambda: sslnb.Features("features")),
        ("features/result.json", lambda: extracted("run", out="features")),
        ("predictions/result.json", lambda: sslnb.Predictions("predictions")),
        ("clusters/result.json", lambda: sslnb.explore("clusters")),
        ("clusters/result.json", lambda: sslnb.kmeans("features", k=2, out="clusters")),
        ("clusters/edits/*/000001-*", lambda: sslnb.explore("clusters")),
        ("score.json", lambda: sslnb.Score.load("score.json")),
    ],
)
def test_a_newer_format_is_refused_by_name_and_left_alone(pattern, use):
    (path,) = Path().glob(pattern)
    make_newer(path)
    content = path.read_bytes()
    with pytest.raises(ValueError, match=f"{re.escape(path.name)} has format {FORMAT + 1}.*Upgrade sslnb"):
        use()
    assert path.read_bytes() == content
