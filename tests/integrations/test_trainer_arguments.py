"""The Trainer's and TRL's arguments are honoured, or said to be replaced, and isolated documents stay apart."""

import multiprocessing
from itertools import pairwise

import pytest
import torch
import transformers
import trl
from transformers.modeling_flash_attention_utils import _is_packed_sequence

import streamdata as sd
from tests.integrations.tiny import arguments, mean_loss, model, trained_rows, warnings_in
from tests.support.data import rows_of, write_jsonl


class SFT(sd.TrainerMixin, trl.SFTTrainer):
    pass


def sft_arguments(folder, **changes):
    return arguments(folder, trl.SFTConfig, bf16=False, save_strategy="no", **changes)


def flash_on_the_cpu(module, query, key, value, attention_mask, position_ids, cu_seq_lens_q=None, **_):
    """Like the kernels, it takes no mask of documents, and knows of their edges only what transformers would tell."""
    length = query.shape[2]
    edges = [0, length] if cu_seq_lens_q is None else cu_seq_lens_q.tolist()
    if cu_seq_lens_q is None and _is_packed_sequence(position_ids, len(query)):
        edges = [*(position_ids[0] == 0).nonzero().flatten().tolist(), length]
    attend = torch.nn.functional.scaled_dot_product_attention
    parts = [attend(*(x[:, :, a:b] for x in (query, key, value)), is_causal=True) for a, b in pairwise(edges)]
    return torch.cat(parts, dim=2).transpose(1, 2), None


def sharp_model(attention="sdpa"):
    """Its weights are large enough for a glance at another document to show in the loss."""
    transformers.AttentionInterface.register("flash_on_the_cpu", flash_on_the_cpu)
    network = model()
    for weights in network.parameters():
        torch.nn.init.normal_(weights, std=0.5)
    network.config._attn_implementation = attention
    return network


@torch.no_grad()
def loss_apart(stream):
    """Each document goes through the model alone."""
    network, losses = sharp_model(), []
    for row in stream:
        pieces = row["input_ids"].tensor_split((row["position_ids"] == 0).nonzero().flatten()[1:])
        logits = torch.cat([network(piece[None]).logits[0] for piece in pieces])
        each = torch.nn.functional.cross_entropy(logits[:-1], row["labels"][1:], reduction="none")
        losses.append(each[row["labels"][1:] != -100])
    return torch.cat(losses).mean().item()


@pytest.fixture
def isolated(documents):
    return documents.take(12).pack(512, strategy="best_fit", isolate=True)


@pytest.mark.parametrize(("attention", "changes"), [("flash_on_the_cpu", {}), ("sdpa", {"use_cache": True})])
def test_isolated_documents_do_not_see_each_other(isolated, tmp_path, attention, changes):
    apart, rows = loss_apart(isolated), len(list(isolated))
    unhelped = sharp_model(attention)(**next(iter(isolated.loader(rows))), use_cache=True).loss
    assert rows > 1
    assert unhelped.item() != pytest.approx(apart, rel=1e-3)

    settings = arguments(tmp_path, max_steps=1, per_device_train_batch_size=rows, save_strategy="no", **changes)
    trainer = sd.Trainer(sharp_model(attention), settings, train_dataset=isolated)
    assert trainer.evaluate(isolated)["eval_loss"] == pytest.approx(apart, rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(apart, rel=1e-5)


def test_a_batch_that_flash_attention_would_mix_is_refused(isolated, tmp_path):
    def loss(batch_size, *collator):
        settings = arguments(tmp_path, per_device_eval_batch_size=batch_size)
        return sd.Trainer(sharp_model("flash_on_the_cpu"), settings, *collator).evaluate(isolated)["eval_loss"]

    with pytest.raises(sd.ConfigError, match=r"Remove the data_collator .* or use a batch size of 1"):
        loss(2, transformers.default_data_collator)
    apart = loss_apart(isolated)
    assert [loss(2), loss(1, transformers.default_data_collator)] == pytest.approx([apart, apart], rel=1e-5)


def test_the_dataloader_arguments_reach_the_loader(documents, tmp_path, caplog):
    stream = documents.take(10).pad(256)
    wishes = {"num_workers": 1, "prefetch_factor": 5, "multiprocessing_context": "fork", "drop_last": True}
    if not hasattr(transformers.TrainingArguments, "dataloader_multiprocessing_context"):
        del wishes["multiprocessing_context"]
    settings = arguments(tmp_path, max_steps=3, **{f"dataloader_{name}": value for name, value in wishes.items()})
    trainer = sd.Trainer(model(), settings, train_dataset=stream)
    for batches in (trainer.get_train_dataloader(), trainer.get_eval_dataloader(stream)):
        assert batches.loader._options.model_dump(include=set(wishes)) == wishes
    assert len(trained_rows(trainer)) == 12  # two full batches, and the first of the next epoch
    assert not multiprocessing.active_children()

    if hasattr(transformers.TrainingArguments, "dataloader_in_order"):
        sd.Trainer(model(), arguments(tmp_path, max_steps=3, dataloader_in_order=False), train_dataset=stream)
        assert "dataloader_in_order" in warnings_in(caplog)[-1]


@pytest.mark.parametrize(
    "option", [{}, {"max_length": 8}, {"packing": True}, {"assistant_only_loss": True}, {"padding_free": True}]
)
def test_an_option_of_trl_that_the_stream_replaces_is_named(documents, tmp_path, gpt2, caplog, option):
    stream = documents.pack(32).steps(1, global_batch_size=4)
    trainer = SFT(model(), sft_arguments(tmp_path, **option), train_dataset=stream, processing_class=gpt2)
    assert trained_rows(trainer) == rows_of(stream)
    assert [said.split()[0] for said in warnings_in(caplog)] == [f"{name}={value}" for name, value in option.items()]


def test_padding_free_of_trl_flattens_rows_that_allow_it(documents, tmp_path, gpt2, caplog):
    stream = documents.pad(256).steps(1, global_batch_size=4, lanes=1)
    trainer = SFT(model(), sft_arguments(tmp_path, padding_free=True), train_dataset=stream, processing_class=gpt2)
    assert trained_rows(trainer) == [[token for row in rows_of(documents)[:4] for token in row]]
    assert not warnings_in(caplog)


def test_what_is_missing_is_named(documents, tmp_path, gpt2):
    def train(stream, **keywords):
        settings = sft_arguments(tmp_path, max_steps=1)
        return SFT(model(), settings, train_dataset=stream, processing_class=gpt2, **keywords).train().global_step

    def to_ids(records):
        ids = torch.tensor([list(record["text"].encode()[:6]) for record in records])
        return {"input_ids": ids, "labels": ids}

    records = sd.source(tmp_path / "web")
    with pytest.raises(sd.ConfigError, match="needs 'input_ids' in each batch, and the stream's have id, text"):
        train(records)
    with pytest.raises(sd.ConfigError, match=r"needs 'labels' .* and then pack or pad"):
        train(documents)
    assert train(documents.pad(256)) == train(records, data_collator=to_ids) == 1

    trainer = sd.Trainer(model(), arguments(tmp_path), eval_dataset={"web": documents.take(2).pad(256)})
    with pytest.raises(sd.ConfigError, match=r"no stream named 'webs'\. Did you mean 'web'"):
        trainer.evaluate("webs")
    assert trainer.evaluate("web")["eval_loss"] == pytest.approx(mean_loss(model(), list(documents.take(2))))
    trainer.eval_dataset = trainer.eval_dataset["web"]
    with pytest.raises(sd.ConfigError, match="give no name"):
        trainer.evaluate("web")
    assert "eval_loss" in trainer.evaluate()


def test_a_trainer_that_cannot_start_on_the_stream_says_what_it_looks_for(documents, tmp_path, gpt2):
    def start(kind, data):
        settings = arguments(tmp_path, trl.DPOConfig, bf16=False, max_steps=1)
        return kind(model(), model(), settings, train_dataset=data, processing_class=gpt2)

    class DPO(sd.TrainerMixin, trl.DPOTrainer):
        pass

    with pytest.raises(sd.ConfigError, match="DPO looks for 'chosen'"):
        start(DPO, documents)
    pairs = sd.source(write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "Up", "chosen": " high", "rejected": " low"}]))
    for trainer in (start(DPO, pairs.preferences(gpt2)), start(trl.DPOTrainer, pairs.to_hf())):
        assert "completion_mask" in next(iter(trainer.get_train_dataloader()))


def test_labels_are_not_shifted_twice(documents, tmp_path):
    with pytest.raises(sd.ConfigError, match="Remove shift"):
        sd.Trainer(model(), arguments(tmp_path, max_steps=1), train_dataset=documents, loader_options={"shift": True})
