"""Does each method learn? Train each with the quick preset for the same time on CIFAR-10, then on 4,000 images.

python benchmarks/methods.py path/to/cifar10 --minutes 2 --out methods.md

The folder holds train/ and test/, each with a folder for each class. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

import sslnb
from sslnb.methods.names import METHODS

FEW, FEW_SHARE = 4000, 0.25  # the small set, and its share of the time
GAIN, ERROR_SHARE = 8, 0.75  # the points of kNN to gain; or the most error, as a share of the trivial answer's
HEADER = """\
| method | steps | images/s | untrained kNN | kNN | gain | gain on 4,000 | held-out error (trivial) | target |
| --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: | --- |"""


def train(**settings):
    "The evaluation before training, the last row of metrics, and the speed."
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        run = sslnb.train(preset="quick", batch_size=256, out=Path(folder) / "run", **settings)
        rows = run.metrics
        return run.baseline, rows[-1], statistics.median(row["images_per_s"] for row in rows)


def gain(before, after):
    return 100 * (after["knn_top1"] - before["knn_top1"])


def measure(method, minutes, **settings):
    "A row of the table, and whether the method met its target."
    settings["method"] = method
    *_, speed = train(**settings, limit=FEW, steps=12, log_every=1, eval_every=0)
    steps = max(4, round(60 * minutes * speed / 256))
    before, after, speed = train(**settings, steps=steps, eval_every=steps)
    few_steps = round(steps * FEW_SHARE)
    gains = gain(before, after), gain(*train(**settings, limit=FEW, steps=few_steps, eval_every=few_steps)[:2])
    if "eval_trivial_error" in after:
        error = f"{after['eval_error']:.3f} ({after['eval_trivial_error']:.3f})"
        is_met = after["eval_error"] <= ERROR_SHARE * after["eval_trivial_error"]
    else:
        error, is_met = "", gains[0] >= GAIN and gains[1] > 0
    cells = [method, steps, f"{speed:,.0f}", *(f"{100 * row['knn_top1']:.1f}" for row in (before, after))]
    cells += [*(f"{points:+.1f}" for points in gains), error, "met" if is_met else "**missed**"]
    return f"| {' | '.join(map(str, cells))} |", is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the CIFAR-10 folder")
    parser.add_argument("--minutes", type=float, default=2, help="each method's training time on the whole set")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), metavar="NAME")
    parser.add_argument("--eval-limit", type=int, default=10_000, help="the most images that vote, and that are scored")
    parser.add_argument("--out", type=Path, help="also write the table to this file")
    args = parser.parse_args()

    lines, missed = [HEADER], []
    print(HEADER, flush=True)
    for method in args.methods:
        row, is_met = measure(method, args.minutes, data=args.data, eval_limit=args.eval_limit)
        print(row, flush=True)
        lines.append(row)
        missed += [] if is_met else [method]
    lines.append(
        f"\n{args.minutes:g} min each, and {FEW_SHARE * args.minutes:g} on {FEW:,} images. The target is {GAIN} "
        f"points of kNN and any gain on the small set; for a method with a task of its own, at most {ERROR_SHARE:.0%} "
        f"of the trivial answer's error. Missed by: {', '.join(missed) or 'none'}."
    )
    print(lines[-1])
    if args.out:
        args.out.write_text("\n".join(lines) + "\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
