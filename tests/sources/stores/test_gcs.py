"""gs://, through the real gcsfs and an emulator on loopback."""

import gzip
import inspect
import threading
from datetime import datetime

import gcsfs
import pytest
from google.oauth2.credentials import Credentials

import streamdata as sd
from tests.helpers.data import write_shards
from tests.helpers.gcs import Gcs
from tests.sources.reading import read, refusal


@pytest.fixture
def served(tmp_path):
    records = write_shards(tmp_path / "web", 9000, files=3)
    with Gcs(tmp_path, page_size=2) as gcs:
        yield gcs, records


def test_files_folders_and_patterns_cost_one_request_a_read(served):
    gcs, records = served
    for path in ("", "/web", "/web/*.jsonl", "/**/part-*"):
        assert read(gcs.bucket + path, **gcs.options()) == records
    # For a plain name gcsfs races two requests, and the one that loses could be logged as part of the read.
    source = sd.source(f"{gcs.bucket}/web/part-001.*", **gcs.options())
    gcs.log.clear()
    assert list(source) == records[3000:6000]
    # An older gcsfs cannot ask for a generation, so there a lookup follows each read.
    each_read = [True] if "generation" in inspect.signature(gcsfs.GCSFileSystem.url).parameters else [True, False]
    assert [path.startswith("/download/") for path in gcs.log] == each_read, gcs.log
    assert "not found" in refusal(f"{gcs.bucket}/absent.jsonl", **gcs.options())


def test_new_metadata_is_no_replacement_and_new_content_is(served, tmp_path):
    gcs, records = served
    source, name = sd.source(gcs.bucket, **gcs.options()), "web/part-001.jsonl"
    gcs.label(name, storageClass="NEARLINE")
    assert list(source) == records
    gcs.put(name, (tmp_path / name).read_bytes().replace(b"doc", b"new"))
    with pytest.raises(sd.StorageError, match=r"part-001\.jsonl: the file was changed or replaced"):
        list(source)
    assert read(gcs.bucket, **gcs.options())[3000]["id"] == "new3000"
    gcs.remove(name)
    with pytest.raises(sd.StorageError, match=r"part-001\.jsonl: not found"):
        list(source)


def test_a_403_is_named_as_access_at_once(served):
    gcs, _ = served
    source = sd.source(gcs.bucket, **gcs.options())
    gcs.forbidden = True
    with pytest.raises(sd.StorageError, match=r"part-000\.jsonl: access denied \(HTTP 403\)"):
        list(source)
    for path in ("/web/part-000.jsonl", "/web/*.jsonl"):
        assert "access denied (HTTP 403)" in refusal(gcs.bucket + path, **gcs.options())


def test_credentials_are_needed_at_the_start_and_waited_for_later(served):
    gcs, records = served
    gcs.tokens, credentials = {"first"}, Credentials("first", expiry=datetime(2999, 1, 1))
    assert "credentials are missing or expired" in refusal(f"{gcs.bucket}/web/*", **gcs.options())
    source = sd.source(gcs.bucket, **gcs.options(credentials))
    gcs.tokens = {"second"}
    renewal = threading.Timer(0.3, setattr, [credentials, "token", "second"])
    renewal.start()
    assert list(source) == records
    renewal.join()


def test_a_file_that_the_server_unpacks_has_a_remedy(served, tmp_path):
    gcs, records = served
    gcs.put("a.jsonl.gz", gzip.compress((tmp_path / "web/part-000.jsonl").read_bytes()))
    gcs.label("a.jsonl.gz", contentEncoding="gzip")
    assert "Content-Encoding, remove that" in refusal(f"{gcs.bucket}/a.jsonl.gz", **gcs.options())
    gcs.label("a.jsonl.gz", contentEncoding=None)
    assert read(f"{gcs.bucket}/a.jsonl.gz", **gcs.options()) == records[:3000]
