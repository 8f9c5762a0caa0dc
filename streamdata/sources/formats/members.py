"""Which members of an archive are its data."""

import fnmatch
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator

from streamdata.sources.formats.base import Need, Parcel, UnreadableError
from streamdata.sources.formats.content import Content
from streamdata.sources.formats.names import COMPRESSED, format_named
from streamdata.sources.options import SourceOptions

ReadContent = Callable[[Content, str, int, SourceOptions, Need], Iterator[Parcel]]

_PROSE = {"text", "xml"}
_PART = re.compile(r"-\d+-of-\d+$")


def matching(names: list[str], given: str) -> set[str]:
    pattern = unicodedata.normalize("NFC", given).lower()
    patterns = {pattern, pattern.replace("**/", ""), f"*/{pattern}"}
    named = {name for name in names if f"/{name.lower()}".endswith(f"/{pattern}")}  # as `notes[1].json`
    return named or {name for name in names if any(fnmatch.fnmatchcase(name.lower(), p) for p in patterns)}


def no_member_matches(names: list[str]) -> UnreadableError:
    held = ", ".join(names[:5]) or "no files"
    return UnreadableError(f"no member matches. The archive holds {held}. Correct the source's members.")


class FormatCheck:
    """Refuses members that are likely to be one another's copy in another format, or notes beside the data."""

    def __init__(self) -> None:
        self._first: dict[str | bool, tuple[str, str]] = {}  # a name and its format, by stem and by being prose

    def add(self, name: str) -> None:
        if (kind := format_named(name)) in {None, "compressed"}:
            return
        kind, prose = str(kind).replace("jsonl", "json"), kind in _PROSE
        self._first.setdefault(prose, (name, kind))
        other, other_kind = self._first.get(not prose) or self._first.setdefault(
            _PART.sub("", _stem_of(name)), (name, kind)
        )
        if other_kind != kind:
            patterns = [f"'*{posixpath.basename(one).removeprefix(_stem_of(one))}'" for one in (other, name)]
            raise UnreadableError(
                f"it holds several formats, such as {other} and {name}, which may be copies or notes. "
                f"Set the source's members to {patterns[0]} or {patterns[1]}, or to '*' to read all."
            )


def _stem_of(name: str) -> str:
    return posixpath.splitext(COMPRESSED.sub("", posixpath.basename(name)))[0]
