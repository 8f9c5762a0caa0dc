"""How long a run is."""

from pydantic import Field

from streamdata.core.options import Options


class Steps(Options):
    num_steps: int = Field(ge=1)
    global_batch_size: int = Field(ge=1, description="Rows in a step, over all ranks and accumulation.")
    lanes: int = Field(8, ge=1, le=65536, description="Independent copies of the pipeline. It decides the row order.")
    step_offset: int = Field(0, ge=0, description="The number of the first step. It skips no data.")
