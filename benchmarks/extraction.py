"""Extraction's peak memory as a data set grows, and its speed beside a plain timm and DataLoader loop.

python benchmarks/extraction.py memory [--images 50000 500000] [--gpus 1] [--scratch FOLDER]
python benchmarks/extraction.py speed FOLDER [--models resnet50.a1_in1k ...] [--limit 300]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import sslnb


def make_files(root, count):
    "`count` tiny PNGs in 100 classes. Each class is hard links to one file, so they take no room."
    rng = np.random.default_rng(0)
    for label in range(100):
        (folder := root / f"class_{label:03}").mkdir(parents=True)
        first, *others = (folder / f"image_{n:08}.png" for n in range(label, count, 100))
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(first)
        for file in others:
            file.hardlink_to(first)


def unmapped_bytes(process):
    "Memory that no file backs, by Linux's count."
    with suppress(OSError):
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))
    return 0


def peak_bytes(code):
    "The most that a Python process and its descendants hold together, looked at every 10 ms."
    top, peak, family, listed = psutil.Popen([sys.executable, "-c", code], stdout=subprocess.DEVNULL), 0, [], 0
    while top.poll() is None:
        if time.monotonic() - listed > 0.25:
            with suppress(psutil.Error):
                family, listed = [top, *top.children(recursive=True)], time.monotonic()
        peak = max(peak, sum(map(unmapped_bytes, family)))
        time.sleep(0.01)
    if top.returncode:
        raise SystemExit("The extraction failed.")
    return peak


def memory(args):
    print("| images | features (MB) | peak memory (MB) | growth |\n| --- | --- | --- | --- |")
    peaks = []
    for count in args.images:
        with tempfile.TemporaryDirectory(dir=args.scratch) as root:
            make_files(Path(root, "images"), count)
            call = f"{args.model!r}, {root + '/images'!r}, out={root + '/out'!r}, gpus={args.gpus}"
            peaks.append(peak_bytes(f"import sslnb; sslnb.extract_features({call}, weights=None, image_size=16)"))
            features = sslnb.Features(Path(root, "out"))
            assert len(features) == count
            row = f"{count:,} | {features.array.nbytes / 1e6:.0f} | {peaks[-1] / 1e6:.0f}"
            print(f"| {row} | {peaks[-1] / peaks[0] - 1:.1%} |", flush=True)


class Files:
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def plain_loop(name, paths):
    "What one would write: timm's transform, a worker for each core, batches of 64, fp32."
    import timm
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model(name, pretrained=True, num_classes=0).to(device).eval()
    files = Files(paths, timm.data.create_transform(**timm.data.resolve_data_config({}, model=model)))
    workers = min(16, len(os.sched_getaffinity(0)))
    loader = torch.utils.data.DataLoader(files, 64, num_workers=workers, pin_memory=device == "cuda")
    with torch.inference_mode():
        return torch.cat([model(batch.to(device)).cpu() for batch in loader]).numpy()


def once(args):
    "One timed extraction, from the model's name to features on the disk. Imports are not timed."
    import timm  # noqa: F401

    extract, images = sslnb.extract_features, sslnb.open_images(args.folder, limit=args.limit)
    start = time.perf_counter()
    with redirect_stdout(sys.stderr):
        if args.way == "plain":
            features = plain_loop(args.model, list(images.paths))
        else:
            features = extract(args.model, images, precision=args.way).array
    np.save(args.file, features)
    print(len(features) / (time.perf_counter() - start))


def speed(args):
    print("| model | plain loop (images/s) | sslnb | ratio | least cosine | sslnb in fp32 | ratio | least cosine |")
    print("| --- " * 8 + "|")
    for model in args.models:
        rates = {"plain": [], "auto": [], "fp32": []}
        with tempfile.TemporaryDirectory() as root:
            for way in [*rates] * args.rounds:  # each in a fresh process, so that none inherits another's allocator
                call = [sys.executable, __file__, "once", args.folder, model, way, str(args.limit), f"{root}/{way}.npy"]
                rates[way].append(float(subprocess.check_output(call, stderr=subprocess.DEVNULL)))
            found = {way: np.load(f"{root}/{way}.npy").astype(float) for way in rates}
        unit = {way: rows / np.linalg.norm(rows, axis=1, keepdims=True) for way, rows in found.items()}
        cells = [f"`{model}`", f"{(plain := statistics.median(rates['plain'])):.1f}"]
        for way in ("auto", "fp32"):
            rate, cosine = statistics.median(rates[way]), (unit[way] * unit["plain"]).sum(1).min()
            cells += [f"{rate:.1f}", f"{rate / plain:.2f}", f"{cosine:.6f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {run: commands.add_parser(run.__name__) for run in (memory, speed, once)}
    for run, each in parsers.items():
        each.set_defaults(run=run)
    parsers[memory].add_argument("--images", type=int, nargs="+", default=[50_000, 500_000])
    parsers[memory].add_argument("--model", default="convnet", help="with random weights, at 16 px")
    parsers[memory].add_argument("--gpus", type=int, default=1)
    parsers[memory].add_argument("--scratch", help="a folder on a disk")
    parsers[speed].add_argument("folder")
    parsers[speed].add_argument("--models", nargs="+", default=["resnet50.a1_in1k", "vit_small_patch16_224.dino"])
    parsers[speed].add_argument("--limit", type=int, default=300)
    parsers[speed].add_argument("--rounds", type=int, default=3)
    for name in ("folder", "model", "way", "limit", "file"):
        parsers[once].add_argument(name, type=int if name == "limit" else str)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
