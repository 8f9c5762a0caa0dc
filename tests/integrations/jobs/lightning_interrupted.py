"""Run under torchrun by test_interruptions.py: three fits on two processes, each interrupted in mid-step."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

import streamdata as sd
from streamdata.integrations.lightning import StreamDataModule
from tests.integrations.fitting import Interrupted, fail, fit, slurm_variables

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
stream = sd.source(folder / "web").tokenize("bytes").pack(32).steps(4, global_batch_size=8)


def run(name, interrupt, batch=4, every=None, **settings):
    saving = ModelCheckpoint(folder / name, "{step}", save_on_exception=True, every_n_train_steps=every, save_top_k=-1)
    data, learner = StreamDataModule(stream, batch_size=2), Interrupted("training_step", batch, interrupt)
    with suppress(RuntimeError):
        fit(data, learner=learner, devices=2, accumulate_grad_batches=2, callbacks=saving, **settings)


run("both", fail, every=9)
os.environ.update(slurm_variables(folder, rank, 2))
only_the_second = lambda: rank and os.kill(os.getpid(), signal.SIGUSR1)  # noqa: E731
run("slurm", only_the_second, plugins=SLURMEnvironment(), default_root_dir=folder)
run("alone", lambda: rank and os._exit(0), batch=6, every=2)
os._exit(0)  # its group is broken
