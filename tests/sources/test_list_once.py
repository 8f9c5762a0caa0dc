"""A job lists a source once, and a config's sources side by side."""

# ruff: noqa: F811
import json
import re
import sys
import threading
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import pytest

import streamdata as sd
from tests.helpers.data import write_shards
from tests.helpers.gcs import Gcs
from tests.helpers.hub import hub, with_hub  # noqa: F401
from tests.helpers.jobs import ROOT, finished, kill, run_script, started, torchrun
from tests.helpers.proxy import Proxy, Reply
from tests.helpers.s3 import free_port
from tests.helpers.web import FileServer

JOB = ROOT / "tests" / "sources" / "jobs" / "listing.py"
BUILD = """
import sys
from streamdata.cli.arguments import load_config

load_config(sys.argv[1], None)
assert "torch" not in sys.modules
"""


def bucket_for(s3, proxy, folder):
    for name in ("retried", "alone", "a", "b", "twice", "abandoned"):
        write_shards(folder / "data" / name, 2, files=2)
    return {"folder": str(folder), "bucket": s3.upload(folder / "data"), "options": {"endpoint_url": proxy.url}}


def listings(proxy):
    return Counter(re.search(r"prefix=(\w+)", request.path)[1] for request in proxy.log if request.lists)


def found_by(rank, folder):
    return json.loads((folder / f"found{rank}.json").read_text())


@with_hub
def test_ranks_under_torchrun_share_each_listing_and_never_an_old_one(hub, s3, tmp_path):
    write_shards(web := tmp_path / "web", 5, files=5)
    with Proxy(s3.endpoint) as proxy, FileServer(web) as files, Proxy(files.url) as front:
        settings = bucket_for(s3, proxy, tmp_path) | {"job": "torchrun", "urls": files.urls(front)}
        with torchrun(3, "--max-restarts=1", JOB, json.dumps(settings | {"hub": hub.repo(web).url})) as job:
            finished(job)
    common = {"retried": [3], "a": [2], "b": [2], "urls": [5], "hub": [5], "absent": True, "twice": [2, 3]}
    assert [found_by(rank, tmp_path) for rank in range(3)] == [common, common, common | {"alone": [2]}]
    assert listings(proxy) == {"retried": 2, "alone": 1, "a": 1, "b": 1, "absent": 1, "twice": 2}
    assert sum(request.headers["range"] == "bytes=0-0" for request in front.log) == 5
    assert hub.requests == {"api": 3, "resolvers": 4 + 3 * 5}  # the cards once, and each rank's links


def test_other_launchers_share_through_the_process_group_and_outlive_a_dead_rank(s3, tmp_path):
    with Proxy(s3.endpoint) as proxy, ExitStack() as stack:
        settings, asked, ranks = (
            bucket_for(s3, proxy, tmp_path) | {"job": "group", "port": free_port()},
            threading.Event(),
            [],
        )
        proxy.script("hang", 1, lambda request: "prefix=abandoned" in request.path and not asked.set())
        for rank in range(2):
            with mock.patch.dict("os.environ", RANK=str(rank)):
                ranks.append(stack.enter_context(started([sys.executable, JOB, json.dumps(settings)])))
        assert asked.wait(200)
        kill(ranks[1])
        (tmp_path / "asked.1").touch()
        finished(ranks[0])
    assert found_by(0, tmp_path) == {"a": [2], "twice": [3], "abandoned": [2]}
    assert listings(proxy) == {"a": 1, "twice": 2, "abandoned": 2}


def test_a_configs_sources_are_listed_side_by_side_and_the_first_mistake_keeps_its_line(tmp_path):
    write_shards(tmp_path / "data", 6, files=6)
    with FileServer(tmp_path / "data") as files, Proxy(files.url) as proxy:
        lines = [f"  s{number}: {{path: '{url}', patience: 20}}" for number, url in enumerate(files.urls(proxy))]
        nested = ["sources:", *lines[:3], "  inner:", "    sources:", *(f"    {line}" for line in lines[3:])]
        (config := tmp_path / "run.yaml").write_text("\n".join(nested))
        proxy.script(Reply(503), when=lambda _: len({request.path for request in proxy.log}) < 6)
        assert len(list(sd.from_config(config))) == 6
        for number in (3, 5):
            (tmp_path / f"data/part-00{number}.jsonl").unlink()
        with pytest.raises(sd.StorageError, match=r"run\.yaml(:|, line )7.*s3\.path.*part-003\.jsonl: not found"):
            sd.from_config(config)


@with_hub
def test_a_new_process_lists_every_kind_of_store_side_by_side(hub, s3, tmp_path):
    write_shards(data := tmp_path / "data", 4)
    repos = [hub.repo(data) for _ in range(3)]

    def too_soon(_):
        return not all(any(repo.name in request.path for request in hub.front.log) for repo in repos)

    hub.front.script(Reply(503), when=too_soon)
    with FileServer(data) as files, Gcs(data) as gcs:
        sources = {f"hub{number}": {"path": repo.url, "patience": 30} for number, repo in enumerate(repos)} | {
            "s3": {"path": s3.upload(data), "storage_options": s3.options},
            "web": {"path": files.urls()},
            "gcs": {"path": gcs.bucket, **gcs.options()},
        }
        (config := tmp_path / "run.yaml").write_text(json.dumps({"sources": sources}))
        run_script("-c", BUILD, config)
