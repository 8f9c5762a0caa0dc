"""Writes the made-up corpus in this folder. The pages' scores come from the rule that also makes their text."""

import json
import random
from pathlib import Path

FOLDER = Path(__file__).parent
THINGS = ["ferry", "orchard", "mill", "library", "lighthouse", "market", "bridge", "bakery"]
FACTS = ["opens at dawn", "was rebuilt in stone", "closes for the winter", "stands by the river", "has a new roof"]
NOISE = ["Click here.", "Best prices!", "Sign up now.", "Share this page."]


def write(name: str, records: list[dict[str, object]]) -> None:
    (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
    (FOLDER / name).write_text("".join(json.dumps(record) + "\n" for record in records))


def page(rng: random.Random, score: int) -> str:
    """The higher the score, the fewer sentences are noise."""
    sentences = (
        f"The {rng.choice(THINGS)} {rng.choice(FACTS)}." if rng.random() < score / 4 else rng.choice(NOISE)
        for _ in range(rng.randint(1, 8))
    )
    return " ".join(sentences)


def main() -> None:
    rng = random.Random(0)
    for part in range(4):
        scores = {f"page-{part}-{n}": rng.choice([0, 1, 2, 2, 3, 3, 4]) for n in range(200)}
        write(f"web/documents/part-{part}.jsonl", [{"id": id, "text": page(rng, n)} for id, n in scores.items()])
        write(f"web/quality/part-{part}.jsonl", [{"id": id, "attributes": {"score": n}} for id, n in scores.items()])
    pairs = [(rng.randint(2, 99), rng.randint(2, 99)) for _ in range(350)]
    write("math.jsonl", [{"text": f"What is {a} times {b}? It is {a * b}."} for a, b in pairs[:150]])
    write("code.jsonl", [{"text": f"def scale_{a}(x):\n    return {a} * x + {b}\n"} for a, b in pairs[150:]])


if __name__ == "__main__":
    main()
