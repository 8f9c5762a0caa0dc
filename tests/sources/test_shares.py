import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamdata as sd
from streamdata.core.keyed import POINTS
from streamdata.sources.shares import Shares, scatter
from tests.helpers.data import write_shards
from tests.sources.reading import assert_lanes_split, put, sizes

WEIGHTS = st.integers(0, 9) | st.integers(0, 1 << 40)


@given(
    files=st.lists(st.lists(WEIGHTS, min_size=1, max_size=5), min_size=1, max_size=8),
    lanes=st.integers(1, 9) | st.just(64),
    slots=st.integers(0, 6),
)
def test_the_lanes_tile_every_unit(files, lanes, slots):
    file_sizes = np.array(list(map(sum, files)))
    owned = {(file, unit): [] for file, weights in enumerate(files) for unit, weight in enumerate(weights) if weight}
    for lane in range(lanes):
        pieces = Shares(file_sizes, lanes).of(lane)
        assert pieces.weights.sum() == file_sizes.sum()  # equal spans, in bytes times lanes
        for part in scatter(pieces, slots, key=lane) if slots else [pieces]:
            for piece, file in enumerate(part.files.tolist()):
                for share in part.units(piece, files[file], lane if slots else None):
                    owned[file, share.unit].append((share.low, share.high))
    for spans in owned.values():
        lows, highs = zip(*sorted(spans), strict=True)
        assert (*lows, POINTS) == (0, *highs)


@given(
    counts=st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any),
    lanes=st.integers(1, 6),
    unit=st.integers(5, 60),
    shuffled=st.booleans(),
)
def test_every_record_once_for_any_files_and_lanes(tmp_path, counts, lanes, unit, shuffled):
    shutil.rmtree(tmp_path)
    files = [[f"{file} {i} " + "x" * (i * 7 % 11) for i in range(count)] for file, count in enumerate(counts)]
    for number, lines in enumerate(files):
        put(tmp_path / f"{number}.txt", "\n".join(lines))
    stream = sd.source(tmp_path).shuffle(4) if shuffled else sd.source(tmp_path)
    with sizes(unit=unit):
        assert_lanes_split(stream, [{"text": line} for lines in files for line in lines], lanes)


def test_the_first_passes_of_all_lanes_are_one_epoch_in_near_equal_parts(tmp_path):
    expected = write_shards(tmp_path, 89)
    rows = assert_lanes_split(sd.source(tmp_path), expected, lanes=8)
    # A lane's first pass ends where it goes on to the share that the next lane began with.
    firsts = [rows[lane][: rows[lane].index(rows[(lane + 1) % 8][0])] for lane in range(8)]
    assert sorted(row for first in firsts for row in first) == sorted(rows[0])
    assert all(10 <= len(first) <= 12 for first in firsts)


def test_files_are_dealt_to_the_lanes(tmp_path):
    for number in range(8):
        put(tmp_path / f"{number}.txt", str(number))
    rows = [record["text"] for record in sd.source(tmp_path).steps(2, global_batch_size=4, lanes=4)]
    assert [rows[lane::4] for lane in range(4)] == [["3", "4"], ["1", "6"], ["0", "7"], ["2", "5"]]


@pytest.mark.parametrize(("files", "records", "lanes"), [(16, 1, 8), (48, 2, 8), (320, 1, 8), (192, 1, 6), (64, 3, 16)])
def test_a_pass_of_steps_over_files_of_few_records_has_each_once(tmp_path, files, records, lanes):
    lines = [[f"{file:03} {line}" for line in range(records)] for file in range(files)]
    for number, own in enumerate(lines):
        put(tmp_path / f"{number:03}.txt", "\n".join(own))
    stream = sd.source(tmp_path).steps(files * records // lanes, global_batch_size=lanes, lanes=lanes)
    assert sorted(record["text"] for record in stream) == [line for own in lines for line in own]
