"""The shape of a config file. A transform is the `Stream` method of its name, checked by that method's own model."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, create_model

from streamdata.insertion.experiments import InjectOptions, TaggedExperiment
from streamdata.pipeline import Pipeline
from streamdata.runtime.program.length import Epochs, Steps
from streamdata.runtime.setup import DEFAULT_SEED
from streamdata.sources.options import SourceOptions
from streamdata.support.options import Options
from streamdata.transforms import registry as chaining
from streamdata.transforms.mixing.interleave import InterleaveOptions

TRANSFORMS = {name: model for name, model in chaining.TRANSFORMS.items() if hasattr(Pipeline, name)}
TRANSFORMS |= {"inject": InjectOptions, "steps": Steps, "epochs": Epochs}


def first_key(transform: str) -> str:
    """The option that a scalar or a list stands for."""
    return next(iter(TRANSFORMS[transform].model_fields))


def _short_or_full(model: type[Options]) -> Any:
    first = next(iter(model.model_fields.values()))
    short = str if first.annotation is Any else first.rebuild_annotation()
    return (short | model | None, None)


_fields: dict[str, Any] = {name: _short_or_full(model) for name, model in TRANSFORMS.items()}
Transform: Any = create_model("Transform", __base__=Options, **_fields)


ORIGIN_KEYS = ("path", "generate", "object")


class FileEntry(SourceOptions):
    model_config = ConfigDict(json_schema_extra={"anyOf": [{"required": [key]} for key in ORIGIN_KEYS]})

    path: str | list[str] = Field("", description="A file, pattern, folder or URL. Relative to this config's folder.")
    generate: str = Field("", description="In place of path: a function that yields a shard's records, as module:name.")
    object: str = Field("", description="In place of path: records with __len__ and __getitem__, as module:name.")
    tokenizer: str | None = Field(None, description="Of token shards: supplies EOS, decoding and the vocabulary.")
    transforms: list[Transform | str] = Field([])


class MixEntry(Options):
    sources: dict[str, "FileEntry | MixEntry"] = Field(min_length=1, description="Interleaved, in order of name.")
    mix: InterleaveOptions | None = None
    transforms: list[Transform | str] = Field([], description="Applied after the sources are interleaved.")


class _Continuing(Options):
    continue_from: str | list[str] | None = Field(None, description="A state, or a Trainer checkpoint, to go on from.")


class TrainingSteps(Steps, _Continuing):
    pass


class TrainingEpochs(Epochs, _Continuing):
    pass


TRAINING_KEYS = list(TrainingSteps.model_fields | TrainingEpochs.model_fields)


class ConfigFile(MixEntry):
    include: str | list[str] = Field([], description="Configs that this one adds to.")
    seed: int = DEFAULT_SEED
    edition: Literal[1, 2] | None = Field(None, description="Of the row order. Default: 2, or that of a loaded state.")
    training: TrainingSteps | TrainingEpochs | None = None
    experiments: list[TaggedExperiment] | InjectOptions | None = None


def json_schema() -> dict[str, Any]:
    schema = ConfigFile.model_json_schema()
    schema["title"], schema["$schema"] = "streamdata config", "https://json-schema.org/draft/2020-12/schema"
    schema.pop("required")  # an included file may supply the sources
    return schema
