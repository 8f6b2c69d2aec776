"""Interrupts, kills and failures, with real processes. SSLNB_KILLS=20 runs the long version of the kill test."""

import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import start_new_kernel
from processes import ROOT, assert_same_run, papermill, python, script, started, step_of, wait_for

import sslnb
from sslnb.runtime.launcher import RankError

pytestmark = pytest.mark.slow


def test_interrupting_a_cell_saves_and_running_it_again_carries_on(tiny, tmp_path):
    settings = tiny | {
        "steps": 200,
        "eval_every": 0,
        "callbacks": ["saboteurs:Slow"],
        "workers": 1,
        "collate": "torch.utils.data:default_collate",
    }
    manager, client = start_new_kernel(cwd=str(ROOT / "tests"))
    try:
        for gpus in (1, 2):
            before = step_of(tiny["out"])
            request = client.execute(f"import sslnb; sslnb.train(**{settings!r}, gpus={gpus})")
            wait_for(lambda: step_of(tiny["out"]) > before)  # noqa: B023
            manager.interrupt_kernel()
            run = sslnb.Run(tiny["out"])
            logged = run.metrics[-1]["step"]
            reply = client.get_shell_msg(timeout=120)
            while reply["parent_header"]["msg_id"] != request:  # a slow kernel is asked many times whether it is ready
                reply = client.get_shell_msg(timeout=120)
            assert reply["content"]["ename"] == "KeyboardInterrupt"
            assert run.status == "stopped" and logged <= run.checkpoint()["step"] <= logged + 3
            assert not psutil.Process(manager.provisioner.pid).children()
        finish = f"assert sslnb.train(**{settings | {'callbacks': []}!r}).status == 'finished'"
        assert (
            client.execute_interactive(finish, timeout=120, output_hook=lambda message: None)["content"]["status"]
            == "ok"
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [row["step"] for row in run.metrics] == list(range(1, 201))


@pytest.mark.parametrize("whom", ["script", "papermill", "everyone"])
def test_sigterm_saves_a_checkpoint(tiny, tmp_path, whom):
    settings = tiny | {
        "steps": 1000,
        "eval_every": 0,
        "callbacks": ["saboteurs:Slow"],
        "gpus": 1 + (whom == "everyone"),
    }
    with started(papermill(settings, tmp_path) if whom == "papermill" else script(settings), tmp_path) as family:
        wait_for(lambda: step_of(tiny["out"]))
        for process in family.members() if whom == "everyone" else [family.top]:
            process.terminate()
        assert family.top.wait(60) != 0
        wait_for(lambda: not family.members(), seconds=30)
    run = sslnb.Run(tiny["out"])
    assert run.status == "stopped" and 0 < run.checkpoint()["step"] == run.metrics[-1]["step"] < 100


def test_a_run_killed_again_and_again_ends_like_an_unbroken_one(tiny, tmp_path):
    kills, rng, out = int(os.environ.get("SSLNB_KILLS", 4)), random.Random(0), Path(tiny["out"])
    settings = tiny | {"steps": 40 * kills, "gpus": 2, "checkpoint_every": 4, "eval_every": 25, "method": "swav"}
    slowed = settings | {"callbacks": ["saboteurs:Slow", "saboteurs:SlowSaves"]}
    for kill in range(kills):
        victim = ["run_rank", "run_agent", "ipykernel", "papermill"][kill % 4]
        moment = ["saving", "training", "saving", "training", "starting"][kill % 5]
        before, partials = step_of(out), set(out.glob("checkpoints/.*.partial"))
        with started(papermill(slowed, tmp_path), tmp_path) as family:
            wait_for(lambda: len(family.members("run_rank")) == 2)
            if moment != "starting":
                wait_for(lambda: step_of(out) > before + 4)  # noqa: B023
            targets = sorted(family.members(victim), key=lambda process: process.environ().get("RANK", ""))
            if moment == "saving":
                wait_for(lambda: set(out.glob("checkpoints/.*.partial")) - partials)  # noqa: B023
            else:
                time.sleep(rng.uniform(0, 1))
            (targets[0] if moment == "saving" else rng.choice(targets)).send_signal(signal.SIGKILL)
            assert family.top.wait(60) != 0
            wait_for(lambda: not family.members(), seconds=30)
        assert sslnb.Run(out).status in ("failed", "stopped"), (victim, moment)
    sslnb.train(**settings)
    assert_same_run(out, sslnb.train(**settings | {"out": tmp_path / "unbroken"}))
    assert len(sslnb.Run(out).metrics) == settings["steps"] and not list(out.glob("checkpoints/.*"))


def test_resuming_on_other_ranks_continues_within_rounding(tiny, tmp_path):
    settings = tiny | {"optimizer": "sgd"}
    assert sslnb.train(**settings, callbacks="saboteurs:Stops").status == "stopped"
    whole = settings | {"out": tmp_path / "whole"}
    sslnb.train(**whole, callbacks="saboteurs:Stops")
    longer = {"steps": 8}  # the ranks learn of this from the folder
    assert_same_run(sslnb.train(**settings | longer, gpus=3), sslnb.train(**whole | longer), 1e-4)


@pytest.mark.parametrize(
    ("saboteur", "more", "message"),
    [
        ("Raises", {"gpus": 2}, r"(?s)Rank 1 failed with KeyError: 'a bug on one rank'.*saboteurs\.py"),
        ("Hangs", {"gpus": 2, "timeout_s": 12}, "Rank 1 hung: the others waited timeout_s=12"),
        ("Poisons", {"gpus": 2}, "The loss became nan by step 4.*Lower lr"),
        ("FillsDisk", {"in_process": False}, r"Cannot write .*step-00000004\.pt.*Earlier checkpoints are intact"),
    ],
)
def test_a_failure_is_explained_and_the_last_checkpoint_survives(tiny, saboteur, more, message):
    with pytest.raises(RankError, match=message):
        sslnb.train(**tiny | more, checkpoint_every=2, eval_every=0, callbacks=[f"saboteurs:{saboteur}"])
    run = sslnb.Run(tiny["out"])
    assert run.status == "failed" and run.checkpoint()["step"] == 2
    assert all(tensor.isfinite().all() for tensor in run.checkpoint()["model"].values())
    with pytest.raises(RuntimeError, match=message):
        run.wait()
    assert [row["step"] for row in sslnb.train(**tiny).metrics] == [1, 2, 3, 4, 5, 6]


def test_restarts_carry_on_after_a_rank_dies(tiny, tmp_path):
    settings = tiny | {"gpus": 2, "checkpoint_every": 2}
    run = sslnb.train(**settings, restarts=1, callbacks="saboteurs:DiesOnce")
    assert (run.path / "died").exists()
    assert_same_run(run, sslnb.train(**settings | {"out": tmp_path / "whole"}))


def test_a_background_run_keeps_a_second_job_out_and_stops_on_request(tiny, tmp_path):
    settings = tiny | {"steps": 5000, "eval_every": 0}
    run = sslnb.train(**settings, callbacks="saboteurs:Slow", wait=False)
    assert run.status == "running" and not run.metrics
    for _ in ("while it starts", "while it trains"):
        with pytest.raises(RuntimeError, match="Another job is writing"):
            sslnb.train(**settings)
        wait_for(lambda: run.metrics)
    with pytest.raises(TimeoutError):
        run.wait(timeout_s=0.1)
    stopper = python(f"import sslnb; assert sslnb.Run({tiny['out']!r}).stop().status == 'stopped'")
    with started(stopper, tmp_path) as other_kernel:
        other_kernel.succeeds()
    assert run.wait().status == "stopped" and run.checkpoint()["step"] == run.metrics[-1]["step"]
