"""The recipes for Megatron-Core and nanoGPT give their keys and dtypes, and the loss of the unshifted rows."""

import importlib
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import streamdata as sd
from tests.helpers.jobs import ROOT
from tests.helpers.training import losses_in
from tests.integrations.tiny import model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:megatron")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.fixture
def megatron_on_the_cpu(monkeypatch, tmp_path):
    """Megatron asks CUDA for the device of its buffers, and for a random state."""
    from megatron.core import parallel_state, tensor_parallel

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(type(tensor_parallel.get_cuda_rng_tracker()), "fork", lambda *_: nullcontext())
    dist.init_process_group("gloo", init_method=(tmp_path / "group").as_uri(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    with torch.compiler.set_stance("force_eager"):
        yield
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def test_megatrons_gpt_trains(documents, example, megatron_on_the_cpu, capsys):
    recipe, padded = example("train_megatron"), documents.pad(256)
    network, plain = recipe.tiny_gpt(257, 256).eval(), next(iter(padded.loader(3)))
    batch = next(recipe.megatron_batches(padded.loader(3, shift=True)))
    dtypes = dict.fromkeys(["tokens", "labels", "position_ids"], torch.int64) | {"loss_mask": torch.float32}
    assert {name: (field.dtype, field.shape) for name, field in batch.items()} == {
        name: (dtype, plain["input_ids"].shape) for name, dtype in dtypes.items()
    }
    assert set(batch["labels"][batch["loss_mask"] == 0].tolist()) == {0}
    later = torch.ones(1, 1, *batch["tokens"].shape[1:] * 2, dtype=torch.bool).triu(1)
    logits = network(plain["input_ids"], batch["position_ids"], later)
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), plain["labels"][:, 1:].flatten())
    torch.testing.assert_close(recipe.loss_of(network, batch), expected)

    recipe.train(network.train(), documents.pack(32).steps(8, global_batch_size=4), 2, torch.device("cpu"))
    losses = losses_in(capsys.readouterr().out)
    assert list(losses) == list(range(8))
    assert losses[7] < losses[0] - 1


def test_the_nanogpt_loop_trains(documents, example, tmp_path, capsys):
    recipe, config = example("train_nanogpt"), tmp_path / "run.yaml"
    config.write_text(
        "sources: {web: {path: web}}\ntransforms: [tokenize: bytes, pad: 256]\n"
        "training: {num_steps: 6, global_batch_size: 12}"
    )
    stream = sd.from_config(config)
    x, y = next(recipe.pairs(stream.loader(12, shift=True)))
    assert (x.dtype, y.dtype, y.shape, int(y.min())) == (torch.int64, torch.int64, x.shape, -1)

    recipe.main([str(config), "--vocab-size=257"])
    losses = losses_in(capsys.readouterr().out)
    assert losses[0] == pytest.approx(model()(**next(iter(stream.loader(12)))).loss.item(), abs=1e-4)
    assert losses[5] < losses[0] - 1
