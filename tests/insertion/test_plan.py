import json
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamdata as sd
from tests.helpers.data import batch_rows, rows_of, write_jsonl, write_shards
from tests.helpers.jobs import ROOT, run_script


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("insertions")
    write_shards(folder / "web", 50)
    return folder


def run(folder, length=64, steps=50, batch=4):
    return sd.source(folder / "web").tokenize("bytes").pack(length).steps(steps, global_batch_size=batch)


def items(folder, name, lengths, **options):
    file = write_jsonl(folder / f"{name}.jsonl", [[65 + n % 20] * length for n, length in enumerate(lengths)])
    return {"type": "add-tokens-from-file", "file": file, **options}


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=8),
    st.sampled_from([1, 2, 2.5, 7, 0.5]),
    st.sampled_from([0, 1, 63, 2**40 + 17]),
    st.integers(3500, 9000),
    st.lists(st.integers(0, 3000), max_size=5),
    st.integers(0, 99),
)
def test_no_overlap_no_split_inside_the_range_and_exact_counts(folder, lengths, times, low, width, pinned, seed):
    ranged = items(folder, "ranged", lengths, repetitions=times, mode="random-range")
    experiments = [ranged | {"start_token": low, "end_token": low + width}]
    if pinned:
        file = write_jsonl(folder / "pinned.jsonl", [{"text": "x" * 70, "position": low + p} for p in pinned])
        experiments.append({"type": "add-texts-from-file", "file": file, "mode": "explicit"})
    ledger = list(run(folder, steps=2**33).inject(*experiments, seed=seed).ledger())
    drawn = [row for row in ledger if row["experiment"] == "ranged"]
    used = Counter(p for row in ledger for p in range(row["position"], row["position"] + row["length"]))
    for row in drawn:
        start, stop = row["position"], row["position"] + lengths[row["item"]] + 2
        assert low <= start < stop <= low + width
        assert start // 64 == (stop - 1) // 64
        assert all(used[position] == 1 for position in range(start, stop))
    counts = Counter(row["item"] for row in drawn)
    assert len(drawn) == int(times * len(lengths) + 0.5)
    assert all(int(times) <= counts[item] <= -(-times // 1) for item in range(len(lengths)))


def test_positions_are_uniform_over_a_run_past_2_to_the_40(folder):
    stream = run(folder, 4096, 2**20, 1024).inject(items(folder, "many", [50] * 100, repetitions=500))
    positions = stream.ledger().to_arrow()["position"].to_numpy()
    assert positions.max() > 2**41
    counts = np.bincount(positions * 50 // 2**42)
    assert ((counts - 1000) ** 2 / 1000).sum() < 85  # chi-squared with 49 degrees of freedom, at p = 0.001


def test_a_crowded_range_is_filled_to_the_last_row(folder):
    ledger = run(folder).inject(items(folder, "full", [62], repetitions=200)).ledger()
    assert [row["position"] for row in ledger] == list(range(0, 200 * 64, 64))
    ledger = list(run(folder).inject(items(folder, "dense", [3, 8, 13], repetitions=230)).ledger())
    assert len(ledger) == 690
    assert all(a["position"] + a["length"] <= b["position"] for a, b in pairwise(ledger))


def test_appending_an_experiment_moves_nothing(folder):
    first, second = (items(folder, name, [10] * 5, repetitions=30) for name in ("first", "second"))
    both = run(folder).inject(first, second).ledger()
    assert [row for row in both if row["experiment"] == "first"] == list(run(folder).inject(first).ledger())


def test_the_seed_is_the_streams_unless_given(folder):
    probes = items(folder, "probes", [5], repetitions=9)
    by_stream = list(run(folder).inject(probes).with_seed(7).ledger())
    assert by_stream == list(run(folder).inject(probes, seed=7).ledger()) != list(run(folder).inject(probes).ledger())


def test_insertions_may_be_added_ahead_of_the_cursor_but_not_behind_it(folder):
    past = items(folder, "past", [5] * 4, repetitions=10)
    loader = run(folder).inject(past).loader(4)
    seen = batch_rows(islice(loader, 20))

    def added(start):
        return items(folder, "new", [5], repetitions=200, mode="random-range", start_step=start, end_step=50)

    branch = run(folder).inject(past, added(20))
    resumed = branch.loader(4)
    resumed.load_state_dict(loader.state_dict())
    assert seen + batch_rows(resumed) == rows_of(branch)
    edited = items(folder, "edited", [6] * 4, repetitions=10) | {"name": "past"}
    for other in (run(folder), run(folder).inject(past, added(19)), run(folder).inject(edited)):
        with pytest.raises(sd.StateError, match=r"insertions behind the cursor differ.*start_step 20"):
            other.loader(4).load_state_dict(loader.state_dict())


def test_the_canary_example_finds_removes_and_doses_its_benchmark(tmp_path):
    output = run_script(ROOT / "examples" / "canaries.py", "--steps=100", f"--out={tmp_path}")
    assert set(pq.read_table(tmp_path / "hits.parquet")["item"].to_pylist()) == {0, 4, 9}
    assert len(pq.read_table(tmp_path / "hits-left.parquet")) == 0
    assert output.count("OK: no differences.") == 2
    control, treatment = json.loads((tmp_path / "losses.json").read_text()).values()
    assert treatment["0"] > treatment["32"] > treatment["128"]
    assert treatment["128"] < control["128"] - 0.5
    assert (tmp_path / "canaries.png").read_bytes().startswith(b"\x89PNG")
