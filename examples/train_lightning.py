"""Train with Lightning, resuming from the last checkpoint if there is one.

python examples/train_lightning.py configs/pretrain.yaml --devices 2 --out runs/lightning
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tiny_model import GPT2_VOCAB_SIZE, tiny_model

import streamdata as sd
from streamdata.integrations.lightning import StreamDataModule


class LanguageModel(lightning.LightningModule):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.network = tiny_model(vocab_size)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.network(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/lightning"))
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=2, help="Rows in one forward pass of one process.")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--vocab-size", type=int, default=GPT2_VOCAB_SIZE)
    args = parser.parse_args()

    stream = sd.from_config(args.config, args.set)
    trainer = lightning.Trainer(
        devices=args.devices,
        max_epochs=1,
        accumulate_grad_batches=stream.shard(0, 1).loader(args.batch_size * args.devices).batches_per_step,
        callbacks=ModelCheckpoint(args.out, "{step}", every_n_train_steps=args.save_every, save_top_k=-1),
        logger=False,
    )
    data = StreamDataModule(stream, batch_size=args.batch_size, num_workers=1, audit=args.out / "audit")
    last = max(args.out.glob("step=*.ckpt"), key=lambda path: int(path.stem.partition("=")[2]), default=None)
    trainer.fit(LanguageModel(args.vocab_size), data, ckpt_path=last)


if __name__ == "__main__":
    main()
