"""The advice in an error about a command's arguments works when it is followed."""

import re
import shlex
from pathlib import Path

import pytest

from tests.helpers.data import write_jsonl

PADDED = "--set 'transforms=[tokenize: bytes, pad: 512]'"
LONG = "--set training.num_steps=3000"
OVERLAP = "overlap control.yaml quiz.jsonl"

# The command, the advice, and then each way to follow it.
CASES = [
    ("check control.yaml --set training.num_steps", "training.num_steps=100",
     "check control.yaml --set training.num_steps=100"),
    ("check control.yaml --set transforms.pak=32", "pack", "check control.yaml --set transforms.pack=32"),
    ("check control.yaml --world-size 3", "whose product divides it", "check control.yaml --world-size 4"),
    ("preview run.yaml --step 1 --position 9", "only one of",
     "preview run.yaml --step 1", "preview run.yaml --position 9"),
    ("preview run.yaml --step 20", "19", "preview run.yaml --step 19"),
    ("preview run.yaml --position 5120", "tokens 0 to", "preview run.yaml --position 5119"),
    ("preview run.yaml --insertion probe", "probes", "preview run.yaml --insertion probes"),
    ("preview control.yaml --set training=null --step 1", "Add training to the config, or leave out the step",
     "preview control.yaml --step 1", "preview control.yaml --set training=null"),
    ("verify run.yaml --from-step 9 --until-step 5", "Raise it, or give an earlier --from-step",
     "verify run.yaml --from-step 9 --until-step 12", "verify run.yaml --from-step 2 --until-step 5"),
    ("plan run.yaml --out ledger.txt", ".parquet, .csv or .jsonl",
     "plan run.yaml --out ledger.parquet", "plan run.yaml --out ledger.csv", "plan run.yaml --out ledger.jsonl"),
    ("plan run.yaml --out probes.jsonl", "Choose another name", "plan run.yaml --out ledger.jsonl"),
    ("plan run.yaml --plot plan.txt", ".png, .svg or .pdf",
     "plan run.yaml --plot plan.png", "plan run.yaml --plot plan.svg", "plan run.yaml --plot plan.pdf"),
    ("rehearse control.yaml --part 0 --parts 2", "Set training.bookmarks, or give --bookmarks",
     "rehearse control.yaml --part 0 --parts 2 --set training.bookmarks=kept",
     "rehearse control.yaml --part 1 --parts 2 --bookmarks kept"),
    ("rehearse control.yaml --part 2 --parts 2 --bookmarks kept", "Raise --parts",
     "rehearse control.yaml --part 2 --parts 3 --bookmarks kept"),
    (f"{OVERLAP} --part 0 --parts 2", "Give --out", f"{OVERLAP} --part 0 --parts 2 --out hits.parquet"),
    (f"{OVERLAP} --column id", "Leave out --column", OVERLAP),
    (f"{OVERLAP} --out hits.csv", "End the name in .parquet", f"{OVERLAP} --out hits.parquet"),
    ("export control.yaml rows.csv", ".jsonl, .parquet or .npy file, or a folder",
     *(f"export control.yaml {name}" for name in ("rows.jsonl", "rows.parquet", "rows.npy", "rows"))),
    ("export control.yaml rows.jsonl --format parquet", "Change one",
     "export control.yaml rows.parquet --format parquet", "export control.yaml rows.jsonl --format jsonl"),
    ("export control.yaml quiz.jsonl", "pass --overwrite", "export control.yaml quiz.jsonl --overwrite"),
    ("export control.yaml web --overwrite", "Export to another place", "export control.yaml other --overwrite"),
    (f"export control.yaml rows.npy --shard-size 1 {LONG}", "Name a folder, or raise --shard-size",
     f"export control.yaml rows --shard-size 1 {LONG}", f"export control.yaml rows.npy --shard-size 9 {LONG}"),
    ("export control.yaml text.npy --before tokenize", "Use JSONL or Parquet",
     "export control.yaml text.jsonl --before tokenize", "export control.yaml text.parquet --before tokenize"),
    ("export control.yaml text.jsonl --before tokenize --columns txt", "--columns",
     "export control.yaml text.jsonl --before tokenize --columns text"),
    (f"export control.yaml rows {PADDED}", "Use --format parquet with a folder, or name a .parquet file",
     f"export control.yaml rows --format parquet {PADDED}", f"export control.yaml rows.parquet {PADDED}"),
]  # fmt: skip


def one_line(output):
    return " ".join(output.split())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[1])
def test_following_the_advice_succeeds(project, cli, case):
    wrong, advice, *mended = case
    write_jsonl("quiz.jsonl", [{"question": "Which mill turns by the weir?"}])
    assert advice in one_line(cli(*shlex.split(wrong), code=2))
    for command in mended:
        cli(*shlex.split(command), code=0)


def test_the_shortest_config_that_is_offered_for_data_is_valid(project, cli):
    offered = re.search("The shortest is: (.*)", one_line(cli("check", "web", code=2)))[1]
    Path("offered.yaml").write_text(offered.replace("FILES", "web"))
    assert cli("check", "offered.yaml", "--json")
