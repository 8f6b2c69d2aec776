"""The headline command, `papermill train.ipynb out.ipynb -p gpus 8`, killed in the middle and run again."""

import numpy as np
import pytest
from PIL import Image
from processes import papermill, started, step_of, wait_for

import sslnb

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture
def photos(tmp_path):
    "Crops of the bundled photographs in many sizes, with a class for each photograph."
    random = np.random.default_rng(0)
    for file in sslnb.sample_folder("photos").glob("*.jpg"):
        (folder := tmp_path / "photos" / file.stem).mkdir(parents=True)
        for number, (x, y, width, height) in enumerate(
            random.integers([0, 0, 100, 100], [60, 60, 200, 200], (12, 4)).tolist()
        ):
            Image.open(file).crop((x, y, x + width, y + height)).save(folder / f"{number}.jpg")
    return tmp_path / "photos"


def test_it_trains_is_killed_resumes_and_finishes(photos, tmp_path):
    settings = {"data": str(photos), "trunk": "test_resnet", "image_size": 96, "batch_size": 20, "steps": 10}
    settings |= {"precision": "fp32", "log_every": 1, "checkpoint_every": 2, "eval_every": 0}
    out = tmp_path / "run"
    command = [*papermill(settings | {"out": str(out), "timeout_s": 300}, tmp_path), "-p", "gpus", "8"]

    with started(command, tmp_path) as job:  # leaving the block kills every process
        wait_for(lambda: any(out.glob("checkpoints/step-*.pt")) or job.top.poll() is not None, seconds=400)
    wait_for(lambda: sslnb.Run(out).status == "failed", seconds=20)
    assert step_of(out) < 10
    with started(command, tmp_path) as job:
        job.succeeds()

    run, on_cpu = sslnb.Run(out), sslnb.train(**settings, device="cpu", out=tmp_path / "cpu")
    assert (run.status, run.environment["ranks"]) == ("finished", 8) and "CPU" not in run.environment["device"]
    assert "Resumed from step" in (out / "logs/rank-7.log").read_text()
    assert [row["step"] for row in run.metrics] == list(range(1, 11))
    found, expected = ([row["loss"] for row in each.metrics] for each in (run, on_cpu))
    assert found[0] == pytest.approx(expected[0], rel=1e-5) and found == pytest.approx(expected, rel=0.02)
