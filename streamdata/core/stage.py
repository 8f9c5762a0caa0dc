"""A stage describes one step of a pipeline. It is immutable and picklable; `Cursor` runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from streamdata.core.chunks import Chunk
from streamdata.core.errors import DataError

if TYPE_CHECKING:
    from streamdata.core.cursor import Scope

Kind = Literal["records", "documents", "rows"]
State = Any  # JSON values that are never changed once made


@dataclass(frozen=True, slots=True)
class Anchor:
    """A stage's word that `run(scope, state)` would yield exactly what it yields from here on."""

    state: State


Output = Generator[Anchor | Chunk, None, None]


@dataclass(frozen=True, eq=False)
class Stage(ABC):
    name: ClassVar[str]

    @abstractmethod
    def run(self, scope: "Scope", state: State) -> Output:
        """Yield anchors and chunks, from the start if `state` is None.

        Open the inputs and yield a first anchor before waiting for any data, so that all files load side by side.
        The items must not depend on how the input happens to be cut into chunks.
        """

    @property
    @abstractmethod
    def kind(self) -> Kind: ...

    @property
    def inputs(self) -> tuple["Stage", ...]:
        return ()

    def with_inputs(self, inputs: tuple["Stage", ...]) -> Self:
        return self

    @property
    def paced(self) -> bool:
        """Whether the `due` of its items says how far a pass has come, as an unweighted interleave needs."""
        return all(stage.paced for stage in self.inputs)

    def settings(self) -> dict[str, Any]:
        """The JSON values that decide this stage's output. They go into the fingerprint of a saved state."""
        return {}

    def summary(self) -> str:
        settings = ", ".join(f"{key}={value!r:.60}" for key, value in self.settings().items() if "@" not in key)
        return f"{self.name}({settings})"

    def walk(self) -> Iterator["Stage"]:
        """This stage and all that feed it, inputs first."""
        for stage in self.inputs:
            yield from stage.walk()
        yield self

    def rewrite(self, change: Callable[["Stage"], "Stage"]) -> "Stage":
        """A copy of the tree in which `change` has been applied to every stage, inputs first."""
        return change(self.with_inputs(tuple(stage.rewrite(change) for stage in self.inputs)))


@dataclass(frozen=True, eq=False)
class Transform(Stage):
    """A stage with one input."""

    input: Stage

    @property
    def kind(self) -> Kind:
        return self.input.kind

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return (self.input,)

    def with_inputs(self, inputs: tuple[Stage, ...]) -> Self:
        return replace(self, input=inputs[0])

    @property
    def ordinal(self) -> int:
        """How many stages of this name lie upstream. Random keys use it, so that other stages never move a draw."""
        return sum(stage.name == self.name for stage in self.input.walk())


@dataclass(frozen=True, eq=False)
class PerItem(Transform):
    """A transform that treats each item on its own, and so has no state but its input's."""

    @abstractmethod
    def apply(self, chunk: Any, scope: "Scope") -> Chunk: ...

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        """The columns that the input must supply, given those that later stages read. None stands for all."""
        return None

    @property
    def chunk_bytes(self) -> int | None:
        """How much to take at a time, if less than usual: a slow stage should not work far beyond what is asked."""
        return None

    def run(self, scope: "Scope", state: State) -> Output:
        with scope.open(self.input, state, columns=self.columns_needed(scope.lane.columns)) as source:
            yield Anchor(source.state())
            while source.peek() is not None:
                yield Anchor(source.state())  # after the peek, so that it lies in the file that comes next
                chunk, counts = source.next(nbytes=self.chunk_bytes), dict(scope.counts)
                try:
                    result = self.apply(chunk, scope)
                except DataError:
                    # Item by item, so that a run fails only if it gets as far as the bad one.
                    scope.counts = counts
                else:
                    yield result
                    continue
                yield from (self.apply(chunk.slice(i, i + 1), scope) for i in range(len(chunk)))
