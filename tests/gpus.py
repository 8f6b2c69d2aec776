"""Eight GPUs for a test and for the processes that it starts, on any machine, and a count of what they are asked to do.

With no real GPU they are pretend ones. With fewer than eight real ones, ranks share them: each tells NCCL that it is
another host, and they talk over loopback. `gpu_site/sitecustomize.py` does this in the child processes.
"""

import os
import sys
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import pretend_gpu
import torch
from pretend_gpu import Counts, calling_line, is_kernel, tensors_in
from torch.utils._python_dispatch import TorchDispatchMode

from sslnb.runtime import ranks

HERE = Path(__file__).parent
ARE_REAL = not pretend_gpu.active and torch.cuda.is_available()


@contextmanager
def eight_gpus():
    "Every test that is marked `gpu` runs in this block. A fixture with a wider scope has to enter it itself."
    site = [str(HERE / "gpu_site"), str(HERE)]
    environment = {"PYTHONPATH": os.pathsep.join([*site, os.environ.get("PYTHONPATH", "")])}
    environment["SSLNB_TEST_GPUS"] = "shared" if ARE_REAL else "pretend"
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, environment))
        stack.enter_context(patch("sys.path", [*site, *sys.path]))  # which the launcher hands to its ranks
        if ARE_REAL:
            stack.enter_context(patch.object(ranks, "count_gpus", lambda: 8))
        else:
            stack.enter_context(pretend_gpu.pretending())
        yield


class RealKernels(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        result = operator(*args, **(keywords or {}))
        name = operator.overloadpacket.__name__
        if any(tensor.is_cuda for tensor in tensors_in(result)) and is_kernel(operator):
            self.counts.operators[name] += 1
            if name in ("_to_copy", "copy_") and tensors_in(args)[-1].is_cpu:
                self.counts.uploads[calling_line()] += 1
        return result


@contextmanager
def counting():
    "The `Counts` of what the block asks of the GPU, whether that is real or pretend. Read them after the block."
    counts = Counts()
    if pretend_gpu.active:
        with patch.object(pretend_gpu.active[0], "counts", counts):
            yield counts
        return
    with warnings.catch_warnings(record=True) as caught, RealKernels(counts):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield counts
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counts.waits.update(
        f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)
    )
