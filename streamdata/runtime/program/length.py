"""How long a run is: so many steps, or so many epochs."""

import math
import os
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from streamdata.core.timeline import Timeline
from streamdata.support.options import Options

Tail = Literal["repeat", "pad", "drop"]
Step = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(ge=1)]


class _NumSteps(Options):
    num_steps: int | None = Field(None, ge=1)
    num_tokens: float | None = Field(None, gt=0, le=2**62, description="The fewest steps that hold so many tokens.")

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.num_steps is None) == (self.num_tokens is None):
            raise ValueError("give one of num_steps and num_tokens")
        return self


class _NumEpochs(Options):
    epochs: float = Field(
        gt=0, le=100_000, description="Each holds every record once. 2.5 ends half way through a third."
    )


class Length(Options):
    global_batch_size: Size | dict[Step, Size] = Field(
        description="Rows in a step, over all ranks and accumulation; or a mapping from step to the size from there on."
    )
    lanes: int = Field(8, ge=1, le=65536, description="Independent copies of the pipeline. It decides the row order.")
    step_offset: int = Field(0, ge=0, description="The number of the first step. It skips no data.")
    bookmarks: str | os.PathLike[str] | None = Field(
        None, description="A folder, local or remote, for the run's places."
    )

    @model_validator(mode="after")
    def _schedule_begins_at_zero(self) -> Self:
        if isinstance(self.global_batch_size, dict) and 0 not in self.global_batch_size:
            raise ValueError("the schedule of global_batch_size must begin at step 0")
        return self

    @property
    def batch_sizes(self) -> tuple[tuple[int, int], ...]:
        """Each step at which the size changes, with the size."""
        given = (
            sorted(self.global_batch_size.items())
            if isinstance(self.global_batch_size, dict)
            else [(0, self.global_batch_size)]
        )
        return tuple(change for change, before in zip(given, [(0, 0), *given], strict=False) if change[1] != before[1])

    def deciding(self) -> dict[str, Any]:
        """What may not change on a resume. The rest may, ahead of the state."""
        return self.model_dump(include={"lanes", "step_offset", "tail"})


class Steps(Length, _NumSteps):
    skip: dict[Step, Size] = Field({}, description="Before each of these steps, throw away the rows of so many steps.")


class Epochs(Length, _NumEpochs):
    tail: Tail = Field("repeat", description="How an epoch's last step is evened out.")


def timeline_of(length: Steps | Epochs | None, row_length: int, origin: tuple[int, int] | None) -> Timeline:
    if length is None:
        return Timeline(row_length)
    timeline = Timeline(row_length, length.lanes, length.batch_sizes, length.step_offset, origin=origin)
    if isinstance(length, Epochs):
        return timeline
    if length.num_tokens is None:
        end_step = length.step_offset + (length.num_steps or 0)
    else:
        end_step = timeline.step_of((math.ceil(length.num_tokens) - 1) // row_length) + 1
    skips = tuple(skip for skip in sorted(length.skip.items()) if skip[0] >= length.step_offset)
    return replace(timeline, end_step=end_step, skips=skips)
