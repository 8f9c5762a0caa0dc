"""One JSON file of figures. A rerun replaces only its own cases."""

import json
from pathlib import Path
from typing import Any

from benchmarks.settings import BenchmarkError, Figures


class NotMeasuredError(BenchmarkError):
    pass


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
        self.cases[name] = figures
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        whole = {"corpus": self.corpus, "machine": self.machine, "cases": self.cases}
        partial.write_text(json.dumps(whole, indent=1) + "\n")
        partial.replace(self.path)

    def get(self, name: str, key: str) -> Any:
        if key not in self.cases.get(name, {}):
            raise NotMeasuredError(f"{name} {'failed' if name in self.cases else 'was not run'}")
        return self.cases[name][key]

    def rate(self, *names: str) -> float:
        """The best of these. If one is missing there is no figure, rather than a flattering one."""
        return max(self.get(name, "rate") for name in names)

    def kept_share(self, name: str) -> float:
        """Of the rate without the option that the case is about."""
        return self.rate(name) / self.get(name, "plain_rate")


def summary(figures: Figures) -> str:
    if "error" in figures:
        return f"FAILED: {figures['error']}"
    return ", ".join(f"{key} {_plain(value)}" for key, value in figures.items())


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return f"({summary(value)})"
    if isinstance(value, int | float) and value >= 1e5:
        return f"{value / 1e6:.4g} M"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
