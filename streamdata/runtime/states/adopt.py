"""What a stream takes from a state that is loaded into it: its edition, its past and its Hub commits."""

from dataclasses import replace
from typing import Any

import msgspec

from streamdata.continuation.inherited import Continuation
from streamdata.core.edition import EDITIONS, FIRST, PRESENT
from streamdata.runtime.migrations import format2
from streamdata.runtime.program.length import Epochs
from streamdata.runtime.program.rewrite import restarts_a_mix
from streamdata.runtime.program.variants import at_commits
from streamdata.runtime.run import Run
from streamdata.runtime.states.inherited import listings_and_inherited
from streamdata.support.errors import StateError
from streamdata.transforms.mixing.pace import Paced
from streamdata.transforms.records.holdout import Holdout
from streamdata.transforms.rows.pack import Pack


def commits_of(run: Run) -> dict[str, dict[str, str]]:
    return {source.label: source.location.commits for source in run.program.sources if source.location.commits}


def as_saved(run: Run, facts: dict[str, Any]) -> Run:
    """The run as the state has it, in all that the stream leaves open."""
    saved, changes = facts["fingerprint"], dict[str, Any]()
    if (edition := saved.get("edition", 1)) not in EDITIONS:
        raise StateError(
            f"The state is of edition {edition}, newer than this streamdata's {PRESENT.number}. Upgrade it."
        )
    if run.given_edition is None and edition != run.edition.number:
        changes["adopted_edition"] = edition
    if facts["commits"] != commits_of(run):
        commits = [facts["commits"].get(source.label, {}) for source in run.program.sources]
        changes["root"] = at_commits(run.root, commits)
    if (paced := msgspec.convert(facts.get("paced"), Paced | None)) != run.paced:
        changes["paced"] = paced
    if run.length is not None:
        changes |= _past_in(facts, run)
    if run.validates and isinstance(run.length, Epochs) and saved.get("tail", run.length.tail) != run.length.tail:
        changes["length"] = run.length.model_copy(update={"tail": saved["tail"]})
    return replace(run, **changes) if changes else run


def _past_in(facts: dict[str, Any], run: Run) -> dict[str, Any]:
    """A stream that has read the state that it continues keeps that, for the fingerprints to be compared.

    Older formats are read in another way now, so their digests cannot be.
    """
    assert run.length is not None
    digest, present = facts["fingerprint"].get("continue_from"), run.continued
    if digest is None and run.unread:
        raise run.unread
    if present and present.adopted:
        stays = digest == present.digest
    else:
        stays = digest is None or (present is not None and not present.old_format and not format2.applies_to(facts))
        stays = stays and not (digest and _settled_by_other_python(facts, run))
    if stays:
        return {}
    continued = digest and Continuation(listings_and_inherited(facts)[1], digest, adopted=True)
    length = run.length.model_copy(update={"step_offset": facts["fingerprint"].get("step_offset", 0)})
    return {"continued": continued, "unread": None, "length": length}


def _settled_by_other_python(facts: dict[str, Any], run: Run) -> bool:
    """Each minor version has its own digest of a `flat_map`'s code, so this one would work out another account."""
    if not any(source.route.lineage for source in run.program.sources):
        return False
    accounts = listings_and_inherited(facts)[1].accounts
    lineages = {source.label: source.route.lineage for source in run.program.sources}
    differs = any(account.lineage != lineages.get(label, account.lineage) for label, account in accounts.items())
    return differs and facts["fingerprint"]["continue_from"] == run.fingerprint.get("continue_from")


def announce(run: Run) -> None:
    """Tells the validation streams their rule, and the user what edition 1 gets wrong in this run."""
    for rules in run.rules_resumed:
        rules[:] = [run.edition.holdout]
    if run.edition != FIRST:
        return
    stages, repeats = list(run.program.root.walk()), isinstance(run.length, Epochs) and run.length.epochs > 1
    restarts = restarts_a_mix(run.program.root)
    faults = {
        "a weighted mix starts over, so it repeats the first records of its inputs and never reaches the rest": (
            restarts or (repeats and run.root.holds_weighted_mix)
        ),
        "pack cuts conversations, and lets them see each other": isinstance(run.root, Pack) and run.root.has("chat"),
        "sample takes a few clusters of neighbouring records": run.root.has("sample"),
    }
    if applying := [fault for fault, applies in faults.items() if applies]:
        run.notices.warn(
            f"The state is of edition 1, so the run goes on with that edition's rows. There, "
            f"{'; and '.join(applying)}. To move the run to edition {PRESENT.number}, use continue_from(state) in "
            "place of loading the state."
        )
    if any(isinstance(stage, Holdout) and not stage.withheld for stage in stages):
        run.notices.warn(
            "The state is of edition 1, whose holdout may put copies of one content on both sides. Even "
            "continue_from keeps that rule, as the other records have been trained on. This stream's validation() "
            "follows it; a validation stream that is built apart needs with_edition(1)."
        )
