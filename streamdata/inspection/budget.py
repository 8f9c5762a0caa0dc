"""A projection as `check` and `stats` report it."""

import math
from itertools import pairwise
from typing import Any

from streamdata.inspection.measuring import Measure
from streamdata.inspection.projection import Projection, most_steps, phase_starts
from streamdata.runtime.run import Run


def in_the_run(measure: Measure, projection: Projection) -> dict[str, dict[str, Any]]:
    """For each source. One whose size is unknown has no number of passes."""
    amounts, shares = projection.amounts.sum(axis=0).tolist(), projection.shares().tolist()
    return {
        name: {
            f"{projection.unit}_in_run": round(amounts[number]),
            "share": round(shares[number], 6),
            "passes": float(f"{projection.passes[-1, number]:.4g}") if counted["size_known"] else None,
            "passes_in_epoch": float(f"{projection.passes_in_epoch[number]:.4g}"),
            "passes_before": float(f"{projection.passes_before[number]:.4g}"),
            "max_passes": _finite(projection.max_passes[number]),
            "cap": _finite(projection.caps[number]),
            "cap_binds": bool(projection.held_back[number]),
        }
        for number, (name, counted) in enumerate(measure.sources.items())
    }


def _finite(cap: float) -> float | None:
    return float(cap) if cap < math.inf else None


def phases(run: Run, measure: Measure, projection: Projection) -> list[dict[str, Any]]:
    """The mean shares between the steps that the schedule names."""
    return [
        {
            "first_step": first,
            "last_step": stop - 1,
            "shares": dict(zip(measure.sources, projection.shares(first, stop).round(6).tolist(), strict=True)),
        }
        for first, stop in pairwise([*phase_starts(run), int(projection.steps[-1])])
    ]


def curves(measure: Measure, projection: Projection) -> dict[str, Any]:
    """Each source's passes at each of `steps`, and its share from each to the next."""
    shares = projection.amounts / projection.amounts.sum(axis=1, keepdims=True).clip(1e-300)
    passes = projection.passes + projection.passes_before
    return {
        "unit": projection.unit,
        "steps": projection.steps.tolist(),
        "shares": dict(zip(measure.sources, shares.T.round(6).tolist(), strict=True)),
        "passes": dict(zip(measure.sources, passes.T.round(6).tolist(), strict=True)),
    }


def largest_budget(run: Run, measure: Measure, projection: Projection) -> dict[str, int] | None:
    """None if the caps fill the run as it is with some to spare. Under `barely_fills` they do, but with none."""
    if (steps := most_steps(run, measure, projection)) is None:
        return None
    timeline = run.program.timeline
    tokens = timeline.row_of(timeline.first_step + steps) * timeline.row_length
    return {
        "num_steps": steps,
        **({"num_tokens": tokens} if run.program.rows else {}),
        "barely_fills": projection.fills,
    }
