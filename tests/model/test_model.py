"""Random trees of stages, run, resumed and continued, against an oracle that shares no code with the library.

MODEL_CASES=2000 runs more cases than the usual few, and MODEL_FIRST says where their seeds start.
"""

import json
import math
import os
import random
import re
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from unittest.mock import patch

import pytest

import streamdata as sd
from tests.model.world import (
    FILE_SIZES,
    LONGEST,
    PROBES,
    Branch,
    Tree,
    World,
    children,
    draw_branch,
    draw_tree,
    is_even,
    is_good,
    is_odd,
)
from tests.runtime.test_one_stream import other_chunk_sizes

FIRST = int(os.environ.get("MODEL_FIRST", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("MODEL_CASES", 40)))
BATCH = 12
REPETITIONS = 6
BEST_FIT_ROWS = 4  # that a lane packs at a time


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"))


@pytest.fixture(autouse=True)
def little_reading_ahead(monkeypatch):
    """The sources are tiny, and would be gone through hundreds of times for rows that are never taken."""
    monkeypatch.setattr("streamdata.transforms.rows.pack.BEST_FIT_WINDOW_ROWS", BEST_FIT_ROWS)
    monkeypatch.setattr("streamdata.runtime.lanes.rounds.LANE_ROUND_TOKENS", 128)
    monkeypatch.setattr("streamdata.runtime.lanes.rounds.LANE_ROUND_ITEMS", 16)
    monkeypatch.setattr("streamdata.runtime.lanes.rounds._MOST_THREADS", 1)
    monkeypatch.setattr("streamdata.core.cursor._MOST_CHUNKS_AHEAD", 0)


@dataclass
class Case:
    world: World
    seed: int
    capped: bool = False
    rng: random.Random = field(init=False)

    def __post_init__(self):
        self.rng = rng = random.Random(self.seed)
        names = rng.sample(sorted(FILE_SIZES), rng.randint(1, 3))
        alone = len(names) == 1 and not self.capped
        self.branches = {name: draw_branch(self.world, name, rng, self.seed, alone=alone) for name in names}
        self.tokens, self.last_stage = rng.random() < 0.6, rng.choice([None, None, "filter", "flat_map"])
        self.keeps = rng.random() < 0.3
        long_enough = all(any(r["good"] and r["length"] > 1 for r in b.records) for b in self.branches.values())
        if self.tokens and long_enough and rng.random() < 0.15:
            self.last_stage = "min_tokens"
        self.per_pass = {name: self._through_last_stage(branch).per_pass for name, branch in self.branches.items()}

    def _through_last_stage(self, branch):
        if self.last_stage == "filter":
            return Branch(None, list(filter(is_good, branch.records)))
        if self.last_stage == "flat_map":
            return Branch(None, [child for record in branch.records for child in children(record)])
        if self.last_stage == "min_tokens":
            return Branch(None, [record for record in branch.records if record["length"] >= 2])
        return branch

    def rows(self, tree, strategy, length):
        stream = tree.stream
        if self.last_stage in {"filter", "flat_map"}:
            stream = stream.filter(is_good) if self.last_stage == "filter" else stream.flat_map(children)
        if not self.tokens:
            return stream
        stream = stream.tokenize(self.world.tokenizer, column="body", separator=False, keep=["id"] * self.keeps)
        stream = stream.filter(min_tokens=2) if self.last_stage == "min_tokens" else stream
        return stream.pad(length) if strategy == "pad" else stream.pack(length, strategy=strategy)

    def draw_rows(self, tree):
        strategy = self.rng.choice(["concat", "best_fit", "pad"]) if self.tokens else "pad"
        length = self.rng.choice([LONGEST, LONGEST + 1, LONGEST + 5])
        return self.rows(tree, strategy, length), strategy, length

    def words(self, loader, batches=None):
        """For each row, the ids in it: once for a record, and once for each token."""
        found = []
        for batch in islice(loader, batches):
            if self.tokens:
                found += [[self.world.words[token] for token in row if token > 0] for row in batch["labels"].tolist()]
                for piece in loader.documents() if self.keeps else ():
                    held = batch["input_ids"][piece["row"], piece["start"] : piece["stop"]].tolist()
                    assert {self.world.words[token] for token in held} <= {piece["columns"]["id"], *PROBES}
            else:
                found += [[name] for name in batch["id"]]
        return found

    def times(self, rows):
        """How often each record is in these rows. It is no whole number if the first or last rows cut it."""
        counts = Counter(word for row in rows for word in row if word not in PROBES)
        return Counter({name: n / (self.world.lengths[name] if self.tokens else 1) for name, n in counts.items()})

    def epochs(self, stream, count, lanes):
        """No row may come twice, and only tokens can be padded."""
        size = {"global_batch_size": BATCH, "tail": "pad"} if self.tokens else {"global_batch_size": 1}
        return stream.epochs(count, lanes=lanes, **size)


def source_of(name):
    return re.match("[a-z]+", name)[0]


def assert_least_used_first(per_pass, times, lanes, ahead):
    """With one lane, exactly. Otherwise a lane's share has more or fewer records than others', as chance has it."""
    assert set(times) <= set(per_pass)
    passes = [times[name] / copies for name, copies in per_pass.items()]
    size, whole = per_pass.total(), math.floor((times.total() - ahead) / per_pass.total())
    lagging = sum(max(0, whole * copies - times[name]) for name, copies in per_pass.items())
    if lanes == 1 and not ahead:
        assert math.ceil(max(passes)) - math.floor(min(passes)) <= 1
    else:
        lumps = max(per_pass.values()) * size / len({name.split("c")[0] for name in per_pass})
        assert lagging <= 2 * math.sqrt(lanes * lumps * size) + 2 * lanes


@pytest.mark.parametrize("seed", SEEDS)
def test_the_least_used_record_comes_first_and_a_mix_has_its_shares(world, seed):
    case = Case(world, seed)
    rng, tree = case.rng, draw_tree(case.branches, case.rng, tokens=case.tokens)
    (rows, strategy, length), lanes = case.draw_rows(tree), rng.choice([1, 1, 2, 3, 8])
    ending, count = rng.choice(["steps", "steps", "epochs", "loop"]), rng.randint(1, 3)
    if ending == "steps":
        found = case.words(rows.steps(rng.randint(3, 30), global_batch_size=BATCH, lanes=lanes).loader(BATCH))
    elif ending == "epochs":
        found = case.words(case.epochs(rows, count, lanes).loader())
    else:
        found, lanes = [row for epoch in range(count) for row in case.words(rows.with_epoch(epoch).loader(BATCH))], 1

    times = case.times(found)
    if ending != "steps" and not tree.weighted:
        assert times == {name: count * n for per_pass in case.per_pass.values() for name, n in per_pass.items()}
    ahead = lanes * BEST_FIT_ROWS * length if ending == "steps" and strategy == "best_fit" else 0
    for source, per_pass in case.per_pass.items():
        of_source = Counter({name: n for name, n in times.items() if source_of(name) == source})
        assert_least_used_first(per_pass, of_source, lanes, ahead)

    def amounts(counts):
        return Counter({name: n * (world.lengths[name] if tree.by == "tokens" else 1) for name, n in counts.items()})

    for sources, share in tree.shares.items() if tree.shares and not ahead else ():
        given = sum(n for name, n in amounts(times).items() if source_of(name) in sources)
        assert abs(given - share * amounts(times).total()) <= 3 * lanes * (LONGEST if tree.by == "tokens" else 1)
        for step in range(0, len(found), BATCH) if (ending, strategy, tree.by) == ("steps", "pad", "documents") else ():
            assert abs(sum(source_of(row[0]) in sources for row in found[step : step + BATCH]) - share * BATCH) <= 2


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_caps_hold_over_resumes_and_continued_runs(world, seed):
    case, state, used = Case(world, 10**6 + seed, capped=True), None, Counter()
    rng, inputs = case.rng, {name: branch.stream for name, branch in case.branches.items()}
    free = next(name for name in FILE_SIZES if name not in inputs)
    inputs[free] = world.source(free, "jsonl")
    caps = {name: rng.choice([0.5, 1, 1.5, 2]) for name in case.branches}
    for _ in range(rng.randint(1, 3)):
        first, steps, lanes = state["step"] if state else 0, rng.randint(10, 40), rng.choice([1, 1, 2, 3])
        weights = {name: rng.choice([1, 5, {0: 1, first + steps // 2: 4}]) for name in inputs}
        ramp = rng.random() < 0.5 and any(isinstance(weight, dict) for weight in weights.values())
        by = rng.choice(["documents", "tokens"][: 1 + case.tokens])
        mix = sd.interleave(inputs, weights=weights, by=by, max_passes=caps, ramp=ramp)
        rows, _, length = case.draw_rows(Tree(mix.shuffle() if rng.random() < 0.5 else mix, set(inputs)))
        budget = {"num_tokens": steps * BATCH * length - 1} if case.tokens else {"num_steps": steps}
        bare = rows.steps(**budget, global_batch_size=BATCH, lanes=lanes)
        stream = bare if state is None else bare.continue_from(state)
        assert len(stream) == steps * BATCH
        found, state = stop_and_resume(case, stream, bare, rng.choice([steps, rng.randint(1, steps)]))
        used.update(case.times(found))
    for source, per_pass in case.per_pass.items():
        assert {name for name in used if source_of(name) == source} <= set(per_pass)
        assert all(used[name] <= math.ceil(caps[source]) * copies + 1e-9 for name, copies in per_pass.items())


def stop_and_resume(case, stream, bare, steps):
    """The rows of so many steps and the state after them, with a change of layout on the way."""
    rng, size = case.rng, round(stream.loader().batches_per_step)
    first, expected = rng.randint(0, steps), case.words(stream.loader(size), steps)
    world_size = rng.choice([n for n in (1, 2, 3) if size % n == 0])
    ranks = [stream.shard(rank, world_size).loader(size // world_size) for rank in range(world_size)]
    for loader in ranks:
        loader.seek(loader.step + first) if seeks(case, first) else case.words(loader, first)
    loader = rng.choice([stream, bare]).loader(size)
    loader.load_state_dict(json.loads(json.dumps([rank.state_dict() for rank in ranks])))
    assert case.words(loader, steps - first) == expected[first * size :]
    return expected, json.loads(json.dumps(loader.state_dict()))


def seeks(case, first):
    return (case.seed + first) % 3 == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_a_chain_of_continued_runs_repeats_and_loses_nothing(world, seed):
    case, state = Case(world, -1 - seed), None
    rng, used, cut, inserted = case.rng, Counter(), Counter(), Counter()
    experiment = {"type": "add-texts-from-file", "file": world.folder / "probes.jsonl", "repetitions": REPETITIONS}
    experiment |= {"add_eos": False}
    inserts, tokens_trained, positions = case.tokens and rng.random() < 0.4, 0, []
    lanes_apart = False

    def ended(stream):
        return stream if state is None else stream.continue_from(state)

    def note(stream, rows, length):
        nonlocal tokens_trained
        for number, row in enumerate(rows):
            inserted.update(word for word in row if word in PROBES)
            positions.extend(tokens_trained + number * length for word in row if word in PROBES)
        tokens_trained += len(rows) * length

    with ExitStack() as stack:
        if rng.random() < 0.35:
            stack.enter_context(other_chunk_sizes(rng.randint(4, 12)))
        if rng.random() < 0.3:  # as large sources are dealt
            stack.enter_context(patch("streamdata.sources.shares._BANDED_BYTES", rng.choice([1, 50_000])))
        for _ in range(rng.randint(1, 3)):
            rows, _, length = case.draw_rows(tree := draw_tree(case.branches, rng, tokens=case.tokens))
            lanes = rng.choice([1, 2, 2, 3, 3, 4])
            by_steps = rng.random() < 0.5
            lanes_apart |= lanes > 1 and (by_steps or tree.weighted)
            plain = rows.steps(12, global_batch_size=BATCH, lanes=lanes) if by_steps else case.epochs(rows, 2, lanes)
            bare = plain.inject(experiment) if inserts else plain
            stream = ended(bare)
            steps = math.ceil(rng.random() ** 2 * len(stream) / stream.loader().batches_per_step)
            control = case.words(ended(plain).loader(), steps * stream.loader().batches_per_step) if inserts else None
            found, state = stop_and_resume(case, stream, bare, steps)
            note(stream, found, length)
            times = case.times(control or found)
            used.update({name: math.ceil(n - 1e-9) for name, n in times.items()})
            cut.update(name for name, n in times.items() if abs(n - round(n)) > 1e-9)

        # The rest of the present pass, with the sources under other names and one of them split in two.
        branches = dict(case.branches)
        if rng.random() < 0.3 and all(branch.sized for branch in branches.values()):
            name, whole = branches.popitem()
            branches |= {
                name + str(n): Branch(whole.stream.filter(half), []) for n, half in enumerate((is_even, is_odd))
            }
        rows, _, length = case.draw_rows(draw_tree(branches, rng, tokens=case.tokens, weights=False))
        last = case.epochs(rows, 1, rng.choice([1, 2, 3]))
        rest = case.times(case.words(ended(last).loader()))
        if inserts:
            longer = ended(rows.inject(experiment).steps(2, global_batch_size=BATCH))
            note(longer, case.words(longer.loader(BATCH)), length)
            assert inserted == dict.fromkeys(PROBES, REPETITIONS)
            ledger = list(longer.ledger())
            assert sorted((one["item"], one["repetition"]) for one in ledger) == [
                (i, r) for i in (0, 1) for r in range(6)
            ]
            assert all(0 <= one["position"] - row < LONGEST + 5 for one, row in zip(ledger, positions, strict=True))

    assert set(rest) | set(used) <= {name for per_pass in case.per_pass.values() for name in per_pass}
    for source, per_pass in case.per_pass.items():
        # Whole passes and parts of passes are evened out apart, and a lane may have been ahead in just one of them.
        may_overshoot = lanes_apart and case.branches[source].has_part_passes
        exact = {name: copies for name, copies in per_pass.items() if name not in cut}
        finished = min((used[name] // copies for name, copies in exact.items()), default=0)

        def wrong_after(passes, exact=exact, may_overshoot=may_overshoot):
            due = {name: max(0, passes * copies - used[name]) for name, copies in exact.items()}
            most = {name: max(n, may_overshoot * (exact[name] - 1)) for name, n in due.items()}
            return {name: (used[name], rest[name], n) for name, n in due.items() if not n <= rest[name] <= most[name]}

        assert not min(map(wrong_after, range(max(1, finished - 1), finished + 2)), key=len)
