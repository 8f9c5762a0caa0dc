import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from typer.testing import CliRunner

import streamdata as sd
from streamdata.cli import app
from tests.helpers.data import byte_ids, write_jsonl
from tests.helpers.jobs import finished, torchrun

ITEMS = ["No.", *(" ".join(f"{letter}{n}" for n in range(20)) for letter in "abc")]
TEXT = ["shuffle", {"tokenize": "bytes"}]
TEMPLATE = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}<eos>{% endfor %}"
TURNS = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "{{ text }}"}]
CHAT = [{"format": {"messages": TURNS}}, {"chat": {"tokenizer": "bytes", "template": TEMPLATE}}]


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """By file and line, the coverage of each item. Every record starts with `#`, its file's letter and its line."""
    monkeypatch.chdir(tmp_path)
    write_jsonl("bench.jsonl", [{"question": item, "note": "some words that every record has"} for item in ITEMS])
    rng, planted = random.Random(0), {}
    for name in "xy":
        texts = []
        for line in range(1, 25):
            sizes = {item: rng.choice([12, 13, 17, 20]) for item in rng.sample([1, 2, 3], rng.randint(0, 2))}
            planted[name, line] = {item: size / 20 for item, size in sizes.items() if size >= 13}
            quotes = (", ".join(ITEMS[item].upper().split()[:size]) for item, size in sizes.items())
            texts.append(f"#{name}{line:02} some words that every record has: {' and '.join(quotes)}.")
        write_jsonl(f"web/{name}.jsonl", [{"text": text} for text in texts])
    return planted


def write_config(transforms, training=None, **more):
    config = {"sources": {"web": {"path": "web"}}, "transforms": transforms, "training": training, **more}
    Path("run.yaml").write_text(yaml.safe_dump(config))


def overlap(*arguments, target="run.yaml", status=0):
    result = CliRunner().invoke(app, ["overlap", target, "bench.jsonl", "--columns=question", *arguments])
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def hits(*arguments, **options):
    if arguments != ("written",):
        overlap("--out=hits.parquet", *arguments, **options)
    rows = pq.read_table("hits.parquet").to_pylist()
    return Counter((Path(r["file"]).stem, r["line"], r["item"], r["coverage"], r["step"]) for r in rows)


def trained(planted, sizes, first_step=0):
    """What a look at the tokens of each step finds."""
    steps = (first_step + step for step, size in enumerate(sizes) for _ in range(size))
    found = Counter()
    for step, row in zip(steps, sd.from_config("run.yaml"), strict=True):
        for start in bytes((row["input_ids"] % 256).tolist()).split(b"#")[1:]:
            place = chr(start[0]), int(start[1:3])
            found.update((*place, item, coverage, step) for item, coverage in planted[place].items())
    return found


@pytest.mark.parametrize("before", [TEXT, CHAT])
def test_a_row_for_each_time_with_its_step_under_skips_and_a_batch_schedule(planted, before):
    training = {"num_steps": 12, "global_batch_size": {0: 4, 105: 6}, "lanes": 3, "skip": {103: 2}, "step_offset": 100}
    write_config([*before, {"pack": {"length": 320, "strategy": "best_fit"}}], training)
    expected = trained(planted, [4] * 5 + [6] * 7, 100)
    assert hits() == expected
    assert max(Counter(hit[:3] for hit in expected).values()) > 1


@pytest.mark.parametrize("tail", ["repeat", "pad", "drop"])
def test_epochs_with_each_tail(planted, tail):
    write_config([*TEXT, {"pad": 320}], {"epochs": 2, "global_batch_size": 10, "lanes": 3, "tail": tail})
    assert hits() == trained(planted, [10] * (8 if tail == "drop" else 10))


@pytest.mark.parametrize("training", [{"epochs": 1, "tail": "pad"}, {"num_steps": 9, "skip": {4: 1}}])
def test_a_record_that_lies_across_steps_counts_once_at_the_first(planted, training):
    write_config([*TEXT, {"pack": 32}], training | {"global_batch_size": 7, "lanes": 7})
    loader, first = sd.from_config("run.yaml").loader(7), {}
    for step, _ in enumerate(loader):
        for piece in (piece for piece in loader.documents() if piece["source"] == "web"):
            first.setdefault((Path(piece["file"]).stem, piece["line"]), step)
    assert hits() == Counter((*place, *hit, step) for place, step in first.items() for hit in planted[place].items())


def test_it_finds_what_decontaminate_drops_in_bare_data_and_says_where(planted):
    assert hits(target="web") == Counter((*place, *hit, None) for place, own in planted.items() for hit in own.items())
    kept = sd.source("web").decontaminate("bench.jsonl", columns=["question"])
    assert [record["text"][1:4] for record in kept] == [
        f"{n}{line:02}" for (n, line), own in planted.items() if not own
    ]
    write_config([{"decontaminate": {"file": "bench.jsonl", "columns": "question"}}, *TEXT])
    assert hits() == {}

    write_jsonl("second.jsonl", [{"question": "these words are nowhere"}, {"question": ITEMS[2]}])
    report = json.loads(overlap("second.jsonl", "--json", "--out=hits.parquet", target="web"))
    first, second = report["benchmarks"]
    assert report["searched"] == {"source": 48}
    assert [first[key] for key in ("name", "items", "too_short", "items_found")] == ["bench", 4, 1, 3]
    assert first["records"] == sum(map(bool, planted.values()))
    assert second["matches"] == sum(2 in own for own in planted.values())
    assert {row["item"] for row in pq.read_table("hits.parquet").to_pylist() if row["benchmark"] == "second"} == {1}
    for example in second["sources"]["source"]["examples"]:
        assert example["match"] == ", ".join(ITEMS[2].upper().split()[: round(example["coverage"] * 20)])
    assert "bench: 3 of 4 items found" in (shown := overlap(target="web"))
    assert "record has: «" in shown


def test_without_training_and_weights_all_data_is_searched_once(planted):
    write_jsonl("tiny.jsonl", [{"text": ITEMS[1]}])
    sources, mix = (
        {"web": {"path": "web"}, "tiny": {"path": "tiny.jsonl"}},
        {"weights": {"web": 1, "tiny": 1}, "by": "tokens"},
    )
    write_config([*TEXT, {"pad": 320}], {"num_steps": 4, "global_batch_size": 4}, sources=sources, mix=mix)
    assert sum(times for hit, times in hits().items() if hit[0] == "tiny") > 1
    assert hits("--set=training=null", "--set=mix=null").total() == 1 + sum(map(len, planted.values()))


def test_token_shards_are_decoded_beside_text(planted):
    np.save("ids.npy", np.array(byte_ids("nothing here") + byte_ids(ITEMS[3]), dtype=np.uint16))
    shards = {"path": "ids.npy", "format": "tokens", "tokenizer": "bytes"}
    write_config([{"pack": 64}], sources={"ids": shards, "web": {"path": "web", "transforms": TEXT}})
    found = hits()
    assert [hit[2:] for hit in found if hit[0] == "ids"] == [(3, 1.0, None)]
    assert found.total() == 1 + sum(map(len, planted.values()))


def test_parts_and_ranks_give_the_same_table(planted):
    write_config([*TEXT, {"pack": 64}], {"epochs": 2, "global_batch_size": 4, "lanes": 4})
    expected = hits()
    Path("hits.parquet").unlink()
    for part in range(3):
        overlap("--out=hits.parquet", f"--part={part}", "--parts=3")
    assert len(list(Path("hits.parquet.parts").iterdir())) == 4
    assert hits() == expected
    assert not Path("hits.parquet.parts").exists()
    Path("hits.parquet").unlink()
    with torchrun(
        2, "-m", "streamdata", "overlap", "run.yaml", "bench.jsonl", "--columns=question", "--out=hits.parquet"
    ) as job:
        assert finished(job).count("3 of 4 items found") == 1
    assert hits("written") == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out=hits.csv"], "End the name in .parquet"),
        (["--out=mine.parquet"], "left as it is"),
        (["--out=bench.jsonl/hits.parquet"], "cannot be written"),
        (["--parts=2"], "Give --out"),
        (["--column=body"], "the record has no 'body'"),
        (["--file-option=encodng=cp1252"], "Did you mean 'encoding'"),
    ],
)
def test_mistakes_are_named(planted, arguments, message):
    Path("mine.parquet").write_text("something of value")
    assert message in overlap(*arguments, target="web", status=2)


def test_ranks_share_results_of_any_size():
    with torchrun(2, Path(__file__).parent / "jobs" / "large_results.py") as job:
        finished(job)
