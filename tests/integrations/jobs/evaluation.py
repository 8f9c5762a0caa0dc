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

mix = sd.interleave({name: sd.source(folder / "mix" / name) for name in ("web", "terms")}).tokenize("bytes").pad(256)
still = transformers.TrainingArguments(
    folder / "still", use_cpu=True, per_device_train_batch_size=2, learning_rate=0, logging_strategy="epoch"
)
stream = mix.epochs(1, global_batch_size=4, lanes=3, tail="pad")
trainer = sd.Trainer(model, still, train_dataset=stream, eval_dataset=mix, loss_by_source=True)
trainer.train()
by_source = trainer.state.log_history[0] | trainer.evaluate()
relayed = [made.loader._options.relay for made in (trainer.get_train_dataloader(), trainer.get_eval_dataloader())]

seen = []
model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["input_ids"].tolist()), with_kwargs=True)
transformers.Trainer(model, arguments, train_dataset=documents.pack(32).steps(3, global_batch_size=4)).train()
(folder / f"rank-{arguments.process_index}.json").write_text(
    json.dumps({"metrics": metrics, "by_source": by_source, "relayed": relayed, "seen": seen})
)
