import re

import datasets
import pytest
import torch
import trl

import streamdata as sd
from tests.helpers.data import write_jsonl
from tests.helpers.jobs import ROOT, finished, torchrun
from tests.helpers.pairs import DPO, chat_tokenizer, pairs, trainer_of

TOKENIZER = chat_tokenizer()


def stream_of(folder, count):
    return sd.source(write_jsonl(folder / "pairs.jsonl", pairs(count))).preferences(TOKENIZER)


def losses(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_it_trains_as_trl_does_on_the_same_pairs(tmp_path):
    stream = stream_of(tmp_path, 8).steps(4, global_batch_size=2, lanes=1)
    in_order = {"train_sampling_strategy": "sequential", "max_steps": 4}
    theirs = trainer_of(trl.DPOTrainer, tmp_path, TOKENIZER, datasets.Dataset.from_list(pairs(8)), **in_order)
    found = losses(trainer_of(DPO, tmp_path, TOKENIZER, stream))
    assert len(set(found)) == 4
    assert found == pytest.approx(losses(theirs), rel=1e-4)


def test_it_resumes(tmp_path):
    stream = stream_of(tmp_path, 9).shuffle().steps(5, global_batch_size=4)
    saving = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
    whole, resumed = (trainer_of(DPO, tmp_path, TOKENIZER, stream, **saving) for _ in range(2))
    assert losses(whole) == losses(resumed, resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-2"))
    assert all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))


def test_evaluation_counts_each_pair_once_on_any_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    stream, table = stream_of(tmp_path, 7), datasets.Dataset.from_list(pairs(7))
    singly = trainer_of(trl.DPOTrainer, tmp_path, TOKENIZER, table, table, per_device_eval_batch_size=1)
    wanted = pytest.approx(singly.evaluate()["eval_loss"], rel=1e-4)
    trainer = trainer_of(DPO, tmp_path, TOKENIZER, stream, max_steps=1, per_device_eval_batch_size=3)
    assert trainer.evaluate(stream)["eval_loss"] == wanted
    with torchrun(2, "-m", "tests.integrations.jobs.pair_evaluation", tmp_path) as job:
        output = finished(job)
    assert float(re.search(r"loss=([\d.]+)", output)[1]) == wanted


def test_reference_scores_cannot_be_precomputed(tmp_path):
    with pytest.raises(sd.ConfigError, match=r"precompute_ref_log_probs .* Remove it"):
        trainer_of(DPO, tmp_path, TOKENIZER, stream_of(tmp_path, 2), max_steps=1, precompute_ref_log_probs=True)
