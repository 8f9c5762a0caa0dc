"""A tiny model, and what a trainer does with it."""

import torch
import transformers

import streamdata as sd
from tests.helpers.data import write_shards


def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=257, **sizes))


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    usual = {"per_device_train_batch_size": 4, "use_cpu": True, "disable_tqdm": True, "logging_steps": 1}
    return kind(str(folder / "out"), **usual | {"learning_rate": 1e-2} | changes)


def trained_rows(trainer, **options):
    seen = []
    hook = trainer.model.register_forward_pre_hook(
        lambda network, _, inputs: seen.extend(inputs["input_ids"].tolist() * network.training), with_kwargs=True
    )
    trainer.train(**options)
    hook.remove()
    return seen


def mean_loss(network, documents):
    with torch.no_grad():
        sums = [
            network(d["input_ids"][None], labels=d["input_ids"][None]).loss * (len(d["input_ids"]) - 1)
            for d in documents
        ]
    return float(sum(sums)) / sum(len(document["input_ids"]) - 1 for document in documents)


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.name == "streamdata"]


def two_sources(folder):
    """Of unequal sizes and lengths, so that a mean of means would show."""
    write_shards(folder / "web", 19)
    write_shards(folder / "terms", 6, seed=1, tag="term", longest=3)
    return {name: sd.source(folder / name).tokenize("bytes") for name in ("web", "terms")}
