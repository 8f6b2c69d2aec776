"""Starting real processes from tests, and finding all that they started."""

import os
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
import yaml

import sslnb

ROOT = Path(__file__).parent.parent


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return found


def step_of(out):
    return sslnb.Run(out).read("status").get("step", 0) if Path(out, "run.json").exists() else 0


def papermill(settings, folder, name="out"):
    "The command that runs train.ipynb with `settings`."
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(settings))
    notebooks = [ROOT / "nbs/train.ipynb", folder / f"{name}.ipynb"]
    return [sys.executable, "-m", "papermill", *notebooks, "-f", folder / f"{name}.yaml"]


def python(code):
    "The command that runs `code`."
    return [sys.executable, "-c", textwrap.dedent(code)]


def script(settings):
    "The command that calls `train` with `settings`."
    return python(f"import sslnb; sslnb.train(**{settings!r})")


class Family:
    "A process and its descendants, known by a mark in their environment even after they are orphaned."

    def __init__(self, command, cwd, **environment):
        self.mark, self.log = uuid.uuid4().hex, Path(cwd) / f"{uuid.uuid4().hex}.log"
        test_file = ROOT / os.environ.get("PYTEST_CURRENT_TEST", "tests/conftest.py").partition("::")[0]
        paths = os.pathsep.join([str(ROOT / "tests"), str(test_file.parent), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"SSLNB_TEST_MARK": self.mark, "PYTHONPATH": paths} | environment
        with self.log.open("wb") as log:
            self.top = subprocess.Popen(command, cwd=cwd, env=environment, stdout=log, stderr=log)

    def members(self, containing=""):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("SSLNB_TEST_MARK") == self.mark and containing in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def succeeds(self):
        assert self.top.wait(300) == 0, self.log.read_text()[-3000:]


@contextmanager
def started(command, cwd, **environment):
    family = Family(command, cwd, **environment)
    try:
        yield family
    finally:
        for process in family.members():
            with suppress(psutil.Error):
                process.kill()
        family.top.wait()


def machine(name, clock_ahead_s=0, expiry_s=30):
    "The environment in which a process and its children seem to be on another machine. See machine_site/."
    paths = [str(ROOT / "tests/machine_site"), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(paths), "SSLNB_TEST_MACHINE": f"{name} {clock_ahead_s} {expiry_s}"}


def assert_same_run(found, expected, tolerance=0.0):
    "The same weights, and each step once in the metrics."
    found, expected = sslnb.Run(found), sslnb.Run(expected)
    assert found.status == expected.status == "finished"
    torch.testing.assert_close(
        found.checkpoint()["model"], expected.checkpoint()["model"], rtol=tolerance, atol=tolerance
    )
    assert [row["step"] for row in found.metrics] == [row["step"] for row in expected.metrics]
