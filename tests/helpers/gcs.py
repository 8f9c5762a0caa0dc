"""Google Cloud Storage's JSON API on loopback, as far as the real gcsfs needs it to list and read one bucket."""

import gzip
import itertools
import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from tests.helpers.web import Reply, Server, ranged

_ROUTE = re.compile(r"(?P<download>/download)?/storage/v1/b/(?P<bucket>[^/]+)(?P<objects>/o(?:/(?P<name>.*))?)?")


def _error(status, message):
    return Reply(status, body=json.dumps({"error": {"code": status, "message": message}}).encode())


def _json(value):
    return Reply(200, {"Content-Type": "application/json"}, json.dumps(value).encode())


class Gcs(Server):
    """Only `generation` follows a file's content; `etag` and `updated` follow its metadata too."""

    bucket = "gs://corpus"

    def __init__(self, folder, page_size=1000):
        self._objects, self._ticks, self._page_size = {}, itertools.count(1), page_size
        self.tokens, self.forbidden, self.log = None, False, []  # with no tokens, the bucket is public
        for path in sorted(Path(folder).rglob("*.*")):
            self.put(path.relative_to(folder).as_posix(), path.read_bytes())
        super().__init__()

    def options(self, token="anon"):
        return {"storage_options": {"endpoint_url": self.url, "token": token, "project": "test"}}

    def put(self, name, data):
        self._objects[name] = data, {"name": name, "size": str(len(data)), "generation": str(next(self._ticks))}
        self.label(name)

    def label(self, name, **metadata):
        tick = next(self._ticks)
        updated = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=tick)).strftime("%Y-%m-%dT%H:%M:%S.000Z")
        self._objects[name][1].update(metadata, metageneration=str(tick), etag=f"tag{tick}", updated=updated)

    def remove(self, name):
        del self._objects[name]

    def answer(self, request):
        self.log.append(request.path)
        address = urlsplit(request.path)
        route, query = _ROUTE.fullmatch(address.path), {k: v[0] for k, v in parse_qs(address.query).items()}
        if self.tokens is not None and request.headers.get("Authorization", "")[7:] not in self.tokens:
            return _error(401, "Anonymous caller does not have access.")
        if self.forbidden:
            return _error(403, "The caller does not have storage.objects.get access.")
        if route is None or route["bucket"] != "corpus":
            return _error(404, "The specified bucket does not exist.")
        if not route["objects"]:
            return _json({"kind": "storage#bucket", "name": "corpus"})
        if not route["name"]:
            return self._list(query)
        data, facts = self._objects.get(unquote(route["name"]), (None, {}))
        if data is None or query.get("generation", facts["generation"]) != facts["generation"]:
            return _error(404, "No such object.")
        if not route["download"]:
            return _json(facts)
        if facts.get("contentEncoding") == "gzip":  # served unpacked and whole, whatever the range
            return Reply(200, {}, gzip.decompress(data))
        return ranged(data, request, {})

    def _list(self, query):
        prefix, start = query.get("prefix", ""), int(query.get("pageToken", 0))
        names = [name for name in self._objects if name.startswith(prefix)]
        if query.get("delimiter"):
            names = [prefix + "".join(name[len(prefix) :].partition("/")[:2]) for name in names]
        names, stop = sorted(set(names)), start + min(self._page_size, int(query.get("maxResults", 1000)))
        page = {
            "kind": "storage#objects",
            "items": [self._objects[name][1] for name in names[start:stop] if name in self._objects],
            "prefixes": [name for name in names[start:stop] if name not in self._objects],
        }
        return _json(page | ({"nextPageToken": str(stop)} if stop < len(names) else {}))
