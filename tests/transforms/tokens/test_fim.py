from collections import Counter

import pytest

import streamdata as sd
from tests.helpers.data import rows_of, sentences
from tests.tokenization.helpers import byte_fallback, byte_level, source_of, tokenized, wrapped

MARKERS = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"]
TEXTS = [*sentences(400), "", "x", "🙂", "  two\n\n<fim_middle> </s> ☺"]


def taken_apart(ids, markers):
    """The order, and the ids in the order of the document."""
    pre, mid, suf = markers
    if pre not in ids:
        return "whole", [ids]
    assert (ids[0], *map(ids.count, markers)) == (pre, 1, 1, 1)
    s, m = ids.index(suf), ids.index(mid)
    return "spm" if s == 1 else "psm", [ids[1:s], ids[m + 1 :], ids[s + 1 : m]]


@pytest.mark.parametrize("build", [byte_level, byte_fallback, lambda: byte_fallback(prepend="always")])
@pytest.mark.parametrize("flag", ["special", "ordinary"])
def test_the_parts_put_back_together_are_the_document(tmp_path, build, flag):
    tokenizer = wrapped(build(), bos="<s>", **{flag: MARKERS})
    markers, orders = tokenizer.convert_tokens_to_ids(MARKERS), Counter()
    whole = tokenized(tmp_path, TEXTS, tokenizer, fim={"rate": 0})
    for plain, ids in zip(whole, tokenized(tmp_path, TEXTS, tokenizer, fim={"rate": 0.6, "spm": 0.25}), strict=True):
        assert (ids[0], ids[-1], ids.count(ids[-1])) == (tokenizer.bos_token_id, tokenizer.eos_token_id, 1)
        order, parts = taken_apart(ids[1:-1], markers)
        assert tokenizer.decode([i for part in parts for i in part]) == tokenizer.decode(plain[1:-1])
        assert order != "whole" or ids == plain
        orders[order] += 1
    assert whole[:-1] == tokenized(tmp_path, TEXTS[:-1], tokenizer)
    assert dict(orders) == pytest.approx({"whole": 160, "psm": 178, "spm": 66}, abs=28)


def test_cuts_are_uniform_between_characters_and_each_part_is_tokenized_alone(tmp_path, gpt2):
    documents = tokenized(tmp_path, ["a강🙂"] * 1600, "bytes", fim={"rate": 1, "spm": 0, "tokens": [1, 2, 3]})
    parts = [[bytes(part).decode() for part in taken_apart(ids[:-1], [1, 2, 3])[1]] for ids in documents]
    expected = {(a, b): 100 if a == b else 200 for b in range(4) for a in range(b + 1)}
    assert dict(Counter((len(p), len(p + m)) for p, m, _ in parts)) == pytest.approx(expected, abs=45)
    for ids in tokenized(tmp_path, TEXTS[:40], gpt2, fim={"rate": 1, "spm": 0, "tokens": [1, 2, 3]}):
        assert all(gpt2.encode(gpt2.decode(part)) == part for part in taken_apart(ids[:-1], [1, 2, 3])[1])


def test_it_is_seeded_and_drawn_anew_for_each_pass_and_copy(tmp_path):
    source = source_of(tmp_path, [{"text": "the quick brown fox jumps over the lazy dog " * 5}])
    fim = {"rate": 1, "tokens": [1, 2, 3]}
    run = source.tokenize("bytes", fim=fim).pad(256).steps(3, global_batch_size=2, lanes=2)
    assert rows_of(run) == rows_of(run) != rows_of(run.with_seed(1))
    before, after = source.multiply(6).tokenize("bytes", fim=fim), source.tokenize("bytes", fim=fim).multiply(6)
    for stream in (run, before, after):
        assert len(set(map(tuple, rows_of(stream)))) == 6


@pytest.mark.parametrize("by", ["documents", "tokens"])
def test_it_is_drawn_anew_when_a_finite_mix_repeats_an_input(tmp_path, by):
    texts = {"small": [" ".join(map(str, range(1000)))], "large": ["x" * 4000] * 20}
    inputs = {name: source_of(tmp_path, [{"text": text} for text in own]) for name, own in texts.items()}
    mix = sd.interleave(inputs, weights={"small": 1, "large": 1}, by=by, until="all_exhausted")
    fim = {"rate": 1, "spm": 0, "tokens": [1, 2, 3]}  # in bytes, SPM hides the first cut
    repeats = [tuple(ids) for ids in rows_of(mix.tokenize("bytes", fim=fim)) if 48 in ids]
    assert len(set(repeats)) == len(repeats) > 15


@pytest.mark.parametrize(
    ("fim", "message"),
    [
        ({}, "has no tokens such as <fim_prefix>"),
        ({"tokens": MARKERS}, "has no token <fim_prefix>"),
        ({"tokens": [1, 2, 257]}, "has no token 257"),
        ({"tokens": [1, 2, 2]}, "three different"),
        ({"rate": 2}, r"fim\.rate"),
    ],
)
def test_mistakes_are_named(tmp_path, fim, message):
    with pytest.raises(sd.ConfigError, match=message):
        source_of(tmp_path, [{"text": "x"}]).tokenize("bytes", fim=fim)
