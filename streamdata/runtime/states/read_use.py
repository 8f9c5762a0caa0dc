"""Reads from a state which records its run has used, for another stream to go on with the rest."""

import json
import os
from collections.abc import Mapping
from typing import Any

import msgspec
import xxhash
from msgspec import structs

from streamdata.continuation.history import History, Listing, Stint, Use
from streamdata.continuation.inherited import Continuation, Inherited, added_up
from streamdata.runtime.lanes.spans import SpanState
from streamdata.runtime.migrations import format1, format1_usage, format2
from streamdata.runtime.run import Run
from streamdata.runtime.runner import LaneState
from streamdata.runtime.states.format import STATE_FILE, StateDict, combine, facts_in, lane_texts, unpacked
from streamdata.runtime.states.inherited import described, handed_on, listings_and_inherited
from streamdata.runtime.states.totals import totals_in
from streamdata.sources.listing import absolute
from streamdata.sources.stores.retry import redact
from streamdata.support.errors import StateError


class MissingStateError(StateError):
    """A run that is resumed from its own state does not need the one that it had continued."""


def read_state(given: Any) -> StateDict:
    """From a state, a list of the ranks' states, or the path of either as JSON or of a Trainer checkpoint."""
    listed = given if isinstance(given, list | tuple) else [given]
    contents = [_read_file(os.fspath(entry)) if isinstance(entry, str | os.PathLike) else entry for entry in listed]
    return combine([state for content in contents for state in (content if isinstance(content, list) else [content])])


def _read_file(path: str) -> Any:
    import fsspec

    try:
        file_system, inside = fsspec.core.url_to_fs(absolute(path))
        if file_system.isdir(inside):
            path, inside = f"{path.rstrip('/')}/{STATE_FILE}", f"{inside.rstrip('/')}/{STATE_FILE}"
        return json.loads(file_system.cat_file(inside))
    except Exception as error:  # each file system has errors of its own, and they quote the URL
        said = getattr(error, "strerror", None) or error
        cause = "is not JSON" if isinstance(error, ValueError) else f"cannot be read ({said})"
        raise (MissingStateError if isinstance(error, FileNotFoundError) else StateError)(
            f"{redact(path)} {cause}. Give a file that holds json.dumps(loader.gather_state()), "
            "or a checkpoint folder of streamdata.Trainer."
        ) from None


def continuation_of(given: Any, run: Run) -> Continuation:
    """What `run` takes over when it continues a state, which is given in any form that `read_state` takes."""
    state = read_state(given)
    facts, texts = facts_in(state), lane_texts(state)
    lanes = facts["fingerprint"].get("lanes", 1)
    if missing := [lane for lane in range(lanes) if lane not in texts and state["row"]]:
        raise StateError(
            f"The state lacks lane(s) {missing[:8]}, which another rank ran, so it does not tell all that was used. "
            "Give loader.gather_state(), or a list of every rank's state_dict()."
        )
    listings: Mapping[str, Listing | None]
    if format1.applies_to(state):
        listings, spans = format1_usage.usage(
            facts["fingerprint"], facts["weights"], state["epoch"], state["row"], texts, run
        )
        inherited = Inherited(0, {})
    else:
        listings, inherited = listings_and_inherited(facts)
        spans = {lane: unpacked(text, SpanState) for lane, text in texts.items()}
    if state["row"]:
        format1_usage.warn_if_inexact(spans.values())
    first_pass = inherited.first_pass + (0 if facts.get("epochs_go_on") else state["epoch"])
    of_this_run: dict[str, History] = {}
    for number, (label, listing) in enumerate(listings.items()):
        if listing is not None:
            history = History(
                listing, len(listing.names), lanes, first_pass, facts.get("laps", 0), _stints(spans, number)
            )
            account = inherited.accounts.get(label, msgspec.UNSET)
            of_this_run[label] = structs.replace(history.after(inherited.histories.get(label)), account=account)
    histories = inherited.histories | of_this_run  # a source that a run leaves out is remembered for the next
    left_out = {label: history for label, history in inherited.histories.items() if label not in of_this_run}
    homes = dict(zip(listings, next((span.homes for span in spans.values() if span.homes), ()), strict=False))
    if old_format := format2.applies_to(facts):
        facts = format2.completed(facts, list(listings), state["row"])
    for label, history in of_this_run.items():
        history = described(history, facts, list(listings).index(label), inherited.withheld.get(label))
        if format2.splits_records(facts, label) if old_format else history.reaches[0].lineage:
            history = format2.without_marked_parents(history)
        of_this_run[label] = structs.replace(history, home=homes.get(label, msgspec.UNSET))
    totals = added_up(inherited.totals, totals_in(list(listings), spans.values()))
    return Continuation(
        handed_on(inherited, facts)._replace(
            first_pass=state["step"] or state["row"], histories=histories, totals=totals
        ),
        xxhash.xxh64_hexdigest(msgspec.msgpack.encode(histories)),
        step=state["step"],
        generations=(of_this_run, *([left_out] if left_out else []), *inherited.remembered),
        names=list(listings),
        edition=facts["fingerprint"].get("edition", 1),
        old_format=old_format,
        uncounted_insertions=old_format and format2.has_had_insertions(facts),
    ).named_for(run.program.sources)


def _stints(spans: Mapping[int, SpanState], source: int) -> list[Stint]:
    """From where to where the run has gone in each lane of a source."""
    stints = []
    for _, span in sorted(spans.items()):
        for piece, start in zip(span.pieces, span.starts or [None] * len(span.pieces), strict=True):
            stints.append(Stint(piece.index, _use(piece, source), _use(start, source) if start and start.row else None))
        if span.idle:
            stints.append(Stint(span.idle.index, _use(span.idle, source)))
    return stints


def _use(state: LaneState, source: int) -> Use:
    return Use(state.reaches[source], {key: marks for key, marks in state.marked.items() if key[0] == source})
