"""nbs/train.ipynb under papermill, and the files that have to agree with the settings."""

import configparser
import subprocess
import sys
import tomllib

import nbformat
import pytest
from papermill import inspect_notebook
from processes import ROOT, papermill, started

import sslnb
from sslnb.cli import parameters_in
from sslnb.settings import Settings, validate

NOTEBOOK = ROOT / "nbs/train.ipynb"
FIELDS = Settings.model_fields


def test_help_lists_every_setting_with_its_description():
    listed = inspect_notebook(str(NOTEBOOK))
    assert {name: found["help"] for name, found in listed.items()} == {
        name: field.description for name, field in FIELDS.items() if name != "wait"
    }


def test_every_declared_parameter_reaches_the_settings_with_its_default():
    (cell,) = (
        cell.source for cell in nbformat.read(NOTEBOOK, 4).cells if "parameters" in cell.metadata.get("tags", [])
    )
    exec(cell, values := {})
    given = parameters_in([cell], values)
    assert given.keys() == FIELDS.keys() - {"wait"} and validate(Settings, given) == Settings(in_process=False)


def test_the_manual_lists_every_setting():
    manual = (ROOT / "docs/settings.md").read_text()
    for name, field in FIELDS.items():
        assert f"| `{name}` | `{field.default!r}` | {field.description} |" in manual


def test_settings_ini_agrees_with_nbdev():
    ini = configparser.ConfigParser()
    ini.read(ROOT / "settings.ini")
    nbdev = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["nbdev"]
    assert all(ini["DEFAULT"][name] == nbdev[name] for name in ("lib_path", "nbs_path"))


def test_every_public_name_exists():
    assert all(callable(getattr(sslnb, name)) for name in dir(sslnb))


@pytest.mark.slow
def test_the_lower_floors_import_without_jupyter():
    check = (
        "import sys, sslnb.training.rank; assert not {'IPython', 'ipywidgets', 'matplotlib', 'timm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.slow
def test_the_executed_notebook_is_a_static_record(tiny, tmp_path):
    as_text = [
        "-p",
        "gpus",
        "2",
        "-p",
        "lr",
        "1e-3",
        "-p",
        "cache",
        "false",
        "-p",
        "method_args",
        "{temperature: 3e-1}",
    ]
    with started([*papermill(tiny | {"eval_every": 3}, tmp_path), *as_text], tmp_path) as job:
        job.succeeds()
    settings = sslnb.Run(tiny["out"]).settings
    assert (settings["lr"], settings["cache"], settings["method_args"]["temperature"]) == (0.001, False, 0.3)
    notebook = nbformat.read(tmp_path / "out.ipynb", 4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert outputs[0].text.startswith("Training on 2 CPU ranks over gloo") and len(outputs) < 16
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 3
    assert not notebook.metadata.get("widgets", {}).get("application/vnd.jupyter.widget-state+json", {}).get("state")
    assert "kNN on val images" in outputs[-1].text and "untrained" in outputs[-1].text
    assert any("torch:" in output.get("text", "") for output in outputs)


@pytest.mark.slow
def test_a_misspelt_parameter_fails_before_any_rank_starts(tiny, tmp_path):
    with started([*papermill(tiny, tmp_path), "-p", "gpus", "2", "-p", "epohcs", "3"], tmp_path) as job:
        assert job.top.wait(120) != 0
    assert "Did you mean 'epochs'" in job.log.read_text() and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_benchmark_data_notebook(shapes, tmp_path):
    options = {"data": shapes, "gpus": 2, "preset": "quick", "image_size": 80, "try_workers": "[0,1]", "round_s": 0.1}
    options["device"] = "cpu"  # a machine with one GPU would refuse two
    command = [sys.executable, "-m", "papermill", ROOT / "nbs/benchmark_data.ipynb", "out.ipynb"]
    with started(
        [*command, *(text for name, value in options.items() for text in ("-p", name, str(value)))], tmp_path
    ) as job:
        job.succeeds()
    shown = [
        output.get("data", {})
        for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells
        for output in cell.get("outputs", [])
    ]
    assert "the bottleneck is the" in shown[-2]["text/plain"] and "image/png" in shown[-1]
