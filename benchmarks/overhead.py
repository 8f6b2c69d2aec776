"""What logging and checkpoints cost at their defaults, and whether memory stays flat over a long run.

    python benchmarks/overhead.py [--steps 10000]

Logging is timed inside a `quick` run on the bundled sample, whose short steps make it the worst case: it is all the
time between one step's end and the next one's start. A checkpoint, saved every ten minutes, is timed for ResNet-50
with AdamW.
"""

import argparse
import tempfile
import time

import psutil

import sslnb
from sslnb.training.callbacks.checkpoints import Checkpoints
from sslnb.training.trainer import Trainer


def train(**settings):
    with tempfile.TemporaryDirectory() as out:
        sslnb.train(out=out, **settings)


def seconds_in(owner, name):
    "A list that gets the start and end of each call of a method."
    spans, method = [], getattr(owner, name)

    def timed(*arguments):
        started = time.perf_counter()
        method(*arguments)
        spans.append((started, time.perf_counter()))

    setattr(owner, name, timed)
    return spans


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000)
    steps, resident = parser.parse_args().steps, {}

    class Memory(sslnb.Callback):
        def on_step_end(self, trainer):
            if trainer.step in (steps // 10 + 1, steps // 2 + 1, steps):
                resident[trainer.step] = psutil.Process().memory_info().rss

    train(steps=steps, batch_size=16, image_size=16, eval_limit=500, callbacks=[Memory])
    updates, saves = seconds_in(Trainer, "take_step"), seconds_in(Checkpoints, "on_checkpoint")
    train(steps=200, eval_every=0)
    logging = 1 - sum(end - start for start, end in updates) / (updates[-1][1] - updates[0][0])
    train(trunk="resnet50", steps=3, batch_size=4, checkpoint_every=1, eval_every=0)
    saving = max(end - start for start, end in saves)

    print("| | measured |\n| --- | --- |")
    print(f"| logging, status and stop checks | {logging:.2%} of a `quick` run |")
    print(f"| a ResNet-50 checkpoint | {saving:.2f} s, or {saving / 600:.2%} of a run |")
    print(
        "| resident memory | "
        + ", ".join(f"{size / 1e6:.0f} MB at step {step:,}" for step, size in resident.items())
        + " |"
    )


if __name__ == "__main__":
    main()
