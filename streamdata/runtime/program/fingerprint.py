"""What a saved state must share with a run, under names that can be shown where it does not."""

from collections import Counter
from typing import Any

from streamdata.core.stage import Stage
from streamdata.runtime.program.compile import Program
from streamdata.transforms.records.function_identity import LOGIC_KEY

Facts = dict[str, Any]


def facts_of(root: Stage, program: Program) -> Facts:
    """Of the user's tree, so that they do not depend on how it is rewritten."""
    facts: Facts = {}
    seen: Counter[tuple[str, str]] = Counter()
    labels = (source.label if len(program.sources) > 1 else "" for source in program.sources)

    def describe(stage: Stage) -> str:
        """Adds the stage's facts, and returns the name of the branch that it is on."""
        branches = [describe(inner) for inner in stage.inputs.values()] or [next(labels)]
        if stage.name == "interleave" and len(branches) == 1:
            return branches[0]
        branch = branches[0] if len(branches) == 1 else f"mix of {', '.join(stage.inputs)}"
        prefix = f"{branch}: " if branch else ""
        seen[prefix, stage.name] += 1
        name = stage.name + (f" #{seen[prefix, stage.name]}" if seen[prefix, stage.name] > 1 else "")
        facts[f"{prefix}stages"] = f"{facts.get(f'{prefix}stages', '')} {stage.name}".strip()
        facts.update({f"{prefix}{name}.{key}": value for key, value in stage.settings().items()})
        if stage is program.mix:  # these may change ahead of a state, so their past is checked apart
            del facts[f"{prefix}{name}.weights"]
        return branch

    describe(root)
    # A weighted mix of one input has no facts of its own, but has a state.
    return facts | {"mixes@2": sum(stage.name == "interleave" for stage in program.root.walk())}


def as_in_format_2(facts: Facts) -> Facts:
    """Without what version 1.1.0 did not know."""
    return {key: value for key, value in facts.items() if key != "edition" and not key.endswith(LOGIC_KEY)}


def differences(saved: Facts, present: Facts) -> list[str]:
    """A key with "@" is compared only where both sides have it."""

    def shown(facts: Facts, key: str) -> str:
        return f"{facts[key]!r:.200}" if key in facts else "not set"

    return [
        f"{key.partition('@')[0]}: {shown(saved, key)} in the state, {shown(present, key)} now"
        for key in saved | present
        if shown(saved, key) != shown(present, key) or saved.get(key) != present.get(key)
        if "@" not in key.rpartition(": ")[2] or (key in saved and key in present)
    ]
