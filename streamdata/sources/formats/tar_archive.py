"""A tar archive of ordinary files, each in its own format. It can only be read from its start, so it is one unit."""

import posixpath
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from operator import attrgetter

import numpy as np

from streamdata.sources.formats.base import Need, Parcel, UnreadableError
from streamdata.sources.formats.content import Content, releasing, take
from streamdata.sources.formats.members import FormatCheck, ReadContent, matching, no_member_matches
from streamdata.sources.formats.names import SHARD_INDEX, format_named, holds_many_records
from streamdata.sources.formats.tar_members import TarMember, tar_members
from streamdata.sources.options import SourceOptions
from streamdata.support.log import warn

_SEEN_AHEAD_BYTES = 1 << 18
_PLACES = 1 << 36  # of each member; what a place has beyond that is the member's number


def holds_ordinary_files(content: Content, options: SourceOptions) -> bool:
    """Rather than WebDataset's records. Unless an option says, the first table does, if it stands alone."""
    if options.format == "webdataset":
        return False
    for_text = options.sample_by != "line" or (options.separator is not None and options.format != "tokens")
    if options.members or for_text or options.format not in {None, "tokens"}:
        return True
    ahead = take(content.blocks, _SEEN_AHEAD_BYTES)
    content.blocks = chain(releasing([ahead]), content.blocks)
    members: list[TarMember] = []
    with suppress(UnreadableError):  # a beginning is truncated by its nature
        members.extend(tar_members(iter([ahead[:_SEEN_AHEAD_BYTES]]), options))
    groups = ([holds_many_records(member.name) for member in group] for _, group in groupby(members, attrgetter("key")))
    return all(next(filter(any, groups), [False]))


def member_and_place(place: int) -> tuple[int, int | None]:
    """The member's number, from 1, and the place within it. Member 0 stands for a file that is no such archive."""
    member, within = divmod(abs(place), _PLACES)
    return member, (within if place > 0 else -within) or None


def read_tar(
    content: Content, shown: str, packed_bytes: int, options: SourceOptions, need: Need, read_content: ReadContent
) -> Iterator[Parcel]:
    for number, member in _chosen(tar_members(content.blocks, options, need.parcel_bytes), shown, options):
        base = 0 if options.reads_items else number * _PLACES  # a ledger shows places as lines
        try:
            inner = Content(member.blocks, member.size)
            if posixpath.basename(member.name) == SHARD_INDEX and inner.head.startswith(b'{"shards"'):
                continue
            for parcel in read_content(inner, member.name, packed_bytes, options, need):
                edges = np.minimum([parcel.starts, parcel.starts + parcel.sizes], parcel.total)
                starts, stops = member.start + (edges * (member.size / parcel.total)).astype(np.int64)
                sizes, places = np.maximum(1, stops - starts), parcel.places + np.sign(parcel.places) * base
                yield parcel._replace(starts=starts, sizes=sizes, total=content.total, places=places)
        except UnreadableError as fault:
            place = fault.place or 0
            raise UnreadableError(str(fault), place + number * _PLACES * (-1 if place < 0 else 1)) from None


def _chosen(members: Iterator[TarMember], shown: str, options: SourceOptions) -> Iterator[tuple[int, TarMember]]:
    pattern, formats = options.members, FormatCheck()
    first_names: list[str] = []
    passed: list[str] = []
    any_chosen = False
    for number, member in enumerate(members, 1):
        name = unicodedata.normalize("NFC", member.name)
        first_names += [name][: 5 - len(first_names)]
        if pattern is None or pattern.startswith("!"):
            if pattern and matching([name], pattern[1:]):
                continue
            if not format_named(name):
                passed.append(name)
                continue
            if pattern is None:
                formats.add(name)
        elif not matching([name], pattern):
            continue
        any_chosen = True
        yield number, member
    if not any_chosen:
        raise no_member_matches(first_names)
    if passed:
        warn(f"{shown}: passing over {len(passed)} member(s) not named as data, as {passed[0]}.")
