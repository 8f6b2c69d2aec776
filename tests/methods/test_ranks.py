"""Any number of ranks does the same computation, and resuming changes nothing. For every method."""

import pytest
import torch
from smooth import Smooth

import sslnb
from sslnb.methods.names import METHODS, find_method

pytestmark = pytest.mark.slow

# Every method with its defaults, and the paths that those do not take in so short a run.
CASES = {name: (name, {}) for name in METHODS} | {
    "dino-centre": ("dino", {"centring": "mean"}),
    "deepclusterv2-epochs": ("deepclusterv2", {"cluster_every": 3}),
    "muon": ("simclr", {}),  # with the quick preset's neck
    "dropout": ("dino", {"local_views": 3, "local_size": 8}),
}
DROPOUT = {"embed_dim": 24, "depth": 2, "drop_path_rate": 0.3, "proj_drop_rate": 0.1, "attn_drop_rate": 0.1}
CONVNET = {"widths": [8, 16], "strides": [2, 2]}


def settings_for(case, shapes):
    "Five steps over two epochs, with a batch that three ranks cannot share evenly."
    method, args = CASES[case]
    optimiser = {"optimizer": "muon", "lr": 0.002} if case == "muon" else {"optimizer": "sgd", "lr": 0.02}
    if case == "dropout":
        trunk = {"trunk": "vit_tiny_patch16_224", "trunk_args": DROPOUT}
    elif find_method(method).default_trunk("quick", 16):
        trunk = {"trunk_args": {"embed_dim": 24, "depth": 1}}
    else:
        trunk = {"trunk_args": CONVNET | {"neck": [16, 8] if case == "muon" else []}}
    return {
        "data": str(shapes),
        "method": method,
        "preset": "quick",
        "method_args": args,
        **trunk,
        "image_size": 16,
        "batch_size": 20,
        "steps": 5,
        "log_every": 1,
        "precision": "fp32",
        "device": "cpu",
        # Adam would hide a gradient of the wrong size, and blow up the rounding errors of one that should be zero.
        **optimiser,
    }


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory):
    "Each method's runs on 1, 2 and 3 ranks: whole, and stopped after two steps and resumed. One launch does them all."
    root, every = tmp_path_factory.mktemp("ranks"), {method: settings_for(method, shapes) for method in CASES}

    class FirstGradient(sslnb.Callback):
        def on_gradients(self, trainer):
            if trainer.step == 0 and trainer.world.rank == 0:
                gradients = [p.grad.flatten() for p in trainer.method.parameters() if p.grad is not None]
                torch.save(torch.cat(gradients), trainer.run.path / "gradient.pt")

    class Stop(sslnb.Callback):
        def on_step_end(self, trainer):
            if trainer.step == 2 and trainer.world.rank == trainer.world.size - 1:
                trainer.request("stop")

    def train_all(ranks):
        for method, settings in every.items():
            sslnb.train(**settings, out=root / f"{method}-{ranks}", callbacks=[Smooth(), FirstGradient()])
            for status in ("stopped", "finished"):
                assert (
                    sslnb.train(**settings, out=root / f"{method}-{ranks}-resumed", callbacks=[Smooth(), Stop()]).status
                    == status
                )

    train_all(1)
    for ranks in (2, 3):
        sslnb.launch(train_all, ranks, gpus=ranks, device="cpu")
    return lambda method, ranks, kind="": sslnb.Run(root / f"{method}-{ranks}{kind}")


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("method", CASES)
def test_ranks_give_the_same_gradient_and_losses(runs, method, ranks):
    one, many = runs(method, 1), runs(method, ranks)
    assert many.environment["ranks"] == ranks
    expected, found = (torch.load(run.path / "gradient.pt") for run in (one, many))
    assert expected.norm() > 0 and (found - expected).norm() < 1e-4 * expected.norm()
    assert len(one.metrics) == 5
    assert [row["loss"] for row in many.metrics] == pytest.approx([row["loss"] for row in one.metrics], abs=1e-4)
    for name in ("eval_loss", "effective_rank", "knn_top1"):
        assert many.metrics[-1][name] == pytest.approx(one.metrics[-1][name], rel=1e-3)
    # Teachers, centres and queues too.
    torch.testing.assert_close(many.checkpoint()["model"], one.checkpoint()["model"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("method", CASES)
def test_resumed_equals_uninterrupted_bit_for_bit(runs, method, ranks):
    whole, resumed = runs(method, ranks), runs(method, ranks, "-resumed")
    torch.testing.assert_close(resumed.checkpoint()["model"], whole.checkpoint()["model"], rtol=0, atol=0)
    for name in ("step", "loss", "lr", "loss_overall"):
        assert [row[name] for row in resumed.metrics] == [row[name] for row in whole.metrics]
