"""What the trainers log about their data, and that they read their validation data once."""

from collections import Counter

import pytest
from lightning.pytorch.loggers import CSVLogger

import streamdata as sd
from streamdata.integrations.lightning import StreamDataModule
from tests.helpers.data import rows_of
from tests.integrations.fitting import fit
from tests.integrations.tiny import arguments, model, two_sources

pytestmark = pytest.mark.filterwarnings("ignore:`max_epochs` was not set")

READ = []


@pytest.fixture
def streams(tmp_path):
    """A stream to train on, one to validate on, and each source's tokens after each step."""
    stream = sd.interleave(two_sources(tmp_path)).shuffle().pack(32).steps(5, global_batch_size=4, lanes=2)
    loader, so_far, tokens = stream.loader(4, source_ids=True), Counter(), {}
    for step, batch in enumerate(loader, 1):
        so_far.update(loader.source_names[source] for source in batch["source_ids"].flatten().tolist())
        tokens[step] = {f"data/tokens/{name}": so_far[name] for name in loader.source_names}
    READ.clear()
    validation = sd.source(tmp_path / "terms").map(lambda record: READ.append(1) or record).tokenize("bytes").pack(32)
    return stream, validation, tokens


def check(entries, tokens, steps):
    assert [{key: entry[key] for key in tokens[1]} for entry in entries] == [tokens[step] for step in steps]
    assert all(0 <= entry["data/waiting"] < 1 for entry in entries)
    assert 0 < entries[0]["data/passes/web"] < entries[-1]["data/passes/web"] < 1


def test_the_trainer_logs_them_with_the_loss(streams, tmp_path):
    stream, validation, tokens = streams
    changes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "eval_strategy": "steps"}
    settings = arguments(tmp_path, logging_steps=2, **changes)
    trainer = sd.Trainer(model(), settings, train_dataset=stream, eval_dataset=validation)
    trainer.train()
    check([entry for entry in trainer.state.log_history if "loss" in entry], tokens, [2, 4])
    assert sum("eval_loss" in entry for entry in trainer.state.log_history) > 1 and len(READ) == 6
    trainer.log({"loss": 0.0, "learning_rate": 0.0})  # which one rank may do alone, so nothing is gathered
    assert "data/waiting" not in trainer.state.log_history[-1]


def test_lightning_logs_them_at_its_interval_and_at_the_end(streams, tmp_path):
    stream, validation, tokens = streams
    entries, logger = [], CSVLogger(tmp_path)
    logger.log_metrics = lambda metrics, step: entries.append(metrics)
    settings = {"accumulate_grad_batches": 2, "log_every_n_steps": 2, "val_check_interval": 4}
    learner = fit(StreamDataModule(stream, validation, batch_size=2), logger=logger, **settings)
    check(entries, tokens, [2, 4, 5])
    assert len(READ) == 6 and len(learner.validated) >= 2 * len(rows_of(validation))
