"""A nanoGPT-style loop over (x, y) pairs: python examples/train_nanogpt.py configs/pretrain.yaml"""

import argparse
from collections.abc import Iterator

import torch
from tiny_model import GPT2_VOCAB_SIZE, tiny_model

import streamdata as sd

IGNORED = -1  # nanoGPT's and nanochat's ignore_index


def pairs(loader: sd.Loader) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """From `loader(shift=True)`: x and y, both int64 and of shape [rows, length]."""
    for batch in loader:
        yield batch["input_ids"], batch["labels"].clamp(min=IGNORED)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--batch-size", type=int, default=12, help="The config's global batch size.")
    parser.add_argument("--vocab-size", type=int, default=GPT2_VOCAB_SIZE)
    args = parser.parse_args(argv)

    model = tiny_model(args.vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    with sd.from_config(args.config, args.set).loader(args.batch_size, shift=True) as loader:
        for x, y in pairs(loader):
            loss = torch.nn.functional.cross_entropy(model(x).logits.flatten(0, 1), y.flatten(), ignore_index=IGNORED)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {loader.step - 1} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
