"""One JSON file of figures. A rerun replaces only its own cases."""

import json
from pathlib import Path

from benchmarks.settings import BenchmarkError, Figures


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        stored = json.loads(path.read_text()) if path.exists() else {}
        self.corpus: Figures = stored.get("corpus", {})
        self.machine: Figures = stored.get("machine", {})
        self.cases: dict[str, Figures] = stored.get("cases", {})

    def begin(self, corpus: Figures, machine: Figures) -> None:
        if self.cases and self.corpus != corpus:
            raise BenchmarkError(f"{self.path} holds figures of another corpus. Remove it, or pass --results FILE.")
        self.corpus, self.machine = corpus, machine

    def record(self, name: str, figures: Figures) -> None:
        """The first digest of a case is kept through every rerun, to show whether tuning changed a row."""
        earlier = self.cases.get(name, {})
        if first := earlier.get("first_digest") or figures.get("digest"):
            figures = figures | {"first_digest": first}
        self.cases[name] = figures
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps({"corpus": self.corpus, "machine": self.machine, "cases": self.cases}, indent=1))
        partial.replace(self.path)
