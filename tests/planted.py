"""Small results and runs whose content is known, for the tests of results, figures and widgets."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

import sslnb
from sslnb.files import write_record

NAMES = ["<img src=x>", "$x_$", "=1+1"]


def planted_features(folder):
    "60 images in three far-apart classes with awkward names. Row 1 is a copy of row 0, and row 2 has a wrong label."
    random, labels = np.random.default_rng(0), np.arange(60) // 20
    pixels = random.integers(256, size=(60, 12, 12, 3), dtype=np.uint8)
    array = 5 * np.eye(3, 8)[labels] + random.normal(0, 0.5, (60, 8))
    pixels[1], array[1], labels[2] = pixels[0], array[0], 1
    (folder / "images").mkdir()
    paths = [folder / f"images/{row}.png" for row in range(60)]
    for path, image in zip(paths, pixels, strict=True):
        Image.fromarray(image).save(path)
    return sslnb.Features.from_arrays(array.astype(np.float32), labels, paths, NAMES).save(folder / "features")


def predictions_of(features):
    scores = np.random.default_rng(0).dirichlet(np.ones(3), len(features))
    return sslnb.Predictions.in_memory(sslnb.Predictions.block(scores), **features.about(), model_classes=NAMES[::-1])


def fake_run(folder, rows, **settings):
    write_record(Path(folder, "run.json"), "run", {"settings": settings, "steps": len(rows)})
    write_record(Path(folder, "status.json"), "status", {"status": "finished", "step": len(rows)})
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return sslnb.Run(folder)
