"""Files in format 2, which every later version has to open. Never write them again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sslnb

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format2"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))


def test_a_stopped_run_on_a_table_resumes():
    small = {"preset": "quick", "trunk_args": {"widths": [4, 8], "strides": [2, 2], "neck": []}, "batch_size": 6}
    small |= {"steps": 6, "precision": "fp32", "device": "cpu", "log_every": 1, "method_args": {"hidden": 8, "dim": 4}}
    assert sslnb.Run("stopped").status == "stopped"
    run = sslnb.train("photos.csv", data_args={"label": "kind"}, out="stopped", **small)
    np.testing.assert_allclose([row["loss"] for row in run.metrics], EXPECTED["losses"], rtol=1e-3)


def test_results_open_with_their_splits_and_columns():
    clusters, listed = sslnb.Clusters("clusters"), pd.read_csv("photos.csv", dtype=str)
    assert clusters.assignments.tolist() == EXPECTED["assignments"]
    assert clusters.features.array.tolist() == EXPECTED["features"]
    for table in (clusters.table, sslnb.Features("features").table):
        assert table["path"].tolist() == [f"photos/{name}.png" for name in listed["image_id"]]
        assert table["split"].tolist() == listed["is_val"].map({"True": "val", "False": "train"}).tolist()
        assert table["label"].tolist() == listed["kind"].tolist()
        assert table["patient"].tolist() == listed["patient"].tolist()
        assert table["year"].fillna(0).tolist() == listed["year"].fillna("0").astype(int).tolist()


def test_stored_rows_are_known_as_the_images_of_a_new_extraction():
    again = sslnb.extract_features("stopped", "photos.csv", data_args={"label": "kind"}, split="val")
    assert sslnb.knn("features", again, k=3).protocol["shared_images"] == len(again) == 4


def test_edits_come_back():
    explorer = sslnb.explore("clusters")
    assert explorer.names == {0: "boots"} and explorer.excluded.rows.tolist() == [2, 11]
    explorer.wait()
