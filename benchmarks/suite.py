"""Every benchmark of one table, one after another, as a Markdown report.

    python benchmarks/suite.py cpu DATA [--only training analysis]
    python benchmarks/suite.py gpu DATA

DATA holds cifar10/ and flowers/, each with train/ and test/, and in those a folder of JPEGs for each class. Any
photographs will do for the flowers. `gpu` uses no network, starts with what matters most, and ends within ten minutes:
a part that has used its share of them is cut short, and the report says so. Each row is printed as soon as it is known.
With --toy both run without a GPU.
The benchmarks need Linux.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
from contest import DEVICE, parser_for

from sslnb.runtime.device import find_device

HERE = Path(__file__).resolve().parent
GPU_SECONDS = 590


def files_with_gpu_tests():
    "The other files may import what a bare machine does not have."
    return [
        file
        for file in sorted(HERE.parent.glob("tests/**/test_*.py"))
        if "mark.gpu" in file.read_text() and file.parent.name != "e2e"
    ]


def parts(table, cifar10, photos, toy):
    "For each part, its command and the seconds that it must leave for those after it."
    small = ["--toy"] if toy else []
    once = ["--rounds", "1"] if toy or table == "gpu" else []
    if table == "gpu":
        tests = ["-m", "pytest", "-q", "--tb=short", "-m", "gpu", *files_with_gpu_tests()]
        return {
            "tests": ([*tests, "-k", "loading"] if toy else [*tests, "-n", "6", "--dist", "loadfile"], 390),
            "training": (["training.py", cifar10, photos, "--table", "cuda", *small, *once], 180),
            "analysis": (["analysis.py", cifar10, "--no-peers", "--weights", "random", *small, *once], 120),
            "accuracy": (["accuracy.py", cifar10, "--epochs", "200", "--only", "sslnb", *small], 0),
        }
    commands = {
        "training": ["training.py", cifar10, photos, *small, *once],
        "accuracy": ["accuracy.py", cifar10, *small],
        "analysis": ["analysis.py", cifar10, *small, *once],
        "startup": ["startup.py", cifar10, photos, *small, *once],
        "scaling": ["scaling.py", *small],
    }
    if not toy:
        commands |= {
            "extraction": ["extraction.py", "speed", photos],
            "growth": ["growth.py", cifar10],
            "loading": ["loading.py", cifar10, photos],
            "opening": ["opening.py"],
            "overhead": ["overhead.py"],
            "widgets": ["widgets.py", photos],
        }
    return {name: (command, None) for name, command in commands.items()}


def run(command, seconds, environment, log):
    "How the command ended, in words; nothing if it went well."
    with subprocess.Popen(
        [sys.executable, *command], cwd=HERE, env=environment, stderr=log, start_new_session=True
    ) as process:
        try:
            return f"It failed. See {log.name}." if process.wait(seconds) else ""
        except subprocess.TimeoutExpired:
            return f"It was cut short after {seconds:.0f} s."
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = parser_for(__doc__, rounds=False)
    parser.add_argument("table", choices=["cpu", "gpu"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", help="the parts to run")
    args = parser.parse_args()
    deadline, folders = time.monotonic() + GPU_SECONDS, [args.data.resolve() / name for name in ("cifar10", "flowers")]
    chosen = parts(args.table, *folders, args.toy)
    if missing := [folder for folder in folders if not (folder / "train").is_dir()]:
        parser.error(f"There is no {missing[0] / 'train'}.")
    if strangers := set(args.only or ()) - set(chosen):
        parser.error(f"There is no part {strangers.pop()}. Choose from: {', '.join(chosen)}.")
    if args.table == "gpu" and DEVICE == "cpu" and not args.toy:
        parser.error("torch sees no GPU. --toy runs this table on the CPU, to show that it works.")

    # Where these two are set, they tie OpenBLAS to older instructions, which would slow the peers.
    environment = {name: os.environ[name] for name in os.environ.keys() - {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"}}
    environment |= {"HF_HUB_OFFLINE": "1"} if args.table == "gpu" else {"CUDA_VISIBLE_DEVICES": ""}
    device = find_device(DEVICE if args.table == "gpu" else "cpu")
    print(f"# {device.name}, {len(os.sched_getaffinity(0))} cores, {device.dtype}, torch {torch.__version__}")
    troubles = 0
    with tempfile.NamedTemporaryFile("w", prefix="sslnb-bench-", suffix=".log", delete=False) as log:
        for part in args.only or chosen:
            (command, reserve), started = chosen[part], time.monotonic()
            print(f"\n## {part}", flush=True)
            trouble = run(command, None if reserve is None else deadline - reserve - started, environment, log)
            print(f"\n{trouble or f'{time.monotonic() - started:.0f} s.'}", flush=True)
            troubles += bool(trouble)
    return bool(troubles)


if __name__ == "__main__":
    sys.exit(main())
