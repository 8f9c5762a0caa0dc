"""Makes the ranks of a Trainer save at the same step when a SIGTERM reaches them at different moments, or only one."""

from typing import Any

import torch
from transformers.trainer_jit_checkpoint import JITCheckpointCallback


class AgreedJITCheckpoint(JITCheckpointCallback):
    """In place of the callback behind `enable_jit_checkpoint`. It saves between steps, where the random state fits."""

    def __init__(self, usual: JITCheckpointCallback) -> None:
        self.trainer, self.jit_manager, self._saved = usual.trainer, usual.jit_manager, False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved = False

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The step is all but done, and is saved at its end."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        manager: Any = self.jit_manager
        requested = torch.tensor([int(manager.is_checkpoint_requested)], device=args.device)
        if not self._saved and manager.trainer.accelerator.gather(requested).any():
            manager.execute_jit_checkpoint()
            self._saved = True
        if self._saved:
            control.should_save, control.should_training_stop = False, True

    on_step_begin = on_epoch_end = on_step_end


def agree_on_jit_checkpoints(callbacks: list[Any]) -> None:
    callbacks[:] = [AgreedJITCheckpoint(one) if type(one) is JITCheckpointCallback else one for one in callbacks]
