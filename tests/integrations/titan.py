"""Lets torchtitan's own trainer run on a CPU, and on a torch older than the 2.15 that it is written for.

Import this before torchtitan. The device, the attention kernel and FSDP are replaced, and nothing that handles data.
"""

from importlib.util import find_spec
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.pipelining

if find_spec("torchtitan") is None:
    pytest.skip("torchtitan cannot be installed beside the lower bound of torch", allow_module_level=True)

for newer in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):  # imported, and not used without pipelines
    vars(torch.distributed.pipelining).setdefault(newer, None)


def _nothing(*_, **__):
    pass


def _varlen_attention(query, key, value, edges, *_, scale=None, **__):
    parts = [
        torch.nn.functional.scaled_dot_product_attention(
            *(x[a:b].transpose(0, 1).float() for x in (query, key, value)), is_causal=True, scale=scale
        )
        for a, b in pairwise(edges.tolist())
    ]
    return torch.cat(parts, dim=1).transpose(0, 1)


def train(stream, folder, *, rows, rows_per_step, steps, **loader_options):
    """Trains torchtitan's smallest Llama under torchrun, from the folder's last checkpoint if it has one."""
    from torchtitan.tools import utils

    utils.device_type = "cpu"
    utils.device_module = SimpleNamespace(
        **dict.fromkeys(["set_device", "reset_peak_memory_stats", "empty_cache", "synchronize"], _nothing),
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda _: "cpu",
        get_device_properties=lambda _: SimpleNamespace(total_memory=1),
        memory_stats=lambda _: {},
    )
    vars(torch.distributed).setdefault("set_timeout", _nothing)
    torch.compiler.set_stance("force_eager")

    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.loss import CrossEntropyLoss
    from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
    from torchtitan.config import ParallelismConfig, TrainingConfig
    from torchtitan.models.common.attention import attention
    from torchtitan.models.common.decoder import Decoder
    from torchtitan.models.llama3 import build_model_config
    from torchtitan.trainer import Trainer

    from streamdata.integrations.torchtitan import StreamDataLoader
    from tests.helpers.jobs import ROOT

    attention.varlen_attn = _varlen_attention
    Decoder._apply_fsdp = _nothing  # it needs torch 2.15, so each rank keeps a whole model of its own
    length, parallelism = 32, ParallelismConfig()
    model = build_model_config("debugmodel", seq_len=length, parallelism=parallelism)
    del model.layers[1:]
    trainer = Trainer.Config(
        model=model,
        parallelism=parallelism,
        activation_remat=None,  # it needs torch 2.15
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)])),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=rows * length,
            num_tokens_per_train_step=rows_per_step * length,
            max_context_length=length,
            steps=steps,
            disable_cuda_graphs=True,
            mixed_precision_param="float32",
        ),
        dataloader=StreamDataLoader.Config(stream=stream, loader_options=loader_options),
        checkpointer=CheckpointManager.Config(last_save_model_only=False),
        hf_assets_path=str(ROOT / "tests" / "golden" / "data" / "tokenizer"),
        dump_folder=str(folder),
    ).build()
    trainer.train()
    trainer.close()
