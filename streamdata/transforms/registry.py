"""Turns a function that adds a stage into a method of streams, and a key of configs."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

from streamdata.core.stage import Kind, Stage
from streamdata.support.options import Options

TRANSFORMS: dict[str, type[Options]] = {}
ORDER_OF_STAGES = (
    "The order is: record stages (filter, map, flat_map, format, holdout); tokenize or chat; pack or pad; "
    "steps or epochs; shard. shuffle, interleave, take, sample and multiply may come before or after tokenizing."
)


class Chain(Protocol):
    def _input(self, name: str, *kinds: Kind) -> Stage: ...

    def _with(self, **changes: Any) -> Self: ...


P = ParamSpec("P")
T = TypeVar("T", bound=Chain)


class transform:  # noqa: N801 - a decorator
    """`options` checks the arguments, and its first field is what a bare value in a config stands for."""

    def __init__(self, options: type[Options], *follows: Kind) -> None:
        self._options, self._follows = options, follows

    def __call__(self, add: Callable[Concatenate[Stage, P], Stage]) -> Callable[Concatenate[T, P], T]:
        TRANSFORMS[add.__name__] = self._options

        @wraps(add)
        def method(stream: T, /, *arguments: P.args, **keywords: P.kwargs) -> T:
            self._options.refuse_unknown(add.__name__, keywords)
            return stream._with(root=add(stream._input(add.__name__, *self._follows), *arguments, **keywords))

        return method
