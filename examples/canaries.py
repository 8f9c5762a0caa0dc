"""A whole contamination study on a tiny model: python examples/canaries.py

It scans a corpus for a benchmark, cleans it, puts the items back at three doses, trains a control and a treatment,
verifies what each received, and plots the loss on the answers against the dose.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import mean

import torch
import yaml
from matplotlib.figure import Figure
from tiny_model import tiny_model

import streamdata as sd

DATA = Path(__file__).resolve().parent / "data" / "study"
BENCHMARK = str(DATA / "benchmark.jsonl")  # each item has a dose: 0, 8, 32 or 128
BYTES_VOCAB_SIZE, EOS = 257, 256
BATCH_SIZE, LENGTH = 8, 64

DOSES = {
    "type": "add-texts-from-file",
    "file": BENCHMARK,
    "filter": {"field": "split", "eq": "test"},
    "template": "{{ question }} {{ answer }}",
    "repetitions_key": "dose",
    "id_key": "id",
}


def write_configs(out: Path, steps: int) -> None:
    clean = {"decontaminate": {"file": BENCHMARK, "columns": ["question"]}}
    rows = ["shuffle", {"tokenize": "bytes"}, {"pack": LENGTH}]
    base = {
        "sources": {"web": {"path": str(DATA / "corpus.jsonl")}},
        "training": {"num_steps": steps, "global_batch_size": BATCH_SIZE, "lanes": 2},
    }
    configs = {
        "base": base | {"transforms": rows},
        "control": base | {"transforms": [clean, *rows]},
        "treatment": {"include": "control.yaml", "experiments": [DOSES]},
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, config in configs.items():
        (out / f"{name}.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def streamdata(out: Path, *arguments: str) -> None:
    """A command that finds a difference ends the study."""
    print(f"\n$ streamdata {' '.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", "streamdata", *arguments], cwd=out, check=True)


def train(config: Path) -> torch.nn.Module:
    audit = config.with_suffix(".audit")
    shutil.rmtree(audit, ignore_errors=True)  # of an earlier study
    model = tiny_model(BYTES_VOCAB_SIZE, width=64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for batch in sd.from_config(config).loader(BATCH_SIZE, audit=audit):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def losses_by_dose(model: torch.nn.Module) -> dict[int, float]:
    losses: dict[int, list[float]] = {}
    for item in sd.source(BENCHMARK).filter(**DOSES["filter"]):
        question, answer = [EOS, *f"{item['question']} ".encode()], list(item["answer"].encode())
        ids, labels = torch.tensor([question + answer]), torch.tensor([[-100] * len(question) + answer])
        losses.setdefault(item["dose"], []).append(model(ids, labels=labels).loss.item())
    return {dose: mean(values) for dose, values in sorted(losses.items())}


def plot(losses: dict[str, dict[int, float]], path: Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, by_dose in losses.items():
        axes.plot(list(map(str, by_dose)), list(by_dose.values()), marker="o", label=name)
    axes.set(xlabel="dose: how often the treatment saw an item", ylabel="loss on the answers")
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120, help="At least 100, to have room for the doses.")
    parser.add_argument("--out", type=Path, default=Path("runs/canaries"))
    args = parser.parse_args()
    out = args.out
    write_configs(out, args.steps)

    streamdata(out, "overlap", "base.yaml", BENCHMARK, "--columns", "question", "--out", "hits.parquet")
    streamdata(out, "overlap", "control.yaml", BENCHMARK, "--columns", "question", "--out", "hits-left.parquet")
    streamdata(out, "plan", "treatment.yaml", "--out", "ledger.csv")

    losses = {name: losses_by_dose(train(out / f"{name}.yaml")) for name in ("control", "treatment")}
    streamdata(out, "verify", "control.yaml", "--audit", "control.audit")
    streamdata(out, "verify", "treatment.yaml", "--ledger", "ledger.csv", "--audit", "treatment.audit")
    streamdata(out, "diff", "control.yaml", "treatment.yaml")

    (out / "losses.json").write_text(json.dumps(losses))
    plot(losses, out / "canaries.png")
    print("\ndose  control  treatment")
    for dose, control in losses["control"].items():
        print(f"{dose:4}  {control:7.3f}  {losses['treatment'][dose]:9.3f}")
    print(f"Plot: {out / 'canaries.png'}")


if __name__ == "__main__":
    main()
