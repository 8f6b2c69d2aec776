"""Seconds from the call to the first step, with the image cache and the system's file cache warm.

    python benchmarks/startup.py CIFAR10_FOLDER PHOTOS_FOLDER

Every setting but those shown is at its default. "First call" is in a new Python process, so it imports torch; "again"
is the next call there. Both include the evaluation of the untrained model, which `eval_every=0` leaves out. Bare
torchrun starts two ranks that import the libraries which ours do, and meet.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contest import header, parser_for, row

CALLS = """
import json, os, sys, time
import sslnb

def seconds(out, **settings):
    started = time.time()

    class First(sslnb.Callback):
        def on_step_start(self, trainer):
            if trainer.world.rank == 0:
                (trainer.run.path / "first").write_text(str(time.time()))
            trainer.world.collect(None)
            raise InterruptedError

    try:
        sslnb.train(out=out, callbacks=[First], **settings)
    except Exception:
        return float(open(f"{out}/first").read()) - started

calls = enumerate([{}, {}, {"eval_every": 0}])
print(json.dumps([seconds(f"{sys.argv[1]}/{call}", **json.loads(sys.argv[2]), **more) for call, more in calls]))
"""
BARE = """
import time, torch, torch._dynamo, numpy, PIL.Image, pydantic, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0:
    print(time.time())
"""


def last_line(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def time_calls(settings):
    with tempfile.TemporaryDirectory() as out:
        return last_line("-c", CALLS, out, json.dumps(settings))


def time_torchrun():
    started = time.time()
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "--no-python"]
    return [last_line("-m", "torch.distributed.run", *options, sys.executable, "-c", BARE) - started] * 3


def main():
    parser = parser_for(__doc__)
    parser.add_argument("cifar10")
    parser.add_argument("photos")
    args = parser.parse_args()
    cases = {
        "the bundled sample": {},
        "the bundled sample, two ranks": {"gpus": 2, "device": "cpu"},
        "bare torchrun, two ranks": None,
        "`quick` on CIFAR-10": {"data": str(Path(args.cifar10)), "preset": "quick"},
        "ResNet-50 on photographs": {"data": str(Path(args.photos)), "batch_size": 16},
    }
    cases = dict(list(cases.items())[:1]) if args.toy else cases
    rounds = [
        [time_torchrun() if case is None else time_calls(case) for case in cases.values()] for _ in range(args.rounds)
    ]
    header("seconds to the first step", "first call", "again", "again, `eval_every=0`")
    for name, times in zip(cases, zip(*rounds, strict=True), strict=True):
        row(name, *(f"{statistics.median(column):.1f}" for column in zip(*times, strict=True)))


if __name__ == "__main__":
    main()
