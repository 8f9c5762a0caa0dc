"""A `.model` through an accelerator. The oracle is sentencepiece itself."""

import importlib.util
import io
import pickle
import random
import struct

import pytest
import sentencepiece

from streamdata.tokenization.base import AWKWARD_TEXTS
from streamdata.tokenization.load import load_tokenizer
from tests.helpers.data import rows_of, sentences
from tests.tokenization.helpers import odd_texts, source_of, tokenized, with_stats

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("gigatoken"), reason="it has no wheel for this platform")

AS_WRITTEN = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
WHOLE = ["<end_of_turn>", "<b>", "\n", "\n\n", "▁▁", "▁▁▁", "ab", "bab", "\t"]
STYLES = {
    "default": {},
    "with bytes": {"byte_fallback": True, "control_symbols": ["<mask>"]},
    "llama": {**AS_WRITTEN, "split_digits": True, "allow_whitespace_only_pieces": True},
    "gemma": {**AS_WRITTEN, "add_dummy_prefix": False, "user_defined_symbols": WHOLE},
    "whole tags": {**AS_WRITTEN, "user_defined_symbols": ["<b>", "ab", "\n"]},
    "no bytes": {**AS_WRITTEN, "byte_fallback": False},
    "across words": {**AS_WRITTEN, "split_by_whitespace": False, "split_by_unicode_script": False},
    "spaces last": {**AS_WRITTEN, "treat_whitespace_as_suffix": True},
}
_FRAGMENTS = [
    *("a", "b", "aa", "ab", " ", " ", "   ", " " * 17, "\n", "▁"),
    *("the", "river", "<s>", "<b>", "<0x41>", "뷁", "12"),
]


def jumbles(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(_FRAGMENTS, k=rng.randint(0, 14))) for _ in range(count)]


def trained(*, model_type="bpe", more=(), **options):
    """`more` are further pieces, each with its score and its kind. A protobuf message takes them at its end."""
    model, texts = io.BytesIO(), sentences(200)
    if not more:
        texts += [text.replace("뷁", "").replace(" " * 17, " ") for text in jumbles(200, 0)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type=model_type,
        vocab_size=420,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    for piece, score, kind in more:
        fields = struct.pack(
            f"<BB{len(piece.encode())}sBfBB", 10, len(piece.encode()), piece.encode(), 21, score, 24, kind
        )
        model.write(bytes([10, len(fields)]) + fields)
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def check_ids(folder, model):
    texts = [*AWKWARD_TEXTS, *sentences(20), *odd_texts(400, seed=1), *jumbles(600, seed=1)]
    plain = [text for text in texts if not {*model.encode(text)} & {model.piece_to_id("<b>")} - {model.unk_id()}]
    found = tokenized(folder, plain, model, parse_special=False)
    assert found == [model.encode(text, add_bos=True, add_eos=True) for text in plain]
    for parse_special in (False, True):
        fast, slow = (
            tokenized(folder, texts, model, parse_special=parse_special, accelerate=on) for on in (True, False)
        )
        assert fast == slow


@pytest.mark.parametrize("style", STYLES)
def test_ids_are_sentencepieces(tmp_path, style):
    model = trained(**STYLES[style])
    assert load_tokenizer(model).engine().startswith("gigatoken")
    assert load_tokenizer(model, accelerate=False).engine().startswith("sentencepiece")
    check_ids(tmp_path, model)


@pytest.mark.parametrize("score", [-1e9, -20.5, 5])
def test_runs_of_spaces_with_one_score_as_in_llama(tmp_path, score):
    model = trained(**AS_WRITTEN, more=[("▁" * count, score, 1) for count in (2, 4, 8, 5, 3, 16, 12, 7)])
    assert load_tokenizer(model).engine().startswith("gigatoken")
    check_ids(tmp_path, model)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model_type": "unigram"}, "not a BPE model"),
        ({"more": [("aae", 5, 1), ("eaa", 5, 1), ("aa", 6, 1)]}, "the same score"),
        ({"more": [("aa", 5, 5)]}, "unused pieces"),
        ({"more": [("a뷁", 5, 1)]}, "characters that are not ordinary pieces"),
    ],
)
def test_a_model_that_might_get_other_ids_is_left_to_sentencepiece(tmp_path, options, reason):
    model = trained(**options)
    assert reason in load_tokenizer(model).engine()
    check_ids(tmp_path, model)


def test_markers_part_a_text_when_they_are_parsed(tmp_path):
    model = trained(**STYLES["with bytes"])
    mask, river = model.piece_to_id("<mask>"), model.encode("river")
    found = tokenized(tmp_path, ["<mask><mask>river<mask>", "", "river", "<mask>"], model, parse_special=True)
    assert [ids[1:-1] for ids in found] == [[mask, mask, *river, mask], [], river, [mask]]


@pytest.mark.parametrize("style", ["with bytes", "llama"])
def test_a_pickled_stream_mends_a_lone_surrogate_and_has_the_same_state(tmp_path, style):
    model, source = trained(**STYLES[style]), source_of(tmp_path, [{}])
    rows, stats = with_stats(source.map(lambda _: {"text": "a\ud83d"}).tokenize(model))
    assert rows_of(rows) == [model.encode("a\ufffd", add_bos=True, add_eos=True)]
    assert stats["repairs"] == {"lone_surrogate": 1}
    copied = pickle.loads(pickle.dumps(load_tokenizer(model)))
    assert copied.encode(["river"]).ids.tolist() == model.encode("river")
    assert copied.settings() == load_tokenizer(model, accelerate=False).settings()
