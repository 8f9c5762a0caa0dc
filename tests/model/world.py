"""Random streams, and what each must deliver, worked out with plain lists and no code of the library.

Every record has an id, and its text is that id so many times. The tokenizer gives each id a token of its own, so any
part of any row says which records it holds.
"""

import gzip
import json
import math
import random
from collections import Counter, UserList
from dataclasses import dataclass
from itertools import product

import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

import streamdata as sd

FILE_SIZES = {"big": [60, 10, 40], "mid": [56], "odd": [1, 24, 2, 13], "few": [14]}
FORMATS = ("jsonl", "jsonl.gz", "parquet")
OTHER_SOURCES = ("attached", "generator", "object", "reader")
LONGEST = 12
WITHHELD = 0.2
PROBES = ("probe0", "probe1")


def records_of(name):
    """Sorted by length, and with a score that thins the first half. Pairs of records share their prompt."""
    count, rng = sum(FILE_SIZES[name]), random.Random(name)
    lengths = sorted(rng.choice([1, 2, 3, LONGEST]) for _ in range(count))
    return [
        with_text({"id": f"{name}{n}", "n": n, "length": length, "prompt": f"{name} {n % (count // 2)}"})
        | {"good": n >= count // 2 or n % 5 == 0}
        for n, length in enumerate(lengths)
    ]


def with_text(record):
    return record | {"body": " ".join([record["id"]] * record["length"])}


def is_good(record):
    return record["good"]


def are_good(batch):
    return batch["good"]


def with_doubles(batch):
    return {"double": [2 * n for n in batch["n"]]}


def generate(shard):
    name, number = shard.split("/")
    yield from records_of(name)[sum(FILE_SIZES[name][: int(number)]) :][: FILE_SIZES[name][int(number)]]


def read_lines(file):
    return map(json.loads, file)


def is_even(record):
    return record["n"] % 2 == 0


def is_odd(record):
    return record["n"] % 2 == 1


def children(record):
    return [with_text(record | {"id": f"{record['id']}c{k}"}) for k in range(1 + (record["n"] + len(record["id"])) % 3)]


class World:
    def __init__(self, folder):
        self.folder, self.records = folder, {name: records_of(name) for name in FILE_SIZES}
        for (name, sizes), kind in product(FILE_SIZES.items(), FORMATS):
            (folder / kind / name).mkdir(parents=True)
            for number, size in enumerate(sizes):
                part = self.records[name][sum(sizes[:number]) :][:size]
                path, data = folder / kind / name / f"{number}.{kind}", "".join(json.dumps(r) + "\n" for r in part)
                if kind == "parquet":
                    pq.write_table(pa.Table.from_pylist(part), path, row_group_size=17)
                else:
                    path.write_bytes(gzip.compress(data.encode()) if kind.endswith("gz") else data.encode())
                if kind == "jsonl":
                    (side := folder / "side" / name).mkdir(parents=True, exist_ok=True)
                    verdicts = ({"id": record["id"], "verdicts": [record["good"]]} for record in part)
                    (side / path.name).write_text("".join(json.dumps(verdict) + "\n" for verdict in verdicts))
        everyone = [record for records in self.records.values() for record in records]
        everyone += [kin for record in everyone for child in children(record) for kin in (child, *children(child))]
        self.lengths = {record["id"]: record["length"] for record in everyone}
        self.words = ["<eos>", *PROBES, *self.lengths]
        model = tokenizers.models.WordLevel({word: n for n, word in enumerate(self.words)}, unk_token="<eos>")
        self.tokenizer = tokenizers.Tokenizer(model)
        self.tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        self.tokenizer.add_special_tokens(["<eos>"])
        (folder / "probes.jsonl").write_text("".join(json.dumps({"text": probe}) + "\n" for probe in PROBES))

    def source(self, name, kind):
        if kind == "attached":
            return sd.source(self.folder / "jsonl" / name, attach={"side": self.folder / "side" / name})
        if kind == "generator":
            return sd.source(generate, shards=[f"{name}/{n}" for n in range(len(FILE_SIZES[name]))], version="1")
        if kind == "object":
            return sd.source(UserList(self.records[name]), version=name)
        if kind == "reader":
            return sd.source(self.folder / "jsonl.gz" / name, reader=read_lines)
        return sd.source(self.folder / kind / name)


@dataclass
class Branch:
    """A stream without a weighted mix, and the records that one pass over it gives."""

    stream: sd.Stream
    records: list
    has_part_passes: bool = False
    sized: bool = True

    @property
    def per_pass(self):
        return Counter(record["id"] for record in self.records)


def draw_branch(world, name, rng, seed, *, alone):
    kind = rng.choice(FORMATS * 2 + OTHER_SOURCES)
    stream, records = world.source(name, kind).with_seed(seed), world.records[name]
    if kind == "generator" and not alone:  # a plain mix and a cap need a size
        stream = stream.take(len(records))
    stages = ["filter", "flat_map", "holdout", "take", "sample", "multiply", "multiply", "shuffle", "by", "batched"]
    in_file_order, has_part_passes = True, False
    for stage in rng.sample(stages, rng.randint(0, 3)):
        before, earlier = stream, records
        if stage == "filter":
            rule = {"field": "side.verdicts.0", "eq": True} if kind == "attached" else {"fn": is_good}
            stream, records = stream.filter(**rule), list(filter(is_good, records))
        elif stage == "batched":
            stream = stream.map(with_doubles, batched=True).filter(are_good, batched=True, batch_size=7)
            records = list(filter(is_good, records))
        elif stage == "by":
            short, middle, long = (rng.choice([0, 0.5, 1, 2, 2.5]), rng.choice([1, 2]), rng.choice([0, 1, 3]))
            stream = stream.multiply(by="length", factors={1: short, 2: middle, 5: long})
            factors = [{1: short, LONGEST: long}.get(record["length"], middle) for record in records]
            least, most = (
                [record for record, factor in zip(records, factors, strict=True) for _ in range(rounded(factor))]
                for rounded in (math.floor, math.ceil)
            )
            records, in_file_order, has_part_passes = _seeded(stream, most, len(least), len(most)), False, True
            assert not Counter(record["id"] for record in least) - Counter(record["id"] for record in records)
        elif stage == "flat_map":
            stream, records = stream.flat_map(children), [child for record in records for child in children(record)]
        elif stage == "shuffle":
            stream, in_file_order = stream.shuffle(rng.choice([None, 9])), False
        elif stage == "holdout":
            stream = stream.holdout(WITHHELD)
            withheld = {record["prompt"] for record in stream.validation()}
            stream, records = stream, [record for record in records if record["prompt"] not in withheld]
            if not in_file_order or len(records) != len(list(stream)):  # validation selects among other copies
                records = _seeded(stream, earlier, 0, len(earlier))
                assert not withheld & {record["prompt"] for record in records}
        elif stage == "multiply" and (factor := rng.choice([2, 3, 0.5, 1.5])) == int(factor):
            stream, records = stream.multiply(factor), records * factor
        elif stage == "multiply":
            stream, whole, has_part_passes = stream.multiply(factor), records * int(factor), True
            records = _seeded(
                stream, whole + records, len(whole) + 0.2 * len(records) - 4, len(whole) + 0.8 * len(records) + 4
            )
            assert not Counter(record["id"] for record in whole) - Counter(record["id"] for record in records)
        else:
            stream, count = getattr(stream, stage)(n := rng.choice([11, 30, 60])), min(n, len(records))
            records = records[:n] if stage == "take" and in_file_order else _seeded(stream, records, count, count)
            in_file_order &= stage == "take"
            has_part_passes |= len({record["id"] for record in earlier}) < len(earlier)
        if not any(map(is_good, records)):
            stream, records = before, earlier
    return Branch(stream, records, has_part_passes, sized=kind != "generator" or not alone)


def _seeded(stream, candidates, least, most):
    """Which records a seed chooses is the library's to say, but not how many, nor from where."""
    chosen = list(stream)
    assert least <= len(chosen) <= most
    assert not Counter(record["id"] for record in chosen) - Counter(record["id"] for record in candidates)
    return chosen


@dataclass
class Tree:
    stream: sd.Stream
    sources: set
    weighted: bool = False  # anywhere in it
    shares: dict | None = None  # if its last mix has weights: each input's sources, and its share
    by: str | None = None


def draw_tree(branches, rng, *, tokens, weights=True):
    """The branches in random mixes, under random names."""
    trees = [Tree(branch.stream, {name}) for name, branch in branches.items()]
    rng.shuffle(trees)
    while len(trees) > 1:
        count = rng.randint(2, len(trees))
        inputs, trees = dict(zip(rng.sample("abcdef", count), trees, strict=False)), trees[count:]
        streams, sources = (
            {k: tree.stream for k, tree in inputs.items()},
            {s for t in inputs.values() for s in t.sources},
        )
        if weights and rng.random() < 0.6:
            given, by = (
                {name: rng.choice([1, 1, 2, 2.7]) for name in inputs},
                rng.choice(["documents", "tokens"][: 1 + tokens]),
            )
            mix = sd.interleave(streams, weights=given, by=by, until=rng.choice(["first_exhausted", "all_exhausted"]))
            shares = {frozenset(inputs[name].sources): weight / sum(given.values()) for name, weight in given.items()}
            tree = Tree(mix, sources, True, shares, by)
        else:
            tree = Tree(sd.interleave(streams), sources, any(one.weighted for one in inputs.values()))
        if tree.weighted and rng.random() < 0.3:
            tree.stream = tree.stream.multiply(rng.choice([2, 1.5]))
        if rng.random() < 0.5:
            tree.stream = tree.stream.shuffle(rng.choice([None, 16]))
        trees.append(tree)
    return trees[0]
