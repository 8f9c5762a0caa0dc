"""A stage describes one step of a pipeline. It is immutable and picklable; `Cursor` runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Self, TypeAlias

from msgspec import Struct
from typing_extensions import TypeVar

from streamdata.core.chunks import Chunk
from streamdata.core.collator import Collator
from streamdata.core.edition import Edition
from streamdata.core.lane import Lane
from streamdata.core.reach import Reach
from streamdata.support.errors import DataError

if TYPE_CHECKING:
    from streamdata.core.cursor import Saved, Scope

Kind = Literal["records", "documents", "rows"]


class State(Struct, frozen=True, omit_defaults=True):
    """The base of each stage's own state. Its inputs' states are no part of it: the cursor saves those."""


In = TypeVar("In", bound=Chunk, default=Any)
Out = TypeVar("Out", bound=Chunk, default=Any)
S = TypeVar("S", bound=State | None, default=Any)


@dataclass(frozen=True, slots=True)
class Anchor(Generic[S]):
    """A point from which the stage can restart: running it from this state repeats its output from here on."""

    state: S


Output: TypeAlias = Generator[Anchor[S] | Out, None, None]


@dataclass(frozen=True, eq=False)
class Stage(ABC, Generic[Out, S]):
    name: ClassVar[str]
    state_type: ClassVar[type[State] | None] = None
    changes_records: ClassVar[bool] = False  # whether a record may say something else after it
    filters_records: ClassVar[bool] = False  # whether it is there to choose among records by what they say
    splits_records: ClassVar[bool] = False  # whether one record may become several
    per_item: ClassVar[bool] = False  # whether what it does with an item is the same whatever comes before and after
    restarts_input: ClassVar[bool] = False  # whether it makes several passes over its input
    thins_every_pass: ClassVar[bool] = False  # whether each of those gives other records, by what they say
    selects: ClassVar[bool] = False  # whether it gives the same part of its input on every pass
    mixes: ClassVar[bool] = False  # whether its inputs have names that the user gave them

    @abstractmethod
    def run(self, scope: "Scope", state: S | None) -> Output[S, Out]:
        """Yield anchors and chunks, from the start if `state` is None.

        Open the inputs and yield a first anchor before waiting for any data, so that all files load side by side.
        The items must not depend on how the input happens to be cut into chunks.
        """

    @property
    @abstractmethod
    def kind(self) -> Kind: ...

    @property
    def inputs(self) -> dict[str, "Stage"]:
        return {}

    def with_inputs(self, *inputs: "Stage") -> Self:
        return self

    def in_edition(self, edition: Edition) -> "Stage":
        """The stage with this edition's values for all that the user has left open."""
        return self

    def lane_for(self, name: str, lane: Lane, state: S | None) -> Lane:
        """The surroundings of an input, as far as they decide what its sources read."""
        return lane

    def reaches(self, saved: "Saved", lane: Lane) -> Iterator[Reach]:
        state = saved.state_of(self)
        for name, stage in self.inputs.items():
            yield from saved.input(name).reaches(stage, self.lane_for(name, lane, state))

    @property
    def paced(self) -> bool:
        """Whether the `due` of its items says how far a pass has come, as an unweighted interleave needs."""
        return all(stage.paced for stage in self.inputs.values())

    @property
    def redrawn(self) -> bool:
        """Whether the content of its items may differ from pass to pass."""
        return any(stage.redrawn for stage in self.inputs.values())

    @property
    def source_bytes(self) -> float:
        """How many bytes of its sources one pass reads at most; infinite if that is not known."""
        return sum(stage.source_bytes for stage in self.inputs.values())

    @property
    def holds_weighted_mix(self) -> bool:
        """Whether starting it again would lose the place of a weighted mix in its inputs."""
        return any(stage.holds_weighted_mix for stage in self.inputs.values())

    @property
    def moves_onto_inputs(self) -> bool:
        """Whether, after a mix, it may be applied to each of the mix's inputs instead."""
        return self.per_item

    def shared_among(self, count: int) -> Self:
        """The stage as each of `count` inputs gets it when it is moved onto them."""
        return self

    def as_selected(self) -> Self:
        """The stage as it runs below one that selects."""
        return self

    @property
    def copies(self) -> float | None:
        """How many passes over its input make one of its own, if it is there to repeat or thin its input."""
        return None

    @property
    def tokenizes(self) -> bool:
        return self.kind == "documents" and any(stage.kind == "records" for stage in self.inputs.values())

    @property
    def shapes_rows(self) -> bool:
        """Whether it is part of `pack` or `pad`."""
        return self.kind == "rows"

    @property
    def cuts_documents(self) -> bool:
        """Whether an item of its output may be a piece of a document, or hold several."""
        return self.kind == "rows"

    @property
    def counts_tokens(self) -> bool:
        """Whether it chooses or orders items by their number of tokens."""
        return False

    @property
    def keeps(self) -> tuple[str, ...]:
        """The columns of records that it puts on the documents that it makes."""
        return ()

    @property
    def collator(self) -> Collator:
        return next((stage.collator for stage in self.inputs.values()), Collator())

    def settings(self) -> dict[str, Any]:
        """The JSON values that decide this stage's output. They go into the fingerprint of a saved state."""
        return {}

    def stamp(self) -> Any:
        """What else may have a say in its output, but may also change without one. Only caches are keyed by it."""
        return None

    def summary(self) -> str:
        """The call that made it; nothing for a stage that is part of the next one's call."""
        settings = ", ".join(f"{key}={value!r:.60}" for key, value in self.settings().items() if "@" not in key)
        return f"{self.name}({settings})"

    def walk(self) -> Iterator["Stage"]:
        """This stage and all that feed it, inputs first."""
        for stage in self.inputs.values():
            yield from stage.walk()
        yield self

    def has(self, name: str) -> bool:
        return any(stage.name == name for stage in self.walk())

    def rewrite(self, change: Callable[["Stage"], "Stage"]) -> "Stage":
        """A copy of the tree in which `change` has been applied to every stage, inputs first."""
        return change(self.with_inputs(*(stage.rewrite(change) for stage in self.inputs.values())))


@dataclass(frozen=True, eq=False)
class Transform(Stage[Out, S], Generic[In, Out, S]):
    """A stage with one input."""

    input: Stage[In, Any]

    @property
    def kind(self) -> Kind:
        return self.input.kind

    @property
    def inputs(self) -> dict[str, Stage]:
        return {"input": self.input}

    def with_inputs(self, *inputs: Stage) -> Self:
        return replace(self, input=inputs[0])

    @property
    def ordinal(self) -> int:
        """How many stages of this name lie upstream. Random keys use it, so that other stages never move a draw."""
        return sum(stage.name == self.name for stage in self.input.walk())


@dataclass(frozen=True, eq=False)
class PerItem(Transform[In, Out, None]):
    """A transform that treats each item on its own, and so has no state."""

    per_item = True

    @abstractmethod
    def apply(self, chunk: In, scope: "Scope") -> Out: ...

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        """The columns that the input must supply, given those that later stages read. None stands for all."""
        return None

    @property
    def chunk_bytes(self) -> int | None:
        """How much to take at a time, if less than usual: a slow stage should not work far beyond what is asked."""
        return None

    def run(self, scope: "Scope", state: None) -> Output[None, Out]:
        lane = replace(self.lane_for("input", scope.lane, None), columns=self.columns_needed(scope.lane.columns))
        with scope.open("input", self.input, lane) as source:
            yield Anchor(None)
            while source.peek() is not None:
                yield Anchor(None)  # after the peek, so that it lies in the file that comes next
                yield from self.up_to_fault(source.advance(source.portion(self.chunk_bytes)), scope)

    def up_to_fault(self, chunk: In, scope: "Scope") -> Iterator[Out]:
        """The output for the items before a bad one comes first, so that a run fails only if it gets as far as that."""
        counts = dict(scope.counts)
        try:
            result = self.apply(chunk, scope)
        except DataError:
            scope.counts = counts
        else:
            yield result
            return
        yield from (self.apply(chunk.slice(i, i + 1), scope) for i in range(len(chunk)))
