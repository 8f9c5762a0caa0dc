"""Train a tiny model with and without canaries, and plot its loss on them: python examples/canaries.py"""

import argparse
import json
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tiny_model import tiny_model

import streamdata as sd

DATA = Path(__file__).parent / "data" / "demo"
BYTES_VOCAB_SIZE, EOS = 257, 256
BATCH_SIZE = 8
MEASURE_EVERY = 5


def canary_losses(stream: sd.Stream, canaries: list[torch.Tensor]) -> list[float]:
    model = tiny_model(BYTES_VOCAB_SIZE, width=64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    losses = []
    for step, batch in enumerate(stream.loader(BATCH_SIZE), 1):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % MEASURE_EVERY == 0:
            with torch.no_grad():
                losses.append(sum(model(ids, labels=ids).loss.item() for ids in canaries) / len(canaries))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("runs/canaries"))
    args = parser.parse_args()

    corpus = sd.source([DATA / "manuals", DATA / "dictionary"]).shuffle()
    control = corpus.tokenize("bytes").pack(96).steps(args.steps, global_batch_size=BATCH_SIZE)
    # Only in the second half, so the two runs are the same model until then.
    treatment = control.inject(
        {
            "type": "add-texts-from-file",
            "file": DATA / "probes.jsonl",
            "repetitions": args.steps // 4,
            "mode": "random-range",
            "start_step": args.steps // 2,
            "end_step": args.steps,
        }
    )
    treatment.ledger().save(args.out / "ledger.csv")

    canaries = [torch.tensor([[EOS, *record["text"].encode(), EOS]]) for record in sd.source(DATA / "probes.jsonl")]
    losses = {"control": canary_losses(control, canaries), "with canaries": canary_losses(treatment, canaries)}
    (args.out / "losses.json").write_text(json.dumps(losses))

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, values in losses.items():
        axes.plot(range(MEASURE_EVERY, args.steps + 1, MEASURE_EVERY), values, label=name)
        print(f"{name}: final loss on the canaries {values[-1]:.3f}")
    axes.axvspan(args.steps // 2, args.steps, alpha=0.1, label="insertions")
    axes.set(xlabel="step", ylabel="loss on the canaries")
    axes.legend()
    figure.savefig(args.out / "canaries.png", dpi=120)


if __name__ == "__main__":
    main()
