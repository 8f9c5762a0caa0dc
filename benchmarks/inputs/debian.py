"""The default corpus: dictionaries, manuals and Korean help pages from Debian's packages. Nothing is installed.

Left to itself apt takes the newest security update of each manual, which changes the text every few weeks. So the
versions are those of Debian 12's last point release, which security updates do not replace.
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
from itertools import chain
from pathlib import Path

from benchmarks.inputs.corpus import write_layouts
from benchmarks.settings import KOREAN, BenchmarkError

# For each source, its packages and which of their files hold the text.
SOURCES = {
    "dictionary": {
        "dict-gcide=0.48.5+nmu2": "*.dict.dz",
        "dict-wn=1:3.0-37": "*.dict.dz",
        "dict-foldoc=20230119-1": "*.dict.dz",
    },
    "manuals": {
        "linux-doc-6.1=6.1.176-1": "*.rst.txt",
        "python3.11-doc=3.11.2-6+deb12u8": "*.rst.txt",
        "perl-doc=5.36.0-7+deb12u3": "*.pod",
    },
    KOREAN: {"libreoffice-help-ko=4:7.4.7-1+deb12u14": "*/ko/*.html"},
}
FILES_PER_SOURCE = 8
SHORTEST_CHARS, LONGEST_CHARS = 2000, 6000

_REMEDY = (
    "On Debian 12, run `apt-get update` and try again. Elsewhere use a container of it, or pass --corpus DIR "
    "with 100 MB or more of your own text as DIR/jsonl/SOURCE/*.jsonl, each record with an `id` and a `text`."
)


def build(root: Path) -> None:
    seen: set[str] = set()
    for source, packages in SOURCES.items():
        rows: list[dict[str, str]] = []
        for package, pattern in packages.items():
            for document in chain.from_iterable(map(_documents, _texts(package, pattern))):
                if document and document not in seen:
                    seen.add(document)
                    rows.append({"id": f"{source}-{len(rows)}", "text": document})
        if not rows:
            raise BenchmarkError(f"The packages {', '.join(packages)} hold no text. {_REMEDY}")
        size = -(-len(rows) // FILES_PER_SOURCE)
        for start in range(0, len(rows), size):
            write_layouts(root, source, f"part-{start // size:03}", rows[start : start + size])


def _download(package: str, folder: Path) -> Path:
    command = ["apt-get", "download", package]
    try:
        subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", "") or str(error)).strip().splitlines()[-1]
        raise BenchmarkError(
            f"The corpus cannot be built: `{' '.join(command)}` failed ({reason}). {_REMEDY}"
        ) from None
    return next(folder.glob("*.deb"))


def _texts(package: str, pattern: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["dpkg-deb", "--fsys-tarfile", str(_download(package, Path(folder)))]
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE) as unpacking,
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
