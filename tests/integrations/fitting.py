"""A Lightning module that remembers what it was given."""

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


def fit(data, checkpoint=None, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(accelerator="cpu", enable_checkpointing="callbacks" in settings, **quiet | settings)
    learner = Learner()
    trainer.fit(learner, data, ckpt_path=checkpoint)
    return learner
