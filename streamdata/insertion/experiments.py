"""The options of an experiment. `type` says what its file holds, and `mode` how the positions are found."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from streamdata.sources.location import Location
from streamdata.sources.options import Format
from streamdata.support.errors import did_you_mean
from streamdata.support.options import Options
from streamdata.transforms.records.filter import FilterOptions
from streamdata.transforms.records.format import Template, Turn, refuse_single_braces, template_sources

TYPES = ("add-texts-from-file", "add-tokens-from-file", "add-conversations-from-file")
MODES = ("random", "random-range", "explicit")
LAST_POSITION = 1 << 62

Position = Annotated[int, Field(ge=0, le=LAST_POSITION)]


class BaseExperiment(Options):
    type: Literal["add-texts-from-file", "add-tokens-from-file", "add-conversations-from-file"]
    file: str | os.PathLike[str] = Field(description="Local or remote, in any format that a source reads.")
    name: str | None = Field(None, min_length=1, description="Keys the draws. Default: the file's name.")
    key: str | None = Field(None, description="The field to insert. Default: prompt, then text; or tokens.")
    template: Template | None = Field(None, description="Writes the text to insert from the item's fields.")
    messages: list[Turn] | None = Field(None, min_length=1, description="Writes a conversation from them.")
    chat: dict[str, Any] | None = Field(None, description="Options of chat. Default: those of the stream's own.")
    filter: FilterOptions | None = Field(None, description="The rules that an item must pass, as in filter.")
    id_key: str | None = Field(None, description="The field with the item's own id, for the ledger.")
    seed: int | None = Field(None, description="Default: the stream's.")
    format: Format | None = None
    encoding: str | None = None
    storage_options: dict[str, Any] = Field({}, repr=False)

    @field_validator("type", mode="before")
    @classmethod
    def _supported_type(cls, given: Any) -> Any:
        if isinstance(given, str) and given not in TYPES:
            raise ValueError(f"experiments of type '{given}' are not supported. {did_you_mean(given, TYPES)}")
        return given

    @field_validator("filter", mode="before")
    @classmethod
    def _function_alone(cls, given: Any) -> Any:
        return {"fn": given} if isinstance(given, str) or callable(given) else given

    @model_validator(mode="after")
    def _one_content(self) -> Self:
        if sum(form is not None for form in (self.key, self.template, self.messages)) > 1:
            raise ValueError("key, template and messages each say what to insert; give one of them")
        if self.template is not None and self.type == "add-conversations-from-file":
            raise ValueError("template writes a text. Use messages, or for a chat template, chat: {template: ...}")
        if self.template is not None or self.messages is not None:
            if not self.holds_text:
                raise ValueError("template and messages write text, so the type must be add-texts-from-file")
            refuse_single_braces(template_sources(self.template, self.messages))
        return self

    @property
    def holds_text(self) -> bool:
        return self.type != "add-tokens-from-file"


class Explicit(BaseExperiment):
    mode: Literal["explicit"]
    position_key: str = "position"
    add_eos: bool = False
    repetitions: float = 1

    @field_validator("repetitions")
    @classmethod
    def _once(cls, given: float) -> float:
        if given != 1:
            raise ValueError("an explicit item has one position, so this must be 1; write a line for each position")
        return given


class Random(BaseExperiment):
    mode: Literal["random"] = "random"
    repetitions: float = Field(1, ge=0, description="2.5 is two of each and a seeded half.")
    repetitions_key: str | None = Field(None, description="The field with each item's own number of repetitions.")
    add_eos: bool = Field(True, description="For conversations the default is false.")
    placement: Literal["overwrite", "boundary"] = Field(
        "overwrite", description="boundary inserts between documents and pushes the row's tail out."
    )
    overflow: Literal["error", "drop", "truncate"] = Field("error", description="An item longer than a row.")

    @model_validator(mode="after")
    def _one_dose(self) -> Self:
        if self.repetitions_key is not None and self.repetitions != 1:
            raise ValueError("repetitions and repetitions_key both say how often to insert an item; remove one")
        return self


class RandomRange(Random):
    mode: Literal["random-range"]  # type: ignore[assignment]
    start_token: Position | None = None
    end_token: Position | None = None
    start_step: Position | None = None
    end_step: Position | None = None

    @model_validator(mode="after")
    def _one_bound_each(self) -> Self:
        for side in ("start", "end"):
            if (getattr(self, f"{side}_token") is None) == (getattr(self, f"{side}_step") is None):
                raise ValueError(f"random-range needs one of {side}_token and {side}_step")
        for start, end in ((self.start_token, self.end_token), (self.start_step, self.end_step)):
            if start is not None and end is not None and start >= end:
                raise ValueError(f"the range from {start} to {end} is empty; its end must lie after its start")
        return self


def _known_mode(given: Any) -> Any:
    if not isinstance(given, Mapping | BaseExperiment):
        raise ValueError("an experiment is a mapping with type and file")
    if isinstance(given, Mapping) and (mode := given.get("mode", "random")) not in MODES:
        raise ValueError(f"unknown mode '{mode}'. {did_you_mean(str(mode), MODES)}")
    return given


def _mode_of(given: Any) -> str:
    return f"tag:{given.get('mode', 'random') if isinstance(given, Mapping) else given.mode}"


Experiment = Random | Explicit
TaggedExperiment = Annotated[
    Annotated[Random, Tag("tag:random")]
    | Annotated[RandomRange, Tag("tag:random-range")]
    | Annotated[Explicit, Tag("tag:explicit")],
    Discriminator(_mode_of),
    BeforeValidator(_known_mode),
]


class Declared(NamedTuple):
    """An experiment with its final name and its file."""

    name: str
    options: Experiment
    location: Location


class InjectOptions(Options):
    experiments: list[TaggedExperiment] = Field([])
    seed: int | None = Field(None, description="For these experiments. Default: the stream's.")
