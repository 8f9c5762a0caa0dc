"""Tells each source what the stages above it do with its records."""

from dataclasses import replace
from typing import Any

from streamdata.continuation.accounted_source import AccountedSource, Route
from streamdata.continuation.history import Withholding
from streamdata.continuation.passes import Factors
from streamdata.core.keyed import make_key
from streamdata.core.stage import Stage
from streamdata.transforms.records.function_identity import LOGIC_KEY
from streamdata.transforms.records.holdout import Holdout


def with_routes(stage: Stage, above: tuple[Stage, ...] = ()) -> Stage:
    """`above` are the stages that follow this one, the nearest first."""
    if isinstance(stage, AccountedSource):
        return replace(stage, route=_route(above))
    return stage.with_inputs(*(with_routes(inner, (stage, *above)) for inner in stage.inputs.values()))


def _route(stages: tuple[Stage, ...]) -> Route:
    route, changes = Route(), list[tuple[str, dict[str, Any]]]()
    for stage in stages:
        if stage.changes_records:
            changes.append((stage.name, stage.settings()))
        if stage.filters_records:
            route = route._replace(filters=(*route.filters, _digest([(stage.name, stage.settings())], LOGIC_KEY)))
        elif stage.restarts_input and stage.copies:
            values = (*route.factors.values, stage.copies)
            selected = len(values) if stage.thins_every_pass else route.factors.selected
            route = route._replace(factors=Factors(values, selected))
        elif stage.selects:
            route = route._replace(factors=route.factors._replace(selected=len(route.factors.values)))
        elif stage.splits_records:
            route = route._replace(lineage=_digest(changes, LOGIC_KEY))
        elif isinstance(stage, Holdout) and stage.options:
            fraction, column, code = stage.options.fraction, stage.options.column, _digest(changes, LOGIC_KEY)
            route = route._replace(withholding=Withholding(fraction, column, _digest(changes), (LOGIC_KEY, code)))
    return route


def _digest(changes: list[tuple[str, dict[str, Any]]], *code_keys: str) -> int:
    return make_key(
        [(name, {k: v for k, v in facts.items() if "@" not in k or k in code_keys}) for name, facts in changes]
    )
