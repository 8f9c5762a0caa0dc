"""One config trains under every framework, and their audits agree."""

import torch
from typer.testing import CliRunner

import streamdata as sd
from streamdata.cli import app
from streamdata.integrations.lightning import StreamDataModule
from tests.helpers.data import write_jsonl
from tests.helpers.jobs import ROOT, finished, torchrun
from tests.helpers.training import audited_rows
from tests.integrations.fitting import fit
from tests.integrations.tiny import arguments, model, two_sources

RUN = """\
sources: {web: {path: web}, terms: {path: terms, transforms: [multiply: 3]}}
transforms: [shuffle: 100, tokenize: bytes, pack: {length: 32, isolate: true}]
training: {num_steps: 4, global_batch_size: 12}
experiments:
  experiments: [{type: add-texts-from-file, file: probes.jsonl, repetitions: 5}]
"""


def test_the_audits_of_every_trainer_agree_and_torchtitan_resumes_on_fewer_ranks(tmp_path):
    two_sources(tmp_path)
    write_jsonl(tmp_path / "probes.jsonl", [{"text": "probe"}])
    config, audits = tmp_path / "run.yaml", tmp_path / "audits"
    config.write_text(RUN)
    stream = sd.from_config(config)

    network = model()
    optimizer = torch.optim.AdamW(network.parameters())
    for batch in stream.loader(12, audit=audits / "loop"):
        network(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    settings = arguments(tmp_path, gradient_accumulation_steps=3, save_strategy="no")
    sd.Trainer(model(), settings, train_dataset=stream, loader_options={"audit": audits / "trainer"}).train()
    fit(StreamDataModule(stream, batch_size=6, audit=audits / "lightning"), accumulate_grad_batches=2, max_epochs=1)

    plain = audited_rows(audits / "loop")
    assert sorted(plain) == list(range(48))
    assert audited_rows(audits / "trainer") == audited_rows(audits / "lightning") == plain
    verified = CliRunner().invoke(app, ["verify", str(config), "--audit", str(audits / "trainer")])
    assert verified.exit_code == 0, verified.output

    import tests.integrations.titan  # noqa: F401  (skips the rest where torchtitan is missing)

    script = ROOT / "tests" / "integrations" / "jobs" / "torchtitan_run.py"
    for ranks, rows, last_step, audit in [(2, 2, 2, "titan-before"), (1, 3, 4, "titan-after")]:
        with torchrun(ranks, script, config, tmp_path / "titan", audits / audit, rows, last_step) as job:
            finished(job)

    assert audited_rows(audits / "titan-before") == {row: plain[row] for row in range(24)}
    assert audited_rows(audits / "titan-after") == {row: plain[row] for row in range(24, 48)}
