"""The default corpus: dictionaries, manuals and Korean help pages from Debian's packages. Nothing is installed.

The same packages give the same bytes. But apt takes the newest version that its lists name, the manuals get security
updates, and Debian removes the versions that those replace. So the versions cannot be pinned, and are recorded.
"""

import gzip
import html
import re
import subprocess
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import unquote

from benchmarks.inputs.corpus import PACKAGES, write_layouts
from benchmarks.settings import KOREAN, BenchmarkError

# For each source, its packages and which of their files hold the text.
SOURCES = {
    "dictionary": {"dict-gcide": "*.dict.dz", "dict-wn": "*.dict.dz", "dict-foldoc": "*.dict.dz"},
    "manuals": {"linux-doc": "*.rst.txt", "python3-doc": "*.rst.txt", "perl-doc": "*.pod"},
    KOREAN: {"libreoffice-help-ko": "*/ko/*.html"},
}
FILES_PER_SOURCE = 8
SHORTEST_CHARS, LONGEST_CHARS = 2000, 6000

_REMEDY = (
    "On Debian or Ubuntu, run `apt-get update` and try again. Elsewhere use a Debian container, or pass --corpus DIR "
    "with 100 MB or more of your own text as DIR/jsonl/SOURCE/*.jsonl, each record with an `id` and a `text`."
)


def build(root: Path) -> None:
    seen: set[str] = set()
    for source, packages in SOURCES.items():
        rows: list[dict[str, str]] = []
        for package, pattern in packages.items():
            for document in (
                document for text in _texts(package, pattern, root / PACKAGES) for document in _documents(text)
            ):
                if document and document not in seen:
                    seen.add(document)
                    rows.append({"id": f"{source}-{len(rows)}", "text": document})
        if not rows:
            raise BenchmarkError(f"The packages {', '.join(packages)} hold no text. {_REMEDY}")
        size = -(-len(rows) // FILES_PER_SOURCE)
        for start in range(0, len(rows), size):
            write_layouts(root, source, f"part-{start // size:03}", rows[start : start + size])


def _output(*command: str, folder: str) -> str:
    try:
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", "") or str(error)).strip().splitlines()[-1]
        raise BenchmarkError(
            f"The corpus cannot be built: `{' '.join(command)}` failed ({reason}). {_REMEDY}"
        ) from None


def _texts(package: str, pattern: str, listed: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        # Some only point to the package of the present version, such as linux-doc-6.1.
        versioned = re.findall(r"Depends: (\S+-doc\S*)", _output("apt-cache", "depends", package, folder=folder))
        _output("apt-get", "download", package, *versioned, folder=folder)
        for file in sorted(Path(folder).glob("*.deb")):
            with listed.open("a") as names:
                print(unquote(file.stem), file=names)
            with (
                subprocess.Popen(["dpkg-deb", "--fsys-tarfile", file], stdout=subprocess.PIPE) as unpacking,
                tarfile.open(fileobj=unpacking.stdout, mode="r|") as archive,
            ):
                for member in archive:
                    if member.isfile() and fnmatch(member.name, pattern) and (content := archive.extractfile(member)):
                        yield _plain(member.name, content.read())


def _plain(name: str, content: bytes) -> str:
    text = (gzip.decompress(content) if name.endswith(".dz") else content).decode(errors="ignore")
    if not name.endswith(".html"):
        return text
    visible = html.unescape(re.sub(r"<(script|style)\b.*?</\1>|<.*?>", "", text, flags=re.DOTALL))
    return "\n".join(filter(None, map(str.strip, visible.splitlines())))


def _documents(text: str) -> Iterator[str]:
    """Runs of whole lines, about as long as web pages. The first line of each decides its length."""
    lines: list[str] = []
    room = 0
    for line in text.splitlines(keepends=True):
        if not lines:
            room = SHORTEST_CHARS + zlib.crc32(line.encode()) % (LONGEST_CHARS - SHORTEST_CHARS)
        lines.append(line)
        room -= len(line)
        if room <= 0:
            yield "".join(lines).strip()
            lines = []
    yield "".join(lines).strip()
