"""Train Megatron-Core's GPT on GPUs. `megatron_batches` is also what `--dataloader-type external` takes.

torchrun --nproc-per-node 2 examples/train_megatron.py configs/pretrain.yaml
"""

import argparse
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

import streamdata as sd

Batch = dict[str, torch.Tensor]


def megatron_batches(loader: sd.Loader) -> Iterator[Batch]:
    """From `loader(shift=True)`: the keys and dtypes of Megatron's own GPTDataset."""
    for batch in loader:
        tokens, labels = batch["input_ids"], batch["labels"]
        yield {
            "tokens": tokens,
            "labels": labels.clamp(min=0),  # Megatron looks up every label, and masks the loss afterwards
            "loss_mask": (labels >= 0).float(),
            "position_ids": batch.get("position_ids", torch.arange(tokens.shape[1]).repeat(len(tokens), 1)),
        }


def tiny_gpt(vocab_size: int, length: int) -> GPTModel:
    config = TransformerConfig(num_layers=2, hidden_size=32, num_attention_heads=2, use_cpu_initialization=True)
    return GPTModel(config, get_gpt_layer_local_spec(), vocab_size, max_sequence_length=length)


def loss_of(model: GPTModel, batch: Batch) -> torch.Tensor:
    length = batch["tokens"].shape[1]
    hidden = torch.ones(1, 1, length, length, dtype=torch.bool, device=batch["tokens"].device).triu(1)
    losses = model(batch["tokens"], batch["position_ids"], hidden, labels=batch["labels"])
    return (losses * batch["loss_mask"]).sum() / batch["loss_mask"].sum()


def train(model: GPTModel, stream: sd.Stream, batch_size: int, device: torch.device) -> None:
    group = parallel_state.get_data_parallel_group()  # tensor and pipeline peers get the same batches
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    with stream.loader(batch_size, group=group, shift=True) as loader:
        batches = megatron_batches(loader)
        for step in range(len(loader) // (accumulation := loader.batches_per_step)):
            total = torch.zeros((), device=device)
            for _ in range(accumulation):
                loss = loss_of(model, {name: field.to(device) for name, field in next(batches).items()}) / accumulation
                loss.backward()
                total += loss.detach()
            for summand in (total, *(weights.grad for weights in model.parameters())):
                dist.all_reduce(summand.div_(group.size()), group=group)
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                print(f"step {step} loss {total.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--batch-size", type=int, default=2, help="Rows in one forward pass of one rank.")
    parser.add_argument("--vocab-size", type=int, default=50257)
    parser.add_argument("--length", type=int, default=128, help="Tokens in a row of the config.")
    args = parser.parse_args()

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    model = tiny_gpt(args.vocab_size, args.length).to(device)
    train(model, sd.from_config(args.config, args.set), args.batch_size, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
