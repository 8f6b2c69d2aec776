"""extract.ipynb, cluster.ipynb and evaluate.ipynb: under papermill, and cell by cell for each parameter."""

import csv
import sys

import nbformat
import numpy as np
import pytest
from papermill import inspect_notebook
from processes import ROOT, started

import sslnb
from sslnb.api import extract
from sslnb.api.jobs import ClusterJob, EvaluateJob, ExtractJob
from sslnb.cli import parameters_in

JOBS = {"extract": ExtractJob, "cluster": ClusterJob, "evaluate": EvaluateJob}


def declared(name):
    return inspect_notebook(str(ROOT / f"nbs/{name}.ipynb"))


@pytest.fixture
def run_cells(monkeypatch, tmp_path):
    "Runs a notebook's code in this process with some parameters, and returns its variables."
    monkeypatch.chdir(tmp_path)

    def run(name, **given):
        cells = [cell.source for cell in nbformat.read(ROOT / f"nbs/{name}.ipynb", 4).cells if cell.cell_type == "code"]
        exec(cells[0], scope := {})
        monkeypatch.setattr(sslnb, "parameters", lambda: parameters_in(cells[:1], scope) | given, raising=False)
        for cell in cells[1:]:
            exec(cell, scope)
        return scope

    return run


@pytest.mark.parametrize("name", JOBS)
def test_help_lists_each_parameter_as_it_is_defined(name):
    fields = JOBS[name].model_fields
    assert {"gpus", "model", "data", "out"} <= declared(name).keys()
    for parameter, found in declared(name).items():
        assert (found["help"], eval(found["default"])) == (fields[parameter].description, fields[parameter].default)


@pytest.mark.parametrize("name", JOBS)
def test_each_extraction_parameter_reaches_the_extractor(name, run_cells, shapes, monkeypatch):
    given = {"model": "convnet", "weights": "random", "checkpoint": "best", "layers": ["block2"], "image_size": 16}
    given |= {"limit": 9, "relocate": ("a", "b"), "gpus": 2, "device": "cpu", "precision": "fp16", "seed": 3}
    given |= {"batch_size": 7, "workers": 1, "trust": True, "per_channel": True}
    given |= {"mean": [0.1, 0.2, 0.3], "std": [0.3, 0.2, 0.1], "crop_fraction": 0.5, "fit": "pad"}
    if name == "extract":
        given |= {"nodes": 2, "rendezvous": "meet", "restarts": 1, "timeout_s": 5, "per_image": True}
    # The tests below cover the rest.
    others = {"data", "val_data", "split", "out", "train_steps", "kind", "top_k", "by", "k", "pca", "links"}
    assert declared(name).keys() - given.keys() <= others | {"features", "measures", "shots", "data_args"}

    def reached(extractor, model, asked, *_, **__):
        assert {"model": model} | {key: getattr(asked, key) for key in given if key != "model"} == given
        raise SystemExit

    monkeypatch.setattr(extract, "run_extraction", reached)
    with pytest.raises(SystemExit):
        run_cells(name, data=str(shapes), out="out", **given)


def test_a_classifier_is_trained_tested_and_used(run_cells, shapes, tmp_path):
    made = run_cells("extract", kind="predictions", data=str(shapes), split="[train,val]", top_k="1", train_steps="2")
    assert [result.top_classes.shape for result in made["results"]] == [(72, 1), (24, 1)]
    assert (made["results"][1].path / "predictions.csv").exists()
    (run,) = map(sslnb.Run, tmp_path.glob("runs/*-supervised-*"))
    assert run.settings["steps"] == 2

    settings = {"model": str(run.path), "data": str(shapes), "out": "scores"}
    scores = run_cells("evaluate", **settings, k="3")["scores"]
    assert list(scores) == ["predictions", "knn", "linear_probe"]
    assert sslnb.Score.load("scores/knn.json").protocol["k"] == 3
    scores = run_cells("evaluate", **settings, measures="[low_shot,retrieval]", shots="2")["scores"]
    assert list(scores) == ["low_shot", "retrieval"] and scores["low_shot"].protocol["shots"] == 2
    with pytest.raises(ValueError, match="other labelled images"):
        run_cells("evaluate", **settings, split="train", measures="knn")

    run_cells("evaluate", model=str(run.path), val_data=str(shapes / "val/down"), top_k=1, out="new")
    with (tmp_path / "new/predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 12 and list(rows[0]) == ["path", "label", "confidence", "split"]


def test_clusters_from_prototypes_and_from_stored_features(run_cells, shapes, tmp_path):
    first = run_cells("cluster", by="prototypes", data=str(shapes), split="val", train_steps=2, links="false")
    assert (first["clusters"].protocol["method"], len(first["clusters"])) == ("prototypes", 24)
    assert not (first["folder"] / "links").exists()
    stored = first["clusters"].features
    found = run_cells("cluster", features=str(stored.path), k="3", pca="4", seed="1", links="true", out="out")
    assert np.array_equal(found["clusters"].assignments, sslnb.kmeans(stored, 3, pca=4, seed=1).assignments)
    assert len(list(tmp_path.glob("out/links/val/*/*"))) == len(sslnb.open_images("out/dataset", "val")) == 24


@pytest.mark.parametrize("name", ["train", *JOBS])
def test_data_args_reach_the_table_in_every_job(name, run_cells, shapes, tmp_path, capsys):
    rows = [f"{file.relative_to(shapes)},{file.parent.name},{len(file.stem)}" for file in shapes.glob("*/*/*.png")]
    (tmp_path / "tiles.csv").write_text("\n".join(["tile,kind,site", *rows]))
    brief = {"preset": "quick", "steps": 2, "image_size": 16} if name == "train" else {"train_steps": 2}
    run_cells(name, data="tiles.csv", data_args=f"{{label: kind, image: tile, root: {shapes}}}", **brief)
    printed = capsys.readouterr().out
    assert "Read tiles.csv (train): 72 images, 2 classes ('across', 'down')" in printed and "no labels" not in printed


def papermill(name, folder, **parameters):
    options = [text for key, value in parameters.items() for text in ("-p", key, str(value))]
    return started([sys.executable, "-m", "papermill", ROOT / f"nbs/{name}.ipynb", "out.ipynb", *options], folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parameters", "ending"),
    [
        ("extract", {"gpus": 2, "model": "convnet", "weights": None, "layers": "[block2,flatten]"}, "60 images"),
        ("cluster", {"train_steps": 2, "k": 4}, "Against the labels: nmi"),
        ("evaluate", {"train_steps": 2}, "linear_probe: Score(top1="),
    ],
)
def test_the_executed_notebook_is_a_static_report(name, parameters, ending, tmp_path):
    with papermill(name, tmp_path, limit=60, device="cpu", **parameters) as job:
        job.succeeds()
    notebook = nbformat.read(tmp_path / "out.ipynb", 4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert ending in outputs[-1].text and len(outputs) < 20
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any("application/vnd.jupyter.widget-view+json" in output.get("data", {}) for output in outputs)
    assert "gpus" not in parameters or outputs[0].text.startswith("Extracting features on 2 CPU ranks")


@pytest.mark.slow
def test_a_misspelt_parameter_fails_before_any_work(tmp_path):
    with papermill("cluster", tmp_path, modle="resnet18") as job:
        assert job.top.wait(120) != 0
    assert "Did you mean 'model'" in job.log.read_text() and not (tmp_path / "runs").exists()
