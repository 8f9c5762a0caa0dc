"""A config with what it includes and what the command line sets, as one tree."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamdata.config.nodes import Node, parse, read_file
from streamdata.config.schema import TRAINING_KEYS, TRANSFORMS, first_key
from streamdata.insertion.experiments import InjectOptions
from streamdata.support.errors import ConfigError, did_you_mean
from streamdata.support.log import warn

MAX_INCLUDES = 100

# Experiment files are shared with training frameworks, whose keys are none of our business.
_FOREIGN = ("experiment", "wandb", "framework", "model", "save_folder", "evaluation", "huggingface")
_TRAINER_SETTING = re.compile(r"checkpoint|save|eval|resume|attempts|micro|learning_rate|^lr$|warmup|optim|precision")
# Where the equals sign was forgotten, a secret stands in the key.
_VALUE_IN_KEY = re.compile(r"\bstorage_options\b.*[:\s]|\btoken[:\s]")
_AFTER_SECRET_KEY = re.compile(r"\b(storage_options|token)\b.*", re.DOTALL)


def load(path: str | os.PathLike[str], overrides: Iterable[str] | Mapping[str, Any]) -> Node:
    if "://" in os.fspath(path):
        raise ConfigError(f"{path} is a URL, and a config is read from disk. Download it, and give its path.")
    return _without_foreign_keys(with_overrides(_with_includes(Path(path), (), []), overrides))


def with_overrides(root: Node, overrides: Iterable[str] | Mapping[str, Any]) -> Node:
    if isinstance(overrides, Mapping):
        overrides = [
            f"{key}={json.dumps(value, default=_plain, ensure_ascii=False)}" for key, value in overrides.items()
        ]
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals or not key or _VALUE_IN_KEY.search(key):
            shown = _AFTER_SECRET_KEY.sub(r"\1", key)
            raise ConfigError(f"--set {shown}: write it as KEY=VALUE, such as training.num_steps=100.")
        if key == "include":
            raise ConfigError("--set include: it works only in a file. Write a config that includes both.")
        try:
            value = parse(text, None)
        except ConfigError:  # such as a template or a pattern that starts with *
            value = Node(text, None)
        root = _set(root, key.split("."), value, ())
    return root


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # from NumPy or torch
        return value.tolist()
    raise ConfigError(
        f"overrides: a {type(value).__name__} has no form in YAML. Give text, numbers, lists or mappings."
    )


def _with_includes(path: Path, above: tuple[Path, ...], seen: list[Path]) -> Node:
    seen.append(path)
    root = read_file(path)
    entries = dict(root.mapping(()))
    listed = entries.pop("include", Node([], path))
    merged = replace(root, value={})
    for entry in listed.value if isinstance(listed.value, list) else [listed]:
        if not isinstance(entry.value, str):
            raise entry.error(("include",), "should be a file's path, or a list of them.")
        target = path.parent / os.path.expanduser(entry.evaluate(("include",), as_text=True) or "")
        if target.resolve() in (chain := (*above, path.resolve())):
            cycle = " -> ".join(file.name for file in (*chain, target))
            raise entry.error(("include",), f"the includes form a cycle ({cycle}). Remove one.")
        if len(seen) > MAX_INCLUDES:
            raise entry.error(("include",), f"more includes than the limit of {MAX_INCLUDES}. Merge some files.")
        if not target.is_file():
            raise entry.error(("include",), f"{target} is not a file. Check the path.")
        merged = _merge(merged, _with_includes(target, chain, seen), "")
    return _merge(merged, replace(root, value=entries), "")


def _merge(base: Node, over: Node, key: str) -> Node:
    """Mappings merge and lists of experiments join. Anything else, `transforms` too, is replaced."""
    if key == "experiments" and {type(base.value), type(over.value)} == {list, dict}:  # a list is the short form
        base, over = (replace(n, value={key: n}) if isinstance(n.value, list) else n for n in (base, over))
    if isinstance(base.value, dict) and isinstance(over.value, dict):
        shared = {name: _merge(base.value[name], over.value[name], name) for name in base.value.keys() & over.value}
        return replace(over, value=base.value | over.value | shared)
    if key == "experiments" and isinstance(base.value, list) and isinstance(over.value, list):
        return replace(over, value=base.value + over.value)
    return over


def _set(node: Node, keys: list[str], value: Node, above: tuple[str, ...]) -> Node:
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if isinstance(node.value, list):
        index, by_transform = _index_of(node.value, key, above)
        entry = node.value[index]
        if by_transform and isinstance(entry.value, str):
            entry = replace(entry, value={key: Node("", None, plain=True)})
        changed = _set(entry, keys if by_transform else rest, value, above if by_transform else (*above, key))
        return replace(node, value=[*node.value[:index], changed, *node.value[index + 1 :]])
    entries = node.value if isinstance(node.value, dict) else {}
    if not entries and not node.is_null and "transforms" in above and above[-1] in TRANSFORMS:
        entries = {first_key(above[-1]): node}  # `pack: 2048` is short for `pack: {length: 2048}`
    if above == ("experiments",) and "experiments" in entries and key not in InjectOptions.model_fields:
        keys = ["experiments", *keys]  # so `experiments.NAME` works on either form
    length = next((n for n in range(len(keys), 1, -1) if ".".join(keys[:n]) in entries), 1)  # a name may hold dots
    key, rest = ".".join(keys[:length]), keys[length:]
    child = _set(entries.get(key, Node("", None, plain=True)), rest, value, (*above, key))
    return replace(node, value={**entries, key: child}, plain=False)


def _index_of(entries: list[Node], key: str, above: tuple[str, ...]) -> tuple[int, bool]:
    """An entry is meant by its number, by its `name`, or by the name of its transform."""
    if re.fullmatch(r"-?\d+", key) and -len(entries) <= int(key) < len(entries):
        return int(key) % len(entries), False
    is_transform = above[-1:] == ("transforms",)
    names = [
        str(next(iter(entry.value), "") if isinstance(entry.value, dict) else entry.value)
        if is_transform
        else str(entry.at("name").value)
        for entry in entries
    ]
    if names.count(key) != 1:
        choices = [
            *map(str, range(len(entries))),
            *(name for name in names if names.count(name) == 1 and len(name) < 40),
        ]
        raise ConfigError(f"--set: {'.'.join(above)} has no single entry '{key}'. {did_you_mean(key, choices)}")
    return names.index(key), is_transform


def _without_foreign_keys(root: Node) -> Node:
    entries = dict(root.mapping(()))
    if (checkpoint := root.at("model", "checkpoint_step")) not in (root, root.at("model")):
        _warn_of_checkpoint_step(checkpoint, root)
    passed = [key for key in _FOREIGN if entries.pop(key, None) is not None]
    if "training" in entries and isinstance(training := entries["training"].value, dict):
        foreign = [
            key
            for key in training
            if not (passed and key == "epochs" and "num_steps" in training)  # the trainer's, beside our length
            if (passed or _TRAINER_SETTING.search(key))
            and not difflib.get_close_matches(key, TRAINING_KEYS, cutoff=0.85)  # ours, or a slip for one of ours
        ]
        entries["training"] = replace(
            entries["training"], value={k: v for k, v in training.items() if k not in foreign}
        )
        passed += [f"training.{key}" for key in foreign]
    if passed:
        warn(f"{root.file}: passing over keys that are meant for other tools: {', '.join(passed)}.")
    return replace(root, value=entries)


def _warn_of_checkpoint_step(checkpoint: Node, root: Node) -> None:
    training = root.at("training").value
    if (
        checkpoint.value != "0"
        and not checkpoint.is_null
        and not (isinstance(training, dict) and "step_offset" in training)
    ):
        warn(
            f"{checkpoint.place}: model.checkpoint_step does not number the steps, so steps and insertions start at "
            f"step 0. To count from the checkpoint, set training.step_offset: {checkpoint.value}."
        )
