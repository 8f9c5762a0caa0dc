"""The editions of the row order. Each is a row of values, so that a better default never changes a stored run."""

from typing import Literal, NamedTuple

HoldoutRule = Literal["record", "content"]


class Edition(NamedTuple):
    number: int
    alike_shares: bool  # each lane gets strips from all over a source, and not one stretch of it
    open_units: int  # how many units a shuffle reads side by side, over all lanes
    shuffle_buffer: int  # the default number of records in a shuffle's window, over all lanes
    shuffle_by_share: bool  # the inputs of a mix divide those two among them by their shares
    shuffle_keeps_sizes: bool  # a shuffled record takes up its own part of the pass, not that of the one it replaces
    uniform_sample: bool  # otherwise `sample` takes the first records of a few units
    staggered_mixes: bool  # lanes stand at different places in a mix's sequence, so that each step has its shares
    restarts_mixes: bool  # a weighted mix ends by its `until` rule, and the next pass opens it from the start
    spans_keep_lanes: bool  # under `epochs` a span is its own lane, evened out; else a cut of the lanes end to end
    holdout: HoldoutRule  # what `holdout` hashes
    limit_stops_reading: bool  # under `validation(limit=)`, a shuffle's window counts the training records too
    whole_chats: bool  # `pack` keeps conversations whole and apart
    settles_past: bool  # a continued run starts from one flat account of use, and its tokens and insertions go on


EDITIONS = {
    1: Edition(
        number=1,
        alike_shares=False,
        open_units=32,
        shuffle_buffer=10_000,
        shuffle_by_share=False,
        shuffle_keeps_sizes=False,
        uniform_sample=False,
        staggered_mixes=False,
        restarts_mixes=True,
        spans_keep_lanes=False,
        holdout="record",
        limit_stops_reading=False,
        whole_chats=False,
        settles_past=False,
    ),
    2: Edition(
        number=2,
        alike_shares=True,
        open_units=64,
        shuffle_buffer=110_000,
        shuffle_by_share=True,
        shuffle_keeps_sizes=True,
        uniform_sample=True,
        staggered_mixes=True,
        restarts_mixes=False,
        spans_keep_lanes=True,
        holdout="content",
        limit_stops_reading=True,
        whole_chats=True,
        settles_past=True,
    ),
}
FIRST, PRESENT = EDITIONS[1], EDITIONS[2]
