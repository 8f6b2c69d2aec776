"""A machine whose driver is too old for the wheel: torch counts its GPU, and cannot start CUDA on it."""

import numpy as np
import pytest
import torch

import sslnb
from sslnb.runtime.device import count_gpus

ANALYSES = {
    "knn": lambda x, **on: sslnb.knn(x[0], x[1], **on),
    "linear_probe": lambda x, **on: sslnb.linear_probe(x[0], x[1], **on),
    "low_shot": lambda x, **on: sslnb.low_shot(x[0], x[1], **on),
    "retrieval": lambda x, **on: sslnb.retrieval(x[0], x[1], **on),
    "rankme": lambda x, **on: sslnb.rankme(x[0], **on),
    "kmeans": lambda x, **on: sslnb.kmeans(x[0], 2, **on),
    "assign_clusters": lambda x, **on: sslnb.assign_clusters(sslnb.kmeans(x[0], 2, device="cpu"), x[1], **on),
    "find_outliers": lambda x, **on: sslnb.find_outliers(x[0], **on),
    "find_wrong_labels": lambda x, **on: sslnb.find_wrong_labels(x[0], **on),
    "find_duplicates": lambda x, **on: sslnb.find_duplicates(x[0], **on),
    "find_leaks": lambda x, **on: sslnb.find_leaks(x[0], x[1], **on),
}


@pytest.fixture
def refusal(monkeypatch):
    "Gives the machine such a driver, and returns the one message."
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match=r"driver is too old.*device='cpu'") as caught:
        count_gpus()
    return str(caught.value)


def assert_refused(call, refusal):
    for device in ({}, {"device": "cuda"}):
        with pytest.raises(RuntimeError) as caught:
            call(**device)
        assert str(caught.value) == refusal


def test_training_and_extraction_refuse_it_alike_and_run_on_the_cpu(tiny, refusal, capsys):
    del tiny["device"]
    assert_refused(lambda **on: sslnb.train(**tiny, **on), refusal)
    assert_refused(lambda **on: sslnb.launch(print, gpus=2, **on), refusal)
    assert capsys.readouterr().out == ""
    for method, extractors in {
        "supervised": [sslnb.extract_features, sslnb.extract_predictions],
        "swav": [sslnb.extract_clusters],
    }.items():
        run = sslnb.train(**tiny | {"steps": 1, "method": method, "out": tiny["out"] + method}, device="cpu")
        for extract in extractors:
            assert_refused(lambda **on: extract(run, tiny["data"], **on), refusal)  # noqa: B023
            assert len(extract(run, tiny["data"], limit=5, device="cpu").paths) == 5


@pytest.mark.parametrize("name", ANALYSES)
def test_analyses_refuse_it_alike_and_run_on_the_cpu(name, refusal, shapes, monkeypatch):
    random, paths = np.random.default_rng(0), [str(path) for path in sorted(shapes.rglob("*.png"))]
    sets = [
        sslnb.Features.from_arrays(random.normal(size=(48, 4)).astype("float32"), np.arange(48) % 2, paths[start::2])
        for start in (0, 1)
    ]
    assert_refused(lambda **on: ANALYSES[name](sets, **on), refusal)
    found = ANALYSES[name](sets, device="cpu")
    monkeypatch.undo()
    assert repr(found) == repr(ANALYSES[name](sets, device="cpu"))
