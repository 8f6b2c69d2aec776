"""Claims on a folder, between processes on this machine and on machines that share only their files."""

import errno
import fcntl
import os
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
from processes import machine, python, script, started, wait_for

import sslnb
from sslnb.files import read_record, write_record
from sslnb.runtime import locks
from sslnb.runtime.locks import BusyError, claim, is_claimed, try_lease
from sslnb.runtime.rendezvous import address_from_file
from sslnb.training.run_folder import take_folder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="other machines are imitated with Linux's locks and /proc"),
]
RECORD = {"settings": {"method_args": {}}, "contents": {}}
WRITER = """
    import ctypes, os, time
    from pathlib import Path
    from sslnb.files import write_record
    from sslnb.runtime import locks

    locks.BEAT_S = 0.05
    with locks.claim(Path.cwd(), "writer"):
        if os.environ.get("FORKS") and os.fork() == 0:
            Path("forked").touch()
            time.sleep(600)
        Path("holding").touch()
        if os.environ.get("BUSY"):
            ctypes.PyDLL(None).sleep(600)  # in C, with the interpreter's lock held
        while not Path("write").exists():
            time.sleep(0.02)
        write_record(Path.cwd() / "status.json", "status", {"status": "finished", "by": "the first writer"})
"""


@pytest.fixture
def quick_expiry(monkeypatch):
    for name, seconds in {"BEAT_S": 0.05, "DOUBT_S": 1, "EXPIRY_S": 1.5}.items():
        monkeypatch.setattr(locks, name, seconds)


@contextmanager
def writer(folder, **environment):
    "A process that holds `folder` as a running run."
    write_record(folder / "run.json", "run", RECORD)
    with started(python(WRITER), folder, **environment) as holder:
        wait_for(lambda: (folder / "holding").exists() or holder.top.poll() is not None)
        yield holder


def kill(holder):
    holder.top.kill()
    holder.top.wait()


def never(seconds):
    raise AssertionError("There was nothing to wait for.")


def test_a_holder_killed_here_is_dead_at_once_even_if_its_fork_lives(tmp_path, monkeypatch):
    with writer(tmp_path, FORKS="1") as holder:
        wait_for((tmp_path / "forked").exists)
        assert sslnb.Run(tmp_path).status == "running"
        kill(holder)
        with monkeypatch.context() as patch, ExitStack() as stack:
            patch.setattr(time, "sleep", never)
            assert holder.members() and sslnb.Run(tmp_path).status == "failed"
            assert take_folder(tmp_path, RECORD, shared=False, stack=stack)[1]


def test_a_holder_suspended_here_keeps_its_claim(tmp_path, quick_expiry):
    with writer(tmp_path) as holder:
        for process in holder.members():
            process.suspend()
        os.utime(tmp_path / ".writer.lease/1", (0, 0))
        assert is_claimed(tmp_path, patient=True)


@pytest.mark.parametrize("clock_ahead_s", [0, -86_400, 86_400])
def test_a_busy_holder_elsewhere_is_alive_until_it_is_killed_whatever_the_clocks_say(
    tmp_path, quick_expiry, monkeypatch, clock_ahead_s
):
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + clock_ahead_s)
    with writer(tmp_path, BUSY="1", FORKS="1", **machine("far")) as holder:
        with (tmp_path / ".writer.lease/1").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # its lock cannot be seen from here
        assert sslnb.Run(tmp_path).status == "running"
        for shared in (False, True):
            with pytest.raises(BusyError, match="Another job is writing"), ExitStack() as stack:
                take_folder(tmp_path, RECORD, shared, stack)
        kill(holder)  # its fork lives on
        with pytest.raises(RuntimeError, match="were killed"):
            sslnb.Run(tmp_path).wait(timeout_s=60)


def test_a_holder_suspended_elsewhere_is_waited_out_and_writes_nothing_when_it_wakes(tmp_path, quick_expiry):
    with writer(tmp_path, **machine("far")) as holder, ExitStack() as stack:
        for process in holder.members():
            process.suspend()
        run, holds, _ = take_folder(tmp_path, RECORD, shared=False, stack=stack)
        (tmp_path / "write").touch()
        for process in holder.members():
            with suppress(psutil.NoSuchProcess):  # the holder has already ended its heartbeat
                process.resume()
        assert holds and holder.top.wait(60) == 1 and "Another job took over" in holder.log.read_text()
        assert run.status == "running" and "by" not in read_record(tmp_path / "status.json", "status")


def test_one_of_many_takers_gets_a_stale_lease(tmp_path, quick_expiry, monkeypatch):
    (tmp_path / "1").write_text("a machine of last week\n")
    os.utime(tmp_path / "1", (0, 0))
    together, is_alive = threading.Barrier(8), locks._is_alive

    def all_judge_before_any_takes(path, patient):
        verdict = is_alive(path, patient)
        if path.name == "1":
            together.wait(60)
        return verdict

    monkeypatch.setattr(locks, "_is_alive", all_judge_before_any_takes)
    with ThreadPoolExecutor(8) as pool:
        (lease,) = filter(None, pool.map(try_lease, [tmp_path] * 8))
    assert lease.number == 2 and not lease.is_lost()
    lease.release()


def test_looking_changes_nothing_and_a_copy_is_not_claimed(tmp_path):
    def contents():
        return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}

    write_record((folder := tmp_path / "run") / "run.json", "run", RECORD)
    before = contents()
    assert sslnb.Run(folder).status == "failed" and contents() == before
    with claim(folder, "writer"):
        shutil.copytree(folder, tmp_path / "copy")
        assert is_claimed(folder) and not is_claimed(tmp_path / "copy")
    before = contents()
    assert sslnb.Run(folder).status == "failed" and contents() == before


def test_a_file_system_without_flock_is_named(tmp_path, quick_expiry, monkeypatch):
    def no_locks(file, operation):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.warns(UserWarning, match="ENOLCK"), claim(tmp_path, "writer"):
        assert is_claimed(tmp_path)
        with pytest.raises(BusyError), claim(tmp_path, "writer"):
            pass
    assert not is_claimed(tmp_path)
    with pytest.raises(OSError, match=f"{tempfile.gettempdir()}.*ENOLCK.*Set TMPDIR"):
        sslnb.launch(print, gpus=2, device="cpu")


def test_the_address_of_a_killed_host_misleads_nobody(tmp_path, quick_expiry, monkeypatch):
    monkeypatch.setattr("socket.getfqdn", lambda: "127.0.0.1")
    (tmp_path / "meet").write_text("127.0.0.1:1")  # as version 0.2 left it
    (tmp_path / "meet.lease").mkdir()
    (tmp_path / "meet.lease/4").write_text("a machine that died a moment ago\n127.0.0.1:1\n")
    with address_from_file(tmp_path / "meet") as first, address_from_file(tmp_path / "meet") as second:
        assert first == second != ("127.0.0.1", 1)


def test_two_machines_meet_see_their_run_running_and_resume_it_right_after_a_kill(tiny, tmp_path):
    def on_both(command, stack, names):
        environments = [machine(names[0], expiry_s=8), machine(names[1], clock_ahead_s=3, expiry_s=8)]
        return [stack.enter_context(started(command, tmp_path, **each)) for each in environments]

    settings = tiny | {"steps": 20, "nodes": 2, "checkpoint_every": 2, "eval_every": 0}
    with ExitStack() as stack:
        jobs = on_both(script(settings | {"callbacks": "saboteurs:Hangs"}), stack, "ab")
        wait_for(lambda: list(tmp_path.glob("run/checkpoints/*.pt")) or any(job.top.poll() for job in jobs))
        run = sslnb.Run(tiny["out"])
        assert run.status == "running"
        for reader in on_both(python("import sslnb; assert sslnb.Run('run').status == 'running'"), stack, "ab"):
            reader.succeeds()
    with ExitStack() as stack:  # every process has been killed, and the scheduler picks two other machines
        for job in on_both(script(settings), stack, "cd"):
            job.succeeds()
    assert (run.status, run.environment["machines"]) == ("finished", 2)
    assert [row["step"] for row in run.metrics] == list(range(1, 21))
    assert "Resumed from step 2" in (run.path / "logs/rank-1.log").read_text()
    assert sorted(path.name for path in (run.path / ".rendezvous.lease").iterdir()) == ["1", "2"]  # one host each time
