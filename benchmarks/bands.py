"""What all thirteen Sentinel-2 bands are worth beside red, green and blue alone.

    python benchmarks/bands.py SENTINEL13 [--seeds 5] [--training 12]

SENTINEL13 holds a folder of 13-band TIFFs for each class. The first files of each class by name are trained on, and
vote. The others are the test images. Every model has the default settings of its row.
"""

import os
import statistics
import sys
import tempfile
from contextlib import redirect_stdout

import numpy as np
from contest import header, parser_for, row

import sslnb

RGB, DINO = [3, 2, 1], "vit_small_patch16_224.dino"


def split(folder, channels, count):
    images = sslnb.open_images(folder, channels=channels)
    place = np.arange(len(images)) - np.searchsorted(images.labels, images.labels)
    return images.with_columns({"split": np.where(place < count, "train", "test")})


def scores(model, images, **settings):
    train, test = sslnb.extract_features(model, images, split=["train", "test"], **settings).values()
    return sslnb.knn(train, test).top1, sslnb.linear_probe(train, test).top1


def cells(trials):
    columns = [[100 * value for value in column] for column in zip(*trials, strict=True)]
    return [
        f"{statistics.mean(each):.1f}" + (f" ± {statistics.stdev(each):.1f}" if len(each) > 1 else "")
        for each in columns
    ]


def main():
    parser = parser_for(__doc__, rounds=False)
    parser.add_argument("folder", type=os.path.abspath)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--training", type=int, default=12, help="images of each class")
    args = parser.parse_args()
    every, rgb = (split(args.folder, channels, args.training) for channels in (None, RGB))
    length = {"steps": 2} if args.toy else {}

    def trained(images, **settings):
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as out:
                run = sslnb.train(images, preset="quick", seed=seed, out=out, eval_every=0, **length | settings)
                yield scores(run, images)

    contenders = {
        "`quick`, RGB": lambda: trained(rgb),
        "`quick`, 13 bands": lambda: trained(every),
        "`quick`, supervised, RGB": lambda: trained(rgb, method="supervised"),
        "`quick`, supervised, 13 bands": lambda: trained(every, method="supervised"),
        "DINO ViT-S, RGB": lambda: [scores(DINO, rgb)],
        "DINO ViT-S, `per_channel`, at 64 px": lambda: [scores(DINO, every, per_channel=True, image_size=64)],
        "DINO ViT-S, RGB, at 64 px": lambda: [scores(DINO, rgb, image_size=64)],
    }
    header("model", "kNN (%)", "probe (%)")
    for name, trials in contenders.items():
        with redirect_stdout(sys.stderr):
            found = list(trials())
        row(name, *cells(found))


if __name__ == "__main__":
    main()
