"""Peak memory and time of extracting the tiles of one huge TIFF, in a fresh process with its workers.

python benchmarks/scenes.py [--side 40000] [--channels 13 --dtype uint16] [--compression none]

The scene is written a TIFF tile at a time. At the default size it holds 4.8 GB of pixels, and needs about as much
free space in --scratch. Memory is the sum of the processes' proportional set sizes, so it includes the libraries
and any file that is mapped, and counts a shared page once. The target is under 2 GB.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import tifffile

TARGET_BYTES, SEGMENT = 2e9, 512
JOB = """
import json, sys, time
import sslnb

scene, out, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
marks = [time.perf_counter()]
tiles = sslnb.open_images(scene, tile=settings["tile"], stride=settings["stride"])
marks.append(time.perf_counter())
trunk = sslnb.load_trunk(settings["model"], weights=None, image_size=settings["image_size"], stem="stock")
features = sslnb.extract_features(trunk, tiles, out=f"{out}/features", **settings["extraction"])
marks.append(time.perf_counter())
sslnb.kmeans(features, 8).show_map().savefig(f"{out}/map.png")
marks.append(time.perf_counter())
assert len(features) == len(tiles) and not features.skipped
with open(f"{out}/report.json", "w") as file:
    json.dump({"tiles": len(tiles), "seconds": [end - start for start, end in zip(marks, marks[1:])]}, file)
"""


def segments(side, channels, dtype):
    "Patches of eight kinds of ground, with noise, so that no two tiles are alike and none compresses to nothing."
    random, top = np.random.default_rng(0), 255 if dtype == "uint8" else 4095
    noise = random.integers(0, top // 8, (2 * SEGMENT, 2 * SEGMENT, channels), dtype)
    grounds = random.integers(0, top - top // 8, (8, channels), dtype)
    for y in range(0, side, SEGMENT):
        for x in range(0, side, SEGMENT):
            kind = int(4 + 2 * np.sin(9 * x / side) + 2 * np.cos(7 * y / side)) % 8
            down, across = random.integers(0, SEGMENT, 2)
            yield grounds[kind] + noise[down : down + SEGMENT, across : across + SEGMENT]


def write_scene(file, args):
    is_rgb = args.channels == 3 and args.dtype == "uint8"
    tifffile.imwrite(
        file,
        segments(args.side, args.channels, args.dtype),
        shape=(args.side, args.side, args.channels),
        dtype=args.dtype,
        tile=(SEGMENT, SEGMENT),
        photometric="rgb" if is_rgb else "minisblack",
        planarconfig="contig",
        compression=None if args.compression == "none" else args.compression,
        bigtiff=True,
        buffersize=1 << 26,
    )


def peak_bytes(command):
    "The most that a process and its descendants hold together, and the most processes, looked at every 100 ms."
    top, peak, most = psutil.Popen(command, stdout=subprocess.DEVNULL), 0, 0
    while top.poll() is None:
        with suppress(psutil.Error):
            family = [top, *top.children(recursive=True)]
            peak, most = max(peak, sum(each.memory_full_info().pss for each in family)), max(most, len(family))
        time.sleep(0.1)
    if top.returncode:
        raise SystemExit("The extraction failed.")
    return peak, most


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side", type=int, default=40_000, help="the scene's height and width")
    parser.add_argument("--channels", type=int, default=3)
    parser.add_argument("--dtype", choices=["uint8", "uint16"], default="uint8")
    parser.add_argument("--compression", default="zstd", help="one of tifffile's, or none")
    parser.add_argument("--tile", type=int, default=256)
    parser.add_argument("--stride", type=int)
    parser.add_argument("--model", default="resnet18", help="an architecture, which gets random weights")
    parser.add_argument("--image-size", type=int, default=64, help="what the model sees of a tile")
    parser.add_argument("--workers", type=int, help="by default, what extraction chooses")
    parser.add_argument("--scratch", type=Path, help="a folder on a disk with room for the scene")
    parser.add_argument("--map", type=Path, help="where to keep the picture of the map")
    args = parser.parse_args()

    settings = {name: getattr(args, name) for name in ("tile", "stride", "model", "image_size")}
    settings["extraction"] = {} if args.workers is None else {"workers": args.workers}
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        scene = Path(folder, "scene.tif")
        write_scene(scene, args)
        peak, processes = peak_bytes([sys.executable, "-c", JOB, str(scene), folder, json.dumps(settings)])
        report, file_bytes = json.loads(Path(folder, "report.json").read_text()), scene.stat().st_size
        if args.map:
            args.map.write_bytes(Path(folder, "map.png").read_bytes())

    seconds = " | ".join(f"{each:.1f}" for each in report["seconds"])
    print("| scene | file (GB) | tiles | processes | peak memory (GB) | open (s) | extract (s) | cluster and map (s) |")
    print("| --- |" + " ---: |" * 7)
    what = f"{args.side:,} px square, {args.channels} x {args.dtype}, {args.compression}"
    print(f"| {what} | {file_bytes / 1e9:.2f} | {report['tiles']:,} | {processes} | {peak / 1e9:.2f} | {seconds} |")
    if peak >= TARGET_BYTES:
        raise SystemExit(f"The peak is over the target of {TARGET_BYTES / 1e9:.0f} GB.")


if __name__ == "__main__":
    main()
