"""Opening someone's run or trunk file runs no code that it names, and an export replaces nobody's file."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import sslnb
from sslnb.api.explore import FeatureAnalyses
from sslnb.api.jobs import EvaluateJob
from sslnb.identity import code
from sslnb.models.build import build_trunk
from sslnb.models.weights import read_weights, write_weights

X = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
THEIRS = """
import torch, sslnb
def halve(x): return x / 2
class Net(torch.nn.Conv2d):
    def __init__(self): super().__init__(3, 4, 3)
class M(sslnb.Method):
    squash: object = None
    layer: str = "flatten"
    def build(self): self.head = torch.nn.Linear(self.trunk.dim, 2)
    def loss(self, outputs, batch): return self.squash(outputs[0] - outputs[1]).square().mean()
"""
REFUSED = "names the code {}.*as in .*trust=True"


def forget():
    "Leave this process as a new one would be."
    code._given.clear()
    sys.modules.pop("their_notes", None)


@pytest.fixture(scope="module")
def made(shapes, tmp_path_factory):
    "Two runs of a method in someone's module: `method`, of the built-in trunk, and `both`, of their own."
    folder = tmp_path_factory.mktemp("theirs")
    (folder / "their_notes.py").write_text(THEIRS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        args = {"squash": code.resolve("their_notes:halve"), "layer": "flatten:max"}
        settings = {"method": "their_notes:M", "method_args": args, "image_size": 16, "batch_size": 8, "steps": 1}
        settings |= {"eval_every": 0, "device": "cpu", "precision": "fp32", "workers": 0}
        sslnb.train(shapes, out=folder / "method", trunk="convnet", **settings)
        run = sslnb.train(shapes, out=folder / "both", trunk="their_notes:Net", **settings)
        expected = sslnb.load_model(run).trunk(X)  # it opens as it is in the process that trained it
        sslnb.export_trunk(run, folder / "trunk.pt")
        yield folder, expected
    forget()


@pytest.fixture
def theirs(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made[0], tmp_path / "copy"))
    forget()
    return made[1]


@pytest.mark.parametrize(
    "use",
    [
        lambda data: sslnb.load_trunk("both"),
        lambda data: sslnb.load_trunk("both", weights=None),
        lambda data: sslnb.load_trunk("trunk.pt"),
        lambda data: sslnb.load_model("method"),
        lambda data: sslnb.export_trunk("both", "new.pt"),
        lambda data: sslnb.extract_features("both", data),
        lambda data: sslnb.extract_features("method", data, layers="heads"),
        lambda data: sslnb.train(data, weights="both", out="new", steps=1),
        lambda data: sslnb.show_views("method"),
        lambda data: sslnb.show_patches("both", data),
    ],
)
def test_nothing_is_imported_unasked(theirs, shapes, use):
    with pytest.raises(ValueError, match=REFUSED.format("their_notes:")):
        use(shapes)
    assert "their_notes" not in sys.modules


def test_the_trunk_of_their_method_needs_no_trust(theirs, shapes):
    assert sslnb.load_trunk("method").dim == sslnb.extract_features("method", shapes, limit=4).array.shape[1]
    assert "their_notes" not in sys.modules


def test_the_evaluation_job_imports_no_method_to_choose_its_measures(theirs, shapes):
    job = EvaluateJob.checked({"model": "method", "data": str(shapes)})
    assert "knn" in job.choose_measures(*job.open_data()) and "their_notes" not in sys.modules


def test_a_search_by_image_does_not_import_the_model_that_features_name(theirs, shapes):
    sslnb.extract_features("their_notes:Net", shapes, out="features", limit=4, image_size=16)
    forget()
    features = sslnb.Features("features")
    pictures = features.pictures()
    with pytest.raises(ValueError, match=r"their_notes:Net.*Give explore model="):
        FeatureAnalyses(features, None, None, {}).embed(pictures.read(0, 64), pictures)
    assert "their_notes" not in sys.modules


def test_trust_opens_it_for_that_call(theirs):
    assert_close(sslnb.load_trunk("trunk.pt", trust=True)(X), theirs)
    model = sslnb.load_model("both", trust=True)
    assert_close(model.trunk(X), theirs)
    assert (model.squash(4), model.layer) == (2, "flatten:max")
    with pytest.raises(ValueError, match="trust=True"):
        sslnb.load_trunk("trunk.pt")
    assert build_trunk("their_notes:Net", weights=read_weights("both", trust=True)).dim == 4


def test_passing_the_code_opens_it(theirs):
    from their_notes import M, Net, halve

    with pytest.raises(ValueError, match=REFUSED.format("their_notes:halve")):
        sslnb.load_model("both", method=M, trunk=Net)
    assert_close(sslnb.load_model("both", method=M, trunk=Net, method_args={"squash": halve}).trunk(X), theirs)
    forget()
    export, scope = sslnb.export_trunk(sslnb.load_trunk("their_notes:Net", weights="both"), "new.pt"), {}
    forget()
    exec(export.code, scope)
    assert_close(scope["model"](X), theirs)


@pytest.mark.parametrize("given", [{"trunk": "their_notes:Net"}, {"trust": True}])
def test_training_starts_from_it_once_it_is_named_or_trusted(theirs, shapes, given):
    small = {"steps": 1, "batch_size": 8, "eval_every": 0, "device": "cpu", "preset": "quick"}
    assert sslnb.load_trunk(sslnb.train(shapes, weights="both", out="new", **small, **given)).dim == 4


@pytest.mark.parametrize("name", ["os:getpid", "sslnb.files:cache_folder", "__main__:main#0", "hf_hub:theirs"])
def test_no_name_is_harmless(theirs, name):
    write_weights(Path("bad.pt"), {}, build_trunk("convnet").spec | {"trunk": name})
    record = json.loads(Path("method/run.json").read_text())
    record["settings"]["method"] = name
    Path("method/run.json").write_text(json.dumps(record))
    for use in (lambda: sslnb.load_trunk("bad.pt"), lambda: sslnb.load_model("method")):
        with pytest.raises(ValueError, match=REFUSED.format(name.partition("#")[0])):
            use()


def test_timm_reads_nothing_that_a_file_names(tmp_path):
    trunk, path = build_trunk("test_resnet", image_size=16).eval(), tmp_path / "theirs.pt"

    def stored(**changes):
        write_weights(path, trunk.net.state_dict(), trunk.spec | changes)
        return path

    absent = str(tmp_path / "absent.pth")
    loading = stored(args={"checkpoint_path": absent, "pretrained": True, "pretrained_cfg_overlay": {"file": absent}})
    for loaded in (sslnb.load_trunk(loading), sslnb.load_trunk("test_resnet", weights=loading)):
        assert_close(loaded(X), trunk(X))
        assert "absent" not in sslnb.export_trunk(loaded, tmp_path / "again.pt").code
    with pytest.raises(ValueError, match="There is no trunk"):
        sslnb.load_trunk(stored(trunk=f"local-dir:{tmp_path}"))
    for printed_as_code in ({"args": {"x=print(),y": None}}, {"stem_padding": "print()"}):
        with pytest.raises(ValueError, match="damaged"):
            sslnb.export_trunk(stored(**printed_as_code), tmp_path / "again.pt")


@pytest.mark.parametrize("name", ["trunk.pt", "trunk.safetensors"])
def test_an_export_replaces_only_an_export(tmp_path, name):
    first, second = (sslnb.load_trunk("convnet", None, seed=seed) for seed in (0, 1))
    path = tmp_path / name
    for write in (lambda: path.write_text("my notes"), lambda: torch.save(first.net.state_dict(), path)):
        write()
        content = path.read_bytes()
        with pytest.raises(FileExistsError, match="overwrite=True"):
            sslnb.export_trunk(first, path)
        assert path.read_bytes() == content
    sslnb.export_trunk(first, path, overwrite=True)
    assert_close(sslnb.load_trunk(sslnb.export_trunk(second, path))(X), second(X))
