"""The advice of each refusal of a tokenizer, followed."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

import streamdata as sd
from tests.tokenization.helpers import GEMMA_STYLE, byte_level, tokenized


def refusal(folder, tokenizer, **options):
    with pytest.raises(sd.ConfigError) as caught:
        tokenized(folder, ["a"], tokenizer, **options)
    return str(caught.value)


def test_a_tokenizer_without_eos_takes_another_separator(tmp_path):
    built = byte_level()
    assert "separator=" in refusal(tmp_path, built)
    assert tokenized(tmp_path, ["a"], built, separator="\n") == [built.encode("a\n").ids]


def test_dropout_is_set_to_null(tmp_path):
    definition = json.loads(byte_level().to_str())
    definition["model"]["dropout"] = 0.1
    assert "dropout to null" in refusal(tmp_path, Tokenizer.from_str(json.dumps(definition)), separator=False)
    definition["model"]["dropout"] = None
    assert tokenized(tmp_path, ["a"], Tokenizer.from_str(json.dumps(definition)), separator=False)


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer_config.json"])
def test_another_file_of_a_tokenizer_leads_to_its_folder(tmp_path, name):
    folder = shutil.copytree(GEMMA_STYLE, tmp_path / "tokenizer")
    (folder / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")  # ranks, as Llama 3 has them under this name
    assert "folder" in refusal(tmp_path, folder / name)
    assert tokenized(tmp_path, ["a"], folder) == tokenized(tmp_path, ["a"], GEMMA_STYLE)


def test_a_tokenizer_with_code_of_its_own_is_not_run(tmp_path):
    (folder := tmp_path / "tokenizer").mkdir()
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise SystemExit")
    assert "load it with AutoTokenizer yourself, and pass the object" in refusal(tmp_path, folder)
