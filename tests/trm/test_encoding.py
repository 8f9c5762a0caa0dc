import datetime
import json
import pickle

import pytest
import sentencepiece
import torch
from hypothesis import given
from hypothesis import strategies as st

import streamdata as sd
from streamdata.trm import TRMTokenizer
from tests.helpers.data import rows_of, sentences, write_jsonl
from tests.trm.oracle import AWKWARD, MARKERS, MODEL, SPECIAL, make_records, naive_encoding

RESERVED = {"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}


def foreign_model(folder, **settings):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(100)),
        model_prefix=str(folder / "foreign"),
        vocab_size=340,
        byte_fallback=True,
        model_type="bpe",
        minloglevel=2,
        **settings,
    )
    return folder / "foreign.model"


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("truncate", ["left", "right"])
@pytest.mark.parametrize("limit", [None, 2, 3, 60])
def test_one_by_one_and_in_bulk_equal_the_naive_encoding(tokenizer, reference, limit, truncate):
    histories = [[], *(record["history"] for record in make_records(80))]
    expected = [naive_encoding(reference, history, limit, truncate) for history in histories]
    assert [tokenizer.encode_conversation(history, limit, truncate=truncate) for history in histories] == expected
    assert tokenizer.encode_conversations(histories, limit, truncate=truncate) == expected
    too_long = [h for h in histories if limit and len(naive_encoding(reference, h)["input_ids"]) > limit]
    assert tokenizer.num_truncated == 2 * len(too_long)


def test_the_layout_of_a_call_and_its_response(tokenizer):
    call = {"name": "tra_cứu", "arguments": {"이름": "Hà", "n": 1}}
    history = [{"role": "tool_call", "content": call}, {"role": "tool_response", "content": {"ok": True}}]
    assert tokenizer.decode(torch.tensor(tokenizer.encode_conversation(history)["input_ids"])) == (
        '<bos><tool_call><tool_name>tra_cứu<tool_args>{"이름": "Hà", "n": 1}</tool_call>'
        '<tool_response>{"ok": true}</tool_response><eos>'
    )


@pytest.mark.parametrize(
    ("content", "inside"),
    [
        ({"name": "f"}, "<tool_name>f<tool_args>{}"),
        ({"name": "f", "arguments": '{"a":1}'}, '<tool_name>f<tool_args>{"a":1}'),
        ('{"name":"f","arguments":{"a":1}}', '<tool_name>f<tool_args>{"a": 1}'),
        ("f(a=1)", "f(a=1)"),
        ("{not json", "{not json"),
    ],
)
def test_other_ways_to_write_a_call(tokenizer, content, inside):
    encoded = tokenizer.encode_conversation([{"role": "tool_call", "content": content}])
    assert tokenizer.decode(encoded["input_ids"]) == f"<bos><tool_call>{inside}</tool_call><eos>"
    assert set(encoded["role_ids"][1:-1]) == {2}


@given(st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", exclude_characters="\u2581")))
def test_text_comes_through_unchanged(reference, text):
    ids = TRMTokenizer(MODEL).encode_conversation(said(text))["input_ids"][2:-1]
    assert reference.decode(ids) == text
    assert all(token >= len(SPECIAL) for token in ids)


@pytest.mark.parametrize("count", [1, 100])
def test_typed_markers_stay_text_where_they_are_user_defined_symbols(tmp_path, count):
    model = foreign_model(tmp_path, user_defined_symbols=MARKERS, **RESERVED)
    reference, texts = sentencepiece.SentencePieceProcessor(str(model)), [f"a <slot> {n}" for n in range(count)]
    assert reference.piece_to_id("<slot>") in reference.encode(texts[0])
    for text, encoded in zip(texts, TRMTokenizer(model).encode_conversations(map(said, texts)), strict=True):
        assert min(encoded["input_ids"][2:-1]) >= len(SPECIAL)
        assert reference.decode(encoded["input_ids"][2:-1]) == text


def test_half_a_surrogate_pair_is_replaced(tokenizer, reference):
    texts = [*sentences(100), "a\ud83db"]
    expected = [naive_encoding(reference, said(text.replace("\ud83d", "\ufffd"))) for text in texts]
    assert tokenizer.encode_conversations(map(said, texts)) == expected


@pytest.mark.parametrize(
    ("history", "message"),
    [
        ([*said("a"), {"role": "asistant", "content": "b"}], "turn 2 has the unknown role 'asistant'.*'assistant'"),
        ([{"role": "tool", "content": "b"}], "unknown role 'tool'. Write 'tool_response'"),
        ([{"role": "user"}], "turn 1 .* a role and a content"),
        (["hello"], "turn 1 is 'hello'"),
        ("hello", "not a list"),
        (said(None), "turn 1 is null"),
        (said({"day": datetime.date(2025, 1, 1)}), "turn 1 is not JSON"),
        ([{"role": "tool_call", "content": {"arguments": {}}}], "turn 1 is a tool call without a name"),
    ],
)
def test_a_bad_history_is_refused(tokenizer, history, message):
    with pytest.raises(sd.DataError, match=message):
        tokenizer.encode_conversation(history)
    with pytest.raises(sd.DataError, match=rf"histories\[1\]: .*{message}"):
        tokenizer.encode_conversations([[], history])


@pytest.mark.parametrize("options", [{"max_length": 1}, {"max_length": True}, {"truncate": "middle"}])
def test_bad_options_are_refused(tokenizer, options):
    with pytest.raises(sd.ConfigError, match=next(iter(options))):
        tokenizer.encode_conversation([], **options)


def test_unfit_models_are_refused(tmp_path):
    with pytest.raises(sd.ConfigError, match=r"lacks the markers .*<user>.*TRMTokenizer\.train"):
        TRMTokenizer(foreign_model(tmp_path))
    with pytest.raises(sd.ConfigError, match="as ids 0 to 3"):
        TRMTokenizer(foreign_model(tmp_path, control_symbols=MARKERS, **RESERVED | {"pad_id": 1, "unk_id": 0}))
    with pytest.raises(sd.ConfigError, match=r"absent\.model cannot be read"):
        TRMTokenizer(tmp_path / "absent.model")
    (tmp_path / "other.model").write_text(json.dumps({"a": 1}))
    with pytest.raises(sd.ConfigError, match="not a SentencePiece model"):
        TRMTokenizer(tmp_path / "other.model")


def test_tokenize_takes_the_object_or_its_file(tmp_path, tokenizer, reference):
    source = sd.source(write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in AWKWARD]))
    expected = [[2, *reference.encode(text), 3] for text in AWKWARD]
    assert rows_of(source.tokenize(MODEL)) == expected
    assert rows_of(source.tokenize(pickle.loads(pickle.dumps(tokenizer)))) == expected


def test_plain_text_and_ids(tokenizer, reference):
    assert tokenizer.encode(AWKWARD[0]) == reference.encode(AWKWARD[0])
    assert tokenizer.special_token_ids == {piece: reference.piece_to_id(piece) for piece in SPECIAL}
    assert len(tokenizer) == tokenizer.vocab_size == reference.get_piece_size()
    with pytest.raises(sd.DataError, match="id -100 is outside the vocabulary"):
        tokenizer.decode([2, -100])
