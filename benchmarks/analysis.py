"""Time kNN, k-means and the linear probe beside scikit-learn and faiss.

    python benchmarks/analysis.py CIFAR10_FOLDER [--rounds 3] [--toy] [--no-peers] [--weights random]

The folder holds train/ and test/, each with class folders. Features are a ResNet-18's at 32 px: its last layer for the
large sizes, and its second stage for the small. The million rows are random blends of two training rows of one class.

Everyone starts from the same arrays and ends with the same kind of answer. The peers keep their defaults.
scikit-learn searches unit rows by Euclidean distance, its quick path, which finds the same neighbours as its cosine.
Contenders alternate, and a peer that takes twice as long as the other, and over a second, runs once.
Our side uses CUDA where there is one. The peers always run on the CPU. Unset OPENBLAS_CORETYPE and
OPENBLAS_L2_SIZE, as suite.py does: they would hold the peers to an older processor's kernels.
"""

import statistics
import sys
import time
import warnings
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import torch
from contest import header, parser_for, row
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sslnb
from sslnb.analysis.neighbours import nearest, rough_dtype
from sslnb.data.tables.labels import match_labels
from sslnb.runtime.device import Device, find_device

OURS, PEERS = "sslnb", ("scikit-learn", "faiss")
NEIGHBOURS, TEMPERATURE = 200, 0.1
DEVICE = find_device()


def pick(features, layer, count):
    "At most `count` rows of `layer`, evenly spaced and in memory."
    rows = np.linspace(0, len(features) - 1, min(count, len(features))).astype(int)
    return sslnb.Features.from_arrays(np.asarray(features[layer][rows], np.float32), features.labels[rows])


def blends(features, count):
    "`count` rows, each between two of `features` of one class."
    random, labels = np.random.default_rng(0), features.labels
    first = np.sort(random.integers(len(labels), size=count))
    sizes, by_class = np.bincount(labels), np.argsort(labels, kind="stable")
    second = by_class[(sizes.cumsum() - sizes)[labels[first]] + random.integers(sizes[labels[first]])]
    source, rows = torch.from_numpy(features.array), np.empty((count, features.array.shape[1]), np.float32)
    for start in range(0, count, 4096):
        part = slice(start, start + 4096)
        shares = torch.from_numpy(random.random((len(first[part]), 1), np.float32))
        rows[part] = source[first[part]].lerp(source[second[part]], shares)
    return sslnb.Features.from_arrays(rows, labels[first])


def unit(peer, features):
    "Rows of length one. scikit-learn's own `normalize` takes several times longer than this."
    if peer == "scikit-learn":
        return features.array / np.sqrt(np.einsum("ij,ij->i", features.array, features.array))[:, None].clip(1e-30)
    import faiss

    rows = features.array.copy()
    faiss.normalize_L2(rows)
    return rows


def peer_knn(peer, train, test):
    "Top-1 accuracy, and the neighbours."
    import faiss

    bank, queries, k = unit(peer, train), unit(peer, test), min(NEIGHBOURS, len(train))
    if peer == "faiss":
        similarities, rows = faiss.knn(queries, bank, k, faiss.METRIC_INNER_PRODUCT)
    else:
        distances, rows = NearestNeighbors(n_neighbors=k).fit(bank).kneighbors(queries)
        similarities = 1 - distances**2 / 2
    classes = train.labels.max() + 1
    ballots = np.arange(len(test))[:, None] * classes + train.labels[rows]
    votes = np.bincount(ballots.ravel(), np.exp(similarities / TEMPERATURE).ravel(), len(test) * classes)
    return (votes.reshape(-1, classes).argmax(1) == test.labels).mean(), rows


def peer_kmeans(peer, features, k):
    "The inertia, once every row has its cluster."
    import faiss

    rows = unit(peer, features)
    if peer == "scikit-learn":
        return KMeans(k, random_state=0).fit(rows).inertia_
    model = faiss.Kmeans(rows.shape[1], k)
    model.train(rows)
    return model.assign(rows)[0].sum(dtype=np.float64)


def peer_probe(train, test):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = make_pipeline(StandardScaler(), LogisticRegression()).fit(train.array, train.labels)
    return model.score(test.array, test.labels)


class Race:
    "Runs `contenders` in turn for `rounds`, and keeps each one's median seconds and answer."

    pause = 0.15  # seconds for the last contender's idle threads to stop spinning

    def __init__(self, contenders, rounds):
        times, self.answers = {name: [] for name in contenders}, {}
        if DEVICE.is_gpu:
            torch.cuda.reset_peak_memory_stats()
        for _ in range(rounds):
            for name, run in contenders.items():
                quickest = min((min(times[peer]) for peer in PEERS if times.get(peer)), default=np.inf)
                if name in PEERS and min(times[name], default=0) > max(2 * quickest, 1):
                    continue
                time.sleep(self.pause)
                start = time.perf_counter()
                self.answers[name] = run()
                times[name].append(time.perf_counter() - start)
        self.seconds = {name: statistics.median(each) for name, each in times.items()}
        self.peers = sorted((name for name in PEERS if name in times), key=self.seconds.get)

    def row(self, work, agreement, ours=OURS):
        times = [f"{self.seconds[name]:.3g} s" if name in self.seconds else "" for name in (ours, *PEERS)]
        ratio = f"{self.seconds[self.peers[0]] / self.seconds[ours]:.2g}x" if self.peers else ""
        memory = [f"{DEVICE.peak_bytes() / 2**30:.1f} GB"] if DEVICE.is_gpu else []
        row(work, *times, ratio, agreement, *memory)


def heading(work, agreement):
    memory = ["peak device memory"] if DEVICE.is_gpu else []
    header(work, OURS, *PEERS, "speed-up on the faster peer", agreement, *memory)


def size(features):
    return f"{len(features):,} × {features.array.shape[1]}"


def time_knn(train, test, peers, rounds):
    contenders = {OURS: lambda: sslnb.knn(train, test, NEIGHBOURS, TEMPERATURE).top1}
    race = Race(contenders | {peer: partial(peer_knn, peer, train, test) for peer in peers}, rounds)
    agreement = f"top-1 {race.answers[OURS]:.2%}"
    if peers:
        top1, theirs = race.answers[race.peers[0]]
        ours = nearest(test.array, train.array, NEIGHBOURS)[1]
        shared = np.mean([np.isin(one, other).mean() for one, other in zip(ours, theirs, strict=True)])
        agreement += f" against {top1:.2%}; {shared:.3%} the same neighbours"
    race.row(f"{len(test):,} queries in {size(train)}", agreement)


def time_kmeans(features, k, peers, rounds, also_one_start=False):
    def ours(restarts=None):
        return sslnb.kmeans(features, k, restarts=restarts).protocol["inertia"]

    k, variants = min(k, len(features)), {OURS: ours}
    if also_one_start:
        variants[", `restarts=1`"] = partial(ours, 1)
    race = Race(variants | {peer: partial(peer_kmeans, peer, features, k) for peer in peers}, rounds)
    for name in variants:
        inertia = race.answers[name]
        against = [f"{(inertia + 1e-9) / (race.answers[peer] + 1e-9) - 1:+.2%} on {peer}" for peer in peers]
        race.row(f"k {k:,}, {size(features)}{name.removeprefix(OURS)}", ", ".join([f"{inertia:,.1f}", *against]), name)


def time_probe(train, test, rounds):
    variants = {"choosing C": None, "`C=1`, as the peer": 1.0}
    contenders = {name: partial(sslnb.linear_probe, train, test, C=C) for name, C in variants.items()}
    race = Race(contenders | {PEERS[0]: partial(peer_probe, train, test)}, rounds)
    for name in variants:
        race.row(f"{size(train)}, {name}", f"{race.answers[name].top1:.2%} against {race.answers[PEERS[0]]:.2%}", name)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-peers", action="store_true", help="only our kNN and k-means, at a million rows")
    parser.add_argument("--weights", default="pretrained", help="or random, where there is no network")
    args = parser.parse_args()

    settings = {"weights": "random", "limit": 300} if args.toy else {"weights": args.weights}
    with redirect_stdout(sys.stderr):
        train, test = (
            sslnb.extract_features("resnet18.a1_in1k", args.folder / split, ["res3", "res5"], image_size=32, **settings)
            for split in ("train", "test")
        )
    test = sslnb.Features.from_arrays(test.arrays, match_labels(test.labels, test.classes, train.classes))
    small, small_test = pick(train, "res3", 2000), pick(test, "res3", 2000)
    large, large_test = pick(train, "res5", 50_000), pick(test, "res5", 10_000)
    huge, many = blends(large, 4000 if args.toy else 1_000_000), 20 if args.toy else 1000
    rounds, peers = 1 if args.toy else args.rounds, () if args.no_peers else PEERS

    if args.toy:
        Race.pause = 0
    native = "with" if rough_dtype(Device()) == torch.bfloat16 else "without"
    where = DEVICE.name if DEVICE.is_gpu else f"{torch.get_num_threads()} CPU threads {native} native bf16"
    print(f"sslnb on {where}; features from {settings['weights']} weights; medians of {rounds}.")

    heading(f"kNN, {NEIGHBOURS} neighbours", "agreement")
    if peers:
        time_knn(small, small_test, peers, rounds)
        time_knn(large, pick(test, "res5", 5000), peers, rounds)
    time_knn(huge, pick(test, "res5", 1000) if peers else large_test, peers, rounds)

    heading("k-means", "inertia")
    if peers:
        time_kmeans(small, 10, peers, rounds, also_one_start=True)
    for k in 10, many:
        time_kmeans(large if peers else huge, k, peers, rounds)

    if peers:
        heading("linear probe", "top-1")
        time_probe(small, small_test, rounds)
        time_probe(large, large_test, rounds)


if __name__ == "__main__":
    main()
