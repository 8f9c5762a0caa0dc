"""A Lightning module that remembers what it was given."""

import functools
import os

import lightning
import torch

from tests.integrations.tiny import model


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.trained, self.validated, self.planned_steps = model(), [], [], None

    def training_step(self, batch):
        self.trained += batch["input_ids"].tolist()
        return self.network(**batch).loss

    def validation_step(self, batch):
        self.validated += batch["input_ids"].tolist()

    def configure_optimizers(self):
        self.planned_steps = self.trainer.estimated_stepping_batches  # which can cost a loader its restored state
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


class Interrupted(Learner):
    """Calls `interrupt` once, in the named hook of the batch with this number."""

    def __init__(self, hook, batch, interrupt):
        super().__init__()
        usual = getattr(self, hook)

        @functools.wraps(usual)
        def interrupting(*arguments, **keywords):
            if self.trainer.fit_loop.epoch_loop.batch_idx == batch:
                interrupt()
            return usual(*arguments, **keywords)

        setattr(self, hook, interrupting)


def fail():
    raise RuntimeError("out of luck")


def slurm_variables(folder, rank=0, world_size=1):
    """Those of a job under SLURM, whose `scontrol` only leaves a note."""
    script = folder / f"bin-{rank}" / "scontrol"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\necho "$@" >> "{folder}/requeued"\n')
    script.chmod(0o755)
    numbers = {
        "JOB_ID": 7,
        "NTASKS": world_size,
        "NTASKS_PER_NODE": world_size,
        "PROCID": rank,
        "LOCALID": rank,
        "NODEID": 0,
    }
    variables = {f"SLURM_{name}": str(number) for name, number in numbers.items()}
    return variables | {"PATH": f"{script.parent}{os.pathsep}{os.environ['PATH']}"}


def fit(data, checkpoint=None, learner=None, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(accelerator="cpu", enable_checkpointing="callbacks" in settings, **quiet | settings)
    learner = learner or Learner()
    trainer.fit(learner, data, ckpt_path=checkpoint)
    return learner
