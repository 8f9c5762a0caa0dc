"""One epoch of a stream that never ends, as one that holds a weighted mix does."""

from dataclasses import dataclass

import numpy as np

from streamdata.core.chunks import Items
from streamdata.core.cursor import Saved, Scope
from streamdata.core.stage import Anchor, Output, Stage, State, Transform


class EpochState(State, frozen=True):
    number: int = 0


@dataclass(frozen=True, eq=False)
class OneEpoch(Transform[Items, Items, EpochState]):
    """Gives the items that are due before its number plus 1, and hands over the place where the next epoch begins."""

    name = "epoch"
    state_type = EpochState

    def run(self, scope: Scope, state: EpochState | None) -> Output[EpochState, Items]:
        state = state or EpochState()
        with scope.open("input", self.input) as source:
            yield Anchor(state)
            while (ahead := source.peek()) is not None:
                late = ahead.tags["due"][: source.portion()] >= state.number + 1
                if late[0]:
                    break
                chunk = source.advance(int(late.argmax()) if late.any() else len(late))
                yield chunk.retag(due=np.maximum(0, chunk.tags["due"] - state.number))
                yield Anchor(state)
            # The input's counts run on, and each epoch reports only its own.
            earlier = tuple((key, -amount) for key, amount in source.totals().items())
            scope.lane.handed_over.append(Saved(EpochState(state.number + 1), {"input": source.saved()}, 0, earlier))


def starting_at(root: Stage, handed_over: Saved) -> Saved:
    """The place of a whole tree in which the epoch stands at `handed_over`, and the stages after it start anew."""
    if isinstance(root, OneEpoch):
        return handed_over
    return Saved(inputs={"input": starting_at(root.inputs["input"], handed_over)})
