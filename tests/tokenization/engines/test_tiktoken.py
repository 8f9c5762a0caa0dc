import pytest
import tiktoken

import streamdata as sd
from streamdata.tokenization.base import AWKWARD_TEXTS
from streamdata.tokenization.load import load_tokenizer
from tests.helpers.data import rows_of, sentences, write_jsonl
from tests.tokenization.chatting import answers, assistant, chatted, user
from tests.tokenization.helpers import source_of, tokenized, with_stats

PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
EOS = "<|endoftext|>"
RANKS = {bytes([byte]): byte for byte in range(256)} | {b"er": 256, b" r": 257, b"iv": 258, b"\xea\xb0": 259}
SPECIAL = {EOS: 300, "<|start|>": 302, "<|end|>": 303, "<|begin_of_text|>": 304}  # some ids are unused, as in cl100k


def small(pattern=PATTERN, ranks=RANKS, special=SPECIAL, name="small"):
    return tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)


def test_ids_are_tiktokens_with_gpt2s_vocabulary(tmp_path, gpt2):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    ranks = {bytes(map(byte_of.get, token)): i for token, i in gpt2.get_vocab().items() if token != EOS}
    encoding, texts = small(ranks=ranks, special={EOS: 50256}), [*AWKWARD_TEXTS, *sentences(20), f"a {EOS} b"]
    wanted = [[*encoding.encode_ordinary(text), encoding.eot_token] for text in texts]
    assert tokenized(tmp_path, texts, encoding) == wanted == tokenized(tmp_path, texts, gpt2)


def test_special_tokens_are_parsed_only_on_request(tmp_path):
    text = f"river<|end|> {EOS}!"
    assert tokenized(tmp_path, [text], small()) == [[*small().encode_ordinary(text), 300]]
    parsed = tokenized(tmp_path, [text], small(), parse_special=True, separator="<|end|>")
    assert parsed == [[*small().encode(text, allowed_special="all"), 303]]


def test_eos_is_known_by_its_spelling_or_asked_for(tmp_path):
    assert tokenized(tmp_path, ["a"], small(special={"<|begin_of_text|>": 260, "<|end_of_text|>": 261})) == [[97, 261]]
    with pytest.raises(sd.ConfigError, match=r"small has no EOS token.*separator="):
        tokenized(tmp_path, ["a"], small(special={"<|stop|>": 260}))


def test_an_encoding_that_lacks_a_byte_is_refused(tmp_path):
    with pytest.raises(sd.ConfigError, match="no token for the byte 0x41"):
        tokenized(tmp_path, ["a"], small(ranks={token: i for token, i in RANKS.items() if token != b"A"}))


def test_decoding_takes_any_id():
    assert load_tokenizer(small()).decode([257, 258, 256, 301, 259, 0x95, 300, 259]) == f" river강{EOS}\ufffd"


def test_a_lone_surrogate_is_replaced_and_counted(tmp_path):
    rows, stats = with_stats(source_of(tmp_path, [{}]).map(lambda _: {"text": "a\ud83d"}).tokenize(small()))
    assert (rows_of(rows), stats["repairs"]) == ([[*small().encode("a\ufffd"), 300]], {"lone_surrogate": 1})


def test_a_gap_too_long_for_tiktoken_is_kept(tmp_path):
    text = "river" + "\t" * 1_200_000 + "bank"
    assert small().decode(tokenized(tmp_path, [text], small(), separator=False)[0]) == text


def test_a_state_knows_an_encoding_by_what_it_does(tmp_path):
    source = source_of(tmp_path, [{"text": text} for text in sentences(30)])

    def loader(encoding):
        return source.tokenize(encoding).pack(32).loader()

    first, resumed = loader(small()), loader(small(name="renamed"))
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert [batch["input_ids"][0].tolist() for batch in resumed] == rows_of(source.tokenize(small()).pack(32))[1:]
    for other in (small(pattern="Zq|" + PATTERN), small(ranks=RANKS | {b"Zq": 260}), small(special={EOS: 304})):
        with pytest.raises(sd.StateError, match="tokenizer"):
            loader(other).load_state_dict(first.state_dict())


def test_insertions_in_a_spawned_worker(tmp_path):
    rows = source_of(tmp_path, [{"text": text} for text in sentences(60)]).tokenize(small()).pack(32)
    probes = write_jsonl(tmp_path / "probes.jsonl", [{"text": "QUAY 강"}])
    steps = rows.steps(6, global_batch_size=2).inject({"type": "add-texts-from-file", "file": probes, "repetitions": 2})
    found = [
        row
        for batch in steps.loader(2, num_workers=1, multiprocessing_context="spawn")
        for row in batch["input_ids"].tolist()
    ]
    assert found == [row for batch in steps.loader(2) for row in batch["input_ids"].tolist()]
    assert sum(small().decode(row).count(f"QUAY 강{EOS}") for row in found) == 2


def test_chats_are_labelled(tmp_path):
    template = "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    given = [[user("강?"), assistant("river 강"), user("Q"), assistant(text)] for text in ("A", "a <|end|> b")]
    plain, typed = chatted(tmp_path, given, small(), template=template)
    text = "<|begin_of_text|>" + "".join(f"<|start|>{turn['role']}\n{turn['content']}<|end|>" for turn in given[0])
    assert plain[0] == small().encode(text, allowed_special="all")
    assert answers(small(), plain) == ["river 강<|end|>", "A<|end|>"]
    assert (answers(small(), typed)[1], typed[0].count(303)) == ("a <|end|> b<|end|>", 4)
