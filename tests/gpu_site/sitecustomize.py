"""Python runs this at its start while `gpus.eight_gpus` has this folder on the path."""

import os
import sys

kind, command = os.environ.get("SSLNB_TEST_GPUS"), " ".join(sys.orig_argv)

if kind == "shared" and "LOCAL_RANK" in os.environ:
    os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"  # NCCL refuses two ranks of one host on one GPU
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"

if kind == "shared" and "ipykernel" in command:
    from sslnb.runtime import ranks

    ranks.count_gpus = lambda: 8

if kind == "pretend" and "run_agent" not in command and "-m papermill" not in command:  # those two touch no GPU
    import pretend_gpu

    for_ever = pretend_gpu.pretending()
    for_ever.__enter__()
