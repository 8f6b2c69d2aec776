"""Peak memory and time of a forward and backward pass, against the number of checkpoint segments.

    python benchmarks/activation_checkpointing.py --trunks resnet50 vit_small_patch16_224 --batch-size 32

Memory does not depend on the pixels, so the batch is noise. Each row runs in fp32 in a process of its own. On a GPU the
figure is torch's peak allocation; on a CPU it is the growth of the peak resident size (Linux only).
"""

import argparse
import multiprocessing
import os
import resource
import time

import torch

from sslnb.models.build import build_trunk
from sslnb.runtime.device import find_device


def measure(name, segments, batch_size, image_size):
    "The peak bytes above the model, its gradients and the batch, and the seconds of one pass."
    device = find_device()
    trunk = build_trunk(name, image_size=image_size, checkpoint_segments=segments).to(device.where)
    x = torch.randn(batch_size, 3, image_size, image_size, device=device.where)
    trunk(x[:2]).sum().backward()  # makes the gradients and loads the kernels
    device.wait()
    if device.is_gpu:
        torch.cuda.reset_peak_memory_stats()
    before = device.peak_bytes()
    started = time.perf_counter()
    trunk(x).sum().backward()
    device.wait()
    seconds = time.perf_counter() - started
    peak = device.peak_bytes() if device.is_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return peak - before, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trunks", nargs="+", default=["resnet50", "vit_small_patch16_224"])
    parser.add_argument("--segments", nargs="+", type=int, default=[2, 4, 8, 16])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--image-size", type=int, default=224)
    args = parser.parse_args()
    # With this, glibc hands every freed tensor back, so the resident size follows the tensors that are alive.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    print("| trunk | segments | peak MB | memory saved | time |\n| --- | --- | --- | --- | --- |")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in args.trunks:
            for segments in [0, *args.segments]:
                peak, seconds = pool.apply(measure, (name, segments, args.batch_size, args.image_size))
                if not segments:
                    plain_peak, plain_seconds = peak, seconds
                saved, slower = 1 - peak / plain_peak, seconds / plain_seconds
                print(f"| {name} | {segments} | {peak / 1e6:.0f} | {saved:.0%} | {slower:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
