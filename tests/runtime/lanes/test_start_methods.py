"""Workers that are not forked start from any script or notebook, and give the rows that the process itself would."""

import multiprocessing
import sys
import threading
import types

import pytest

import streamdata as sd
from tests.helpers.data import write_shards
from tests.helpers.jobs import run_script

# It has no guard. Each check compares the workers' batches with those made without workers.
SCRIPT = """
import dataclasses, functools, multiprocessing, os, re, sys
import streamdata as sd

print("the script starts", flush=True)
VOWELS = re.compile("[aeiou]")

@dataclasses.dataclass
class Length:
    characters: int

@functools.cache
def triangle(number):
    return number and number + triangle(number - 1)

def annotate(record):
    text = VOWELS.sub(mark, record["text"]) + os.environ["SUFFIX"]
    return {"text": text, "length": Length(len(text)), "sum": triangle(len(text) % 9)}

records = sd.source(sys.argv[1]).filter(lambda record: "river" in record["text"]).map(annotate)
stream = records.steps(3, global_batch_size=4, lanes=2)
for method, mark in [("forkserver", "1"), ("forkserver", "2"), ("spawn", "3")]:
    os.environ["SUFFIX"] = mark
    multiprocessing.set_start_method(method, force=True)
    batches = list(stream.loader(4, num_workers=1))
    assert batches == list(stream.loader(4))
    assert len(batches) == 3 and f"r{mark}v{mark}r" in batches[0]["text"][0]
    print(method, "gives the same", flush=True)
assert __spec__ is None
"""

# As IPython does it: the main module has no file, and the cells are run in it.
NOTEBOOK = """
import sys, types
sys.modules["__main__"] = cells = types.ModuleType("__main__")
exec(compile(sys.argv[2], "<cell 1>", "exec"), vars(cells))
"""

GUARDED = """
import multiprocessing, sys, threading

MODEL = threading.Lock()  # stands for one that cannot be pickled
LEAST = 0

def scored(record):
    with MODEL:
        return {"score": len(record["text"])}

def long_enough(record):
    return len(record["text"]) >= LEAST

def rank():
    import streamdata as sd

    global LEAST
    LEAST = 60
    records = sd.source(sys.argv[1])
    for stream in (records.filter(long_enough), records.map(scored)):
        assert list(stream.loader(4, num_workers=1)) == list(stream.loader(4))
        print(len(list(stream)), "records")

if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=rank)
    process.start()
    process.join()
    sys.exit(process.exitcode)
"""


@pytest.fixture
def records(tmp_path):
    return write_shards(tmp_path / "data", 60, files=2)


@pytest.mark.parametrize("place", ["script", "notebook"])
def test_workers_get_what_the_main_module_defines_without_running_it_again(tmp_path, records, place):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    arguments = [script, tmp_path / "data"] if place == "script" else ["-c", NOTEBOOK, tmp_path / "data", SCRIPT]
    output = run_script(*arguments)
    assert output.count("the script starts") == 1
    assert (output.count("forkserver gives the same"), output.count("spawn gives the same")) == (2, 1)


def test_a_spawned_rank_of_a_guarded_script_starts_workers_even_with_a_global_that_cannot_be_sent(tmp_path, records):
    (script := tmp_path / "train.py").write_text(GUARDED)
    long_enough = sum(len(record["text"]) >= 60 for record in records)
    assert 0 < long_enough < 60
    assert f"{long_enough} records\n60 records\n" in run_script(script, tmp_path / "data")


def test_shared_memory_reaches_a_spawned_worker(tmp_path, records):
    context = multiprocessing.get_context("spawn")
    calls = context.Value("i", 0)

    def counted(record):
        with calls.get_lock():
            calls.value += 1
        return record

    loader = sd.source(tmp_path / "data").map(counted).loader(60, num_workers=1, multiprocessing_context=context)
    assert [batch["id"] for batch in loader] == [[record["id"] for record in records]]
    assert calls.value == 60


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_an_object_that_cannot_be_sent_is_named(tmp_path, records, method):
    lock, spec = threading.Lock(), sys.modules["__main__"].__spec__
    stream = sd.source(tmp_path / "data").filter(lambda record: not lock.locked())
    with pytest.raises(sd.ConfigError, match=r"cannot be sent to a worker.*_thread\.lock.*functools\.cache"):
        list(stream.loader(num_workers=1, multiprocessing_context=method))
    assert sys.modules["__main__"].__spec__ is spec


def test_a_module_that_a_worker_cannot_import_is_named(tmp_path, records, monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))
    exec("def keep(record): return True", vars(module))
    loader = sd.source(tmp_path / "data").filter(module.keep).loader(num_workers=1, multiprocessing_context="spawn")
    with pytest.raises(sd.ConfigError, match=r"cannot rebuild the stream.*only_here.*can be imported"):
        list(loader)
