"""Records that are carried as the few columns that later stages read give what whole records give."""

import json

import pytest

import streamdata as sd
from tests.helpers.data import batch_rows, sentences

ODD_LINES = {
    "none": [],
    "no text": [b'{"body": "a", "meta": {"score": 1}}'],
    "a number for text": [b'{"text": 5, "meta": {"score": 1}}'],
    "no score": [b'{"text": "abcd", "meta": {"rank": 1}}'],
    "a name with a dot": [b'{"text": "abcd", "meta.score": 9, "meta": {"score": 0}}'],
    "bad bytes elsewhere": [b'{"text": "abcd", "meta": {"score": 1}, "url": "\xff"}'],
    "a lone surrogate": [b'{"text": "abc\\ud800", "meta": {"score": 1}}'],
    "deep": [b'{"text": "abcd", "meta": {"score": 1}, "tree": ' + b"[" * 9 + b"]" * 9 + b"}"],
    "too deep": [b'{"text": "abcd", "meta": {"score": 1}, "tree": ' + b"[" * 201 + b"]" * 201 + b"}"],
    "a huge number": [b'{"text": "abcd", "meta": {"score": 123456789012345678901234567890}}'],
}


def whole(record):
    """A function may read any column."""
    return record


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("odd", ODD_LINES)
def test_the_rows_and_the_errors_are_those_of_whole_records(tmp_path, odd, on_error):
    lines = [json.dumps({"text": text, "meta": {"score": n % 3}}).encode() for n, text in enumerate(sentences(60))]
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines[:30]))
    (tmp_path / "b.jsonl").write_bytes(b"\n".join(lines[30:40] + ODD_LINES[odd] + lines[40:]))

    def outcome(change):
        records = sd.source(tmp_path, on_error=on_error).filter(min_chars=3, field="meta.score", ge=1).shuffle()
        loader = change(records).tokenize("bytes", keep="meta.score").pack(64).loader(4)
        try:
            kept = [(batch_rows([batch]), [piece["columns"] for piece in loader.documents()]) for batch in loader]
        except sd.DataError as error:
            return str(error)
        assert len(kept) > 5
        return kept, loader.stats()

    assert outcome(lambda records: records) == outcome(lambda records: records.map(whole))
