"""Plant resized and recompressed copies among photographs, and see whether `find_duplicates` finds them.

    python benchmarks/duplicates.py FOLDER [--copies 300] [--images N] [--models NAME ...]

Precision counts every reported pair that was not planted as wrong, so duplicates that the folder already held lower it.
They are listed under the table, to be checked by eye.
"""

import argparse
import itertools
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import sslnb

MODELS = ["resnet18.a1_in1k", "vit_small_patch16_224.dino"]
# Scale of each side, and JPEG quality.
EDITS = {"half size": (0.5, 90), "quality 30": (1.0, 30), "3/4 size, quality 60": (0.75, 60), "enlarged": (1.5, 75)}


def plant(paths, folder, copies):
    "Fill `folder` with `paths` and edited copies of some. Returns each edit's (original, copy) pairs of file names."
    names = [f"{i}_{Path(path).name}" for i, path in enumerate(paths)]
    for path, name in zip(paths, names, strict=True):
        shutil.copyfile(path, folder / name)
    planted = {edit: set() for edit in EDITS}
    for row, edit in zip(np.random.default_rng(0).permutation(len(paths))[:copies], itertools.cycle(EDITS)):
        scale, quality = EDITS[edit]
        image = Image.fromarray(sslnb.open_images([paths[row]]).read(0))
        image = image.resize([round(side * scale) for side in image.size], Image.Resampling.LANCZOS)
        image.save(folder / f"copy_{row}.jpg", quality=quality)
        planted[edit].add(frozenset([names[row], f"copy_{row}.jpg"]))
    return planted


def found_pairs(features):
    "Every two file names that share a group of duplicates."
    groups = ([Path(path).name for path in group.paths] for group in sslnb.find_duplicates(features).groups())
    return {frozenset(pair) for names in groups for pair in itertools.combinations(names, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--copies", type=int, default=300)
    parser.add_argument("--images", type=int, help="use this many of the photographs, chosen at random")
    parser.add_argument("--models", nargs="+", default=MODELS)
    args = parser.parse_args()

    paths = (
        np.random.default_rng(0).permutation(list(sslnb.open_images(args.folder, "all").paths))[: args.images].tolist()
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "images")
        folder.mkdir()
        by_edit = plant(paths, folder, args.copies)
        found = {
            model: found_pairs(sslnb.extract_features(model, folder, out=Path(scratch, str(i))))
            for i, model in enumerate(args.models)
        }
    planted = set().union(*by_edit.values())

    print(f"{len(planted)} copies among {len(paths)} photographs; the last columns are recall for each edit.\n")
    print("| model | precision | recall |", " | ".join(EDITS), "|")
    print("| --- " * (3 + len(EDITS)) + "|")
    for model, pairs in found.items():
        recalls = [len(pairs & wanted) / max(len(wanted), 1) for wanted in (planted, *by_edit.values())]
        figures = [len(pairs & planted) / max(len(pairs), 1), *recalls]
        print(f"| {model} |", " | ".join(f"{figure:.1%}" for figure in figures), "|")
    for model, pairs in found.items():
        print(f"\nNot planted, {model}:", "; ".join(sorted(" = ".join(sorted(p)) for p in pairs - planted)) or "none")


if __name__ == "__main__":
    main()
