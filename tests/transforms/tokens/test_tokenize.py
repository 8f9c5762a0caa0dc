import json
import pickle

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer, ByT5Tokenizer

import streamdata as sd
from tests.helpers.data import BYTES_EOS, byte_ids, rows_of, sentences
from tests.tokenization.helpers import GEMMA_STYLE, byte_fallback, byte_level, source_of, tokenized, with_stats, wrapped

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5, XLMR = "google-t5/t5-small", "FacebookAI/xlm-roberta-base"
TEXTS = [
    *sentences(40),
    "",
    " ",
    "  spaces at both ends \n",
    "tabs\tand\r\nline ends\n\n\n",
    "고혈압(Hypertension)은 日本語 e\u0301 ﬁ 👩‍👩‍👧 \x00\x04",
    "long " * 1500,
]


@pytest.fixture(scope="module", params=[GPT2, SMOLLM, T5, XLMR, str(GEMMA_STYLE)], ids=lambda name: name.split("/")[-1])
def named(request):
    return request.param, AutoTokenizer.from_pretrained(request.param)


@pytest.fixture(scope="module")
def spiece():
    return hf_hub_download(T5, "spiece.model")


def expected(reference, texts, **options):
    documents = reference(texts, **options)["input_ids"]
    return [ids if ids[-1:] == [reference.eos_token_id] else [*ids, reference.eos_token_id] for ids in documents]


def test_ids_are_the_references_with_one_eos(tmp_path, named):
    name, reference = named
    assert tokenized(tmp_path, TEXTS, name) == expected(reference, TEXTS)


def test_special_strings_stay_text(tmp_path, named):
    name, reference = named
    controls = [token for token in reference.all_special_tokens if token != reference.unk_token or "gpt2" in name][:6]
    texts = [f"{token} a{token}b {token}" for token in [*controls, reference.eos_token]]
    first = len(reference("")["input_ids"]) - (reference("")["input_ids"][-1:] == [reference.eos_token_id])
    for text, ids in zip(texts, tokenized(tmp_path, texts, name, parse_special=False), strict=True):
        assert ids[-1] == reference.eos_token_id
        assert not set(ids[first:-1]) & {*reference.convert_tokens_to_ids(controls), reference.eos_token_id}
        if name != T5:  # which has no "<"
            assert reference.decode(ids[first:-1]) == text


def test_parse_special_gives_control_ids(tmp_path, named):
    name, reference = named
    texts = [f"a{reference.eos_token} b", f"ends with {reference.eos_token}"]
    bare = reference(texts[1], add_special_tokens=False)["input_ids"]
    inner, last = tokenized(tmp_path, texts, name, parse_special=True)
    assert inner == expected(reference, texts)[0]
    assert last[-len(bare) :] == bare
    assert last.count(reference.eos_token_id) == 1


def test_a_typed_bos_is_not_doubled(tmp_path):
    reference = AutoTokenizer.from_pretrained(GEMMA_STYLE)
    assert tokenized(tmp_path, ["<bos>혈압"], GEMMA_STYLE, parse_special=True) == expected(reference, ["혈압"])


@pytest.mark.parametrize("as_object", [False, True])
def test_sentencepiece_model(tmp_path, spiece, as_object):
    reference = sentencepiece.SentencePieceProcessor(model_file=spiece)
    texts = [*TEXTS, "typed </s> here"]
    found = tokenized(tmp_path, texts, reference if as_object else spiece)
    assert found == [reference.encode(text, add_eos=True) for text in texts]


def test_sentencepiece_markers_stay_text_and_bos_comes_first(tmp_path):
    with (tmp_path / "own.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences(200)),
            model_writer=file,
            vocab_size=330,
            model_type="bpe",
            byte_fallback=True,
            user_defined_symbols=["<end_of_turn>"],
            minloglevel=2,
        )
    reference = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "own.model"))
    end = reference.piece_to_id("<end_of_turn>")
    plain, typed = tokenized(tmp_path, ["river", "a<end_of_turn>b"], tmp_path / "own.model", separator="<end_of_turn>")
    assert plain == [*reference.encode("river", add_bos=True), end]
    assert typed.index(end) == len(typed) - 1
    assert reference.decode(typed[:-1]) == "a<end_of_turn>b"


@pytest.mark.parametrize("as_object", [False, True])
def test_bare_tokenizer_json_without_its_truncation_and_padding(tmp_path, as_object):
    reference = wrapped(byte_level(), bos="<s>")
    built = Tokenizer.from_str(reference.backend_tokenizer.to_str())
    built.enable_truncation(1000)  # more than any probe of an accelerator
    built.enable_padding(pad_to_multiple_of=8)
    built.save(str(tmp_path / "tokenizer.json"))
    before = built.to_str()
    assert tokenized(tmp_path, TEXTS, built if as_object else tmp_path / "tokenizer.json") == expected(reference, TEXTS)
    assert built.to_str() == before


@pytest.mark.parametrize("options", [{}, {"truncation": True, "padding": "max_length", "max_length": 1000}])
def test_an_object_is_not_changed(tmp_path, options):
    given = wrapped(byte_level(), pad_token="</s>")
    texts = [*TEXTS, "typed </s>!"]
    wanted = expected(given, texts, split_special_tokens=True)
    given("leaves its settings in the backend", **options)

    def state():
        backend = given.backend_tokenizer
        return backend.to_str(), backend.encode_special_tokens, given.special_tokens_map, given.chat_template

    before = state()
    assert tokenized(tmp_path, texts, given) == wanted
    assert state() == before


def test_changing_an_object_later_leaves_the_stream_alone(tmp_path):
    given = wrapped(byte_level())
    stream, wanted = source_of(tmp_path, [{"text": "zebra"}]).tokenize(given), expected(given, ["zebra"])
    given.add_tokens(["zebra"])
    assert rows_of(stream) == wanted
    assert tokenized(tmp_path, ["zebra"], given) == expected(given, ["zebra"]) != wanted


def test_a_tokenizer_written_in_python(tmp_path):
    reference = ByT5Tokenizer()
    texts = [*TEXTS[:8], "a</s>b"]
    assert tokenized(tmp_path, texts, reference) == expected(reference, texts, split_special_tokens=True)


def test_bytes(tmp_path):
    texts = [*TEXTS, "a<eos>b"]
    assert tokenized(tmp_path, texts, "bytes") == list(map(byte_ids, texts))
    assert tokenized(tmp_path, ["a<eos>b"], "bytes", parse_special=True) == [[97, BYTES_EOS, 98, BYTES_EOS]]


@pytest.mark.parametrize(
    ("separator", "ending"),
    [(False, []), (10, [10]), ("\n\n", [10, 10]), ("<eos>", [256]), ("\n<eos>", [10, 256]), ("<eos><eos>", [256, 256])],
)
def test_separators(tmp_path, separator, ending):
    assert tokenized(tmp_path, ["a", "b"], "bytes", separator=separator) == [[97, *ending], [98, *ending]]


def test_a_separator_that_is_not_flagged_special_cannot_be_typed(tmp_path):
    given = wrapped(byte_level(), ordinary=["<end_of_turn>", "<think>"])
    end, think = given.convert_tokens_to_ids(["<end_of_turn>", "<think>"])
    text = "a<end_of_turn>b<think>"
    (ids,) = tokenized(tmp_path, [text], given, separator="<end_of_turn>")
    assert ids.index(end) == len(ids) - 1
    assert ids[-2] == think
    assert given.decode(ids[:-1]) == text


def test_an_empty_document_without_separator_is_counted(tmp_path):
    documents, stats = with_stats(source_of(tmp_path, [{"text": ""}, {"text": "a"}]).tokenize("bytes", separator=False))
    assert rows_of(documents) == [[97]]
    assert stats["drops"] == {"empty": 1}


@pytest.mark.parametrize("kind", ["bytes", "accelerated", "reference", "sentencepiece"])
def test_a_lone_surrogate_is_replaced_and_counted(tmp_path, spiece, kind):
    given = {"bytes": "bytes", "sentencepiece": spiece}.get(kind, GPT2)
    stream = source_of(tmp_path, [{"text": "a"}, {"text": "b?c"}]).map(
        lambda r: {"text": r["text"].replace("?", "\ud83d")}
    )
    documents, stats = with_stats(stream.tokenize(given, accelerate=kind != "reference"))
    assert rows_of(documents) == tokenized(tmp_path, ["a", "b\ufffdc"], given)
    assert stats["repairs"] == {"lone_surrogate": 1}


@pytest.mark.parametrize("kind", ["bytes", "name", "object", "python", "sentencepiece"])
def test_streams_pickle(tmp_path, spiece, kind):
    makers = {"name": lambda: GPT2, "object": lambda: wrapped(byte_fallback()), "python": ByT5Tokenizer}
    given = makers[kind]() if kind in makers else {"bytes": "bytes", "sentencepiece": spiece}[kind]
    stream = source_of(tmp_path, [{"text": text} for text in TEXTS[:20]]).tokenize(given)
    rows = rows_of(stream)  # so that whatever is built on first use is there
    assert rows_of(pickle.loads(pickle.dumps(stream))) == rows


def test_another_column_and_records_without_it(tmp_path):
    records = [{"body": "a"}, {"text": "b"}, {"body": None}]
    with pytest.raises(sd.DataError, match=r"line 2: the record has no 'body'.*column="):
        list(source_of(tmp_path, records).tokenize("bytes", column="body"))
    documents, stats = with_stats(source_of(tmp_path, records, on_error="skip").tokenize("bytes", column="body"))
    assert rows_of(documents) == [byte_ids("a")]
    assert stats["drops"] == {"missing_column": 1, "not_text": 1}


@pytest.mark.parametrize(
    ("tokenizer", "options", "message"),
    [
        ("./no/such/folder", {}, "no such file or folder"),
        (3, {}, "int is not a tokenizer"),
        ("bytes", {"separator": "<end_of_turn>"}, "has no token <end_of_turn>.*<eos>"),
        ("bytes", {"separator": 257}, "outside the vocabulary"),
        ("bytes", {"seperator": 1}, "Did you mean 'separator'"),
    ],
)
def test_wrong_options(tmp_path, tokenizer, options, message):
    with pytest.raises(sd.ConfigError, match=message):
        tokenized(tmp_path, ["a"], tokenizer, **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.model", "not a model", "not a SentencePiece model"),
        ("x.model", "", "not a SentencePiece model"),
        ("x.json", "{}", "cannot be loaded"),
    ],
)
def test_broken_files(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(sd.ConfigError, match=message):
        tokenized(tmp_path, ["a"], tmp_path / name)


def test_no_eos_and_dropout_are_refused(tmp_path):
    with pytest.raises(sd.ConfigError, match=r"no EOS token.*separator="):
        tokenized(tmp_path, ["a"], byte_level())
    definition = json.loads(byte_level().to_str())
    definition["model"]["dropout"] = 0.1
    with pytest.raises(sd.ConfigError, match="dropout"):
        tokenized(tmp_path, ["a"], Tokenizer.from_str(json.dumps(definition)), separator=False)
