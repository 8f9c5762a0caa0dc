"""Keeps a marker that someone typed into a message as text: an escape goes inside it, and comes out of its ids."""

from itertools import pairwise
from typing import Any

import numpy as np

from streamdata.core.ragged import Ids
from streamdata.tokenization.base import Tokenizer, stems_of
from streamdata.tokenization.chat.turn_layout import any_of


class TypedMarkers:
    def __init__(self, tokenizer: Tokenizer, markers: dict[str, int]) -> None:
        self._tokenizer, self._markers, self._marker = tokenizer, markers, any_of(markers)
        self._stems = stems_of(markers)

    def found_in(self, values: list[Any]) -> bool:
        text = "\n".join([value if type(value) is str else text_in(value) for value in values if value])
        suspect = any(initial in text and stem in text for initial, stem in self._stems.items())
        return suspect and self._marker.search(text) is not None

    def escaped(self, value: Any, escape: str) -> Any:
        if isinstance(value, str):
            return self._marker.sub(lambda typed: typed[0][0] + escape + typed[0][1:], value)
        if isinstance(value, dict):
            return {self.escaped(key, escape): self.escaped(item, escape) for key, item in value.items()}
        return [self.escaped(item, escape) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, escape: str) -> Ids:
        markers, parts = ["", *self._marker.findall(text), ""], []
        for (before, after), between in zip(pairwise(markers), self._marker.split(text), strict=True):
            parts.append(self._encode_between(before, between, after, escape))
            parts.append(np.array([self._markers[after]] if after else [], dtype=np.int32))
        return np.concatenate(parts)

    def _encode_between(self, before: str, text: str, after: str, escape: str) -> Ids:
        """A text is encoded beside its markers, which may swallow its spaces or keep one from being added."""
        ids = self._parsed(before + text + after)
        ids = ids[bool(before) : len(ids) - bool(after)]
        if escape not in text:
            return ids
        alone, typed = (self._tokenizer.encode([one]).ids for one in (text, text.replace(escape, "")))
        # Go piece by piece unless the tokenizer can be told to ignore what is typed, and the markers change nothing.
        if not np.array_equal(ids, alone) or not self._markers.keys() <= self._tokenizer.special.keys():
            first, *others = (before + text + after).split(escape)
            typed = np.concatenate([self._parsed(first), *(self._continued(piece, escape) for piece in others)])
            typed = typed[bool(before) : len(typed) - bool(after)]
        return self._tokenizer.spell_out(typed, self._markers)

    def _continued(self, text: str, escape: str) -> Ids:
        """The ids of a text that starts in the middle of a word."""
        lead, ids = self._parsed(escape), self._parsed(escape + text)
        return ids[len(lead) :] if np.array_equal(ids[: len(lead)], lead) else self._parsed(text)

    def _parsed(self, text: str) -> Ids:
        return self._tokenizer.encode([text], parse_special=True).ids


def text_in(value: Any) -> str:
    """Every string of a JSON value, a line each."""
    found, pending = [], [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            found.append(item)
        elif isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list):
            pending += item
    return "\n".join(found)
