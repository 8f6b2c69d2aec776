"""Time `open_images` on a million files, rows and archive members, each beside a tool that does less.

    python benchmarks/opening.py [--files 1000000] [--only folders tables shards] [--scratch FOLDER]

The files are empty, and this script makes and removes them. Folders are timed against `find`, tables against pyarrow's
own reading of them, and shards against one pass of `tarfile` over their headers.
"""

import argparse
import io
import os
import pickle
import statistics
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet

from sslnb import clear_cache, open_images

# The folder of file n, and how many files in 20 are for training.
LAYOUTS = {
    "1,000 classes": (lambda n: f"n{n % 1000:08}", 20),
    "train and val, 1,000 classes": (lambda n: f"{'train' if n % 20 else 'val'}/n{n // 20 % 1000:08}", 19),
    "one flat folder": (lambda n: "", 20),
}


def make_tree(root, files, folder_of):
    for folder in {folder_of(n) for n in range(files)}:
        (root / folder).mkdir(parents=True, exist_ok=True)
    for n in range(files):
        (root / folder_of(n) / f"image_{n:08}.JPEG").open("xb").close()


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare(name, peer, ours, rounds):
    images = ours()
    theirs, own = map(statistics.median, zip(*[(seconds(peer), seconds(ours)) for _ in range(rounds)], strict=True))
    size = len(pickle.dumps(images.without_columns())) / len(images)
    print(f"| {name} | {theirs:.2f} | {own:.2f} | {own / theirs:.2f} | {size:.0f} |", flush=True)
    return images


def folders(root, args):
    for number, (layout, (folder_of, share)) in enumerate(LAYOUTS.items()):
        make_tree(tree := root / str(number), args.files, folder_of)

        def find(tree=tree):
            subprocess.run(["find", tree, "-type", "f"], stdout=subprocess.DEVNULL, check=True)

        images = compare(f"{layout}; `find`", find, lambda tree=tree: open_images(tree), args.rounds)
        assert len(images) == args.files * share // 20


def make_frame(rows):
    "Ten columns, as a study might have them."
    random, numbers = np.random.default_rng(0), np.arange(rows)

    def words(word, count):
        return word + pd.Series(random.integers(count, size=rows)).astype(str)

    return pd.DataFrame(
        {
            "path": [f"plate_{n // 1000:04}/image_{n:08}.png" for n in numbers],
            "label": words("class_", 100),
            "split": np.where(numbers % 10, "train", "test"),
            "patient": words("P", 20_000),
            "site": words("site_", 40),
            "date": pd.to_datetime(random.integers(17_000, 19_000, rows), unit="D").strftime("%Y-%m-%d"),
            "year": random.integers(2000, 2025, rows),
            "x": random.integers(10_000, size=rows),
            "y": random.integers(10_000, size=rows),
            "dose": random.random(rows).round(4),
        }
    )


def tables(root, args):
    frame = make_frame(args.files)
    for path in frame["path"].iloc[[0, -1]]:  # Opening looks for a few of the files, and reads none.
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).touch()
    shuffled = frame.iloc[[0, *np.random.default_rng(0).permutation(np.arange(1, len(frame)))]]
    kinds = {
        "ten columns of CSV": frame,
        "the same in random order": shuffled,
        "with no split column": frame.rename(columns={"split": "batch"}).assign(batch="first"),
    }
    for name, each in kinds.items():
        each.to_csv(file := root / "table.csv", index=False)
        images = compare(
            f"{name}; pyarrow", lambda f=file: pyarrow.csv.read_csv(f), lambda f=file: open_images(f), args.rounds
        )
        assert len(images) == (each.get("split", pd.Series("train", each.index)) == "train").sum()
    frame.to_parquet(file := root / "table.parquet")
    compare("as Parquet; pyarrow", lambda: pyarrow.parquet.read_table(file), lambda: open_images(file), args.rounds)


def shards(root, args):
    os.environ["SSLNB_CACHE"] = str(root / ".cache")
    samples = args.files // 10
    for shard in range(20):
        with tarfile.open(root / f"shard-{shard:03}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for n in range(shard, samples, 20):
                for suffix, content in [("jpg", b""), ("cls", b"%d" % (n % 1000))]:
                    member = tarfile.TarInfo(f"{n:08}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))

    def read_headers():
        for shard in root.glob("*.tar"):
            with tarfile.open(shard) as tar:
                tar.getmembers()

    def open_first():
        clear_cache()
        return open_images(root)

    compare(f"{samples:,} samples in 20 tars, the first time; `tarfile`", read_headers, open_first, 1)
    assert len(compare("the same again; `tarfile`", read_headers, lambda: open_images(root), 1)) == samples


def main():
    parts = {"folders": folders, "tables": tables, "shards": shards}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--scratch", help="a folder on the file system to measure")
    args = parser.parse_args()
    print(f"| {args.files:,} images; the peer | peer (s) | `open_images` (s) | ratio | bytes an image, to a worker |")
    print("| --- | --- | --- | --- | --- |")
    for name in args.only:
        with tempfile.TemporaryDirectory(dir=args.scratch) as root:
            parts[name](Path(root), args)


if __name__ == "__main__":
    main()
