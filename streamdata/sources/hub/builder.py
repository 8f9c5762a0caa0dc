"""Has `datasets` choose a Hub data set's files and format, from a card and listings that were fetched here.

On its own it would list the repository again, with no timeout, and take a card that it cannot fetch for none.
"""

import posixpath
import tempfile
import weakref
from pathlib import Path
from typing import Any, ClassVar

import fsspec
import yaml
from datasets.data_files import get_data_patterns, sanitize_patterns
from datasets.load import dataset_module_factory, get_dataset_builder_class
from huggingface_hub import DatasetCard

from streamdata.sources.files import OpenFile, Seekable
from streamdata.sources.hub.store import HubStore
from streamdata.support.errors import ConfigError, StreamDataError
from streamdata.support.redaction import without_secrets

CARD_FILES = ("README.md", ".huggingface.yaml", "dataset_infos.json")


class _Listed(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """The files of the stores in `shown`, as `streamdata-hf://NUMBER/PATH`."""

    protocol = "streamdata-hf"
    shown: ClassVar["weakref.WeakValueDictionary[str, HubStore]"] = weakref.WeakValueDictionary()

    def _locate(self, path: str) -> tuple[HubStore, str]:
        number, _, inside = self._strip_protocol(path).partition("/")
        return self.shown[number], f"{self.shown[number].location.root}/{inside}"

    def exists(self, path: str, **_: Any) -> bool:
        store, url = self._locate(path)
        return store.stat(url) is not None

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "type": "file"}

    def find(self, path: str, maxdepth: int | None = None, **_: Any) -> dict[str, Any]:
        store, url = self._locate(path)
        found = store.walk(url.rstrip("/") + "/", maxdepth)
        return {f"{id(store)}{entry.path.removeprefix(store.location.root)}": {"type": "file"} for entry in found}

    def _open(self, path: str, **_: Any) -> Seekable:
        store, url = self._locate(path)
        if (entry := store.stat(url)) is None:
            raise FileNotFoundError(url)
        return Seekable(OpenFile(store, entry))


fsspec.register_implementation(_Listed.protocol, _Listed, clobber=True)


def builder_for(store: HubStore) -> tuple[Any, dict[str, list[str]]]:
    """The builder of the store's config, and the files of each of its splits."""
    root, base = store.location.root, f"{_Listed.protocol}://{id(store)}"
    _Listed.shown[str(id(store))] = store
    if store.small_file(f"{posixpath.basename(store.location.repo)}.py") is not None:
        converted = f"hf://datasets/{store.location.repo}@refs/convert/parquet/CONFIG/SPLIT/*.parquet"
        raise ConfigError(
            f"{root} is made by a script, which is never run. Without config, split and revision, name its data files "
            f"with a pattern, or read the Hub's conversion if it has one: {converted}."
        )
    try:
        with tempfile.TemporaryDirectory() as folder:
            builder = _build(store, base, folder)
    except StreamDataError:
        raise
    except Exception as error:  # a card can be wrong in many ways
        raise ConfigError(
            f"{root}: {without_secrets(' '.join(str(error).replace(base, root).split()))[:600]}"
        ) from None
    splits = builder.config.data_files or {}
    return builder, {str(name): [url.replace(base, root, 1) for url in urls] for name, urls in splits.items()}


def _build(store: HubStore, base: str, folder: str) -> Any:
    """`datasets` reads a card only from disk or from the Hub, so a copy goes in `folder`."""
    readme, header, infos = map(store.small_file, CARD_FILES)
    card = DatasetCard(readme.decode()).data.to_dict() if readme else {}  # type: ignore[no-untyped-call]
    card |= yaml.safe_load(header or b"") or {}
    configs = card.get("configs") or [{}]
    # The first config decides the format of all.
    first = sanitize_patterns(configs[0]["data_files"]) if "data_files" in configs[0] else get_data_patterns(base)
    first = {str(s): [p if "://" in p else f"{base}/{p}" for p in patterns] for s, patterns in first.items()}
    for config in card.get("configs") or ():
        if config.get("data_files") is None:
            found = get_data_patterns(posixpath.join(base, config.get("data_dir") or ""))
            config["data_files"] = [{"split": str(split), "path": patterns} for split, patterns in found.items()]
    Path(folder, ".huggingface.yaml").write_text(yaml.safe_dump(card, sort_keys=False))
    if infos:
        Path(folder, "dataset_infos.json").write_bytes(infos)
    module = dataset_module_factory(folder, data_files=first)
    choices = module.builder_configs_parameters
    name = store.options.config or choices.default_config_name
    if name is None and len(names := [config.name for config in choices.builder_configs]) > 1:
        raise ConfigError(f"{store.location.root} has several configs. Set config to one of: {', '.join(names)}.")
    build = get_dataset_builder_class(module, dataset_name="hub")
    return build(config_name=name, base_path=base, info=module.dataset_infos.get(name), cache_dir=folder)
