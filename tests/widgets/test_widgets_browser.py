"""The widgets in a real JupyterLab, worked with the mouse and keyboard, and judged by what the kernel then holds."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from lab import CHROMIUM, PATIENCE_S, jupyterlab
from matplotlib.path import Path as Polygon
from playwright.sync_api import expect

import sslnb
from sslnb.data.sources import sample_folder
from sslnb.figures.summary import data_url

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs chromium on PATH"),
]
expect.set_options(timeout=1000 * PATIENCE_S)
MARKUP = "<img src=x>"
SLOW_RUN = """
import sys, time, sslnb

class Slow(sslnb.Callback):
    def on_step_end(self, trainer):
        time.sleep(0.05)

sslnb.train(**{settings!r}, callbacks=[Slow()])
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    assert CHROMIUM, "The browser tests need chromium on PATH."
    folder, sample = tmp_path_factory.mktemp("lab"), sslnb.open_images(sample_folder(), limit=240)
    (folder / "images").mkdir()
    paths = [shutil.copy(path, folder / f"images/{row}.png") for row, path in enumerate(sample.paths)]
    pixels = np.stack([sample.read(row)[..., 0].ravel() for row in range(len(sample))])
    features = sslnb.Features.from_arrays(pixels, sample.labels, paths, [MARKUP, *sample.classes[1:]])
    sslnb.kmeans(features.save(folder / "features"), 4, out=folder / "clusters")
    with jupyterlab(folder) as lab:
        yield lab


@pytest.fixture
def lab(server):
    yield server
    complaints, server.complaints[:] = list(server.complaints), []
    # After a restart, JupyterLab's own code complains of the old kernel. Ours shows in a stack as a blob.
    gone = ("widget model not found", "Cannot send")
    assert [text for text in complaints if "blob:" in text or not any(part in text for part in gone)] == []


def show(lab, code):
    "Run `code`, which makes the view `e`, and wait until the new view is on the page."
    lab.run(f"import sslnb\n{code}\ne")
    expect(lab.page.locator(".sslnb")).to_be_visible()


def click(lab, name):
    lab.page.get_by_role("button", name=name, exact=True).click()


def type_into(lab, label, text):
    "Replace a box's text key by key, as a person does, with one slip that Backspace takes back."
    box, keyboard = lab.page.get_by_label(label, exact=True), lab.page.keyboard
    box.click()
    keyboard.press("ControlOrMeta+a")
    keyboard.type(f"{text}7")
    expect(box).to_have_value(f"{text}7")
    keyboard.press("Backspace")
    expect(box).to_have_value(text)
    return box


def enter(lab, label, text):
    "Type into a box, and press Enter."
    box = type_into(lab, label, text)
    lab.page.keyboard.press("Enter")
    return box


def expect_tiles(lab, rows):
    shown = "rows => String([...document.querySelectorAll('.tiles .tile')].map(tile => tile.dataset.row)) == rows"
    lab.page.wait_for_function(shown, arg=",".join(map(str, rows)))


def test_open_page_tick_name_merge_and_export(lab):
    page, clusters = lab.page, sslnb.Clusters(lab.folder / "clusters")
    show(lab, "e = sslnb.explore('clusters')")
    expect(page.locator(".card")).to_have_count(4)
    expect(page.get_by_text("Run this cell to explore them.")).to_be_hidden()
    widgets = lab.value(count := "len(__import__('ipywidgets').widgets.widget._instances)")

    page.locator(".card[data-cluster='1']").click()
    members = clusters.members(1).tolist()
    expect_tiles(lab, members[:24])
    assert lab.value("e.selection.rows.tolist()") == members
    click(lab, "Next images")
    expect_tiles(lab, members[24:48])
    page.get_by_label("Order", exact=True).select_option("least typical")
    expect_tiles(lab, members[::-1][:24])

    page.locator(".tiles input").first.check()
    click(lab, "Exclude 1 ticked")
    expect_tiles(lab, members[::-1][1:25])
    assert lab.value("e.excluded.rows.tolist()") == members[-1:]

    type_into(lab, "Cluster name", MARKUP)
    page.locator(".card[data-cluster='2']").click(delay=200)  # leaving the box saves it, and the click still counts
    expect(page.locator(".card[data-cluster='1'] b")).to_have_text(MARKUP)
    expect(page.get_by_label("Cluster name")).to_have_value("cluster 2")
    page.get_by_label("Merge into").select_option(label=MARKUP)
    expect(page.locator(".card")).to_have_count(3)
    click(lab, "Undo")
    expect(page.locator(".card")).to_have_count(4)
    assert lab.value("e.names") == {"1": MARKUP}

    click(lab, "Export")
    click(lab, "Write list")
    expect(page.get_by_text("Wrote 239 images")).to_be_visible()
    with (lab.folder / "curated.csv").open() as file:
        named = {row["path"] for row in csv.DictReader(file) if row["label"] == MARKUP}
    assert named == set(clusters.paths[members[:-1]])
    click(lab, "Write list")
    expect(page.locator(".sslnb .error")).to_contain_text("curated.csv exists")
    assert lab.value(count) == widgets


def test_every_box_takes_keys_and_acts_on_enter(lab):
    page, shortcuts = lab.page, "a b dd x m 1"  # outside a box, JupyterLab would add, delete and convert cells
    show(lab, "e = sslnb.explore('clusters', edits='keys')")
    members = lab.value("e.selection.rows.tolist()")
    enter(lab, "Page of images", "2")
    expect_tiles(lab, members[24:48])
    enter(lab, "Cluster name", shortcuts)
    expect(page.locator(".card b").first).to_have_text(shortcuts)

    click(lab, "Export")
    enter(lab, "File name", "my list.csv")
    expect(page.get_by_text("Wrote 240 images")).to_be_visible()
    assert shortcuts in sslnb.open_images(lab.folder / "my list.csv").classes

    enter(lab, "Number of clusters", "14")
    expect(page.locator(".card")).to_have_count(12)
    enter(lab, "Page of clusters", "2")
    expect(page.locator(".card")).to_have_count(2)
    assert lab.value("[e.clusters.k, e.look.page, e.error]") == [14, 1, None]
    expect(page.locator(".jp-Notebook .jp-Cell")).to_have_count(1)
    expect(page.locator(".jp-Notebook .jp-CodeCell")).to_have_count(1)


def test_empty_boxes_and_pages_that_do_not_exist(lab):
    show(lab, "e = sslnb.explore('clusters', edits='odd keys')")
    members, pages, cluster = lab.value("[e.selection.rows.tolist(), e.gallery.pages, e.gallery.key]")
    expect(enter(lab, "Page of images", "0")).to_have_value("1")
    for _ in range(2):  # the second time, the page does not change
        expect(enter(lab, "Page of images", "99")).to_have_value(str(pages))
        expect_tiles(lab, members[24 * (pages - 1) :])
    expect(enter(lab, "Page of images", "")).to_have_value(str(pages))
    expect(enter(lab, "Cluster name", "")).to_have_value(f"cluster {cluster}")
    expect(lab.page.get_by_role("button", name="Undo")).to_be_enabled()  # that edit redraws the next box
    enter(lab, "Number of clusters", "")
    expect(lab.page.locator(".sslnb .error")).to_contain_text("k=0")
    assert lab.value("[e.clusters.k, e.gallery.page, e.names]") == [4, pages - 1, {}]


def test_lasso_hover_zoom_and_neighbours(lab):
    page = lab.page
    show(lab, "e = sslnb.explore('clusters', edits='lasso')")
    expect(page.locator(".map")).to_have_attribute("data-points", "240")
    click(lab, "Images")
    box = page.locator(".overlay").bounding_box()
    corner, size = np.array([box["x"], box["y"]]), np.array([box["width"], box["height"]])
    pixels = corner + 20 + np.array(lab.value("e.places.tolist()")) / 65535 * (size - 40)

    triangle = corner + size * [[0.02, 0.02], [0.97, 0.1], [0.3, 0.95]]
    page.mouse.move(*triangle[0])
    page.mouse.down()
    for point in triangle[1:]:
        page.mouse.move(*point, steps=3)
    page.mouse.up()
    expect(page.locator(".what")).to_have_text("lasso")
    surely, perhaps = (set(np.flatnonzero(Polygon(triangle).contains_points(pixels, radius=r))) for r in (-5, 5))
    assert len(surely) > 30 and len(perhaps) < 220
    assert surely <= set(lab.value("e.selection.rows.tolist()")) <= perhaps

    row = int(np.sort(np.linalg.norm(pixels[:, None] - pixels, axis=2))[:, 1].argmax())  # the loneliest point
    page.mouse.move(*pixels[row])
    expect(page.locator(".tip img")).to_be_visible()
    page.mouse.click(*pixels[row])
    expect(page.locator(".path")).to_have_text(str(lab.folder / f"images/{row}.png"))
    nearest = sslnb.nearest_images(lab.folder / "features", row, 24).rows.tolist()
    expect(page.locator(".neighbours .tile").first).to_have_attribute("data-row", str(nearest[0]))
    click(lab, "More like it")
    expect_tiles(lab, nearest)
    page.locator(".tiles .tile button").nth(2).click()
    lab.until(f"e.look.row == {nearest[2]}")

    click(lab, "Zoom in")
    expect(page.locator(".map")).not_to_have_attribute("data-points", "240")
    page.get_by_label("Colour by").select_option("by label")
    expect(page.locator(".legend")).to_contain_text(MARKUP)
    type_into(lab, "Number of clusters", "6")
    click(lab, "Cluster")
    expect(page.locator(".card")).to_have_count(6)
    assert lab.value("[e.clusters.k, e.error]") == [6, None]


def test_a_point_is_where_panning_and_the_wheel_have_moved_it(lab):
    page = lab.page
    show(lab, "e = sslnb.explore('clusters', edits='moves')")
    expect(page.locator(".map")).to_have_attribute("data-points", "240")
    click(lab, "Images")
    click(lab, "Pan")
    box = page.locator(".overlay").bounding_box()
    corner, size = np.array([box["x"], box["y"]]), np.array([box["width"], box["height"]])
    pixels, middle = corner + 20 + np.array(lab.value("e.places.tolist()")) / 65535 * (size - 40), corner + size / 2
    row = int(np.sort(np.linalg.norm(pixels[:, None] - pixels, axis=2))[:, 1].argmax())

    page.mouse.move(*pixels[row])
    page.mouse.down()
    page.mouse.move(*middle, steps=4)
    page.mouse.up()
    page.wait_for_function("document.querySelector('.map').dataset.points < 240")
    panned = page.locator(".map").get_attribute("data-points")
    page.mouse.wheel(0, -500)  # about the pointer, which is on that point
    page.wait_for_function("n => document.querySelector('.map').dataset.points < n", arg=int(panned))
    page.mouse.click(*middle)
    expect(page.locator(".path")).to_have_text(str(lab.folder / f"images/{row}.png"))
    assert lab.value("int(e.look.row)") == row


def test_search_by_an_uploaded_or_dropped_image(lab):
    show(
        lab,
        "trunk = sslnb.load_trunk('convnet', weights=None)\n"
        "features = sslnb.extract_features(trunk, 'images', limit=30, workers=0)\n"
        "e = sslnb.explore(features, model=trunk)",
    )
    copy = shutil.copy(lab.value("features.paths[11]"), lab.folder / "outside.png")
    lab.page.locator("[type=file]").last.set_input_files(copy)
    expect(lab.page.locator(".what")).to_have_text("most like outside.png")
    assert lab.value("int(e.selection.rows[0])") == 11
    dropped = lab.page.evaluate_handle(
        """bytes => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "dropped.png", { type: "image/png" }));
            return transfer;
        }""",
        list(Path(lab.value("features.paths[5]")).read_bytes()),
    )
    lab.page.locator(".sslnb").dispatch_event("drop", {"dataTransfer": dropped})
    expect(lab.page.locator(".what")).to_have_text("most like dropped.png")
    assert lab.value("int(e.selection.rows[0])") == 5


def test_a_cell_of_the_confusion_matrix_opens_its_images_after_they_moved(lab):
    features = sslnb.Features(lab.folder / "features")
    guesses = np.where(np.arange(240) % 3, features.labels, 1)
    about = features.about() | {"paths": [f"/moved/away/{row}.png" for row in range(240)]}
    block = sslnb.Predictions.block(np.eye(10)[guesses])
    sslnb.Predictions.in_memory(block, **about, model_classes=features.classes).save(lab.folder / "predictions")
    show(lab, "e = sslnb.explore('predictions')")
    expect(lab.page.locator(".problem")).to_contain_text("no longer there")
    type_into(lab, "Image folder", "features")
    click(lab, "Look there")
    expect(lab.page.locator(".sslnb .error")).to_contain_text("does not hold these images")
    enter(lab, "Image folder", "images")
    expect(lab.page.locator(".problem")).to_be_hidden()
    lab.page.locator("[data-cell='0,1']").click()
    expect(lab.page.locator(".what")).to_contain_text(f"{MARKUP} taken for")
    mistaken = np.flatnonzero((features.labels == 0) & (guesses == 1)).tolist()
    assert sorted(lab.value("e.selection.rows.tolist()")) == mistaken
    expect(lab.page.locator(".tiles img")).to_have_count(len(mistaken))


def test_watch_follows_and_stops_a_run_of_another_process(lab, tiny):
    page, settings = lab.page, tiny | {"steps": 100_000, "eval_every": 0, "workers": 0}
    busy = "while not os.path.exists('free'):\n    time.sleep(0.1)"
    lab.run(f"import os, time, sslnb\ne = sslnb.watch({tiny['out']!r})\ndisplay(e)\n{busy}")
    expect(page.locator(".state")).to_have_text("waiting")
    with subprocess.Popen([sys.executable, "-c", SLOW_RUN.format(settings=settings)]) as job:
        try:
            expect(loss := page.get_by_alt_text("loss").first).to_be_visible()
            expect(loss).not_to_have_attribute("src", loss.get_attribute("src"))
            expect(page.locator(".run")).to_contain_text("left")
            expect(page.locator(".run button")).to_be_disabled()
            (lab.folder / "free").touch()
            click(lab, "Stop")
            click(lab, "Save and stop?")
            expect(page.locator(".state")).to_have_text("stopped")
        finally:
            (lab.folder / "free").touch()
            job.terminate()
    run = sslnb.Run(tiny["out"])
    assert lab.value("e.runs[0].status") == "stopped" and run.checkpoint()["step"] == run.progress["step"] > 0


def test_train_draws_its_own_curves(lab, tiny):
    lab.run(SLOW_RUN.format(settings=tiny | {"steps": 100_000, "eval_every": 0, "workers": 0}))
    try:
        expect(loss := lab.page.locator("progress ~ div img[alt=loss]")).to_be_visible()
        expect(loss).not_to_have_attribute("src", loss.get_attribute("src"))
    finally:
        sslnb.Run(tiny["out"]).stop()
    expect(lab.page.get_by_text("Stopped at step")).to_be_visible()


def test_pictures_and_edits_outlive_the_kernel(lab):
    show(lab, "e = sslnb.explore('clusters', edits='restart')")
    enter(lab, "Cluster name", "=1+1")
    lab.until("e.names")
    lab.command("docmanager:save")
    assert (lab.folder / "a.ipynb").stat().st_size < 100_000
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    lab.page.reload()
    lab.wait_for_kernel()
    expect(lab.page.get_by_text("Run this cell to explore them.")).to_be_visible()
    expect(lab.page.locator(".jp-OutputArea img:visible")).to_have_count(16)
    show(lab, "e = sslnb.explore('clusters', edits='restart')")
    expect(lab.page.get_by_label("Cluster name")).to_have_value("=1+1")


def test_bands_are_chosen_with_the_mouse_and_the_keyboard(lab):
    page, levels = lab.page, np.array([0, 1000, 2000, 3000, 4095], np.uint16)
    (lab.folder / "bands").mkdir()
    for number in range(8):
        about = {"axes": "CYX", "Channel": {"Name": ["dapi", MARKUP, "c", "d", "e"]}}
        tifffile.imwrite(
            lab.folder / f"bands/{number}.tif", np.tile(levels[:, None, None], (16, 16)), ome=True, metadata=about
        )
    images = sslnb.open_images(lab.folder / "bands").with_value_range((0, 4095))
    about = {"metadata": images.metadata, "source": {"reading": images.reading}}
    sslnb.Features.in_memory({"x": np.random.default_rng(0).random((8, 4))}, **about).save(lab.folder / "of bands")

    def expect_bands(*bands):
        url = data_url(np.tile(((levels[list(bands)] / 4095) ** 0.6 * 255).round().astype(np.uint8), (16, 16, 1)))
        expect(page.locator(".tiles img").first).to_have_attribute("src", url)
        expect(page.locator(".card img").first).to_have_attribute("src", url)

    show(lab, "e = sslnb.explore('of bands', edits='band edits')")
    expect_bands(0, 1, 2)
    page.get_by_label("First band").click()
    page.keyboard.press("End")
    page.keyboard.press("Enter")
    expect_bands(4, 1, 2)
    page.keyboard.press("ArrowUp")  # the menu has been drawn anew, and still has the keyboard
    expect_bands(3, 1, 2)
    page.keyboard.press("b")  # which names no band, and outside a menu would add a cell
    expect(page.locator(".jp-Notebook .jp-Cell")).to_have_count(1)
    page.keyboard.press("Tab")
    page.keyboard.press("Home")
    expect_bands(3, 3, 3)
    expect(page.get_by_label("Third band")).to_be_disabled()
    page.get_by_label("Second band").select_option(label=MARKUP)
    expect_bands(3, 1, 3)
    assert lab.value("[e.pictures.bands, e.error]") == [[3, 1], None]
    lab.value("e.bands(['e', 'd', 'dapi'])")
    expect_bands(4, 3, 0)
    show(lab, "e = sslnb.explore('clusters', edits='band edits')")
    expect(page.locator(".card")).to_have_count(4)
    expect(page.get_by_label("First band")).to_have_count(0)
