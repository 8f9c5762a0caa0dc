import json

import pytest
import transformers

import streamdata as sd
from tests.helpers.data import rows_of
from tests.helpers.jobs import ROOT, finished, kill, read_until, torchrun
from tests.helpers.training import audited_rows, run_in_bucket
from tests.integrations.tiny import arguments, mean_loss, model, trained_rows, two_sources, warnings_in


def test_it_trains_on_exactly_the_stream_and_resumes_with_another_micro_batch(documents, tmp_path, monkeypatch):
    stream = documents.pack(32).steps(6, global_batch_size=8)
    settings = arguments(tmp_path, gradient_accumulation_steps=2, save_steps=4)
    assert trained_rows(sd.Trainer(model(), settings, train_dataset=stream.shard(0, 1))) == rows_of(stream)
    assert settings.max_steps == -1

    checkpoint = tmp_path / "out" / "checkpoint-4"
    settings = arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4)
    with monkeypatch.context() as patched:
        patched.delattr(sd.Loader, "seek")
        trainer = sd.Trainer(model(), settings, train_dataset=stream)
        assert trained_rows(trainer, resume_from_checkpoint=str(checkpoint)) == rows_of(stream)[32:]
    (checkpoint / "streamdata_state.json").unlink()
    trainer = sd.Trainer(model(), settings, train_dataset=stream)
    assert trained_rows(trainer, resume_from_checkpoint=str(checkpoint)) == rows_of(stream)[32:]


def test_a_finite_stream_resumes_in_a_later_epoch(documents, tmp_path):
    stream = documents.take(8).shuffle().pad(256)
    whole = trained_rows(sd.Trainer(model(), arguments(tmp_path, max_steps=7, save_steps=3), train_dataset=stream))
    trainer = sd.Trainer(model(), arguments(tmp_path, max_steps=7), train_dataset=stream)
    assert trained_rows(trainer, resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-3")) == whole[12:]
    assert len(whole) == 28
    sd.Trainer(model(), arguments(tmp_path, max_steps=2), train_dataset=stream).train()  # it ends with an epoch
    trainer = sd.Trainer(model(), arguments(tmp_path, max_steps=7), train_dataset=stream)
    assert trained_rows(trainer, resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-2")) == whole[8:]


def test_a_checkpoint_after_an_epoch_of_a_finite_stream_resumes_with_the_next(documents, tmp_path):
    stream = documents.take(10).shuffle().pad(256)
    settings = arguments(tmp_path, max_steps=5, gradient_accumulation_steps=2, save_strategy="epoch")
    whole = trained_rows(sd.Trainer(model(), settings, train_dataset=stream))
    trainer = sd.Trainer(model(), settings, train_dataset=stream)
    resumed = trained_rows(trainer, resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-2"))
    # An epoch's last, short batch is a step of its own, but transformers 5.6 adds it to the next epoch's first step.
    rows_in_two_steps = {10 + 10 + 8: 10, 8 + 4 * 10: 18}[len(whole)]
    assert resumed == whole[rows_in_two_steps:]


def test_a_damaged_or_missing_state_is_got_over_as_the_errors_say(documents, tmp_path):
    endless = documents.pack(32)
    stream, checkpoint = endless.steps(3, global_batch_size=4), tmp_path / "out" / "checkpoint-2"
    sd.Trainer(model(), arguments(tmp_path, save_steps=2), train_dataset=stream).train()

    def resumed(data, **changes):
        trainer = sd.Trainer(model(), arguments(tmp_path, save_strategy="no", **changes), train_dataset=data)
        return trained_rows(trainer, resume_from_checkpoint=str(checkpoint))

    (checkpoint / "streamdata_state.json").write_text("{")
    with pytest.raises(sd.StateError, match=r"is damaged\. Remove it"):
        resumed(stream)
    with pytest.raises(sd.StateError, match=r"is damaged\. Resume from another checkpoint, or set ignore_data_skip"):
        resumed(endless, max_steps=3)
    assert resumed(endless, max_steps=3, ignore_data_skip=True) == rows_of(endless)[:4]
    (checkpoint / "streamdata_state.json").unlink()
    assert resumed(stream) == rows_of(stream)[8:]
    with pytest.raises(sd.StateError, match="Set ignore_data_skip"):
        resumed(endless, max_steps=3)
    assert resumed(endless, max_steps=3, ignore_data_skip=True) == rows_of(endless)[:4]
    assert resumed(stream, ignore_data_skip=True) == rows_of(stream)[:4]


@pytest.mark.parametrize(
    ("finish", "changes", "message"),
    [
        (lambda s: s.steps(2, global_batch_size=8), {}, "takes 4 rows a step .* global_batch_size is 8"),
        (lambda s: s.steps(2, global_batch_size=4), {"max_steps": 3}, "the stream ends after 2"),
        (lambda s: s.steps(2, global_batch_size=4).shard(0, 2), {}, "without shard"),
    ],
)
def test_arithmetic_that_differs_from_the_streams_is_refused(documents, tmp_path, finish, changes, message):
    with pytest.raises(sd.ConfigError, match=message):
        sd.Trainer(model(), arguments(tmp_path, **changes), train_dataset=finish(documents.pack(32))).train()
    mended = documents.pack(32).steps(3, global_batch_size=4)
    assert sd.Trainer(model(), arguments(tmp_path, **changes), train_dataset=mended).train().global_step == 3


def test_the_mixin_serves_trl(documents, tmp_path, gpt2):
    import trl

    class Trainer(sd.TrainerMixin, trl.SFTTrainer):
        pass

    stream = documents.pack(32).steps(3, global_batch_size=4)
    settings = arguments(tmp_path, trl.SFTConfig, bf16=False, gradient_checkpointing=False)
    trainer = Trainer(model(), settings, train_dataset=stream, processing_class=gpt2)
    assert trained_rows(trainer) == rows_of(stream)
    loss = trainer.evaluate(documents.take(9).pad(256))["eval_loss"]
    assert loss == pytest.approx(mean_loss(trainer.model, list(documents.take(9))), rel=1e-5)


def test_evaluation_is_exact_on_two_ranks_and_the_plain_trainer_takes_the_right_steps(documents, tmp_path):
    sources = two_sources(tmp_path / "mix")
    model().save_pretrained(tmp_path / "model")
    with torchrun(2, ROOT / "tests" / "integrations" / "jobs" / "evaluation.py", tmp_path) as job:
        finished(job)
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2))
    assert first["metrics"]["eval_rows"] == 25
    assert first["metrics"]["eval_loss"] == pytest.approx(mean_loss(model(), list(documents.take(25))), rel=1e-6)
    for name in ("web", "terms"):
        expected = pytest.approx(mean_loss(model(), list(sources[name])), rel=1e-6)
        assert [first["by_source"][f"{key}/{name}"] for key in ("loss", "eval_loss")] == [expected, expected]
    assert first["relayed"] == [True, True]
    steps = zip(first["seen"], second["seen"], strict=True)
    assert [row for a, b in steps for row in a + b] == rows_of(documents.pack(32).steps(3, global_batch_size=4))


def test_a_killed_trainer_resumes_on_other_world_sizes_with_the_same_losses(tmp_path, s3):
    config, example = run_in_bucket(tmp_path, s3, steps=40), ROOT / "examples" / "train_trainer.py"
    settings = arguments(tmp_path, per_device_train_batch_size=12)
    unbroken = sd.Trainer(
        model(), settings, train_dataset=sd.from_config(config), loader_options={"audit": tmp_path / "alone"}
    )
    unbroken.train()

    def job(ranks):
        return torchrun(ranks, example, config, f"--out={tmp_path / 'broken'}", "--save-every=4", "--vocab-size=257")

    for ranks, last in [(2, "'epoch': '0.15'"), (3, "'epoch': '0.45'")]:
        with job(ranks) as process:
            read_until(process, last)
            kill(process)
    assert not (tmp_path / "broken" / "checkpoint-40").exists()
    with job(1) as process:
        finished(process)
    history = json.loads((tmp_path / "broken" / "checkpoint-40" / "trainer_state.json").read_text())["log_history"]
    expected = [entry["loss"] for entry in unbroken.state.log_history if "loss" in entry]
    assert [entry["loss"] for entry in history] == pytest.approx(expected, abs=2e-3)
    assert audited_rows(tmp_path / "broken" / "audit") == audited_rows(tmp_path / "alone")


def test_settings_that_would_mislead_get_a_warning(documents, tmp_path, caplog):
    def without_eos(items):
        batch = transformers.default_data_collator(items)
        return batch | {"labels": batch["labels"].masked_fill(batch["labels"] == 256, -100)}

    stream = documents.pack(128).steps(2, global_batch_size=4)
    sd.Trainer(model(), arguments(tmp_path), transformers.default_data_collator, stream).train()
    assert not warnings_in(caplog)
    sd.Trainer(model(), arguments(tmp_path, num_train_epochs=5), without_eos, stream).train()
    epochs, labels = warnings_in(caplog)
    assert "num_train_epochs has no effect" in epochs
    assert "where the stream labels 512" in labels
