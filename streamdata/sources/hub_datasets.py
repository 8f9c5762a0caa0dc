"""Asks `datasets` which files a Hub data set's config and split stand for, and how they are to be read."""

import posixpath
from typing import Any

import datasets

from streamdata.core.errors import ConfigError, did_you_mean
from streamdata.sources.catalog import Catalog, FileCatalog
from streamdata.sources.dataset_objects import IterableCatalog
from streamdata.sources.formats.base import Reading
from streamdata.sources.formats.names import format_named
from streamdata.sources.stores.hub import HubStore

# For each builder that has a reader here: which settings of a data set's card become which of our options.
_TRANSLATED = {
    "json": {"field": "records", "encoding": "encoding"},
    "parquet": {"columns": "columns", "filters": "filters"},
    "arrow": {},
    "text": {"sample_by": "sample_by", "encoding": "encoding"},
    "csv": {"sep": "delimiter", "delimiter": "delimiter", "encoding": "encoding", "usecols": "columns"},
    "webdataset": {},
}
_WITHOUT_EFFECT = {"name", "version", "data_dir", "data_files", "description", "features", "batch_size", "chunksize"}


def resolve(store: HubStore, reading: Reading) -> tuple[Catalog, Reading]:
    """The files, and the user's options completed by those of the card."""
    options, where = reading.options, store.location
    builder = store.ask(
        lambda: datasets.load_dataset_builder(
            f"hf://datasets/{where.repo}", name=options.config, revision=store.commit, token=store.token
        )
    )
    splits = {str(name): urls for name, urls in (builder.config.data_files or {}).items()}
    split = options.split or ("train" if len(splits) != 1 else next(iter(splits)))
    if split not in splits:
        raise ConfigError(f"{where.root} has no split '{split}'. {did_you_mean(split, splits)}")

    settings, translated = _card_settings(builder), _TRANSLATED.get(builder.name)
    ours = f"hf://datasets/{where.repo}@{store.commit}/"
    elsewhere = not all(url.startswith(ours) for url in splits[split])
    if translated is None or settings.keys() - translated.keys() or elsewhere:
        return IterableCatalog(store.ask(lambda: builder.as_streaming_dataset(split))), reading

    paths = [f"{where.root}/{url.removeprefix(ours)}" for url in splits[split]]
    if not paths:
        raise ConfigError(f"{where.root}: split '{split}' has no data files. Name the files with a pattern below it.")
    folder = posixpath.commonpath([posixpath.dirname(url.removeprefix(ours)) for url in splits[split]])
    listed = {entry.path: entry for entry in store.walk(posixpath.join(where.root, folder, ""), None)}
    if settings.get("sep") == "\t" and all(format_named(path) == "tsv" for path in paths):
        del settings["sep"]  # it comes from the names, and a mirror's state would not have it
    from_card = {translated[key]: value for key, value in settings.items()}
    if from_card.get("sample_by") == "document":
        from_card["sample_by"] = "file"
    given = {name: getattr(options, name) for name in options.model_fields_set if getattr(options, name) is not None}
    reading = reading._replace(options=type(options).checked(where.root, from_card | given))
    return FileCatalog([(store, listed[path]) for path in paths], reading), reading


def _card_settings(builder: Any) -> dict[str, Any]:
    defaults = vars(type(builder.config)())
    return {
        key: value
        for key, value in vars(builder.config).items()
        if key not in _WITHOUT_EFFECT and (type(value) is not type(defaults.get(key)) or value != defaults.get(key))
    }
