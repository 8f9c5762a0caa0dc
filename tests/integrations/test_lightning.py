import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import streamdata as sd
from streamdata.integrations.lightning import StreamDataModule
from tests.helpers.data import rows_of
from tests.helpers.jobs import ROOT, finished, torchrun
from tests.helpers.training import audited_rows
from tests.integrations.fitting import fit

pytestmark = pytest.mark.filterwarnings("ignore:`max_epochs` was not set")


def test_a_checkpoint_of_two_processes_resumes_on_one(tmp_path, documents):
    config = tmp_path / "run.yaml"
    config.write_text(
        "sources: {web: {path: web}}\ntransforms: [tokenize: bytes, pack: 32]\n"
        "training: {num_steps: 6, global_batch_size: 12}"
    )
    options = ["--devices=2", "--save-every=3", "--vocab-size=257", f"--out={tmp_path / 'two'}"]
    with torchrun(2, ROOT / "examples" / "train_lightning.py", config, *options) as job:
        finished(job)
    stream = sd.from_config(config)
    assert sorted(audited_rows(tmp_path / "two" / "audit")) == list(range(72))

    # Nine batches were done, which is no whole number of the new steps.
    learner = fit(StreamDataModule(stream, batch_size=3), tmp_path / "two" / "step=3.ckpt", accumulate_grad_batches=4)
    assert learner.trained == rows_of(stream)[36:]
    assert learner.trainer.global_step == 6
    for name, weights in torch.load(tmp_path / "two" / "step=6.ckpt")["state_dict"].items():
        torch.testing.assert_close(learner.state_dict()[name], weights, atol=1e-4, rtol=0)


def test_the_fit_ends_with_the_stream_and_resumes_with_other_batches_or_a_later_end(tmp_path, documents):
    stream, validation = documents.pack(32).steps(4, global_batch_size=4), documents.take(3).pack(32)
    saving = ModelCheckpoint(tmp_path / "out", "{step}", every_n_train_steps=1, save_top_k=-1)
    learner = fit(StreamDataModule(stream, validation, batch_size=1), accumulate_grad_batches=4, callbacks=saving)
    assert (learner.trained, learner.validated, learner.planned_steps) == (rows_of(stream), rows_of(validation), 4)
    learner.trainer.save_checkpoint(tmp_path / "out" / "end.ckpt")

    longer = documents.pack(32).steps(6, global_batch_size=4)
    for name, done in [("step=2", 2), ("step=4", 4), ("end", 4)]:
        learner = fit(StreamDataModule(longer, validation, batch_size=4), tmp_path / "out" / f"{name}.ckpt")
        assert (learner.trained, learner.validated) == (rows_of(longer)[4 * done :], rows_of(validation))
    assert fit(StreamDataModule(stream, batch_size=4), tmp_path / "out" / "end.ckpt").trained == []


@pytest.mark.parametrize(("max_steps", "rows"), [(2, 8), (9, 16)])
def test_max_steps_can_shorten_a_run_but_never_repeats_it(documents, max_steps, rows):
    stream = documents.pack(32).steps(4, global_batch_size=4)
    assert fit(StreamDataModule(stream, batch_size=4), max_steps=max_steps).trained == rows_of(stream)[:rows]


def test_settings_that_differ_from_the_streams_are_refused(documents):
    with pytest.raises(sd.ConfigError, match="End the stream with steps or epochs"):
        StreamDataModule(documents.pack(32))
    data = StreamDataModule(documents.pack(32).steps(2, global_batch_size=4), batch_size=2)
    with pytest.raises(sd.ConfigError, match="Set accumulate_grad_batches=2"):
        fit(data)
    with pytest.raises(sd.ConfigError, match=r"Remove it, and end the stream with epochs\(3"):
        fit(data, accumulate_grad_batches=2, max_epochs=3)
    assert len(fit(data, accumulate_grad_batches=2).trained) == 8
    thrice = documents.take(4).pad(256).epochs(3, global_batch_size=4)
    assert len(fit(StreamDataModule(thrice, batch_size=4), max_epochs=3).trained) == 12


def test_a_larger_batch_is_refused_as_a_schedule_and_works_as_a_continuation(documents, tmp_path):
    rows = documents.take(24).pad(256)
    with pytest.raises(sd.ConfigError, match=r"go on with the next in a stream that has continue_from"):
        fit(StreamDataModule(rows.epochs(1, global_batch_size={0: 4, 2: 8}), batch_size=4))
    first = fit(StreamDataModule(rows.epochs(1, global_batch_size=4), batch_size=4), max_steps=2)
    first.trainer.save_checkpoint(saved := tmp_path / "first.ckpt")
    rest = rows.epochs(1, global_batch_size=8).continue_from(torch.load(saved)["StreamDataModule"]["state"])
    second = fit(StreamDataModule(rest, batch_size=4), saved, accumulate_grad_batches=2)
    assert sorted(row[: row.index(256) + 1] for row in first.trained + second.trained) == sorted(
        rows_of(documents.take(24))
    )
    assert second.trainer.global_step == 4
