"""Finds phrases in text. A phrase is `n` words in a row of a passage, or the whole of a shorter one.

It is found wherever its letters stand between two edges of words, however they are spaced in between. Phrases are
grouped by length, from one power of two to the next. At each word of a text, that many letters are tried as the
opening of a phrase, and only then the words at which it could end. Hashes just narrow the search: the letters decide.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from streamdata.contamination.hashes import Sieve, SpanHashes
from streamdata.contamination.words import Words
from streamdata.core.ragged import Indices, offsets_of
from streamdata.support.errors import ConfigError

_WINDOW_WORDS = 1 << 14  # so that the arrays stay in the processor's cache, however long a text is
_LETTERS_IN_A_WORD = 5  # a text is cut by its letters, since one word may be megabytes of base64
_MOST_LETTERS = (1 << 32) - 1


class Match(NamedTuple):
    text: int
    start: int  # among the letters of that text
    stop: int
    passage: int
    words: range  # of all passages


class PhraseIndex:
    def __init__(self, passages: Iterable[Words], n: int) -> None:
        self._n, self._letters = n, bytearray()
        starts, bounds = array("I", [0]), array("q", [0])
        for words in passages:
            if len(self._letters) + len(words.letters) > _MOST_LETTERS:
                raise ConfigError("The benchmarks hold over 4 GiB of text. Name only their test sets.")
            bounds.frombytes((words.bounds[1:] + len(starts) - 1).tobytes())
            starts.frombytes((words.starts[1:] + len(self._letters)).astype(np.uint32).tobytes())
            self._letters += words.letters
        self._starts, self.bounds = np.frombuffer(starts, np.uint32), np.frombuffer(bounds, np.int64)
        self._word_bits = np.uint64(len(self._starts).bit_length())

        counts: Counter[int] = Counter()
        for _, begins, ends in self._phrases():
            groups, sizes = np.unique(_group_of(ends - begins), return_counts=True)
            counts.update(dict(zip(groups.tolist(), sizes.tolist(), strict=True)))
        self._openings = {length: Sieve(count) for length, count in counts.items()}
        self._wholes = Sieve(counts.total())
        self._keys = np.empty(counts.total(), np.uint64)  # a phrase's hash, with its first word in the low bits
        self._fill()

    def _phrases(self) -> Iterator[tuple[Indices, Indices, Indices]]:
        """The first word of each, and the span of its letters."""
        for window in range(0, len(self._starts) - 1, _WINDOW_WORDS):
            firsts = np.arange(window, min(window + _WINDOW_WORDS, len(self._starts) - 1))
            passages = np.searchsorted(self.bounds, firsts, side="right") - 1
            stops = np.minimum(firsts + self._n, self.bounds[passages + 1])
            if (whole := (stops - firsts == self._n) | (firsts == self.bounds[passages])).any():
                firsts, stops = firsts[whole], stops[whole]
                yield firsts, self._starts[firsts].astype(np.int64), self._starts[stops].astype(np.int64)

    def _fill(self) -> None:
        filled = 0
        for firsts, begins, ends in self._phrases():
            spans, groups = SpanHashes(self._letters, int(begins[0]), int(ends[-1])), _group_of(ends - begins)
            openings, wholes = spans.of(begins, begins + groups), spans.of(begins, ends)
            for length, sieve in self._openings.items():
                sieve.add(openings[groups == length])
            self._wholes.add(wholes)
            wholes = wholes >> self._word_bits << self._word_bits
            self._keys[filled : filled + len(firsts)] = wholes | firsts.view(np.uint64)
            filled += len(firsts)
        self._keys.sort()

    def digest(self) -> str:
        """Of the passages as they are compared, so it is the same in every format and mirror."""
        total = xxhash.xxh3_64(self._letters)
        total.update(self._starts.astype("<u4", copy=False).data)
        total.update(self.bounds.astype("<i8", copy=False).data)
        return total.hexdigest()

    def holding(self, words: Words) -> NDArray[np.bool_]:
        """For each text, whether it holds a phrase."""
        found = np.zeros(len(words.bounds) - 1, dtype=bool)
        for text, start, stop, low, high in self._candidates(words):
            found[text] = found[text] or any(self._spelled(words.letters[start:stop], low, high))
        return found

    def matches(self, words: Words) -> Iterator[Match]:
        for text, start, stop, low, high in self._candidates(words):
            before = int(words.starts[words.bounds[text]])
            for passage, own in self._spelled(words.letters[start:stop], low, high):
                yield Match(text, start - before, stop - before, passage, own)

    def _spelled(self, letters: bytes, low: int, high: int) -> Iterator[tuple[int, range]]:
        """The phrases among `_keys[low:high]` that have these very letters."""
        for key in self._keys[low:high]:
            first = int(key) % (1 << int(self._word_bits))
            passage = int(self.bounds.searchsorted(first, side="right")) - 1
            stop = min(first + self._n, int(self.bounds[passage + 1]))
            if self._letters[self._starts[first] : self._starts[stop]] == letters:
                yield passage, range(first, stop)

    def _candidates(self, words: Words) -> Iterator[tuple[int, int, int, int, int]]:
        """Each span with the hash of a phrase: its text, its letters, and the range of `_keys` with that hash."""
        starts, count = words.starts, len(words.starts) - 1
        windows = np.searchsorted(starts, range(0, len(words.letters), _LETTERS_IN_A_WORD * _WINDOW_WORDS)).tolist()
        for window, end in pairwise(sorted({*windows, count}) if self._openings else ()):
            own = starts[window:end]
            spans = SpanHashes(words.letters, int(own[0]), int(own[-1]) + 2 * max(self._openings))
            opened = {size: sieve.passing(spans.of(own, own + size)) for size, sieve in self._openings.items()}
            firsts = window + np.concatenate(list(opened.values()))
            sizes = np.repeat(list(opened), list(map(len, opened.values())))
            texts = np.searchsorted(words.bounds, firsts, side="right") - 1
            nearest = np.searchsorted(starts, starts[firsts] + sizes)
            beyond = np.minimum(np.searchsorted(starts, starts[firsts] + 2 * sizes), words.bounds[texts + 1] + 1)
            tries = np.maximum(0, beyond - nearest)
            which = np.repeat(np.arange(len(firsts)), tries)
            begins = starts[firsts][which]
            ends = starts[np.arange(len(which)) + (nearest - offsets_of(tries)[:-1])[which]]
            hashes = spans.of(begins, ends)
            passing = self._wholes.passing(hashes)
            lowest = hashes[passing] >> self._word_bits << self._word_bits
            lows = np.searchsorted(self._keys, lowest)
            known = (self._keys.take(lows, mode="clip") ^ lowest) >> self._word_bits == 0
            highs = np.searchsorted(self._keys, lowest[known] | np.uint64((1 << int(self._word_bits)) - 1), "right")
            kept = passing[known]
            columns = (texts[which[kept]], begins[kept], ends[kept], lows[known], highs)
            yield from zip(*(column.tolist() for column in columns), strict=True)


def _group_of(lengths: Indices) -> Indices:
    """The greatest power of two within each."""
    return np.asarray(np.int64(1) << (np.frexp(lengths)[1] - 1))
