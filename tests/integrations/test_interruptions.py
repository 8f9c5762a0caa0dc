"""Whenever a framework saves, a checkpoint holds the data's place at the step of its weights."""

import json
import os
import signal
import time
from itertools import islice

import pytest
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.utils.data import DataLoader

import streamdata as sd
from streamdata.integrations.lightning import StreamDataModule
from tests.helpers.data import batch_rows, rows_of
from tests.helpers.jobs import PATIENCE, ROOT, finished, read_until, torchrun
from tests.helpers.training import run_in_bucket
from tests.integrations.fitting import Interrupted, fail, fit, slurm_variables
from tests.integrations.tiny import arguments, model, trained_rows

pytestmark = pytest.mark.filterwarnings("ignore:`max_epochs` was not set")


def assert_same_weights(one, other, atol=0):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), atol=atol, rtol=0)


def test_two_ranks_that_get_sigterm_in_a_step_resume_on_one_with_the_rows_of_an_unbroken_run(tmp_path, s3, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = run_in_bucket(tmp_path, s3, steps=8)
    with torchrun(2, "-m", "tests.integrations.jobs.preempted", config, tmp_path) as job:
        read_until(job, "in the middle of a step")
        job.send_signal(signal.SIGTERM)  # torchrun passes it on, as under a scheduler
        output = job.communicate(timeout=PATIENCE)[0]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["checkpoint-4"], output
    ranks = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2)]
    before = [row for pair in zip(*ranks, strict=True) for row in pair]

    settings = arguments(tmp_path, per_device_train_batch_size=12, save_strategy="no")
    unbroken, resumed = (sd.Trainer(model(), settings, train_dataset=sd.from_config(config)) for _ in range(2))
    assert before + trained_rows(resumed, resume_from_checkpoint=True) == trained_rows(unbroken)
    assert_same_weights(resumed.model, unbroken.model, atol=1e-4)


class At(transformers.TrainerCallback):
    """Calls `act` once, in the named hook, when so many steps are done."""

    def __init__(self, hook, step, act):
        steps = {step}

        def call(args, state, control, **_):
            if state.global_step in steps:
                steps.clear()
                act()

        setattr(self, hook, call)


def with_dropout():
    network = model()
    for layer in network.model.layers:
        layer.self_attn.attention_dropout = 0.2
    return network


@pytest.mark.parametrize(
    ("hook", "has_length"),
    [("on_substep_end", True), ("on_optimizer_step", True), ("on_log", True), ("on_substep_end", False)],
)
def test_sigterm_at_any_moment_leads_to_the_weights_of_an_unbroken_run(documents, tmp_path, hook, has_length):
    rows = documents.take(6).shuffle().pack(64)
    stream = rows.steps(5, global_batch_size=4) if has_length else rows

    def trainer_with(**changes):
        settings = arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, **changes)
        settings.max_steps, settings.save_strategy = 5, "no"
        return sd.Trainer(with_dropout(), settings, train_dataset=stream)

    def preempt():
        manager.kill_wait = 0
        os.kill(os.getpid(), signal.SIGTERM)
        while not manager.is_checkpoint_requested:
            time.sleep(0.001)

    broken = trainer_with(enable_jit_checkpoint=True)
    manager = next(one.jit_manager for one in broken.callback_handler.callbacks if hasattr(one, "jit_manager"))
    broken.add_callback(At(hook, 2, preempt))
    broken.train()
    assert broken.state.global_step < 5
    unbroken = trainer_with()
    unbroken.train()
    resumed = trainer_with()
    resumed.train(resume_from_checkpoint=True)
    assert_same_weights(resumed.model, unbroken.model)


def test_a_trainer_that_is_saved_after_an_exception_or_asked_for_its_loader_keeps_its_place(documents, tmp_path):
    stream, audit = documents.pack(32).steps(4, global_batch_size=8), tmp_path / "audit"
    settings = arguments(tmp_path, gradient_accumulation_steps=2, save_steps=2)
    broken = sd.Trainer(model(), settings, train_dataset=stream, loader_options={"audit": audit})
    peeked = []
    broken.add_callback(At("on_step_end", 1, lambda: peeked.extend(batch_rows(broken.get_train_dataloader()))))
    broken.add_callback(At("on_substep_end", 3, fail))
    with pytest.raises(RuntimeError, match="out of luck"):
        broken.train()
    broken._save_checkpoint(broken.model, None)
    assert (peeked, len(list(audit.iterdir()))) == (rows_of(stream), 1)
    for step in (2, 3):
        resumed = sd.Trainer(model(), settings, train_dataset=stream)
        checkpoint = str(tmp_path / "out" / f"checkpoint-{step}")
        assert trained_rows(resumed, resume_from_checkpoint=checkpoint) == rows_of(stream)[8 * step :]


def lightning_fit(stream, checkpoint=None, **settings):
    return fit(StreamDataModule(stream, batch_size=2), checkpoint, accumulate_grad_batches=3, **settings)


@pytest.mark.parametrize(
    ("cause", "hook", "batch", "done"),
    [
        ("exception", "training_step", 3, 1),
        ("exception", "on_before_optimizer_step", 5, 1),
        ("exception", "on_train_batch_end", 5, 2),
        ("exception", "training_step", 11, 3),
        ("SIGTERM", "training_step", 4, 1),
        ("SIGUSR1", "training_step", 6, 2),
        ("SIGUSR1", "on_before_optimizer_step", 5, 2),
    ],
)
def test_lightning_resumes_at_its_last_optimizer_step(documents, tmp_path, monkeypatch, cause, hook, batch, done):
    stream = documents.pack(32).steps(4, global_batch_size=6)
    learner = Interrupted(
        hook, batch, fail if cause == "exception" else lambda: signal.raise_signal(signal.Signals[cause])
    )
    if cause == "SIGUSR1":
        with monkeypatch.context() as patched:
            for name, value in slurm_variables(tmp_path).items():
                patched.setenv(name, value)
            lightning_fit(stream, learner=learner, plugins=SLURMEnvironment(), default_root_dir=tmp_path)
        assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    else:
        with pytest.raises((RuntimeError, SystemExit)):
            lightning_fit(stream, learner=learner, callbacks=ModelCheckpoint(tmp_path, save_on_exception=True))
    (checkpoint,) = tmp_path.glob("*.ckpt")
    resumed = lightning_fit(stream, checkpoint)
    assert (resumed.trained, resumed.trainer.global_step) == (rows_of(stream)[6 * done :], 4)
    assert_same_weights(resumed, lightning_fit(stream))


def test_lightning_on_two_processes_saves_whether_both_are_interrupted_or_one(documents, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with torchrun(2, "-m", "tests.integrations.jobs.lightning_interrupted", tmp_path) as job:
        finished(job)
    stream = documents.pack(32).steps(4, global_batch_size=8)
    unbroken = fit(StreamDataModule(stream, batch_size=8))
    for name, done in [("both/step=2.ckpt", 2), ("hpc_ckpt_1.ckpt", 2), ("alone/step=3.ckpt", 3)]:
        saved = torch.load(tmp_path / name)["StreamDataModule"]
        assert (saved["state"]["step"], saved.get("replay_from", saved["state"])["step"]) == (done, 2)
        assert ("replay_from" in saved) == name.startswith("alone")
        resumed = fit(StreamDataModule(stream, batch_size=8), tmp_path / name)
        assert resumed.trained == rows_of(stream)[8 * done :]
        assert_same_weights(resumed, unbroken, atol=1e-4)


def test_lightning_validates_on_the_same_rows_each_time(documents):
    stream, validation = documents.pack(32).steps(2, global_batch_size=4), documents.take(5).shuffle().pack(32)
    learner = fit(StreamDataModule(stream, validation, batch_size=4), val_check_interval=1)
    assert learner.validated == rows_of(validation) * 2


@pytest.fixture
def accelerated():
    """Runs a loop of accelerate's that validates after each step, and saves after so many batches."""

    def run(stream, validation, *, load=None, save=None, batches=None):
        accelerator, network = Accelerator(cpu=True, gradient_accumulation_steps=2), model()
        given = network, torch.optim.AdamW(network.parameters()), stream.loader(2), validation.loader(2)
        network, optimizer, loader, validation_loader = accelerator.prepare(*given)
        if load:
            accelerator.load_state(load)
        for batch in islice(loader, batches):
            with accelerator.accumulate(network):
                accelerator.backward(network(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            assert len(batch_rows(validation_loader)) == len(rows_of(validation))
        if save:
            accelerator.save_state(save)
        return network

    yield run
    Accelerator(cpu=True).gradient_state._reset_state()


@pytest.mark.parametrize("batches", [4, 5])
def test_accelerate_saves_and_loads_a_prepared_loader(documents, tmp_path, accelerated, batches):
    stream, validation = documents.pack(32).steps(4, global_batch_size=4), documents.take(3).pad(256)
    accelerated(stream, validation, save=tmp_path / "saved", batches=batches)
    assert_same_weights(accelerated(stream, validation, load=tmp_path / "saved"), accelerated(stream, validation))
    assert documents.pack(16).steps(1, global_batch_size=1).continue_from(tmp_path / "saved").loader().step == 2


def test_skip_first_batches_is_refused_with_a_way_that_works(documents):
    accelerator, stream = Accelerator(cpu=True), documents.pack(32).steps(4, global_batch_size=4)
    loader = accelerator.prepare(stream.loader(4))
    with pytest.raises(sd.ConfigError, match=r"load_state .* loader\.seek\(step\)"):
        next(iter(accelerator.skip_first_batches(loader, 2)))
    loader.seek(2)
    assert batch_rows(loader) == rows_of(stream)[8:]


def test_accelerate_moves_a_plain_dataloader_to_its_next_epoch_unless_it_is_counted(documents):
    accelerator, rows = Accelerator(cpu=True), documents.take(8).shuffle().pad(256)
    loader = accelerator.prepare(DataLoader(rows.with_epoch(2), 4))
    assert [batch_rows(loader), batch_rows(loader)] == [rows_of(rows.with_epoch(epoch)) for epoch in (2, 3)]
    loader = accelerator.prepare(DataLoader(rows.epochs(1, global_batch_size=4), 4))
    assert batch_rows(loader) == batch_rows(loader)
