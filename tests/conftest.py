import os
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from gpus import eight_gpus
from PIL import Image


@pytest.fixture(autouse=True)
def gpus_for_marked_tests(request):
    with eight_gpus() if request.node.get_closest_marker("gpu") else nullcontext():
        yield


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path_factory, monkeypatch):
    "`runs/` and `sslnb_edits/` go into the working folder, where another test would find them."
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    "Tests leave the user's cache alone, and papermill finds this interpreter's kernel."
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSLNB_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
        yield


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    "A folder of 96 small colour pictures of several sizes: two classes of 36 in train/, and of 12 in val/."
    root, rng = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    for split, count in [("train", 36), ("val", 12)]:
        for name in ("across", "down"):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                stripes = rng.integers(256, size=(6, 1, 3) if name == "across" else (1, 6, 3), dtype=np.uint8)
                picture = Image.fromarray(stripes).resize(rng.integers(20, 30, 2).tolist())
                picture.save(root / split / name / f"{number}.png")
    return root


@pytest.fixture
def tiny(shapes, tmp_path):
    "Settings for a run that takes a moment: three steps an epoch, in fp32 on the CPU."
    return {
        "data": str(shapes),
        "out": str(tmp_path / "run"),
        "preset": "quick",
        "trunk_args": {"widths": [8, 16], "strides": [2, 2], "neck": []},
        "image_size": 16,
        "batch_size": 20,
        "steps": 6,
        "log_every": 1,
        "precision": "fp32",
        "device": "cpu",
    }
