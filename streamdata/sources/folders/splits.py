"""The files of a folder's config and split, by the rules of `datasets.load_dataset`."""

import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import yaml

from streamdata.sources.folders.folder import Folder
from streamdata.sources.formats.encodings import encoding_of
from streamdata.sources.formats.names import format_named
from streamdata.sources.options import SourceOptions
from streamdata.sources.partitions import written_in
from streamdata.sources.stores.retry import MissingError
from streamdata.support.errors import ConfigError, StreamDataError, did_you_mean, first_line
from streamdata.support.log import warn
from streamdata.support.processes import importing

ALL = "all"  # in place of a split, as in `datasets`

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
# Importing `datasets` takes seconds, so it is asked only where one of its rules may apply.
_MAY_NAME_A_SPLIT = re.compile(rf"(?<![a-zA-Z])({'|'.join(_SPLIT_WORDS.values())})(?![a-zA-Z])|^data/.*-\d{{5}}-of-")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*(\n.*?)\n---", re.DOTALL)
_BY_PATTERN = "name the files with a pattern, without config and split"


class Choice(NamedTuple):
    names: list[str]
    is_data_set: bool  # whether a card or splits show that the folder is laid out for `datasets`
    card_options: dict[str, Any]


def choose_split(folder: Folder, names: Collection[str], data: Collection[str]) -> Choice:
    """`names` are the files that a card may name, and `data` those that count without one."""
    options = folder.store.options
    # A benchmark or a file of insertions is meant whole: a test split that was left out would go unnoticed.
    split = options.split or (ALL if options.reads_items else None)
    if split == ALL and not options.config and options.reads_items:
        return Choice(list(data), False, {})
    front_matter = _FRONT_MATTER.match(_text_of(folder, "README.md"))
    blocks = [front_matter[1] if front_matter else "", _text_of(folder, ".huggingface.yaml")]
    if any("configs" in block for block in blocks):
        with importing.get():
            from streamdata.sources.folders import cards
        with _blaming_the_layout(folder):
            card = {key: value for block in blocks for key, value in (yaml.safe_load(block) or {}).items()}
            if (config := cards.chosen_config(card, options.config, folder.shown)) is not None:
                return _of_config(folder, config, split, names, data)
    if options.config not in {None, "default"}:
        raise ConfigError(f"{folder.shown} has no card with configs. Remove config.")
    with _blaming_the_layout(folder):
        splits = _by_names(data, split)
        chosen = _of_split(folder, splits, split, data)
    return Choice(chosen, bool(splits or front_matter), {})


def is_named_as(path: str, split: str) -> bool:
    """Whether this is of the split: by its name or, for a file whose name tells none, by its folder's."""
    words = {**_SPLIT_WORDS, split: _SPLIT_WORDS.get(split, re.escape(split))}
    for part in path.split("/")[:-3:-1]:
        if named := [name for name, word in words.items() if re.search(rf"(?<![a-zA-Z])({word})(?![a-zA-Z])", part)]:
            return split in named
    return False


def _text_of(folder: Folder, name: str) -> str:
    data = folder.read(name)
    text = data.decode(encoding_of(data, SourceOptions()), "replace").removeprefix("\ufeff")
    return re.sub(r"\r\n?", "\n", text)


@contextmanager
def _blaming_the_layout(folder: Folder) -> Iterator[None]:
    try:
        yield
    except StreamDataError:
        raise
    except Exception as error:  # a card can be wrong in many ways
        raise ConfigError(
            f"{folder.shown}: datasets cannot read its card or its splits ({first_line(error)}). "
            f"Mend that, or {_BY_PATTERN}."
        ) from None


def _by_names(names: Collection[str], wanted: str | None) -> dict[str, list[str]]:
    """The files of each split. Empty if the names show none, or if all files are wanted."""
    if wanted == ALL or not (candidates := list(filter(_MAY_NAME_A_SPLIT.search, names))):
        return {}
    with importing.get():
        from streamdata.sources.folders.globbing import matching, split_patterns

    return {
        split: list(dict.fromkeys(name for pattern in patterns for name in matching(pattern, candidates)))
        for split, patterns in split_patterns(candidates).items()
        if patterns != ["**"]
    }


def _of_split(folder: Folder, splits: dict[str, list[str]], split: str | None, data: Collection[str]) -> list[str]:
    if not splits:
        partitions = {name: written_in(name).get("split") for name in data if split and split != ALL}
        if any(partitions.values()):
            split = _existing(folder, set(filter(None, partitions.values())), split)
            return [name for name in data if partitions[name] == split]
        if split not in {None, ALL, "train"} and not is_named_as(folder.path, split or ""):
            raise ConfigError(f"{folder.shown} has no split '{split}', nor any other. Remove split to read all of it.")
        return list(data)
    assigned = {name for names in splits.values() for name in names}
    strays = [name for name in data if name not in assigned]
    if split is None and strays and _named_by_chance(folder, len(splits), assigned, strays):
        first = next(iter(splits))
        raise ConfigError(
            f"{folder.shown}: by its name {splits[first][0]} is of the split '{first}', but {len(strays)} file(s) are "
            f"of none, such as {strays[0]}. Set split to '{ALL}' for every file, or to '{first}' for just that split."
        )
    if split not in splits:  # the folder `val` is the split `validation`
        split = next((name for name in splits if split in _SPLIT_WORDS.get(name, "").split("|")), split)
    chosen = splits[_existing(folder, splits, split)]
    if strays:
        warn(
            f"{folder.shown}: passing over {len(strays)} file(s) that are of no split, such as {strays[0]}. "
            "To read them, give a pattern."
        )
    return chosen


def _named_by_chance(folder: Folder, splits: int, assigned: Collection[str], strays: Collection[str]) -> bool:
    """Whether it may be so, as with one `how-to-train.txt` among many books, where `datasets` would drop the rest."""
    larger = sum(folder.files[name].size for name in strays) > sum(folder.files[name].size for name in assigned)
    if splits > 1:
        return larger and len(strays) > len(assigned)
    return larger or not set(map(format_named, assigned)).isdisjoint(map(format_named, strays))


def _existing(folder: Folder, splits: Collection[str], split: str | None) -> str:
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise ConfigError(f"{folder.shown} has no split '{split}'. {did_you_mean(split, splits)}")
    return split


def _of_config(
    folder: Folder, config: dict[str, Any], split: str | None, names: Collection[str], data: Collection[str]
) -> Choice:
    with importing.get():
        from datasets.data_files import sanitize_patterns

        from streamdata.sources.folders import cards

    inside = posixpath.join(posixpath.normpath(config.get("data_dir") or "."), "").removeprefix("./")
    if config.get("data_files") is None:
        below = {name.removeprefix(inside): folder.files[name] for name in data if name.startswith(inside)}
        part = Folder(folder.store, folder.path + inside, below)
        chosen = [inside + name for name in _of_split(part, _by_names(below, split), split, below)]
    else:
        splits = sanitize_patterns(config["data_files"])
        wanted = list(splits) if split == ALL and ALL not in splits else [_existing(folder, splits, split)]
        patterns = [pattern for name in wanted for pattern in splits[name]]
        chosen = list(dict.fromkeys(name for pattern in patterns for name in _named(folder, inside, pattern, names)))
    if not chosen:
        raise MissingError(
            f"{folder.shown} holds none of the files that its card gives for this config and split. "
            f"Download them, or set config to one that is here, or {_BY_PATTERN}."
        )
    builder, settings = cards.builder_config(config, next((name for name in chosen if name in data), chosen[0]))
    changed = cards.changed_settings(settings)
    if (card_options := cards.as_options(builder, changed, chosen)) is None:
        raise ConfigError(
            f"{folder.shown}: its card sets {', '.join(changed)}, which only datasets can apply. "
            "Give the source datasets.load_dataset(FOLDER, split=..., streaming=True)."
        )
    return Choice(chosen, True, card_options)


def _named(folder: Folder, inside: str, pattern: str, names: Collection[str]) -> list[str]:
    """The files that a card's pattern stands for."""
    with importing.get():
        from streamdata.sources.folders.globbing import matching

    below = posixpath.normpath(posixpath.join(inside, pattern))
    if re.search(r"://|::", pattern) or below.startswith(("/", "../")):
        raise ConfigError(f"{folder.shown}: its card names {pattern}, which is outside it. Give that as the source.")
    if not (matches := matching(below, names)) and not re.search(r"[*?\[]", below):
        raise MissingError(f"{folder.shown}: its card names {below}, which is missing. Download it, or {_BY_PATTERN}.")
    return matches
