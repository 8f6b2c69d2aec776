"""Convolutions whose kernels reach past a tiny input."""

import itertools

import pytest
import torch
from torch.nn import functional as F

import sslnb
from sslnb.runtime.cpu import trimmed_conv2d


@pytest.mark.parametrize(("groups", "wider"), [(2, 1), (1, 1), (1, 0)])
def test_trimming_changes_neither_outputs_nor_gradients(groups, wider):
    generator = torch.Generator().manual_seed(0)
    for size, kernel, stride, padding in itertools.product(range(1, 6), range(1, 8), (1, 2, 3), range(4)):
        if padding < kernel <= size + 2 * padding:
            inputs = [
                torch.randn(shape, generator=generator).requires_grad_()
                for shape in [(2, 2, size, size + wider), (4, 2 // groups, kernel, kernel), (4,)]
            ]
            outputs = [
                conv(*inputs, (stride,) * 2, (padding,) * 2, (1, 1), groups) for conv in (trimmed_conv2d, F.conv2d)
            ]
            torch.testing.assert_close(
                *((y, *torch.autograd.grad(y.square().sum(), inputs)) for y in outputs), atol=1e-4, rtol=1e-4
            )


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_taps_that_see_only_padding_get_no_gradient(tiny, precision):
    gradients = []

    class Look(sslnb.Callback):
        def on_gradients(self, trainer):
            gradients.append(trainer.method.trunk.net[-1][0].weight.grad.clone())

    shape = {"widths": [8, 8, 8, 64, 64], "strides": [2] * 5, "neck": []}  # the last layer's input is one pixel
    sslnb.train(**tiny | {"trunk_args": shape, "precision": precision}, eval_every=0, callbacks=[Look()])
    gradient = torch.stack(gradients)
    assert gradient[..., 1, 1].any() and gradient.count_nonzero() == gradient[..., 1, 1].count_nonzero()
