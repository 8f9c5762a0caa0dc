"""Plain HTTP servers with their quirks, and the other file systems of fsspec."""

import importlib.util
import time
import uuid
from email.utils import formatdate
from itertools import pairwise

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import streamdata as sd
from tests.helpers.data import write_jsonl, write_shards
from tests.helpers.proxy import Proxy, Reply
from tests.helpers.web import FileServer, unused_url


@pytest.mark.parametrize("headers", [{}, {"ETag": None}, {"Content-Length": None}])
def test_a_server_without_ranges(headers, tmp_path):
    records = write_shards(tmp_path, 15_000)
    with FileServer(tmp_path, ranges=False, headers=headers) as files:
        assert list(sd.source(files.urls())) == records


def test_a_body_without_a_length_that_is_cut_is_not_taken_for_the_file(tmp_path):
    records = write_shards(tmp_path, 10)
    first_line = (tmp_path / "part-000.jsonl").read_bytes().splitlines(keepends=True)[0]
    with FileServer(tmp_path, ranges=False, headers={"Content-Length": None}) as files, Proxy(files.url) as proxy:
        proxy.script(Reply(200, {"Content-Length": None}, first_line), 1)
        assert list(sd.source(files.urls(proxy))) == records


def test_a_large_file_without_ranges_is_refused(tmp_path):
    with FileServer(tmp_path) as files, Proxy(files.url) as proxy:
        proxy.script(Reply(200, {"Content-Length": 1 << 30}))
        with pytest.raises(sd.StorageError, match="does not serve byte ranges"):
            sd.source(f"{proxy.url}/large.jsonl")


def test_an_empty_file_among_others(tmp_path):
    records = write_shards(tmp_path, 4)
    (tmp_path / "empty.jsonl").touch()
    with FileServer(tmp_path) as files, Proxy(files.url) as proxy:
        assert list(sd.source(files.urls())) == records
        proxy.script(Reply(416, body=b"a page of text"), when=lambda request: "empty" in request.path)
        assert list(sd.source(files.urls(proxy))) == records


def test_a_signed_link_keeps_its_query_and_its_format(tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    with FileServer(tmp_path) as files, Proxy(files.url) as proxy:
        proxy.script(Reply(403), when=lambda request: not request.path.endswith("?sig=a*b.json"))
        assert list(sd.source(f"{proxy.url}/table.csv?sig=a*b.json")) == [{"a": "1", "b": "2"}]


def test_headers_are_sent_and_authorization_stays_with_its_host(tmp_path):
    records = write_shards(tmp_path, 4)
    with FileServer(tmp_path) as files, Proxy(files.url) as first, Proxy(files.url) as second:
        first.script(Reply(401), when=lambda request: request.headers.get("authorization") != "Bearer dummy")
        first.script(Reply(302, {"Location": files.urls(second)[0]}))
        with pytest.raises(sd.StorageError, match=r"access denied.*headers"):
            sd.source(files.urls(first))
        assert (
            list(sd.source(files.urls(first), storage_options={"headers": {"Authorization": "Bearer dummy"}}))
            == records
        )
        assert second.log and not any("authorization" in request.headers for request in second.log)


def test_retry_after_as_a_date(tmp_path):
    records = write_shards(tmp_path, 4)
    with FileServer(tmp_path) as files, Proxy(files.url) as proxy:
        until = int(time.time()) + 2
        proxy.script(Reply(503, {"Retry-After": "soon"}), 1)
        proxy.script(Reply(503, {"Retry-After": formatdate(until, usegmt=True)}), 1)
        assert list(sd.source(files.urls(proxy))) == records
        assert time.time() >= until


def test_patience_counts_from_the_last_byte_that_came(tmp_path):
    records = write_shards(tmp_path, 400)
    with FileServer(tmp_path) as files, Proxy(files.url) as proxy:
        source = sd.source(files.urls(proxy), patience=0)
        proxy.reset()
        proxy.script("cut", 8)
        assert list(source) == records
        assert len(proxy.log) == 9 and all(a.start < b.start for a, b in pairwise(proxy.log))


def test_a_host_that_cannot_be_reached_gets_a_short_wait_unless_patience_is_set(monkeypatch):
    monkeypatch.setattr("streamdata.sources.stores.retry._FIRST_CONTACT_SECONDS", 0.05)
    with unused_url() as closed:
        for options in ({}, {"patience": 0.6}):
            started = time.monotonic()
            with pytest.raises(sd.StorageError, match="gave up"):
                sd.source(f"{closed}/a.jsonl", **options)
        assert time.monotonic() - started >= 0.6


def test_bad_links_are_named_without_their_secrets(tmp_path):
    with FileServer(tmp_path) as files, Proxy(files.url) as proxy, unused_url() as closed:
        proxy.script(Reply(302, {"Location": "/again?key=hidden"}))
        for url, headers, message in [
            (f"{proxy.url}/a.jsonl", {}, "redirects in a circle"),
            (f"{files.url}/a.jsonl", {"X-Key": "hidden\n"}, "line break"),
            (f"{files.url}/a.jsonl?key=hidden", {}, "not found"),
            (f"{closed}/a.jsonl?hidden", {}, "gave up.*refused"),
            (f"{closed.replace('//', '//user:hidden/x@')}/a.jsonl", {}, "not a valid URL"),
        ]:
            with pytest.raises(sd.StorageError, match=message) as caught:
                sd.source(url, storage_options={"headers": headers}, patience=0)
            assert "hidden" not in str(caught.value)


@pytest.fixture
def in_memory(tmp_path):
    records, folder = write_shards(tmp_path, 6000, files=3), f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(f"{tmp_path}/", folder, recursive=True)
    yield folder, records
    fsspec.filesystem("memory").rm(folder, recursive=True)


def test_another_fsspec_url_is_a_mirror_too(in_memory, tmp_path):
    folder, records = in_memory
    assert list(sd.source(folder)) == list(sd.source(f"{folder}/*.jsonl")) == records
    assert list(sd.source(f"{folder}/part-000.jsonl")) == records[:2000]
    on_disk, mirror = (sd.source(data).loader(100, collate_fn=list) for data in (tmp_path, folder))
    next(iter(on_disk))
    mirror.load_state_dict(on_disk.state_dict())
    assert next(iter(mirror)) == records[100:200]
    with pytest.raises(sd.StorageError, match="not found"):
        sd.source(f"{folder}/absent.jsonl")


def test_a_replaced_fsspec_file_is_an_error(in_memory, tmp_path):
    url = f"{in_memory[0]}/part-000.jsonl"
    source = sd.source(url)
    fsspec.filesystem("memory").pipe(url, (tmp_path / "part-000.jsonl").read_bytes().replace(b"doc", b"new"))
    with pytest.raises(sd.StorageError, match="changed or replaced"):
        list(source)


class Flaky(MemoryFileSystem):
    protocol, store, cachable = "flaky", {}, False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("flaky://", "memory://"))

    def cat_file(self, *arguments, **options):
        if self.storage_options["failures"]:
            self.storage_options["failures"] -= 1
            raise RuntimeError(f"no route with {self.storage_options['auth']}")
        return super().cat_file(*arguments, **options)


def test_an_fsspec_backend_is_retried_and_its_options_are_not_quoted(tmp_path):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    Flaky().pipe("flaky://a.jsonl", write_jsonl(tmp_path / "a.jsonl", [{"n": 1}]).read_bytes())
    options = {"failures": 3, "auth": {"password": "hidden"}}
    assert list(sd.source("flaky://a.jsonl", storage_options=options)) == [{"n": 1}]
    with pytest.raises(sd.StorageError, match=r"gave up.*no route") as caught:
        list(sd.source("flaky://a.jsonl", storage_options=options, patience=0))
    assert "hidden" not in str(caught.value)


@pytest.mark.skipif(importlib.util.find_spec("adlfs") is not None, reason="adlfs is installed")
def test_a_missing_package_is_named():
    with pytest.raises(sd.ConfigError, match=r"a package is missing.*adlfs"):
        sd.source("az://bucket/a.jsonl")


def test_an_unknown_scheme_is_named():
    with pytest.raises(sd.ConfigError, match=r"s4://bucket/a.jsonl: Protocol not known: s4"):
        sd.source("s4://bucket/a.jsonl")
