"""Making a call again: finding its run, taking it further, and telling it from another."""

import importlib
import io
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from processes import assert_same_run
from saboteurs import Stops

import sslnb
from sslnb.methods.simclr import SimCLR
from sslnb.runtime.locks import BusyError, claim
from sslnb.training import plan
from sslnb.training.callbacks import checkpoints

TIMED = ("images_per_s", "data_wait", "peak_memory_gb")


@pytest.fixture
def train(tiny, tmp_path, monkeypatch):
    "`sslnb.train` in an empty folder, with no `out` and no evaluation unless they are given."
    monkeypatch.chdir(tmp_path)
    return lambda **settings: sslnb.train(**tiny | {"out": None, "eval_every": 0} | settings)


def rows(run):
    return [{name: row[name] for name in row if name not in TIMED} for row in run.metrics]


def count_runs():
    return len(list(Path().glob("runs/*")))


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and ".lease" not in str(path)}


class At(sslnb.Callback):
    "Stops the run after `step`, or makes it fail there with nothing saved."

    def __init__(self, step, fails=False):
        self.step, self.fails = step, fails

    def on_step_end(self, trainer):
        if trainer.step == self.step:
            if self.fails:
                raise RuntimeError("a crash")
            trainer.request("stop")


def test_with_no_out_the_same_call_resumes_and_then_returns_its_run(train, capsys):
    stopped = train(callbacks=Stops)
    assert "Make the same call again" in capsys.readouterr().out
    run = train(log_every=2)
    assert run.path == stopped.path and run.path.parent == Path("runs").absolute() and run.status == "finished"
    assert "Resuming from step 3.\nChanged: log_every was 1, and is now 2; callbacks was" in capsys.readouterr().out
    before = files(run.path)
    assert train(log_every=2, workers=0).path == run.path
    assert "already finished. These changes have no effect on it: workers was None" in capsys.readouterr().out
    assert len({run.path, train(log_every=2, seed=1).path, train().path}) == 3 and files(run.path) == before
    assert "finished with other settings: log_every was 2, and is now 1" in capsys.readouterr().out


def test_a_live_run_is_not_doubled(train):
    run = train(callbacks=Stops)
    with claim(run.path, "caller"), pytest.raises(BusyError, match="The same call is training in"):
        train()
    assert count_runs() == 1


def test_the_search_skips_what_is_damaged_or_foreign_and_builds_one_model(train, monkeypatch):
    run = train(callbacks=Stops)
    record = json.loads((run.path / "run.json").read_text())
    Path("theirs.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(".")

    def with_settings(**changed):
        return json.dumps(record | {"settings": record["settings"] | changed})

    texts = ["", "[]", '{"kind": "run", "format": 2}', json.dumps(record | {"format": 99}), with_settings(lr="x")]
    texts += [with_settings(trunk="theirs:Net"), with_settings(method="theirs:M", transform="theirs:f")]
    texts += [with_settings(method_args={"hidden": "theirs:f"}), json.dumps(record | {"steps": None})]
    for number, text in enumerate(texts):
        Path(f"runs/z{number}").mkdir()
        Path(f"runs/z{number}/run.json").write_text(text)
    Path("runs/notes.txt").touch()
    assert train().path == run.path and "theirs" not in sys.modules

    for seed in range(1, 300):
        Path(f"runs/y{seed}").mkdir()
        Path(f"runs/y{seed}/run.json").write_text(json.dumps(record | {"given": record["given"] | {"seed": seed}}))
    built, build = [], plan.build_trunk
    monkeypatch.setattr(plan, "build_trunk", lambda **options: built.append(1) or build(**options))
    assert train().path == run.path and len(built) == 1


def test_a_loop_over_epochs_gives_each_length_a_run_of_its_own(train, capsys):
    runs = [train(steps=None, epochs=epochs) for epochs in (1, 2, 3)]
    said = capsys.readouterr().out
    assert f"goes on from a copy of runs/{runs[1].path.name}" in said and "steps was 6, and is now 9" in said
    assert [(run.status, run.checkpoint()["step"]) for run in runs] == [("finished", step) for step in (3, 6, 9)]
    assert [train(steps=None, epochs=epochs).path for epochs in (3, 1, 2)] == [runs[n].path for n in (2, 0, 1)]
    torch.testing.assert_close(runs[2].checkpoint(3)["model"], runs[0].checkpoint()["model"], rtol=0, atol=0)
    assert train(steps=2).checkpoint()["step"] == 2 and count_runs() == 4


@pytest.mark.parametrize(("method", "steps"), [("byol", 70), ("deepclusterv2", 5)])
def test_a_finished_run_goes_on_with_its_own_recipe_and_keeps_its_end(train, method, steps):
    "At 90 steps, a new run of BYOL would get another momentum."
    small = {"method": method, "out": "run", "warmup": 0.25, "batch_size": 4, "checkpoint_every": 7, "log_every": 5}
    small |= {"steps": steps, "optimizer": "adamw"}
    run = train(**small)
    before, final, first_rows = run.settings, run.checkpoint(), run.metrics
    assert train(**small | {"steps": steps + 20}).status == "finished"
    assert run.settings == before | {"steps": steps + 20} and run.metrics[: len(first_rows)] == first_rows
    assert all(state["step"] == steps + 20 for state in run.checkpoint()["optimiser"]["state"].values())
    rates = [row["lr"] / before["lr"] for row in run.metrics[len(first_rows) :]]
    assert max(rates) == pytest.approx(min(1, 20 / steps)) and rates[-1] < 0.02
    torch.testing.assert_close(sslnb.load_model(run, steps).state_dict(), final["model"], rtol=0, atol=0)

    shorter = train(**small)
    assert shorter.metrics == first_rows and shorter.checkpoint()["step"] == steps and run.steps == steps + 20
    with pytest.raises(ValueError, match=f"steps was {steps + 20}, and is now {steps + 1}.*longer but not shorter"):
        train(**small | {"steps": steps + 1})


def test_a_continuation_resumes_exactly_from_either_side_of_its_start(train):
    for out in ("whole", "broken"):
        settings = {"method": "dino", "out": out, "warmup": 0.3, "checkpoint_every": 2, "eval_every": 4}
        train(**settings, callbacks=At(3))
        train(**settings, steps=8)  # a run that had not finished
        if out == "broken":
            train(**settings, steps=14, callbacks=At(9))
            with pytest.raises(RuntimeError, match="a crash"):
                train(**settings, steps=14, callbacks=At(12, fails=True))
        train(**settings, steps=14)
    assert_same_run("broken", "whole")
    assert rows(sslnb.Run("broken")) == rows(sslnb.Run("whole"))

    settings = {"method": "dino", "out": "back", "checkpoint_every": 2, "keep_checkpoints": 9}
    train(**settings)
    expected = train(**settings, steps=8).checkpoint()["model"]
    for step in (6, 8):
        Path(f"back/checkpoints/step-{step:08d}.pt").unlink()
    torch.testing.assert_close(train(**settings, steps=8).checkpoint()["model"], expected, rtol=0, atol=0)


def test_a_method_whose_shapes_depend_on_the_length_is_not_made_longer(train):
    class Tabled(SimCLR):
        def build(self):
            super().build()
            self.register_buffer("table", torch.zeros(self.task.steps))

    before = files(train(method=Tabled, out="run").path)
    with pytest.raises(ValueError, match="table depends on the number of steps"):
        train(method=Tabled, out="run", steps=8)
    assert files(Path("run").absolute()) == before


@pytest.mark.parametrize("out", ["run", None])
def test_a_run_that_finished_early_goes_on_with_more_patience(train, out):
    rule = {"monitor": "lr", "warmup": 0}
    lengths = [train(**rule, out=out, patience=patience).progress["step"] for patience in (1, 1, 3, None, 1, 3, None)]
    assert lengths == [2, 2, 4, 6, 2, 4, 6] and count_runs() == (0 if out else 3)
    assert_same_run(train(**rule, out=out), train(**rule, out="whole"))


@pytest.mark.parametrize("step", [3, 6])
def test_an_error_in_an_evaluation_loses_nothing(train, step):
    class Fails(sslnb.Callback):
        def on_evaluate(self, trainer):
            if trainer.step == step:
                raise MemoryError

    settings = {"method": "lejepa", "eval_every": 3, "log_every": 2}
    with pytest.raises(MemoryError):
        train(**settings, out="run", callbacks=Fails)
    assert sslnb.Run("run").checkpoint()["step"] == step
    run, whole = train(**settings, out="run"), train(**settings, out="whole")
    assert_same_run(run, whole)
    assert rows(run) == rows(whole) and run.checkpoint("best")["step"] == whole.checkpoint("best")["step"]


def test_early_checkpoints_wait_for_a_row_of_metrics(train, monkeypatch):
    monkeypatch.setattr(checkpoints, "seconds_between", lambda cost_s, age_s: 0)
    with pytest.raises(RuntimeError, match="a crash"):
        train(out="run", log_every=2, callbacks=At(6, fails=True))
    assert sslnb.Run("run").checkpoint()["step"] == 4 and [row["step"] for row in sslnb.Run("run").metrics] == [2, 4]


def test_a_run_with_no_checkpoint_says_so_and_keeps_its_curves(train, capsys):
    with pytest.raises(RuntimeError, match="a crash"):
        train(checkpoint_every=99, callbacks=At(4, fails=True))
    run = train()
    assert count_runs() == 1 and "starts from step 0.\nIts metrics are kept in" in capsys.readouterr().out
    assert len((run.path / "logs/abandoned-metrics-1.jsonl").read_text().splitlines()) == 3 and len(run.metrics) == 6


def test_a_run_whose_step_checkpoints_were_deleted_is_not_trained_over(train, capsys):
    run = train(eval_every=None)
    for path in run.path.glob("checkpoints/step-*"):
        path.unlink()
    before = files(run.path)
    with pytest.raises(FileNotFoundError, match=r"no whole step checkpoint.*checkpoint='best'"):
        train(eval_every=None, out=run.path)
    assert train(eval_every=None).path != run.path and "no whole step checkpoint" in capsys.readouterr().out
    assert files(run.path) == before


def test_a_moved_project_resumes(train, tiny, tmp_path, monkeypatch):
    def in_project(folder, **settings):
        monkeypatch.chdir(folder)
        return train(data=folder / "images", weights=train(data="images", steps=1), **settings)

    shutil.copytree(tiny["data"], tmp_path / "here/images")
    name = in_project(tmp_path / "here", callbacks=Stops).path.name
    run = in_project((tmp_path / "here").rename(tmp_path / "there"))
    assert (run.path, run.status, count_runs()) == (tmp_path / "there/runs" / name, "finished", 2)


def write_tiffs(folder, numbers, seed):
    Path(folder).mkdir(exist_ok=True)
    for number in numbers:
        pixels = np.random.default_rng([seed, number]).integers(4096, size=(16, 16), dtype=np.uint16)
        Image.fromarray(pixels).save(f"{folder}/{number}.tif")


@pytest.mark.parametrize("changed", ["data", "val_data"])
def test_images_are_known_by_content(train, changed, capsys):
    for seed, name in enumerate(["data", "val_data"]):
        write_tiffs(name, range(20), seed)
    settings = {"data": "data", "val_data": "val_data", "steps": 1}
    run = train(**settings)
    os.utime(f"{changed}/0.tif", (0, 0))
    assert train(**settings | {changed: shutil.copytree(changed, "copy")}).path == train(**settings).path == run.path
    write_tiffs(changed, [3, 4], seed=9)
    message = f"{changed} has other content in 2 of the 20 images compared, such as .*3.tif"
    with pytest.raises(ValueError, match=message):
        train(**settings, out=run.path)
    assert train(**settings).path != run.path and "same settings and other images" in capsys.readouterr().out


def test_another_value_range_is_another_run(train):
    write_tiffs("data", range(20), 0)
    images = sslnb.open_images("data")
    train(data=images.with_value_range((0, 4095)), out="run", steps=1)
    with pytest.raises(ValueError, match=r"scale was \[\[0.0, 4095.0\]\], and is now \[\[0.0, 1000.0\]\]"):
        train(data=images.with_value_range((0, 1000)), out="run", steps=1)


@pytest.mark.parametrize(("setting", "name"), [("method", "Mine"), ("transform", "corner")])
def test_code_that_was_edited_in_its_file_is_another_run(train, monkeypatch, setting, name):
    source = """from sslnb.methods.simclr import SimCLR
def corner(image): return image.crop((%d, 0, 16, 16))
class Mine(SimCLR):
    def loss(self, outputs, batch): return outputs[0].square().mean() + %d
"""
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def train_with(text):
        Path("edited.py").write_text(text)
        importlib.invalidate_caches()
        try:
            return train(**{setting: f"edited:{name}"}, out="run", steps=1)
        finally:
            del sys.modules["edited"]

    assert train_with(source % (0, 0)).metrics == train_with("# a comment\n" + source % (0, 0)).metrics
    with pytest.raises(ValueError, match=f"the code of {setting} was"):
        train_with(source % (1, 1))


def test_other_bytes_in_a_frame_are_another_run(train):
    def frame(grey):
        files = [io.BytesIO() for _ in range(24)]
        for number, file in enumerate(files):
            Image.new("L", (16, 16), grey + number).save(file, "TIFF")
        return pd.DataFrame({"image": [file.getvalue() for file in files]})

    train(data=frame(0), out="run", steps=1)
    with pytest.raises(ValueError, match="other content"):
        train(data=frame(100), out="run", steps=1)
