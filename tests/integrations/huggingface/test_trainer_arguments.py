"""The Trainer's and TRL's arguments are honoured, or said to be replaced, and isolated documents stay apart."""

import multiprocessing
from itertools import pairwise

import pytest
import torch
import transformers
import trl
from transformers.modeling_flash_attention_utils import _is_packed_sequence

import streamdata as sd
from tests.helpers.data import rows_of, write_jsonl
from tests.helpers.pairs import chat_tokenizer, pairs
from tests.integrations.tiny import arguments, mean_loss, model, trained_rows, warnings_in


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
    unhelped = sharp_model(attention)(**next(iter(isolated.loader(rows))) | {"use_cache": True}).loss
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
    settings = sft_arguments(tmp_path, padding_free=True, pad_to_multiple_of=None)
    trainer = SFT(model(), settings, train_dataset=stream, processing_class=gpt2)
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


def test_metrics_are_computed_batch_by_batch(documents, tmp_path):
    sizes = []

    def count_rows(found, compute_result):
        sizes.append(len(found.label_ids))
        return {"rows": sum(sizes), "batches": len(sizes)} if compute_result else None

    settings = arguments(tmp_path, batch_eval_metrics=True, per_device_eval_batch_size=4)
    metrics = sd.Trainer(model(), settings, compute_metrics=count_rows).evaluate(documents.take(10).pad(256))
    assert (metrics["eval_rows"], metrics["eval_batches"]) == (10, 3)


@pytest.mark.parametrize("tight_from_step", [0, 2])
def test_running_out_of_memory_gives_smaller_batches_and_the_same_steps(documents, tmp_path, tight_from_step):
    stream, sizes = documents.pack(32).steps(4, global_batch_size=12), []

    def trainer_with(**changes):
        plain = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "save_strategy": "no"}
        return sd.Trainer(model(), arguments(tmp_path, optim="sgd", **plain | changes), train_dataset=stream)

    def allocate(_, __, inputs):
        sizes.append(len(inputs["input_ids"]))
        if sizes[-1] > 2 and trainer.state.global_step >= tight_from_step:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    trainer, unbroken = trainer_with(auto_find_batch_size=True), trainer_with()
    trainer.model.register_forward_pre_hook(allocate, with_kwargs=True)
    assert trained_rows(trainer) == trained_rows(unbroken) == rows_of(stream)
    assert sizes == [6] * (2 * tight_from_step + 1) + [3] + [2] * 6 * (4 - tight_from_step)
    torch.testing.assert_close(trainer.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_seed": 7}, r"with_seed\(7\)"),
        ({"train_sampling_strategy": "group_by_length"}, "needs all rows at once"),
        ({"accelerator_config": {"split_batches": True}}, "Remove split_batches"),
    ],
)
def test_an_argument_that_asks_for_other_rows_is_refused(documents, tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr(transformers.TrainingArguments, "world_size", 2)
    with pytest.raises(sd.ConfigError, match=message):
        sd.Trainer(model(), arguments(tmp_path, max_steps=1, **changes), train_dataset=documents.pack(32))
    sd.Trainer(model(), arguments(tmp_path, max_steps=1, data_seed=7), train_dataset=documents.pack(32).with_seed(7))


def test_ulysses_is_refused(documents, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "get_sp_size", lambda _: 2)
    with pytest.raises(sd.ConfigError, match=r"Ulysses .* several times"):
        sd.Trainer(model(), arguments(tmp_path, max_steps=1), train_dataset=documents.pack(32))


def test_a_collator_that_would_train_on_prompts_is_refused(tmp_path):
    tokenizer = chat_tokenizer()
    chats = [{"messages": pair["prompt"] + pair["chosen"]} for pair in pairs(4)]
    rows = sd.source(write_jsonl(tmp_path / "chats.jsonl", chats)).chat(tokenizer).pad(256)

    def relabel(items):
        batch = transformers.default_data_collator(items)
        return batch | {"labels": batch["input_ids"]}

    for collator in (transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False), relabel):
        with pytest.raises(sd.ConfigError, match=r"the prompts would be trained.*remove the data_collator"):
            sd.Trainer(model(), arguments(tmp_path, max_steps=1), collator, rows).train()


@pytest.mark.parametrize(
    ("finish", "changes"),
    [
        (lambda s: s.pad(256), {}),
        (lambda s: s.pad(256), {"pad_to_multiple_of": 50}),
        (lambda s: s.pad(256), {"pad_to_multiple_of": 50, "padding_free": True}),
        (lambda s: s.pack(256, strategy="best_fit"), {}),
        (lambda s: s.pack(256, strategy="best_fit", isolate=True), {"pad_to_multiple_of": 50}),
    ],
)
def test_trl_pads_to_a_multiple_and_counts_no_padding(documents, tmp_path, gpt2, finish, changes):
    def train(**changes):
        settings = sft_arguments(tmp_path, include_num_input_tokens_seen="non_padding", learning_rate=0, **changes)
        trainer = SFT(sharp_model(), settings, train_dataset=stream, processing_class=gpt2)
        return trained_rows(trainer), trainer

    stream = finish(documents.take(7)).epochs(1, global_batch_size=4, lanes=1, tail="pad")
    (rows, trainer), (_, unpadded) = train(**changes), train(**changes | {"pad_to_multiple_of": None})
    assert {len(row) % (trainer.args.pad_to_multiple_of or 1) for row in rows} == {0}
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(unpadded.state.log_history[-1]["train_loss"])
    tokens = sum(map(len, rows_of(documents.take(7))))
    assert (trainer.state.log_history[-2]["num_tokens"], trainer.state.num_input_tokens_seen) == (tokens, tokens)


@pytest.mark.parametrize("name", ["GRPO", "KTO"])
def test_trainers_that_make_their_own_batches_are_sent_to_to_hf(tmp_path, name):
    tokenizer, kind = chat_tokenizer(), getattr(trl, f"{name}Trainer")
    answers = [{"prompt": f"Say {n}", "completion": f" {n}", "label": bool(n % 2)} for n in range(8)]
    records = sd.source(write_jsonl(tmp_path / "answers.jsonl", answers))

    def network():
        made = model()
        made.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        return made

    def start(kind, data):
        sampling = {"num_generations": 2, "max_completion_length": 2} if name == "GRPO" else {}
        settings = arguments(tmp_path, getattr(trl, f"{name}Config"), bf16=False, max_steps=1, **sampling)
        rewards = {"reward_funcs": lambda completions, **_: [float(len(text)) for text in completions]}
        others = rewards if name == "GRPO" else {"ref_model": network()}
        return kind(model=network(), args=settings, train_dataset=data, processing_class=tokenizer, **others)

    mixed = type("Mixed", (sd.TrainerMixin, kind), {})
    with pytest.raises(sd.ConfigError, match=rf"{name}Trainer .* stream\.to_hf\(\)"):
        start(mixed, records)
    pytest.importorskip("trl", minversion="1.20")  # at the lower bounds, these take no iterable data set
    assert start(kind, records.to_hf()).train().global_step == 1
