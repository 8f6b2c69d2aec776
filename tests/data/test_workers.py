"""Loader workers: code from a script with no guard, and ending them without torch's private calls."""

import itertools
import multiprocessing
import sys
import textwrap

import pytest
from processes import started
from torch.utils.data import DataLoader

from sslnb.data.loading import workers
from sslnb.runtime.ranks import World

pytestmark = pytest.mark.slow

SCRIPT = """
    import dataclasses, multiprocessing, sys
    from contextlib import closing
    import pytest, torch
    from torchvision.transforms.functional import pil_to_tensor
    import sslnb
    from sslnb.data.loading.workers import load
    from sslnb.runtime.ranks import World

    multiprocessing.set_start_method(sys.argv[1], force=True)
    print("The script runs.", flush=True)

    def shrink(image):
        assert multiprocessing.parent_process() is None or __file__.endswith("unguarded.py")
        return pil_to_tensor(image.resize((16, 16))) / 255

    class Views:
        def __call__(self, image):
            return [shrink(image), shrink(image).flip(2)]

    @dataclasses.dataclass
    class Answer:
        square: int

    class Odd(Exception):
        pass

    def answer(task):
        if task % 2:
            raise Odd("an odd task")
        return Answer(task**2)

    if sys.argv[1] == "spawn":
        with closing(load(answer, [4, 5], World(), workers=1)) as answers:
            assert next(answers) == Answer(16)
            with pytest.raises(Odd, match="an odd task"):
                next(answers)
    assert sslnb.train(**{settings!r}, transform=Views(), workers=1).status == "finished"
"""


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_a_script_needs_no_guard(tiny, tmp_path, start_method):
    script = textwrap.dedent(SCRIPT).format(settings=tiny | {"steps": 2, "eval_every": 0})
    (tmp_path / "unguarded.py").write_text(script)
    with started([sys.executable, "unguarded.py", start_method], tmp_path) as job:
        job.succeeds()
    assert job.log.read_text().count("The script runs.") == 1


class PublicLoader(DataLoader):
    "A loader whose iterator has nothing but `__next__`."

    def __iter__(self):
        return map(lambda batch: batch, super().__iter__())  # noqa: C417


@pytest.mark.parametrize("loader", [DataLoader, PublicLoader])
def test_workers_end_cleanly_when_the_batches_are_closed(loader, monkeypatch):
    monkeypatch.setattr(workers, "DataLoader", loader)
    before = set(multiprocessing.active_children())
    batches = workers.load(lambda task: 6 // (2 - task), itertools.count(), World(), workers=2, start_method="fork")
    assert next(batches) == 3  # the third task, which fails, is already in flight
    processes = set(multiprocessing.active_children()) - before
    batches.close()
    assert [process.exitcode for process in processes] == [0, 0]
