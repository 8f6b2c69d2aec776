"""`train` in the calling process."""

import builtins
import copy
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading

import numpy as np
import pytest
import timm
import torch
from processes import assert_same_run
from saboteurs import Stops
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import sslnb
from sslnb.data.loading.fitting import fitted
from sslnb.data.preprocessing import Preprocessing
from sslnb.files import FORMAT
from sslnb.identity.code import name_of
from sslnb.methods.simclr import SimCLR
from sslnb.models import build
from sslnb.settings import Settings
from sslnb.training.plan import make_plan


def column(run, name):
    return [row[name] for row in run.metrics if name in row]


class Regress(sslnb.Method):
    "A loss that is a plain mean over images."

    def build(self):
        self.head = nn.Linear(self.trunk.dim, 1)

    def loss(self, outputs, batch):
        return (outputs[0][:, 0] - batch.noise()).square().mean()


def test_rows_hold_what_is_promised(tiny):
    run = sslnb.train(**tiny | {"log_every": 2}, eval_every=3, clip_grad=0.1, profile=True)
    assert column(run, "step") == [2, 3, 4, 6] and column(run, "epoch") == pytest.approx([2 / 3, 1, 4 / 3, 2])
    for row in run.metrics:
        assert row.keys() >= {"loss", "lr", "images_per_s", "data_wait", "loss_median", "grad_norm", "ms_backward"}
        assert 0 < row["data_wait"] < 1
    assert run.metrics[-1].keys() >= {"eval_loss", "effective_rank", "knn_top1", "probe_top1", "peak_memory_gb"}
    assert len(column(run, "knn_top1")) == 2 and 0 <= run.baseline["knn_top1"] <= 1
    assert run.metrics[-1]["loss_overall"] == pytest.approx(np.average(column(run, "loss"), weights=[2, 1, 1, 2]))
    assert "loss=" in (run.path / "logs/rank-0.log").read_text()


def test_the_logged_knn_is_what_extraction_and_knn_give(tiny):
    run = sslnb.train(**tiny)
    train, val = (
        sslnb.extract_features(run, tiny["data"], split=split, precision="fp32") for split in ("train", "val")
    )
    assert run.metrics[-1]["knn_top1"] == pytest.approx(sslnb.knn(train, val, k=20).top1)
    assert run.metrics[-1]["effective_rank"] == pytest.approx(sslnb.rankme(val), rel=1e-3)


@pytest.mark.parametrize(("epochs", "steps", "expected"), [(2, None, 6), (2, 4, 4), (1, 50, 3), (None, 7, 7)])
def test_the_first_limit_reached_ends_the_run(tiny, epochs, steps, expected):
    calls = []

    class Count(sslnb.Callback):
        def on_gradients(self, trainer):
            calls.append("update")

        def on_epoch_end(self, trainer):
            calls.append("epoch")

    run = sslnb.train(**tiny | {"steps": steps}, epochs=epochs, callbacks=[Count])
    assert (calls.count("update"), calls.count("epoch"), run.checkpoint()["step"]) == (
        expected,
        expected // 3,
        expected,
    )


def test_the_rate_follows_the_schedule_and_the_batch(tiny):
    run = sslnb.train(**tiny | {"steps": 10}, optimizer="sgd", base_lr=2.56, warmup=0.2, schedule="step")
    assert column(run, "lr") == pytest.approx([0.1, 0.2, 0.2, 0.2, 0.2, 0.2, 0.02, 0.02, 0.002, 0.002])


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "lars"},
        {"optimizer": "muon"},
        {"optimizer": "muon", "precision": "fp16"},
        {"precision": "fp16"},
        {"precision": "bf16"},
        {"accumulate": 2},
    ],
)
def test_resumes_exactly_with(tiny, tmp_path, settings):
    assert sslnb.train(**tiny | settings, callbacks=[Stops()]).status == "stopped"
    resumed, whole = sslnb.train(**tiny | settings), sslnb.train(**tiny | settings | {"out": tmp_path / "whole"})
    assert_same_run(resumed, whole)
    assert column(resumed, "loss_scale") == column(whole, "loss_scale")
    assert resumed.metrics[-1]["probe_top1"] == whole.metrics[-1]["probe_top1"]


def test_accumulating_changes_nothing_for_a_loss_that_is_a_plain_mean(tiny, tmp_path):
    settings = tiny | {"method": Regress, "norm": "group", "optimizer": "sgd"}
    assert_same_run(sslnb.train(**settings, accumulate=4), sslnb.train(**settings | {"out": tmp_path / "whole"}), 1e-5)


def test_clipping_bounds_the_update(tiny):
    weights = []

    class Watch(sslnb.Callback):
        def on_step_start(self, trainer):
            weights.append(nn.utils.parameters_to_vector(p.contiguous() for p in trainer.method.parameters()))

    run = sslnb.train(**tiny, optimizer="sgd", lr=1, warmup=0, weight_decay=0, clip_grad=0.01, callbacks=[Watch()])
    assert run.metrics[0]["grad_norm"] > 0.01 and (weights[1] - weights[0]).norm().item() == pytest.approx(
        0.01, rel=1e-3
    )


def test_evaluation_and_the_probe_leave_training_alone(tiny, tmp_path):
    assert_same_run(sslnb.train(**tiny, eval_every=1), sslnb.train(**tiny | {"out": tmp_path / "b"}, eval_every=0))


def test_early_stopping_best_and_retention_on_a_users_metric(tiny):
    class Score(sslnb.Callback):
        def on_evaluate(self, trainer):
            assert not trainer.method.training and trainer.evaluation.features.shape == (24, 16)
            trainer.log(my_error=abs(trainer.step - 4))

    settings = tiny | {"steps": 50, "monitor": "my_error", "patience": 2, "keep_checkpoints": 3}
    run = sslnb.train(**settings, callbacks=Score, eval_every=2, checkpoint_every=1)
    assert (run.status, run.checkpoint("best")["step"], run.checkpoint()["step"]) == ("finished", 4, 8)
    assert sorted(path.stem[-2:] for path in (run.path / "checkpoints").iterdir()) == ["06", "07", "08", "st"]
    assert len(sslnb.train(**settings).metrics) == 8
    best, last = sslnb.load_model(run, "best"), sslnb.load_model(run)
    assert not best.training and not torch.equal(best.head[0].weight, last.head[0].weight)


def test_a_monitor_may_be_a_metric_of_the_method(tiny):
    run = sslnb.train(**tiny, method="swav", monitor="eval_prototype_use")
    assert "eval_prototype_use" in run.checkpoint("best")["metrics"]


def test_a_damaged_checkpoint_is_named_and_training_goes_back(tiny, tmp_path, capsys):
    run = sslnb.train(**tiny, checkpoint_every=2)
    shutil.copytree(run.path, tmp_path / "whole")
    path = run.path / "checkpoints/step-00000006.pt"
    path.write_bytes(path.read_bytes()[:9000] + bytes(500) + path.read_bytes()[9500:-100])
    with pytest.raises(ValueError, match="is damaged"):
        sslnb.load_model(run)
    assert_same_run(sslnb.train(**tiny), tmp_path / "whole")
    assert "step 6 is damaged" in capsys.readouterr().out and path.with_suffix(".damaged").exists()


def test_running_again_is_safe(tiny, tmp_path):
    data = shutil.copytree(tiny["data"], tmp_path / "copy")
    run = sslnb.train(**tiny)
    before = (run.path / "metrics.jsonl").read_bytes()
    assert sslnb.train(**tiny | {"data": data}, workers=1, gpus=2, optimizer="AdamW").status == "finished"
    for change, message in [({"lr": 0.5}, "lr was"), ({"method_args": {"dim": 8}}, "dim was 128, and is now 8")]:
        with pytest.raises(ValueError, match=message):
            sslnb.train(**tiny | change)
    (data / "train/down/0.png").unlink()
    with pytest.raises(ValueError, match=r"data was 72 images .* now 71"):
        sslnb.train(**tiny | {"data": data})
    assert (run.path / "metrics.jsonl").read_bytes() == before and run.status == "finished"


def test_an_edited_method_is_another_run(tiny):
    def version(power):
        class Mine(SimCLR):
            def loss(self, outputs, batch):
                return outputs[0].abs().pow(power).mean()

        return Mine

    run = sslnb.train(**tiny, method=version(2))
    assert sslnb.train(**tiny, method=version(2)).metrics == run.metrics
    assert type(sslnb.load_model(run)).__name__ == "Mine"
    with pytest.raises(ValueError, match="method was"):
        sslnb.train(**tiny, method=version(3))


def test_cell_code_is_known_by_what_it_uses():
    def name(source):
        exec(source, scope := {"__name__": "__main__", "np": np, "nn": nn, "v2": v2})
        return name_of(scope["it"])

    for template in [
        "def helper(x): return x * %d\ndef it(x): return helper(x)",
        "CONFIG = {'w': [%d]}\nclass it:\n  def loss(self, x): return CONFIG['w']",
        "it = v2.Compose([v2.Lambda(lambda image: image.rotate(%d))])",
        "class Noise:\n  def __init__(self, s): self.s, self.rng = s, np.random.default_rng()\n"
        "  def __call__(self, x): return x\nit = v2.Compose([Noise(%d)])",
        "class Net(nn.Module):\n  def __init__(self): super().__init__(); self.a = nn.Linear(2, %d)\nit = Net()",
        "it = nn.Sequential(nn.Conv2d(3, 4, %d))",
    ]:
        assert name(template % 1) == name("# a comment\n" + template % 1) != name(template % 2), template


def test_other_starting_weights_are_another_run(tiny, tmp_path):
    source, tuning = sslnb.train(**tiny), tiny | {"out": tmp_path / "tuned", "weights": tiny["out"]}
    assert sslnb.train(**tuning, callbacks=Stops).status == "stopped"
    shutil.rmtree(source.path)
    assert sslnb.train(**tuning).status == "finished"  # it no longer needs its source
    sslnb.train(**tiny, seed=1)
    with pytest.raises(ValueError, match="starting weights"):
        sslnb.train(**tuning)


def test_a_module_built_afresh_resumes_but_does_not_pass_for_a_finished_run(tiny):
    def train():
        return sslnb.train(**tiny | {"trunk_args": {}}, trunk=nn.Sequential(nn.Conv2d(3, 8, 3)), callbacks=Stops)

    assert [train().status, train().status] == ["stopped", "finished"]
    with pytest.raises(ValueError, match="started from other weights"):
        train()


def test_torch_datasets_are_told_apart(tiny, tmp_path):
    other = shutil.copytree(f"{tiny['data']}/train", tmp_path / "other")
    shutil.copy(other / "down/1.png", other / "across/1.png")
    first, second = (ImageFolder(root, v2.RandomHorizontalFlip()) for root in (f"{tiny['data']}/train", other))
    assert sslnb.open_images(second).subset([1]).paths[0] == str(other / "across/1.png")
    sslnb.train(**tiny | {"data": first})
    with pytest.raises(ValueError, match="data was 72 images"):
        sslnb.train(**tiny | {"data": second})


@pytest.mark.slow
def test_method_args_may_be_none_or_classes_and_a_head_may_lie_idle(tiny):
    class Mine(Regress):
        margin: float | None = 0.5
        norm: str = "batch"
        act: type[nn.Module] = nn.GELU

        def build(self):
            self.head, self.idle = nn.Sequential(self.act(), nn.Linear(self.trunk.dim, 1)), nn.Linear(2, 2)

    settings = tiny | {"method": Mine, "method_args": {"margin": None, "norm": "none", "act": nn.Tanh}}
    assert sslnb.train(**settings, callbacks=Stops).status == "stopped"
    model = sslnb.load_model(sslnb.train(**settings, gpus=2))
    assert (model.margin, model.norm, type(model.head[0])) == (None, "none", nn.Tanh)


def test_sgd_survives_a_first_step_that_overflows(tiny):
    class Overflow(sslnb.Callback):
        def on_run_start(self, trainer):
            trainer.scaler.load_state_dict(trainer.scaler.state_dict() | {"scale": 2.0**60})

    state = sslnb.train(**tiny | {"precision": "fp16", "steps": 1}, optimizer="sgd", callbacks=Overflow).checkpoint()
    buffers = [each["momentum_buffer"] for each in state["optimiser"]["state"].values()]
    assert state["scaler"]["scale"] == 2.0**59 and buffers and not any(buffer.any() for buffer in buffers)


def test_other_peoples_files_are_safe(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/first").mkdir(parents=True)
    (tmp_path / "theirs/checkpoints").mkdir(parents=True)
    with pytest.raises(FileExistsError, match="already holds checkpoints"):
        sslnb.train(**tiny | {"out": "theirs"})
    for out, message in [("runs", "is not a run"), (tiny["data"], "is the folder of the images")]:
        with pytest.raises((FileExistsError, ValueError), match=message):
            sslnb.train(**tiny | {"out": out})


def test_a_tag_names_weights_unless_random_ones_are_asked_for(tiny, tmp_path, monkeypatch, capsys):
    theirs = timm.create_model("test_resnet", num_classes=0)
    monkeypatch.setattr(build, "pretrained_net", lambda *args, **more: copy.deepcopy(theirs))
    settings = tiny | {"trunk": "test_resnet.r160_in1k", "trunk_args": {}, "freeze": "all", "steps": 1, "eval_every": 0}
    assert torch.equal(sslnb.load_trunk(sslnb.train(**settings)).net.conv1[0].weight, theirs.conv1[0].weight)
    assert "Starting weights: timm's pretrained ones for test_resnet.r160_in1k" in capsys.readouterr().out
    run = sslnb.train(**settings | {"out": tmp_path / "random"}, weights="random")
    assert run.settings["weights"] is None and "Starting weights: random" in capsys.readouterr().out
    with pytest.raises(ValueError, match="weights was random, and is now pretrained"):  # as for a run of 0.2.0
        sslnb.train(**settings | {"out": run.path})


def test_mean_std_and_crop_are_settings_and_are_shown(tiny, capsys):
    run = sslnb.train(**tiny, mean=0.5, std=[0.1, 0.2, 0.3], crop_fraction=0.75)
    assert "mean (0.5, 0.5, 0.5), std (0.1, 0.2, 0.3), crop_fraction 0.75" in capsys.readouterr().out
    prepared = sslnb.load_trunk(run).preprocessing
    assert (prepared.mean, prepared.std, prepared.crop_fraction) == ((0.5,) * 3, (0.1, 0.2, 0.3), 0.75)
    with pytest.raises(ValueError, match="mean was"):
        sslnb.train(**tiny, std=[0.1, 0.2, 0.3], crop_fraction=0.75)


class KeepsBaseline(sslnb.Callback):
    def on_evaluate(self, trainer):
        if trainer.step == 0 and trainer.world.rank == 0:
            np.save(trainer.run.path / "baseline.npy", trainer.evaluation.features)


def test_the_untrained_baseline_has_the_statistics_of_the_training_images(tiny):
    settings = tiny | {"batch_size": 72, "steps": 1, "lr": 0, "eval_every": 1}
    run = sslnb.train(**settings, callbacks=KeepsBaseline)
    trunk = make_plan(Settings(**settings)).method.trunk.eval()

    def features(split):
        return sslnb.extract_features(trunk, tiny["data"], split=split, precision="fp32").array

    unadapted, prepared = features("val"), trunk.preprocessing
    pixels = np.stack(
        [
            fitted(image, Preprocessing(16, crop_fraction=1))
            for image in map(sslnb.open_images(tiny["data"]).read, range(72))
        ]
    )
    x = v2.functional.normalize(torch.tensor(pixels).permute(0, 3, 1, 2) / 255, prepared.mean, prepared.std)
    torch.optim.swa_utils.update_bn([x], trunk)
    found = np.load(run.path / "baseline.npy").mean(0)
    assert np.linalg.norm(found - features("val").mean(0)) < 0.1 * np.linalg.norm(found - unadapted.mean(0))


def test_the_quick_trunk_serves_as_any_other(tiny, tmp_path):
    run = sslnb.train(**tiny | {"trunk_args": {}})
    assert (run.settings["optimizer"], run.settings["method_args"]["view_size"]) == ("muon", 12)
    trunk, x = sslnb.load_trunk(run), torch.randn(3, 3, 16, 16)
    assert trunk.layer_names == ["block1", "block2", "block3", "block4", "neck", "flatten"]
    torch.save(trunk.net.state_dict(), tmp_path / "plain.pt")
    torch.testing.assert_close(sslnb.load_trunk("convnet", weights=tmp_path / "plain.pt")(x), trunk(x))
    more = tiny | {"trunk_args": {}, "out": tmp_path / "more", "weights": run, "freeze": "all", "method": "supervised"}
    torch.testing.assert_close(sslnb.load_trunk(sslnb.train(**more))(x), trunk(x))


def test_arrays_in_memory_are_not_taken_for_each_other(tiny):
    data, held_out = np.random.default_rng(0).integers(256, size=(2, 24, 16, 16, 3), dtype=np.uint8)
    record = sslnb.train(**tiny | {"data": data}, val_data=held_out[:8]).read("run")
    assert (record["contents"]["data"]["images"], record["evaluated_on"]) == (24, "val")


def test_dropout_does_not_depend_on_the_workers(tiny, tmp_path):
    def net():
        return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Dropout(0.5))

    settings = tiny | {"trunk": net, "trunk_args": {}, "image_size": 80, "steps": 2, "eval_every": 0}
    assert_same_run(*(sslnb.train(**settings | {"out": tmp_path / str(count)}, workers=count) for count in (0, 1)))


def test_starting_from_weights_takes_only_the_weights(tiny, tmp_path):
    first = sslnb.train(**tiny)
    second = sslnb.train(tiny["data"], weights=first, method="supervised", freeze="all", steps=2, out=tmp_path / "b")
    torch.testing.assert_close(second.checkpoint()["trunk"], first.checkpoint()["trunk"], rtol=0, atol=0)
    assert column(second, "step") == [2] and second.settings["image_size"] == 16 and "top1" in second.metrics[-1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"epohcs": 3}, "Did you mean 'epochs'"),
        ({"method": "simcrl"}, "Did you mean 'simclr'"),
        ({"method_args": {"temprature": 1}}, "Did you mean 'temperature'"),
        ({"method_args": {"temperature": 0}}, "greater than 0"),
        ({"trunk": "resnet_18", "trunk_args": {}}, "resnet18"),
        ({"batch_size": 256}, "holds 72 images. Use batch_size=64 or less"),
        ({"batch_size": 4, "gpus": 8}, "one for each of the ranks"),
        ({"backbone": "resnet18"}, "Did you mean 'trunk'"),
        ({"accumulate": 3}, "does not divide"),
        ({"sync_bn": 3, "gpus": 4}, "does not divide the 4 ranks"),
        ({"lr": 1, "base_lr": 1}, "Give one of them"),
        ({"data": "no/such/folder"}, "no/such/folder"),
        ({"callbacks": ["no_such.module:Thing"]}, "Cannot import"),
        ({"monitor": "knn"}, "would never be logged.*knn_top1"),
        ({"monitor": "knn_top1", "eval_every": 0}, "there is no evaluation"),
        ({"transform": v2.CenterCrop(16), "method_args": {"grey": 1}}, "grey=1, but transform replaces"),
        ({"trunk": "resnet18.a1_in1k", "trunk_args": {}, "norm": "group"}, "add weights='random'"),
        ({"nodes": 2, "out": None}, "agree on a folder"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tiny, mistake, message):
    with pytest.raises((ValueError, LookupError, FileNotFoundError), match=message):
        sslnb.train(**tiny | mistake)
    assert not os.path.lexists(tiny["out"])


def test_unlabelled_and_partly_broken_images(tiny, tmp_path, capsys):
    data = shutil.copytree(f"{tiny['data']}/train/down", tmp_path / "flat")
    (data / "cut.png").write_bytes((data / "0.png").read_bytes()[:60])
    run = sslnb.train(**tiny | {"data": data, "batch_size": None})
    assert run.settings["batch_size"] == 32 and list(run.skipped) == [str(data / "cut.png")]
    assert "Unreadable images skipped: 1" in capsys.readouterr().out
    assert "effective_rank" in run.metrics[-1] and "knn_top1" not in run.metrics[-1]


def test_a_transform_gets_whole_images_and_sets_the_image_size(tiny):
    def corner(image):
        assert min(image.size) >= 20
        return image.crop((0, 0, 8, 8))

    run = sslnb.train(**tiny | {"image_size": None}, transform=corner)
    assert sslnb.load_trunk(run).preprocessing.size == 8


def test_a_run_that_failed_before_any_checkpoint_gives_way_to_the_corrected_one(tiny):
    with pytest.raises(NotImplementedError, match="needs a loss"):
        sslnb.train(**tiny, method=type("Unfinished", (Regress,), {"loss": sslnb.Method.loss}), eval_every=0)
    assert sslnb.Run(tiny["out"]).status == "failed"
    assert sslnb.train(**tiny, method=Regress).settings["method"].endswith("Regress")


def test_held_out_images_are_never_trained_on(tiny):
    seen = set()

    class Spy(sslnb.Callback):
        def on_step_end(self, trainer):
            seen.update(trainer.loader.source.images.paths[index] for index in trainer.batch.indices.tolist())

    sslnb.train(**tiny | {"steps": 30}, callbacks=Spy)
    assert len(seen) == 72 and all("/train/" in path for path in seen)


def test_collapse_is_named(tiny, capsys):
    class Constant(sslnb.Method):
        def forward(self, batch):
            return self.encode(batch.views)

        def loss(self, outputs, batch):
            return (outputs - 1).square().mean()

    sslnb.train(**tiny | {"steps": 120, "log_every": 60}, method=Constant, lr=0.05, eval_every=120)
    assert "Collapse at step 120" in capsys.readouterr().out


def test_state_that_cannot_be_stored_is_refused_at_once(tiny):
    class Keeps(sslnb.Callback):
        def state_dict(self):
            return {"fine": np.zeros(3), "event": threading.Thread}

    with pytest.raises(TypeError, match="A state_dict holds threading"):
        sslnb.train(**tiny, callbacks=Keeps)


def test_tensorboard_gets_every_row(tiny):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = sslnb.train(**tiny, tensorboard=True)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(column(run, "loss"))


def test_the_kernel_stays_clean(tiny, monkeypatch):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        torchs = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return (
            builtins.print,
            sys.excepthook,
            handlers,
            torchs,
            generators,
            dict(os.environ),
            multiprocessing.active_children(),
        )

    monkeypatch.setenv("MY_TOKEN", "hunter2")
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(0.1))
    before, weight, threads = state(), module[0].weight.clone(), set(threading.enumerate())
    settings = tiny | {"trunk": module, "trunk_args": {}, "collate": torch.utils.data.default_collate}
    run = sslnb.train(**settings, deterministic=True, workers=1)
    assert state() == before and torch.equal(module[0].weight, weight)
    assert set(threading.enumerate()) <= threads
    files = [path for path in run.path.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in files)
    assert all(json.loads(path.read_text())["format"] == FORMAT for path in files if path.suffix == ".json")


@pytest.mark.parametrize("trunk", ["resnet18", "vit_tiny_patch16_224", "convnext_atto", "efficientnet_b0"])
def test_multi_crop_on_timm_trunks_with_the_small_stem(tiny, trunk):
    settings = tiny | {"trunk": trunk, "trunk_args": {}, "preset": None, "image_size": 32, "batch_size": 4, "steps": 1}
    run = sslnb.train(**settings, method="swav", eval_every=0)
    assert np.isfinite(run.metrics[0]["loss"]) and run.checkpoint()["trunk_spec"]["stem"] == "small"
