"""Editors and type checkers see the options that the pydantic models check."""

import inspect
import os
import subprocess
import sys
from typing import Unpack, get_args, get_origin

import pytest

import streamdata as sd
from streamdata.config.schema import TRANSFORMS
from streamdata.runtime.loading.options import LoaderOptions
from streamdata.sources.options import SourceOptions
from streamdata.transforms.mixing.interleave import InterleaveOptions
from tests.helpers.jobs import ROOT

CALLS = {name: (getattr(sd.Stream, name), model, set()) for name, model in TRANSFORMS.items()} | {
    "source": (sd.source, SourceOptions, {"tokenizer"}),
    "interleave": (sd.interleave, InterleaveOptions, set()),
    "loader": (sd.Stream.loader, LoaderOptions, {"group"}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_shows_exactly_the_options_of_its_model(name):
    call, model, further = CALLS[name]
    shown = set()
    for parameter in list(inspect.signature(call).parameters.values())[1:]:
        unpacks = get_origin(parameter.annotation) is Unpack
        shown |= set(get_args(parameter.annotation)[0].__annotations__) if unpacks else {parameter.name}
    shown = {"epochs" if (name, option) == ("epochs", "n") else option for option in shown}
    assert shown == set(model.model_fields) | further


def test_mypy_catches_slips_in_a_users_script(tmp_path):
    (tmp_path / "script.py").write_text(
        "import streamdata as sd\n"
        "documents = sd.source('a.jsonl', on_error='skip').filter(min_chars=3).shuffle().tokenize('bytes')\n"
        "documents.pack(8, isolate=True).steps(1, global_batch_size=2).loader(2, num_workers=1)\n"
        "documents.pack(8, isolat=True)\n"
        "documents.pad(8).loader(num_workers='2')\n"
        "sd.source('a.jsonl', on_error='ignore')\n"
    )
    # Reading torch and transformers would take a minute, and says nothing about our own signatures.
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = silent\nignore_missing_imports = True\n")
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "script.py"]
    output = subprocess.run(command, cwd=tmp_path, env=os.environ | {"MYPYPATH": str(ROOT)}, capture_output=True).stdout
    errors = [line for line in output.decode().splitlines() if ": error:" in line]
    assert [line.split(":")[1] for line in errors] == ["4", "5", "6"], errors
    assert '"isolat"' in errors[0]
