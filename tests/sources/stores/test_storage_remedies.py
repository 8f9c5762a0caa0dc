"""Each refusal of a path or a store names a remedy. Here it is followed, and must then work."""

import os
import resource
from contextlib import contextmanager

import datasets
import pytest
from typer.testing import CliRunner

import streamdata as sd
from streamdata.cli import app
from tests.helpers.data import write_shards
from tests.helpers.proxy import Proxy, Reply
from tests.helpers.web import FileServer
from tests.sources.reading import put, read, refusal


@contextmanager
def no_file_left_to_open():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("store", ["disk", "http", "s3"])
def test_too_many_open_files_is_named_and_not_waited_for(store, s3, tmp_path):
    records = write_shards(tmp_path, 4)
    with FileServer(tmp_path) as files, Proxy(s3.endpoint) as proxy:
        files.headers = {"Connection": "close"}
        proxy.keeps_connections = False
        data = {"disk": tmp_path, "http": files.urls(), "s3": f"{s3.upload(tmp_path)}/part-000.jsonl"}[store]
        options = {"storage_options": {"endpoint_url": proxy.url}} if store == "s3" else {}
        assert read(data, **options) == records
        source = sd.source(data, **options)
        with no_file_left_to_open():
            with pytest.raises(sd.StorageError, match=r"part-000\.jsonl: too many open files.*ulimit -n"):
                list(source)
            if store != "s3":
                assert "too many open files" in refusal(data)
        assert list(source) == records


@pytest.mark.parametrize(
    ("swap", "cause"),
    [(os.mkdir, "is a directory"), (lambda path: os.symlink(path, path), "in a circle"), (id, "was removed")],
)
def test_something_else_in_a_files_place(swap, cause, tmp_path):
    records, path = write_shards(tmp_path / "data", 4), tmp_path / "data/part-000.jsonl"
    source = sd.source(path)
    path.rename(tmp_path / "kept")
    swap(path)
    with pytest.raises(sd.StorageError, match=rf"part-000\.jsonl: .*{cause}"):
        list(source)
    if path.is_dir():
        path.rmdir()
    (tmp_path / "kept").replace(path)
    assert list(source) == records


def test_a_replaced_file_that_is_put_back_resumes(tmp_path):
    records, path = write_shards(tmp_path, 40, files=2), tmp_path / "part-001.jsonl"
    original, loader = path.read_bytes(), sd.source(tmp_path).loader(collate_fn=list)
    path.write_bytes(original * 2)
    seen = []
    with pytest.raises(sd.StorageError, match="Put the original back and resume"):
        seen.extend(record for batch in loader for record in batch)
    path.write_bytes(original)
    resumed = sd.source(tmp_path).loader(collate_fn=list)
    resumed.load_state_dict(loader.state_dict())
    assert seen + [record for batch in resumed for record in batch] == records


def test_remedies_for_paths(tmp_path, caplog):
    records = write_shards(tmp_path / "data/deep", 4)
    file = tmp_path / "data/deep/part-000.jsonl"
    assert "Remove them, or give the folder" in refusal(file, split="train")
    assert "Remove them" in refusal(file, config="en")
    assert read(tmp_path, split="train") == records
    assert read(file) == records
    assert "** reaches into subfolders" in refusal(tmp_path / "*.jsonl")
    assert "as in a/**/*.json" in refusal(tmp_path / "da**/*.jsonl?x**")
    assert read(tmp_path / "**/*.jsonl") == records
    assert "use multiply" in refusal([file, file])
    assert len(list(sd.source(file).multiply(2))) == 8
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "Save the data to a file" in refusal(pipe)
    put(tmp_path / "data/deep/more.data", file.read_bytes())
    assert read(tmp_path / "data/deep") == records and "give a pattern" in caplog.text
    assert read(tmp_path / "data/deep/*") == records * 2


def test_remedies_for_objects_and_saved_splits(tmp_path):
    records = [{"text": "a"}]
    assert "dicts in a list" in refusal(iter(records)) and read(records) == records
    splits = datasets.DatasetDict(dev=datasets.Dataset.from_list(records))
    assert "Pass split= as one of: dev" in refusal(splits)
    splits.save_to_disk(tmp_path)
    assert "Choose from: dev" in refusal(tmp_path)
    assert read(splits, split="dev") == read(tmp_path, split="dev") == records


def test_an_export_that_did_not_finish(tmp_path):
    records, out = write_shards(tmp_path / "data", 4), tmp_path / "out"
    export = ["export", str(put(tmp_path / "run.yaml", "sources: {web: {path: data}}")), str(out)]
    assert CliRunner().invoke(app, export).exit_code == 0
    (out / "_SUCCESS").rename(out / "_INCOMPLETE")
    assert "Run it again with --overwrite" in refusal(out)
    assert CliRunner().invoke(app, [*export, "--overwrite"]).exit_code == 0
    assert read(out) == records


def test_more_patience_outlasts_a_fault(tmp_path):
    records = write_shards(tmp_path, 4)
    with FileServer(tmp_path) as files, Proxy(files.url) as proxy:
        proxy.script(Reply(503), 3)
        assert "raise the source's patience" in refusal(files.urls(proxy), patience=0)
        assert read(files.urls(proxy), patience=60) == records


def test_credentials_moved_out_of_an_s3_address(s3, tmp_path):
    records, url = write_shards(tmp_path, 4), s3.upload(tmp_path)
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    assert "to storage_options" in refusal(url.replace("//", f"//{key}:{secret}@"), storage_options=s3.options)
    assert read(url, storage_options=s3.options | {"key": key, "secret": secret}) == records
