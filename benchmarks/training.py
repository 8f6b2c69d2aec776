"""Images a second and peak memory in training: sslnb beside lightly, and beside its own step on ready tensors.

    python benchmarks/training.py CIFAR10_FOLDER PHOTOS_FOLDER [--only 0 2]

Each folder holds train/, with a folder for each class. workloads.py has the recipes. The first steps are not timed.
Memory is the host's: the peak of the training process, plus its workers' own.
"""

import tempfile
from functools import partial
from pathlib import Path

from contest import DEVICE, header, now, parser_for, peak_gb, row, take_turns
from workloads import WORKLOADS

import sslnb


def time_lightly(work, folder, tuned):
    import peer

    for step, _ in enumerate(peer.train(work, folder, work.warm_up + work.steps, tuned), 1):
        if step == work.warm_up:
            started = now()
        if step == work.warm_up + work.steps:
            return {"rate": work.steps * work.batch / (now() - started), "memory": peak_gb()}


def time_sslnb(work, folder):
    figures = {}

    class Clock(sslnb.Callback):
        def on_step_end(self, trainer):
            if trainer.step == work.warm_up:
                self.started = now()
            if trainer.step == work.warm_up + work.steps:
                figures.update(rate=work.steps * work.batch / (now() - self.started), memory=peak_gb())
                # The ceiling: the same number of the same steps, on one ready batch, with no callbacks.
                callbacks, trainer.callbacks, started = trainer.callbacks, [], now()
                for _ in range(work.steps):
                    trainer.take_step(iter([trainer.batch]))
                figures["ceiling"] = work.steps * work.batch / (now() - started)
                trainer.callbacks = callbacks
                trainer.request("finish")

    with tempfile.TemporaryDirectory() as out:  # the start of a long run, so that it prepares as one would
        sslnb.train(folder, **work.settings, steps=10**6, callbacks=[Clock], out=out)
    return figures


def number(rate):
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def main():
    parser = parser_for(__doc__)
    parser.add_argument("cifar10", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--table", choices=WORKLOADS, default=DEVICE, help="whose workloads; default: this device's")
    parser.add_argument("--only", type=int, nargs="+", help="the rows to run, from 0")
    args = parser.parse_args()
    works = [work for place, work in enumerate(WORKLOADS[args.table]) if not args.only or place in args.only]
    rates = ["lightly", "lightly, tuned", "sslnb", "ceiling"]
    header("images/s", *rates, "against lightly", "against tuned", "of the ceiling", "GB, lightly", "GB, sslnb")
    for work in works:
        given = work.toy() if args.toy else work, args.cifar10 if work.size == 32 else args.photos
        contenders = {
            "documented": partial(time_lightly, *given, tuned=False),
            "tuned": partial(time_lightly, *given, tuned=True),
            "sslnb": partial(time_sslnb, *given),
        }
        documented, tuned, ours = take_turns(contenders, args.rounds).values()
        row(
            given[0],
            *map(number, (documented["rate"], tuned["rate"], ours["rate"], ours["ceiling"])),
            *(f"{ours['rate'] / peer['rate']:.2f}x" for peer in (documented, tuned)),
            f"{ours['rate'] / ours['ceiling']:.0%}",
            *(f"{each['memory']:.2f}" for each in (documented, ours)),
        )


if __name__ == "__main__":
    main()
