"""The manual's Python examples run as they are written, at a smaller size, and its links lead somewhere."""

import inspect
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import sslnb

ROOT = Path(__file__).parents[2]
PAGES = {str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {name: list(re.finditer(r"(?ms)^```python\n(.*?)^```", page.read_text())) for name, page in PAGES.items()}

# All that is changed in an example: arguments of sslnb's functions that set the size of the work.
AT_MOST = {"gpus": 1, "batch_size": 8, "steps": 2, "k": 4, "pca": 4}
UNLESS_GIVEN = {
    "train": {"steps": 2, "batch_size": 8, "eval_limit": 16},
    "benchmark_data": {"batch_size": 8, "rounds": 1, "round_s": 0.1, "try_workers": [0]},
}
SMALLER_TRUNK = {"resnet50": "resnet10t"}


def shrunk(name, function):
    def smaller(value):
        return SMALLER_TRUNK.get(value, value) if isinstance(value, str) else value

    def call(*args, **keywords):
        keywords = UNLESS_GIVEN.get(name, {}) | {key: smaller(value) for key, value in keywords.items()}
        keywords |= {key: min(keywords[key], most) for key, most in AT_MOST.items() if keywords.get(key)}
        if name in UNLESS_GIVEN and "transform" not in keywords:  # a transform sets the size itself
            keywords["image_size"] = 32
        return function(*map(smaller, args), **keywords)

    return call


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    "The folder and the names that examples take for granted."
    home, random = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    for photo in sorted(sslnb.sample_folder("photos").glob("*.jpg"))[:2]:
        for folder, count in {"photos/train": 8, "photos/val": 2, "photos/test": 2, "new": 1}.items():
            (home / folder / photo.stem).mkdir(parents=True)
            for number, (x, y) in enumerate(random.integers(100, size=(count, 2)).tolist()):
                Image.open(photo).crop((x, y, x + 96, y + 96)).save(home / folder / photo.stem / f"{number}.jpg")
    encoder = timm.create_model(SMALLER_TRUNK["resnet50"]).state_dict()
    torch.save({"state_dict": {f"module.encoder_q.{key}": each for key, each in encoder.items()}}, home / "moco_v2.pth")
    with pytest.MonkeyPatch.context() as patch:
        for name in filter(lambda name: inspect.isfunction(getattr(sslnb, name)), dir(sslnb)):
            patch.setitem(vars(sslnb), name, shrunk(name, getattr(sslnb, name)))
        with chdir(home):
            run = sslnb.train("photos", method="swav", trunk="resnet50", out="runs/photos")
            classifier = sslnb.train("photos", method="supervised", preset="quick", out="runs/b")
            features = sslnb.extract_features(run, "photos")
        names = {"sslnb": sslnb, "torch": torch, "nn": torch.nn, "x": torch.zeros(2, 3, 32, 32)}
        names |= {"run": run, "swav_run": run, "classifier_run": classifier}
        names |= {"features": features, "clusters": sslnb.kmeans(features, k=4)}
        yield home, names | {"MyBlock": lambda width: torch.nn.Conv2d(width, width, 3)}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, examples in EXAMPLES.items() if examples])
def test_examples_run(name, given, tmp_path, monkeypatch):
    (home, names), text = given, PAGES[name].read_text()
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    for entry in [*home.glob("[!r]*"), *home.glob("runs/*")]:
        if f'out="{entry.relative_to(home)}"' not in text:  # unless the page makes it
            entry.relative_to(home).symlink_to(entry)
    scope = {"__name__": "__main__", **names}
    for example in EXAMPLES[name]:
        lines_before = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback points into the page
        exec(compile(lines_before + example[1], PAGES[name], "exec"), scope)
    assert {sslnb.Run(record.parent).wait().status for record in Path().glob("runs/*/run.json")} == {"finished"}
    shutil.rmtree("runs")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", [*PAGES, "CHANGELOG.md"])
def test_relative_links_lead_somewhere(name):
    page, broken = ROOT / name, []
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if f"]({name})" not in PAGES["README.md"].read_text()] == ["README.md"]
