from itertools import pairwise

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import streamdata as sd
from tests.helpers.data import BYTES_EOS, byte_ids, rows_of
from tests.tokenization.helpers import source_of, with_stats

# One byte a token: a conversation is "<question>" and "=answer" with EOS, which is also the padding id.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}<{{ m.content }}>"
    "{% else %}={{ m.content }}<eos>{% endif %}{% endfor %}"
)


def chats(folder, *pairs):
    return source_of(folder, [{"prompt": q, "completion": a} for q, a in pairs]).chat("bytes", template=TEMPLATE)


def texts(folder, *documents):
    return source_of(folder, [{"text": text} for text in documents]).tokenize("bytes")


@pytest.fixture(scope="module", params=["eager", "sdpa"])
def model(request):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=257, use_cache=False, attn_implementation=request.param, initializer_range=0.3, **sizes
    )
    return LlamaForCausalLM(config).eval().requires_grad_(False)


def test_the_real_eos_is_labelled_and_padding_with_the_same_id_is_not(tmp_path):
    (chat,), (text,) = chats(tmp_path, ("q", "a")).pad(8), texts(tmp_path, "ab").pad(5)
    assert chat["input_ids"].tolist() == [*b"<q>=a", *[BYTES_EOS] * 3]
    assert chat["labels"].tolist() == [-100] * 4 + [*b"a", BYTES_EOS, -100, -100]
    assert chat["attention_mask"].tolist() == [1] * 6 + [0] * 2
    assert text["labels"].tolist() == [*byte_ids("ab"), -100, -100]
    assert {value.dtype for value in chat.values()} == {torch.int64}


def test_overflow_drops_by_default(tmp_path):
    rows, stats = with_stats(texts(tmp_path, "abc", "abcd", "x").pad(4))
    assert rows_of(rows) == [byte_ids("abc"), [*byte_ids("x"), BYTES_EOS, BYTES_EOS]]
    assert stats["drops"] == {"too_long": 1}


def test_overflow_error_names_the_line(tmp_path):
    with pytest.raises(sd.DataError, match=r"jsonl, line 2: its 5 tokens are too long for a row of 4"):
        list(texts(tmp_path, "abc", "abcd").pad(4, overflow="error"))


def test_truncating_drops_a_row_whose_answer_is_cut_off(tmp_path):
    pairs = [("p" * 100, "a"), ("q", "b" * 100), ("p" * 61, "c"), ("p" * 60, "d"), ("q", "e")]
    rows, stats = with_stats(chats(tmp_path, *pairs).pad(64, overflow="truncate"))
    kept = [[label for label in labels if label != -100] for labels in rows_of(rows, "labels")]
    assert kept == [[*b"b" * 60], [*b"d"], byte_ids("e")]
    assert (stats["drops"], stats["repairs"]) == ({"answer_cut_off": 2}, {"truncated": 2})


@pytest.mark.parametrize("overflow", ["drop", "truncate"])
@pytest.mark.parametrize("steps", [False, True])
def test_dropping_every_row_is_an_error(tmp_path, overflow, steps):
    stream = chats(tmp_path, *[("p" * 100, "a")] * 20).pad(64, overflow=overflow)
    with pytest.raises(sd.DataError, match=r"Raise the length|too_long|answer_cut_off"):
        list(stream.steps(2, global_batch_size=8) if steps else stream)


def test_the_loader_trims_a_batch_to_its_longest_row(tmp_path):
    stream = chats(tmp_path, ("q", "a"), ("q", "abcd"), ("q", "ab")).pad(64)
    whole, batches = list(stream), list(stream.loader(2))
    assert [batch["input_ids"].shape for batch in batches] == [(2, 9), (1, 7)]
    for name in ("input_ids", "labels", "attention_mask"):
        assert batches[0][name].tolist() == [row[name][:9].tolist() for row in whole[:2]]


@pytest.mark.parametrize("packed", [False, True])
def test_padding_free_batches_give_the_padded_loss(tmp_path, model, packed):
    documents = chats(tmp_path, ("q", "a"), ("why", "abcd"), ("so", "ab"))
    (padded,) = documents.pad(64).loader(3)
    rows = documents.pack(16, strategy="best_fit", isolate=True) if packed else documents.pad(64)
    (flat,) = rows.loader(3, padding_free=True)
    edges = flat["cu_seq_lens_q"].tolist()
    pieces = [flat["input_ids"][0, a:b].tolist() for a, b in pairwise(edges)]
    assert sorted(pieces) == sorted(rows_of(documents))
    assert flat["position_ids"].tolist() == [[place for piece in pieces for place in range(len(piece))]]
    assert (flat["cu_seq_lens_k"].dtype, flat["cu_seq_lens_k"].tolist()) == (torch.int32, edges)
    assert flat["max_length_q"] == flat["max_length_k"] == 11
    assert "attention_mask" not in flat
    torch.testing.assert_close(model(**flat).loss, model(**padded).loss)


def test_isolated_documents_do_not_see_each_other(tmp_path, model):
    def logits_of_second(first, isolate):
        (batch,) = texts(tmp_path, first, "second").pack(16, isolate=isolate).loader()
        return model(**batch).logits[0, 6:13]

    torch.testing.assert_close(logits_of_second("first", True), logits_of_second("OTHER", True))
    assert not torch.allclose(logits_of_second("first", False), logits_of_second("OTHER", False), atol=1e-3)


def test_tokens_within_isolated_documents_have_the_losses_of_separate_rows(tmp_path, model):
    def losses(batch):
        logits, labels = model(**batch).logits[:, :-1], batch["labels"][:, 1:]
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none"), labels != -100

    documents = texts(tmp_path, "first", "second")
    (packed,), (padded,) = documents.pack(16, isolate=True).loader(), documents.pad(16).loader(2)
    (together, labelled), (apart, real) = losses(packed), losses(padded)
    inside = labelled & (packed["position_ids"][:, 1:] > 0)  # a document's first token is labelled too
    torch.testing.assert_close(together[inside], apart[real])


@pytest.mark.parametrize("workers", [0, 2])
def test_dropping_by_default_warns_once_and_choosing_it_keeps_the_state(tmp_path, caplog, workers):
    documents = source_of(tmp_path, [{"text": "short"}, {"text": "much too long"}] * 8).tokenize("bytes")
    default, chosen = (
        documents.pad(8, **options).steps(4, global_batch_size=2, lanes=2).loader(2, num_workers=workers)
        for options in ({}, {"overflow": "drop"})
    )
    assert len(list(chosen)) == 4
    assert not caplog.messages
    assert len(list(default)) == len(list(default)) == 4
    (warning,) = caplog.messages
    assert "longer than the row of 8 tokens are dropped" in warning
    assert default.state_dict() == chosen.state_dict()


def test_naming_best_fits_default_overflow_keeps_the_state(tmp_path):
    documents = source_of(tmp_path, [{"text": "much too long"}]).tokenize("bytes")
    states = [documents.pack(8, strategy="best_fit", overflow=o).loader().state_dict() for o in (None, "split", "drop")]
    assert states[0] == states[1] != states[2]
