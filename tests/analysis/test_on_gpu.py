"Every analysis on a GPU: it gives the CPU's answer, seldom waits, uploads the features once and gives memory back."

import weakref

import numpy as np
import pytest
import torch
from gpus import counting
from PIL import Image

import sslnb
from sslnb import Features
from sslnb.analysis import chunks, kmeans, probe
from sslnb.analysis.chunks import Rows
from sslnb.analysis.knn import knn_accuracy
from sslnb.analysis.neighbours import nearest
from sslnb.runtime.device import Gpu, find_device

pytestmark = pytest.mark.gpu
ROWS, WIDTH, CLASSES = 400, 64, 4


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """A training set of 300 and a test set of 100, with image files.

    The classes lie well apart, and every 50th label is wrong. Rows 7 and 8, and 9 and 399, are copies."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("images")
    truth, source = np.arange(ROWS) % CLASSES, np.arange(ROWS)
    source[[8, 399]] = 7, 9
    points = (random.normal(size=(CLASSES, WIDTH))[truth] + random.normal(size=(ROWS, WIDTH)))[source]
    points = (points + 0.02 * random.normal(size=points.shape)).astype(np.float32)
    labels = truth[source]
    labels[::50] = (labels[::50] + 1) % CLASSES
    paths = [folder / f"{row}.png" for row in range(ROWS)]
    for path, pixels in zip(paths, random.integers(256, size=(ROWS, 16, 16), dtype=np.uint8)[source], strict=True):
        Image.fromarray(pixels).save(path)
    parts = slice(300), slice(300, None)
    return [Features.from_arrays(points[part], labels[part], paths[part]) for part in parts]


def of_score(score):
    return [score.top1, score.top5, *score.more.values()]


def of_clusters(clusters):
    "Equal sizes may be numbered either way, so each row is described by its own cluster's first member."
    firsts = np.unique(clusters.assignments, return_index=True)[1]
    return [firsts[clusters.assignments], clusters.similarities, clusters.protocol["inertia"]]


def of_findings(found, *columns):
    "In the order of the rows, since two images that are each other's nearest tie."
    assert len(found)
    order = np.argsort(found.rows)
    return [found.rows[order], *(np.asarray(found[column], float)[order] for column in columns)]


def assigned(train, test, device):
    return sslnb.assign_clusters(sslnb.kmeans(train, CLASSES, pca=8, device="cpu"), test, device=device)


# Each analysis, and the most host waits that it may make. A solver's number of steps depends on rounding.
ANALYSES = {
    "knn": (lambda a, b, on: of_score(sslnb.knn(a, b, k=20, device=on)), 1),
    "knn within a set": (lambda a, b, on: of_score(sslnb.knn(a, a, k=20, device=on)), 1),
    "linear_probe": (lambda a, b, on: of_score(sslnb.linear_probe(a, b, device=on)), 250),
    "low_shot": (lambda a, b, on: of_score(sslnb.low_shot(a, b, trials=2, device=on)), 200),
    "retrieval": (lambda a, b, on: of_score(sslnb.retrieval(b, a, device=on)), 1),
    "retrieval within a set": (lambda a, b, on: of_score(sslnb.retrieval(a, device=on)), 1),
    "rankme": (lambda a, b, on: [sslnb.rankme(a, device=on)], 5),
    "kmeans": (lambda a, b, on: of_clusters(sslnb.kmeans(a, CLASSES, restarts=1, device=on)), 12),
    "kmeans with pca": (lambda a, b, on: of_clusters(sslnb.kmeans(a, CLASSES, pca=8, restarts=1, device=on)), 18),
    "assign_clusters": (lambda a, b, on: of_clusters(assigned(a, b, on)), 3),
    "nearest_images": (lambda a, b, on: of_findings(sslnb.nearest_images(a, 7, device=on), "similarity"), 2),
    "rank_images": (lambda a, b, on: of_findings(sslnb.rank_images(a, device=on), "distance", "nearest_row"), 2),
    "find_outliers": (lambda a, b, on: of_findings(sslnb.find_outliers(a, 5, device=on), "distance"), 2),
    "find_wrong_labels": (lambda a, b, on: of_findings(sslnb.find_wrong_labels(a, device=on), "suggested", "doubt"), 2),
    "find_duplicates": (lambda a, b, on: of_findings(sslnb.find_duplicates(a, device=on), "group", "similarity"), 4),
    "find_duplicates by features": (
        lambda a, b, on: of_findings(sslnb.find_duplicates(a, by="features", device=on), "group", "similarity"),
        4,
    ),
    "find_leaks": (lambda a, b, on: of_findings(sslnb.find_leaks(a, b, device=on), "train_row", "similarity"), 2),
}


@pytest.fixture
def slabs_of_128(monkeypatch):
    "A search sizes its slabs as if rows were at least 512 wide."
    monkeypatch.setitem(chunks.BLOCK_BYTES, "cuda", 128 * 4 * 512)


@pytest.fixture
def uploaded(monkeypatch):
    "How many rows of features each upload held."
    counts, upload = [], Gpu.upload

    def counted(device, values):
        tensor = torch.as_tensor(values)
        if tensor.is_cpu and tensor.shape[1:] == (WIDTH,):
            counts.append(len(tensor))
        return upload(device, values)

    monkeypatch.setattr(Gpu, "upload", counted)
    return counts


@pytest.mark.parametrize("name", ANALYSES)
@pytest.mark.parametrize("rows", ["held", "streamed"])
def test_a_gpu_gives_the_answer_of_the_cpu_and_seldom_waits(sets, name, rows, monkeypatch):
    is_search = name.startswith(("knn", "nearest", "rank_", "find"))
    monkeypatch.setitem(chunks.BLOCK_BYTES, "cuda", 128 * 4 * (512 if is_search else WIDTH))  # 128 rows at a time
    if rows == "streamed":
        monkeypatch.setitem(chunks.RESIDENT_BYTES, "cuda", 0)
    analysis, most_waits = ANALYSES[name]
    with counting() as counts:
        found = analysis(*sets, "cuda")
    for ours, expected in zip(found, analysis(*sets, "cpu"), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)
    assert counts.operators and counts.waits.total() <= most_waits, counts.waits


@pytest.mark.parametrize(
    "name", ["linear_probe", "low_shot", "retrieval within a set", "kmeans", "kmeans with pca", "rank_images"]
)
def test_rows_that_are_needed_again_are_uploaded_once(sets, name, uploaded, slabs_of_128):
    ANALYSES[name][0](*sets, "cuda")
    with_test_set = name in ("linear_probe", "low_shot")
    # One row finds the width after a change, and the centroids are rows too.
    assert 0 <= sum(uploaded) - (400 if with_test_set else 300) <= 1 + CLASSES


def test_kmeans_with_200_clusters_waits_once_a_round(monkeypatch):
    points = np.random.default_rng(0).normal(size=(1500, 8)).astype(np.float32)
    with counting() as counts:
        fit = kmeans.fit_kmeans(points, 200, restarts=1, device="cuda")
    assert counts.waits.total() <= 15, counts.waits
    assert fit.inertia == pytest.approx(kmeans.fit_kmeans(points, 200, restarts=1, device="cpu").inertia, rel=0.02)


def test_an_empty_cluster_moves_to_the_farthest_row():
    rows = Rows(np.array([[0.0], [1], [10], [11], [30]]), "cuda", unit=False)
    inertia, centroids = kmeans.lloyd(rows, torch.tensor([[0.0], [10], [-99]], device="cuda"), 1e-5)
    assert inertia == pytest.approx(1) and centroids[:, 0].tolist() == [0.5, 10.5, 30]


def test_a_step_of_the_probe_waits_twice():
    steepness, evaluations = torch.logspace(0, 2, 20, device="cuda"), []

    def bowl(point):
        evaluations.append(point)
        return (steepness * (point - 1) ** 2).sum() / 2, steepness * (point - 1), torch.clone

    with counting() as counts:
        point = probe.minimise(bowl, torch.zeros_like(steepness), 1e-9)
    np.testing.assert_allclose(point.cpu(), 1, atol=1e-3)
    assert len(evaluations) > 15 and counts.waits.total() <= 2 * len(evaluations), counts.waits


def test_the_budget_is_what_is_free(monkeypatch):
    def most_gigabytes(free):
        monkeypatch.setattr(Gpu, "free_bytes", lambda device: free << 30)
        return max(size for size in range(100) if chunks.has_room(size << 19, 512, find_device("cuda")))

    assert [most_gigabytes(free) for free in (80, 24, 6)] == [72, 16, 3]
    monkeypatch.setitem(chunks.RESIDENT_BYTES, "cuda", 8 << 30)
    assert most_gigabytes(80) == 8


def test_with_no_room_for_a_second_copy_the_first_is_read(sets, uploaded, monkeypatch):
    array, chosen = sets[0].array, np.array([200, 3, 5])
    rows = Rows(array, "cuda", unit=False).hold()
    monkeypatch.setattr(Gpu, "free_bytes", lambda device: 0)
    part = rows.through(torch.neg_).hold().subset(chosen).hold()
    assert np.array_equal(part[1:].cpu(), -array[chosen[1:]])
    assert np.array_equal(rows.subset(chosen)[:].cpu(), array[chosen]) and np.array_equal(rows[:].cpu(), array)
    assert uploaded == [300]


def test_features_on_the_gpu_are_checked_once(sets, slabs_of_128):
    train, test = sets
    on_gpu = [torch.tensor(each.array, device="cuda") for each in sets]
    labels = np.where(np.arange(300) == 4, -1, train.labels)
    with counting() as counts:
        found = knn_accuracy(on_gpu[0], labels, on_gpu[1], test.labels, 20, device="cuda")
    assert found == knn_accuracy(train.array, labels, test.array, test.labels, 20, device="cpu")
    assert found == knn_accuracy(on_gpu[0], labels, on_gpu[1], test.labels, 20, device="cpu")
    assert counts.waits.total() <= 3, counts.waits


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_row_of_nan_is_named(sets, home, monkeypatch):
    monkeypatch.setitem(chunks.BLOCK_BYTES, "cpu", 16 * 4 * WIDTH)
    array = sets[0].array.copy()
    array[[1, 250]] = np.nan
    with pytest.raises(ValueError, match="Row 250 of the features holds NaN"):
        Rows(torch.tensor(array, device=home), "cuda", keep=np.arange(0, 300, 2)).hold()


def test_an_answer_larger_than_a_block_comes_in_parts(sets, slabs_of_128):
    array = sets[0].array
    with counting() as counts:
        similarities, rows = nearest(array, None, 200, "cuda")
    expected = nearest(array, None, 200, "cpu")
    np.testing.assert_allclose(similarities, expected[0], atol=1e-5)
    assert (rows == expected[1]).mean() > 0.995 and 2 < counts.waits.total() <= 2 * 3


@pytest.mark.parametrize(
    ("failure", "raised"), [(None, None), (torch.OutOfMemoryError, MemoryError), (KeyboardInterrupt, KeyboardInterrupt)]
)
@pytest.mark.parametrize("name", ["linear_probe", "retrieval", "kmeans with pca", "find_duplicates"])
def test_memory_is_given_back(sets, name, failure, raised, monkeypatch):
    held, alive_at_release, whole = [], [], Rows.whole

    def watched(rows):
        held.append(weakref.ref(tensor := whole(rows)))
        if failure:
            raise failure
        return tensor

    monkeypatch.setattr(Rows, "whole", watched)
    monkeypatch.setattr(
        torch.cuda, "empty_cache", lambda: alive_at_release.append(sum(ref() is not None for ref in held))
    )
    if failure:
        with pytest.raises(raised) as caught:
            ANALYSES[name][0](*sets, "cuda")
        assert ("device='cpu'" in str(caught.value)) == (raised is MemoryError)
    else:
        ANALYSES[name][0](*sets, "cuda")
    assert held and alive_at_release[-1] == 0
