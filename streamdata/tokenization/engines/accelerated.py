"""Faster engines for a tokenizer.json, used only where they give the reference's ids.

An engine must pass a probe at load. After that, any document that it might split differently goes to the reference.
"""

import importlib
import json
import os
import threading
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib import resources
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
import psutil
import tokenizers

from streamdata.core.ragged import Ids
from streamdata.support.errors import first_line
from streamdata.support.log import logger
from streamdata.support.processes import PerProcess
from streamdata.tokenization.base import AWKWARD_TEXTS, Encoded, wrap
from streamdata.tokenization.engines.backend import Backend
from streamdata.tokenization.engines.definition import (
    BYTE_TOKEN,
    MARKS_SPACES,
    always_parts,
    depends_on_normalizer,
    doubtful_added_tokens,
    steps_of,
)

# The engines' word caches never shrink and tell nothing of their size, so an instance is replaced when the process
# has grown by this much under it. The growth under its first calls is mostly the shuffle windows, and does not count.
CACHE_BYTES = 96 << 20
SETTLING_CHARACTERS = 8 << 20
# Read-ahead grows a process too, but only a cache that doubles its table does so by this part all at once.
_DOUBLING_SHARE = 1 / 4
_MOST_GROWTH = 4  # times the limit, whatever the cause
_CHARACTERS_A_PROBE = 1 << 20  # a probe costs as much as encoding some ten thousand

_FIRST_UNASSIGNED = 0x378
_CHECKED_AT_ONCE = 1 << 20
# A batch comes in an array whose library is slow to import and to call, which pays only for many short texts.
_FEW_TEXTS = 128
_SHORT_TEXT_CHARACTERS = 512


class Engine(NamedTuple):
    module: str
    build: Callable[[Any, str], Any]
    encode: Callable[[Any, list[str]], Encoded]
    looks_up_words: bool = False  # takes a word that is in the vocabulary whole, even if no merges lead to it
    encode_bytes: Callable[[Any, bytes], Ids] | None = None  # if one long text costs it less than a batch
    needs_all_bytes: bool = False  # refuses a byte-level vocabulary that lacks one


def _gigatoken_encode(instance: Any, texts: list[str]) -> Encoded:
    many_short = len(texts) > _FEW_TEXTS and sum(map(len, texts)) < _SHORT_TEXT_CHARACTERS * len(texts)
    # Its engine for SentencePiece-style tokenizers starts each batch with an empty word cache.
    if not many_short or type(instance.backend).__name__ == "SentencePieceTokenizer":
        return Encoded.of_arrays(list(map(instance.backend.encode, texts)))
    layout = instance.encode_batch(texts, parallel=False).layout  # its pool does not survive a fork
    return Encoded(np.asarray(layout.content.data).view(np.int32), np.asarray(layout.offsets.data, dtype=np.int64))


def _fastokens_encode(instance: Any, texts: list[str]) -> Encoded:
    ids, offsets = instance.encode_batch_flat(texts)
    return Encoded(np.frombuffer(ids, dtype=np.int32), np.frombuffer(offsets, dtype=np.int64))


ENGINES = (
    Engine(
        "gigatoken",
        lambda module, definition: module.Tokenizer.from_json(definition),
        _gigatoken_encode,
        encode_bytes=lambda instance, text: instance.encode(text).view(np.int32),
        needs_all_bytes=True,
    ),
    Engine(
        "fastokens",
        lambda module, definition: module.Tokenizer.from_json_str(definition),
        _fastokens_encode,
        looks_up_words=True,
    ),
)


class _Instance:
    def __init__(self, built: Any) -> None:
        self.built = built
        self._process, self._characters, self._probed_at = psutil.Process(), 0, 0
        self._settled = self._memory = 0

    def is_too_large(self, texts: list[str]) -> bool:
        """Now that it has encoded these too."""
        if self._process.pid != os.getpid():
            self._process, self._characters, self._probed_at = psutil.Process(), 0, 0
        settling = not self._probed_at or self._characters < SETTLING_CHARACTERS
        self._characters += sum(map(len, texts))
        if self._characters < self._probed_at + _CHARACTERS_A_PROBE:
            return False
        before, self._memory, self._probed_at = self._memory, self._process.memory_info().rss, self._characters
        self._settled = self._memory if settling else min(self._settled, self._memory)
        doubled = self._memory - before > CACHE_BYTES * _DOUBLING_SHARE
        return self._memory - self._settled > CACHE_BYTES * (1 if doubled else _MOST_GROWTH)


class Accelerated:
    def __init__(self, backend: Backend, engine: Engine) -> None:
        self._backend, self._engine = backend, engine
        self._module = importlib.import_module(engine.module)
        self._definition, stand_ins = _with_all_bytes(backend) if engine.needs_all_bytes else (backend.definition, 0)
        # Threads take turns: the rest of their work holds the GIL for longer, so a second instance would gain nothing.
        self._turn = PerProcess(threading.Lock)
        self._idle: _Instance | None = self._build()  # None while in use, so that a fork never finds it half-way
        self._normalizers = {step["type"] for step in steps_of(backend.parts.normalizer)} - {"Replace", "Prepend"}
        self._doubtful = {
            flag: np.arange(backend.vocab_size + stand_ins) >= backend.vocab_size for flag in (True, False)
        }
        for token_id in _never_merged(backend) if engine.looks_up_words else ():
            self._doubtful[True][token_id] = self._doubtful[False][token_id] = True
        doubtful = doubtful_added_tokens(backend.parts.added_tokens)
        for token in backend.parts.added_tokens:
            self._doubtful[True][token["id"]] = token["id"] in doubtful
            self._doubtful[False][token["id"]] = token["id"] in doubtful or token["special"]
        normalizes = backend.parts.normalizer not in (None, MARKS_SPACES)
        self._reads_unicode_tables = bool(normalizes or backend.parts.pre_tokenizer or doubtful)
        self._joiners: dict[int, str | None] = {}  # by id: the token, if texts can be joined by it

    def _build(self) -> _Instance:
        return _Instance(self._engine.build(self._module, self._definition))

    def encode(self, texts: list[str], parse_special: bool) -> Encoded:
        try:
            encoded, doubted = self._attempt(texts, parse_special)
        except BaseException as error:
            if not _is_panic(error):
                raise
            return self._backend.encode(texts, parse_special)  # the instance that panicked is not used again
        if not doubted:
            return encoded
        exact = self._backend.encode([texts[i] for i in doubted], parse_special)
        return encoded.replacing({i: exact.document(place) for place, i in enumerate(doubted)})

    def _attempt(self, texts: list[str], parse_special: bool) -> tuple[Encoded, list[int]]:
        """The engine's ids, and the documents for which they must not be used."""
        if not texts:
            return Encoded.of([]), []
        doubted = self._odd_unicode(texts)
        if self._engine.looks_up_words:
            doubted += [i for i, text in enumerate(texts) if BYTE_TOKEN.search(text)]
        with self._instance_for(texts) as instance:
            try:
                encoded = self._engine.encode(instance.built, texts)
            except (ValueError, RuntimeError):  # such as a byte that the vocabulary lacks
                parts = [self._one(instance, text) for text in texts]
                doubted += [i for i, ids in enumerate(parts) if ids is None]
                encoded = Encoded.of([()] * len(texts)).replacing({i: p for i, p in enumerate(parts) if p is not None})
        return encoded, sorted({*doubted, *encoded.holding(self._doubtful[parse_special])})

    @contextmanager
    def _instance_for(self, texts: list[str]) -> Iterator[_Instance]:
        with self._turn.get():
            instance, self._idle = self._idle or self._build(), None
            yield instance  # one that raises is not used again
            if not instance.is_too_large(texts):
                self._idle = instance

    def _joiner(self, token_id: int) -> str | None:
        """This special token, if texts that are joined by it get the ids that they have on their own."""
        if token_id not in self._joiners:
            parts = self._backend.parts
            token = next((token for token in parts.added_tokens if token["id"] == token_id and token["special"]), None)
            fits = token and always_parts(token, parts.added_tokens, parts.normalizer) and self._joins_exactly(token)
            self._joiners[token_id] = token["content"] if token and fits else None
        return self._joiners[token_id]

    def _joins_exactly(self, token: dict[str, Any]) -> bool:
        texts = [*AWKWARD_TEXTS, *reversed(AWKWARD_TEXTS), "a ", "b\n", " c", "\n\nd", "'s", "1", "2", ".", "", ""]
        joined = self._joined(texts, token["content"], token["id"])
        apart = wrap(self._attempt(texts, parse_special=True)[0], (), (token["id"],))
        return joined is not None and joined.equals(apart)

    def encode_joined(self, texts: list[str], token_id: int, encode: Callable[[list[str]], Encoded]) -> Encoded:
        """The ids of each text and then `token_id`, from one call. A text in doubt gets just what `encode` gives."""
        token = self._joiner(token_id)
        if not texts or token is None or (joined := self._joined(texts, token, token_id)) is None:
            return encode(texts)
        ends = joined.offsets[1:] - 1
        joined.ids[ends] = self._backend.vocab_size // 2  # an ordinary id for now, so that only typed tokens are found
        doubted = sorted({*self._odd_unicode(texts), *joined.holding(self._doubtful[False])})
        joined.ids[ends] = token_id
        if not doubted:
            return joined
        exact = encode([texts[i] for i in doubted])
        return joined.replacing({i: exact.document(place) for place, i in enumerate(doubted)})

    def _joined(self, texts: list[str], token: str, token_id: int) -> Encoded | None:
        """None if the engine cannot encode them so."""
        if self._engine.encode_bytes is None:
            return None
        whole = token.encode().join([*map(str.encode, texts), b""])
        try:
            with self._instance_for(texts) as instance:
                ids = self._engine.encode_bytes(instance.built, whole)
        except BaseException as error:
            if not isinstance(error, ValueError | RuntimeError) and not _is_panic(error):
                raise
            return None
        ends = np.flatnonzero(ids == token_id) + 1
        if len(ends) != len(texts):  # some texts hold the token themselves
            counts = np.cumsum([text.count(token) + 1 for text in texts])
            if counts[-1] != len(ends):
                return None
            ends = ends[counts - 1]
        return Encoded(ids, np.concatenate([[0], ends]))

    def _one(self, instance: _Instance, text: str) -> Any:
        try:
            return self._engine.encode(instance.built, [text]).ids
        except (ValueError, RuntimeError):
            return None

    def _odd_unicode(self, texts: list[str]) -> list[int]:
        """The libraries' Unicode tables differ in newer characters, and in how they normalize."""
        others = list(filterfalse(str.isascii, texts)) if self._reads_unicode_tables else []
        if not others or (sum(map(len, others)) <= _CHECKED_AT_ONCE and self._safe("\n".join(others))):
            return []
        return [i for i, text in enumerate(texts) if not text.isascii() and not self._safe(text)]

    def _safe(self, text: str) -> bool:
        if self._normalizers and not (self._normalizers == {"NFC"} and unicodedata.is_normalized("NFC", text)):
            return False
        if len(text) > _CHECKED_AT_ONCE:  # the check takes some twenty bytes a character
            return all(_assigned(text[i : i + _CHECKED_AT_ONCE]) for i in range(0, len(text), _CHECKED_AT_ONCE))
        return _assigned(text)

    def passes_probe(self) -> bool:
        added = [token["content"] for token in self._backend.parts.added_tokens]
        some = dict.fromkeys(added[:24] + added[:: max(1, len(added) // 24)] + added[-24:])
        texts = [*AWKWARD_TEXTS, *(f"{token}a {token} b{token}{token}\n{token} \n c{token}" for token in some)]
        encoded, doubted = self._attempt(texts, parse_special=True)
        reference = self._backend.reference()  # one text at a time, as its thread pool does not survive a fork
        return 0 not in doubted and all(
            encoded.document(i).tolist() == reference.encode(text, add_special_tokens=False).ids
            for i, text in enumerate(texts)
            if i not in doubted
        )


@lru_cache(maxsize=8)
def accelerator_for(backend: Backend) -> tuple[Accelerated | None, str]:
    """The first engine that proves exact on this tokenizer, and the reason in words."""
    if token := depends_on_normalizer(backend.parts.added_tokens, backend.parts.normalizer):
        return None, f"the reference (tokenizers), as only it finds the added token {token!r} in normalized text"
    reasons: list[str] = []
    for engine in ENGINES:
        try:
            accelerated = Accelerated(backend, engine)
            if accelerated.passes_probe():
                return accelerated, "; ".join([f"{engine.module}, which matched the reference on a probe", *reasons])
            reasons.append(f"{engine.module} differed from the reference on a probe")
        except ImportError:
            reasons.append(f"{engine.module} is not installed")
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in Rust is not an Exception
            logger.debug(f"{engine.module}: {first_line(error)}")
            reasons.append(f"{engine.module} does not support this tokenizer")
    return None, "; ".join(["the reference (tokenizers)", *reasons])


def _is_panic(error: BaseException) -> bool:
    return type(error).__name__ == "PanicException"  # from Rust; each library has a class of its own


def _with_all_bytes(backend: Backend) -> tuple[str, int]:
    """The definition with a new id for each byte that it lacks, as SmolLM2's does, and their number."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()) if backend.is_byte_level else []
    if not (missing := [byte for byte in alphabet if backend.reference().token_to_id(byte) is None]):
        return backend.definition, 0
    definition = json.loads(backend.definition)
    definition["model"]["vocab"] |= {byte: token_id for token_id, byte in enumerate(missing, backend.vocab_size)}
    return json.dumps(definition), len(missing)


def _never_merged(backend: Backend) -> list[int]:
    """The tokens that the reference does not make of their own text. Byte tokens have their use, and are left out."""
    reference = backend.reference()
    tokenize, vocabulary = reference.model.tokenize, reference.get_vocab(with_added_tokens=False)
    return [i for token, i in vocabulary.items() if len(tokenize(token)) != 1 and not BYTE_TOKEN.fullmatch(token)]


def _assigned(text: str) -> bool:
    points = np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32)
    return bool(_in_unicode_14().take(points[points >= _FIRST_UNASSIGNED]).all())


@cache
def _in_unicode_14() -> np.ndarray:
    table = np.zeros(0x110000, dtype=bool)
    for span in resources.files(__package__).joinpath("unicode14.txt").read_text().partition("\n")[2].split():
        first, last = (int(point, 16) for point in span.split("-"))
        table[first : last + 1] = True
    return table
