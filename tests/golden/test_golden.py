"""What version 1.0.0 gave and stored. If one of these fails, mend the code: nothing here is ever regenerated."""

import hashlib
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import streamdata as sd
from streamdata.cli import app

HERE = Path(__file__).parent
STORED = HERE / "stored"


def write_large(path):
    """Three units of JSONL, too much to keep in the repository."""
    texts = (hashlib.sha256(str(n).encode()).hexdigest() * (1 + n % 5) for n in range(12_000))
    path.write_bytes("".join(f'{{"text": "{text}"}}\n' for text in texts).encode())
    return path


def digest(batches):
    total = hashlib.sha256()
    for batch in batches:
        for name in sorted(batch.keys() - {"seq_idx", "use_cache"}):  # which restate position_ids
            total.update(f"{name}{tuple(batch[name].shape)}".encode() + batch[name].numpy().astype("<i8").tobytes())
    return total.hexdigest()


@pytest.mark.parametrize("name", sorted(path.stem for path in HERE.glob("*.yaml")))
def test_a_config_gives_the_same_rows_and_its_state_resumes(name, tmp_path, monkeypatch):
    monkeypatch.setenv("LARGE", str(write_large(tmp_path / "golden-large.jsonl")))
    expected = json.loads((STORED / "digests.json").read_text())[name]
    stream = sd.from_config(HERE / f"{name}.yaml")
    batches = list(stream.with_edition(1).loader(4))
    assert (len(batches), digest(batches)) == (expected["batches"], expected["whole"])
    loader = stream.loader(4)
    loader.load_state_dict(json.loads((STORED / f"{name}.state.json").read_text()))
    assert digest(loader) == expected["after_state"]


@pytest.mark.parametrize("extension", ["parquet", "csv", "jsonl"])
def test_the_ledger_and_the_audit_still_verify(extension):
    stored = [f"--ledger={STORED / f'ledger.{extension}'}", f"--audit={STORED / 'audit'}"]
    result = CliRunner().invoke(app, ["verify", str(HERE / "insertions.yaml"), *stored])
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "OK: no differences.")
