"""Train a tiny model through a plain DataLoader: python examples/train.py configs/pretrain.yaml"""

import argparse

import torch
from tiny_model import GPT2_VOCAB_SIZE, tiny_model
from torch.utils.data import DataLoader

import streamdata as sd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--batch-size", type=int, default=12)
    parser.add_argument("--vocab-size", type=int, default=GPT2_VOCAB_SIZE)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = tiny_model(args.vocab_size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    stream = sd.from_config(args.config, args.set)

    for step, batch in enumerate(DataLoader(stream, batch_size=args.batch_size, num_workers=1)):
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
