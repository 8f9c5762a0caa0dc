"""Finds the files of a source again from their number, total size and digest, which is all that format 1 kept."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from streamdata.continuation.accounted_source import KEEP_NUMBERS, AccountedSource
from streamdata.continuation.history import Listing
from streamdata.support.errors import StateError

_MOST_SEARCHED = 5000  # files; the search takes their number squared

Files = list[tuple[str, int]]


def old_listing(label: str, settings: dict[str, Any], sources: Sequence[AccountedSource]) -> Listing | None:
    """None if the source is gone. A lone source has no label."""
    reading = {k: v for k, v in settings.items() if not k.startswith(("files", "tokenizer", "on_error", *KEEP_NUMBERS))}
    namesakes = [source for source in sources if source.label == label or (not label and len(sources) == 1)]
    told = re.fullmatch(r"(\d+) file\(s\), (\d+) bytes, names and sizes (\w+)", settings["files"])
    for source in namesakes or sources:
        now = source.listing
        if source.location.identity == settings["files"]:
            return Listing(now.names, now.sizes, reading | ({} if told else {"content": settings["files"]}))
        if told and len(now.names) <= _MOST_SEARCHED:
            for files in _candidates(list(zip(now.names, now.sizes, strict=True)), int(told[1]), int(told[2])):
                if xxhash.xxh64_hexdigest("\n".join(f"{name}\t{size}" for name, size in files).encode()) == told[3]:
                    return Listing([name for name, _ in files], [size for _, size in files], reading)
    if namesakes and label:
        raise StateError(
            f"continue_from: this state has format 1, which does not name its files, and those of '{label}' have "
            "changed too much to tell which were used. With the old config and files, load it and save it again: that "
            "state can be continued. Or give the source another name, to start it anew."
        )
    return None


def _candidates(files: Files, count: int, total: int) -> Iterator[Files]:
    """The listing as it was, if a run of files has been added, one has another size, or a numbered one is gone."""
    added, lost_bytes = len(files) - count, total - sum(size for _, size in files)
    for place, (name, size) in enumerate(files):
        if added > 0:
            yield files[:place] + files[place + added :]
        elif added == 0:
            yield [*files[:place], (name, size + lost_bytes), *files[place + 1 :]]
        elif added == -1:
            for digits in re.finditer(r"\d+", name):
                for step in (-1, 1):
                    gone = f"{name[: digits.start()]}{int(digits[0]) + step:0{len(digits[0])}}{name[digits.end() :]}"
                    yield [*files[: place + (step > 0)], (gone, lost_bytes), *files[place + (step > 0) :]]
