"""Run under torchrun by test_trainer_epochs.py: fine-tunes for three epochs, and notes which chats the model got."""

import json
import re
import signal
import sys
from pathlib import Path

import transformers

import streamdata as sd

folder, last_step = Path(sys.argv[1]), int(sys.argv[2])
tokenizer = transformers.AutoTokenizer.from_pretrained(Path(__file__).parents[2] / "golden" / "data" / "tokenizer")
chats = sd.source(folder / "chats.jsonl").shuffle().chat(tokenizer, template="gemma")
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
arguments = transformers.TrainingArguments(
    folder / "out", use_cpu=True, per_device_train_batch_size=1, eval_strategy="epoch", save_steps=11, disable_tqdm=True
)
arguments.gradient_accumulation_steps = 6 // arguments.world_size
trainer = sd.Trainer(
    model,
    arguments,
    train_dataset=chats.pad(256).epochs(3, global_batch_size=6, tail="pad"),
    eval_dataset=chats.take(4).pad(256),
)


def note(_, __, inputs):
    if not model.training:
        return
    if trainer.state.global_step == last_step:
        print("waiting to be killed", flush=True)
        signal.pause()
    found = list(map(int, re.findall(r"chat (\d+)\?", tokenizer.decode(inputs["input_ids"][0]))))
    with (folder / f"seen-{arguments.process_index}-of-{arguments.world_size}.jsonl").open("a") as notes:
        print(json.dumps({"step": trainer.state.global_step, "chats": found}), file=notes)


model.register_forward_pre_hook(note, with_kwargs=True)
trainer.train(resume_from_checkpoint=last_step < 0 or None)
trainer.save_state()
