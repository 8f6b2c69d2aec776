"""What a failed job says, and whom it blames. NCCL's messages are imitated, since CPU ranks cannot cause them."""

import os
import resource
import signal
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import sslnb
from sslnb.runtime import agent
from sslnb.runtime.launcher import Ending, RankError, blame, ending_from_output
from sslnb.settings import Compute

GROUP = "[E102 ProcessGroupNCCL.cpp:632] [PG ID 0 Rank 0]"
TIMEOUT = f"""{GROUP} Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4, OpType=ALLREDUCE) ran for 9 s
terminate called after throwing an instance of 'c10::DistBackendError'
frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x96
"""
ABORT = f"{GROUP} Process group watchdog thread terminated with exception:"
REMOTE = f"{ABORT} NCCL error: remote process exited or there was a network error\nLast error:\nsocket closed by node7"
ILLEGAL = f"{ABORT} CUDA error: an illegal memory access was encountered"
BYSTANDER = f"{GROUP} Observed flight recorder dump signal from another rank via TCPStore."
UNREACHABLE = "NCCL error in: NCCLUtils.cpp:77, unhandled system error\nLast error:\nConnect : Connection timed out"
CLOSED = Ending(0, "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer", "Traceback", time=1)


def aborted(rank, output):
    return ending_from_output(rank, output, -signal.SIGABRT)


@pytest.mark.parametrize(
    ("endings", "headline", "quoted"),
    [
        ([CLOSED, Ending(1, f"DistBackendError: {UNREACHABLE}", "in step", 2)], "Rank 1 failed with", "in step"),
        ([CLOSED, Ending(1, "FileNotFoundError: igloo.png", time=2)], "Rank 1 failed with", "igloo"),
        ([CLOSED, Ending(1, "ConnectionResetError: Connection reset", time=2)], "Rank 1 failed with", "reset"),
        ([aborted(0, TIMEOUT), ending_from_output(1, BYSTANDER, None), aborted(2, TIMEOUT)], "Rank 1 hung", "SeqNum=4"),
        ([aborted(0, TIMEOUT), ending_from_output(1, TIMEOUT, -15)], "A rank on another machine", "SeqNum=4"),
        ([aborted(0, REMOTE), aborted(1, ILLEGAL)], "Rank 1 failed with NCCL's watchdog", "illegal memory access"),
        ([aborted(0, REMOTE), Ending(1, exit_code=-9)], "Rank 1 was killed by SIGKILL", "memory"),
        ([Ending(0, exit_code=-15), aborted(1, REMOTE)], "Rank 1 lost contact", "closed by node7"),
        ([CLOSED, Ending(1, exit_code=-15)], "Rank 0 lost contact", "Traceback"),
        ([CLOSED, aborted(1, "free(): invalid pointer")], "Rank 1 was killed by SIGABRT", "invalid pointer"),
    ],
)
def test_the_cause_is_blamed_and_quoted(endings, headline, quoted):
    report = blame(endings, Compute(nodes=2))
    assert report.startswith(headline) and quoted in report and "frame #" not in report


def test_a_rank_that_the_agent_had_to_kill_did_not_run_out_of_memory():
    ends = {0: (1, 100), 1: (-9, 100), 2: (-9, 100 + agent.GRACE_S)}
    failures = {rank: SimpleNamespace(exitcode=code, timestamp=at) for rank, (code, at) in ends.items()}
    assert agent._exit_codes(SimpleNamespace(failures=failures)) == {0: 1, 1: -9}


@pytest.mark.slow
def test_a_watchdog_abort_names_the_rank_that_hung():
    def work(message):
        if dist.get_rank() == 1:
            time.sleep(600)
        os.write(2, message.encode())
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()

    with pytest.raises(RankError, match=r"(?s)^Rank 1 hung.*Rank 0 gave up with .*WorkNCCL\(SeqNum=4"):
        sslnb.launch(work, TIMEOUT, gpus=2, device="cpu")


@pytest.mark.slow
def test_an_nccl_error_comes_with_its_traceback():
    def work(message):
        if dist.get_rank() == 1:
            raise dist.DistBackendError(message)
        dist.all_reduce(torch.ones(1))

    with pytest.raises(RankError, match=r"(?s)^Rank 1 failed with DistBackendError: NCCL.*timed out.*in work"):
        sslnb.launch(work, UNREACHABLE, gpus=2, device="cpu")
