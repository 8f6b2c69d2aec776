"""What a job leaves behind on its device and in the kernel, and that the pretend GPU refuses what a real one does."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from gpus import counting
from torch import nn
from torch.nn import functional as F

import sslnb
from sslnb.runtime.device import cpu_has, find_device


@pytest.mark.gpu
def test_a_gpu_refuses_mixed_devices_and_counts_waits():
    there = torch.ones(3, device="cuda", requires_grad=True)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        there.detach().numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device="cuda", generator=torch.Generator())
    with counting() as counts:
        (2 * there).sum().backward()
    assert there.grad.is_cuda and not counts.waits and counts.operators["mul"] == 2
    for wait in (there.sum().item, there.cpu, lambda: there[there > 0], lambda: torch.ones(3).to("cuda")):
        with counting() as counts:
            wait()
        assert counts.waits


@pytest.mark.gpu
def test_many_arrays_go_up_in_one_copy_and_come_back():
    arrays = [np.arange(5), np.zeros((0, 3), np.float32), np.arange(6, dtype=np.float32).reshape(2, 3).T, np.eye(3) > 0]
    device = find_device("cuda")
    with counting() as counts:
        tensors = device.upload_together(arrays)
        downloads = [device.download(tensor) for tensor in tensors]
    assert counts.uploads.total() == 1 and not counts.waits and all(tensor.is_cuda for tensor in tensors)
    for array, finish in zip(arrays, downloads, strict=True):
        np.testing.assert_array_equal(finish(), array, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("chosen", ["ieee", "tf32"])
def test_fp32_runs_and_keeps_the_users_choice_of_tf32(tiny, chosen, request):
    seen = []

    class Look(sslnb.Callback):
        def on_step_end(self, trainer):
            seen.append((torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.allow_tf32))

    conv = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, conv, "fp32_precision", conv.fp32_precision))
    conv.fp32_precision = chosen
    assert sslnb.train(**tiny | {"device": "cuda", "steps": 1}, callbacks=[Look()]).status == "finished"
    assert seen == [("ieee", False)] and torch.backends.cudnn.conv.fp32_precision == chosen


HELD = []


class Greedy(nn.Conv2d):
    "Runs out of memory on a real batch."

    def __init__(self):
        super().__init__(3, 4, 3)

    def forward(self, x):
        activations = super().forward(x)
        if len(x) > 8:
            HELD.extend([weakref.ref(activations), weakref.ref(self.weight)])
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return activations


@pytest.mark.gpu
@pytest.mark.parametrize("job", ["train", "extract"])
def test_after_running_out_of_memory_the_traceback_holds_no_tensor(tiny, job):
    HELD.clear()
    with pytest.raises(MemoryError, match="batch_size=20 does not fit in the memory of the GPU") as kept:
        if job == "train":
            sslnb.train(**tiny | {"device": "cuda", "trunk": Greedy, "trunk_args": {}})
        else:
            sslnb.extract_features(Greedy, tiny["data"], image_size=16, batch_size=20, device="cuda")
    gc.collect()
    assert kept.value.__traceback__ and HELD and all(held() is None for held in HELD)


@pytest.mark.gpu
def test_running_out_of_memory_in_an_evaluation_is_not_blamed_on_the_host(tiny, monkeypatch):
    def too_large(*args, **keywords):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("sslnb.analysis.knn.neighbour_votes", too_large)
    with pytest.raises(MemoryError, match="The GPU has too little free memory for this analysis"):
        sslnb.train(**tiny | {"device": "cuda", "steps": 1})


def test_an_interrupt_inside_a_convolution_leaves_no_mode_behind(tiny):
    class Interrupted(nn.Conv2d):
        def forward(self, x):
            if self.training and len(x) > 8:
                raise KeyboardInterrupt
            return F.conv2d(x, self.weight, padding=1)

    with pytest.raises(KeyboardInterrupt):
        sslnb.benchmark_data(tiny["data"], trunk=Interrupted(3, 4, 3, padding=1), device="cpu", rounds=1, round_s=0.01)
    assert not torch.overrides.has_torch_function([torch.zeros(1)])


def test_a_torch_that_cannot_tell_about_bf16_computes_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert cpu_has("avx512_bf16") and find_device("cpu").dtype == torch.bfloat16
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert find_device("cpu").dtype == torch.float32
