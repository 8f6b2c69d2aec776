"""Time the explorer in a real JupyterLab and Chromium, on a million rows in a thousand clusters.

    python benchmarks/widgets.py FOLDER [--rows 1000000] [--clusters 1000] [--width 128] [--pages 200]

The features are drawn around random centres. Each row points at one of the images in FOLDER, and is decoded for itself.
A time runs from the click, or from the start of the cell in a new kernel, to the frame after the images have loaded.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import sslnb

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from lab import jupyterlab

WIDGETS = "len(__import__('ipywidgets').widgets.widget._instances)"
# Milliseconds from the next release of the mouse until `selector` has new children and they have been painted.
STOPWATCH = """(selector) => void (window.lap = new Promise((done, fail) => {
    setTimeout(() => fail(`${selector} did not change`), 60000);
    const box = document.querySelector(selector);
    addEventListener("pointerup", ({ timeStamp }) => new MutationObserver(async (_, observer) => {
        observer.disconnect();
        await Promise.allSettled([...document.querySelectorAll(".sslnb img")].map((image) => image.decode()));
        requestAnimationFrame(() => setTimeout(() => done(performance.now() - timeStamp)));
    }).observe(box, { childList: true }), { once: true, capture: true });
}))"""


def make_clusters(images, folder, rows, k, width):
    random = np.random.default_rng(0)
    centres = random.standard_normal((k // 20 + 1, width), np.float32)[np.arange(k) // 20]
    centres += 0.6 * random.standard_normal((k, width), np.float32)
    assignments = random.integers(k, size=rows)
    array = centres[assignments] + 0.5 * random.standard_normal((rows, width), np.float32)
    paths = itertools.islice(itertools.cycle(images.paths), rows)
    labels = np.where(random.random(rows) < 0.7, assignments, random.integers(k, size=rows))
    features = sslnb.Features.from_arrays(array, labels, paths).save(folder / "features")
    own = centres[assignments]
    similarities = np.einsum("nd,nd->n", array, own) / np.linalg.norm(array, axis=1) / np.linalg.norm(own, axis=1)
    arrays = {"assignments": assignments, "similarities": similarities}
    about = features.about() | {"centroids": centres, "features_path": str(features.path)}
    sslnb.Clusters.in_memory(arrays, **about).save(folder / "clusters")


def measure(lab, pages):
    page = lab.page

    def timed(selector, act):
        page.evaluate(STOPWATCH, selector)
        act()
        return page.evaluate("window.lap")

    def lasso(radius):
        box, angles = page.locator(".overlay").bounding_box(), np.linspace(0, 6.2, 24)
        xs = box["x"] + box["width"] * (0.5 + radius * np.cos(angles))
        ys = box["y"] + box["height"] * (0.5 + radius * np.sin(angles))
        page.mouse.move(xs[0], ys[0])
        page.mouse.down()
        for x, y in zip(xs, ys, strict=True):
            page.mouse.move(x, y)
        page.mouse.up()

    started = time.perf_counter()
    lab.run("import sslnb\nexplorer = sslnb.explore('clusters')\nexplorer")
    page.locator(".tiles img").last.wait_for()
    times = {"first paint, imports included": [1000 * (time.perf_counter() - started)]}
    turn, widgets = page.get_by_label("Next images").click, lab.value(WIDGETS)
    times["a page, while the map is laid out"] = [timed(".tiles", turn) for _ in range(10)]
    page.locator(".map[data-points]").wait_for(timeout=1_800_000)
    times["map ready, from the start of the cell"] = [1000 * (time.perf_counter() - started)]
    times["open a cluster"] = [timed(".tiles", page.locator(".card").nth(n).click) for n in range(1, 11)]
    times["a page of cards"] = [timed(".cards", page.get_by_label("Next clusters").click) for _ in range(5)]
    laps = [timed(".shelf", lambda radius=radius: lasso(radius)) for radius in np.linspace(0.2, 0.48, 8)]
    times[f"a lasso, around up to {lab.value('len(explorer.selection)'):,} rows"] = laps
    times["a page of thumbnails"] = [timed(".tiles", turn) for _ in range(pages)]
    return times, widgets, lab.value(WIDGETS)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    for name, default in {"rows": 1_000_000, "clusters": 1000, "width": 128, "pages": 200}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        make_clusters(sslnb.open_images(args.folder, "all"), Path(folder), args.rows, args.clusters, args.width)
        with jupyterlab(Path(folder)) as lab:
            times, before, after = measure(lab, args.pages)
            assert not lab.complaints, lab.complaints
    print(f"{args.rows:,} rows of {args.width} numbers in {args.clusters:,} clusters\n")
    print("| | times | median, ms | slowest, ms |\n| --- | ---: | ---: | ---: |")
    for name, laps in times.items():
        print(f"| {name} | {len(laps)} | {statistics.median(laps):,.0f} | {max(laps):,.0f} |")
    print(f"\nWidgets in the kernel: {before} at first, and {after} after {args.pages} page turns.")


if __name__ == "__main__":
    main()
