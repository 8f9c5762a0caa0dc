"""How many requests the Hub gets, and its links and buckets."""

# ruff: noqa: F811
import os
import threading
from pathlib import Path
from unittest import mock

import pytest
import requests

import streamdata as sd
from tests.helpers.data import write_shards
from tests.helpers.hub import hub, with_hub  # noqa: F401

CARD = b"---\nconfigs: [{config_name: default, data_files: 'data/*'}]\n---\n"


@pytest.mark.parametrize(
    ("name", "card", "below", "count"),
    [
        ("data/{n:05}.jsonl", CARD, "", 20_000),
        ("data/{n:05}.jsonl", None, "", 3000),
        ("{folder}/{n:05}.jsonl", None, "/*/*.jsonl", 3000),
    ],
    ids=["card", "no card", "pattern"],
)
@with_hub
def test_a_listing_costs_a_request_a_page_and_is_kept_by_commit(hub, name, card, below, count, tmp_path):
    files = {name.format(n=n, folder=n // 100): b'{"n": %d}\n' % n for n in range(count)}
    repo = hub.repo(tmp_path)
    repo.commit_files(files | ({"README.md": card} if card else {}))
    for most in (count // 1000 + 3, 1):
        hub.reset()
        source = sd.source(repo.url + below)
        assert hub.requests["api"] <= most and hub.requests["resolvers"] <= 4, hub.requests
        assert f"{count} file(s)" in str(source.loader().state_dict())
    assert next(iter(source)) == {"n": 0}
    repo.commit_files({name.format(n=0, folder=0): b'{"n": "new"}\n'})
    assert list(sd.source(repo.url + below)) == [{"n": "new"}]


@with_hub
def test_a_damaged_or_unwritable_cache_costs_only_requests(hub, tmp_path):
    records = write_shards(tmp_path / "data", 6, files=3)
    repo = hub.repo(tmp_path / "data")
    assert list(sd.source(repo.url)) == records
    kept = list(Path(os.environ["HF_HOME"]).glob(f"assets/streamdata/*{repo.name[4:]}/{repo.branches['main']}/*"))
    assert kept
    for path in kept:
        path.write_bytes(path.read_bytes()[:-1])
    assert list(sd.source(repo.url)) == records
    for path in kept:
        path.unlink()
        path.mkdir()
    assert list(sd.source(repo.url)) == records


@with_hub
def test_the_test_hub_binds_links_to_ranges_and_keeps_its_limits(hub, tmp_path):
    write_shards(tmp_path, 10)
    repo, first = hub.repo(tmp_path), {"Range": "bytes=0-9"}
    link = requests.get(f"{hub.url}/datasets/{repo.name}/resolve/main/part-000.jsonl", headers=first).url
    assert [requests.get(link, headers=h).status_code for h in (first, {"Range": "bytes=10-19"})] == [206, 403]
    hub.requests["api"] = 499
    with pytest.raises(sd.StorageError, match=r"HTTP 429, and told to wait \d+ s"):
        sd.source(f"{repo.url}/*.jsonl", patience=5)


@with_hub
def test_a_file_costs_one_link_however_many_lanes_read_it(hub, tmp_path):
    records = write_shards(tmp_path, 3000, files=2, longest=600)
    source = sd.source(f"{hub.repo(tmp_path).url}/*.jsonl")
    for _ in range(2):
        hub.reset()
        assert len(list(source.shuffle().steps(100, global_batch_size=4, lanes=4))) == 400
        assert list(source) == records
        assert hub.requests == {"resolvers": 2} and len(hub.cdn.log) > 6
        hub.expire_links()


@with_hub
def test_files_that_the_hub_serves_itself(hub, tmp_path):
    records = write_shards(tmp_path, 3000)
    assert list(sd.source(hub.repo(tmp_path, in_git=True, token="hf_dummy").url, token="hf_dummy")) == records
    assert not hub.cdn.log


@with_hub
def test_a_token_that_vanishes_for_a_while_is_waited_for(hub, tmp_path):
    records = write_shards(tmp_path, 3000)
    with mock.patch.dict(os.environ, HF_TOKEN="hf_dummy"):
        source = sd.source(hub.repo(tmp_path, token="hf_dummy").url)
        assert list(source) == records
        hub.expire_links()
        renewal = threading.Timer(0.3, os.environ.update, kwargs={"HF_TOKEN": os.environ.pop("HF_TOKEN")})
        renewal.start()
        assert list(source) == records
        renewal.join()


@with_hub
def test_a_bucket(hub, tmp_path):
    hub.page_size = 2
    records = write_shards(tmp_path / "web/deep", 9000, files=3)
    others = write_shards(tmp_path / "website", 2, tag="other")
    bucket = hub.repo(tmp_path, kind="buckets")
    for below, expected in [("", records + others), ("/web", records), ("/web/*/*.jsonl", records)]:
        assert list(sd.source(bucket.url + below)) == expected
    url = f"{bucket.url}/web/deep/part-000.jsonl"
    source = sd.source(url)
    assert list(source) == records[:3000]
    bucket.commit_files({name: data.replace(b"doc", b"new") for name, data in bucket.commits.popitem()[1].items()})
    assert next(iter(sd.source(url)))["id"] == "new0"
    hub.expire_links()
    with pytest.raises(sd.StorageError, match="changed or replaced"):
        list(source)
    with pytest.raises(sd.ConfigError, match="a bucket has no revisions"):
        sd.source(url, revision="main")
    with pytest.raises(sd.StorageError, match="not found"):
        sd.source(f"{bucket.url}/absent")
