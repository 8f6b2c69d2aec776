"""Callbacks that slow a run down or break it. They are named by import path, as a papermill user would name them."""

import os
import resource
import signal
import time

import sslnb


class Slow(sslnb.Callback):
    "Leaves time to interfere with a run."

    def on_step_end(self, trainer):
        time.sleep(0.1)


class SlowSaves(sslnb.Callback):
    "Holds each checkpoint between its last byte and its renaming."

    def on_checkpoint(self, trainer):
        if trainer.world.rank == 0 and os.fsync.__module__ != __name__:
            fsync = os.fsync
            os.fsync = lambda descriptor: (time.sleep(0.4), fsync(descriptor))


class At(sslnb.Callback):
    "Does something on the last rank after step 3."

    def on_step_end(self, trainer):
        if trainer.step == 3 and trainer.world.rank == trainer.world.size - 1:
            self.act(trainer)


class Raises(At):
    def act(self, trainer):
        raise KeyError("a bug on one rank")


class Hangs(At):
    def act(self, trainer):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # spares the test the agent's grace period
        time.sleep(600)


class DiesOnce(At):
    def act(self, trainer):
        if not (marker := trainer.run.path / "died").exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


class Stops(At):
    def act(self, trainer):
        trainer.request("stop")


class FillsDisk(At):
    "No file can grow past 20 kB from now on, which is room for logs and not for a checkpoint."

    def act(self, trainer):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


class Poisons(At):
    def act(self, trainer):
        next(trainer.method.parameters()).data.fill_(float("nan"))
