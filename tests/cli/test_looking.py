"""preview, check, stats and the command line's manners."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import streamdata as sd
from tests.helpers.data import rows_of, write_jsonl, write_shards
from tests.helpers.jobs import ROOT, read_until, started

COMMAND = [sys.executable, "-m", "streamdata"]


def test_preview_of_bare_data(project, cli):
    shown = cli("preview", "web/*.jsonl", "-n", 2, "--json")["rows"]
    assert [row["record"] for row in shown] == project["web"][:2]
    assert "web/part-000.jsonl, line 2" in cli("preview", "web")
    Path("nested.json").write_text('{"data": [{"text": "inside"}]}')
    assert "inside" in cli("preview", "nested.json", "--set", "records=data")


def test_preview_shows_the_rows_of_a_step_with_their_origins(project, cli):
    shown = cli("preview", "run.yaml", "--step", 7, "--json")["rows"]
    assert [row["input_ids"] for row in shown] == rows_of(sd.from_config("run.yaml"))[28:32]
    for part in (part for row in shown for part in row["segments"] if part["kind"] == "document"):
        path, _, line = part["origin"].partition(", line ")
        text = json.loads(Path(path).read_text().splitlines()[int(line) - 1])["text"]
        assert part["text"].strip("\ufffd") in text + "<eos>"


def test_preview_finds_positions_and_insertions(project, cli):
    assert "position 126 is token 1 of the following\n    ACR" in cli("preview", "run.yaml", "--position", 126)
    rows = cli("preview", "run.yaml", "--insertion", "between", "-n", 6, "--json")["rows"]
    texts = [part["text"] for row in rows for part in row["segments"] if part.get("experiment") == "between"]
    assert sorted(texts) == ["<eos>PROBE-A<eos>"] * 3 + ["<eos>PROBE-B<eos>"] * 3
    assert "Did you mean 'probes'" in cli("preview", "run.yaml", "--insertion", "probe", code=2)
    assert "outside the run" in cli("preview", "run.yaml", "--step", 20, code=2)


def test_preview_marks_the_loss_and_the_roles(cli):
    chat = cli("preview", ROOT / "configs" / "korean_medical_sft.yaml", "-n", 1)
    assert "masked   <bos><start_of_turn>user" in chat
    assert "in loss  " in chat
    assert "    user          " in cli("preview", ROOT / "configs" / "tool_calls.yaml")


def test_check(project, cli):
    report = cli("check", "run.yaml", "--world-size", 4, "--json")
    web = report["pipeline"]["inputs"]["web"]
    assert (web["files"], web["bytes"]) == (3, sum(path.stat().st_size for path in Path("web").iterdir()))
    assert (report["run"]["tokens"], report["layout"]["times_read"]) == (20 * 4 * 64, 2)
    shown = cli("check", "run.yaml", "--world-size", 4, "--set", "transforms.tokenize=openai-community/gpt2")
    assert "Engine: gigatoken" in shown
    assert "2 times over (lanes=4 would not)" in shown
    assert "do not divide" in cli("check", "run.yaml", "--world-size", 3, code=2)
    assert "Its columns are: id, text" in cli("check", "run.yaml", "--set", "transforms.tokenize.column=body", code=2)


def test_stats_of_a_whole_epoch_are_exact(project, cli):
    report = cli("stats", "run.yaml", "--json")
    kept = {"web": [r for r in project["web"] if len(r["text"]) >= 40], "terms": project["terms"] * 3}
    tokens = {name: sum(len(r["text"].encode()) + 1 for r in records) for name, records in kept.items()}
    total, web = sum(tokens.values()), report["sources"]["web"]
    assert not report["estimated"]
    assert {name: source["tokens"] for name, source in report["sources"].items()} == tokens
    assert (web["records"], web["drops"]) == (200, {"min_chars": 200 - len(kept["web"])})
    assert web["share"] == pytest.approx(tokens["web"] / total, abs=1e-5)
    assert report["sources"]["terms"]["passes"] == pytest.approx(3 * 5120 / total, rel=1e-3)
    assert report["steps_per_epoch"] == pytest.approx(total / 256, abs=0.01)
    assert report["lanes"]["first_repeat_step"] <= total / 256 <= report["lanes"]["all_seen_step"] + 1
    assert sum(one["documents"] for one in report["lengths"]["histogram"]) == len(kept["web"]) + 30


def test_stats_project_weights_and_padding(project, cli):
    overrides = ["--set", "mix={weights: {web: 1, terms: 3}, by: tokens}", "--set", "transforms.2={pad: 400}"]
    report = cli("stats", "control.yaml", *overrides, "--json")
    assert report["sources"]["terms"]["share"] == pytest.approx(0.75)
    assert 0.6 < report["padding"] < 0.85
    assert cli("stats", ROOT / "configs" / "tool_calls.yaml", "--json")["labels"]["tool_call"] > 0


def test_stats_say_when_they_are_estimated(tmp_path, cli):
    write_shards(tmp_path, 40_000, files=4)
    assert "Estimated from a sample" in cli("stats", tmp_path, "--limit", 5000)
    report = cli("stats", tmp_path, "--limit", 5000, "--json")
    assert report["sampled_documents"] < 10_000
    assert report["sources"]["source"]["records"] == pytest.approx(40_000, rel=0.05)


def test_text_from_data_stays_text(tmp_path, cli):
    nasty = "\x1b[2J\x9b31m\r[bold red]x[/] :smile: \u202e"
    path = write_jsonl(tmp_path / "[red]a.jsonl", [{nasty: nasty}])
    shown = cli("preview", path)
    assert not set(shown) & set("\x1b\x9b\r\u202e")
    assert "[bold red]x[/] :smile:" in shown
    assert cli("preview", path, "--json")["rows"][0]["record"] == {nasty: nasty}


def test_secrets_never_print(project, cli):
    secret = ["--set", "sources.web.storage_options={secret: hunter2}"]
    shown = cli("check", "run.yaml", *secret) + json.dumps(cli("check", "run.yaml", *secret, "--json"))
    shown += cli("check", "run.yaml", "--set", "sources.web.storage_options=hunter2", code=2)
    shown += cli("check", "run.yaml", "--set", "sources.web.token=[hunter2]", code=2)
    assert "hunter2" not in shown


def test_help_version_and_schema(cli):
    assert cli("--version") == f"streamdata {sd.__version__}\n"
    for command in ("preview", "check", "stats", "plan", "verify", "diff", "export", "schema", "train-tokenizer"):
        shown = cli(command, "--help")
        assert f"streamdata {command} " in shown.partition("Examples:")[2]
        assert "--json" in shown
    assert "sources" in cli("schema", "--json")["properties"]


def test_train_tokenizer(project, cli):
    model = cli("train-tokenizer", "run.yaml", "--out", "tok/small", "--vocab-size", 330, "--json")["model"]
    assert sd.trm.TRMTokenizer(model).vocab_size == 330


def test_light_commands_do_not_import_torch(project):
    script = "import sys\nfrom streamdata.cli import app\napp(sys.argv[1:], standalone_mode=False)\nprint(*sys.modules)"
    for arguments, heavy in [(["--help"], {"numpy", "pydantic"}), (["preview", "run.yaml"], {"torch", "datasets"})]:
        output = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
        assert not heavy & set(output.stdout.splitlines()[-1].split())


def test_a_mistake_exits_2_without_a_traceback_and_a_pipe_gets_no_colour(project):
    result = subprocess.run([*COMMAND, "check", "missing.yaml"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("Error: missing.yaml")
    result = subprocess.run([*COMMAND, "stats", "control.yaml"], capture_output=True, text=True)
    assert (result.returncode, result.stderr, "\x1b" in result.stdout) == (0, "", False)


def test_a_closed_pipe_and_ctrl_c_end_quietly(project):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "preview", "web", "-n", "200"], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
    with started([*COMMAND, "verify", "run.yaml", "--set", "training.num_steps=1e9"]) as process:
        read_until(process, "overlap")
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[0], process.returncode) == ("", 130)


def test_hints_for_a_newcomer(project, cli):
    Path("wrapped.json").write_text(json.dumps({"version": 1, "data": [{"text": "a"}, {"text": "b"}]}))
    assert "records to data" in cli("preview", "wrapped.json")
    assert "records to" not in cli("preview", "wrapped.json", "--set", "records=data")
    assert "takes a YAML config" in cli("export", "probes.jsonl", "out.parquet", code=2)
    assert "add pack or pad" in cli("check", "control.yaml", "--set", "transforms=[tokenize: bytes]")
    assert "add pack or pad" not in cli("check", "control.yaml")


def test_stats_say_when_each_weighted_source_starts_over(project, cli):
    mix = "mix={weights: {web: 3, terms: 1}, by: tokens}"
    sources = cli("stats", "control.yaml", "--set", mix, "--json")["sources"]
    for name, share in (("web", 0.75), ("terms", 0.25)):
        assert sources[name]["steps_per_epoch"] == pytest.approx(sources[name]["tokens"] / (share * 256), abs=0.1)
