"""Time to a good model on CIFAR-10: that sslnb's speed costs no accuracy, and what the `quick` preset reaches.

    python benchmarks/accuracy.py CIFAR10_FOLDER [--epochs 2] [--only lightly sslnb quick]

lightly and sslnb train the first of this device's workloads for --epochs. `quick` has every setting at its default.
Each starts in a fresh process from the JPEG files, with no cache, and is timed to its last step; sslnb's time includes
its final checkpoint, and `quick`'s its evaluations. The score is kNN on the test set: k 200, temperature 0.1, cosine.
"""

import os
import tempfile
from functools import partial
from pathlib import Path

from contest import DEVICE, header, in_fresh_process, now, parser_for, row
from workloads import WORKLOADS

import sslnb


def score(model, folder, **settings):
    features = sslnb.extract_features(model, folder, split=["train", "test"], **settings)
    return sslnb.knn(features["train"], features["test"], k=min(200, len(features["train"]))).top1


def learn_lightly(work, folder, steps, seed):
    import peer

    started = now()
    *_, model = peer.train(work, folder, steps, tuned=False, seed=seed)
    return steps, now() - started, score(model.trunk.cpu(), folder, image_size=work.size)


def learn_sslnb(folder, **settings):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SSLNB_CACHE"], started = scratch, now()
        run = sslnb.train(folder, **settings, out=Path(scratch, "run"))
        return run.progress["step"], now() - started, score(run, folder)


def main():
    parser = parser_for(__doc__, rounds=False)
    parser.add_argument("cifar10", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--only", nargs="+", default=["lightly", "sslnb", "quick"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    work = WORKLOADS[DEVICE][0].toy() if args.toy else WORKLOADS[DEVICE][0]
    steps = 2 if args.toy else args.epochs * (len(sslnb.open_images(args.cifar10)) // work.batch)
    ours, short = partial(learn_sslnb, args.cifar10, seed=args.seed), {"steps": steps} if args.toy else {}
    contenders = {
        "lightly": (f"lightly: {work}", partial(learn_lightly, work, args.cifar10, steps, args.seed)),
        "sslnb": (f"sslnb: {work}", partial(ours, **work.settings, steps=steps)),
        "quick": ('sslnb: `preset="quick"`', partial(ours, preset="quick", **short)),
    }
    header("", "steps", "seconds", "kNN")
    for name in args.only:
        title, learn = contenders[name]
        steps, seconds, top1 = in_fresh_process(learn)
        row(title, f"{steps:,}", f"{seconds:.0f}", f"{top1:.1%}")


if __name__ == "__main__":
    main()
