"""A Hub data set's config and split as files to read, with the options that its card gives."""

import os
from typing import Any

import datasets
from huggingface_hub import hf_hub_download

from streamdata.sources.catalog import Catalog, FileCatalog
from streamdata.sources.dataset_objects import IterableCatalog
from streamdata.sources.folders.cards import as_options, changed_settings, completed
from streamdata.sources.formats.base import Reading
from streamdata.sources.hub.builder import CARD_FILES, builder_for
from streamdata.sources.hub.store import HubStore
from streamdata.sources.stores.retry import TransientError, retrying
from streamdata.support.errors import ConfigError, did_you_mean, first_line

try:
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
except ImportError:  # early releases do not name their HTTP client, which is httpx itself
    import httpx  # type: ignore[no-redef]

_BY_PATTERN = "Name the files with a pattern below the data set, without config and split."


def resolve(store: HubStore, reading: Reading) -> tuple[Catalog, Reading]:
    """The files, and the user's options completed by those of the card."""
    options, where = reading.options, store.location
    builder, splits = builder_for(store)
    split = options.split or ("train" if len(splits) != 1 else next(iter(splits)))
    if split not in splits:
        raise ConfigError(f"{where.root} has no split '{split}'. {did_you_mean(split, splits)}")

    paths = splits[split]
    from_card = as_options(builder.name, changed_settings(builder.config), paths)
    if from_card is None or not all(path.startswith(f"{where.root}/") for path in paths):
        return IterableCatalog(retrying(lambda: _streamed(store, builder.name, split), where.root, options)), reading

    if not (files := [(store, entry) for entry in map(store.stat, paths) if entry]):
        raise ConfigError(f"{where.root}: split '{split}' has no data files. {_BY_PATTERN}")
    reading = reading._replace(options=completed(options, from_card, where.root))
    return FileCatalog(files, reading), reading


def _streamed(store: HubStore, kind: str, split: str) -> Any:
    where, token = store.location, store.token
    try:
        for name in CARD_FILES:  # into the cache, where no fault can make them seem missing
            if store.stat(f"{where.root}/{name}"):
                hf_hub_download(where.repo, name, repo_type="dataset", revision=store.commit, token=token)
        # datasets 4 takes only the bare name, which a local folder of that name would shadow.
        path = f"hf://datasets/{where.repo}" if os.path.exists(where.repo) else where.repo
        builder = datasets.load_dataset_builder(path, name=store.options.config, revision=store.commit, token=token)
        if builder.name != kind:  # it went on with an earlier download
            raise TransientError("datasets could not reach the Hub")
        return builder.as_streaming_dataset(split)
    except (OSError, httpx.HTTPError) as error:
        raise TransientError(first_line(error)) from None
    except (ValueError, TypeError, ImportError, RuntimeError) as error:
        raise ConfigError(f"{where.root}: datasets cannot stream it ({first_line(error)}). {_BY_PATTERN}") from None
