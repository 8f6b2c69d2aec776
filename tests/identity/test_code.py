"""The digest of a user's code, and the name of a user's network."""

import importlib
import subprocess
import sys

import pytest
import timm
import torch
from torch import nn

from sslnb.identity.code import code_digest, name_of

MINE = """
import dataclasses, enum, functools, logging
import numpy as np
import torch
import my_parts
from my_parts import shift

SCALE, MEAN, TABLE = 2, torch.tensor([0.5]), {"kinds": {"a", "b", "c"}}
UNUSED, LOG, RNG, SEEN = 10, logging.getLogger("mine"), np.random.default_rng(), []

class Mode(enum.Enum):
    SOFT = 11

@dataclasses.dataclass
class Options:
    sizes: list = dataclasses.field(default_factory=lambda: [12])

@functools.cache
def width(): return 13

class Base(torch.nn.Module):
    _margin = 14
    @property
    def depth(self): return 15

class Mine(Base):
    @torch.no_grad()
    def forward(self, x, power=16):
        from my_late import late
        SEEN.append(RNG.random())
        LOG.debug("%s", (TABLE, Mode.SOFT, Options(), width()))
        return [my_parts.blur(shift(late(x))) * SCALE - MEAN for _ in range(17)]
"""
PARTS = "def shift(x): return x + 18\ndef blur(x): return x / 19\ndef other(x): return 20\n"
FILES = {"my_method": MINE, "my_parts": PARTS, "my_late": "def late(x): return x - 21\n"}


@pytest.fixture
def edit(tmp_path, monkeypatch):
    "Writes the user's files with one replacement, and imports them afresh."
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(old="", new="", load=True):
        for name, text in FILES.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            if load:
                sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("my_method")

    yield edit
    for name in FILES:
        sys.modules.pop(name, None)


def test_every_edit_that_matters_changes_the_digest(edit):
    first = code_digest(edit().Mine)
    edits = [(str(number), "99") for number in (*range(11, 20), 21)]
    for old, new in [*edits, ("= 2,", "= 3,"), ("0.5", "0.6"), ('"c"', '"d"'), ("- MEAN", "+ MEAN")]:
        assert code_digest(edit(old, new).Mine) != first, old


def test_no_other_edit_does(edit):
    first = code_digest(edit().Mine)
    comment = ("        from my_late", '        "Why."\n\n        # how\n        from my_late')
    for old, new in [comment, ("(self, x,", "(\n  self, x: int,"), ("10", "99"), ("20", "99"), ("0.5", ".50")]:
        assert code_digest(edit(old, new).Mine) == first, old


def test_it_is_the_same_in_every_form_after_use_and_in_another_process(edit, tmp_path):
    mine = edit().Mine
    first = code_digest(mine)
    mine()(torch.ones(1))
    assert {code_digest(form) for form in (mine, mine(), "my_method:Mine", [None, nn.Sequential(mine())])} == {first}
    program = "from sslnb.identity.code import code_digest; print(code_digest('my_method:Mine'))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).strip() == first


def test_it_describes_the_code_that_is_loaded(edit):
    first = code_digest(edit().Mine)
    module = edit("17", "99", load=False)
    assert code_digest(module.Mine) == first
    assert code_digest(importlib.reload(module).Mine) != first
    unseen = edit("17", "98").Mine  # edited again before anything has read its source
    edit("17", "97", load=False)
    assert code_digest(unseen) != code_digest(importlib.reload(sys.modules["my_method"]).Mine)


def test_libraries_have_no_digest():
    assert code_digest([timm.create_model("test_vit"), torch.relu, "sslnb.methods.swav:SwAV", "res4:avg", 3]) is None


def test_a_networks_name_follows_its_settings_and_not_how_it_prints(monkeypatch):
    two, four = (timm.create_model("test_vit", num_heads=heads) for heads in (2, 4))
    name = name_of(two)
    assert repr(two) == repr(four) and name != name_of(four)
    monkeypatch.setattr(nn.Linear, "extra_repr", lambda self: "as a later torch prints it")
    two(torch.zeros(1, 3, 160, 160))
    assert name_of(two.eval()) == name_of(timm.create_model("test_vit", num_heads=2)) == name


def test_lazy_layers_and_objects_that_hold_themselves_have_names():
    assert name_of(nn.LazyConv2d(4, 3)) != name_of(nn.LazyConv2d(8, 3))
    members = {"__module__": "numpy", "__call__": print, "__repr__": lambda self: "A library's pipeline"}
    first, second = (type("Pipeline", (), members)() for _ in range(2))
    first.parent, first.step = first, lambda x: x + 1
    second.parent, second.step = second, lambda x: x + 2
    assert name_of(first) != name_of(second) and code_digest(first) != code_digest(second)


def test_a_setting_counts_in_a_dict_that_the_code_also_fills():
    def scaled(x):
        config.setdefault("dim", 8)
        return x * config["scale"]

    config = {"scale": 1}
    before = code_digest(scaled)
    scaled(1)
    assert code_digest(scaled) == before
    config["scale"] = -5
    assert code_digest(scaled) != before
