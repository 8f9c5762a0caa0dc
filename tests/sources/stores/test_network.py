"""What must hold for S3, HTTP and the Hub alike, through a proxy that misbehaves."""

# ruff: noqa: F811
import gzip
import json
import logging
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamdata as sd
from tests.helpers.data import batch_rows, byte_ids, naive_rows, rows_of, sentences, write_jsonl, write_shards
from tests.helpers.hub import hub, with_hub  # noqa: F401
from tests.helpers.proxy import Proxy, Reply
from tests.helpers.web import FileServer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STORES = ("s3", "http", "hub")
on_every_store = pytest.mark.parametrize("store", STORES)


class Served(NamedTuple):
    data: Any
    options: dict
    lookups: Proxy
    reads: Proxy  # the same one, except on the Hub

    def source(self, **options):
        return sd.source(self.data, **self.options, **options)


@contextmanager
def serve(store, folder, hub, s3):
    if store == "hub":
        card = {"configs": [{"config_name": "default", "data_files": "part-*"}]}
        yield Served(hub.repo(folder, card).url, {}, hub.front, hub.cdn)
    elif store == "s3":
        with Proxy(s3.endpoint) as proxy:
            yield Served(f"{s3.upload(folder)}/part-*", {"storage_options": {"endpoint_url": proxy.url}}, proxy, proxy)
    else:
        with FileServer(folder) as files, Proxy(files.url) as proxy:
            yield Served(files.urls(proxy), {}, proxy, proxy)


def write_mixed(folder, files, each):
    """Plain, gzip, zstd and Parquet files in turn. Returns their records in order."""
    records = [{"text": text} for text in sentences(files * each, longest=60)]
    for number in range(files):
        part = records[number * each : (number + 1) * each]
        lines = "".join(json.dumps(record) + "\n" for record in part).encode()
        name = folder / f"part-{number:02} 강"
        if number % 4 == 3:
            pq.write_table(pa.Table.from_pylist(part), f"{name}.parquet", row_group_size=each // 3)
        else:
            suffix, pack = [(".jsonl", bytes), (".jsonl.gz", gzip.compress), (".jsonl.zst", zstd.compress)][number % 4]
            name.with_suffix(suffix).write_bytes(pack(lines))
    return records


def training(source):
    return source.shuffle(buffer=300).tokenize("bytes").pack(128).steps(40, global_batch_size=8, lanes=4)


@on_every_store
@with_hub
def test_a_mirror_gives_the_same_rows_and_resumes_the_same_state(hub, s3, store, tmp_path):
    records = write_mixed(tmp_path, files=4, each=600)
    on_disk = training(sd.source(tmp_path))
    expected = rows_of(on_disk)
    with serve(store, tmp_path, hub, s3) as served:
        source = served.source()
        assert list(source) == records
        for saving, loading in [(on_disk, training(source)), (training(source), on_disk)]:
            first, second = saving.loader(8), loading.loader(8)
            rows = batch_rows(islice(first, 13))
            second.load_state_dict(json.loads(json.dumps(first.state_dict())))
            assert rows + batch_rows(second) == expected


@on_every_store
@with_hub
def test_a_fifth_of_all_requests_failing_changes_nothing(hub, s3, store, tmp_path):
    records = write_mixed(tmp_path, files=24, each=700)
    expected = naive_rows([byte_ids(record["text"]) for record in records], 4096)
    hub.page_size = 4
    with serve(store, tmp_path, hub, s3) as served:
        served.reads.reset(rate=0.2, seed=5)
        served.lookups.reset(rate=0.2, seed=1)
        source = served.source(timeout=0.3)
        assert served.lookups.faults
        assert rows_of(source.tokenize("bytes").pack(4096)) == expected
        assert rows_of(training(source)) == rows_of(training(sd.source(tmp_path)))
        met = [getattr(fault, "status", fault) for fault in served.lookups.faults + served.reads.faults]
        assert set(met) == {"cut", "stall", "hang", "drop", 429, 500, 503}, met


@on_every_store
@with_hub
def test_three_errors_each_on_list_open_and_read(hub, s3, store, tmp_path):
    records = write_shards(tmp_path, 3000)
    with serve(store, tmp_path, hub, s3) as served:
        served.lookups.script(Reply(503), 3, lambda request: request.lists or store == "http")
        source = served.source()
        served.reads.script(Reply(500), 3, lambda request: request.start == 0)
        assert list(source) == records
        served.reads.script(Reply(502), 3)
        assert list(source) == records  # the second pass has the file open already
        log = served.lookups.faults + (served.reads.faults if store == "hub" else [])
        assert [fault.status for fault in log] == [503] * 3 + [500] * 3 + [502] * 3


@on_every_store
@pytest.mark.parametrize(("fault", "suffix"), [("cut", "gz"), ("stall", "zst")])
@with_hub
def test_a_read_goes_on_from_the_byte_where_it_broke(hub, s3, store, fault, suffix, tmp_path):
    records = [{"text": text} for text in sentences(12_000)]
    lines = "".join(json.dumps(record) + "\n" for record in records).encode()
    packed = gzip.compress(lines, 1) if suffix == "gz" else zstd.compress(lines, 1)
    (tmp_path / f"part-0.jsonl.{suffix}").write_bytes(packed)
    with serve(store, tmp_path, hub, s3) as served:
        loader = served.source(timeout=0.5, on_error="skip").loader(1000, collate_fn=list)
        served.reads.reset()
        served.reads.script(fault, 2)
        assert [record for batch in loader for record in batch] == records
        assert not loader.stats()["source"]["drops"]
        log = served.reads.log
        assert served.reads.faults == [fault] * 2
        assert [after.start for after in log[1:]] == [before.start + before.sent for before in log[:-1]]


@on_every_store
@with_hub
def test_requests_one_after_another_share_a_connection(hub, s3, store, tmp_path):
    records = write_shards(tmp_path, 3000)
    with serve(store, tmp_path, hub, s3) as served:
        source = served.source()
        assert list(source) == list(source) == records
        assert len(served.reads.log) >= 2 and len({request.port for request in served.reads.log}) == 1


@on_every_store
@with_hub
def test_retry_after_is_waited_out(hub, s3, store, tmp_path):
    records = write_shards(tmp_path, 10)
    with serve(store, tmp_path, hub, s3) as served:
        served.lookups.script(Reply(429, {"Retry-After": "0.4"}), 1)
        source = served.source()
        served.reads.script(Reply(429, {"Retry-After": "0.4"}), 1)
        assert list(source) == records
        logs = [served.lookups.log] + [served.reads.log] * (store == "hub")
        waits = [after.time - before.time for log in logs for before, after in pairwise(log) if before.fault]
        assert len(waits) == 2 and min(waits) >= 0.4


@on_every_store
@with_hub
def test_patience_ends_with_the_place_the_cause_and_the_remedy(hub, s3, store, tmp_path):
    write_shards(tmp_path, 10)
    with serve(store, tmp_path, hub, s3) as served:
        source = served.source(patience=0.5)
        served.reads.script(Reply(503))
        started = time.monotonic()
        with pytest.raises(sd.StorageError, match=r"part-000\.jsonl: gave up .*HTTP 503.*patience"):
            list(source)
        assert time.monotonic() - started >= 0.5
        assert 3 <= len(served.reads.faults) <= 8  # it backs off
        served.lookups.reset()
        served.lookups.script(Reply(429, {"Retry-After": "3000"}))
        with pytest.raises(sd.StorageError, match="told to wait 3000 s"):
            served.source()


@on_every_store
@pytest.mark.parametrize(("status", "named"), [(403, "access denied"), (404, "not found")])
@with_hub
def test_lasting_refusals_are_named_at_once(hub, s3, store, status, named, tmp_path):
    write_shards(tmp_path, 10)
    with serve(store, tmp_path, hub, s3) as served:
        source = served.source(on_error="skip")
        served.reads.script(Reply(status))
        with pytest.raises(sd.StorageError, match=rf"part-000\.jsonl: {named}"):
            list(source)
        assert len(served.reads.faults) <= 2  # S3 tries fresh credentials once
        served.lookups.reset()
        served.lookups.script(Reply(status))
        with pytest.raises(sd.StorageError, match=named):
            served.source()
        assert len(served.lookups.log) <= 2


@pytest.mark.parametrize("store", ["s3", "http"])
@pytest.mark.parametrize("word", ["new", "longer", ""])
@with_hub
def test_a_file_replaced_midway_is_an_error_and_never_a_blend(hub, s3, store, word, tmp_path):
    def version(word):
        return write_jsonl(tmp_path / "part-0.jsonl", [{"text": word * 3000}] * 1500 * bool(word)).read_bytes()

    version("old")
    with serve(store, tmp_path, hub, s3) as served:
        records = iter(served.source().steps(1500, global_batch_size=1, lanes=1))
        served.reads.script(Reply(503), when=lambda request: request.start > 2 << 20 and not replaced)
        replaced = False
        seen = [next(records)]
        data = version(word)
        if store == "s3":
            s3.client.put_object(Bucket=served.data.split("/")[2], Key="part-0.jsonl", Body=data)
        replaced = True
        with pytest.raises(sd.StorageError, match=r"part-0\.jsonl: the file was changed or replaced"):
            seen.extend(records)
        assert {record["text"] for record in seen} == {"old" * 3000}


@on_every_store
@with_hub
def test_read_ahead_is_concurrent_and_bounded(hub, s3, store, tmp_path):
    records = write_shards(tmp_path, 120, files=120, longest=600)
    with serve(store, tmp_path, hub, s3) as served:
        source = served.source()
        served.reads.reset()
        log = served.reads.log

        def held_back(request):
            """The first file asked for waits until others have been, and then a while for any more."""
            others = {asked.path for asked in log}
            return request.path == log[0].path and (len(others) < 8 or request.time < log[0].time + 0.5)

        served.reads.script(Reply(503), when=held_back)
        assert list(source) == records
        let_through = max(i for i, request in enumerate(log) if request.path == log[0].path)
        assert 8 <= len({request.path for request in log[:let_through]}) < 80


@on_every_store
@with_hub
def test_no_secret_reaches_a_state_a_repr_a_log_or_an_error(hub, s3, store, tmp_path):
    write_shards(tmp_path, 100)
    logged = []
    handler = logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger().addHandler(handler)
    with serve(store, tmp_path, hub, s3) as served:
        data, options, secret = served.data, dict(served.options), os.environ["AWS_SECRET_ACCESS_KEY"]
        if store == "s3":
            options["storage_options"] |= {"key": os.environ["AWS_ACCESS_KEY_ID"], "secret": secret}
        elif store == "hub":
            options["token"] = secret
        else:
            data = [f"{url.replace('//', f'//user:{secret}@')}?{secret}" for url in data]
            options["storage_options"] = {"headers": {"X-Key": secret}}
        stream = training(sd.source(data, patience=8, **options))
        shown = [repr(stream)]
        # A wait of over five seconds is logged.
        for faults in ([Reply(403)], [Reply(429, {"Retry-After": "5.1"})] * (store == "http") + [Reply(404)]):
            served.reads.reset()
            for fault in faults:
                served.reads.script(fault, 1 if fault.status == 429 else None)
            with pytest.raises(sd.StorageError) as caught:
                list(stream)
            shown.append(str(caught.getrepr(style="native")))
        served.reads.reset()
        served.reads.script("drop")
        with pytest.raises(sd.StorageError, match="gave up") as caught:
            list(sd.source(data, patience=0, **options))
        served.reads.reset()
        loader = stream.loader(8)
        next(iter(loader))
        shown += [str(caught.getrepr(style="native")), json.dumps(loader.state_dict()), str(loader.stats())]
    logging.getLogger().removeHandler(handler)
    assert store != "http" or any("Retrying for up to" in line for line in logged)
    assert not [text for text in shown + logged if secret in text or "Signature" in text]


SCRIPT = """
import json, sys
import streamdata as sd

def main():
    sources = {name: sd.source(data, **options) for name, (data, options) in json.loads(sys.argv[1]).items()}
    assert all(next(iter(source)) for source in sources.values())
    stream = sd.interleave(sources).tokenize("bytes").pack(64).steps(20, global_batch_size=4, lanes=2)
    for method in ("fork", "spawn", "forkserver"):
        print(json.dumps(method), flush=True)
        input()
        loader = stream.loader(4, num_workers=2, multiprocessing_context=method)
        print(json.dumps([row for batch in loader for row in batch["input_ids"].tolist()]), flush=True)
    input()
    global half_read
    half_read = [iter(source) for source in sources.values()]
    assert all(next(records) for records in half_read)

if __name__ == "__main__":
    main()
"""


@with_hub
def test_workers_after_a_read_in_the_parent_list_nothing_and_the_exit_is_clean(hub, s3, tmp_path):
    write_shards(folder := tmp_path / "data", 24_000, longest=200)  # too large for one request
    (script := tmp_path / "train.py").write_text(SCRIPT)
    mix = sd.interleave(dict.fromkeys(STORES, sd.source(folder)))
    expected = rows_of(mix.tokenize("bytes").pack(64).steps(20, global_batch_size=4, lanes=2))
    with serve("s3", folder, hub, s3) as a, serve("http", folder, hub, s3) as b, serve("hub", folder, hub, s3) as c:
        sources = {name: (one.data, one.options) for name, one in zip(STORES, (a, b, c), strict=True)}
        command = [
            sys.executable,
            "-Walways::ResourceWarning",
            "-Wignore:This DataLoader will create",
            str(script),
            json.dumps(sources),
        ]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, text=True, **pipes) as process:
            try:
                for method in ("fork", "spawn", "forkserver"):
                    assert process.stdout.readline() == f'"{method}"\n', process.stderr.read()
                    for one in (a, b, c):
                        one.lookups.reset()
                    print(file=process.stdin, flush=True)
                    assert json.loads(process.stdout.readline() or "0") == expected, method
                    assert all("/resolve/" in request.path for request in c.lookups.log), method
                    for one in (a, b):  # all are ranged reads, and none of one byte, as HTTP's look-up is
                        ranges = {request.headers.get("range") for request in one.lookups.log}
                        assert not ranges & {None, "bytes=0-0"}, method
                for one in (a, b, c):
                    one.reads.script("hang", when=lambda request: request.start > 500_000)
                _, complaints = process.communicate("\n", timeout=120)
            finally:
                process.kill()
    assert "hang" in a.reads.faults
    assert process.returncode == 0, complaints
    assert complaints == "", complaints
