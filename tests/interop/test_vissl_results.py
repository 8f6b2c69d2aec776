"""VISSL's feature shards, predictions and cluster assignments, on files built here to its layout."""

import sys
from fractions import Fraction
from types import ModuleType

import numpy as np
import pytest
import torch

import sslnb
from sslnb import Clusters, Features, Predictions
from sslnb.results import storage as result_folder

PATHS = [f"/photos/{i}.jpg" for i in range(7)]
TARGETS = np.array([0, 2, 1, 1, 0, 2, 2])
VALUES = np.random.default_rng(0).dirichlet(np.ones(3), 7)


def write_shards(folder, stem, **parts):
    "Three ranks' shards, padded to one length as a distributed sampler pads them."
    for rank in range(3):
        rows = np.array([5, 2, 6, 0, 3, 1, 4, 5, 2])[rank::3]
        for part, array in {"inds": np.arange(7), "targets": TARGETS[:, None], **parts}.items():
            np.save(folder / f"{stem.format(rank)}_{part}.npy", array[rows])


@pytest.mark.parametrize("prefix", ["rank{}", "rank{}_chunk0", "my_run_{}"])
@pytest.mark.parametrize("out", [None, "merged"])
def test_feature_shards_are_merged(tmp_path, monkeypatch, prefix, out):
    monkeypatch.setattr(result_folder, "_BLOCK_BYTES", 200)
    maps = np.arange(7 * 8, dtype=np.float32).reshape(7, 2, 2, 2)
    write_shards(tmp_path, prefix + "_train_block_10", features=VALUES)
    write_shards(tmp_path, prefix + "_train_block_9", features=maps)
    write_shards(tmp_path, prefix + "_test_block_9", features=-maps)
    found = sslnb.read_vissl_features(tmp_path, "TRAIN", paths=PATHS, classes=list("abc"), out=out and tmp_path / out)
    assert found.layers == ["block_9", "block_10"] and found.array.dtype == np.float32
    assert np.array_equal(found["block_9"], maps) and np.allclose(found.array, VALUES)
    assert found.paths == PATHS and np.array_equal(found.labels, TARGETS) and found.classes == list("abc")


def test_a_lost_shard_keeps_rows_with_their_images(tmp_path):
    write_shards(tmp_path, "rank{}_train_heads", features=VALUES)
    for file in tmp_path.glob("rank0_*"):
        file.unlink()
    found = sslnb.read_vissl_features(tmp_path, paths=PATHS)
    kept = [1, 2, 3, 5, 6]
    assert found.paths == [PATHS[i] for i in kept] and np.allclose(found.array, VALUES[kept])
    assert list(found.skipped) == [PATHS[0], PATHS[4]] and sslnb.read_vissl_features(tmp_path).source["indices"] == kept


def test_bad_shards_are_named(tmp_path):
    write_shards(tmp_path, "rank{}_train_heads", features=VALUES)
    with pytest.raises(FileNotFoundError, match="choose that split"):
        sslnb.read_vissl_features(tmp_path, "test")
    with pytest.raises(ValueError, match="there are 3 paths"):
        sslnb.read_vissl_features(tmp_path, paths=PATHS[:3])
    np.save(tmp_path / "rank1_train_heads_features.npy", VALUES)
    with pytest.raises(ValueError, match=r"rank1_train_heads_features\.npy has shape"):
        sslnb.read_vissl_features(tmp_path)


def test_features_are_written_in_vissl_layout(tmp_path):
    Features.from_arrays({"old": VALUES}).save(tmp_path / "stored")
    sslnb.write_vissl(tmp_path / "stored", tmp_path / "vissl")
    sslnb.write_vissl(Features.from_arrays({"res5:avg": VALUES}, TARGETS, PATHS), tmp_path / "vissl")
    files = {file.stem: np.load(file) for file in (tmp_path / "vissl").glob("*.npy")}
    assert files.pop("train_images").tolist() == PATHS
    assert {name: (array.shape, array.dtype) for name, array in files.items()} == {
        "rank0_chunk0_train_res5-avg_features": ((7, 3), np.float32),
        "rank0_chunk0_train_res5-avg_targets": ((7, 1), np.int64),
        "rank0_chunk0_train_res5-avg_inds": ((7,), np.int64),
    }


def test_vissl_own_output_is_not_written_over_or_mixed_with(tmp_path):
    write_shards(tmp_path, "rank{}_train_heads", features=VALUES)
    with pytest.raises(FileExistsError, match="did not write it"):
        sslnb.write_vissl(Features.from_arrays({"heads": -VALUES}), tmp_path)
    assert np.allclose(sslnb.read_vissl_features(tmp_path).array, VALUES)


def test_predictions_both_ways(tmp_path):
    best = np.argsort(-VALUES)[:, :2]
    write_shards(tmp_path, "rank{}_test_heads", predictions=best, conf_scores=VALUES, images=np.array(PATHS))
    found = sslnb.read_vissl_predictions(tmp_path, "test", classes=list("abc"))
    assert np.array_equal(found.top_classes, best) and np.allclose(found.confidences[:, 0], VALUES.max(1))
    assert found.paths == PATHS and found.score.top1 == (best[:, 0] == TARGETS).mean()

    ours = Predictions.in_memory(
        Predictions.block(VALUES), model_classes=list("cba"), labels=list("aabbccz"), paths=PATHS
    )
    back = sslnb.read_vissl_predictions(sslnb.write_vissl(ours, tmp_path / "out"), classes=ours.model_classes)
    assert np.load(tmp_path / "out/rank0_train_heads_targets.npy")[:6, 0].tolist() == [2, 2, 1, 1, 0, 0]
    assert (back.names, back.paths, back.score.top1) == (ours.names, ours.paths, ours.score.top1)


def test_cluster_assignments_load_without_vissl(tmp_path, monkeypatch):
    config = type("AttrDict", (dict,), {"__module__": "vissl.config.attr_dict"})
    content = {"config": config(DATA=config(NAME="x")), "cluster_assignments": {"TRAIN": {2: 5, 0: 1, 1: 5}}}
    with monkeypatch.context() as patch:
        for name in ("vissl", "vissl.config", "vissl.config.attr_dict"):
            patch.setitem(sys.modules, name, ModuleType(name))
        sys.modules["vissl.config.attr_dict"].AttrDict = config
        torch.save(content, tmp_path / "cluster_assignments.torch")
    clusters = sslnb.read_vissl_clusters(tmp_path, paths=PATHS[:3])
    assert clusters.assignments.tolist() == [1, 5, 5] and clusters.paths == PATHS[:3]
    with pytest.raises(ValueError, match="no split 'test'"):
        sslnb.read_vissl_clusters(tmp_path, "test")
    with pytest.raises(FileExistsError, match="did not write it"):
        sslnb.write_vissl(clusters, tmp_path)


def test_a_pickle_with_other_classes_is_refused(tmp_path):
    torch.save({"config": Fraction(1, 2), "cluster_assignments": {"TRAIN": {0: 0}}}, tmp_path / "odd.torch")
    with pytest.raises(ValueError, match="more than plain data"):
        sslnb.read_vissl_clusters(tmp_path / "odd.torch")


def test_two_splits_of_clusters_share_a_file(tmp_path):
    sslnb.write_vissl(Clusters.in_memory({"assignments": TARGETS}, paths=PATHS), tmp_path)
    sslnb.write_vissl(Clusters.in_memory({"assignments": TARGETS[:2]}), tmp_path, "test")
    content = torch.load(tmp_path / "cluster_assignments.torch", weights_only=True)
    assert content["cluster_assignments"] == {"TRAIN": dict(enumerate(TARGETS)), "TEST": {0: 0, 1: 2}}
    assert sslnb.read_vissl_clusters(tmp_path).paths == PATHS
