"""Hub data sets, through the real clients and a Hub on loopback."""

# ruff: noqa: F811
import json
import os
from itertools import islice, pairwise
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamdata as sd
from tests.helpers.data import batch_rows, rows_of, write_jsonl, write_shards
from tests.helpers.hub import hub, with_hub  # noqa: F401
from tests.helpers.proxy import Reply
from tests.sources.reading import as_parquet, as_zip, put

TOKEN = "hf_dummy_token"


def card(**settings):
    return {"configs": [{"config_name": "default", **settings}]}


def by_datasets(repo, **options):
    import datasets

    return list(datasets.load_dataset(repo.name, revision=repo.branches["main"], streaming=True, **options))


def two_configs(hub, folder):
    records = {
        (name, split): write_shards(folder / name / split, 9, files=3, tag=f"{name}-{split}")
        for name in ("20231101.ko", "en")
        for split in ("train", "test")
    }
    configs = [
        {"config_name": name, "data_files": [{"split": s, "path": f"{name}/{s}/*"} for s in ("train", "test")]}
        for name in ("20231101.ko", "en")
    ]
    return hub.repo(folder, {"configs": configs}), records


@with_hub
def test_config_and_split_choose_the_files_that_datasets_reads(hub, tmp_path):
    hub.page_size = 2
    repo, records = two_configs(hub, tmp_path)
    for (config, split), expected in records.items():
        assert list(sd.source(repo.url, config=config, split=split)) == expected
    assert list(sd.source(f"{repo.url}/", config="en")) == by_datasets(repo, name="en", split="train")
    assert any("cursor=" in request.path for request in hub.front.log)


@with_hub
def test_without_a_card_the_splits_come_from_the_names(hub, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [{"text": "a"}])
    write_jsonl(tmp_path / "test.jsonl", [{"text": "b"}])
    repo = hub.repo(tmp_path)
    assert list(sd.source(repo.url)) == [{"text": "a"}]
    assert list(sd.source(repo.url, split="test")) == [{"text": "b"}]


def zipped(text):
    return as_zip({"inner.jsonl": json.dumps({"text": text})})


@pytest.mark.parametrize(
    ("names", "header", "options"),
    [
        ("b.jsonl a/c.json notes.txt .hidden/d.jsonl __x/e.jsonl f.JSONL g.bin", None, {}),
        ("data/train-00000-of-00001.jsonl data/dev-00000-of-00001.jsonl train.jsonl", None, {"split": "dev"}),
        ("train/a.jsonl train/b/c.jsonl valid/d.jsonl my_train_0.jsonl", {"license": "mit"}, {}),
        ("a.zip b.zip", None, {}),
        ("b.jsonl a.jsonl c.jsonl", card(data_files=["c.jsonl", "none*", "[ab].jsonl"]), {}),
        ("x/train.jsonl x/test.jsonl y/train.jsonl", card(data_dir="x"), {"split": "test"}),
        (
            "x/a.jsonl y/deep/b.jsonl y/c.jsonl",
            {
                "configs": [
                    {"config_name": "x", "data_files": "x/*"},
                    {"config_name": "y", "data_dir": "y", "default": 1},
                ]
            },
            {},
        ),
    ],
)
@with_hub
def test_every_layout_gives_the_records_that_datasets_gives(hub, names, header, options, tmp_path):
    for name in names.split():
        put(tmp_path / name, zipped(name) if name.endswith(".zip") else json.dumps({"text": name}) + "\n")
    repo = hub.repo(tmp_path, header)
    assert list(sd.source(repo.url, **options)) == by_datasets(repo, **{"split": "train"} | options)


@with_hub
def test_a_split_without_files_has_a_remedy_that_works(hub, tmp_path):
    records = write_shards(tmp_path / "data", 3)
    splits = [{"split": "train", "path": "data/*"}, {"split": "test", "path": "moved/*"}]
    repo = hub.repo(
        tmp_path, {"configs": [card(data_files="data/*")["configs"][0], {"config_name": "b", "data_files": splits}]}
    )
    with pytest.raises(sd.ConfigError, match="with a pattern below the data set, without config and split"):
        sd.source(repo.url, config="b", split="test")
    assert list(sd.source(f"{repo.url}/data/*")) == records


@with_hub
def test_a_data_set_that_needs_a_script_has_remedies_that_work(hub, tmp_path):
    records = write_shards(tmp_path / "main/raw", 3)
    repo = hub.repo(tmp_path / "main")
    put(tmp_path / "main" / f"{repo.name.split('/')[1]}.py", "raise SystemExit")
    repo.commit(tmp_path / "main")
    put(tmp_path / "converted/en/train/0000.parquet", as_parquet(records))
    repo.commit(tmp_path / "converted", branch="refs/convert/parquet")
    with pytest.raises(sd.ConfigError, match=r"made by a script.*with a pattern") as caught:
        sd.source(repo.url, config="en")
    converted = str(caught.value).split()[-1].removesuffix(".").replace("CONFIG/SPLIT", "en/train")
    assert list(sd.source(converted)) == list(sd.source(f"{repo.url}/raw/*.jsonl")) == records


@with_hub
def test_files_folders_and_patterns_below_a_data_set(hub, tmp_path):
    repo, records = two_configs(hub, tmp_path)
    english = records["en", "test"] + records["en", "train"]
    assert list(sd.source(f"{repo.url}/en/train/*.jsonl")) == records["en", "train"]
    assert all("en%2Ftrain" in request.path for request in hub.front.log if request.lists)
    assert list(sd.source(f"{repo.url}/en")) == records["en", "train"]
    assert list(sd.source(f"{repo.url}/en/**/*.jsonl")) == english
    assert list(sd.source([f"{repo.url}/en/test/part-00{n}.jsonl" for n in (0, 1)])) == english[:6]
    for missing in ("fr/*.jsonl", "en/nothing.jsonl"):
        with pytest.raises(sd.StorageError, match=r"no file matches|not found"):
            sd.source(f"{repo.url}/{missing}")


@with_hub
def test_odd_characters_in_names(hub, tmp_path):
    names = ["a b#1.jsonl", "c%20d.jsonl", "lang=ko/강@물+.jsonl"]
    for name in names:
        write_jsonl(tmp_path / "data" / name, [{"text": name}])
    repo = hub.repo(tmp_path)
    for url in (repo.url, f"{repo.url}/data"):
        assert [record["text"] for record in sd.source(url)] == names


@with_hub
def test_revisions(hub, tmp_path):
    old, new, side = (write_shards(tmp_path / tag, 3, tag=tag) for tag in ("old", "new", "side"))
    repo = hub.repo(tmp_path / "old")
    first = repo.branches["main"]
    repo.commit(tmp_path / "new")
    repo.commit(tmp_path / "side", branch="refs/convert/parquet")
    assert list(sd.source(repo.url)) == new
    assert list(sd.source(repo.url, revision=first)) == list(sd.source(f"{repo.url}@{first}/*.jsonl")) == old
    for spelled in ("refs/convert/parquet", "refs%2Fconvert%2Fparquet"):
        assert list(sd.source(f"{repo.url}@{spelled}")) == list(sd.source(f"{repo.url}@{spelled}/*.jsonl")) == side
    with pytest.raises(sd.ConfigError, match="Give only one"):
        sd.source(f"{repo.url}@main", revision=first)
    with pytest.raises(sd.ConfigError, match="Make each revision a source"):
        sd.source([f"{repo.url}@{first}/*.jsonl", f"{repo.url}/*.jsonl"])


@pytest.mark.parametrize("below", ["", "/*.jsonl"])
@with_hub
def test_a_later_upload_changes_neither_the_run_nor_its_resume(hub, below, tmp_path):
    def training(data):
        return sd.source(data).tokenize("bytes").pack(64).steps(30, global_batch_size=4, lanes=2)

    write_shards(tmp_path / "old", 300, files=3)
    write_shards(tmp_path / "new", 400, files=4, seed=1)
    expected, repo = rows_of(training(tmp_path / "old")), hub.repo(tmp_path / "old")
    pinned, loader = repo.branches["main"], training(repo.url + below).loader(4)
    repo.commit(tmp_path / "new")
    rows = batch_rows(islice(loader, 7))
    for _ in range(2):  # the second state must carry the commit on
        state = json.dumps(loader.state_dict())
        assert pinned in state
        loader = training(repo.url + below).loader(4)
        loader.load_state_dict(json.loads(state))
        rows += batch_rows(islice(loader, 9))
    assert rows == expected[: 25 * 4]
    assert rows_of(training(repo.url + below)) == rows_of(training(tmp_path / "new"))


@pytest.mark.parametrize("indent", [None, 2])
@with_hub
def test_a_cards_field(hub, indent, tmp_path):
    records = [{"text": f"record {i}"} for i in range(5)]
    (tmp_path / "train.json").write_text(json.dumps({"version": 1, "data": records}, indent=indent))
    repo = hub.repo(tmp_path, card(field="data"))
    assert list(sd.source(repo.url)) == records == by_datasets(repo, split="train")


@with_hub
def test_a_cards_columns_and_filters_are_honoured_and_part_of_the_state(hub, tmp_path):
    table = pa.table({"text": [f"t{i}" for i in range(40)], "score": list(range(40)), "other": [0] * 40})
    pq.write_table(table, tmp_path / "train.parquet", row_group_size=8)
    settings = {"columns": ["text"], "filters": [["score", ">=", 29]]}
    repo = hub.repo(tmp_path, card(**settings))
    expected = [{"text": f"t{i}"} for i in range(29, 40)]
    assert list(sd.source(repo.url)) == expected
    assert list(sd.source(repo.url, columns=["score"])) == [{"score": i} for i in range(29, 40)]
    loader, mirror = (s.loader(collate_fn=list) for s in (sd.source(repo.url), sd.source(tmp_path, **settings)))
    next(iter(loader))
    mirror.load_state_dict(loader.state_dict())
    assert [record for batch in mirror for record in batch] == expected[1:]
    with pytest.raises(sd.StateError, match="filters"):
        sd.source(tmp_path).loader().load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected"),
    [
        ("train.csv", "a:b\nx,1:y\n", {"sep": ":"}, [{"a": "x,1", "b": "y"}]),
        ("train.tsv", "a\tb\nx\ty\n", {}, [{"a": "x", "b": "y"}]),
        ("train.txt", "one\ntwo", {"sample_by": "document"}, [{"text": "one\ntwo"}]),
        ("train.csv", "x,y\n", {"column_names": ["a", "b"]}, [{"a": "x", "b": "y"}]),  # only datasets knows this one
    ],
)
@with_hub
def test_other_settings_of_a_card(hub, name, content, settings, expected, tmp_path):
    (tmp_path / name).write_text(content)
    assert list(sd.source(hub.repo(tmp_path, card(**settings)).url)) == expected


@with_hub
def test_mistakes_are_named(hub, tmp_path):
    repo, _ = two_configs(hub, tmp_path)
    for data, options, error, message in [
        (repo.url, {}, sd.ConfigError, r"Set config to one of: 20231101\.ko, en"),
        (repo.url, {"config": "fr"}, sd.ConfigError, r"'fr' not found.*'en'"),
        (repo.url, {"config": "en", "split": "tran"}, sd.ConfigError, "Did you mean 'train'"),
        (repo.url, {"revision": "v2"}, sd.StorageError, "revision 'v2' not found"),
        (f"{repo.url}/en", {"config": "en"}, sd.ConfigError, "has no card with configs"),
        ([repo.url, str(tmp_path)], {}, sd.ConfigError, "cannot be part of a list"),
        ("hf://datasets/org/absent", {}, sd.StorageError, "Check the name.*HF_TOKEN"),
        ("hf://datasets/org/absent", {"token": TOKEN}, sd.StorageError, "not found.*Check the name"),
        (hub.repo(tmp_path / "nothing", {"license": "mit"}).url, {}, sd.ConfigError, "data files"),
    ]:
        with pytest.raises(error, match=message):
            sd.source(data, **options)


@pytest.mark.parametrize("gated", [False, True])
@with_hub
def test_a_token_opens_a_closed_data_set_and_goes_to_the_hub_alone(hub, gated, tmp_path):
    records = write_shards(tmp_path, 5)
    repo = hub.repo(tmp_path, {"license": "mit"}, token=TOKEN, gated=gated)
    for token in (None, "hf_another"):
        with pytest.raises(sd.StorageError, match="HF_TOKEN"):
            list(sd.source(repo.url, token=token))
    assert list(sd.source(repo.url, token=TOKEN)) == records
    assert list(sd.source(repo.url, storage_options={"token": TOKEN})) == records
    with mock.patch.dict(os.environ, HF_TOKEN=TOKEN):
        assert list(sd.source(repo.url)) == records
    assert hub.cdn.log and not any("authorization" in request.headers for request in hub.cdn.log)
    with pytest.raises(sd.StorageError, match="line break") as caught:
        sd.source(repo.url, token=f"{TOKEN}\n")
    assert TOKEN not in str(caught.value)


@with_hub
def test_a_signed_link_is_used_until_it_expires(hub, tmp_path):
    records = write_shards(tmp_path, 3000)
    source = sd.source(hub.repo(tmp_path).url)
    for _ in range(2):
        hub.reset()
        assert list(source) == list(source) == records
        assert len(hub.front.log) == 1 < len(hub.cdn.log)
        hub.expire_links()


@pytest.mark.parametrize("fault", [Reply(503), "hang", "stall", "cut"])
@with_hub
def test_every_request_of_the_resolution_may_fail_once(hub, fault, tmp_path):
    """`datasets` would take a card that it cannot fetch for none, and so read other files."""

    def first_time(request):
        return [(earlier.method, earlier.path) for earlier in hub.front.log].count((request.method, request.path)) == 1

    records = write_shards(tmp_path / "chosen", 4, files=2)
    write_shards(tmp_path / "other", 4, tag="other")
    (tmp_path / ".huggingface.yaml").write_text(json.dumps(card(data_files="chosen/*")))
    repo = hub.repo(tmp_path, {"license": "mit"})
    hub.front.script(fault, when=first_time)
    assert list(sd.source(repo.url, timeout=0.15)) == records


@with_hub
def test_a_card_that_stays_out_of_reach_is_an_error(hub, tmp_path):
    write_shards(tmp_path, 4)
    repo = hub.repo(tmp_path)
    hub.front.script(Reply(503), when=lambda request: request.path.endswith(".huggingface.yaml"))
    with pytest.raises(sd.StorageError, match=r"gave up.*HTTP 503"):
        sd.source(repo.url, patience=0.2)


@with_hub
def test_offline_mode_is_named_at_once(hub, tmp_path):
    write_shards(tmp_path, 4)
    with (
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        pytest.raises(sd.StorageError, match="switched off by HF_HUB_OFFLINE"),
    ):
        sd.source(hub.repo(tmp_path).url, patience=1)
    assert not hub.front.log


@with_hub
def test_the_hubs_own_rate_limit_header_is_waited_out(hub, tmp_path):
    records = write_shards(tmp_path, 4)
    source = sd.source(f"{hub.repo(tmp_path).url}/*.jsonl")
    hub.front.script(Reply(429, {"RateLimit": '"resolvers";r=0;t=1'}), 1)
    assert list(source) == records
    assert [after.time - before.time >= 1 for before, after in pairwise(hub.front.log) if before.fault] == [True]
