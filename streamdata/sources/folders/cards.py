"""A data set's card: its configs, and their settings as options of a source."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from datasets.utils.metadata import MetadataConfigs
from huggingface_hub import DatasetCardData

from streamdata.sources.formats.names import format_named
from streamdata.sources.options import SourceOptions
from streamdata.support.errors import ConfigError, did_you_mean

# For each builder of `datasets` that has a reader here: which of its settings become which of our options.
_TRANSLATED = {
    "json": {"field": "records", "encoding": "encoding"},
    "parquet": {"columns": "columns", "filters": "filters"},
    "arrow": {},
    "text": {"sample_by": "sample_by", "encoding": "encoding"},
    "csv": {"sep": "delimiter", "delimiter": "delimiter", "encoding": "encoding", "usecols": "columns"},
    "webdataset": {},
}
_WITHOUT_EFFECT = {"name", "version", "data_dir", "data_files", "description", "features", "batch_size", "chunksize"}
_BUILDERS = {"jsonl": "json", "tsv": "csv", **{name: name for name in _TRANSLATED}}  # by format


def chosen_config(card: dict[str, Any], name: str | None, place: str) -> dict[str, Any] | None:
    """The config of this name, or the default one. None if the card has no configs."""
    if not card.get("configs"):
        return None
    plain = [{key: value for key, value in config.items() if key != "features"} for config in card["configs"]]
    configs = MetadataConfigs.from_dataset_card_data(DatasetCardData(configs=plain))
    by_name = {str(config_name): config for config_name, config in configs.items()}  # YAML makes 2023 a number
    name = name or str(configs.get_default_config_name() or "")
    if not name:
        raise ConfigError(f"{place} has several configs. Set config to one of: {', '.join(by_name)}.")
    if name not in by_name:
        raise ConfigError(f"{place} has no config '{name}'. {did_you_mean(name, by_name)}")
    return dict(by_name[name])


def builder_config(settings: Mapping[str, Any], file_name: str) -> tuple[str, Any]:
    """The builder that `datasets` has for this file, and its config with those of the settings that it knows."""
    builder = _BUILDERS.get(format_named(file_name) or "", "json")
    module = import_module(f"datasets.packaged_modules.{builder}.{builder}")
    kind = next(value for name, value in vars(module).items() if name.lower() == f"{builder}config")
    return builder, kind(**{key: settings[key] for key in settings.keys() - _WITHOUT_EFFECT if hasattr(kind, key)})


def changed_settings(config: Any) -> dict[str, Any]:
    """Those of a builder's config that have an effect and are not its defaults."""
    defaults = vars(type(config)())
    return {
        key: value
        for key, value in vars(config).items()
        if key not in _WITHOUT_EFFECT and (type(value) is not type(defaults.get(key)) or value != defaults.get(key))
    }


def as_options(builder: str, settings: dict[str, Any], paths: list[str]) -> dict[str, Any] | None:
    """None if the builder or one of the settings has no counterpart here."""
    translated = _TRANSLATED.get(builder)
    if translated is None or settings.keys() - translated.keys():
        return None
    if settings.get("sep") == "\t" and all(format_named(path) == "tsv" for path in paths):
        # It comes from the names, and a mirror's state would not have it.
        settings = {key: value for key, value in settings.items() if key != "sep"}
    options = {translated[key]: value for key, value in settings.items()}
    return options | ({"sample_by": "file"} if options.get("sample_by") == "document" else {})


def completed(options: SourceOptions, from_card: dict[str, Any], place: str) -> SourceOptions:
    """What the user has set wins."""
    given = {name: getattr(options, name) for name in options.model_fields_set if getattr(options, name) is not None}
    return type(options).checked(place, from_card | given)
