"""YAML as a tree in which every value remembers its file and line."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from streamdata.sources.formats.encodings import encoding_of
from streamdata.sources.options import SourceOptions
from streamdata.support.errors import ConfigError

MAX_BYTES = 8 << 20
MAX_VALUES = 200_000  # with every alias written out
MAX_DEPTH = 50

# YAML 1.1 would read `no` as false, `010` as 8 and `1e9` as text, so plain values are read here as YAML 1.2 has them.
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_ALWAYS_TEXT = {
    *("name", "path", "file", "config", "split", "revision", "key", "position_key", "column", "field", "records"),
    *("members", "template", "format", "content", "terms", "regex", "not_regex", "storage_options", "token"),
    *("repetitions_key", "id_key", "bookmarks", "continue_from", "attach", "version", "by", "keep"),
}
_NEVER_TEXT = {"config_kwargs", "default_block_size", "max_concurrency", "port", "timeout"}  # within storage_options
_MARKDOWN_FENCE = re.compile(r"^(```|~~~)", re.MULTILINE)
_QUOTE_IT = "Put a value that starts with '*', '&' or '!' in quotes."


@dataclass(frozen=True)
class Node:
    value: "dict[str, Node] | list[Node] | str"
    file: Path | None  # None: given on the command line
    line: int = 0
    plain: bool = False  # a scalar without quotes, which may stand for a number, a boolean or null

    @property
    def place(self) -> str:
        return "--set" if self.file is None else f"{self.file}, line {self.line}"

    @property
    def folder(self) -> str:
        return os.path.abspath(self.file.parent) if self.file else ""

    @property
    def is_null(self) -> bool:
        return self.plain and _WORDS.get(str(self.value).lower(), False) is None

    def at(self, *keys: str | int) -> "Node":
        """The node at these keys, or the last one on the way there."""
        node = self
        for key in keys:
            if isinstance(node.value, dict) and str(key) in node.value:
                node = node.value[str(key)]
            elif isinstance(node.value, list) and isinstance(key, int) and key < len(node.value):
                node = node.value[key]
        return node

    def evaluate(self, keys: tuple[str | int, ...], as_text: bool = False) -> Any:
        """The plain value, with variables expanded. `keys` say where it stands."""
        as_text = (as_text or keys[-1] in _ALWAYS_TEXT) and keys[-1] not in _NEVER_TEXT
        if isinstance(self.value, dict):
            if keys[-2:] == ("multiply", "factors"):  # the one mapping whose keys are values
                return {_typed_key(key): node.evaluate((*keys, key)) for key, node in self.value.items()}
            inherited = as_text and ("storage_options" in keys or keys[-1] == "attach")
            return {key: node.evaluate((*keys, key), inherited) for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.evaluate((*keys, index), as_text) for index, node in enumerate(self.value)]
        text = _VARIABLE.sub(lambda found: self._expand(found, keys), self.value)
        if not self.plain and (text == self.value or "storage_options" not in keys):
            return text
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if as_text or not _FLOAT.fullmatch(text) or len(text) > 100:
            return text
        return int(text) if _INTEGER.fullmatch(text) else float(text)

    def _expand(self, found: re.Match[str], keys: tuple[str | int, ...]) -> str:
        escaped, name, default = found.groups()
        if escaped:
            return found[0][1:]
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise self.error(
                keys, f"the environment variable {name} is not set. Set it, or write ${{{name}:-default}}."
            )
        return os.environ[name]

    def error(self, keys: tuple[str | int, ...], message: str) -> ConfigError:
        return ConfigError(f"{self.place}: {'.'.join(map(str, keys))}{': ' if keys else ''}{message}")

    def mapping(self, keys: tuple[str | int, ...]) -> "dict[str, Node]":
        if not isinstance(self.value, dict) and not self.is_null:
            raise self.error(keys, "should be a mapping of keys to values. Check the indentation and the colons.")
        return self.value if isinstance(self.value, dict) else {}

    def items(self, keys: tuple[str | int, ...]) -> "list[Node]":
        if not isinstance(self.value, list) and not self.is_null:
            raise self.error(keys, "should be a list. Start each entry with '- '.")
        return self.value if isinstance(self.value, list) else []


def _typed_key(key: str) -> str | float:
    return float(key) if _FLOAT.fullmatch(key) else {"true": 1.0, "false": 0.0}.get(key.lower(), key)


def read_file(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB for a config. Is it one?")
        return parse(data.decode(encoding_of(data, SourceOptions())), path)
    except OSError as error:
        raise ConfigError(f"{path}: the config cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not valid UTF-8. Save the file as UTF-8.") from None


def parse(text: str, file: Path | None) -> Node:
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        return Node("", file, 1, plain=True) if root is None else _Converter(file).convert(root, 0)
    except yaml.MarkedYAMLError as error:  # its own message would quote the line, which may hold a secret
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        begun = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        remedy = "Indent with spaces, and quote values that hold ': ' or '{'."
        problem = re.sub(r"(alias|anchor|handle) ['\"].*", r"\1", f"{error.problem}{begun}")
        if fence := _MARKDOWN_FENCE.search(text):
            line = text.count("\n", 0, fence.start()) + 1
            problem, remedy = "this line is a Markdown fence", "Remove the fences, and all that is outside them."
        elif re.search("alias|anchor|tag", problem):
            remedy = _QUOTE_IT
        elif "\xa0" in text:
            line = text.count("\n", 0, text.index("\xa0")) + 1
            remedy = "This line has a non-breaking space: replace it with a plain one."
        raise Node("", file, line).error((), f"invalid YAML: {problem}. {remedy}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Node("", file, line).error((), "the line holds a control character. Remove it.") from None
    except RecursionError:
        raise Node("", file, 1).error((), f"nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.") from None


class _Converter:
    def __init__(self, file: Path | None) -> None:
        self._file, self._values = file, 0

    def convert(self, node: yaml.Node, depth: int) -> Node:
        here = Node("", self._file, node.start_mark.line + 1)
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise here.error((), f"with its aliases written out, the config passes the limit of {limits}. Simplify it.")
        if not re.fullmatch(r"tag:yaml\.org,2002:(str|int|float|bool|null|timestamp|value|seq|map)", node.tag):
            raise here.error((), f"the tag on this line is not allowed. Write plain YAML. {_QUOTE_IT}")
        if isinstance(node, yaml.ScalarNode):
            tagged_text = node.end_mark.index - node.start_mark.index > len(node.value) and node.tag.endswith(":str")
            return replace(here, value=node.value, plain=node.style is None and not tagged_text)
        if isinstance(node, yaml.SequenceNode):
            return replace(here, value=[self.convert(item, depth + 1) for item in node.value])
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in node.value:
            child = replace(self.convert(value, depth + 1), line=key.start_mark.line + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise child.error((), "a value that starts with '{' is read as a mapping. Put it in quotes.")
            if key.tag.endswith(":merge"):
                for base in child.value if isinstance(child.value, list) else [child]:
                    merged = base.mapping(("<<",)) | merged
            elif key.value in own:
                raise child.error((key.value,), f"duplicate key, first on line {own[key.value].line}. Remove one.")
            else:
                own[key.value] = child
        return replace(here, value=merged | own)
