"""The trainings that sslnb and lightly are both given. Trunk, heads, batch, views and optimiser are the same.

SimCLR: head 512-128 with batch norm; temperature 0.5; SGD at 0.12 for each 256 images, momentum 0.9, decay 5e-4,
cosine, no warm-up. Crop 0.08 to 1, flip, jitter 0.4/0.4/0.4/0.1 with p 0.8, grey 0.2, and above 64 px blur 0.5.
SwAV and DINO have the heads, views (2 x 224 and 6 x 96 px) and Adam of lightly's examples.
Photographs are decoded from JPEG at every step on both sides: sslnb's cache is off for them.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    method: str
    trunk: str
    size: int
    batch: int
    steps: int  # those that are timed
    stem: str = "stock"
    warm_up: int = 2  # steps before those; on a GPU, enough to drain what the workers had queued

    @property
    def local_size(self):
        return max(16, 16 * round(self.size * 3 / 7 / 16))

    @property
    def blur(self):
        return 0.5 if self.size > 64 else 0.0

    @property
    def lr(self):
        return 0.12 * self.batch / 256 if self.method == "simclr" else 1e-3

    @property
    def settings(self):
        "The workload as keywords for `sslnb.train`."
        local = {"local_views": 6, "local_size": self.local_size, "blur": 0.5, "hidden": 512}
        args = {
            "simclr": {"temperature": 0.5, "hidden": 512, "dim": 128, "blur": self.blur}
            | {"jitter": (0.4, 0.4, 0.4, 0.1)},
            "swav": local
            | {"dim": 128, "prototypes": 512, "jitter": (0.8, 0.8, 0.8, 0.2)}
            | {"min_crop": 0.14, "local_scale": (0.05, 0.14)},
            "dino": local
            | {"dim": 64, "prototypes": 2048, "centring": "mean"}
            | {"min_crop": 0.4, "local_scale": (0.05, 0.4)},
        }
        optimizer, decay = ("sgd", 5e-4) if self.method == "simclr" else ("adamw", 0)
        return {
            **{"method": self.method, "method_args": args[self.method], "trunk": self.trunk, "stem": self.stem},
            **{"image_size": self.size, "batch_size": self.batch, "cache": self.size <= 64, "eval_every": 0},
            **{"optimizer": optimizer, "lr": self.lr, "weight_decay": decay, "warmup": 0},
        }

    def toy(self):
        return replace(self, size=32, batch=4, steps=1, warm_up=1)

    def __str__(self):
        stem = ", small stem" if self.stem == "small" else ""
        return f"{self.method}, {self.trunk.removesuffix('_patch16_224')}{stem}, {self.size} px, batch {self.batch}"


WORKLOADS = {
    "cpu": [
        Workload("simclr", "resnet18", 32, 256, 16, warm_up=4),
        Workload("simclr", "resnet18", 32, 256, 2, stem="small"),
        Workload("swav", "resnet50", 224, 12, 2),
        Workload("swav", "vit_tiny_patch16_224", 224, 16, 2),
        Workload("dino", "resnet18", 224, 16, 2),
        Workload("dino", "vit_small_patch16_224", 224, 8, 2),
    ],
    "cuda": [
        Workload("simclr", "resnet18", 32, 512, 60, stem="small", warm_up=40),
        Workload("simclr", "resnet50", 224, 128, 48, warm_up=40),
        Workload("dino", "vit_small_patch16_224", 224, 128, 48, warm_up=40),
    ],
}
