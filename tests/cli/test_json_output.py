import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from streamdata.cli import app
from tests.helpers.data import write_jsonl

TEXT = "crème 물레 🙂 \x1b"


def strictly(data):
    def refuse(constant):
        raise ValueError(constant)

    return json.loads(data.decode("utf-8"), parse_constant=refuse)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252", "cp949", "utf-16", "utf-8-sig"])
def test_json_is_valid_under_any_encoding(tmp_path, encoding):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": TEXT, "score": float("nan"), "most": float("inf")}])
    result = CliRunner(charset=encoding).invoke(app, ["preview", str(path), "--json"], catch_exceptions=False)
    assert json.dumps({"text": TEXT, "score": None, "most": None})[1:-1] in json.dumps(strictly(result.stdout_bytes))
    assert ("물레".encode() in result.stdout_bytes) == (encoding == "utf-8")


def test_also_in_a_process_of_its_own(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": TEXT}])
    command = [sys.executable, "-m", "streamdata", "preview", str(path), "--json"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert json.dumps(TEXT) in json.dumps(strictly(output))
