"""Images for each CPU-second, beside lightly's transforms on the same files; and the workers' memory over an epoch.

    python benchmarks/loading.py CIFAR10_FOLDER PHOTOS_FOLDER [--seconds 2] [--files 1000000]

Everything runs on one thread. Contenders take turns for three rounds, and the median counts. "Finished" views are
augmented, normalised and batched. The "host's share" is decoding and cutting uint8 crops: a GPU does the rest.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
import torch
from lightly.data import LightlyDataset
from lightly.transforms import DINOTransform, SimCLRTransform
from PIL import Image

import sslnb
from sslnb.data.loading.batch import TrainSampler, View
from sslnb.data.loading.cache import Decoded
from sslnb.data.loading.crops import WorkerCutter
from sslnb.data.loading.loader import TrainLoader
from sslnb.data.preprocessing import Preprocessing
from sslnb.runtime.ranks import World
from sslnb.settings import Settings

# lightly's defaults, view for view.
STRONG, DINO = {"strengths": (0.8, 0.8, 0.8, 0.2)}, {"strengths": (0.4, 0.4, 0.2, 0.1)}
SIMCLR_32, SIMCLR_224 = [View(32, **STRONG)] * 2, [View(224, blur=0.5, **STRONG)] * 2
DINO_224 = [View(224, (0.4, 1), blur=1.0, **DINO), View(224, (0.4, 1), blur=0.1, solarise=0.2, **DINO)]
DINO_224 += [View(96, (0.05, 0.4), blur=0.5, **DINO)] * 6


def per_cpu_second(batches, batch_size, seconds):
    started, count = time.process_time(), 0
    while time.process_time() - started < seconds:
        next(batches)
        count += batch_size
    return count / (time.process_time() - started)


def compare(name, folder, views, transform, batch_size, seconds):
    images, world = sslnb.open_images(folder), World(cores=1)
    sampler = TrainSampler(len(images), batch_size, 10**9, world)
    theirs = torch.utils.data.DataLoader(
        LightlyDataset(str(folder / "train"), transform), batch_size, True, drop_last=True
    )
    ours = {
        "finished": TrainLoader(images, views, Settings(workers=0), world, passes=100).batches(sampler),
        "finished, no cache": TrainLoader(images, views, Settings(workers=0, cache=False), world).batches(sampler),
        "host's share, no cache": map(WorkerCutter(Decoded(images, 2 * views[0].size), views, Preprocessing(views[0].size)), sampler),
    }
    if views[0].size <= 64:  # such a set sits on the device, with or without a cache, and the host has no share
        ours = {"finished": ours["finished"]}
    rates, endless = {kind: [] for kind in ["lightly", *ours]}, itertools.chain.from_iterable(itertools.repeat(theirs))
    for _ in range(3):
        rates["lightly"].append(per_cpu_second(endless, batch_size, seconds))
        with world.device.tuned():
            for kind, batches in ours.items():
                rates[kind].append(per_cpu_second(batches, batch_size, seconds))
    peer = statistics.median(rates.pop("lightly"))
    for kind, rounds in rates.items():
        rate = statistics.median(rounds)
        print(f"| {name}, {kind} | {peer:,.0f} | {rate:,.0f} | {rate / peer:.1f}x |")


def worker_memory(files):
    "The private memory of two forked workers while they stream one epoch of `files` tiny images."
    with tempfile.TemporaryDirectory() as root:
        for number in range(files):
            if number % 1000 == 0:
                (original := Path(root, str(number), "original.bmp")).parent.mkdir()
                Image.new("RGB", (8, 8)).save(original)
            else:
                os.link(original, original.with_name(f"{number}.bmp"))
        images, steps = sslnb.open_images(root), files // 1000
        settings = Settings(workers=2, cache=False, start_method="fork", collate=torch.utils.data.default_collate)
        loader, marks = TrainLoader(images, [View(8)], settings, World()), {}
        with closing(loader.batches(TrainSampler(files, 1000, steps, World()))) as batches:
            for step, _ in enumerate(itertools.islice(batches, steps - 1), 2):
                if step in (steps // 10, steps // 2, steps):
                    marks[step] = max(child.memory_full_info().uss for child in psutil.Process().children())
    print(
        f"\nA worker's private memory over {files:,} files:",
        ", ".join(f"{size / 1e6:.1f} MB at {step / steps:.0%}" for step, size in marks.items()),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar10", type=Path)
    parser.add_argument("photos", type=Path, help="a folder with train/<class>/*.jpg")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--files", type=int, default=1_000_000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| images for each CPU-second | lightly | sslnb | ratio |\n| --- | --- | --- | --- |")
    compare("SimCLR at 32 px", args.cifar10, SIMCLR_32, SimCLRTransform(32, gaussian_blur=0), 256, args.seconds)
    compare("SimCLR at 224 px", args.photos, SIMCLR_224, SimCLRTransform(224), 32, args.seconds)
    compare("DINO at 224 px", args.photos, DINO_224, DINOTransform(), 32, args.seconds)
    if args.files:
        worker_memory(args.files)


if __name__ == "__main__":
    main()
