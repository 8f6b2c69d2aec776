"""The GPU table's one command, at toy size on whatever device there is."""

import shutil
import subprocess
import sys

import pytest
from processes import ROOT

pytestmark = pytest.mark.slow


def test_the_gpu_table_runs_from_end_to_end(shapes, tmp_path):
    for name in ("cifar10", "flowers"):
        shutil.copytree(shapes, tmp_path / name)
        (tmp_path / name / "val").rename(tmp_path / name / "test")
    command = [sys.executable, ROOT / "benchmarks/suite.py", "gpu", tmp_path, "--toy"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    parts = dict(part.split("\n", 1) for part in done.stdout.split("\n## ")[1:])
    assert list(parts) == ["tests", "training", "analysis", "accuracy"]
    rows = [line.strip("| ").split(" | ") for line in parts["training"].splitlines() if "batch" in line]
    assert [row[0].split(",")[0] for row in rows] == ["simclr", "simclr", "dino"]
    assert all(float(rate.replace(",", "")) > 0 for row in rows for rate in row[1:5])
    assert "%" in parts["accuracy"] and "|" in parts["analysis"]
