"""Is a run that was continued as good as one that had its full length from the start? By kNN on held-out images.

python benchmarks/continuing.py path/to/cifar10

The folder holds train/, with a folder for each class. 4,000 of those images are trained on, and 4,000 others scored.
"""

import argparse
import contextlib
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

import sslnb

IMAGES = 4000
SMALL = {"preset": "quick", "image_size": 16, "batch_size": 128, "trunk_args": {"widths": [16, 32, 64, 128]}}


def knn(out, steps, **settings):
    with contextlib.redirect_stdout(sys.stderr):
        run = sslnb.train(**SMALL, **settings, steps=steps, eval_every=10**9, out=out)
    return 100 * run.metrics[-1]["knn_top1"]


def measure(first, lengths, **settings):
    "For each length, kNN at the first end, after continuing from there, and of one run of that length."
    with tempfile.TemporaryDirectory() as name:
        folder, found = Path(name), []
        start = knn(folder / "first", first, **settings)
        for steps in lengths:
            copy = shutil.copytree(folder / "first", folder / f"continued-{steps}")
            found.append((start, knn(copy, steps, **settings), knn(folder / f"whole-{steps}", steps, **settings)))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the CIFAR-10 folder")
    parser.add_argument("--methods", nargs="+", default=["simclr", "dino"], metavar="NAME")
    parser.add_argument("--first", type=int, default=200, help="the steps of the run that is continued")
    parser.add_argument("--lengths", type=int, nargs="+", default=[220, 400], help="the steps that it is continued to")
    parser.add_argument("--seeds", type=int, default=2, help="how many seeds to average over")
    args = parser.parse_args()

    images = sslnb.open_images(args.data / "train")
    order = np.random.default_rng(0).permutation(len(images))
    sets = {"data": images[np.sort(order[:IMAGES])], "val_data": images[np.sort(order[IMAGES : 2 * IMAGES])]}
    print("| method | steps | before | continued | in one run |\n| --- | --- | ---: | ---: | ---: |")
    for method in args.methods:
        by_seed = [measure(args.first, args.lengths, **sets, method=method, seed=seed) for seed in range(args.seeds)]
        for steps, found in zip(args.lengths, zip(*by_seed, strict=True), strict=True):
            means = " | ".join(f"{statistics.mean(column):.1f}" for column in zip(*found, strict=True))
            print(f"| {method} | {args.first} to {steps} | {means} |", flush=True)


if __name__ == "__main__":
    main()
