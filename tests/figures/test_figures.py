"""The static figures and HTML summaries, as a user gets them from results and from the `show` functions."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from planted import NAMES, fake_run, planted_features, predictions_of

import sslnb
from sslnb.figures.curves import charts, panels
from sslnb.results.run import History


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def features(tmp_path):
    return planted_features(tmp_path)


@pytest.fixture
def clusters(features):
    return sslnb.kmeans(features, 3)


def texts(plot):
    "A grid's title, headings and captions, in reading order."
    return [text.get_text() for text in plot.axes[0].texts if text.get_text()]


def test_names_stay_text_in_plots_and_html(features, clusters):
    predictions, figures = predictions_of(features), getattr(sys.modules.get("matplotlib.pyplot"), "get_fignums", list)
    before = figures()
    Path(features.paths[clusters.members(0)[0]]).write_text("no longer an image")
    plots = [clusters.show(), clusters.show(1, count=8), predictions.show(), sslnb.show_confusion(predictions)]
    plots += [sslnb.show_neighbours(features, [25]), sslnb.find_wrong_labels(features).show()]
    for plot in plots:
        assert Image.open(io.BytesIO(plot._repr_png_())).width > 200  # as mathematics, $x_$ would not draw
    assert {*NAMES, "unreadable"} <= set(texts(plots[0])) and figures() == before
    images = sslnb.open_images(sslnb.explore(clusters).export("own.csv", labels="original"))
    for each in (images, features, clusters, predictions):
        markup = each._repr_html_()
        assert "&lt;img src=x&gt;" in markup and "<img src=x" not in markup and "data:image" in markup


def test_clusters_are_headed_by_their_size_and_commonest_label(features):
    arrays = {"assignments": (np.arange(60) >= 20).astype(int), "similarities": np.linspace(1, 0, 60)}
    clusters = sslnb.Clusters.in_memory(arrays, **features.about())
    title = "The 1 largest of 2 clusters, most typical images first"
    assert texts(clusters.show(count=1)) == [title, f"cluster 1\n40 images\n50% {NAMES[1]}", *[NAMES[1]] * 8]
    typical, untypical = ["most typical", *[NAMES[1]] * 9], ["least typical", *[NAMES[2]] * 3]
    assert texts(clusters.show(1, count=12))[1:] == typical + untypical


def test_predictions_show_their_surest_mistakes(features):
    scores = np.eye(3)[features.labels] * 0.7 + 0.1
    scores[[5, 50]] = [0.05, 0.9, 0.05], [0.5, 0.3, 0.2]
    block = sslnb.Predictions.block(scores)
    predictions = sslnb.Predictions.in_memory(block, **features.about(), model_classes=["a", *NAMES[1:]])
    surest, least_sure = f"90% {NAMES[1]}\nis {NAMES[0]}", f"50% a\nis {NAMES[2]}"
    expected = ["most confident", surest, "least confident", least_sure, "confident mistakes", surest]
    assert texts(predictions.show(count=1))[1:] == expected


def test_an_image_is_not_its_own_neighbour_but_its_copy_is(features):
    captions = texts(sslnb.show_neighbours(features, [1, -1], k=9))[1:]
    assert len(captions) == 20 and captions[0] == NAMES[0] and captions[1].startswith("1.00")
    assert captions[10] == NAMES[2] and not captions[11].startswith("1.00")


def test_the_confusion_figure_shows_the_counts(features):
    predictions = predictions_of(features)
    matrix, axes = predictions.confusion(), sslnb.show_confusion(predictions).axes[0]
    shown = {text.get_position()[::-1]: int(text.get_text()) for text in axes.texts}
    assert shown == {place: count for place, count in np.ndenumerate(matrix.counts) if count}
    assert [label.get_text() for label in axes.get_yticklabels()] == NAMES[::-1]


def test_curves_show_what_was_logged_and_the_settings_that_differ():
    one = fake_run("$x_$", [{"step": 1, "loss": 3.0}, {"step": 2, "loss": 2.0, "knn_top1": 0.6}], lr=0.1, seed=0)
    two = fake_run("b", [{"step": step, "loss": 1 / step} for step in range(1, 3001)], lr=0.2, seed=0)
    one.write("baseline", {"step": 0, "knn_top1": 0.25})
    plot = sslnb.show_curves(one, two)
    assert [axes.get_title("left") for axes in plot.axes] == ["loss", "accuracy"] and plot._repr_png_()
    assert plot.axes[1].lines[0].get_xydata().tolist() == [[0, 0.25], [2, 0.6]]
    (line,) = panels([History(two).read()])["loss"]
    assert len(line.points) == 300 and line.points[0] == pytest.approx([5.5, np.mean(1 / np.arange(1, 11))])
    assert [text.get_text() for text in plot.legends[0].get_texts()] == ["$x_$   lr=0.1", "b   lr=0.2"]


@pytest.mark.parametrize("values", [[], [0.0], [None, None], [-3.0, -3.0], [1e-30, 1e30], [1.0, 1.0 + 1e-15]])
def test_any_metrics_can_be_drawn(values):
    run = fake_run("run", [{"step": step, "loss": value, "lr": value} for step, value in enumerate(values, 1)])
    assert charts([History(run).read()], run.steps).count("<img") == 2 * any(value is not None for value in values)
    assert sslnb.show_curves(run)._repr_png_()


def test_views_come_from_the_settings_of_train_or_of_a_run(tiny):
    settings = tiny | {"method": "swav", "workers": 0, "steps": 1}
    asked = sslnb.show_views(**settings | {"gpus": 2})._repr_png_()
    run = sslnb.train(**settings)
    assert asked == sslnb.show_views(run)._repr_png_() != sslnb.show_views(run, seed=1)._repr_png_()
    assert "finished" in run._repr_html_()
    red = sslnb.show_views(**tiny, count=1, transform=lambda image: Image.new("RGB", (16, 16), "red"))
    assert tuple(red.axes[0].images[0].get_array()[80, 150]) == (255, 0, 0)


def test_views_and_patches_show_the_bands_that_are_asked_for(tiny):
    pixels = np.random.default_rng(0).integers(30_000, 30_040, (24, 16, 32, 4), np.uint16)
    pixels[..., 3] = 30_040
    images = sslnb.open_images(pixels).with_value_range((30_000, 30_040))
    settings = tiny | {"data": images, "method": "mae", "trunk_args": {"depth": 1}, "image_size": (16, 32), "steps": 1}
    views = sslnb.show_views(**settings, count=1, bands=[3, 0, 0])
    assert "16×32 px" in texts(views)
    run = sslnb.train(**settings)
    others = [show(run, images, count=1, bands=[3, 0, 0]) for show in (sslnb.show_patches, sslnb.show_attention)]
    for plot, columns in [(views, slice(110, 200)), *((other, slice(10, 100)) for other in others)]:
        red, green, _ = np.asarray(plot.axes[0].images[0].get_array())[70:100, columns].mean((0, 1))
        assert red > 250 and 90 < green < 160


def test_attention_and_patches_are_drawn_for_each_image():
    trunk = sslnb.load_trunk("vit_tiny_patch16_224", weights=None, image_size=48, trunk_args={"depth": 1})
    attention, patches = sslnb.show_attention(trunk, count=2), sslnb.show_patches(trunk, count=2)
    assert texts(attention)[1:] == 2 * ["image", "all heads", "head 0", "head 1", "head 2"]
    assert texts(patches) == ["Principal components of the patches at lastMAP"]
    assert attention._repr_png_() and patches._repr_png_()
