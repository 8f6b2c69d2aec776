"""What a step exchanges, counted on two real ranks, and from that an estimate for 8 and 64 GPUs.

    python benchmarks/scaling.py [--images-per-s 9000 700 500]

Give one GPU's speed on each of the GPU workloads, as training.py measures it. Each GPU keeps the workload's batch. The
estimate adds all communication to the step, with no overlap: a ring all-reduce moves 2(n - 1)/n times its bytes, and
every exchange also costs a fixed delay. The links' figures are assumptions, and are options.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from contest import header, parser_for, row
from workloads import WORKLOADS

import sslnb

BATCH = 4


class Count(sslnb.Callback):
    "Writes down the size of the gradients and of every other tensor that one step sums over the ranks."

    def on_step_start(self, trainer):
        self.sizes, self.all_reduce = [], dist.all_reduce

        def counted(tensor, **options):
            # Batch norm's sums are doubles, whatever the batch. The rest are rows of the global batch.
            self.sizes.append((tensor.dtype == torch.float64, tensor.nbytes))
            return self.all_reduce(tensor, **options)

        dist.all_reduce = counted

    def on_gradients(self, trainer):
        dist.all_reduce = self.all_reduce
        norms, rows = ([size for is_norm, size in self.sizes if is_norm == kind] for kind in (True, False))
        gradients = sum(p.grad.nbytes for p in trainer.method.parameters() if p.grad is not None)
        counts = {"gradients": gradients, "norms": len(norms), "norm_bytes": sum(norms)}
        counts |= {"gathers": len(rows), "row_bytes": sum(rows) / BATCH}
        if trainer.world.rank == 0:
            (trainer.run.path / "counts.json").write_text(json.dumps(counts))


def count(work):
    with tempfile.TemporaryDirectory() as out:
        settings = replace(work, size=32, batch=BATCH).settings  # neither changes the bytes for each image
        sslnb.train(**settings, limit=BATCH, steps=1, gpus=2, device="cpu", callbacks=[Count], out=out)
        return json.loads(Path(out, "counts.json").read_text())


def exchange_s(counts, batch, gpus, gb_per_s, delay_us):
    volume = counts["gradients"] + counts["norm_bytes"] + counts["row_bytes"] * batch * gpus
    # The gradients go in buckets of 25 MB, and the ranks agree once a step on whether to stop or save.
    exchanges = counts["norms"] + counts["gathers"] + counts["gradients"] // 25e6 + 2
    return 2 * (gpus - 1) / gpus * volume / (gb_per_s * 1e9) + exchanges * delay_us / 1e6


def main():
    parser = parser_for(__doc__, rounds=False)
    parser.add_argument("--images-per-s", type=float, nargs=3, help="default: only count")
    parser.add_argument("--inside", type=float, nargs=2, default=[200, 50], help="GB/s and µs among 8 GPUs")
    parser.add_argument("--between", type=float, nargs=2, default=[25, 150], help="GB/s and µs among 64 GPUs")
    args = parser.parse_args()
    works = WORKLOADS["cuda"][:1] if args.toy else WORKLOADS["cuda"]
    counted = [count(work) for work in works]
    header("a step", "gradients", "batch-norm exchanges", "gathered for each image", "ms on 8", "ms on 64")
    for place, (work, counts) in enumerate(zip(works, counted, strict=True)):
        cells = []
        for gpus, link in [(8, args.inside), (64, args.between)]:
            lost = exchange_s(counts, work.batch, gpus, *link)
            step = args.images_per_s and work.batch / args.images_per_s[place]
            cells.append(f"{1000 * lost:.1f}" + (f" ({gpus * step / (step + lost):.1f}x)" if step else ""))
        row(work, f"{counts['gradients'] / 1e6:.0f} MB", counts["norms"], f"{counts['row_bytes'] / 1e3:.1f} kB", *cells)


if __name__ == "__main__":
    main()
