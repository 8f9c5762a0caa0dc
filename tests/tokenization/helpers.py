"""Tokenizers in the styles of well-known models, built on the spot, and ways to run texts through a stream."""

import json
import random
import unicodedata
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import streamdata as sd
from tests.helpers.data import sentences, write_jsonl

ROOT = Path(__file__).parents[2]
GEMMA_STYLE = ROOT / "examples/data/korean_medical/tokenizer"

_CORPUS = [*sentences(200), "it's they're <b> [x] |a| end_of_turn user assistant\n\n\n  12345 é ﬁ 漢字"] * 2
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

PIECES = [
    *"\ua7f1\U0002b73a\u0897\U0001e030\U00031350",  # assigned after Unicode 14
    *"\u0301\u0323\u0308\u1100\u1161\u11a8\u212b\u2126\u0344\ufb01\uf900",  # normalizing changes these
    *" \t\n\r\x0b\x0c\x1c\x1f\x85\xa0\u1680\u180e\u2003\u2028\u3000\u200b\ufeff\x00\x04\x7f",
    *"aeſKİıß0٣²½Ⅷ_-.'’▁한字🙂\ufffd\U0010ffff\ue000",
    *("'s", "'S", "'ſ", "'ll", "  ", "\r\n", "12345", " river"),
    *("<0x41>", "<unk>", "</s>", "<s>", "<eos>", "<|endoftext|>"),
    *("<think>", "<mask>"),
]


def odd_texts(count, seed):
    rng = random.Random(seed)

    def piece():
        if rng.random() < 0.85:
            return rng.choice(PIECES)
        point = rng.randrange(rng.choice([0x800, 0x3000, 0x20000, 0x110000]))
        return "x" if 0xD800 <= point < 0xE000 else chr(point)

    texts = ["".join(piece() for _ in range(rng.randint(1, 8))) for _ in range(count)]
    return [*texts, "\ua7f1's", "a\U0002b73a's", *(unicodedata.normalize("NFC", text) for text in texts[: count // 4])]


def byte_level(*, nfc=False):
    """As Llama 3's, or with `nfc` as Qwen's."""
    built = Tokenizer(models.BPE())
    if nfc:
        built.normalizer = normalizers.NFC()
    built.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    built.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    built.train_from_iterator(
        _CORPUS, trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    )
    return built


def byte_fallback(*, prepend="first"):
    """SentencePiece-style BPE. A space is put before the `first` piece of a text, or `always` as in early Llama."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learner.train_from_iterator(
        _CORPUS, trainers.BpeTrainer(vocab_size=600, special_tokens=reserved, show_progress=False)
    )
    learned = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in learned["merges"]]
    built = Tokenizer(models.BPE(learned["vocab"], merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if prepend == "first":
        built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        built.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    built.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return built


def wrapped(built, *, bos=None, eos="</s>", special=(), ordinary=(), **options):
    built.add_special_tokens([*filter(None, (bos, eos)), *special])
    built.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    if bos:
        built.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, built.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(tokenizer_object=built, bos_token=bos, eos_token=eos, **options)


def source_of(folder, records, **options):
    return sd.source(write_jsonl(folder / f"records-{len(list(folder.iterdir()))}.jsonl", records), **options)


def tokenized(folder, texts, tokenizer, **options):
    stream = source_of(folder, [{"text": text} for text in texts]).tokenize(tokenizer, **options)
    return [document["input_ids"].tolist() for document in stream]


def with_stats(stream):
    """All items, and the counts of the stream's one source."""
    loader = stream.loader(collate_fn=lambda items: items[0])
    items = list(loader)
    (stats,) = loader.stats().values()
    return items, stats
