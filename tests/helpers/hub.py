"""A Hub on loopback for the real `huggingface_hub` and `datasets`, and a process in which they talk to it.

It answers only what `datasets` itself asks: a revision's commit, the tree, and files. As on the real Hub, cards are
served in place and data by a redirect to a signed link on another host. A link that was asked for with a range serves
that range alone, and each five minutes allow a limited number of requests.
"""

import functools
import hashlib
import importlib
import json
import multiprocessing
import os
import re
import sys
import time
import uuid
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest
import yaml

from tests.helpers.proxy import Proxy
from tests.helpers.web import Reply, Server, etag_of, ranged

_ROUTE = re.compile(
    r"(?P<api>/api)?/(?P<kind>datasets|buckets)/(?P<repo>[^/]+/[^/]+)/(?P<action>revision|tree|resolve)(?P<rest>/.*)?"
)
_LIMITS = {("api", False): 500, ("api", True): 1000, ("resolvers", False): 3000, ("resolvers", True): 5000}
_WINDOW_SECONDS = 300


class Repo:
    def __init__(self, token=None, gated=False, kind="datasets", in_git=False):
        self.name = f"org/set-{uuid.uuid4().hex[:8]}"  # the clients cache by name
        self.url = f"hf://{kind}/{self.name}"
        self.token, self.gated, self.in_git = token, gated, in_git
        self.commits, self.branches = {}, {}

    def commit(self, folder, card=None, branch="main"):
        """Makes the folder, and a README with this YAML header, the branch's whole content."""
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        if card is not None:
            files["README.md"] = f"---\n{yaml.safe_dump(card)}---\n# A data set\n".encode()
        return self.commit_files(files, branch)

    def commit_files(self, files, branch="main"):
        sha = hashlib.sha1(f"{self.name} {len(self.commits)}".encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha


class _Storage(Server):
    def __init__(self):
        self.blobs, self.signature = {}, "signature-0"
        super().__init__()

    def answer(self, request):
        address = urlsplit(request.path)
        query = {name: values[0] for name, values in parse_qs(address.query).items()}
        if query.get("Signature") != self.signature:
            return Reply(403)
        if query.get("range") not in {None, request.headers.get("Range")}:
            return Reply(403, body=b"invalid range")
        return ranged(self.blobs[address.path], request, {"ETag": f'"{address.path[1:]}"'})


@functools.cache
def _folders_of(names):
    return {str(parent) for name in names for parent in PurePosixPath(name).parents[:-1]}


def _xet_hash(data):
    return hashlib.sha256(data).hexdigest()


def _refusal(status, code, **headers):
    return Reply(status, {"X-Error-Code": code, **headers})


def _json(value, **headers):
    return Reply(200, {"Content-Type": "application/json", **headers}, json.dumps(value).encode())


class Hub(Server):
    """Clients reach it through the proxy `front`, and its storage through the proxy `cdn`."""

    def __init__(self):
        super().__init__()
        self._repos, self._storage = {}, _Storage()
        self.front, self.cdn = Proxy(self.url), Proxy(self._storage.url)
        self.reset()

    def reset(self, rate=0.0, seed=0):
        self.page_size, self.unknown = 1000, []
        self.requests, self._window = Counter(), time.monotonic()  # by the limit that they count against
        self.front.reset(rate, seed)
        self.cdn.reset(rate, seed + 1)

    def repo(self, folder, card=None, **access):
        repo = Repo(**access)
        repo.commit(folder, card)
        self._repos[repo.name] = repo
        return repo

    def expire_links(self):
        self._storage.signature += "0"

    def answer(self, request):
        address = urlsplit(request.path)
        route = _ROUTE.fullmatch(address.path.replace("/git/", "/resolve/", 1))
        if route is None or bool(route["api"]) == (route["action"] == "resolve"):
            self.unknown.append(address.path)
            return Reply(404)
        repo, given = self._repos.get(route["repo"]), request.headers.get("Authorization")
        if refusal := self._limit("api" if route["api"] else "resolvers", bool(given)):
            return refusal
        allowed = repo is not None and (repo.token is None or given == f"Bearer {repo.token}")
        if not allowed and not (repo and repo.gated):
            return _refusal(404 if given else 401, "RepoNotFound")
        bucket = route["kind"] == "buckets"
        revision, _, inside = ("main" + (route["rest"] or "") if bucket else route["rest"][1:]).partition("/")
        revision, inside = unquote(revision), unquote(inside)
        sha = repo.branches.get(revision, revision)
        if sha not in repo.commits:
            return _refusal(404, "RevisionNotFound")
        if route["action"] == "revision":
            return _json({"id": repo.name, "sha": sha, "private": bool(repo.token and not repo.gated)})
        if route["action"] == "tree":
            return self._tree(repo.commits[sha], inside, address, bucket)
        if not allowed and inside != "README.md":
            return _refusal(403 if given else 401, "GatedRepo")
        if repo.in_git and "/git/" not in address.path:  # the Hub serves small files itself, at another address
            return Reply(307, {"Location": address.path.replace("/resolve/", "/git/", 1), "X-Repo-Commit": sha})
        return self._resolve(repo.commits[sha].get(inside), inside, sha, request, repo.in_git)

    def _limit(self, kind, with_token):
        if (left := self._window + _WINDOW_SECONDS - time.monotonic()) < 0:
            self.requests, self._window = Counter(), time.monotonic()
        self.requests[kind] += 1
        if self.requests[kind] > _LIMITS[kind, with_token]:
            return Reply(429, {"RateLimit": f'"{kind}";r=0;t={int(left) + 1}'})
        return None

    def _tree(self, files, folder, address, bucket):
        query = {name: values[0] for name, values in parse_qs(address.query).items()}
        recursive, start = query.get("recursive", "").lower() == "true", int(query.get("cursor", 0))
        folders = _folders_of(tuple(files))
        if folder and folder not in folders and not bucket:
            return _refusal(404, "EntryNotFound")
        prefix = f"{folder}/" if folder else ""
        if bucket and recursive:  # a plain prefix, and no folders
            prefix, folders = folder, ()
        names = [n for n in sorted({*files, *folders}) if n.startswith(prefix)]
        names = [n for n in names if recursive or "/" not in n[len(prefix) :]]
        stop = start + self.page_size
        page = [
            {"type": "file" if n in files else "directory", "path": n, "size": len(files.get(n, b"")), "oid": "0" * 40}
            | ({"xetHash": _xet_hash(files[n])} if bucket and n in files else {})
            for n in names[start:stop]
        ]
        following = f'<{self.front.url}{address.path}?recursive={recursive}&cursor={stop}>; rel="next"'
        return _json(page, Link=following) if stop < len(names) else _json(page)

    def _resolve(self, data, name, sha, request, in_git):
        headers = {"X-Repo-Commit": sha}
        if data is None:
            return _refusal(404, "EntryNotFound", **headers)
        etag = etag_of(data)
        if in_git or name.endswith((".md", ".yaml")):
            return ranged(data, request, headers | {"ETag": etag})
        self._storage.blobs[path := f"/{etag[1:-1]}"] = data
        link = f"{self.cdn.url}{path}?Signature={self._storage.signature}"
        if request.command == "GET" and "Range" in request.headers:
            link += f"&range={quote(request.headers['Range'])}"
        headers |= {"X-Xet-Hash": _xet_hash(data)} if "/buckets/" in request.path else {}
        return Reply(302, headers | {"Location": link, "X-Linked-Etag": etag, "X-Linked-Size": len(data)})


_child = {}


def _start(home):
    assert "huggingface_hub" not in sys.modules  # it reads the environment on import
    hub, strays = Hub(), []
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(
        HF_ENDPOINT=hub.front.url, HF_HOME=home, HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1"
    )

    def stay_on_loopback(event, arguments):
        address = arguments[1] if event == "socket.connect" else arguments if event == "socket.getaddrinfo" else None
        if isinstance(address, tuple) and address[0] != "127.0.0.1":
            strays.append(address[0])
            raise RuntimeError(f"{address[0]} is not loopback")

    sys.addaudithook(stay_on_loopback)
    _child.update(hub=hub, strays=strays)


def _run(module, name, arguments):
    hub = _child["hub"]
    hub.reset()
    try:
        getattr(importlib.import_module(module), name).__wrapped__(hub=hub, **arguments)
    except BaseException as error:  # not every error survives a pickle
        raise AssertionError(repr(error)) from error
    assert not _child["strays"], _child["strays"]
    assert set(hub.unknown) <= {"/api/agent-harnesses"}, hub.unknown  # huggingface_hub's own, and optional


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (str(tmp_path_factory.mktemp("hf")),))
    process = pool.submit(os.getpid).result()
    try:
        yield pool
    finally:
        os.kill(process, 9)  # it may be stuck in the case that failed
        pool.shutdown()


def with_hub(test):
    """Runs the test in the process of the `hub` fixture. There `hub` is the `Hub`; other arguments are pickled."""

    @functools.wraps(test)
    def forwarded(hub, **arguments):
        hub.submit(_run, test.__module__, test.__name__, arguments).result()

    return forwarded
