"""Run under torchrun by test_interruptions.py: trains until the middle of its fourth step, and waits for SIGTERM."""

import json
import sys
import time
from pathlib import Path

import streamdata as sd
from tests.integrations.tiny import arguments, model, trained_rows

config, folder = sys.argv[1], Path(sys.argv[2])
settings = arguments(folder, per_device_train_batch_size=2, gradient_accumulation_steps=3, enable_jit_checkpoint=True)
trainer = sd.Trainer(model(), settings, train_dataset=sd.from_config(config))
manager = next(one.jit_manager for one in trainer.callback_handler.callbacks if hasattr(one, "jit_manager"))
batches = []


def wait_for_the_signal(*_):
    """The second rank acts on it at once and the first after the usual seconds, so they are never asked together."""
    batches.append(1)
    if settings.process_index == 1 and len(batches) == 11:
        manager.kill_wait = 0
        print("in the middle of a step", flush=True)
        while not manager.is_checkpoint_requested:
            time.sleep(0.01)


trainer.model.register_forward_pre_hook(wait_for_the_signal)
(folder / f"rank-{settings.process_index}.json").write_text(json.dumps(trained_rows(trainer)))
