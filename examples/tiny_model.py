"""The model that the pretraining examples share: small enough to train on a CPU."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

GPT2_VOCAB_SIZE = 50257


def tiny_model(vocab_size: int = GPT2_VOCAB_SIZE, width: int = 32) -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    return LlamaForCausalLM(config)
