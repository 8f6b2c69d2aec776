"""SimCLR with ResNet-18 on CIFAR-10: sslnb beside lightly, with the same recipe.

    python benchmarks/training.py CIFAR10_FOLDER [--rounds 3] [--steps 20] [--epochs 5]

The recipe: stock stem; head 512-512-128 with batch norm; temperature 0.5; batch 256; SGD at 0.12, momentum 0.9, decay
5e-4, cosine, no warm-up; crop 0.08 to 1, flip, jitter 0.4/0.4/0.4/0.1 with p 0.8, grey 0.2, no blur.

Contenders take turns, each in a fresh process, and the first steps are not timed. Then sslnb trains for --epochs from a
cold cache, and is scored by kNN (k 200, temperature 0.1) on the test set.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import sslnb

WARM_UP, BATCH = 4, 256
RECIPE = {
    "trunk": "resnet18",
    "stem": "stock",
    "image_size": 32,
    "batch_size": BATCH,
    "method_args": {"temperature": 0.5, "hidden": 512, "dim": 128},
    "optimizer": "sgd",
    "lr": 0.12,
    "weight_decay": 5e-4,
    "warmup": 0,
}


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_lightly(folder, steps, tuned):
    import torchvision
    from lightly.data import LightlyDataset
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform

    device = "cuda" if torch.cuda.is_available() else "cpu"
    layout = torch.channels_last if tuned else torch.contiguous_format
    trunk = torchvision.models.resnet18()
    trunk.fc = SimCLRProjectionHead(512, 512, 128)
    model, criterion = trunk.to(device, memory_format=layout), NTXentLoss(temperature=0.5)
    optimiser = torch.optim.SGD(model.parameters(), 0.12, momentum=0.9, weight_decay=5e-4)
    images = LightlyDataset(str(folder / "train"), SimCLRTransform(input_size=32, cj_strength=0.5, gaussian_blur=0))
    loader = torch.utils.data.DataLoader(
        images, BATCH, shuffle=True, drop_last=True, num_workers=min(8, os.cpu_count())
    )
    ends = []
    for views, _, _ in itertools.islice(loader, WARM_UP + steps):
        with torch.autocast(device, torch.bfloat16, enabled=tuned):
            outputs = [model(view.to(device, memory_format=layout)) for view in views]
        optimiser.zero_grad()
        criterion(*(output.float() for output in outputs)).backward()
        optimiser.step()
        ends.append(now())
    return steps * BATCH / (ends[-1] - ends[WARM_UP - 1])


def time_sslnb(folder, steps):
    ends = {}

    class Clock(sslnb.Callback):
        def on_step_end(self, trainer):
            if trainer.step in (WARM_UP, WARM_UP + steps):
                ends[trainer.step] = now()

    with tempfile.TemporaryDirectory() as out:
        sslnb.train(folder, **RECIPE, steps=WARM_UP + steps, eval_every=0, callbacks=[Clock], out=out)
    return steps * BATCH / (ends[WARM_UP + steps] - ends[WARM_UP])


def time_ceiling(folder, steps):
    return sslnb.benchmark_data(folder, **RECIPE, rounds=1, round_s=steps / 4).model


def learn(folder, epochs):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SSLNB_CACHE"] = scratch
        started = time.perf_counter()
        run = sslnb.train(folder, **RECIPE, epochs=epochs, eval_every=0, out=Path(scratch, "run"))
        seconds, features = time.perf_counter() - started, sslnb.extract_features(run, folder, split=["train", "test"])
        return run.progress["step"] * BATCH / seconds, seconds, sslnb.knn(features["train"], features["test"]).top1


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), initializer=multiprocessing.set_start_method, initargs=(None, True)
    ) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    for name, default in {"rounds": 3, "steps": 20, "epochs": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    contenders = {
        "lightly, as documented": (time_lightly, False),
        "lightly, with bf16 and channels-last": (time_lightly, True),
        "sslnb": (time_sslnb,),
        "sslnb's step on ready tensors": (time_ceiling,),
    }
    rates = {name: [] for name in contenders}
    for _, (name, (function, *more)) in itertools.product(range(args.rounds), contenders.items()):
        rates[name].append(in_fresh_process(function, args.folder, args.steps, *more))
    peer = statistics.median(rates["lightly, as documented"])
    print("| | images/s | rounds | against lightly |\n| --- | --- | --- | --- |")
    for name, rounds in rates.items():
        rate = statistics.median(rounds)
        print(
            f"| {name} | {rate:.0f} | {', '.join(f'{each:.0f}' for each in rounds)} | {rate / peer:.2f}x |", flush=True
        )
    if args.epochs:
        rate, seconds, top1 = in_fresh_process(learn, args.folder, args.epochs)
        print(
            f"\n{args.epochs} epochs: {seconds:.0f} s in all, {rate:.0f} images/s ({rate / peer:.2f}x), kNN {top1:.1%}."
        )


if __name__ == "__main__":
    main()
