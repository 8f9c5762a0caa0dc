"""Which of the columns that `keep` names reach the model."""

import pytest
import torch

import streamdata as sd
from tests.helpers.data import write_jsonl
from tests.integrations.tiny import arguments

RECORDS = [{"text": chr(65 + n) * 4, "weight": n / 4, "level": n, "url": f"page/{n}"} for n in range(8)]


class Weighted(torch.nn.Module):
    """It names one of the columns, and notes what it is given for each record."""

    def __init__(self):
        super().__init__()
        self.scale, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, input_ids, labels=None, attention_mask=None, weight=None, **others):
        columns = {name: values for name, values in others.items() if name in RECORDS[0]} | {"weight": weight}
        for row, ids in enumerate(input_ids.tolist()):
            self.seen.append(
                {"text": bytes(ids[:4]).decode()} | {name: values[row] for name, values in columns.items()}
            )
        return {"loss": (self.scale * weight).mean().float()}


def stacked(items):
    return {
        name: torch.stack([item[name] for item in items]) if torch.is_tensor(first) else [item[name] for item in items]
        for name, first in items[0].items()
    }


@pytest.mark.parametrize("collator", [None, stacked])
@pytest.mark.parametrize(
    ("settings", "passed"),
    [
        ({}, ["weight"]),
        ({"label_names": ["labels", "level"]}, ["weight", "level"]),
        ({"remove_unused_columns": False}, ["weight", "level", "url"]),
    ],
)
def test_the_model_gets_the_columns_that_it_takes_or_else_all(tmp_path, settings, passed, collator):
    path = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    rows = sd.source(path).tokenize("bytes", keep=["weight", "level", "url"]).pad(8)
    settings = arguments(tmp_path, save_strategy="no", prediction_loss_only=True, **settings)
    stream = rows.steps(2, global_batch_size=4, lanes=1)
    trainer = sd.Trainer(Weighted(), settings, data_collator=collator, train_dataset=stream, eval_dataset=rows)
    trainer.train()
    trainer.evaluate()
    assert trainer.model.seen == [{name: record[name] for name in ["text", *passed]} for record in RECORDS] * 2
