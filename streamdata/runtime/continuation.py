"""What a run takes over from the state that it continues, and the report on that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from streamdata.sources.source import Source
from streamdata.sources.usage.history import History

_UNNAMED = ("source", "")


class Continuation(NamedTuple):
    step: int | None
    first_pass: int  # keys the new run's shuffles, so that it does not repeat the old one's orders
    histories: dict[str, History]  # by the name of the source
    names: list[str]  # of the old run's own sources
    digest: str

    def named_for(self, sources: Sequence[Source]) -> "Continuation":
        """A lone source that had no name is the one that now has its files."""
        if len(self.names) != 1 or (old := self.names[0]) not in _UNNAMED or old in (one.label for one in sources):
            return self
        heirs = [one.label for one in sources if len(sources) == 1 or one.shares_files_with(self.histories.get(old))]
        if len(heirs) != 1:
            return self
        histories = {heirs[0] if name == old else name: history for name, history in self.histories.items()}
        return self._replace(histories=histories, names=heirs)

    def report(self, sources: Sequence[Source]) -> dict[str, Any]:
        labels = [source.label for source in sources]
        gone = [name for name in self.names if name not in labels]
        new = [source for source in sources if source.history is None]
        return {
            "step": self.step,
            "sources": {source.label: _carried_over(source) for source in sources if source.history},
            "new_sources": [source.label for source in new],
            "gone_sources": gone,
            "renamed": {
                one.label: name for one in new for name in gone if one.shares_files_with(self.histories.get(name))
            },
        }


def _carried_over(source: Source) -> dict[str, Any]:
    history, leftovers, listing = source.history, source.leftovers, source.listing
    assert history is not None and leftovers is not None
    known, passes = leftovers.known.tolist(), history.passes_in_lap
    levels = range(min(passes, leftovers.depth))
    left = (
        sum(int(leftovers.sizes(level).sum()) for level in levels) / sum(listing.sizes) + passes - len(levels)
    ) / passes
    found, names = set(known), set(history.listing.names)
    changed = {name for name, old in zip(listing.names, known, strict=True) if old < 0 and name in names}
    old_names = history.listing.names[: history.listed]
    return {
        "used": round(1 - left, 4),
        "left": round(left, 4),
        "new_files": [name for name, old in zip(listing.names, known, strict=True) if old < 0 and name not in changed],
        "gone_files": [name for old, name in enumerate(old_names) if old not in found and name not in changed],
        "changed_files": sorted(changed),
    }


def in_words(report: dict[str, Any]) -> list[str]:
    """A clause for each source."""
    clauses = []
    for name, source in report["sources"].items():
        found = {how: source[f"{how}_files"] for how in ("new", "gone", "changed")}
        files = (f", {len(names)} file(s) {how} ({_some(names)})" for how, names in found.items() if names)
        clauses.append(f"{name}: about {source['used']:.1%} used and {source['left']:.1%} left{''.join(files)}")
    return clauses + [f"{name}: {how}" for how in ("new", "gone") for name in report[f"{how}_sources"]]


def warnings_in(report: dict[str, Any]) -> list[str]:
    renamed = [
        f"continue_from: source '{new}' is new, but has files of '{old}', which is gone. Sources are matched by name, "
        f"so all its records come again. If it was only renamed, call it '{old}' as before."
        for new, old in report["renamed"].items()
    ]
    return renamed + [
        f"continue_from: in '{name}', {_some(source['changed_files'])} changed, or is read in another way, and so "
        "counts as new: all its records come, also those that were used."
        for name, source in report["sources"].items()
        if source["changed_files"]
    ]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
