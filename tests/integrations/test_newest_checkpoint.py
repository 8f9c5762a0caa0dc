"""The newest checkpoint is all that a trainer needs: it brings the run's past and its edition."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy

import streamdata as sd
import tests.integrations.titan  # noqa: F401
from streamdata.integrations.lightning import StreamDataModule
from streamdata.integrations.torchtitan import StreamDataLoader
from streamdata.runtime import run
from tests.helpers.data import rows_of, write_jsonl
from tests.integrations.fitting import fit
from tests.integrations.tiny import arguments, model, trained_rows

ROWS, SAVED_AT = 4, 2  # a step's rows, and the steps before the checkpoint
TEMPLATE = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}"


class HuggingFace:
    def save(self, stream, folder):
        sd.Trainer(model(), arguments(folder, max_steps=SAVED_AT), train_dataset=stream).train()
        return str(folder / "out" / f"checkpoint-{SAVED_AT}")

    def train(self, stream, folder, checkpoint=None):
        """The rows, and the number of steps that the schedule was made for."""
        trainer = sd.Trainer(model(), arguments(folder, save_strategy="no"), train_dataset=stream)
        return trained_rows(trainer, resume_from_checkpoint=checkpoint), trainer.state.max_steps


class Lightning:
    def strategy(self):
        return "auto"

    def save(self, stream, folder):
        saver = ModelCheckpoint(folder, "newest", every_n_train_steps=SAVED_AT)
        fit(StreamDataModule(stream, batch_size=ROWS), max_steps=SAVED_AT, callbacks=[saver])
        return folder / "newest.ckpt"

    def train(self, stream, folder, checkpoint=None):
        learner = fit(StreamDataModule(stream, batch_size=ROWS), checkpoint, strategy=self.strategy())
        assert learner.trainer.global_step == learner.trainer.max_steps == learner.planned_steps
        return learner.trained, learner.planned_steps


class LightningThatRestoresLate(Lightning):
    """After `configure_optimizers`, as under FSDP."""

    def strategy(self):
        return type("Late", (SingleDeviceStrategy,), {"restore_checkpoint_after_setup": True})()


class Torchtitan:
    def loader(self, stream):
        length = stream._run.program.rows.length
        sizes = {"max_context_length": length, "num_tokens_per_microbatch": ROWS * length}
        return StreamDataLoader.Config(stream=stream).build(dp_world_size=1, dp_rank=0, tokenizer=None, **sizes)

    def save(self, stream, folder):
        loader = self.loader(stream)
        for _ in zip(range(SAVED_AT), loader, strict=False):
            torch.optim.SGD([torch.zeros(1)]).step()
        dcp.save({"dataloader": loader}, checkpoint_id=folder / "newest", no_dist=True)
        return folder / "newest"

    def train(self, stream, folder, checkpoint=None):
        loader = self.loader(stream)
        if checkpoint:
            dcp.load({"dataloader": loader}, checkpoint_id=checkpoint, no_dist=True)
        return [row for batch in loader.loader for row in batch["input_ids"].tolist()], len(loader.loader)


@pytest.fixture(params=[HuggingFace, Lightning, LightningThatRestoresLate, Torchtitan])
def framework(request):
    return request.param()


def saved_after(steps, stream, path):
    with stream.loader(ROWS) as loader:
        loader.seek(steps)
        path.write_text(json.dumps(loader.state_dict()))
    return path


def rest_of(rows):
    assert len(rows) > SAVED_AT * ROWS
    return rows[SAVED_AT * ROWS :], len(rows) // ROWS


@pytest.mark.parametrize(("kind", "count"), [("steps", 5), ("epochs", 1)])
def test_a_continued_run_resumes_without_the_state_that_it_continues(documents, tmp_path, framework, kind, count):
    stream = getattr(documents.take(24).shuffle().pack(64), kind)(count, global_batch_size=ROWS, lanes=2)
    older = saved_after(3, stream, tmp_path / "older.json")
    whole = rows_of(stream.continue_from(older))
    assert whole != rows_of(stream)
    checkpoint = framework.save(stream.continue_from(older), tmp_path)
    older.unlink()
    assert framework.train(stream.continue_from(older), tmp_path, checkpoint) == rest_of(whole)
    assert framework.train(stream, tmp_path, checkpoint) == rest_of(whole)
    with pytest.raises(sd.StateError, match=r"older\.json cannot be read"):
        framework.train(stream.continue_from(older), tmp_path)


def test_a_given_max_steps_counts_the_steps_that_only_the_checkpoint_knows_of(documents, tmp_path):
    stream = documents.pack(32).steps(3, global_batch_size=ROWS)
    older = HuggingFace().save(stream, tmp_path)
    continued = stream.continue_from(older)
    sd.Trainer(model(), arguments(tmp_path, max_steps=3), train_dataset=continued).train(older)
    trainer = sd.Trainer(model(), arguments(tmp_path, max_steps=5), train_dataset=stream)
    newest = str(tmp_path / "out" / "checkpoint-3")
    assert trained_rows(trainer, resume_from_checkpoint=newest) == rows_of(continued)[ROWS:]


def chats(folder):
    turns = [[("user", f"chat {n}?"), ("assistant", "well" * (1 + n % 5))] for n in range(40)]
    records = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    write_jsonl(folder / "chats.jsonl", records)
    return sd.source(folder / "chats.jsonl")


@pytest.fixture
def editions_counted(monkeypatch):
    counted, count = [], run.take_census
    monkeypatch.setattr(
        run, "take_census", lambda one, length: counted.append(one.edition.number) or count(one, length)
    )
    return counted


def test_a_checkpoint_of_edition_1_keeps_its_rows_and_its_length(tmp_path, framework, editions_counted):
    def config():
        return chats(tmp_path).chat("bytes", template=TEMPLATE).pack(64).epochs(1, global_batch_size=ROWS, lanes=2)

    whole = rows_of(config().with_edition(1))
    assert len(whole) != len(config())
    checkpoint = framework.save(config().with_edition(1), tmp_path)
    editions_counted.clear()
    assert framework.train(config(), tmp_path, checkpoint) == rest_of(whole)
    assert editions_counted == [1]


def test_a_checkpoint_of_edition_1_resumes_what_edition_2_refuses(documents, tmp_path, framework, editions_counted):
    def config():
        web = sd.source(tmp_path / "web")
        mix = sd.interleave({"a": web.take(12).holdout(0.1), "b": web.take(6).holdout(0.3)})
        return mix.tokenize("bytes").pack(64).epochs(1, global_batch_size=ROWS, lanes=2)

    with pytest.raises(sd.ConfigError, match="different fractions"):
        framework.train(config(), tmp_path)
    whole = rows_of(config().with_edition(1))
    checkpoint = framework.save(config().with_edition(1), tmp_path)
    editions_counted.clear()
    assert framework.train(config(), tmp_path, checkpoint) == rest_of(whole)
    assert editions_counted == [1]


def test_only_the_batch_sizes_of_the_resumed_steps_must_fit_the_layout(documents, tmp_path):
    stream = documents.pack(32).steps(3, global_batch_size={0: 4, 3: 8, 5: 16})
    older = saved_after(3, stream, tmp_path / "older.json")
    newest = stream.continue_from(older).loader(8).state_dict()
    whole = rows_of(stream.continue_from(older))
    older.unlink()
    loader = stream.continue_from(older).loader(8)
    loader.load_state_dict(newest)
    assert [row for batch in loader for row in batch["input_ids"].tolist()] == whole
    with pytest.raises(sd.ConfigError, match="do not divide the global batch size of 8"):
        stream.continue_from(older).loader(16).load_state_dict(newest)
