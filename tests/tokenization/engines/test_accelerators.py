import importlib.util
import json
import random
import sys

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers
from transformers import AutoTokenizer

from streamdata.tokenization.engines import accelerated, reference
from streamdata.tokenization.load import load_tokenizer
from tests.helpers.data import rows_of, sentences
from tests.tokenization.helpers import GEMMA_STYLE, byte_fallback, byte_level, odd_texts, source_of, tokenized, wrapped

INSTALLED = [engine for engine in accelerated.ENGINES if importlib.util.find_spec(engine.module)]
pytestmark = pytest.mark.skipif(not INSTALLED, reason="no accelerator has a wheel for this platform")


def with_added(built):
    built.add_special_tokens([AddedToken("<mask>", lstrip=True, special=True)])
    return wrapped(built, bos="<s>", ordinary=["<think>"])


STYLES = {
    "llama3": lambda: with_added(byte_level()),
    "qwen": lambda: with_added(byte_level(nfc=True)),
    "mistral": lambda: with_added(byte_fallback()),
    "llama2": lambda: with_added(byte_fallback(prepend="always")),
    "gemma": lambda: AutoTokenizer.from_pretrained(GEMMA_STYLE),
}


@pytest.fixture
def use_engines(monkeypatch):
    """The choice of engine is kept with a tokenizer, so it is forgotten before and after."""

    def use(*engines):
        reference.backend_for.cache_clear()
        monkeypatch.setattr(accelerated, "ENGINES", engines)

    yield use
    reference.backend_for.cache_clear()


def wanted(given, texts, parse_special=False):
    documents = given(texts, split_special_tokens=not parse_special, add_special_tokens=False)["input_ids"]
    given("")  # puts its backend back as it was
    bos = given("")["input_ids"]
    return [[*(bos if ids[: len(bos)] != bos else []), *ids] for ids in documents]


@pytest.mark.parametrize("engine", INSTALLED, ids=lambda engine: engine.module)
@pytest.mark.parametrize("style", [*STYLES, "gpt2", "smollm"])
def test_odd_unicode_gives_the_references_ids(tmp_path, request, use_engines, style, engine):
    given = STYLES[style]() if style in STYLES else request.getfixturevalue(style)
    use_engines(engine)
    texts = odd_texts(1200, seed=len(style))
    for parse_special in (False, True):
        found = tokenized(tmp_path, texts, given, separator=False, parse_special=parse_special)
        pairs = zip(texts, found, wanted(given, texts, parse_special), strict=True)
        assert [text for text, ours, theirs in pairs if ours != theirs] == []


@pytest.mark.parametrize("style", [*STYLES, "gpt2"])
def test_the_usual_kinds_of_tokenizer_are_accelerated(request, style):
    given = STYLES[style]() if style in STYLES else request.getfixturevalue(style)
    assert "matched the reference" in load_tokenizer(given).engine()


@pytest.mark.parametrize("engine", INSTALLED, ids=lambda engine: engine.module)
@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_a_token_that_no_merges_lead_to(tmp_path, use_engines, make, engine):
    definition = json.loads(make().to_str())
    definition["model"]["vocab"]["zebra"] = len(definition["model"]["vocab"])
    given, texts = wrapped(Tokenizer.from_str(json.dumps(definition))), ["zebra", "\u0904zebra", "\u0904<0x41>"]
    use_engines(engine)
    assert tokenized(tmp_path, texts, given, separator=False) == wanted(given, texts)


def check_falls_back(folder, reason):
    given, texts = wrapped(byte_level()), sentences(20)
    assert tokenized(folder, texts, given, separator=False) == wanted(given, texts)
    assert load_tokenizer(given).engine().startswith("the reference")
    assert reason in load_tokenizer(given).engine()


def test_a_missing_accelerator(tmp_path, monkeypatch, use_engines):
    use_engines(*accelerated.ENGINES)
    for engine in accelerated.ENGINES:
        monkeypatch.setitem(sys.modules, engine.module, None)
    check_falls_back(tmp_path, "gigatoken is not installed")


def test_a_lying_accelerator(tmp_path, use_engines):
    honest = INSTALLED[0]
    use_engines(honest._replace(encode=lambda built, texts: honest.encode(built, [text.strip() for text in texts])))
    check_falls_back(tmp_path, "differed from the reference")


class PanicException(BaseException):
    """As Rust libraries raise it."""


def test_an_accelerator_that_panics_at_load(tmp_path, use_engines):
    def build(module, definition):
        raise PanicException("not implemented")

    use_engines(INSTALLED[0]._replace(build=build))
    check_falls_back(tmp_path, "does not support this tokenizer")


@pytest.mark.parametrize("failure", [ValueError, PanicException])
def test_an_accelerator_that_fails_on_one_document(tmp_path, use_engines, failure):
    def encode(built, texts):
        if "poison" in texts:
            raise failure
        return INSTALLED[0].encode(built, texts)

    use_engines(INSTALLED[0]._replace(encode=encode))
    given, texts = wrapped(byte_level()), ["before", "poison", "after"]
    assert "matched the reference" in load_tokenizer(given).engine()
    assert tokenized(tmp_path, texts, given, separator=False) == wanted(given, texts)


def test_replacing_the_cache_changes_no_id(tmp_path, monkeypatch, use_engines):
    built = []

    def build(module, definition):
        built.append(definition)
        return INSTALLED[0].build(module, definition)

    use_engines(INSTALLED[0]._replace(build=build))
    monkeypatch.setattr(accelerated, "CACHE_BYTES", -1)
    monkeypatch.setattr(accelerated, "_CHARACTERS_A_PROBE", 1000)
    given, texts = wrapped(byte_level()), sentences(2000)
    monkeypatch.setattr("streamdata.core.cursor.CHUNK_ITEMS", 256)
    assert tokenized(tmp_path, texts, given, separator=False) == wanted(given, texts)
    assert len(built) >= 4


def test_a_state_does_not_depend_on_the_accelerator(tmp_path):
    source, given = source_of(tmp_path, [{"text": text} for text in sentences(50)]), wrapped(byte_level())
    fast, slow = (source.tokenize(given, accelerate=flag).pack(32) for flag in (True, False))
    first, second = fast.loader(), slow.loader()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [batch["input_ids"][0].tolist() for batch in second] == rows_of(fast)[1:]


ADDED = {
    "overlapping": [("mill race", True), ("race horse", False)],
    "one within the other": [("a weir b", True), ("weir", False), ("b a", True)],
    "with a space": [("mill race", True)],
    "in capitals": [("Weir", True)],
    "with an accent": [("cafe\u0301", True)],
}


def lowercasing():
    built = byte_level()
    built.normalizer = normalizers.Lowercase()
    return built


@pytest.mark.parametrize("engine", INSTALLED, ids=lambda engine: engine.module)
@pytest.mark.parametrize(
    "make",
    [
        byte_level,
        lambda: byte_level(nfc=True),
        lowercasing,
        lambda: byte_fallback(prepend="always"),
        lambda: Tokenizer.from_file(str(GEMMA_STYLE / "tokenizer.json")),
    ],
    ids=["plain", "nfc", "lowercase", "llama2", "gemma"],
)
def test_normalized_added_tokens_are_found_where_the_reference_finds_them(use_engines, make, engine):
    use_engines(engine)
    rng, words = random.Random(0), ["mill", " race", "▁race", " horse", " ", "a ", "weir", "WEIR", " b", "café"]
    texts = ["mill race horse", "a weir b", *("".join(rng.choices(words, k=rng.randint(1, 7))) for _ in range(300))]
    definition = make().to_str()
    for added in ADDED.values():
        built = Tokenizer.from_str(definition)
        built.add_tokens([AddedToken(text, normalized=flag) for text, flag in added])
        encoded = load_tokenizer(built).encode(texts)
        found = [encoded.document(i).tolist() for i in range(len(texts))]
        assert found == [built.encode(text, add_special_tokens=False).ids for text in texts]


def test_normalized_added_tokens_that_can_hide_none_stay_accelerated():
    built = byte_level(nfc=True)
    built.add_tokens([AddedToken(" " * count, normalized=True) for count in (2, 3, 4)])  # as in GPT-NeoX
    assert "matched the reference" in load_tokenizer(wrapped(built)).engine()
