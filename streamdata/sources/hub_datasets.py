"""Asks `datasets` which files a Hub data set's config and split stand for, and how they are to be read."""

from typing import Any

import datasets

from streamdata.core.errors import ConfigError, did_you_mean
from streamdata.sources.catalog import Catalog, FileCatalog
from streamdata.sources.dataset_objects import IterableCatalog
from streamdata.sources.formats.base import Reading
from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.hub import HubPath, HubStore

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


def resolve(store: HubStore, reading: Reading) -> Catalog:
    options, where = reading.options, store.location
    builder = store.ask(
        lambda: datasets.load_dataset_builder(
            f"hf://datasets/{where.repo}", name=options.config, revision=store.commit, token=options.token
        )
    )
    splits = {str(name): urls for name, urls in (builder.config.data_files or {}).items()}
    split = options.split or ("train" if len(splits) != 1 else next(iter(splits)))
    if split not in splits:
        raise ConfigError(f"{where.root} has no split '{split}'. {did_you_mean(split, splits)}")

    settings = _card_settings(builder)
    entries = [store.stat(f"{where.root}/{HubPath.parse(url).inside}") for url in splits[split]]
    translated = _TRANSLATED.get(builder.name)
    if translated is None or settings.keys() - translated.keys() or None in entries:
        return IterableCatalog(store.ask(lambda: builder.as_streaming_dataset(split)))
    from_card = {translated[key]: "file" if value == "document" else value for key, value in settings.items()}
    merged = SourceOptions.checked(where.root, from_card | options.model_dump(exclude_defaults=True))
    return FileCatalog([(store, entry) for entry in entries if entry], reading._replace(options=merged))


def _card_settings(builder: Any) -> dict[str, Any]:
    defaults = vars(type(builder.config)())
    return {
        key: value
        for key, value in vars(builder.config).items()
        if key not in _WITHOUT_EFFECT and (type(value) is not type(defaults.get(key)) or value != defaults.get(key))
    }
