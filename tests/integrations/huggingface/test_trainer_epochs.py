"""The Trainer takes its length, its epochs and its batch sizes from the stream."""

import json
from collections import Counter

import pytest
import torch
import transformers

import streamdata as sd
from tests.helpers.data import rows_of, write_jsonl
from tests.helpers.jobs import ROOT, finished, kill, read_until, torchrun
from tests.integrations.tiny import arguments, model, trained_rows, warnings_in


def logged(trainer, key):
    return [(entry["step"], entry["epoch"]) for entry in trainer.state.log_history if key in entry]


def checkpoint(folder, step):
    return str(folder / "out" / f"checkpoint-{step}")


def test_it_logs_evaluates_and_saves_at_the_ends_of_epochs_that_differ_in_length(documents, tmp_path):
    stream = documents.take(12).shuffle().pad(256).epochs(2.5, global_batch_size={0: 2, 8: 4}, lanes=2)
    by_epoch = dict.fromkeys(["eval_strategy", "save_strategy", "logging_strategy"], "epoch")

    def trainer_with(**changes):
        settings = arguments(tmp_path, per_device_train_batch_size=2, save_steps=7, **changes)
        return sd.Trainer(model(), settings, train_dataset=stream, eval_dataset=documents.take(2).pad(256))

    trainer = trainer_with(**by_epoch)
    rows = trained_rows(trainer)
    assert rows == [row for batch in stream.loader(2) for row in batch["input_ids"].tolist()]
    last = 10 + stream.loader(2).steps_per_epoch[2]
    assert logged(trainer, "loss") == logged(trainer, "eval_loss") == [(6, 1), (10, 2), (last, 2.5)]
    assert {str(path) for path in (tmp_path / "out").iterdir()} == {checkpoint(tmp_path, n) for n in (6, 10, last)}

    resumed = trainer_with()
    assert trained_rows(resumed, resume_from_checkpoint=checkpoint(tmp_path, 6)) == rows[12:]
    assert logged(resumed, "loss")[1:5] == [(7, 1.25), (8, 1.5), (9, 1.75), (10, 2)]
    resumed = trainer_with(**by_epoch)
    assert trained_rows(resumed, resume_from_checkpoint=checkpoint(tmp_path, 7)) == rows[14:]
    assert logged(resumed, "eval_loss") == logged(trainer, "eval_loss")
    assert trained_rows(trainer_with(), resume_from_checkpoint=checkpoint(tmp_path, last)) == []


@pytest.mark.parametrize(("epochs", "drop_last", "steps"), [(2, False, 8), (1.5, False, 6), (2, True, 6)])
def test_num_train_epochs_is_the_length_of_a_stream_that_has_none(
    documents, tmp_path, caplog, epochs, drop_last, steps
):
    rows = documents.take(14).shuffle().pad(256)
    settings = {"num_train_epochs": epochs, "dataloader_drop_last": drop_last, "save_steps": 5}
    trainer = sd.Trainer(model(), arguments(tmp_path, **settings), train_dataset=rows)
    seen = trained_rows(trainer)
    expected = rows.epochs(epochs, global_batch_size=4, tail="drop" if drop_last else "repeat")
    assert seen == [row for batch in expected.loader(4) for row in batch["input_ids"].tolist()]
    assert (trainer.state.global_step, trainer.state.epoch) == (steps, epochs)
    assert not [said for said in warnings_in(caplog) if "num_train_epochs" in said]
    assert trained_rows(trainer, resume_from_checkpoint=checkpoint(tmp_path, 5)) == seen[20:]


def test_an_epoch_that_a_callback_cuts_short_is_followed_by_the_next(documents, tmp_path):
    class Impatient(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = True

    stream = documents.take(8).shuffle().pack(32).epochs(2, global_batch_size=4, lanes=1)
    second = 4 * stream.loader().steps_per_epoch[0]
    trainer = sd.Trainer(model(), arguments(tmp_path), train_dataset=stream, callbacks=[Impatient()])
    assert trained_rows(trainer) == rows_of(stream)[:4] + rows_of(stream)[second : second + 4]


def test_a_batch_schedule_and_a_skip_added_at_a_checkpoint_train_as_a_plain_loop_does(documents, tmp_path):
    def train(stream, **options):
        plain = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "learning_rate": 0.5}
        trainer = sd.Trainer(model(), arguments(tmp_path, save_steps=1, **plain), train_dataset=stream)
        trainer.train(**options)
        return trainer

    rows = documents.pack(32)
    train(rows.steps(2, global_batch_size=4))
    stream = rows.steps(6, global_batch_size={0: 4, 3: 12, 5: 8}, skip={4: 2})
    trainer = train(stream, resume_from_checkpoint=checkpoint(tmp_path, 2))
    assert (trainer.state.global_step, trainer.args.gradient_accumulation_steps) == (6, 1)

    network = model()
    optimizer = torch.optim.SGD(network.parameters(), lr=0.5)
    for ids in torch.tensor(rows_of(stream)).split([4, 4, 4, 12, 12, 8]):
        network(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(trainer.model.state_dict(), network.state_dict())
    torch.testing.assert_close(
        train(stream, resume_from_checkpoint=checkpoint(tmp_path, 4)).model.state_dict(), network.state_dict()
    )


def test_a_schedule_is_refused_under_deepspeed(documents, tmp_path):
    stream = documents.pack(32).steps(2, global_batch_size={0: 4, 1: 8})
    trainer = sd.Trainer(model(), arguments(tmp_path), train_dataset=stream)
    trainer.is_deepspeed_enabled = True
    with pytest.raises(sd.ConfigError, match="continue_from"):  # which the next test does, with a larger batch
        trainer.get_train_dataloader()


@pytest.mark.parametrize("same_weights", [False, True])
def test_a_continued_stream_trains_on_what_is_left_and_resumes(documents, tmp_path, same_weights):
    old = documents.shuffle().pad(256).steps(5, global_batch_size=4, lanes=2)
    before = trained_rows(sd.Trainer(model(), arguments(tmp_path, save_steps=1), train_dataset=old))
    stream = documents.shuffle().pad(300).epochs(1, global_batch_size=8).continue_from(checkpoint(tmp_path, 5))
    folder, first = (tmp_path, 5) if same_weights else (tmp_path / "fresh", 0)

    def trainer_with(**changes):
        settings = arguments(folder, gradient_accumulation_steps=2, save_steps=1, **changes)
        return sd.Trainer(model(), settings, train_dataset=stream)

    trainer = trainer_with()
    after = trained_rows(trainer, resume_from_checkpoint=checkpoint(tmp_path, 5) if same_weights else None)
    assert sorted(row[: row.index(256) + 1] for row in before + after) == sorted(rows_of(documents))
    assert (trainer.state.global_step, trainer.state.epoch) == (first + 5, 1)
    assert {int(moments["step"]) for moments in trainer.optimizer.state.values()} == {first + 5}

    resumed = trainer_with()
    assert trained_rows(resumed, resume_from_checkpoint=checkpoint(folder, first + 2)) == after[16:]
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict())
    with pytest.raises(sd.ConfigError, match=f"the stream ends after {first + 5} steps"):
        trainer_with(max_steps=first + 6).train(checkpoint(folder, first + 2))


def test_three_epochs_killed_on_three_ranks_and_resumed_on_two_train_on_each_chat_three_times(tmp_path):
    answers = ["yes"] * 40 + ["well, " * 20] * 10
    turns = [[("user", f"chat {n}?"), ("assistant", answer)] for n, answer in enumerate(answers)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    write_jsonl(tmp_path / "chats.jsonl", chats)
    script = ROOT / "tests" / "integrations" / "jobs" / "fine_tuning.py"
    with torchrun(3, script, tmp_path, 13) as job:
        read_until(job, "waiting to be killed")
        kill(job)
    with torchrun(2, script, tmp_path, -1) as job:
        output = finished(job)
    assert "times over" not in output

    def steps_of(ranks):
        paths = [tmp_path / f"seen-{rank}-of-{ranks}.jsonl" for rank in range(ranks)]
        return [json.loads(line) for path in paths for line in path.read_text().splitlines()]

    kept = [seen for seen in steps_of(3) if seen["step"] < 11] + steps_of(2)  # the kill undid the steps from 11 on
    assert Counter(chat for seen in kept for chat in seen["chats"]) == dict.fromkeys(range(50), 3)
    assert max(seen["step"] for seen in steps_of(3)) == 12
    history = json.loads((tmp_path / "out" / "trainer_state.json").read_text())["log_history"]
    assert [(entry["step"], entry["epoch"]) for entry in history if "eval_loss" in entry] == [(9, 1), (18, 2), (27, 3)]


def test_an_evaluation_over_an_epoch_counts_no_row_twice(documents, tmp_path):
    rows = documents.take(5).pad(256)
    trainer = sd.Trainer(model(), arguments(tmp_path, per_device_eval_batch_size=2))
    once, by_epoch = (trainer.evaluate(stream)["eval_loss"] for stream in (rows, rows.epochs(1, global_batch_size=4)))
    assert by_epoch == pytest.approx(once, rel=1e-6)
