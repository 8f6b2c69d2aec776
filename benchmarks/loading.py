"""Images for each CPU-second, beside lightly's transforms on the same files; and the workers' memory over an epoch.

    python benchmarks/loading.py CIFAR10_FOLDER PHOTOS_FOLDER [--seconds 2] [--files 1000000]
    python benchmarks/loading.py --bands-only

Everything runs on one thread. Contenders take turns for three rounds, and the median counts. "Finished" views are
augmented, normalised and batched. The "host's share" is decoding and cutting uint8 crops: a GPU does the rest.

A second table has SimCLR's two views of 13-band uint16 TIFFs, which are made here, beside tifffile with torchvision's
transforms on each image. It also gives images a second on all cores, with the number of workers that suits each side.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import tifffile
import torch
from lightly.data import LightlyDataset
from lightly.transforms import DINOTransform, SimCLRTransform
from PIL import Image
from torchvision.transforms import v2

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
        "host's share, no cache": map(
            WorkerCutter(Decoded(images, 2 * views[0].size), views, Preprocessing(views[0].size)), sampler
        ),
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


class PeerBands(torch.utils.data.Dataset):
    "Two views of each TIFF in `folder`, with the steps, chances and strengths that sslnb gives bands under `view`."

    def __init__(self, folder, view, preprocessing):
        self.files, self.view, self.clip = sorted(folder.glob("*.tif")), view, preprocessing.clip
        self.low, high = torch.tensor(preprocessing.scale).T[..., None, None]
        self.span = high - self.low
        self.mean, self.std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]
        self.steps = v2.Compose(
            [
                v2.RandomResizedCrop(view.size, view.scale),
                v2.RandomHorizontalFlip(view.flip),
                v2.RandomApply([v2.GaussianBlur(13, view.sigma)], view.blur),
                v2.RandomApply([self.jitter], view.jitter),
                v2.Normalize(preprocessing.mean, preprocessing.std, inplace=True),
                v2.RandomApply([self.drop_channels], view.grey),
            ]
        )

    def jitter(self, x):
        "torchvision has no changes for each channel, so these are written out."
        brightness, contrast, saturation, hue = self.view.strengths
        offset, gain, gamma, noise = 2 * torch.rand(4, len(x), 1, 1) - 1
        gamma = (saturation / 2 * gamma).exp()
        x = x.abs().pow_(gamma).copysign_(x).sub_(self.mean**gamma).mul_(1 + contrast * gain)
        x += self.mean + self.std * brightness * offset
        return x.addcmul_(torch.randn_like(x), self.std * hue * noise.abs())

    def drop_channels(self, x):
        return x.mul_(torch.rand(len(x), 1, 1) > 0.5)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        x = torch.from_numpy(tifffile.imread(self.files[index])).permute(2, 0, 1)
        x = x.to(torch.float32, memory_format=torch.contiguous_format).sub_(self.low).div_(self.span).clamp_(*self.clip)
        return [self.steps(x), self.steps(x)]


def per_second(batches, batch_size, seconds):
    for _ in range(8):  # workers start, and the batches that they have ready are used up
        next(batches)
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        next(batches)
        count += batch_size
    return count / (time.perf_counter() - started)


def compare_bands(side, view, count, batch_size, seconds, all_cores):
    with tempfile.TemporaryDirectory() as root:
        rng, folder, cores = np.random.default_rng(0), Path(root, "tiles"), len(os.sched_getaffinity(0))
        folder.mkdir()
        for number in range(count):
            pixels = rng.integers(500, 4000, (side, side, 13), np.uint16)
            tifffile.imwrite(folder / f"{number}.tif", pixels, photometric="minisblack", planarconfig="contig")
        images, world = sslnb.open_images(folder), World(cores=1)
        mean, std = zip(*images.statistics(), strict=True)
        preprocessing = Preprocessing(view.size, mean, std, scale=images.scale)
        loader = TrainLoader(images, [view] * 2, Settings(), world, preprocessing, passes=100)
        peer = PeerBands(folder, view, preprocessing)

        def ours(workers):
            return loader.batches(TrainSampler(count, batch_size, 10**9, world), workers)

        def theirs(workers):
            sampler = torch.utils.data.RandomSampler(peer, num_samples=10**9)
            yield from torch.utils.data.DataLoader(peer, batch_size, sampler=sampler, num_workers=workers)

        def rate(measure, batches):
            with closing(batches), world.device.tuned():
                next(batches)
                return measure(batches, batch_size, seconds)

        def report(how, peer_rate, own_rate):
            name = f"13 bands, {side} to {view.size} px, {how}"
            print(f"| {name} | {peer_rate:,.0f} | {own_rate:,.0f} | {own_rate / peer_rate:.1f}x |")

        def hosts_share(workers):
            yield from map(loader.cutter, TrainSampler(count, batch_size, 10**9, world))

        rounds = [[rate(per_cpu_second, batches(0)) for batches in (theirs, ours, hosts_share)] for _ in range(3)]
        peer_rate, finished, cut = np.median(rounds, 0)
        report("finished, for each CPU-second", peer_rate, finished)
        if not loader.resident:
            report("host's share, for each CPU-second", peer_rate, cut)
        if all_cores:
            torch.set_num_threads(cores)
            best = []
            for batches, counts in [(theirs, {0, 1, cores, cores + 1}), (ours, {0} if loader.resident else {0, cores})]:
                rates = {n: statistics.median(rate(per_second, batches(n)) for _ in range(3)) for n in sorted(counts)}
                best.append(max((found, workers) for workers, found in rates.items()))
            report(
                f"finished, a second on {cores} cores ({best[0][1]} and {best[1][1]} workers)", best[0][0], best[1][0]
            )
            torch.set_num_threads(1)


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
    parser.add_argument("cifar10", type=Path, nargs="?")
    parser.add_argument("photos", type=Path, nargs="?", help="a folder with train/<class>/*.jpg")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--bands-only", action="store_true")
    parser.add_argument("--one-thread", action="store_true", help="leave out the rows for all cores")
    args = parser.parse_args()
    if not (args.bands_only or args.photos):
        parser.error("give the two folders, or --bands-only")
    torch.set_num_threads(1)
    if not args.bands_only:
        print("| images for each CPU-second | lightly | sslnb | ratio |\n| --- | --- | --- | --- |")
        compare("SimCLR at 32 px", args.cifar10, SIMCLR_32, SimCLRTransform(32, gaussian_blur=0), 256, args.seconds)
        compare("SimCLR at 224 px", args.photos, SIMCLR_224, SimCLRTransform(224), 32, args.seconds)
        compare("DINO at 224 px", args.photos, DINO_224, DINOTransform(), 32, args.seconds)
    print("\n| images | tifffile and torchvision | sslnb | ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SSLNB_CACHE"] = cache
        compare_bands(64, View(64), 1024, 64, args.seconds, not args.one_thread)
        compare_bands(256, View(224, blur=0.5), 128, 8, args.seconds, not args.one_thread)
        if args.files and not args.bands_only:
            worker_memory(args.files)


if __name__ == "__main__":
    main()
