"""Builds a pipeline from a config by calling its methods, and adds the file and line to whatever they refuse."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, TypeVar

from streamdata.config import layers
from streamdata.config.nodes import Node
from streamdata.config.schema import ORIGIN_KEYS, TRAINING_KEYS, TRANSFORMS, ConfigFile, FileEntry, MixEntry, first_key
from streamdata.pipeline import Pipeline
from streamdata.sources.listing import absolute
from streamdata.support.errors import ConfigError, StreamDataError
from streamdata.support.options import KeyPath, OptionError, Options, advice_for
from streamdata.support.prefetch import flat_ahead
from streamdata.support.user_code import imported

P = TypeVar("P", bound=Pipeline)

_LISTED_AT_ONCE = 16
_PATHS = {"path", "file", "terms_file", "bookmarks", "continue_from"}
_NESTED = {"experiments", "file", "filter", "chat"}  # may hold mappings with paths of their own
_PATHS_OR_NAMES = {"tokenizer", "template", "tools"}
_CODE = {"generate", "object", "reader"}
_FILE_ENDINGS = (".json", ".jsonl", ".model", ".jinja", ".j2", ".txt")


def build(
    cls: type[P], path: str | os.PathLike[str], overrides: Iterable[str] | Mapping[str, Any], *, listed: bool = True
) -> P:
    """With `listed` off, the sources are not even looked for."""
    root = layers.load(path, overrides)
    entries = _known_keys(root, (), ConfigFile)
    for key, node in entries.items():
        node.evaluate((key,))  # an unset variable shows before anything is fetched
    builder = _Builder(cls)
    builder.make_sources(root, listed=listed)
    pipeline = builder.mix(root, ())
    if "seed" in entries:
        with _placed(entries["seed"], ("seed",), short_for="seed"):
            pipeline = pipeline.with_seed(entries["seed"].evaluate(("seed",)))
    if "edition" in entries and not entries["edition"].is_null:
        with _placed(entries["edition"], ("edition",), short_for="edition"):
            pipeline = pipeline.with_edition(entries["edition"].evaluate(("edition",)))
    if "experiments" in entries and not entries["experiments"].is_null:
        pipeline = _apply(pipeline, "inject", entries["experiments"], ("experiments",))
    if "training" in entries and not entries["training"].is_null:
        pipeline = _with_training(pipeline, entries["training"])
    try:
        _ = pipeline._run.program, pipeline._run.experiments and pipeline._run.require_rows("inject")
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return pipeline


def _with_training(pipeline: P, node: Node) -> P:
    """A key that is null counts as left out, so that an override can take it away."""
    keys = ("training",)
    given = node.value if isinstance(node.value, dict) else {}
    entries = {key: entry for key, entry in given.items() if entry.evaluate((*keys, key)) is not None}
    method = "epochs" if "epochs" in entries else "steps"
    for key, entry in entries.items():
        if key not in TRAINING_KEYS:
            raise entry.error((*keys, key), f"unknown key. {advice_for(key, TRAINING_KEYS)}")
        if key not in (*TRANSFORMS[method].model_fields, "continue_from"):
            clash = "does not go with epochs" if method == "epochs" else "goes with epochs, not with num_steps"
            raise entry.error((*keys, key), f"this {clash}. Remove one of the two, or set it to null.")
    state = entries.pop("continue_from", None)
    pipeline = _apply(pipeline, method, replace(node, value=entries) if isinstance(node.value, dict) else node, keys)
    if state is None:
        return pipeline
    with _placed(state, (*keys, "continue_from")):
        return pipeline.continue_from(_arguments({"continue_from": state}, keys)["continue_from"])


class _Builder(Generic[P]):
    def __init__(self, cls: type[P]) -> None:
        self._cls = cls
        self._sources: dict[KeyPath, P] = {}

    def make_sources(self, root: Node, *, listed: bool) -> None:
        """They are listed side by side. Of those that fail, the first in the file is reported."""
        entries = dict(_file_entries(root, ()))
        for keys, node in entries.items():
            options = _arguments({key: value for key, value in node.mapping(keys).items() if key != "transforms"}, keys)
            with _placed(node, keys):
                self._sources[keys] = self._cls._from_source(_origin(options), options, str(keys[-1]))

        def prepared(keys: KeyPath) -> Iterator[KeyPath]:
            origin = ("path",) if "path" in entries[keys].mapping(keys) else ()
            with _placed(entries[keys].at(*origin), (*keys, *origin)):
                self._sources[keys]._run.prepare()
            yield keys

        list(flat_ahead(prepared, entries if listed else (), _LISTED_AT_ONCE))

    def mix(self, node: Node, keys: KeyPath) -> P:
        entries = node.mapping(keys)
        sources = entries["sources"].mapping((*keys, "sources"))
        inputs = {name: self._entry(entry, (*keys, "sources", name)) for name, entry in sources.items()}
        if len(inputs) == 1 and "mix" not in entries:
            return _transformed(next(iter(inputs.values())), entries, keys)
        where = (*keys, "mix" if "mix" in entries else "sources")
        options = _arguments(entries["mix"].mapping(where), where) if "mix" in entries else {}
        with _placed(node.at(where[-1]), where):
            pipeline = self._cls._from_inputs(inputs, options)
        return _transformed(pipeline, entries, keys)

    def _entry(self, node: Node, keys: KeyPath) -> P:
        if keys not in self._sources:
            return self.mix(node, keys)
        return _transformed(self._sources[keys], node.mapping(keys), keys)


def _file_entries(mix: Node, above: KeyPath) -> Iterator[tuple[KeyPath, Node]]:
    entries = mix.mapping(above)
    sources = entries["sources"].mapping((*above, "sources")) if "sources" in entries else {}
    if not sources:
        raise mix.at("sources").error((*above, "sources"), "no sources are given. Add one: NAME: {path: FILES}.")
    for name, node in sources.items():
        keys = (*above, "sources", name)
        if "sources" in node.mapping(keys):
            _known_keys(node, keys, MixEntry)
            yield from _file_entries(node, keys)
        elif _known_keys(node, keys, FileEntry).keys() & ORIGIN_KEYS:
            yield keys, node
        else:
            raise node.error(keys, "a source needs a path, or sources of its own.")


def _origin(options: dict[str, Any]) -> Any:
    """Takes what the source reads out of its options. Null counts as left out, so that an override can switch."""
    given = {key: value for key in ORIGIN_KEYS if (value := options.pop(key, None)) is not None}
    if len(given) > 1:
        raise OptionError("source", [((list(given)[1],), f"this goes in place of {next(iter(given))}. Remove one.")])
    key, value = next(iter(given.items()), ("path", None))
    try:
        return value if key == "path" else imported(str(value))
    except ValueError as error:
        raise OptionError("source", [((key,), f"{error}.")]) from None


def _known_keys(node: Node, keys: KeyPath, model: type[Options]) -> dict[str, Node]:
    entries = node.mapping(keys)
    for key, entry in entries.items():
        if key not in model.model_fields:
            hint = "List it under transforms." if key in TRANSFORMS else advice_for(key, model.model_fields)
            raise entry.error((*keys, key), f"unknown key. {hint}")
    return entries


def _transformed(pipeline: P, entries: dict[str, Node], above: KeyPath) -> P:
    listed = entries["transforms"].items((*above, "transforms")) if "transforms" in entries else []
    for index, item in enumerate(listed):
        keys = (*above, "transforms", index)
        named = (
            {item.value: Node("", item.file, item.line, plain=True)}
            if isinstance(item.value, str)
            else item.mapping(keys)
        )
        if len(named) != 1:
            raise item.error(keys, "an entry holds one transform. Indent its options under it, or start another entry.")
        ((name, node),) = named.items()
        if name not in TRANSFORMS:
            raise node.error((*keys, name), f"unknown transform. {advice_for(name, TRANSFORMS)}")
        pipeline = _apply(pipeline, name, node, (*keys, name))
    return pipeline


def _apply(pipeline: P, method: str, node: Node, keys: KeyPath) -> P:
    first = first_key(method)
    short = not isinstance(node.value, dict) and not node.is_null
    arguments = _arguments({first: node} if short else node.mapping(keys), keys, paths=method != "format")
    if "fn" in arguments:
        _import_from(node.folder)
    with _placed(node, keys, short_for=first if short else None):
        TRANSFORMS[method].checked(method, arguments)
        leading = [arguments.pop(first)] if first in arguments else []
        result: P = getattr(pipeline, method)(*leading, **arguments)
    return result


def _arguments(entries: dict[str, Node], keys: KeyPath, *, paths: bool = True) -> dict[str, Any]:
    """Plain values, with each relative path starting at the folder of the file that it is written in."""
    arguments = {key: node.evaluate((*keys, key)) for key, node in entries.items()}
    for key, node in entries.items() if paths else ():
        value = arguments[key]
        if key in _NESTED and isinstance(node.value, dict):
            arguments[key] = _arguments(node.value, (*keys, key))
        elif key in _NESTED and isinstance(node.value, list):
            arguments[key] = [_arguments({key: item}, keys)[key] for item in node.value]
        elif key in _PATHS:
            arguments[key] = _from_folder(value, node.folder)
        elif key in _CODE:
            _import_from(node.folder)
        elif key == "attach" and isinstance(node.value, dict):
            arguments[key] = {name: _from_folder(value[name], entry.folder) for name, entry in node.value.items()}
        elif key in _PATHS_OR_NAMES and isinstance(value, str) and _is_path(value, node.folder):
            arguments[key] = absolute(value, node.folder)
    return arguments


def _import_from(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)  # for good: a spawned worker imports the function again


def _from_folder(paths: Any, folder: str) -> Any:
    if isinstance(paths, list):
        return [_from_folder(path, folder) for path in paths]
    return absolute(paths, folder) if paths and isinstance(paths, str) else paths


def _is_path(value: str, folder: str) -> bool:
    if value in {"bytes", "gemma", ""} or "{" in value:
        return False
    return value.startswith((".", "~")) or value.endswith(_FILE_ENDINGS) or os.path.exists(os.path.join(folder, value))


@contextmanager
def _placed(node: Node, keys: KeyPath, short_for: str | None = None) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        faults = [(path[1:] if path[:1] == (short_for,) else path, message) for path, message in error.faults]
        raise ConfigError("\n".join(str(node.at(*path).error((*keys, *path), text)) for path, text in faults)) from None
    except StreamDataError as error:
        raise type(error)(str(node.error(keys, str(error)))) from None
