"""What a stranger installs: the wheel, `sslnb init`, and the lists of dependencies."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import nbformat
import pytest
import yaml
from IPython.core.inputtransformer2 import TransformerManager
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sslnb.__main__ import main, shipped_notebooks

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DECLARED = {canonicalize_name(each.name): each for each in map(Requirement, PYPROJECT["project"]["dependencies"])}
OPTIONAL = [Requirement(PYPROJECT["project"]["optional-dependencies"][name][0]).name for name in ("dicom", "heic")]
NEED_NO_IMPORT = {
    "ipykernel": "runs the notebooks",
    "ipywidgets": "anywidget's base, which has to be version 8",
    "jupyterlab": "a program",
    "papermill": "a program",
    "torchvision": "timm's, which has to be the one for our torch",
}


def cells(notebook, kind):
    return [cell.source for cell in nbformat.read(notebook, 4).cells if cell.cell_type == kind]


def test_init_keeps_what_is_there_and_says_so(tmp_path, capsys):
    (tmp_path / "train.ipynb").write_text("mine")
    (tmp_path / "cluster.ipynb").symlink_to(tmp_path / "gone.ipynb")
    main(["init", str(tmp_path)])
    said = capsys.readouterr().out
    assert f"kept  {tmp_path / 'train.ipynb'} (it differs" in said and f"wrote {tmp_path / 'index.ipynb'}" in said
    assert (tmp_path / "train.ipynb").read_text() == "mine" and not (tmp_path / "gone.ipynb").exists()
    main(["init", str(tmp_path)])
    assert "wrote" not in capsys.readouterr().out


def test_init_into_a_file_is_one_message(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="1"):
        main(["init", str(tmp_path / "file")])
    assert "cannot write into" in capsys.readouterr().err


def test_links_between_notebooks_work_after_init(tmp_path):
    main(["init", str(tmp_path)])
    targets = {
        os.path.relpath(notebook.parent / link, tmp_path)
        for notebook in tmp_path.rglob("*.ipynb")
        for link in re.findall(r"\]\((?!\w+:|#)([^)#]+)", "\n".join(cells(notebook, "markdown")))
    }
    assert "train.ipynb" in targets and [name for name in targets if not (tmp_path / name).exists()] == []


def test_every_import_is_declared_and_every_dependency_is_used():
    sources = [file.read_text() for file in (ROOT / "sslnb").rglob("*.py")]
    code = [cell for notebook in shipped_notebooks().values() for cell in cells(notebook, "code")]
    sources += map(TransformerManager().transform_cell, code)
    modules = set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Import):
            modules |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module.partition(".")[0])
    providers = packages_distributions()
    imported = {canonicalize_name(providers[name][0]) for name in modules - sys.stdlib_module_names - {"sslnb"}}
    assert imported | set(NEED_NO_IMPORT) == {*DECLARED, *OPTIONAL}
    assert not {"nbdev", "fastcore"} & set(DECLARED)


def test_conda_is_asked_for_the_same_versions_as_pip():
    listed = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    renamed = {"pytorch": "torch", "matplotlib-base": "matplotlib"}
    requirements = [Requirement(line) for line in listed if isinstance(line, str) and line != "pip"]
    conda = {canonicalize_name(renamed.get(each.name, each.name)): each.specifier for each in requirements}
    assert conda.pop("python") == PYPROJECT["project"]["requires-python"]
    assert conda == {name: each.specifier for name, each in DECLARED.items()}


def run(*command, **where):
    done = subprocess.run(command, capture_output=True, text=True, **where)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_job_runs_from_the_wheel(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    wanted = {file for pattern in ("*.py", "*.js", "*.css") for file in (ROOT / "sslnb").rglob(pattern)}
    wanted |= {*shipped_notebooks().values(), *filter(Path.is_file, (ROOT / "data_samples").rglob("*"))}
    names = {f"sslnb/{file.relative_to(ROOT)}".replace("sslnb/sslnb/", "sslnb/") for file in wanted}
    assert packed == names - {"sslnb/_modidx.py"}

    site, work = tmp_path / "site", tmp_path / "work"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel)
    for tool in ("nbdev", "fastcore"):  # installed here, but not where users are
        (site / f"{tool}.py").write_text("raise ImportError")
    work.mkdir()
    outside = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert "wrote train.ipynb" in run(site / "bin" / "sslnb", "init", ".", **outside)
    assert "kept  train.ipynb" in run(sys.executable, "-m", "sslnb", "init", **outside)
    small = "{steps: 2, limit: 64, batch_size: 16, eval_every: 0, out: run}"
    run(sys.executable, "-m", "papermill", "train.ipynb", "out.ipynb", "--inject-paths", "-y", small, **outside)
    status = run(sys.executable, "-c", "import sslnb; r = sslnb.Run('run'); print(r.status, r.settings)", **outside)
    assert status.startswith("finished") and str(site / "sslnb" / "data_samples") in status
