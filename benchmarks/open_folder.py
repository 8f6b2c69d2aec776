"""Time `open_images` against `find` on trees of empty files, which this script makes and removes.

python benchmarks/open_folder.py [--files 1000000] [--scratch FOLDER]
"""

import argparse
import pickle
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from sslnb.data.sources import open_images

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


def seconds(function, *args, **options):
    start = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", help="a folder on the file system to measure")
    args = parser.parse_args()
    print(f"| {args.files:,} files | `find -type f` (s) | `open_images` (s) | ratio | bytes an image, pickled |")
    print("| --- | --- | --- | --- | --- |")
    for layout, (folder_of, share) in LAYOUTS.items():
        with tempfile.TemporaryDirectory(dir=args.scratch) as root:
            make_tree(Path(root), args.files, folder_of)
            images = open_images(root)
            assert len(images) == args.files * share // 20
            find = ["find", root, "-type", "f"]
            rounds = [
                (seconds(subprocess.run, find, stdout=subprocess.DEVNULL, check=True), seconds(open_images, root))
                for _ in range(args.rounds)
            ]
            theirs, ours = map(statistics.median, zip(*rounds, strict=True))
            size = len(pickle.dumps(images)) / len(images)
            print(f"| {layout} | {theirs:.2f} | {ours:.2f} | {ours / theirs:.2f} | {size:.0f} |", flush=True)


if __name__ == "__main__":
    main()
