"""Run under torchrun by test_trainer.py: evaluates a saved model, and trains it with the plain Trainer."""

import json
import sys
from pathlib import Path

import transformers

import streamdata as sd

folder = Path(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
arguments = transformers.TrainingArguments(
    folder / "out", use_cpu=True, per_device_eval_batch_size=3, per_device_train_batch_size=2, max_steps=3
)
documents = sd.source(folder / "web").tokenize("bytes")
trainer = sd.Trainer(model, arguments, compute_metrics=lambda found: {"rows": len(found.label_ids)})
metrics = trainer.evaluate(documents.take(25).pad(256))

seen = []
model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["input_ids"].tolist()), with_kwargs=True)
transformers.Trainer(model, arguments, train_dataset=documents.pack(32).steps(3, global_batch_size=4)).train()
(folder / f"rank-{arguments.process_index}.json").write_text(json.dumps({"metrics": metrics, "seen": seen}))
