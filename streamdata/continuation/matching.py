"""Which of a source's files are those of an earlier run. A mirror has other paths, so names and sizes must tell."""

from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache

from streamdata.continuation.history import History, Listing
from streamdata.core.keyed import make_key
from streamdata.core.reach import short_signature
from streamdata.sources.catalog import Catalog
from streamdata.sources.formats.base import UnreadableError

_MOST_CHECKED = 8


def same_files(listing: Listing, catalog: Catalog, history: History, *, namesake: bool = True) -> list[int]:
    """For each file, its number in the history, or -1. In doubt it counts as new, which loses nothing."""
    old = history.listing
    if listing.reading != old.reading:
        return [-1] * len(listing.names)
    signatures = {marks.file: marks.signature for stint in history.stints for marks in stint.until.marked.values()}
    signatures |= history.account.signatures if history.account else {}

    @cache
    def agrees(file: int, number: int) -> bool | None:
        """By its first bytes, which a state knows of the files that were open."""
        with suppress(UnreadableError):
            return short_signature(catalog.open(file).signature) == signatures[number] if number in signatures else None
        return None

    pairs = _by_name(listing, catalog, old)
    claims = Counter(number for _, number in pairs)
    pairs = [(file, number) for file, number in pairs if claims[number] == 1 or agrees(file, number)]
    verdicts = {pair: agrees(*pair) for pair in [pair for pair in pairs if pair[1] in signatures][:_MOST_CHECKED]}
    if False in verdicts.values() and True not in verdicts.values():  # other data under the same names
        return [-1] * len(listing.names)
    if not namesake and True not in verdicts.values():
        # Shards of equal size have the same names in many corpora.
        sizes = Counter(old.sizes)
        pairs = [
            (file, number)
            for file, number in pairs
            if sizes[old.sizes[number]] == 1 < len(sizes) or home_of(catalog, file, old.names[number]) == history.home
        ]
    files = {number: file for file, number in pairs if verdicts.get((file, number)) is not False}
    numbers = {file: number for number, file in files.items()}
    return [numbers.get(file, -1) for file in range(len(listing.names))]


def home_of(catalog: Catalog, file: int, name: str) -> int:
    """A digest of the folder in which the file has this name."""
    return make_key(catalog.home(file, name).encode(errors="replace").decode())


def _by_name(listing: Listing, catalog: Catalog, old: Listing) -> list[tuple[int, int]]:
    """Names start below the folder that all files share, and that folder moves when files come or go."""
    exact = {file: number for number, file in enumerate(zip(old.names, old.sizes, strict=True))}
    numbers = [exact.pop(file, -1) for file in zip(listing.names, listing.sizes, strict=True)]
    others: dict[tuple[str, int], list[int]] = defaultdict(list)
    for (name, size), number in exact.items():
        others[name.rpartition("/")[2], size].append(number)
    for file in (file for file, number in enumerate(numbers) if number < 0):
        name = listing.names[file]
        alike = others.get((name.rpartition("/")[2], listing.sizes[file]), [])
        fitting = [n for n in alike if catalog.show(file).partition("?")[0].endswith(f"/{old.names[n]}")]
        fitting = fitting or [n for n in alike if old.names[n].endswith(f"/{name}")]
        numbers[file] = fitting[0] if len(fitting) == 1 else -1
    return [(file, number) for file, number in enumerate(numbers) if number >= 0]
