"""A few seconds of training on the bundled sample, for the examples in the methods' notebooks. It is not shipped."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sslnb.data.loading.batch import Batch, TrainSampler
from sslnb.data.loading.loader import TrainLoader
from sslnb.data.preprocessing import Preprocessing
from sslnb.data.sources import open_images, sample_folder
from sslnb.methods.base import Method, Task
from sslnb.models.build import build_trunk
from sslnb.runtime.ranks import World
from sslnb.settings import Settings

_MEAN = _STD = (0.3, 0.3, 0.3)


@dataclass
class Fit:
    "The mean loss of each fifth of a fit, the method in eval mode and without gradients, and its last batch."

    losses: list[float]
    method: Any = field(repr=False)
    batch: Batch = field(repr=False)

    def embeddings(self) -> list[Tensor]:
        "The head's output for each view of the last batch."
        return [self.method.project(self.method.trained_trunk(view)) for view in self.batch.views]


def tiny_fit(method: type[Method], steps: int = 60, trunk: Any = None, **args: Any) -> Fit:
    "A short fit of a very small network to 16-pixel clothes."
    images, small = open_images(sample_folder(), limit=512), {"widths": [16, 32, 64], "strides": [1, 2, 2]}
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        trunk = trunk or build_trunk("convnet", image_size=16, trunk_args=small)
        model = method(trunk, Task(16, len(images), 64, steps, images.classes, "quick"), **args)
    loader = TrainLoader(images, model.views(), Settings(cache=False), World(), Preprocessing(16, _MEAN, _STD))
    optimiser, losses = torch.optim.AdamW(model.parameters(), 2e-3), []
    for batch in loader.batches(TrainSampler(len(images), 64, steps, World())):
        loss = model.loss(model(batch), batch)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        model.after_step(batch.progress)
        losses.append(loss.item())
    fifths = [round(float(part.mean()), 3) for part in np.array_split(losses, 5)]
    return Fit(fifths, model.eval().requires_grad_(False), batch)


def picture(*rows: Tensor) -> Image.Image:
    "Rows of a fit's images, each (n, 3, H, W), enlarged threefold."
    sheet = torch.cat([torch.cat(list(torch.nn.functional.pad(row, (0, 1, 0, 1), value=9)), 2) for row in rows], 1)
    pixels = (255 * (sheet * _STD[0] + _MEAN[0])).clamp(0, 255).byte().permute(1, 2, 0).numpy()
    return Image.fromarray(pixels.repeat(3, 0).repeat(3, 1))
