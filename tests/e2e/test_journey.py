"""A new user's first day: from a messy folder to a classifier, and the mistakes on the way."""

import csv
import signal
import sys
from contextlib import chdir
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from PIL import Image
from processes import ROOT, started

import sslnb

BROKEN = {"empty.jpg", "cut.jpg", "notes.jpg"}
ODD = ["<b>bold<img src=x>.jpg", 'a, b; "c".JPG', "été à Nîmes.jpg", "=1+1.jpg", "$x_{ $.jpg", "#1 [old].jpg"]
NAMES = {"astronaut": "<b>Eileen</b>", "cat": "chat, tigré", "coffee": "=café", "rocket": "$rocket$"}
SMALL = {"preset": "quick", "image_size": 24, "batch_size": 32, "device": "cpu", "precision": "fp32"}
PRETRAINING = SMALL | {"method": "swav", "trunk": "test_resnet", "stem": "stock"}
PRETRAINING |= {"steps": 6, "eval_every": 2, "out": "runs/photos"}


def make_photos(folder):
    "A flat folder of crops of the bundled photographs, some of them odd or broken. Returns what each file shows."
    folder.mkdir()
    random, shows = np.random.default_rng(0), {}
    for subject in NAMES:
        photo = Image.open(sslnb.sample_folder("photos") / f"{subject}.jpg").resize((96, 96))
        files = [f"{random.integers(1 << 30)}.jpg" for _ in range(16)] + ODD * (subject == "cat")
        for file in files + ["cmyk.jpg"] * (subject == "coffee"):
            left, top = random.integers(8, size=2).tolist()
            crop = photo.crop((left, top, left + 88, top + 88))
            crop.convert("CMYK" if file == "cmyk.jpg" else "RGB").save(folder / file)
            shows[file] = subject
    Image.fromarray(np.asarray(photo.convert("L"), np.uint16) * 257).save(folder / "deep.png")
    (folder / "empty.jpg").touch()
    (folder / "cut.jpg").write_bytes((folder / ODD[0]).read_bytes()[:900])
    (folder / "notes.jpg").write_text("Buy milk.")
    (folder / "Thumbs.db").write_text("")
    return shows


class Interrupt(sslnb.Callback):
    def on_evaluate(self, trainer):
        if trainer.step == 2:
            signal.raise_signal(signal.SIGINT)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    "The user's folder after an interrupted and resumed run and an extraction, and what each photo shows."
    with chdir(tmp_path_factory.mktemp("home")):
        shows = make_photos(Path("photos"))
        with pytest.raises(KeyboardInterrupt):
            sslnb.train("photos/", **PRETRAINING, callbacks=[Interrupt()])
        assert sslnb.Run("runs/photos").status == "stopped"
        sslnb.extract_features(sslnb.train("photos/", **PRETRAINING), "photos/", out="features")
        return Path.cwd(), shows


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home[0])


def test_from_a_messy_folder_to_a_classifier(home):
    shows, run, features = home[1], sslnb.Run("runs/photos"), sslnb.Features("features")
    assert (run.status, run.progress["step"]) == ("finished", 6)
    assert {Path(path).name for path in features.skipped} == BROKEN
    assert {Path(path).name for path in features.paths} == {*shows, "deep.png"}

    clusters = sslnb.kmeans(features, k=6)
    explorer, files = sslnb.explore(clusters), [Path(path).name for path in features.paths]
    explorer.exclude([files.index("deep.png")])
    for cluster in range(clusters.k):
        explorer.rename(cluster, NAMES.get(shows.get(files[clusters.members(cluster)[0]]), ""))
    explorer.export("curated.csv")
    assert sslnb.open_images("curated.csv").classes == sorted(NAMES.values())

    classifier = sslnb.train("curated.csv", method="supervised", weights=run, steps=40, eval_every=0, **SMALL)
    predictions = sslnb.extract_predictions(classifier, "photos/")
    with predictions.to_csv("labels.csv").open(encoding="utf-8-sig", newline="") as file:
        guesses = {Path(row["path"]).name: row["label"].removeprefix("'") for row in csv.DictReader(file)}
    assert np.mean([guesses[file] == NAMES[subject] for file, subject in shows.items()]) > 0.9
    assert clusters.show()._repr_png_() and predictions.show()._repr_png_()


def test_the_trunk_loads_in_plain_timm():
    export, elsewhere = sslnb.export_trunk(sslnb.load_model("runs/photos"), "trunk.safetensors"), {}
    assert "sslnb" not in export.code
    exec(export.code, elsewhere)
    features, how = sslnb.Features("features"), export.preprocessing
    image = Image.open(features.paths[0]).resize((how.size, how.size), Image.Resampling.BILINEAR)
    x = torch.tensor((np.asarray(image) / 255 - how.mean) / how.std).float().permute(2, 0, 1)
    assert torch.cosine_similarity(elsewhere["model"](x[None]), torch.tensor(features.array[:1])) > 0.995


def test_a_search_by_image_finds_the_run_from_another_folder(home, tmp_path, monkeypatch):
    features = sslnb.extract_features("runs/photos", "photos/")
    monkeypatch.chdir(tmp_path)
    explorer = sslnb.explore(features)
    explorer.search(features.paths[5])
    explorer.wait()
    assert 5 in explorer.selection.rows[:8]


class Greedy(torch.nn.Conv2d):
    "Wants more memory than there is for any real batch."

    def __init__(self, as_gpu=False):
        super().__init__(3, 8, 3)
        self.as_gpu = as_gpu

    def forward(self, x):
        if len(x) > 4 and self.as_gpu:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(x) if len(x) <= 4 else torch.empty(2**56)


MISTAKES = {
    "train('fotos/')": "Did you mean 'photos'",
    "train('runs/photos')": "holds no images",
    "train(Features.from_arrays(Features('features').array))": "came from an array",
    "train(kmeans('features', 3), method='supervised')": "'cluster', 'similarity'.*label='cluster'",
    "train('photos/', method='simclear')": "Did you mean 'simclr'",
    "train('photos/', method='supervised')": "folder for each class",
    "train('photos/', trunk='resnet-50')": "Did you mean 'resnet50'",
    "train('photos/', epoch=3)": "Did you mean 'epochs'",
    "train('photos/', model='resnet50')": "Did you mean 'trunk'",
    "train('photos/', out='photos')": "folder of the images",
    "train('photos/', batch_size=1024)": "batch_size=1024, but photos/ holds 75 images",
    "train('photos/', **PRETRAINING | {'seed': 9})": "seed was 0, and is now 9",
    "train('photos/', trunk=Greedy(), **SMALL)": "batch_size=32 does not fit in the memory of this machine",
    "train('photos/', trunk=Greedy(True), **SMALL)": "batch_size=32 does not fit in the memory of the GPU",
    "extract_features(Greedy(), 'photos/', batch_size=9)": "batch_size=9 does not fit",
    "extract_features('runs/photos')": "missing 1 required positional argument: 'data'",
    "extract_features('runs/fotos', 'photos/')": "Did you mean 'photos'.* A model is a run",
    "extract_features('photos/', 'runs/photos')": "is a run.*model first",
    "extract_features('runs/photos', 'photos/', layers='rse4')": "Did you mean 'res4'",
    "extract_features('runs/photos', 'photos/', out='photos')": "new or empty folder",
    "extract_features('runs/photos', 'photos/', out='features', image_size=32)": "size was .*Choose another out",
    "extract_predictions('runs/photos', 'photos/')": "Train a classifier",
    "kmeans('runs/photos', 3)": "is a run.*extract_features",
    "kmeans('photos/', 3)": "extract_features",
    "kmeans('features', 500)": "k=500, but there are 72 images",
    "explore('runs/photos')": "is a run.*extract_features",
    "explore('features').rename('cluster 1', 'cats')": "numbered from 0",
    "explore('features').exclude(['photos/cmyk.jpg'])": "row numbers from 0 to 71",
    "explore('features').inspect(500)": "row numbers from 0 to 71",
}


@pytest.mark.parametrize("call", MISTAKES)
def test_a_mistake_gets_one_clear_message(call):
    with pytest.raises(Exception, match=MISTAKES[call]) as caught:
        eval(call, globals() | {name: getattr(sslnb, name) for name in dir(sslnb) if f"{name}(" in call})
    assert "\n" not in str(caught.value)


@pytest.mark.slow
def test_with_no_network_papermill_says_what_to_do(home, tmp_path):
    command = [sys.executable, "-m", "papermill", ROOT / "nbs/cluster.ipynb", "out.ipynb"]
    command += ["-p", "model", "resnet18.a1_in1k", "-p", "data", home[0] / "photos"]
    with started(command, tmp_path, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "empty")) as job:
        assert job.top.wait(120) != 0
    outputs = [output for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells for output in cell.get("outputs", [])]
    (message,) = (output.evalue for output in outputs if output.output_type == "error")
    assert "resnet18.a1_in1k are not cached" in message and "export_trunk" in message
    assert message in job.log.read_text()
