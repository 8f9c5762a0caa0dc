"""`map` and `flat_map`, and how a user's function is named in options."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from streamdata.core.chunks import Record
from streamdata.core.stage import Stage
from streamdata.support.options import Options
from streamdata.support.user_code import imported
from streamdata.transforms.records.batched import BATCH_SIZE, BatchedMap
from streamdata.transforms.records.functions import FlatMap, Map
from streamdata.transforms.registry import transform

Function = Annotated[Callable[[Record], Any], BeforeValidator(imported), WithJsonSchema({"type": "string"})]


class FunctionOptions(Options):
    fn: Function = Field(description="A pure function of one record; in YAML, module:name.")


class BatchOptions(Options):
    batched: bool = Field(False, description="Give the function a dict of lists, an entry for each record.")
    batch_size: int = Field(BATCH_SIZE, ge=1, description="Records in such a batch.")

    @model_validator(mode="after")
    def _size_needs_batches(self) -> Self:
        if self.batch_size != BATCH_SIZE and not self.batched:
            raise ValueError("batch_size goes with batched=True")
        return self


class MapOptions(BatchOptions, FunctionOptions):
    pass


@transform(MapOptions, "records")
def map(
    source: Stage, fn: Callable[[Record], Any] | str, *, batched: bool = False, batch_size: int = BATCH_SIZE
) -> Stage:
    """Replace each record by what the pure function `fn` returns.

    With `batched=True` it gets `batch_size` records as a dict of lists, and returns the columns to add or replace.

        sd.source("corpus/").map(lambda record: {"text": record["text"].strip()})
        sd.source("corpus/").map(lambda batch: {"score": classify(batch["text"])}, batched=True)
    """
    options = MapOptions.from_call("map", locals())
    return BatchedMap(source, options.fn, options.batch_size) if options.batched else Map(source, options.fn)


@transform(FunctionOptions, "records")
def flat_map(source: Stage, fn: Callable[[Record], Any] | str) -> Stage:
    """Replace each record by the records that the pure function `fn` returns or yields.

    sd.source("books/").flat_map(lambda book: ({"text": text} for text in book["chapters"]))
    """
    return FlatMap(source, FunctionOptions.from_call("flat_map", locals()).fn)
