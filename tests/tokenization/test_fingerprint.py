"""A saved state knows its tokenizer by all that decides the ids, and by nothing else."""

import io
import json
import shutil

import numpy as np
import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import streamdata as sd
from streamdata.tokenization import load
from streamdata.tokenization.load import load_tokenizer
from tests.helpers.data import rows_of, sentences
from tests.tokenization.helpers import GEMMA_STYLE, byte_level, source_of

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def source(tmp_path):
    return source_of(tmp_path, [{"text": text} for text in ["Page  7", *sentences(5)]])


def resume(saved, other):
    loader = saved.loader()
    next(iter(loader))
    other.loader().load_state_dict(loader.state_dict())


def edited(change):
    built = byte_level()
    built.add_tokens(["<note>"])
    built.add_special_tokens(["</s>"])
    change(definition := json.loads(built.to_str()))
    return Tokenizer.from_str(json.dumps(definition))


def unigram(score):
    built = Tokenizer(models.Unigram([("<unk>", 0.0), ("z", -1.0), ("q", -1.0), ("zq", score)], 0))
    built.add_special_tokens(["</s>"])
    return built


CHANGES = {
    "merges": lambda parts: parts["model"]["merges"].pop(),
    "model": lambda parts: parts["model"].update(ignore_merges=True),
    "normalizer": lambda parts: parts.update(normalizer={"type": "Replace", "pattern": {"String": "§"}, "content": ""}),
    "splitting": lambda parts: parts["pre_tokenizer"]["pretokenizers"].insert(
        0, {"type": "CharDelimiterSplit", "delimiter": "§"}
    ),
    "added token": lambda parts: parts["added_tokens"][0].update(lstrip=True),
}


@pytest.mark.parametrize("change", [*CHANGES, "score"])
def test_a_rule_that_the_vocabulary_does_not_show_refuses_the_state(source, change):
    one, other = (unigram(-1.5), unigram(-2.5)) if change == "score" else map(edited, (len, CHANGES[change]))
    assert load_tokenizer(one).fingerprint == load_tokenizer(other).fingerprint
    with pytest.raises(sd.StateError, match="tokenizer"):
        resume(source.tokenize(one), source.tokenize(other))


def test_token_shards_know_their_tokenizer_in_the_same_way(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(40).reshape(4, 10))
    one, other = (sd.source(tmp_path, format="tokens", tokenizer=edited(f)) for f in (len, CHANGES["merges"]))
    with pytest.raises(sd.StateError, match="tokenizer"):
        resume(one, other)


def test_a_sentencepiece_model_is_known_by_its_normalizer_too(source):
    def trained(**options):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences(50)),
            model_writer=(model := io.BytesIO()),
            vocab_size=50,
            minloglevel=2,
            **options,
        )
        return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())

    one, other = (trained(normalization_rule_name=name) for name in ("nmt_nfkc", "nfkc"))
    resume(source.tokenize(one), source.tokenize(trained(normalization_rule_name="nmt_nfkc")))
    with pytest.raises(sd.StateError, match="tokenizer"):
        resume(source.tokenize(one), source.tokenize(other))


def test_neither_its_spelling_nor_its_place_counts(tmp_path, source, gpt2):
    def respell(parts):
        parts["model"].update(merges=list(map(" ".join, parts["model"]["merges"])), end_of_word_suffix="")
        parts["pre_tokenizer"]["pretokenizers"][1]["trim_offsets"] = False
        parts["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [parts["pre_tokenizer"]]}
        parts.update(normalizer={"type": "Sequence", "normalizers": []}, decoder=None)

    resume(source.tokenize(edited(len)), source.tokenize(edited(respell)))
    resume(source.tokenize(GEMMA_STYLE), source.tokenize(shutil.copytree(GEMMA_STYLE, tmp_path / "moved")))
    resume(source.tokenize(gpt2), source.tokenize(Tokenizer.from_pretrained(gpt2.name_or_path)))


def test_the_digest_is_a_stored_format(gpt2):
    given = (gpt2, GEMMA_STYLE, unigram(-1.5), "bytes")
    assert [load_tokenizer(one).definition_digest for one in given] == [
        "773d4624f6501d3e",
        "a3127c03ac22e951",
        "99d1797cb3a852ba",
        "3ec9e10063179f3a",
    ]


def test_a_tokenizer_by_name_that_differs_from_its_file(tmp_path, source, caplog):
    load._load_named.cache_clear()
    source.tokenize("openai-community/gpt2"), source.tokenize(GEMMA_STYLE)
    assert not caplog.records
    by_name = source.tokenize(SMOLLM)
    assert "other ids than its tokenizer.json" in caplog.text

    file = shutil.copy(hf_hub_download(SMOLLM, "tokenizer.json"), tmp_path)
    wanted = Tokenizer.from_file(file).encode("Page  7").ids
    by_file = source.tokenize(PreTrainedTokenizerFast.from_pretrained(SMOLLM))
    assert rows_of(by_file)[0][:-1] == rows_of(source.tokenize(file))[0][:-1] == wanted != rows_of(by_name)[0][:-1]
    with pytest.raises(sd.StateError, match="tokenizer"):
        resume(by_name, by_file)


def test_a_mix_of_two_tokenizers_with_one_vocabulary_runs_with_a_warning(source, caplog):
    inputs = {"a": source.tokenize(edited(len)), "b": source.tokenize(edited(CHANGES["merges"]))}
    assert len(list(sd.interleave(inputs))) == 12
    assert "differ in their rules" in caplog.text
