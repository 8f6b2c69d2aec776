"""Neighbours, kNN, probes, k-means and retrieval against scikit-learn, whole and in small streamed blocks."""

import subprocess
import sys
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import (
    adjusted_rand_score,
    average_precision_score,
    euclidean_distances,
    normalized_mutual_info_score,
)
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

import sslnb
from sslnb import Features
from sslnb.analysis import chunks, neighbours, pca
from sslnb.analysis.kmeans import fit_kmeans, lloyd
from sslnb.analysis.knn import knn_accuracy
from sslnb.analysis.neighbours import nearest
from sslnb.analysis.probe import Classifier, probe_accuracy
from sslnb.runtime.device import Device


@pytest.fixture(params=["held", "streamed", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setitem(chunks.BLOCK_BYTES, "cpu", 30_000)
        monkeypatch.setitem(chunks.RESIDENT_BYTES, "cpu", 0)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(scope="module")
def data():
    "Eight overlapping classes in correlated, non-negative features, like a ResNet's."
    random = np.random.default_rng(0)
    y = random.integers(8, size=1300)
    latent = 0.6 * random.normal(size=(8, 20))[y] + random.normal(size=(1300, 20))
    x = (latent @ random.normal(size=(20, 48)) + 1).clip(0).astype(np.float32)
    return x[:901], y[:901], x[901:], y[901:]


@pytest.fixture(scope="module")
def splits(data):
    return Features.from_arrays(*data[:2]), Features.from_arrays(*data[2:])


def top5(model, x, y):
    return (np.argsort(-model.predict_proba(x))[:, :5] == y[:, None]).any(1).mean()


@pytest.mark.parametrize("k", [1, 7, 200])
@pytest.mark.parametrize("among_themselves", [False, True])
def test_neighbours_match_scikit_learn(data, device, k, among_themselves):
    bank, queries = data[0][:896], data[2]
    peer = NearestNeighbors(n_neighbors=k, metric="cosine").fit(bank)
    distances, rows = peer.kneighbors(None if among_themselves else queries)
    similarities, found = nearest(bank, None, k, device) if among_themselves else nearest(queries, bank, k, device)
    np.testing.assert_allclose(similarities, 1 - distances, atol=1e-5)
    assert (found == rows).mean() > 0.999


def hard_rows(kind):
    "3,301 rows, a number that fills no slab or group."
    random = np.random.default_rng(0)
    rows = random.normal(size=(3301, 24))
    few = rows[random.integers(40, size=len(rows))]
    match kind:
        case "near-duplicates":
            rows = few + 0.02 * rows
        case "ties":
            rows = few
        case "small integers":
            rows = (rows[:, :8] > 0) + 0.0
        case "common offset":
            rows += 1000
        case "offset and strays":
            rows[10:-10] += 100
        case "collapsed":
            rows[:] = 1
        case "sorted and sparse":
            rows = (rows + 2 * few[few[:, 0].argsort()] - 2).clip(0)
        case "any length":
            rows *= 10.0 ** random.integers(-12, 12, (len(rows), 1))
    return rows.astype(np.float32)


HARD = ["near-duplicates", "ties", "small integers", "common offset", "offset and strays", "collapsed"]


@pytest.mark.parametrize("kind", [*HARD, "sorted and sparse", "any length"])
@pytest.mark.parametrize("rough", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("slab", [1024, 65536])
def test_neighbours_equal_a_float64_search(kind, rough, slab, monkeypatch):
    if rough == torch.bfloat16 and neighbours.rough_dtype(Device()) != rough:
        pytest.skip("this processor has no native bf16")
    monkeypatch.setattr(neighbours, "rough_dtype", lambda device: rough)
    monkeypatch.setitem(chunks.BLOCK_BYTES, "cpu", slab * 256)
    rows = hard_rows(kind)
    unit = normalize(rows.astype(float))
    exact = unit[::11] @ unit.T
    # Rows that float32 cannot tell apart may come in either order. Packed rows must be told apart far more finely.
    slack = 1e-10 if kind == "common offset" else 5e-7
    for k, own in (1, False), (30, False), (5, True):
        if own:
            exact[np.arange(len(exact)), np.arange(0, len(rows), 11)] = -np.inf
        found = [part[::11] for part in nearest(rows, None, k, "cpu")] if own else nearest(rows[::11], rows, k, "cpu")
        theirs = np.take_along_axis(exact, found[1], 1)
        np.testing.assert_allclose(theirs, -np.sort(-exact)[:, :k], rtol=0, atol=slack)
        np.testing.assert_allclose(found[0], theirs, rtol=0, atol=2e-6)
        assert (np.diff(np.sort(found[1])) > 0).all()


PRIVATE_OPERATORS = ["_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported"]


@pytest.mark.parametrize("missing", [*PRIVATE_OPERATORS, "oneDNN"])
def test_a_missing_private_operator_has_a_public_fallback(missing, monkeypatch):
    if missing == "oneDNN":
        monkeypatch.setattr(chunks, "HAS_ONEDNN", False)
    left = [name for name in PRIVATE_OPERATORS if missing not in (name, "oneDNN") and chunks.onednn_has(name)]
    monkeypatch.setattr(
        torch.ops, "mkldnn", SimpleNamespace(**{name: getattr(torch.ops.mkldnn, name) for name in left})
    )
    rows = hard_rows("sorted and sparse")
    unit = normalize(rows.astype(float))
    np.testing.assert_allclose(
        nearest(rows[:300], rows, 10, "cpu")[0], -np.sort(-unit[:300] @ unit.T)[:, :10], atol=2e-6
    )
    if missing != "_reorder_linear_weight":
        assert neighbours.rough_dtype(Device(precision="bf16")) == torch.float32


def test_knn_matches_scikit_learn(data, splits, device):
    peer = KNeighborsClassifier(200, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.1)).fit(*data[:2])
    score = sslnb.knn(*splits, k=200, device=device)
    assert (score.top1, score.top5) == pytest.approx((peer.score(*data[2:]), top5(peer, *data[2:])))
    assert 0.4 < score.top1 < 0.9


def test_knn_takes_tensors_under_autocast_and_leaves_them_unchanged(data):
    tensors = [torch.tensor(array) for array in data]
    tensors[0].requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        assert knn_accuracy(*tensors, device="cpu") == knn_accuracy(*data, device="cpu")
    assert np.array_equal(tensors[0].detach(), data[0]) and np.array_equal(tensors[2], data[2])


@pytest.mark.parametrize("evaluate", [sslnb.knn, sslnb.linear_probe])
def test_labels_are_matched_by_name(evaluate):
    train = Features.from_arrays(np.eye(4)[[0, 1, 2, 3]], ["ant", "bee", "cat", None])
    test = Features.from_arrays(np.eye(4)[[1, 2, 0, 3]], ["bee", "cat", "aardvark", None])
    score = evaluate(train, test)
    assert (score.top1, score.top5) == pytest.approx((2 / 3, 2 / 3))
    assert (score.protocol["train_images"], score.protocol["test_images_of_unseen_classes"]) == (3, 1)


@pytest.mark.parametrize("C", [0.001, 0.1, 10])
def test_probe_matches_scikit_learn(data, splits, device, C):
    peer = make_pipeline(StandardScaler(), LogisticRegression(C=C, tol=1e-8, max_iter=5000)).fit(*data[:2])
    score = sslnb.linear_probe(*splits, C=C, device=device)
    assert (score.top1, score.top5) == pytest.approx((peer.score(*data[2:]), top5(peer, *data[2:])), abs=0.003)


@pytest.mark.parametrize("kind", ["separable", "lopsided", "wide", "constant columns"])
@pytest.mark.parametrize("C", [1e-4, 1, 1000])
def test_probe_reaches_the_optimum(data, kind, C):
    x, y = data[:2]
    keep = {"lopsided": (y == 0) | (np.arange(len(y)) < 30), "wide": np.arange(len(y)) < 30}.get(kind, y >= 0)
    x = x + 50 * np.eye(48)[y] if kind == "separable" else x * (np.arange(48) < 9) if kind == "constant columns" else x
    x, (classes, y) = StandardScaler().fit_transform(x[keep].astype(float)), np.unique(y[keep], return_inverse=True)

    def objective(slopes, bias):
        chances = log_softmax(x @ slopes.T + bias, 1)
        return -chances[np.arange(len(y)), y].mean() + (slopes**2).sum() / (2 * C * len(y))

    rows, peer = chunks.Rows(x, "cpu", unit=False), LogisticRegression(C=C, tol=1e-9, max_iter=5000).fit(x, y)
    weights = Classifier(rows, np.arange(len(classes))).fit(rows, y, C).weights.numpy()
    assert objective(weights[:, :-1], weights[:, -1]) < objective(peer.coef_, peer.intercept_) + 2e-5


def test_probe_chooses_c_and_layer_without_the_test_set(data):
    x, y, test_x, test_y = data
    noise = np.random.default_rng(1).normal(size=(1300, 48))
    train = Features.from_arrays({"good": x, "poor": x + 8 * noise[:901]}, y)
    honest = sslnb.linear_probe(train, Features.from_arrays({"poor": test_x + 8 * noise[901:], "good": test_x}, test_y))
    misleading = sslnb.linear_probe(train, Features.from_arrays({"good": noise[901:], "poor": test_x}, test_y))
    assert misleading.layers["poor"].top1 > misleading.top1
    assert honest.protocol == misleading.protocol and honest.protocol["layer"] == "good"
    best = max(
        sslnb.linear_probe(train, Features.from_arrays(test_x, test_y), "good", C).top1 for C in (0.001, 0.03, 1)
    )
    assert honest.top1 > best - 0.02


def test_low_shot_with_every_label_is_the_probe(data, splits):
    rows = np.concatenate([np.flatnonzero(data[1] == label)[:6] for label in range(8)])
    few = Features.from_arrays(data[0][rows], data[1][rows])
    everything, some = sslnb.low_shot(few, splits[1], shots=6, trials=2), sslnb.low_shot(few, splits[1], shots=2)
    assert everything.top1 == sslnb.linear_probe(few, splits[1], C=1.0).top1 and everything.more["top1_std"] == 0
    assert some.top1 < everything.top1
    assert 0 < some.more["top1_std"] == pytest.approx(np.std(some.protocol["top1_by_trial"], ddof=1))
    with pytest.raises(ValueError, match="class '0' has 6 training images"):
        sslnb.low_shot(few, splits[1], shots=7)


def test_retrieval_matches_scikit_learn(data, splits, device):
    x, y, queries, wanted = data
    scores = normalize(queries[:60]) @ normalize(x).T
    found = sslnb.retrieval(Features.from_arrays(queries[:60], wanted[:60]), splits[0], device=device)
    precisions = [average_precision_score(y == label, row) for label, row in zip(wanted[:60], scores, strict=True)]
    assert found.more["map"] == pytest.approx(np.mean(precisions), abs=1e-4)
    assert found.top1 == (y[scores.argmax(1)] == wanted[:60]).mean()

    scores = normalize(x[:200]) @ normalize(x[:200]).T
    precisions = [average_precision_score(np.delete(y[:200] == y[i], i), np.delete(scores[i], i)) for i in range(200)]
    found = sslnb.retrieval(Features.from_arrays(x[:200], y[:200]), device=device)
    assert found.more["map"] == pytest.approx(np.mean(precisions), abs=1e-4)


def test_retrieval_ranks_packed_features(data):
    x, y = data[0][:200] + 10_000, data[1][:200]
    scores = normalize(x.astype(float)) @ normalize(x.astype(float)).T
    precisions = [average_precision_score(np.delete(y == y[i], i), np.delete(scores[i], i)) for i in range(200)]
    assert sslnb.retrieval(Features.from_arrays(x, y)).more["map"] == pytest.approx(np.mean(precisions), abs=1e-4)


@pytest.mark.parametrize("form", [lambda x: x[::-1].copy()[::-1], np.asfortranarray, lambda x: x.astype(">f4")])
def test_arrays_are_read_however_they_lie_and_left_unchanged(data, form):
    x = form(data[0])
    assert np.array_equal(fit_kmeans(x, 5, device="cpu").clusters, fit_kmeans(data[0], 5, device="cpu").clusters)
    assert probe_accuracy(x, *data[1:], device="cpu") == probe_accuracy(*data, device="cpu")
    assert np.array_equal(x, data[0])


@pytest.mark.parametrize("rows", [10, 901])
def test_rankme_is_the_entropy_of_the_singular_values(data, device, rows):
    singular = np.linalg.svd(data[0][:rows].astype(float), compute_uv=False)
    shares = singular / singular.sum()
    assert sslnb.rankme(data[0][:rows], device=device) == pytest.approx(np.exp(-(shares * np.log(shares)).sum()))


@pytest.mark.parametrize(("k", "dimensions"), [(8, None), (60, None), (8, 10)])
def test_kmeans_is_as_tight_as_scikit_learn(data, splits, device, k, dimensions):
    points = normalize(data[0]) if dimensions is None else PCA(dimensions).fit_transform(normalize(data[0]))
    clusters = sslnb.kmeans(splits[0], k, pca=dimensions, device=device)
    inertia = sum(points[clusters.members(c)].var(0).sum() * clusters.sizes[c] for c in range(k))
    assert inertia == pytest.approx(clusters.protocol["inertia"], rel=1e-3)
    assert inertia < 1.01 * KMeans(k, n_init=10, random_state=0).fit(points).inertia_
    assert (np.diff(clusters.sizes) <= 0).all()


@pytest.mark.parametrize("offset", [0, 1000])
def test_kmeans_of_many_rows_converges_wherever_they_lie(device, offset):
    random = np.random.default_rng(0)
    rows = random.normal(size=(12, 16))[random.integers(12, size=17_000)] + random.normal(size=(17_000, 16)) + offset
    clusters, points = sslnb.kmeans(rows, 12, restarts=5, device=device), normalize(rows)
    distances = euclidean_distances(points, clusters.centroids.astype(float), squared=True)
    assert (distances.argmin(1) == clusters.assignments).mean() > 0.9999
    assert clusters.protocol["inertia"] == pytest.approx(distances.min(1).sum(), rel=1e-4)
    assert clusters.protocol["inertia"] < 1.0001 * KMeans(12, init=clusters.centroids, tol=0).fit(points).inertia_
    assert clusters.protocol["inertia"] < 1.01 * KMeans(12, n_init=5, random_state=0).fit(points).inertia_
    cosines = (points * normalize(clusters.centroids)[clusters.assignments]).sum(1)
    np.testing.assert_allclose(clusters.similarities, cosines, atol=1e-5)


def test_an_empty_cluster_moves_to_the_farthest_row():
    rows = chunks.Rows(np.array([[0.0], [1], [10], [11], [30]]), "cpu", unit=False)
    inertia, centroids = lloyd(rows, torch.tensor([[0.0], [10], [-99]]), 1e-5)
    assert inertia == pytest.approx(1) and centroids[:, 0].tolist() == [0.5, 10.5, 30]


def test_stored_clusters_assign_new_images_through_their_pca(data, splits, tmp_path):
    features = splits[0].save(tmp_path / "features")
    sslnb.kmeans(tmp_path / "features", 8, pca=10, out=tmp_path / "clusters")
    clusters = sslnb.Clusters(tmp_path / "clusters")
    assert np.array_equal(clusters.features.array, features.array)
    assert np.array_equal(sslnb.assign_clusters(clusters, features).assignments, clusters.assignments)
    points = (normalize(data[2]) - clusters.pca_mean) @ clusters.pca_basis
    expected = np.linalg.norm(points[:, None] - clusters.centroids, axis=2).argmin(1)
    assert np.array_equal(sslnb.assign_clusters(tmp_path / "clusters", splits[1]).assignments, expected)
    splits[1].save(tmp_path / "features")
    assert sslnb.Clusters(tmp_path / "clusters").features is None


def test_prototypes_assign_by_dot_product():
    prototypes = sslnb.Clusters.in_memory({"assignments": np.array([0])}, centroids=np.array([[1.0, 0], [0, 5]]))
    assert sslnb.assign_clusters(prototypes, np.array([[0.9, 0.3]])).assignments.tolist() == [1]


def test_pca_of_wide_features_finds_the_same_directions(data, monkeypatch):
    monkeypatch.setattr(pca, "WIDEST_COVARIANCE", 10)
    _, basis = pca.fit_pca(chunks.Rows(data[0], "cpu"), 3)
    np.testing.assert_allclose(abs(PCA(3).fit(normalize(data[0])).components_ @ basis), np.eye(3), atol=1e-3)


@pytest.mark.parametrize(("points", "k", "used"), [(np.ones((9, 3)), 4, 1), (np.eye(5), 5, 5), (np.eye(5), 1, 1)])
def test_kmeans_on_degenerate_sets(points, k, used):
    clusters = sslnb.kmeans(points, k)
    assert clusters.k == k and (clusters.sizes > 0).sum() == used and np.isfinite(clusters.centroids).all()


def test_cluster_scores(data):
    known = np.where(data[1] < 5, data[1], -1)
    clusters = sslnb.kmeans(Features.from_arrays(data[0], known), 5)
    found, truth = clusters.assignments[known >= 0], known[known >= 0]
    assert clusters.scores() == pytest.approx(
        {
            "nmi": normalized_mutual_info_score(truth, found),
            "ari": adjusted_rand_score(truth, found),
            "purity": sum(np.bincount(truth[found == c]).max() for c in set(found)) / len(truth),
            "accuracy": max((np.array(pairing)[found] == truth).mean() for pairing in permutations(range(5))),
        }
    )


def test_analysis_repeats_and_leaves_random_state_alone(splits):
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, second = (sslnb.kmeans(splits[0], 20, device="cpu").assignments for _ in range(2))
    assert np.array_equal(first, second) and sslnb.linear_probe(*splits) == sslnb.linear_probe(*splits)
    assert torch.equal(states[0], torch.get_rng_state()) and np.array_equal(states[1], np.random.get_state()[1])


EYE = Features.from_arrays({"res5": np.eye(3)}, ["a", "b", "c"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sslnb.knn(EYE, np.eye(3)), "test features have no labels"),
        (lambda: sslnb.knn(EYE, Features.from_arrays(np.eye(3), [0, 1, 2])), "matched by name"),
        (lambda: sslnb.knn(EYE, Features.from_arrays(np.eye(2), ["a", "b"])), "2 wide with features 3 wide"),
        (lambda: sslnb.knn(EYE, Features.from_arrays({"res4": np.eye(3)}, ["a", "b", "c"])), "no layer 'res5'"),
        (lambda: sslnb.knn(EYE, EYE, k=0), "k=0"),
        (lambda: sslnb.linear_probe(EYE, EYE[:], C=0.0), "C=0"),
        (lambda: sslnb.linear_probe(Features.from_arrays(np.eye(3), ["a"] * 3), EYE), "one class"),
        (lambda: sslnb.retrieval(EYE), "No query has another image"),
        (lambda: sslnb.kmeans(EYE, 4), "k=4, but there are 3 images"),
        (lambda: sslnb.kmeans(EYE, 2, restarts=0), "restarts=0"),
        (lambda: sslnb.kmeans(EYE, 2, pca=9), "pca=9"),
        (lambda: sslnb.kmeans(np.array([[1, 0], [np.inf, 0]]), 2), "Row 1 of the features holds NaN or infinity"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, KeyError), match=message):
        call()


@pytest.mark.slow
def test_imports_stay_light():
    code = """
import sys, sslnb.interop.vissl, sslnb.results.findings
assert "torch" not in sys.modules
import sslnb.analysis.knn, sslnb.analysis.rank, sslnb.api.analyses
assert not {"sklearn", "scipy"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
