"The table of a result: from a user's CSV through extraction, clustering, saving and export."

import numpy as np
import pandas as pd
import pytest

import sslnb
from sslnb import Clusters, Features, open_images

QUICK = {"weights": "random", "image_size": 16, "device": "cpu"}


@pytest.fixture
def tiles(shapes, tmp_path):
    files = sorted(shapes.glob("train/*/*"))
    columns = {"tile": [str(file.relative_to(shapes / "train").with_suffix("")) for file in files]}
    columns |= {
        "site": np.arange(72) // 4,
        "year": 2016 + np.arange(72) % 3,
        "city": [file.parent.name for file in files],
    }
    pd.DataFrame(columns).to_csv(tmp_path / "tiles.csv", index=False)
    return tmp_path / "tiles.csv", {"image": "tile", "label": "city", "root": str(shapes / "train")}


def test_splits_and_columns_are_on_every_row_of_every_result(tiles, tmp_path):
    train, held_out = open_images(tiles[0], **tiles[1]).hold_out(0.25, by="site")
    expected = pd.concat([train.table, held_out.table], ignore_index=True)
    features = sslnb.extract_features("convnet", [train, held_out], out=tmp_path / "features", **QUICK)
    sslnb.kmeans(features, 3, out=tmp_path / "clusters")
    clusters = Clusters(tmp_path / "clusters")
    assert features.table.equals(expected) and clusters.table.drop(columns=["cluster", "similarity"]).equals(expected)
    assert clusters.table["cluster"].tolist() == clusters.assignments.tolist()
    assert pd.read_parquet(tmp_path / "clusters/table.parquet")[list(expected)].to_dict() == expected.to_dict()

    reopened = open_images(clusters.to_csv(tmp_path / "clusters.csv"), "all").table
    assert reopened[["path", "split", "site", "year", "city"]].equals(expected.drop(columns="label"))
    outliers = sslnb.find_outliers(features, 5)
    assert outliers.table[list(expected)].equals(expected.iloc[outliers.rows].reset_index(drop=True))
    assert pd.read_csv(outliers.to_csv(tmp_path / "outliers.csv"))["year"].tolist() == outliers["year"].tolist()
    assert open_images(outliers).paths == outliers.paths
    assert open_images(clusters, label="cluster").labels.tolist() == clusters.assignments.tolist()


def test_a_subset_of_a_result_keeps_its_source_and_its_features(tiles, tmp_path):
    features = sslnb.extract_features("convnet", tiles[0], data_args=tiles[1], out=tmp_path / "features", **QUICK)
    recent = (features.table["year"] == 2018).to_numpy()
    for clusters in (sslnb.kmeans(features, 3), sslnb.kmeans(features[:], 3)):
        part = clusters[recent]
        assert (part.source, part.k, len(part)) == (features.source, 3, 24)
        assert np.array_equal(part.features.array, features.array[recent])
    stored = sslnb.kmeans(features, 3)[recent].save(tmp_path / "part")
    assert np.array_equal(Clusters(stored.path).features.array, features.array[recent])
    with pytest.raises(ValueError, match="none of the 72 rows"):
        features[features.table["year"] > 3000]


def test_extracting_again_brings_the_table_up_to_date_and_computes_nothing(tiles, tmp_path, capsys, monkeypatch):
    images = open_images(tiles[0], **tiles[1])
    first = sslnb.extract_features("convnet", images, out=tmp_path / "out", **QUICK)
    array, splits = np.array(first.array), ["train", "test"] * 36
    monkeypatch.setattr("sslnb.extraction.rank.infer", None)
    changed = images.with_columns({"year": 1999, "split": splits})
    for _ in range(2):
        capsys.readouterr()
        again = sslnb.extract_features("convnet", changed, out=tmp_path / "out", **QUICK)
        assert set(again.table["year"]) == {1999} and again.table["split"].tolist() == splits
    assert np.array_equal(again.array, array) and "already finished" in capsys.readouterr().out


def test_a_job_that_needs_labels_lists_the_columns(tiles, tiny, capsys):
    unlabelled = {name: tiles[1][name] for name in ("image", "root")}
    with pytest.raises(ValueError, match=r"'site', 'year', 'city'.*label='city'"):
        sslnb.train(**tiny | {"data": tiles[0]}, method="supervised", data_args=unlabelled)
    features = sslnb.extract_features("convnet", pd.read_csv(tiles[0]), data_args=unlabelled, **QUICK)
    assert "72 images, no labels" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"'site', 'year', 'city'.*label='city'"):
        sslnb.knn(*features.hold_out(0.5))
    with pytest.raises(ValueError, match=r"data_args=\{'label'"):
        sslnb.train(**tiny, label="city")

    run = sslnb.train(**tiny | {"data": pd.read_csv(tiles[0])}, method="supervised", data_args=tiles[1])
    assert "72 images, 2 classes ('across', 'down')" in capsys.readouterr().out
    predictions = sslnb.extract_predictions(run, features)
    assert predictions.table["prediction"].tolist() == predictions.names and "year" in predictions.table


def test_a_users_column_gives_way_to_a_results_own_and_stays_text_in_html():
    features = Features.from_arrays(np.eye(4)).with_columns({"cluster": list("abcd"), "<b>": 1})
    clusters = sslnb.kmeans(features, 2)
    assert clusters.table["cluster_2"].tolist() == list("abcd") and set(clusters.table["cluster"]) == {0, 1}
    assert "&lt;b&gt;" in clusters._repr_html_()
