"""Preference pairs, and TRL's own trainer on a tiny model."""

import copy

import torch
import transformers
import trl

import streamdata as sd
from tests.helpers.data import sentences
from tests.tokenization.chat_styles import STYLES
from tests.tokenization.chatting import assistant, user
from tests.tokenization.helpers import byte_level, wrapped


class DPO(sd.TrainerMixin, trl.DPOTrainer):
    pass


def chat_tokenizer():
    special = ["<|im_start|>", "<|im_end|>", "<pad>"]
    return wrapped(byte_level(), bos="<s>", special=special, chat_template=STYLES["qwen3"].plain, pad_token="<pad>")


def pairs(count, tag="q"):
    texts = zip(*(sentences(count, seed, 8, name) for seed, name in enumerate([tag, "good", "bad"])), strict=True)
    return [{"prompt": [user(q)], "chosen": [assistant(a)], "rejected": [assistant(b)]} for q, a, b in texts]


def trainer_of(kind, folder, tokenizer, train, evaluation=None, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes)
    model, reference = (transformers.LlamaForCausalLM(copy.deepcopy(config)) for _ in range(2))
    usual = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "gradient_checkpointing": False, "max_length": None}
    usual |= {"per_device_train_batch_size": 2, "learning_rate": 1e-2, "logging_steps": 1, "save_strategy": "no"}
    arguments = trl.DPOConfig(str(folder / "out"), **usual | changes)
    return kind(model, reference, arguments, train_dataset=train, eval_dataset=evaluation, processing_class=tokenizer)
