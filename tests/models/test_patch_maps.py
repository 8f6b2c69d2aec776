"""Attention maps and the colours of patches, against plain arithmetic."""

import numpy as np
import torch

import sslnb
from sslnb.models.patch_maps import attention, patch_colours


def test_attention_is_the_softmax_written_out():
    trunk = sslnb.load_trunk("vit_tiny_patch16_224", weights=None, image_size=48, trunk_args={"depth": 2})
    x = torch.randn(2, 3, 48, 48, generator=torch.Generator().manual_seed(0))
    block, inputs = trunk.net.blocks[-1].attn, []
    with block.register_forward_pre_hook(lambda module, args: inputs.append(args[0])):
        found = attention(trunk, x)
    query, key, _ = block.qkv(inputs[0]).unflatten(2, (3, 3, 64)).permute(2, 0, 3, 1, 4)
    assert torch.allclose(found.flatten(2), (query @ key.mT / 8).softmax(-1)[:, :, 0, 1:], atol=1e-6)


def test_like_patches_get_like_colours_across_images():
    kinds = torch.tensor([[[0, 1], [2, 3]], [[3, 2], [1, 0]]])
    colours = patch_colours(torch.eye(6)[kinds].movedim(-1, 1))
    assert np.allclose(colours[0], colours[1, ::-1, ::-1]) and len(np.unique(colours.reshape(-1, 3), axis=0)) == 4
