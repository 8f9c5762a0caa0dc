import gzip
import json
import re
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sentencepiece

import streamdata as sd
from streamdata.trm import TRMTokenizer
from streamdata.trm.training import train_tokenizer
from tests.helpers.data import sentences, write_jsonl
from tests.trm.oracle import AWKWARD, DATA, SPECIAL

TEXTS = sentences(200)


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    return tmp_path / "corpus.txt"


def pieces(model):
    processor = sentencepiece.SentencePieceProcessor(str(model))
    return [processor.id_to_piece(i) for i in range(processor.get_piece_size())]


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_a_model_has_the_special_tokens_and_loses_no_text(corpus, tmp_path, model_type, capfd):
    model = train_tokenizer(corpus, tmp_path / "new" / "trm", vocab_size=330, model_type=model_type)
    assert sorted(path.name for path in model.parent.iterdir()) == ["trm.model", "trm.vocab"]
    assert (pieces(model)[:14], len(pieces(model))) == (SPECIAL, 330)
    processor = sentencepiece.SentencePieceProcessor(str(model))
    assert (processor.pad_id(), processor.unk_id(), processor.bos_id(), processor.eos_id()) == (0, 1, 2, 3)
    assert processor.decode(processor.encode(AWKWARD)) == AWKWARD
    assert capfd.readouterr().err == ""


def test_the_same_text_gives_the_same_model_from_any_format_or_stream(corpus, tmp_path):
    packed = tmp_path / "a.jsonl.gz"
    packed.write_bytes(gzip.compress("\n".join(json.dumps({"text": text}) for text in TEXTS).encode()))
    pq.write_table(pa.table({"body": TEXTS}), tmp_path / "a.parquet", row_group_size=7)
    stream = sd.source(packed).filter(min_chars=1).steps(1, global_batch_size=8).shard(1, 2)
    models = [
        train_tokenizer(data, tmp_path / f"{n}.model", vocab_size=320, max_sentences=50, **options).read_bytes()
        for n, (data, options) in enumerate(
            [([corpus], {}), (packed, {}), (tmp_path / "a.parquet", {"column": "body"}), (stream, {})]
        )
    ]
    assert len(set(models)) == 1


def test_another_process_trains_the_same_model_without_torch(tmp_path):
    script = (
        "import sys; from streamdata.trm import TRMTokenizer; TRMTokenizer.train(*sys.argv[1:], vocab_size=600); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, DATA / "train.jsonl", tmp_path / "there"], check=True)
    model = train_tokenizer(DATA / "train.jsonl", tmp_path / "here", vocab_size=600)
    assert model.read_bytes() == (tmp_path / "there.model").read_bytes()


def test_conversations_contribute_their_turns_and_nothing_else(tmp_path):
    model = train_tokenizer(DATA / "train.jsonl", tmp_path / "trm", vocab_size=700, model_type="bpe")
    vocabulary = " ".join(pieces(model))
    assert "station" in vocabulary and "카드" in vocabulary  # from arguments, and from turns
    assert "function" not in vocabulary and "history" not in vocabulary


def test_the_sample_spans_the_corpus_which_is_never_held_whole(tmp_path):
    with open(tmp_path / "large.txt", "w") as file:
        for word in ("early", "late"):
            file.writelines(f"{f'{word} ' * 150}{n}\n" for n in range(20_000))
    tracemalloc.start()
    try:
        model = train_tokenizer(file.name, tmp_path / "trm", vocab_size=300, model_type="bpe", max_sentences=100)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "large.txt").stat().st_size / 3
    assert {"▁early", "▁late"} <= set(pieces(model))


def test_long_documents_are_learnt_from(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": " ".join(TEXTS)}, {"text": "강" * 5000}])
    assert "▁lantern" in pieces(train_tokenizer(data, tmp_path / "trm", vocab_size=400, model_type="bpe"))


@pytest.mark.parametrize("size", [60, 280])
def test_a_vocabulary_without_room_for_bytes_keeps_the_corpus_and_warns(corpus, tmp_path, caplog, size):
    tokenizer = TRMTokenizer.train([corpus], tmp_path / "trm", vocab_size=size, model_type="bpe")
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS
    assert "become <unk>" in caplog.text


@pytest.mark.parametrize(("size", "advice"), [(32000, r"too large.*at most (\d+)"), (20, r"too small.*at least (\d+)")])
def test_a_vocabulary_that_does_not_fit_names_a_size_that_does(corpus, tmp_path, size, advice):
    with pytest.raises(sd.ConfigError, match=advice) as caught:
        TRMTokenizer.train([corpus], tmp_path / "trm", vocab_size=size)
    assert not (tmp_path / "trm.model").exists()
    advised = int(re.search(advice, str(caught.value))[1])
    assert TRMTokenizer.train([corpus], tmp_path / "trm", vocab_size=advised).vocab_size == advised


def test_bad_records_are_placed_or_skipped(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [*({"text": text} for text in TEXTS), {"body": "x"}, {"text": 3}])
    with pytest.raises(sd.DataError, match=r"a\.jsonl, line 201: the record has no 'text'"):
        train_tokenizer(data, tmp_path / "trm", vocab_size=320)
    assert len(pieces(train_tokenizer(sd.source(data, on_error="skip"), tmp_path / "trm", vocab_size=320))) == 320


def test_other_mistakes_are_named(corpus, tmp_path):
    (tmp_path / "blank.txt").write_text("\n \n")
    for data, output, options, message in [
        (tmp_path / "blank.txt", tmp_path / "trm", {}, "no text"),
        (tmp_path / "absent.txt", tmp_path / "trm", {}, "absent.txt"),
        (sd.source(corpus).tokenize("bytes"), tmp_path / "trm", {}, "is tokenized"),
        (corpus, corpus / "trm", {}, "folder cannot be made"),
        (corpus, f"{tmp_path}/", {}, "not a local file's name"),
        (corpus, tmp_path / "trm", {"model_type": "unigam"}, "Did you mean 'unigram'"),
        (corpus, tmp_path / "trm", {"character_coverage": 0.5}, "character_coverage"),
    ]:
        with pytest.raises(sd.StreamDataError, match=message):
            train_tokenizer(data, output, **options)
