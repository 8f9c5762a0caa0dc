"""A command that cannot write says where, why and what to do, and leaves nothing behind."""

import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

COMMANDS = [
    *(["plan", "run.yaml", "--out", f"new/deep/ledger.{kind}"] for kind in ("parquet", "csv", "jsonl")),
    ["plan", "run.yaml", "--plot", "new/deep/plot.svg"],
    *(["export", "run.yaml", f"new/deep/{name}"] for name in ("rows.jsonl", "rows.parquet", "rows.npy", "shards")),
]
each_command = pytest.mark.parametrize("command", COMMANDS, ids=lambda command: Path(command[-1]).name)


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@contextmanager
def full_disk():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@each_command
def test_a_full_disk(project, cli, command):
    cli(*command[:-1], f"elsewhere/{Path(command[-1]).name}")  # caches and bytecode are written while there is room
    before = everything()
    with full_disk():
        message = cli(*command, code=2)
    assert f"{command[-1]} cannot be written: File too large. Make room" in message
    assert everything() == before


@each_command
def test_a_file_where_a_folder_must_be(project, cli, command):
    Path("new").write_text("mine")
    before = everything()
    assert f"{command[-1]} cannot be written: Not a directory. Choose a place" in cli(*command, code=2)
    assert everything() == before


@each_command
def test_the_name_is_taken_by_a_folder_or_a_file(project, cli, command):
    target = Path(command[-1])
    target.parent.mkdir(parents=True)
    target.mkdir() if target.suffix else target.write_text("mine")
    before = everything()
    message = cli(*command, *["--overwrite"] * (command[0] == "export"), code=2)
    assert command[-1] in message
    assert "Name a file" in message or "Choose another name" in message
    assert everything() == before


def test_a_plot_in_an_unknown_format(project, cli):
    before = everything()
    assert "Use a .png, .svg or .pdf" in cli("plan", "run.yaml", "--plot", "new/plot.doc", code=2)
    assert everything() == before


@pytest.mark.parametrize(
    ("refused", "advice", "followed"),
    [
        (["a.json"], "Name a .jsonl", ["a.jsonl"]),
        (["a.npy", "--format", "parquet"], "Change one", ["a.parquet", "--format", "parquet"]),
        (["a.npy", "--shard-size", 0], "raise --shard-size", ["a.npy", "--shard-size", 9]),
        (["a.npy", "--shard-size", 0], "Name a folder", ["a", "--shard-size", 0]),
        (
            ["a.npy", "--set", "transforms.2={pad: 999}"],
            ".parquet file",
            ["a.parquet", "--set", "transforms.2={pad: 999}"],
        ),
        (["probes.jsonl"], "pass --overwrite", ["probes.jsonl", "--overwrite"]),
        (["web"], "Export to another place", ["elsewhere"]),
    ],
)
def test_the_advice_of_a_refused_export_works(project, cli, refused, advice, followed):
    command = ["export", "control.yaml", "--set", "training.num_steps=300"]
    assert advice in cli(*command, *refused, code=2)
    assert "Wrote 1,200 rows" in cli(*command, *followed)
