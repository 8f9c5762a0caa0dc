"""The advice in an error about a config's stages, mixes or experiments works when it is followed."""

from pathlib import Path

import pytest

import streamdata as sd
from tests.helpers.data import write_jsonl

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
TOKENIZER = Path(__file__).parents[2] / "examples/data/korean_medical/tokenizer"
CHATS = f"chat: {{tokenizer: '{TOKENIZER}'}}"
FILES = {
    "chats.jsonl": [{"messages": CHAT}] * 9,
    "pairs.jsonl": [{"prompt": "The tide is", "chosen": " high.", "rejected": " green."}] * 9,
    "quiz.jsonl": [{"question": "Which mill turns by the weir?", "answer": "The old one"}],
    "terms.jsonl": [{"word": "river"}],
    "ids.jsonl": [{"tokens": [1, 2, 3]}],
    "long.jsonl": [{"text": "x" * 99}],
    "placed.jsonl": [{"text": "here", "at": 9}],
    "notes.jsonl": [{"text": "a note", "note": None}] * 9,
}


def first(stage):
    return {"transforms": f"[{stage}, tokenize: bytes, pack: 64]"}


def stages(written, path=None):
    return {"transforms": f"[{written}]"} | ({"sources": f"{{web: {{path: {path}}}}}"} if path else {})


def tokenized(options):
    return stages(f"tokenize: {{tokenizer: bytes, {options}}}, pack: 64")


def mix(options):
    return {"mix": f"{{{options}}}"}


def each_source(web, terms, path="terms"):
    return {"sources": f"{{web: {{path: web, transforms: [{web}]}}, terms: {{path: {path}, transforms: [{terms}]}}}}"}


def training(options):
    return {"training": f"{{global_batch_size: 4, lanes: 2, {options}}}"}


def experiment(options="", file="probes.jsonl", kind="texts"):
    return {"experiments": f"[{{type: add-{kind}-from-file, file: {file}, {options}}}]"}


WEIGHTS = "weights: {web: 1, terms: 1}"
SCHEDULE = "weights: {web: {0: 1, 5: 2}, terms: 1}, by: documents"
TEXT_AND_CHATS = each_source(f"tokenize: '{TOKENIZER}'", CHATS, "chats.jsonl")
BEST_FIT = "tokenize: bytes, pack: {{length: {}, strategy: best_fit, overflow: {}}}".format
PAIRS = "preferences: {{tokenizer: bytes, {}}}".format

# What is wrong, the advice, and then each way to follow it. All replace whole top-level keys of control.yaml.
CASES = [
    ({"sources": "{}"}, "NAME: {path: FILES}", {"sources": "{NAME: {path: web}}"}),
    ({"sources": "{web: {}}"}, "needs a path, or sources", {"sources": "{web: {sources: {inner: {path: web}}}}"}),
    ({"sources": "{web: {path: web, tokenizer: bytes}}"}, "For text, use tokenize", {"sources": "{web: {path: web}}"}),
    ({"sources": "{web: {path: '${UNSET}'}}"}, "${UNSET:-default}", {"sources": "{web: {path: '${UNSET:-web}'}}"}),
    (training("num_steps: 2, epochs: 1"), "set it to null", training("num_steps: null, epochs: 1")),
    (training("epochs: 1, skip: {1: 1}"), "set it to null", training("epochs: 1, skip: null")),
    (training("num_steps: 2, tail: drop"), "set it to null", training("num_steps: 2, tail: null")),
    (training("num_step: 2"), "num_steps", training("num_steps: 2")),
    ({"training": "{num_steps: 9, global_batch_size: {3: 8}}"}, "begin at step 0",
     {"training": "{num_steps: 9, global_batch_size: {0: 4, 3: 8}}"}),
    (stages("shuffle") | training("epochs: 1, tail: pad"), "Use 'repeat' or 'drop'",
     stages("shuffle") | training("epochs: 1, tail: repeat"), stages("shuffle") | training("epochs: 1, tail: drop")),
    (first("shufle"), "shuffle", first("shuffle")),
    (first("{shuffle: , buffer: 9}"), "Indent its options", first("shuffle: {buffer: 9}")),
    (first("filter: {script: latin}"), "min_script_ratio", first("filter: {script: latin, min_script_ratio: 0.1}")),
    (first("filter: {field: id}"), "with a comparison", first("filter: {field: id, ne: doc1}")),
    (first("filter: {}"), "such as min_chars", first("filter: {min_chars: 1}")),
    (first("filter: {terms_file: terms.jsonl}"), "Set terms_column",
     first("filter: {terms_file: terms.jsonl, terms_column: word}")),
    (first("map: dict"), "module:name", first("map: 'builtins:dict'")),
    (first("format: 'A {text}'"), "Write {{ text }}", first("format: 'A {{ text }}'")),
    (stages("format: '{{ note }}'", "notes.jsonl"), "name or ''",
     stages("format: \"{{ note or '' }}\"", "notes.jsonl")),
    (first("format: '{{ text.upper }}'"), "call it", first("format: '{{ text.upper() }}'")),
    (first("format: '{{ text | map(\"upper\") }}'"), "| join", first("format: '{{ text | map(\"upper\") | join }}'")),
    (first("format: '{{ id | particle(\"의\") }}'"), "은/는", first("format: '{{ id | particle(\"은/는\") }}'")),
    (each_source("holdout: 0.1", "") | first("holdout: 0.1"), "one on each source, or one on the mix",
     each_source("holdout: 0.1", "holdout: 0.1"), first("holdout: 0.1")),
    (first("decontaminate: {file: quiz.jsonl, columns: problem}"), "columns",
     first("decontaminate: {file: quiz.jsonl, columns: question}")),
    (first("decontaminate: {file: quiz.jsonl, columns: answer}"), "min_words",
     first("decontaminate: {file: quiz.jsonl, columns: answer, min_words: 3}")),
    (tokenized("separator: '<end>'"), "Use one of: <eos>", tokenized("separator: '<eos>'")),
    (tokenized("fim: {rate: 1}"), "tokens", tokenized("fim: {rate: 1, tokens: [1, 2, 3]}")),
    (tokenized("fim: {tokens: [1, 1, 1]}"), "three different tokens", tokenized("fim: {tokens: [1, 2, 3]}")),
    (stages("tokenize: bytes, pack: {length: 64, overflow: drop}"), "strategy='best_fit'",
     stages(BEST_FIT(64, "drop"))),
    (stages(BEST_FIT(64, "error")), "Raise the length, or set overflow to drop or truncate",
     stages(BEST_FIT(512, "error")), stages(BEST_FIT(64, "drop")), stages(BEST_FIT(64, "truncate"))),
    (stages("tokenize: bytes, pad: 2") | {"training": "null"}, "Raise the length", stages("tokenize: bytes, pad: 512")),
    (TEXT_AND_CHATS | stages("pack: {length: 64, strategy: best_fit}"), "overflow=",
     TEXT_AND_CHATS | stages("pack: {length: 64, strategy: best_fit, overflow: truncate}")),
    (stages(PAIRS("") + ", pad: 64", "pairs.jsonl"), "Remove it", stages(PAIRS(""), "pairs.jsonl")),
    (stages(PAIRS("overflow: drop"), "pairs.jsonl"), "Give one, or remove overflow",
     stages(PAIRS("overflow: drop, max_length: 99"), "pairs.jsonl"), stages(PAIRS(""), "pairs.jsonl")),
    (stages(PAIRS("max_length: 14, overflow: error"), "pairs.jsonl"), "Raise it, or set overflow",
     stages(PAIRS("max_length: 99, overflow: error"), "pairs.jsonl"),
     stages(PAIRS("max_length: 14, overflow: truncate"), "pairs.jsonl")),
    (mix("by: tokens"), "need weights", mix(f"by: tokens, {WEIGHTS}")),
    (mix(WEIGHTS), "by='tokens' or by='documents'", mix(f"{WEIGHTS}, by: tokens"), mix(f"{WEIGHTS}, by: documents")),
    (mix("weights: {web: {5: 2}, terms: 1}, by: documents"), "begin at step 0", mix(SCHEDULE)),
    (mix(SCHEDULE) | training("epochs: 1"), "training.num_steps", mix(SCHEDULE) | training("num_steps: 9")),
    (mix(f"{WEIGHTS}, by: tokens") | stages("shuffle"), "Add tokenize or chat, or mix by documents",
     mix(f"{WEIGHTS}, by: tokens") | stages("shuffle, tokenize: bytes"),
     mix(f"{WEIGHTS}, by: documents") | stages("shuffle")),
    (mix(f"{WEIGHTS}, by: tokens") | first("take: 15, filter: {min_chars: 9}"), "Put it before take",
     mix(f"{WEIGHTS}, by: tokens") | first("filter: {min_chars: 9}, take: 15")),
    (each_source("tokenize: bytes", "") | stages("pack: 64"), "Tokenize all, or the mix",
     each_source("tokenize: bytes", "tokenize: bytes") | stages("pack: 64"), each_source("", "")),
    (each_source("tokenize: bytes", f"tokenize: '{TOKENIZER}'") | stages("pack: 64"), "Use one for all",
     each_source(f"tokenize: '{TOKENIZER}'", f"tokenize: '{TOKENIZER}'") | stages("pack: 64")),
    (experiment() | stages("tokenize: bytes"), "pack or pad", experiment() | stages("tokenize: bytes, pad: 512")),
    (experiment() | {"training": "null"}, "steps", experiment(), experiment() | training("epochs: 1")),
    (experiment(file="quiz.jsonl"), "Set the key", experiment("key: answer", "quiz.jsonl")),
    (experiment("key: tokens", "ids.jsonl"), "use add-tokens-from-file",
     experiment("key: tokens", "ids.jsonl", "tokens")),
    (experiment(file="long.jsonl"), "set overflow to drop or truncate",
     experiment("overflow: drop", "long.jsonl"), experiment("overflow: truncate", "long.jsonl")),
    (experiment("mode: explicit", "placed.jsonl"), "set position_key",
     experiment("mode: explicit, position_key: at", "placed.jsonl")),
    (experiment("mode: random-range, start_step: 1"), "end_token and end_step",
     experiment("mode: random-range, start_step: 1, end_step: 5"),
     experiment("mode: random-range, start_step: 1, end_token: 999")),
    (experiment("repetitions: 400"), "lengthen the run, or lower repetitions",
     experiment("repetitions: 400") | training("num_steps: 200"), experiment("repetitions: 40")),
    (experiment("template: '{{ answer }}'", "quiz.jsonl", "tokens"), "must be add-texts-from-file",
     experiment("template: '{{ answer }}'", "quiz.jsonl")),
    (experiment(file="chats.jsonl", kind="conversations"), "under the key chat",
     experiment("chat: {template: gemma}", "chats.jsonl", "conversations")
     | stages(f"tokenize: '{TOKENIZER}', pack: 64")),
    (experiment("repetitions: 90", "chats.jsonl", "conversations") | stages(f"{CHATS}, pad: 1024", "chats.jsonl"),
     "placement: boundary",
     experiment("repetitions: 20, placement: boundary", "chats.jsonl", "conversations")
     | stages(f"{CHATS}, pad: 1024", "chats.jsonl")),
]  # fmt: skip


def batches_of(keys):
    control = dict(line.split(": ", 1) for line in Path("control.yaml").read_text().splitlines()[-2:])
    keys = each_source("", "") | control | keys
    Path("tried.yaml").write_text("".join(f"{key}: {value}\n" for key, value in keys.items()), encoding="utf-8")
    return list(sd.from_config("tried.yaml").loader(4))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[1])
def test_following_the_advice_gives_batches(project, case):
    wrong, advice, *mended = case
    for name, records in FILES.items():
        write_jsonl(name, records)
    with pytest.raises(sd.StreamDataError) as raised:
        batches_of(wrong)
    assert advice in str(raised.value)
    for keys in mended:
        assert batches_of(keys)
