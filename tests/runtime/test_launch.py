"""`launch`, several machines, and jobs that something else started. Every "machine" is this one, on loopback."""

import os
import shutil
import signal
import socket
import sys
import threading
from contextlib import ExitStack

import psutil
import pytest
import torch
import torch.distributed as dist
import yaml
from processes import ROOT, assert_same_run, script, started, step_of, wait_for

import sslnb
from sslnb.runtime import agent
from sslnb.runtime.collectives import synchronise_batch_norm
from sslnb.runtime.launcher import RankError
from sslnb.runtime.ranks import current_world

pytestmark = pytest.mark.slow


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_ranks_print_return_and_share_batch_norm_in_groups(capsys):
    x = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))

    def normalise(scope):
        world, model = current_world(), torch.nn.Sequential(torch.nn.BatchNorm1d(3))
        synchronise_batch_norm(model, world, scope)
        return model(x[world.share(8)]).detach()

    def work():
        print("hello from", dist.get_rank())
        return {scope: normalise(scope) for scope in ("all", "machine", 2, 1)}

    results = sslnb.launch(work, gpus=4, device="cpu")
    for scope, rows in {"all": 8, "machine": 8, 2: 4, 1: 2}.items():
        expected = torch.cat(
            [(part - part.mean(0)) / (part.var(0, correction=0) + 1e-5).sqrt() for part in x.split(rows)]
        )
        torch.testing.assert_close(torch.cat([result[scope] for result in results]), expected, atol=1e-4, rtol=1e-4)
    output = capsys.readouterr().out
    assert output.startswith("Running on 4 CPU ranks over gloo") and "[rank 3] hello from 3" in output


def test_ranks_on_one_machine_open_no_port_to_others():
    def listening():
        family = [psutil.Process(), psutil.Process().parent()]  # the rank and its agent
        return {each.laddr.ip for process in family for each in process.net_connections() if each.status == "LISTEN"}

    assert set().union(*sslnb.launch(listening, gpus=2, device="cpu")) <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize("interfaces", [["lo", "eth0"], ["en0", "lo0"]])
def test_gloo_is_given_the_loopback_interface_of_linux_or_macos(interfaces, monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(interfaces, 1)))
    monkeypatch.setattr(os, "environ", {})
    agent._keep_gloo_on_loopback()
    assert os.environ == {"GLOO_SOCKET_IFNAME": "lo" if "lo" in interfaces else "lo0"}


def test_one_failing_rank_ends_the_ones_that_wait_for_it():
    def work():
        if dist.get_rank() == 1:
            raise ValueError("see https://me:password@example.org/x?token=1")
        dist.barrier()

    with pytest.raises(RankError, match=r"Rank 1 failed with ValueError: see https://example.org/x\n") as caught:
        sslnb.launch(work, gpus=2, device="cpu")
    assert "password" not in str(caught.value)


def test_what_cannot_start_is_refused(monkeypatch):
    with pytest.raises(TypeError, match="cannot be sent to its ranks"):
        sslnb.launch(print, threading.Lock(), gpus=2, device="cpu")
    with pytest.raises(ValueError, match="needs a rendezvous"):
        sslnb.launch(print, nodes=2)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(ValueError, match="gpus=8, but this machine has 2"):
        sslnb.launch(print, gpus=8)


def test_a_machine_that_never_comes_ends_the_wait():
    with pytest.raises(RankError, match="The 2 machines did not all meet"):
        sslnb.launch(print, nodes=2, rendezvous=free_address(), timeout_s=2, device="cpu")


def test_two_machines_of_two_ranks_match_one_of_four(tiny, tmp_path):
    settings = tiny | {"gpus": 2, "nodes": 2, "rendezvous": free_address()}
    with started(script(settings), tmp_path) as first, started(script(settings), tmp_path) as second:
        first.succeeds(), second.succeeds()
    environment = sslnb.Run(tiny["out"]).environment
    assert (environment["ranks"], environment["machines"]) == (4, 2)
    assert_same_run(tiny["out"], sslnb.train(**tiny | {"gpus": 4, "out": tmp_path / "one"}))


@pytest.mark.parametrize("starter", ["torchrun", "SLURM", "Open MPI"])
def test_joins_the_job_that_it_finds(tiny, tmp_path, starter):
    settings = tiny | {"optimizer": "sgd"}
    names = {
        "SLURM": ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
        "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    }
    with ExitStack() as stack:
        if starter == "torchrun":
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
            address = ["--master-addr=127.0.0.1", f"--master-port={free_address().partition(':')[2]}"]
            tasks = [stack.enter_context(started([*torchrun, *address, *script(settings)], tmp_path))]
        else:
            command = script(settings | ({"rendezvous": free_address()} if starter == "Open MPI" else {}))
            places = [dict(zip(names[starter], [rank, rank, "2"], strict=True)) for rank in "01"]
            tasks = [stack.enter_context(started(command, tmp_path, **place)) for place in places]
        for task in tasks:
            task.succeeds()
    assert "".join(task.log.read_text() for task in tasks).count(f"over gloo, started by {starter}") == 1
    assert sslnb.Run(tiny["out"]).environment["ranks"] == 2 and not (tmp_path / "run/logs/agent.log").exists()
    assert_same_run(tiny["out"], sslnb.train(**settings | {"out": tmp_path / "alone"}), 1e-4)


SRUN = """
import itertools, os, signal, sys
import psutil

options = list(itertools.takewhile(lambda word: word.startswith("--"), sys.argv[1:]))
print(*options, file=open("options", "w"), flush=True)
signal.signal(signal.SIGTERM, lambda *_: None)
for task in "01":
    place = {"SLURM_PROCID": task, "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    os.spawnvpe(os.P_NOWAIT, "bash", sys.argv[1 + len(options) :], os.environ | place)
for _ in "01":
    if os.wait()[1]:
        for process in psutil.Process().children(recursive=True):
            process.kill()
        sys.exit(1)
"""


@pytest.fixture
def sbatch(tiny, tmp_path):
    """Starts the example, with stand-ins for Slurm's programs.

    srun starts a task for each of two machines, and kills both when one fails. A task's sleep ends with the run."""
    programs = {
        "srun": f"#!{sys.executable}\n{SRUN}",
        "scontrol": '#!/bin/bash\necho "$@" > asked',
        "sleep": '#!/bin/bash\ntouch lingered; while grep -qw running "$OUT/status.json"; do /bin/sleep 0.1; done',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    shutil.copy(ROOT / "nbs/train.ipynb", tmp_path)
    settings = {name: value for name, value in tiny.items() if name != "out"}
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings | {"steps": 100, "gpus": 2, "log_every": 5}))
    command = ["bash", ROOT / "docs/train.sbatch", tiny["out"], "-f", "settings.yaml"]
    slurm = {"SLURM_JOB_ID": "77", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "64"}
    slurm["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    return lambda *more: started([*command, *more], tmp_path, **slurm)


def test_the_sbatch_example_saves_when_it_is_preempted(sbatch, tiny, tmp_path):
    with sbatch("-p", "callbacks", "saboteurs:Slow", "-p", "gpus", "1") as job:
        wait_for(lambda: step_of(tiny["out"]) or job.top.poll() is not None)
        for process in job.members():
            process.terminate()
        wait_for(lambda: not job.members(), seconds=60)
    run = sslnb.Run(tiny["out"])
    assert run.status == "stopped" and run.checkpoint()["step"] == run.metrics[-1]["step"] < 100
    assert (tmp_path / "options").read_text().split() == ["--cpus-per-task=64", "--kill-on-bad-exit=1"]
    assert (tmp_path / "lingered").exists() and (run.path / "logs/agent.log").exists()


def test_the_sbatch_example_saves_requeues_and_resumes(sbatch, tiny, tmp_path):
    with sbatch("-p", "callbacks", "saboteurs:Slow") as job:
        wait_for(lambda: step_of(tiny["out"]) or job.top.poll() is not None)
        job.top.send_signal(signal.SIGUSR1)
        job.top.wait(120)
    run = sslnb.Run(tiny["out"])
    assert (tmp_path / "asked").read_text() == "requeue 77\n" and run.status == "stopped"
    with sbatch() as job:
        job.succeeds()
    assert (run.status, run.environment["ranks"], run.environment["machines"]) == ("finished", 4, 2)
    assert "Resumed from step" in (run.path / "logs/rank-3.log").read_text()


@pytest.mark.gpu
def test_launches_twice_after_the_kernel_has_touched_cuda():
    def work():
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
        return dist.get_backend(), total.item()

    torch.ones(1, device="cuda")
    gpus = torch.cuda.device_count()
    for _ in range(2):
        assert sslnb.launch(work, gpus=gpus, in_process=False) == [("nccl", gpus)] * gpus
