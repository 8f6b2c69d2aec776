"""Every method and optimiser on one to three GPUs: the CPU's results, resuming, and no host wait in a step."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from gpus import ARE_REAL, counting, eight_gpus
from smooth import Smooth

import sslnb
from sslnb.methods.names import METHODS

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

CONVNET = {"widths": [8, 16], "strides": [2, 2], "neck": []}
VIT = {"embed_dim": 24, "depth": 1}
LOCAL_VIEWS = {"local_views": 2, "local_size": 8}
BANDS = np.random.default_rng(0).integers(40_000, 40_040, (60, 1, 6, 5), np.uint16).repeat(8, 1).repeat(2, 2)
CASES = {name: {"method": name} for name in METHODS} | {
    "mae": {"method": "mae", "trunk_args": VIT | {"img_size": 32, "patch_size": 4}, "deterministic": True},
    "dino-centre": {"method": "dino", "method_args": {"centring": "mean"}},
    "lars": {"optimizer": "lars", "lr": 0.5, "clip_grad": 1, "accumulate": 2},
    "adamw": {"optimizer": "adamw", "lr": 1e-4},
    "muon": {"optimizer": "muon", "lr": 1e-4, "trunk_args": CONVNET | {"neck": [16, 8]}},
    "streamed": {"method": "swav", "image_size": 72, "method_args": LOCAL_VIEWS, "workers": 1},
    "bands": {"data": BANDS, "method_args": {"blur": 0.5}, "image_size": (16, 24)},
    "bands-streamed": {"data": BANDS, "method": "mae", "trunk_args": VIT, "fit": "pad", "deterministic": True},
    "recomputed": {"checkpoint_segments": 2},
    "dropout": {
        "method": "swav",
        "method_args": LOCAL_VIEWS,
        "trunk": "vit_tiny_patch16_224",
        "trunk_args": VIT | {"depth": 2, "drop_path_rate": 0.3, "attn_drop_rate": 0.1},
        "checkpoint_segments": 2,
        "deterministic": True,
    },
}
RATES = {"sgd": 0.02, "lars": 0.5, "adamw": 1e-4, "muon": 1e-4}
REDUCED = {f"fp16-{name}": {"precision": "fp16", "optimizer": name, "lr": lr} for name, lr in RATES.items()}
REDUCED["bf16"] = {"precision": "auto"}
DRAWN_ON_THE_DEVICE = ("lejepa", "dropout")  # a real GPU's generator gives other numbers than the CPU's


class Watch(sslnb.Callback):
    "Ends the first step with a row of metrics or with a stop, and counts the host's waits in the whole fourth."

    def __init__(self, action):
        self.action = action

    def on_run_start(self, trainer):
        if trainer.step == 0:
            # The usual scale would overflow in most of five steps, and nothing would be learnt.
            trainer.scaler = torch.amp.GradScaler("cuda", init_scale=64, enabled=trainer.scaler.is_enabled())
            if trainer.world.rank == 0:
                torch.save(trainer.method.state_dict(), trainer.run.path / "start.pt")

    def on_step_start(self, trainer):
        if trainer.step == 3:
            self.stack = ExitStack()
            self.counts = self.stack.enter_context(counting())
        if trainer.step == 4:
            self.stack.close()
            counts = {"waits": self.counts.waits, "operators": self.counts.operators.total()}
            (trainer.run.path / f"counts-{trainer.world.rank}.json").write_text(json.dumps(counts))

    def on_step_end(self, trainer):
        if trainer.step == 1:
            trainer.request(self.action)


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory):
    "Five steps of each case: unbroken on the CPU and on one GPU, and stopped and resumed on two and on three."
    root = tmp_path_factory.mktemp("gpus")
    usual = {"data": str(shapes), "preset": "quick", "trunk_args": CONVNET, "image_size": 16, "batch_size": 20}
    usual |= {"steps": 5, "optimizer": "sgd", "lr": 0.02, "precision": "fp32", "eval_limit": 20, "workers": 0}

    def train_all(name, device, actions):
        for case, settings in (CASES | REDUCED).items():
            settings = settings | ({"eval_every": 5} if case == "simclr" else {})  # which gives it a baseline
            given = usual | settings | {"device": device, "out": root / f"{case}-{name}"}
            for action in actions:
                sslnb.train(
                    **given | ({"precision": "fp32"} if device == "cpu" else {}), callbacks=[Smooth(), Watch(action)]
                )

    with eight_gpus():
        train_all("cpu", "cpu", ["log"])
        train_all(1, "cuda", ["log"])
        for ranks in (2, 3):
            sslnb.launch(train_all, ranks, "cuda", ["stop", "stop"], gpus=ranks, timeout_s=120)
    return lambda case, name: sslnb.Run(root / f"{case}-{name}")


def learnt(run):
    "How far the weight matrices have moved. Adam would turn the rounding errors of some biases into whole steps."
    start, end = torch.load(run.path / "start.pt", "cpu"), run.checkpoint()["model"]
    names = [name for name in start if name.endswith("weight") and start[name].ndim > 1]
    return torch.cat([(end[name] - start[name]).flatten() for name in names])


def losses(run):
    assert run.status == "finished" and [row["step"] for row in run.metrics] == [1, 5]
    return [row["loss"] for row in run.metrics]


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("case", CASES)
def test_gpus_compute_what_one_cpu_does(runs, case, ranks):
    found, expected = runs(case, ranks), runs(case, 1 if ARE_REAL and case in DRAWN_ON_THE_DEVICE else "cpu")
    assert found.environment["ranks"] == ranks and "CPU" not in found.environment["device"]
    assert ("Resumed from step 1" in (found.path / "logs/rank-0.log").read_text()) == (ranks > 1)
    assert losses(found) == pytest.approx(losses(expected), rel=1e-4)
    assert found.metrics[-1]["eval_loss"] == pytest.approx(expected.metrics[-1]["eval_loss"], rel=1e-3)
    assert found.baseline.get("spread", 0) == pytest.approx(expected.baseline.get("spread", 0), rel=1e-3)
    assert (learnt(found) - learnt(expected)).norm() < 0.02 * learnt(expected).norm()
    torch.testing.assert_close(found.checkpoint()["model"], expected.checkpoint()["model"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("case", REDUCED)
def test_reduced_precision_learns_nearly_what_the_cpu_does(runs, case, ranks):
    found = runs(case, ranks)
    assert found.environment["precision"] == ("bfloat16" if case == "bf16" else "float16")
    assert losses(found)[0] == pytest.approx(losses(runs(case, "cpu"))[0], rel=0.02)
    assert (learnt(found) - learnt(runs(case, "cpu"))).norm() < 0.2 * learnt(runs(case, "cpu")).norm()
    assert ("loss_scale" in found.metrics[-1]) == (case != "bf16")


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("case", CASES | REDUCED)
def test_the_host_never_waits_in_a_step(runs, case, ranks):
    for rank in range(ranks):
        counts = json.loads((runs(case, ranks).path / f"counts-{rank}.json").read_text())
        assert counts["operators"] > 100 and counts["waits"] == {}
