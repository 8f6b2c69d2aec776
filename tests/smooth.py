"""A callback for tests that compare runs whose rounding differs."""

from torch import nn
from torch.nn import functional as F

import sslnb
from sslnb.runtime.overrides import replace_within


class Smooth(sslnb.Callback):
    """Turns every ReLU into a GELU.

    A ReLU's slope jumps at zero. Among the million inputs of a tiny run, one is now and then within rounding of zero,
    and falls on either side in two runs. That alone changes a gradient by a part in 150."""

    def on_run_start(self, trainer):
        for module in trainer.method.modules():
            if isinstance(module, nn.ReLU):
                replace_within(module, {F.relu: lambda x, inplace: F.gelu(x)})
