import pytest

from tests.helpers.data import write_jsonl, write_shards

CONTROL = """\
sources:
  web: {path: web, transforms: [filter: {min_chars: 40}]}
  terms: {path: terms, transforms: [multiply: 3]}
transforms: [shuffle, tokenize: bytes, pack: 64]
training: {num_steps: 20, global_batch_size: 4, lanes: 2}
"""
TREATMENT = """\
include: control.yaml
experiments:
  experiments:
    - {name: probes, type: add-texts-from-file, file: probes.jsonl, repetitions: 5}
    - {name: between, type: add-texts-from-file, file: probes.jsonl, repetitions: 3, placement: boundary}
    - {name: pinned, type: add-texts-from-file, file: pinned.jsonl, mode: explicit}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with data, control.yaml and run.yaml, as the working directory. Gives each source's records."""
    monkeypatch.chdir(tmp_path)
    write_jsonl("probes.jsonl", [{"text": "PROBE-A"}, {"text": "PROBE-B"}])
    write_jsonl("pinned.jsonl", [{"text": "ACROSS", "position": 125}, {"text": "!!", "position": 130}])
    (tmp_path / "control.yaml").write_text(CONTROL)
    (tmp_path / "run.yaml").write_text(TREATMENT)
    return {"web": write_shards("web", 200, files=3), "terms": write_shards("terms", 10, tag="term")}
