"""Hive partitions, against pyarrow, and tables whose log says which files count."""

import io
import json
import uuid
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamdata as sd
from tests.helpers.proxy import Proxy
from tests.sources.reading import as_jsonl, as_parquet, assert_resumes, put, read, refusal

ROWS = [
    {"text": f"line {n}", "score": n % 5, "lang": ("en", "nb", "pt/BR 1%")[n % 3], "year": 2020 + n % 2}
    for n in range(30)
]


@pytest.fixture(scope="module")
def hive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hive") / "run=7"
    pq.write_to_dataset(pa.Table.from_pylist(ROWS), folder, ["lang", "year"])
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"columns": ["lang"]},
        {"filters": [("lang", "=", "pt/BR 1%")]},
        {"filters": [("year", ">", 2020), ("lang", "not in", ["en"]), ("score", "<", 3)], "columns": ["text", "year"]},
        {"filters": [[("lang", "=", "en")], [("year", "=", 2021), ("score", ">=", 4)]]},
        {"filters": [("score", "=", 1)]},
    ],
)
def test_partitions_are_columns_and_filters_as_in_pyarrow(hive, options):
    expected = pq.read_table(hive, **options).to_pylist()
    for data in (hive, hive / "**/*.parquet", hive / "lang=*/*/*", sorted(hive.rglob("*.parquet"))):
        assert read(data, **options) == expected != []


def test_other_partitions_are_not_fetched_and_take_no_share_of_the_lanes(hive, s3):
    with Proxy(s3.endpoint) as proxy:
        options = {"filters": [("lang", "=", "nb")], "storage_options": {"endpoint_url": proxy.url}}
        source = sd.source(s3.upload(hive), **options)
        assert sorted(row["text"] for row in source) == sorted(row["text"] for row in ROWS if row["lang"] == "nb")
        assert all(request.lists or "nb" in request.path for request in proxy.log)
        assert len({row["text"] for row in source.steps(5, global_batch_size=2, lanes=2)}) == 10


def test_later_stages_see_the_columns_and_a_run_resumes(hive):
    def make():
        return sd.source(hive, filters=[("year", "=", 2020)]).format("{{ lang }}: {{ text }}").tokenize("bytes")

    assert bytes(next(iter(make()))["input_ids"][:-1].tolist()) == b"en: line 0"
    assert_resumes(lambda: make().pack(16), [3])


def test_partitions_of_jsonl_with_nulls_and_a_records_own_value(tmp_path):
    put(tmp_path / "month=01/a.jsonl", as_jsonl([{"n": 1}, {"n": 2, "month": "January"}]))
    put(tmp_path / "month=__HIVE_DEFAULT_PARTITION__/a.jsonl", as_jsonl([{"n": 3}]))
    assert read(tmp_path) == [{"n": 1, "month": 1}, {"n": 2, "month": "January"}, {"n": 3, "month": None}]
    assert read(tmp_path, filters=[("month", "<", 2)], columns=["n"]) == [{"n": 1}, {"n": 2}]
    assert "filters work on Parquet" in refusal(tmp_path, filters=[("month", "=", 1), ("n", "=", 1)])


def test_a_column_that_the_files_hold_too_is_filtered_in_them_so_that_states_keep_their_files(tmp_path):
    for code in ("007", "008"):
        put(tmp_path / f"code={code}/a.parquet", as_parquet([{"code": code, "kept": code}]))
    assert read(tmp_path, filters=[("code", "=", "007")], columns=["code"]) == [{"code": "007"}]
    put(tmp_path / "code=x/a.parquet", as_parquet([{"code": "x"}]))
    assert "3 file(s)" in sd.source(tmp_path, filters=[("code", "=", "x")]).loader().state_dict()["run"]


def test_split_chooses_a_partition_of_that_name(tmp_path):
    for split in ("train", "test"):
        put(tmp_path / f"split={split}/a.jsonl", as_jsonl([{"n": 1}]))
    assert read(tmp_path, split="train") == [{"n": 1, "split": "train"}]


def test_filters_that_fit_no_partition_are_named(hive):
    assert "no partition passes the filters. One of them has lang='en'" in refusal(hive, filters=[("lang", "=", "sv")])
    assert "'year' has values such as 2020, 2021" in refusal(hive, filters=[("year", "=", "2020")])


class Delta:
    """Writes a table by the Delta protocol."""

    def __init__(self, folder):
        self.folder, self.versions, self.files = folder, 0, 0
        self.commit({"protocol": {"minReaderVersion": 1}}, {"metaData": {"configuration": {}}})

    def add(self, *ids, **partition):
        self.files += 1
        name = "".join(f"{key}={quote(value)}/" for key, value in partition.items())
        name += f"part-{uuid.UUID(int=self.files)}.parquet"
        put(self.folder / name, as_parquet([{"id": number} for number in ids]))
        return {"add": {"path": quote(name, safe="/="), "partitionValues": partition}}

    def commit(self, *actions):
        self.versions += 1
        return put(self.folder / f"_delta_log/{self.versions - 1:020}.json", as_jsonl(actions))

    def checkpoint(self, *added):
        strings = pa.map_(pa.string(), pa.string())
        schema = pa.schema(
            {
                "add": pa.struct({"path": pa.string(), "partitionValues": strings}),
                "protocol": pa.struct({"minReaderVersion": pa.int32()}),
                "metaData": pa.struct({"configuration": strings}),
            }
        )
        table = pa.Table.from_pylist([{"protocol": {"minReaderVersion": 1}}, *added], schema)
        pq.write_table(table, data := io.BytesIO())
        for commit in (self.folder / "_delta_log").iterdir():
            commit.unlink()
        put(self.folder / f"_delta_log/{self.versions - 1:020}.checkpoint.parquet", data.getvalue())


def removal(added):
    return {"remove": {"path": added["add"]["path"]}}


def test_a_delta_table_gives_its_newest_rows_however_it_is_named(s3, tmp_path):
    table = Delta(tmp_path / "table")
    table.commit(first := table.add(1, 2, 3))
    table.commit(table.add(1, 3), removal(first))
    table.add(9)  # by a writer that never committed
    for root in (tmp_path, s3.upload(tmp_path)):
        for path in ("table", "", "table/*.parquet", "**"):
            assert read(f"{root}/{path}", storage_options=s3.options) == [{"id": 1}, {"id": 3}]


def test_a_partitioned_delta_table_from_its_checkpoint(tmp_path):
    table = Delta(tmp_path)
    table.commit(old := table.add(1, 2, lang="en"), kept := table.add(3, lang="pt BR"))
    table.checkpoint(old, kept)
    table.commit(removal(old), table.add(2, lang="en"), kept, removal(kept))
    assert read(tmp_path) == [{"id": 2, "lang": "en"}, {"id": 3, "lang": "pt BR"}]
    assert read(tmp_path, filters=[("lang", "!=", "en")]) == [{"id": 3, "lang": "pt BR"}]
    assert read(tmp_path / "lang=en") == read(tmp_path / "lang=en/*") == [{"id": 2}]


def test_a_delta_tables_schema_keeps_digits_as_text(tmp_path):
    table, fields = Delta(tmp_path), [{"name": "code", "type": "string"}, {"name": "year", "type": "integer"}]
    table.commit({"metaData": {"schemaString": json.dumps({"fields": fields})}}, table.add(1, code="007", year="2024"))
    assert read(tmp_path) == read(tmp_path / "**/*.parquet") == [{"id": 1, "code": "007", "year": 2024}]


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ({"add": {"path": "a.parquet", "deletionVector": {"cardinality": 1}}}, "Delta table with deletion vectors"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "Delta table with column mapping"),
        ({"protocol": {"readerFeatures": ["catalogManaged"]}}, "Delta table with the feature catalogManaged"),
        ({"add": {"path": "file:///elsewhere/a.parquet"}}, "files outside its folder"),
        ({"add": {"path": "gone.parquet"}}, "file gone.parquet is missing"),
        ({"add": {"size": 1}}, "Delta log is damaged"),
    ],
)
def test_a_delta_table_that_cannot_be_read_rightly_is_refused_by_name(action, cause, tmp_path):
    table = Delta(tmp_path)
    table.commit(table.add(1), action)
    assert cause in refusal(tmp_path)


def test_a_delta_log_that_is_cut_or_has_a_gap_is_refused(tmp_path):
    table = Delta(tmp_path)
    middle = table.commit(added := table.add(1))
    table.commit(table.add(2))
    for content in (json.dumps(added)[:-5], ""):
        put(middle, content)
        assert f"{middle}: this part of the Delta log is damaged" in refusal(tmp_path)
    middle.unlink()
    assert "log has a gap" in refusal(tmp_path / "*.parquet")


@pytest.mark.parametrize(("sign", "kind"), [("metadata/v2.metadata.json", "Iceberg"), (".hoodie/1.commit", "Hudi")])
def test_other_tables_are_refused_by_name(sign, kind, tmp_path):
    put(tmp_path / "data/a.parquet", as_parquet([{"id": 1}]))
    put(tmp_path / sign, "{}")
    assert f"{kind} table" in refusal(tmp_path)
