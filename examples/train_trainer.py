"""Train with streamdata.Trainer, resuming from the last checkpoint if there is one.

torchrun --nproc-per-node 2 examples/train_trainer.py configs/pretrain.yaml --out runs/trainer
"""

import argparse
from pathlib import Path

import torch
from tiny_model import GPT2_VOCAB_SIZE, tiny_model
from transformers import TrainingArguments

import streamdata as sd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/trainer"))
    parser.add_argument("--batch-size", type=int, default=2, help="Rows in one forward pass of one rank.")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--vocab-size", type=int, default=GPT2_VOCAB_SIZE)
    args = parser.parse_args()

    stream = sd.from_config(args.config, args.set)
    settings = TrainingArguments(
        args.out,
        per_device_train_batch_size=args.batch_size,
        learning_rate=1e-2,
        logging_steps=1,
        save_steps=args.save_every,
        dataloader_num_workers=1,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    rows_at_once = settings.train_batch_size * settings.world_size
    settings.gradient_accumulation_steps = stream.shard(0, 1).loader(rows_at_once).batches_per_step
    trainer = sd.Trainer(
        tiny_model(args.vocab_size), settings, train_dataset=stream, loader_options={"audit": args.out / "audit"}
    )
    # A checkpoint is whole once it has trainer_state.json, which is written last.
    saved = [path.parent for path in args.out.glob("checkpoint-*/trainer_state.json")]
    trainer.train(max(map(str, saved), key=lambda path: int(path.rpartition("-")[2]), default=None))


if __name__ == "__main__":
    main()
