"""Texts that are encoded in one call, joined by their separator. The oracle is the reference, text by text."""

import importlib.util
import random

import pytest
from tokenizers import AddedToken, processors
from transformers import AutoTokenizer

from streamdata.tokenization.engines import accelerated, reference
from tests.helpers.data import rows_of, sentences
from tests.tokenization.helpers import (
    GEMMA_STYLE,
    byte_fallback,
    byte_level,
    odd_texts,
    source_of,
    tokenized,
    with_stats,
    wrapped,
)

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("gigatoken"), reason="it has no wheel for this platform")

# Halves of markers, which would make a whole one with the separator or across it.
_FRAGMENTS = ["<", "/", "s>", "</", "</s", ">", "</s>", "<s>", "<|", "|>", "<think>", " ", "\n", "a", "river", "'s", ""]
TEXTS = [
    *odd_texts(300, seed=2),
    *("".join(random.Random(seed).choices(_FRAGMENTS, k=seed % 5)) for seed in range(400)),
    *sentences(20),
]


def with_added(*tokens):
    given = wrapped(byte_level())
    given.backend_tokenizer.add_tokens(list(tokens))
    return given


def framed(template):
    given = wrapped(byte_level(), special=["<s>"])
    ids = [(token, given.convert_tokens_to_ids(token)) for token in ("<s>", "</s>")]
    given.backend_tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=ids)
    return given


# Each tokenizer, the options of `tokenize`, and whether its texts can be joined.
CASES = {
    "llama3": (lambda: wrapped(byte_level(), bos="<s>"), {}, True),
    "qwen": (lambda: wrapped(byte_level(nfc=True)), {}, True),
    "llama2": (lambda: wrapped(byte_fallback(prepend="always"), bos="<s>"), {}, True),
    "gemma": (lambda: AutoTokenizer.from_pretrained(GEMMA_STYLE), {}, True),
    "another separator": (lambda: wrapped(byte_level(), bos="<s>"), {"separator": "<s>"}, True),
    "an unflagged prefix": (lambda: wrapped(byte_level(), ordinary=["<think>"]), {"prefix": "<think>"}, True),
    "EOS on both sides": (lambda: framed("</s> $A </s>"), {}, True),
    "EOS within the prefix": (lambda: framed("<s> </s> $A"), {}, False),
    "a suffix before EOS": (lambda: framed("$A <s>"), {}, False),
    "a space before the first text only": (lambda: wrapped(byte_fallback(prepend="first")), {}, False),
    "a token that overlaps EOS": (lambda: with_added("a<"), {}, False),
    "a token that takes in spaces": (lambda: with_added(AddedToken("river", lstrip=True, rstrip=True)), {}, True),
    "a token that is a word": (lambda: with_added(AddedToken("river", single_word=True)), {}, True),
    "a word beside a separator of letters": (
        lambda: with_added(AddedToken("river", single_word=True), AddedToken("END", special=True, normalized=False)),
        {"separator": "END"},
        False,
    ),
    "an EOS that takes in spaces": (lambda: with_added(AddedToken("</s>", lstrip=True, special=True)), {}, False),
}


@pytest.fixture
def joined_calls(monkeypatch):
    """The texts that the engine got in one call, but for those of a probe."""
    calls, (engine, *_) = [], accelerated.ENGINES

    def encode_bytes(instance, text):
        if b"poison" in text:
            raise ValueError
        if b"quick brown fox" not in text:
            calls.append(text)
        return engine.encode_bytes(instance, text)

    reference.backend_for.cache_clear()
    monkeypatch.setattr(accelerated, "ENGINES", (engine._replace(encode_bytes=encode_bytes),))
    yield calls
    reference.backend_for.cache_clear()


def check_both_ways(folder, texts, given, **options):
    options["parse_special"] = False
    fast, plain = (tokenized(folder, texts, given, accelerate=on, **options) for on in (True, False))
    assert fast == plain
    assert len(fast) == len(texts)


@pytest.mark.parametrize("case", CASES)
def test_ids_are_the_references(tmp_path, joined_calls, case):
    make, options, joins = CASES[case]
    check_both_ways(tmp_path, TEXTS, make(), **options)
    assert bool(joined_calls) == joins


@pytest.mark.parametrize("name", ["gpt2", "smollm"])
def test_real_tokenizers(tmp_path, request, joined_calls, name):
    check_both_ways(tmp_path, TEXTS, request.getfixturevalue(name))
    assert joined_calls


def test_a_call_that_fails_is_made_text_by_text(tmp_path, joined_calls):
    check_both_ways(tmp_path, ["before", "poison", "after"], wrapped(byte_level()))


def test_repairs_and_drops_are_the_same(tmp_path, joined_calls):
    texts = ["a", "b\ud83d", None, "", "c </s> d"]
    source = source_of(tmp_path, [{"n": n} for n in range(len(texts))], on_error="skip")
    records, given = source.map(lambda record: {"text": texts[record["n"]]}), wrapped(byte_level())
    (fast, stats), (plain, plain_stats) = (with_stats(records.tokenize(given, accelerate=on)) for on in (True, False))
    assert (rows_of(fast), stats) == (rows_of(plain), plain_stats)
    assert (stats["repairs"], stats["drops"]) == ({"lone_surrogate": 1}, {"not_text": 1})
    assert joined_calls
