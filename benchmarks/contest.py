"""What the benchmarks share: contenders take turns in fresh processes, and the results become a Markdown table."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout

import psutil
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def parser_for(doc, rounds=True):
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    if rounds:
        parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--toy", action="store_true", help="only show that it runs")
    return parser


def now():
    "The time, once the device has caught up."
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb():
    "This process's peak resident memory, plus what its workers hold of their own now."
    workers = sum(child.memory_full_info().uss for child in psutil.Process().children(recursive=True))
    return (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + workers) / 1e9


def _quietly(function):
    multiprocessing.set_start_method(None, force=True)  # loaders start their workers as they would in a script
    with redirect_stdout(sys.stderr):
        return function()


def in_fresh_process(function):
    "`function()`, where no other contender has touched the allocator or the device. Only imports are shared."
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchvision", "timm"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_quietly, function).result()


def take_turns(contenders, rounds):
    "Each of `contenders` returns a dict of figures. This gives each figure's median, by contender."
    results = [{name: in_fresh_process(function) for name, function in contenders.items()} for _ in range(rounds)]
    print(results, file=sys.stderr)
    return {
        name: {figure: statistics.median(each[name][figure] for each in results) for figure in figures}
        for name, figures in results[0].items()
    }


def header(*titles):
    print()
    row(*titles)
    row("---", *["---:"] * (len(titles) - 1))


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
