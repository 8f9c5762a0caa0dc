import pytest
import transformers
import trl

import streamdata as sd
from tests.integrations.tiny import arguments, mean_loss, model, two_sources, warnings_in
from tests.tokenization.helpers import byte_level, wrapped


class SFT(sd.TrainerMixin, trl.SFTTrainer):
    pass


@pytest.mark.parametrize("with_trl", [False, True])
def test_each_source_gets_the_mean_loss_of_its_own_tokens(tmp_path, gpt2, with_trl):
    sources = two_sources(tmp_path)
    rows = sd.interleave(sources).shuffle().pad(256)
    stream = rows.epochs(2, global_batch_size=8, tail="pad")
    kind, settings = (SFT, trl.SFTConfig) if with_trl else (sd.Trainer, transformers.TrainingArguments)
    changes = {"learning_rate": 0, "gradient_accumulation_steps": 2, "logging_strategy": "epoch", "bf16": False}
    trainer = kind(
        model(),
        arguments(tmp_path, settings, **changes),
        train_dataset=stream,
        processing_class=gpt2,
        loss_by_source=True,
    )
    trainer.train()
    metrics = trainer.evaluate({"all": rows, "web": sources["web"].pad(256)})
    for name, documents in sources.items():
        expected = pytest.approx(mean_loss(model(), list(documents)), rel=1e-6)
        assert [entry[f"loss/{name}"] for entry in trainer.state.log_history if "loss" in entry] == [expected] * 2
        assert metrics[f"eval_all_loss/{name}"] == expected
    assert [value for key, value in metrics.items() if key.startswith("eval_web_loss/")] == [
        pytest.approx(metrics["eval_web_loss"])
    ]


def test_what_the_loss_by_source_lacks_is_named(documents, tmp_path):
    def evaluate(network, data, **keywords):
        return sd.Trainer(network, arguments(tmp_path), **{"loss_by_source": True} | keywords).evaluate(data)

    few, fused = documents.take(3), model()
    with pytest.raises(sd.ConfigError, match=r"needs 'labels' in each batch\. End the stream with pack or pad"):
        evaluate(model(), few)
    loss = evaluate(model(), few.pack(32))["eval_loss"]

    def without_sources(items):
        return transformers.default_data_collator([{k: item[k] for k in ("input_ids", "labels")} for item in items])

    with pytest.raises(sd.ConfigError, match=r"needs 'source_ids' .* remove any data_collator that leaves it out"):
        evaluate(model(), few.pack(32), data_collator=without_sources)
    assert evaluate(model(), few.pack(32), data_collator=transformers.default_data_collator)["eval_loss"] == loss
    fused.register_forward_hook(lambda _, __, outputs: {"loss": outputs.loss})
    with pytest.raises(sd.ConfigError, match="needs the model's `logits`"):
        evaluate(fused, few.pack(32))
    assert evaluate(fused, few.pack(32), loss_by_source=False)["eval_loss"] == loss


def test_a_capped_validation_stream_with_a_length_counts_each_row_once(tmp_path, caplog):
    two_sources(tmp_path)
    held = {name: sd.source(tmp_path / name).holdout(0.5) for name in ("web", "terms")}
    documents = sd.interleave(held).tokenize("bytes")
    rows = documents.pad(256).validation(source="web", limit=5)
    trainer = sd.Trainer(model(), arguments(tmp_path, per_device_eval_batch_size=4), loss_by_source=True)
    metrics = trainer.evaluate(rows.epochs(1, global_batch_size=4))
    assert not warnings_in(caplog)
    trainer.evaluate(rows.epochs(1, global_batch_size=4, tail="repeat"))
    assert "Use tail='pad'" in warnings_in(caplog)[-1]
    expected = pytest.approx(mean_loss(model(), list(documents.validation(source="web", limit=5))), rel=1e-6)
    assert [metrics["eval_loss"], metrics["eval_loss/web"]] == [expected, expected]


def test_a_masked_language_model_gets_its_own_loss(tmp_path):
    tokenizer = wrapped(byte_level(), special=["<mask>", "<pad>"], mask_token="<mask>", pad_token="<pad>")
    two_sources(tmp_path)
    rows = sd.source(tmp_path / "web").tokenize(tokenizer).pack(32).steps(1, global_batch_size=4)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=1.0, **sizes)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)
    network, settings = transformers.BertForMaskedLM(config), arguments(tmp_path, per_device_eval_batch_size=1)
    trainer = sd.Trainer(network, settings, collator, rows, loss_by_source=True)
    trainer.train()
    logged, metrics = trainer.state.log_history[0], trainer.evaluate(rows)
    assert logged["loss/source"] == pytest.approx(logged["loss"], rel=1e-5)
    assert metrics["eval_loss/source"] == pytest.approx(metrics["eval_loss"], rel=1e-5)
