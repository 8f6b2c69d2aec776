"""What it costs to extract again after a few images were added to many.

    python benchmarks/growth.py CIFAR10 [--images 50000] [--added 200] [--models convnet resnet18]

The yardstick is twice the time to extract the added images alone, plus one listing of the folder with `stat`. Every
time runs from the model's name to the result on the disk. The weights are random, which changes no time. The images
are copied to a scratch folder.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from contest import header, parser_for, row

import sslnb

SETTLING_S = 2.5  # files that are younger than two seconds are read again


def listing_s(folder):
    start = time.perf_counter()
    for inner, _, names in os.walk(folder):
        for name in names:
            os.stat(f"{inner}/{name}")  # noqa: PTH116
    return time.perf_counter() - start


def extraction_s(model, folder, out):
    name, _, size = model.partition("@")
    start = time.perf_counter()
    with redirect_stdout(sys.stderr):
        sslnb.extract_features(name, folder, out=out, weights=None, image_size=int(size or 32))
    return time.perf_counter() - start


def copy(paths, folder, prefix=""):
    for path in map(Path, paths):
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / path.parent.name / f"{prefix}{path.name}")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("folder")
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--added", type=int, default=200)
    parser.add_argument("--models", nargs="+", default=["convnet", "resnet18"], help="name or name@pixels")
    args = parser.parse_args()
    later = sslnb.open_images(args.folder, "test", limit=args.added * args.rounds).paths
    header("model", "all (s)", "no change", "the added alone", "listing", "yardstick", "after adding")
    for model in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["SSLNB_CACHE"], photos, out = f"{scratch}/cache", Path(scratch, "photos"), Path(scratch, "out")
            copy(sslnb.open_images(args.folder, limit=args.images).paths, photos)
            os.sync()
            time.sleep(SETTLING_S)
            whole, rounds = extraction_s(model, photos, out), []
            for turn in range(args.rounds):
                unchanged, alone = extraction_s(model, photos, out), Path(scratch, f"alone{turn}")
                for folder in (alone, photos):
                    copy(later[turn :: args.rounds], folder, prefix=f"added{turn}_")
                time.sleep(SETTLING_S)
                apart = extraction_s(model, alone, f"{alone}.out")
                rounds.append((unchanged, apart, listing_s(photos), extraction_s(model, photos, out)))
            assert len(sslnb.Features(out)) == args.images + len(later)
        unchanged, apart, listing, grown = map(statistics.median, zip(*rounds, strict=True))
        row(f"`{model}`", *(f"{each:.2f}" for each in (whole, unchanged, apart, listing, 2 * apart + listing, grown)))


if __name__ == "__main__":
    main()
