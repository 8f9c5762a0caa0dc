"""`verify`: checks the ledger against the stream, and both against what a real run received."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from streamdata.insertion.ledger import Ledger, read_ledger
from streamdata.insertion.overwrite import Written
from streamdata.inspection.replay import Stretch, replay_all, rows_until, start_at, with_state
from streamdata.runtime.lanes.blocks import Position
from streamdata.runtime.loading.audit import AuditFile, audit_files, describe_insertions, row_hashes
from streamdata.runtime.run import Run
from streamdata.support.log import Progress

_MOST_LISTED = 20


class Findings:
    def __init__(self) -> None:
        self.count = 0
        self.listed: list[str] = []

    def add(self, finding: str, count: int = 1) -> None:
        self.count += count
        if len(self.listed) < _MOST_LISTED:
            self.listed.append(finding)


def verify(
    run: Run,
    ledger: Path | None,
    audit: Path | None,
    until: int | None,
    progress: Progress,
    step: int | None = None,
    state: str | None = None,
) -> dict[str, Any]:
    files = audit_files(audit) if audit is not None else []
    if state is None and (headed := [file for file in files if file.header]):
        run = replace(run, adopted_edition=headed[-1].edition)
        own = [file for file in headed if file.earlier_runs == len(run.earlier_orders)]
        run = replace(run, paced=own[-1].paced) if own else run
    run, known = with_state(run, state)
    run.require_rows("verify")
    findings, rows = Findings(), rows_until(run, until)
    if ledger is not None:
        _compare_ledgers(run, ledger, findings)
    earlier = _received_earlier(run, [file for file in files if file.header], findings)
    files = [file for file in files if not file.header or file.earlier_runs == len(run.earlier_orders)]
    epochs = sorted({file.header["epoch"] for file in files if file.header}) or [known.epoch]
    report: dict[str, Any] = {"rows": 0, "redone_rows": 0, "epochs": epochs}
    expected, received = (np.zeros(len(run.plan.lines), dtype=np.int64) for _ in range(2))
    for epoch in epochs:
        logged = (
            _Received(run, [f for f in files if f.header.get("epoch", epoch) == epoch], findings) if audit else None
        )
        # For each insertion, how many of its tokens stood in the stream, and how many of those reached a rank.
        present, delivered = (np.zeros(len(run.plan), dtype=np.int64) for _ in range(2))
        position = start_at(run, known if known.epoch == epoch else Position(epoch), step, until)
        done = position.row
        for stretch in replay_all(run, progress, position, rows):
            arrived = logged.check(stretch) if logged else np.ones(len(stretch.content), dtype=bool)
            for one, tokens in _tokens_in_place(run, stretch):
                present[one.insertion] += tokens
                delivered[one.insertion] += tokens * arrived[one.row - stretch.first]
            done += len(stretch.content)
        lengths, start, end = (
            run.plan.lengths[run.plan.items],
            run.timeline.token_of(position.row),
            run.timeline.token_of(done),
        )
        due = (run.plan.positions >= start) & (run.plan.positions + lengths <= end)
        for insertion in np.flatnonzero(due & (present != lengths)).tolist():
            findings.add(f"the insertion at position {run.plan.positions[insertion]} is not in the stream as planned")
        if run.length is None and (lost := run.plan.count_reaching_past(end)):
            findings.add(f"{lost} insertion(s) reach past the end of the stream", lost)
        np.add.at(expected, run.plan.items[due], 1)
        np.add.at(received, run.plan.items[due & (delivered == lengths)], 1)
        report["rows"] += done - position.row
        if logged:
            report["redone_rows"] += logged.finish(done, whole=rows is None)
    for index, declared in enumerate(run.experiments):
        for counts, items in zip((expected, received), earlier.get(declared.name, ()), strict=False):
            np.add.at(counts, run.plan.first_items[index] + np.array(items, dtype=np.int64), 1)
    report["experiments"] = _by_item(run, expected, received, findings)
    return {"ok": not findings.count, "differences": findings.count, "findings": findings.listed, **report}


def _received_earlier(run: Run, files: list[AuditFile], findings: Findings) -> dict[str, tuple[list[int], list[int]]]:
    """By experiment, an item for each copy that the earlier runs were to deliver, and for each that they did.

    Their rows cannot be made again, so their logs are compared with the ledger. A run without logs is trusted.
    """
    by_name: dict[str, tuple[list[int], list[int]]] = {}
    for number, orders in enumerate(run.earlier_orders):
        logs, by_row = [file for file in files if file.earlier_runs == number], dict[int, list[dict[str, Any]]]()
        for batch in (batch for file in logs for batch in file.batches()):
            if isinstance(batch, str):
                findings.add(batch)
                continue
            by_row |= {row: [one for one in batch["insertions"] if one["row"] == row] for row in batch["rows"]}
        # What came after the checkpoint was not kept, and an insertion that the checkpoint cut is the next run's.
        logged = Counter(
            (one["experiment"], one["item"], one["repetition"])
            for row, insertions in by_row.items()
            for one in insertions
            if row < orders.stop[0]
            and 0 < orders.timeline.offset_in(row, one["position"] + one["length"]) <= orders.timeline.row_length
        )
        for _, _, order, placed in (one for one in run.plan.delivered if one.run == number):
            expected, received = by_name.setdefault(order.name, ([], []))
            for item, repetition in zip(placed.items.tolist(), placed.repetitions.tolist(), strict=True):
                expected.append(item)
                received += [item] * (logged.pop((order.name, item, repetition), 0) if logs else 1)
        for name, item, _ in logged if orders.orders else ():
            findings.add(f"the audit of an earlier run has item {item} of '{name}' where the ledger does not")
    return by_name


def _compare_ledgers(run: Run, path: Path, findings: Findings) -> None:
    planned = Ledger(run.plan).to_arrow()
    saved = read_ledger(path, planned.schema)
    if len(saved) != len(planned):
        findings.add(f"{path} has {len(saved)} insertions, but the config plans {len(planned)}")
        return
    order = [(name, "ascending") for name in ("experiment", "item", "repetition")]
    saved, planned = saved.sort_by(order), planned.sort_by(order)
    for column in saved.column_names:
        if not saved[column].equals(planned[column]):
            rows = np.flatnonzero(saved[column].to_numpy() != planned[column].to_numpy())
            then, now = (table.slice(rows[0], 1).to_pylist()[0] for table in (saved, planned))
            findings.add(
                f"{path}: {column} differs in {len(rows)} row(s). For item {now['item']} of '{now['experiment']}' "
                f"(line {now['line']}) it has {then[column]}, but the config gives {now[column]}",
                len(rows),
            )


def _tokens_in_place(run: Run, stretch: Stretch) -> list[tuple[Written, int]]:
    """For each insertion in these rows, how many of its tokens are where they should be."""
    plan, length, row_at, counted = run.plan, run.timeline.row_length, run.timeline.row_at, []
    ids, labels = stretch.content.fields["input_ids"], stretch.content.labels
    covered: dict[int, np.ndarray] = {}  # by an insertion that is listed later, and so wins
    for one in sorted(stretch.written, key=lambda one: -int(plan.items[one.insertion])):
        planned = int(plan.positions[one.insertion])
        content, masked = plan.ids_and_labels(int(plan.items[one.insertion]))
        movable = plan.at_boundary[plan.items[one.insertion]] and row_at(one.position) == row_at(planned)
        offset, row = run.timeline.offset_in(one.row, one.position), one.row - stretch.first
        start, stop = max(0, offset), min(length, offset + len(content))
        own = slice(start - offset, stop - offset)
        right = (ids[row, start:stop] == content[own]) & (labels[row, start:stop] == masked[own])
        if plan.overlapping[one.insertion]:
            taken = covered.setdefault(row, np.zeros(length, dtype=bool))
            right |= taken[start:stop]
            taken[start:stop] = True
        counted.append((one, int(right.sum()) if movable or one.position == planned else 0))
    return counted


def _digest(row_hash: str, insertions: list[dict[str, Any]]) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps([row_hash, insertions], sort_keys=True).encode()) or 1


def _digests(rows: list[int], hashes: list[str], insertions: list[dict[str, Any]]) -> list[int]:
    by_row: dict[int, list[dict[str, Any]]] = {}
    for insertion in insertions:
        by_row.setdefault(insertion["row"], []).append(insertion)
    return [_digest(row_hash, by_row.get(row, [])) for row, row_hash in zip(rows, hashes, strict=True)]


class _Received:
    """What the audit says of each row. A row that was redone after a crash counts once, as it was the last time."""

    def __init__(self, run: Run, files: list[AuditFile], findings: Findings) -> None:
        self._run, self._findings = run, findings
        self._digests = np.zeros(0, dtype=np.uint64)
        self._redone: list[np.ndarray] = []
        self._missing, self._first_missing = 0, 0
        # A finite stream's last round may be left out on purpose.
        self._may_drop = max((f.header["world_size"] - 1 for f in files if f.header.get("tail") == "drop"), default=0)
        for batch in (batch for file in files for batch in file.batches()):
            if isinstance(batch, str):
                findings.add(batch)
            elif (rows := np.array(batch["rows"]) - run.timeline.first_row).min() < 0:
                findings.add(f"the audit has row {batch['rows'][0]}, which lies before this run")
            else:
                self._hold(int(rows.max()) + 1)
                if len(again := rows[self._digests[rows] != 0]):
                    self._redone.append(again)
                self._digests[rows] = _digests(batch["rows"], batch["hashes"], batch["insertions"])

    def _hold(self, rows: int) -> None:
        if rows > len(self._digests):
            self._digests = np.pad(self._digests, (0, max(rows - len(self._digests), len(self._digests))))

    def check(self, stretch: Stretch) -> np.ndarray:
        """Which of these rows were received as they should be."""
        first, count = stretch.first - self._run.timeline.first_row, len(stretch.content)
        self._hold(first + count)
        rows = list(range(stretch.first, stretch.first + count))
        wanted = _digests(rows, row_hashes(stretch.content), describe_insertions(self._run, stretch.written))
        logged = self._digests[first : first + count]
        right = logged == np.array(wanted, dtype=np.uint64)
        for index in np.flatnonzero(~right & (logged != 0)).tolist():
            self._findings.add(f"row {rows[index]}{self._step(rows[index])} was received with other content")
        if len(missing := np.flatnonzero(logged == 0)) and not self._missing:
            self._first_missing = rows[missing[0]]
        self._missing += len(missing)
        return np.asarray(right)

    def _step(self, row: int) -> str:
        timeline = self._run.timeline
        return f" (step {timeline.step_of(row - timeline.first_row)})" if self._run.length else ""

    def finish(self, rows: int, *, whole: bool) -> int:
        """Reports what is missing or too much, and returns how many of the first `rows` were redone."""
        dropped = not self._run.length and self._first_missing >= rows - self._may_drop
        if self._missing and not dropped:
            self._findings.add(
                f"{self._missing} row(s) are missing from the audit, the first being row {self._first_missing}"
                f"{self._step(self._first_missing)}. For a run that is not finished, pass --until-step",
                self._missing,
            )
        if whole and self._run.length and (extra := int(np.count_nonzero(self._digests[rows:]))):
            self._findings.add(f"the audit has {extra} row(s) beyond the end of this run", extra)
        return sum(int(np.count_nonzero(again < rows)) for again in self._redone)


def _by_item(run: Run, expected: np.ndarray, received: np.ndarray, findings: Findings) -> list[dict[str, Any]]:
    experiments = []
    for index, declared in enumerate(run.experiments):
        own = slice(*run.plan.first_items[index : index + 2])
        for item in np.flatnonzero(expected[own] != received[own]).tolist():
            findings.add(
                f"item {item} of '{declared.name}' (line {run.plan.lines[own][item]}) was received "
                f"{received[own][item]} time(s), not {expected[own][item]}"
            )
        counts = {"expected": int(expected[own].sum()), "received": int(received[own].sum())}
        experiments.append({"name": declared.name, **counts, "received_by_item": received[own].tolist()})
    return experiments
