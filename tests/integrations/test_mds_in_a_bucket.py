import torch
import transformers

import streamdata as sd
from tests.helpers.data import rows_of
from tests.helpers.shards import write_mds
from tests.integrations.tiny import arguments, model, trained_rows
from tests.sources.reading import COMPRESSORS, as_jsonl, put, records


def test_a_model_trains_stops_and_resumes_on_an_mds_folder_in_a_bucket(tmp_path, s3):
    rows, columns = records(80), {"id": "str", "text": "str"}
    write_mds(tmp_path / "set/0", rows[:40], columns)
    write_mds(tmp_path / "set/1", rows[40:], columns, ending=".zstd", compress=COMPRESSORS["zst"])
    source = sd.source(s3.upload(tmp_path / "set"), storage_options=s3.options)
    assert list(source) == list(sd.source(put(tmp_path / "a.jsonl", as_jsonl(rows))))
    stream = source.shuffle(16).tokenize("bytes").pack(32).steps(6, global_batch_size=4, lanes=2)

    whole = sd.Trainer(model(), arguments(tmp_path / "whole", save_strategy="no"), train_dataset=stream)
    assert trained_rows(whole) == rows_of(stream)

    class Stop(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = True

    stopped = sd.Trainer(model(), arguments(tmp_path, save_steps=3), train_dataset=stream, callbacks=[Stop()])
    resumed = sd.Trainer(model(), arguments(tmp_path, save_strategy="no"), train_dataset=stream)
    before = trained_rows(stopped)
    assert len(before) == 12
    assert before + trained_rows(resumed, resume_from_checkpoint=True) == rows_of(stream)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
