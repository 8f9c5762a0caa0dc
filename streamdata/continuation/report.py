"""What carries over into a continued run, for `check` and the log."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamdata.continuation.accounted_source import AccountedSource
from streamdata.continuation.inherited import Continuation


def report_on(continued: Continuation, sources: Sequence[AccountedSource]) -> dict[str, Any]:
    labels = [source.label for source in sources]
    heirs = [source for source in sources if source.bequests]
    old_names = {source.label: [b.name for b in source.bequests if b.taken.any()] for source in heirs}
    renamed = {
        label: names[0] for label, names in old_names.items() if names and label not in [*names, *continued.names]
    }
    return {
        "step": continued.step,
        "sources": {source.label: _carried_over(source) for source in heirs},
        "new_sources": [source.label for source in sources if not source.bequests],
        "gone_sources": [name for name in continued.names if name not in [*labels, *renamed.values()]],
        "renamed": renamed,
    }


def _carried_over(source: AccountedSource) -> dict[str, Any]:
    leftovers, listing = source.leftovers, source.listing
    namesake = next((bequest for bequest in source.bequests if bequest.name == source.label), None)
    history = (namesake or source.bequests[0]).history
    passes, left = history.passes_in_lap, 1.0
    if leftovers and sum(listing.sizes):
        levels = range(min(passes, leftovers.depth))
        left = sum(int(leftovers.sizes(level).sum()) for level in levels) / sum(listing.sizes) + passes - len(levels)
        left /= passes
    taken = np.any([bequest.taken for bequest in source.bequests], axis=0)
    unknown = [name for name, is_taken in zip(listing.names, taken.tolist(), strict=True) if not is_taken]
    changed = set(unknown).intersection(history.listing.names)
    matched = set(namesake.known.tolist()) if namesake else range(history.listed)
    old_names = enumerate(history.listing.names[: history.listed])
    return {
        "used": round(1 - left, 4),
        "left": round(left, 4),
        "new_files": [name for name in unknown if name not in changed],
        "gone_files": [name for old, name in old_names if old not in matched and name not in changed],
        "changed_files": sorted(changed),
        "other_filters_of": [
            bequest.name
            for bequest in source.bequests
            if bequest.name != source.label
            and bequest.taken.any()
            and set(bequest.history.filters or ()) - set(source.route.filters)
        ],
    }


def in_words(report: dict[str, Any]) -> list[str]:
    """A clause for each source."""
    clauses = []
    for name, source in report["sources"].items():
        files_by_change = {how: source[f"{how}_files"] for how in ("new", "gone", "changed")}
        files = (f", {len(names)} file(s) {how} ({_some(names)})" for how, names in files_by_change.items() if names)
        title = f"{name} (with files of {report['renamed'][name]})" if name in report["renamed"] else name
        clauses.append(f"{title}: about {source['used']:.1%} used and {source['left']:.1%} left{''.join(files)}")
    return clauses + [f"{name}: {how}" for how in ("new", "gone") for name in report[f"{how}_sources"]]


def warnings_in(report: dict[str, Any]) -> list[str]:
    waiting = [
        f"continue_from: '{name}' takes over the files of {_some(source['other_filters_of'])}, which had other "
        "filters. Nothing is repeated, but the records that those dropped come only from the next pass on. To have "
        "them at once, keep the sources as they were until their pass ends."
        for name, source in report["sources"].items()
        if source["other_filters_of"]
    ]
    return waiting + [
        f"continue_from: in '{name}', {_some(source['changed_files'])} changed, or is read in another way, and so "
        "counts as new: all its records come, also those that were used."
        for name, source in report["sources"].items()
        if source["changed_files"]
    ]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
