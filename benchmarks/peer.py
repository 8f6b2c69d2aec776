"""The workloads in lightly, with its transforms, heads and losses, in the plain loop of its PyTorch examples.

As documented, that is fp32 with one forward pass for each view. Tuned, it adds channels-last and, where it is native,
bf16; on a GPU also pinned memory, cuDNN's autotuner and more workers.
"""

import copy
import os

import timm
import torch
import torchvision
from contest import DEVICE
from lightly import loss as losses
from lightly import transforms
from lightly.data import LightlyDataset
from lightly.models import modules, utils
from torch import nn

from sslnb.runtime.device import find_device


def make_trunk(work):
    if work.trunk.startswith("vit"):
        trunk = timm.create_model(work.trunk, num_classes=0, dynamic_img_size=True, img_size=work.size)
        return trunk, trunk.num_features
    trunk = torchvision.models.get_model(work.trunk, zero_init_residual=True)  # as timm starts its ResNets
    dim, trunk.fc = trunk.fc.in_features, nn.Identity()
    if work.stem == "small":
        trunk.conv1, trunk.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return trunk, dim


class SimCLR(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.trunk, dim = make_trunk(work)
        self.head, self.criterion = modules.SimCLRProjectionHead(dim, 512, 128), losses.NTXentLoss(temperature=0.5)
        self.transform = transforms.SimCLRTransform(work.size, cj_strength=0.5, gaussian_blur=work.blur)

    def forward(self, views):
        return [self.head(self.trunk(view)).float() for view in views]

    def loss(self, outputs):
        return self.criterion(*outputs)


class SwAV(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.trunk, dim = make_trunk(work)
        self.head, self.prototypes = modules.SwaVProjectionHead(dim, 512, 128), modules.SwaVPrototypes(128, 512)
        self.criterion = losses.SwaVLoss()
        self.transform = transforms.SwaVTransform(crop_sizes=(work.size, work.local_size))

    def forward(self, views):
        self.prototypes.normalize()
        return [self.prototypes(nn.functional.normalize(self.head(self.trunk(view)))).float() for view in views]

    def loss(self, outputs):
        return self.criterion(outputs[:2], outputs[2:])


class DINO(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.trunk, dim = make_trunk(work)
        heads = [modules.DINOProjectionHead(dim, 512, 64, 2048, batch_norm="resnet" in work.trunk) for _ in range(2)]
        self.student = nn.Sequential(self.trunk, heads[0])
        self.teacher = nn.Sequential(copy.deepcopy(self.trunk), heads[1]).requires_grad_(False)
        self.criterion = losses.DINOLoss(output_dim=2048)
        self.transform = transforms.DINOTransform(global_crop_size=work.size, local_crop_size=work.local_size)

    def forward(self, views):
        utils.update_momentum(self.student, self.teacher, m=0.996)
        return [self.teacher(view).float() for view in views[:2]], [self.student(view).float() for view in views]

    def loss(self, outputs):
        return self.criterion(*outputs, epoch=0)


def train(work, folder, steps, tuned, seed=0):
    "Yields the model after each of `steps`."
    torch.manual_seed(seed)
    torch.backends.cudnn.benchmark = tuned
    has_bf16 = find_device(DEVICE).dtype == torch.bfloat16
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = {"simclr": SimCLR, "swav": SwAV, "dino": DINO}[work.method](work).to(DEVICE, memory_format=layout)
    if work.method == "simclr":
        decayed, others = utils.get_weight_decay_parameters([model])
        groups = [{"params": decayed}, {"params": others, "weight_decay": 0}]
        optimiser = torch.optim.SGD(groups, work.lr, momentum=0.9, weight_decay=5e-4)
    else:
        optimiser = torch.optim.Adam(model.parameters(), work.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    images = LightlyDataset(str(folder / "train"), model.transform)
    # One long pass, so that a small folder does not cost it a restart of its workers every few steps.
    sampler = torch.utils.data.RandomSampler(images, num_samples=(steps + 64) * work.batch)
    workers = min(16 if tuned else 8, len(os.sched_getaffinity(0)))
    loader = torch.utils.data.DataLoader(
        images, work.batch, sampler=sampler, num_workers=workers, pin_memory=tuned and DEVICE == "cuda"
    )
    for _, (views, _, _) in zip(range(steps), loader, strict=False):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=tuned and has_bf16):
            outputs = model([view.to(DEVICE, memory_format=layout, non_blocking=tuned) for view in views])
        model.loss(outputs).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        yield model
