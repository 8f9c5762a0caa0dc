"""Evaluates pairs that do not divide among the ranks, and prints the loss."""

import sys
from pathlib import Path

import streamdata as sd
from tests.helpers.pairs import DPO, chat_tokenizer, trainer_of

folder, tokenizer = Path(sys.argv[1]), chat_tokenizer()
stream = sd.source(folder / "pairs.jsonl").preferences(tokenizer)
trainer = trainer_of(DPO, folder, tokenizer, stream, stream, max_steps=1, per_device_eval_batch_size=2)
loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"\nloss={loss}\n")
