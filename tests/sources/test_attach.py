"""`attach` gives each record its own row of the attached files, and changes nothing else."""

# ruff: noqa: F811
import gzip
import io
import json
import os
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import streamdata as sd
from tests.helpers.hub import hub, with_hub  # noqa: F401
from tests.helpers.records import ids_in
from tests.helpers.web import FileServer
from tests.sources.reading import (
    COMPRESSORS,
    as_csv,
    as_jsonl,
    as_parquet,
    assert_resumes,
    put,
    read,
    read_counted,
    records,
    refusal,
    sizes,
)

ROWS = records(400)
PARTS = {"en/part.0": ROWS[:300], "en/part.1": ROWS[300:301], "ko/part.0": ROWS[301:]}


def as_npy(values, **options):
    np.save(data := io.BytesIO(), np.asarray(values), **options)
    return data.getvalue()


def score_of(row):
    return int(row["id"]) * 7 % 10


def scores(rows):
    return [{"id": row["id"], "score": score_of(row)} for row in rows]


WRITERS = {
    "jsonl": lambda rows: b"\n" + as_jsonl(rows).replace(b"\n", b"\n \r\n", 9),
    "jsonl.gz": lambda rows: gzip.compress(as_jsonl(rows)),
    "parquet": lambda rows: as_parquet(rows, row_group_size=45),
    "npy": lambda rows: as_npy(np.array([(row["score"],) for row in rows], dtype=[("score", ">i4")])),
}


def write_corpus(folder, documents="jsonl", attached="jsonl"):
    for name, rows in PARTS.items():
        put(folder / f"documents/{name}.{documents}", WRITERS[documents](rows))
        put(folder / f"scores/{name}.{attached}", WRITERS[attached](scores(rows)))
    return folder / "documents", {"q": folder / "scores"}


@pytest.fixture
def small_units():
    with sizes(unit=900, block=700):
        yield


@pytest.mark.parametrize("attached", WRITERS)
@pytest.mark.parametrize("documents", ["jsonl", "jsonl.gz", "parquet"])
def test_each_record_gets_its_row_in_the_order_that_it_has_without(tmp_path, small_units, documents, attached):
    path, attach = write_corpus(tmp_path, documents, attached)
    for rest in (lambda s: s, lambda s: s.shuffle(20).steps(60, global_batch_size=9, lanes=3)):
        joined = list(rest(sd.source(path, attach=attach)))
        assert [row.pop("q")["score"] for row in joined] == list(map(score_of, joined))
        assert joined == list(rest(sd.source(path)))


def write_published(folder):
    """Gives each layout's documents, attached folders and records."""
    spans = [{"id": row["id"], "attributes": {"hq": [[0, len(row["text"]), score_of(row) / 8]]}} for row in ROWS[:9]]
    pages = [{"raw_content": row["text"]} for row in ROWS[:9]]
    signals = [{"id": f"2023-06/0000/{n}", "quality_signals": {"words": [[0, 5, n]]}} for n in range(9)]
    for n, language in enumerate(["de", "en", "fr"]):
        part = slice(3 * n, 3 * n + 3)
        put(folder / f"dolma/documents/cc/c.{n}.json.gz", gzip.compress(as_jsonl(ROWS[part])))
        put(folder / f"dolma/attributes/hq/cc/c.{n}.json.gz", gzip.compress(as_jsonl(spans[part])))
        name = f"2023-06/0000/{language}_head"
        put(folder / f"rp/documents/{name}.json.gz", gzip.compress(as_jsonl(pages[part])))
        put(folder / f"rp/quality_signals/{name}.signals.json.gz", gzip.compress(as_jsonl(signals[part])))
        put(folder / f"web/documents/CC_{n}.jsonl.zst", COMPRESSORS["zst"](as_jsonl(pages[part])))
        put(folder / f"web/scores/CC_{n}.npy", as_npy(np.arange(9, dtype="f4")[part] / 4))
        put(folder / f"web/topics/CC_{n}__choice.npy", as_npy(np.arange(9)[part]))
        put(folder / f"web/logits/CC_{n}__logits.npy", as_npy(np.arange(18, dtype="f2").reshape(9, 2)[part]))
    arrays = [{"score": n / 4, "topic": n, "logits": [2 * n, 2 * n + 1]} for n in range(9)]
    return [
        ("dolma/documents", {"q": "dolma/attributes/hq"}, [a | {"q": b} for a, b in zip(ROWS, spans, strict=False)]),
        ("rp/documents", {"q": "rp/quality_signals"}, [a | {"q": b} for a, b in zip(pages, signals, strict=True)]),
        (
            "web/documents",
            {"score": "web/scores", "topic": "web/topics", "logits": "web/logits"},
            [a | b for a, b in zip(pages, arrays, strict=True)],
        ),
    ]


def below(root, folders):
    return {name: f"{root}/{folder}" for name, folder in folders.items()}


def test_published_layouts_on_disk_in_a_bucket_and_on_the_web(tmp_path, s3):
    layouts, bucket = write_published(tmp_path), s3.upload(tmp_path)
    with FileServer(tmp_path) as server:
        for documents, folders, expected in layouts:
            assert read(tmp_path / documents, attach=below(tmp_path, folders)) == expected
            for root in (tmp_path, bucket):
                assert (
                    read(f"{root}/{documents}", attach=below(bucket, folders), storage_options=s3.options) == expected
                )
            urls = [url for url in server.urls() if f"/{documents}/" in url]
            assert read(urls, attach=below(server.url, folders)) == expected
            lists = {name: [url for url in server.urls() if f"/{one}/" in url] for name, one in folders.items()}
            assert read(urls, attach=lists) == expected
        (tmp_path / "web/topics/CC_2__choice.npy").unlink()
        assert "documents/CC_2.jsonl.zst is missing" in refusal(urls, attach=below(server.url, folders))


@with_hub
def test_a_layout_on_the_hub(hub, tmp_path):
    documents, folders, expected = write_published(tmp_path)[2]
    repo = hub.repo(tmp_path)
    assert read(f"{repo.url}/{documents}", attach=below(repo.url, folders)) == expected


def test_a_part_of_the_documents_finds_its_files_in_the_whole_folder(tmp_path):
    path, attach = write_corpus(tmp_path)
    for part, rows in {
        "ko": ROWS[301:],
        "en/part.1.jsonl": ROWS[300:301],
        "*/part.0.*": ROWS[:300] + ROWS[301:],
    }.items():
        assert [row["q"] for row in read(path / part, attach=attach)] == scores(rows)


def test_files_beside_the_documents_single_files_and_bare_values(tmp_path):
    path = put(tmp_path / "a.jsonl", as_jsonl(ROWS[:3]))
    put(tmp_path / "a__choice.npy", as_npy([5, 6, 7]))
    assert [row["q"] for row in read(path, attach={"q": tmp_path})] == [5, 6, 7]
    put(tmp_path / "a__rounded.npy", as_npy(["x", "y", "z"]))
    assert "a__choice.npy and" in refusal(path, attach={"q": tmp_path}) and "pattern" in refusal(
        path, attach={"q": tmp_path}
    )
    assert [row["q"] for row in read(path, attach={"q": tmp_path / "*__rounded.npy"})] == ["x", "y", "z"]
    assert [row["q"] for row in read(path, attach={"q": put(tmp_path / "b.jsonl", "0.5\n0\nnull\n")})] == [0.5, 0, None]
    assert [row["q"] for row in read(path, attach={"q": put(tmp_path / "e.json", "[0.5, 0, 2]")})] == [0.5, 0, 2]
    numbered = put(tmp_path / "c.jsonl", as_jsonl([{"id": 0}, {"id": 1}]))
    assert read(numbered, attach={"q": put(tmp_path / "d.csv", as_csv(scores(ROWS[:2])))})[1]["q"]["id"] == "1"


def test_a_filter_reaches_into_the_spans_of_published_attributes(tmp_path):
    documents, folders, _ = write_published(tmp_path)[0]
    kept = sd.source(tmp_path / documents, attach=below(tmp_path, folders)).filter(field="q.attributes.hq.0.2", ge=0.75)
    assert [row["id"] for row in kept] == [row["id"] for row in ROWS[:9] if score_of(row) >= 6]


def test_files_of_a_readers_format_pair_less_their_extension_and_never_share_a_partner(tmp_path):
    put(tmp_path / "crawl/a.0.warc.gz", gzip.compress(b"x\ny\n"))
    put(tmp_path / "crawl/b.warc", "z\n")
    put(tmp_path / "scores/a.0.npy", as_npy([1, 2]))
    put(tmp_path / "scores/b.warc.jsonl", "3\n")
    options = {"reader": lambda file: ({"line": line} for line in file), "attach": {"q": tmp_path / "scores"}}
    assert [row["q"] for row in read(tmp_path / "crawl", **options)] == [1, 2, 3]
    put(tmp_path / "crawl/a.0.wet", "v\nw\n")
    assert "a.0.npy fits both" in refusal(tmp_path / "crawl", **options)


def test_an_empty_file_needs_an_attached_file_without_rows(tmp_path):
    path, attach = write_corpus(tmp_path)
    put(path / "en/part.1.jsonl", b"")
    assert "part.1.jsonl: it has 0 records, but its attached file" in refusal(path, attach=attach)
    for nothing in (b"", gzip.compress(b""), as_npy([])):
        put(attach["q"] / "en/part.1.jsonl", nothing)
        assert len(read(path, attach=attach)) == 399


def test_a_missing_file_names_both(tmp_path):
    path, attach = write_corpus(tmp_path)
    (tmp_path / "scores/en/part.1.jsonl").unlink()
    message = refusal(path, attach=attach)
    assert f"{path}/en/part.1.jsonl" in message and f"{tmp_path}/scores/en/part.1" in message


@pytest.mark.parametrize("attached", WRITERS)
@pytest.mark.parametrize("documents", ["jsonl", "jsonl.gz", "parquet"])
def test_another_number_of_rows_names_both_files(tmp_path, small_units, documents, attached):
    path = put(tmp_path / f"a.{documents}", WRITERS[documents](ROWS[:300]))
    for count in (100, 299, 301):
        side = put(tmp_path / f"b.{attached}", WRITERS[attached](scores(ROWS[:count])))
        message = refusal(path, attach={"q": side}, on_error="skip")
        assert all(str(part) in message for part in (path, side, "300 records", f"{count} rows")), message


@pytest.mark.parametrize("documents", ["jsonl", "parquet"])
def test_another_id_is_never_skipped_even_if_no_stage_needs_the_ids(tmp_path, small_units, documents):
    rows = scores(ROWS)
    rows[250], rows[251] = rows[251], rows[250]
    path, side = put(tmp_path / f"a.{documents}", WRITERS[documents](ROWS)), put(tmp_path / "b.jsonl", as_jsonl(rows))
    with pytest.raises(sd.DataError, match=rf"{path}, \w+ \d+: .*'250'.*{side}, line 251, is '251'"):
        list(sd.source(path, attach={"q": side}, columns=["text"], on_error="skip").tokenize("bytes"))


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz"])
@pytest.mark.parametrize("attached_ending", ["jsonl", "jsonl.gz"])
def test_a_bad_line_on_either_side_costs_only_its_record(tmp_path, small_units, ending, attached_ending):
    def damaged(name, rows, line):
        lines = as_jsonl(rows).splitlines(keepends=True)
        lines[line] = b'{"cut\n'
        return put(tmp_path / name, gzip.compress(b"".join(lines)) if name.endswith(".gz") else b"".join(lines))

    path = damaged(f"a.{ending}", ROWS, 200)
    side = damaged(f"b.{attached_ending}", [{"score": score_of(row)} for row in ROWS], 150)
    assert f"{path}, line 151: its attached file {side}, line 151: invalid JSON" in refusal(path, attach={"q": side})
    kept, stats = read_counted(sd.source(path, attach={"q": side}, on_error="skip"))
    assert kept == [row | {"q": {"score": score_of(row)}} for row in ROWS if row["id"] not in {"150", "200"}]
    assert stats["drops"] == {"invalid_json": 2}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (as_npy(np.array([{}, {}], dtype=object), allow_pickle=True), "Save numbers or strings"),
        (as_npy(np.asfortranarray(np.ones((2, 3)))), "row-major"),
        (as_npy([1, 2])[:-3], "does not fit its shape"),
        (gzip.compress(b"1\n2\n")[:-9], "truncated"),
    ],
    ids=["objects", "by column", "cut array", "cut gzip"],
)
def test_an_unreadable_attached_file_is_named(tmp_path, data, cause):
    message = refusal(put(tmp_path / "a.jsonl", as_jsonl(ROWS[:2])), attach={"q": put(tmp_path / "b", data)})
    assert f"a.jsonl: its attached file {tmp_path}/b: " in message and cause in message


def test_columns_filters_and_records_go_together_with_attached_names(tmp_path):
    path, attach = write_corpus(tmp_path, "parquet", "npy")
    expected = [{"text": row["text"], "q": {"score": score_of(row)}} for row in ROWS]
    assert read(path, attach=attach, columns=["text"]) == read(path, attach=attach, columns=["text", "q"]) == expected
    assert read(path, attach=attach, columns=["q"]) == [{"q": row["q"]} for row in expected]
    chosen = read(path, attach=attach, columns=["text"], filters=[("id", "in", ["7", "299", "350"])])
    assert chosen == [expected[n] for n in (7, 299, 350)]
    assert "Use the filter transform" in refusal(path, attach=attach, filters=[("q.score", ">", 3)])
    assert "under another name" in refusal(path, attach={"text": attach["q"]}, columns=["id"])
    nested = put(tmp_path / "n.jsonl", as_jsonl([{"pages": ROWS[:2]}, {"pages": ROWS[2:3]}]))
    side = put(tmp_path / "s.jsonl", as_jsonl(scores(ROWS[:3])))
    assert [row["q"] for row in read(nested, records="pages", attach={"q": side})] == scores(ROWS[:3])


def test_a_filter_on_an_attached_field_fetches_no_further_column(tmp_path):
    """The other column is damaged, so reading it would fail."""
    rows = [{"text": row["text"], "other": "marker" * 9} for row in ROWS]
    data = as_parquet(rows, compression="none", write_statistics=False, write_page_checksum=True)
    path = put(tmp_path / "a.parquet", data.replace(b"marker", b"broken"))
    source = sd.source(path, attach={"q": put(tmp_path / "b.jsonl", as_jsonl(scores(ROWS)))})
    documents = source.filter(field="q.score", ge=5).tokenize("bytes")
    texts = [bytes(document["input_ids"][:-1].tolist()).decode() for document in documents]
    assert texts == [row["text"] for row in ROWS if score_of(row) >= 5]
    with pytest.raises(sd.DataError, match="corrupt"):
        list(source)


@pytest.mark.parametrize("documents", ["jsonl", "jsonl.gz", "parquet"])
def test_runs_that_add_change_and_remove_attached_files_use_each_record_once(tmp_path, small_units, documents):
    path, attach = write_corpus(tmp_path, documents, "jsonl.gz")
    other = write_corpus(tmp_path / "other", documents, "npy")[1]
    seen, state = [], None
    for lanes, attached in enumerate([{}, attach, {"r": other["q"]}, {}], 2):
        stream = sd.source(path, attach=attached).shuffle(30).epochs(1, global_batch_size=4, lanes=lanes)
        loader = (stream.continue_from(state) if state else stream).loader(4)
        seen += ids_in(islice(loader, 25))
        state = loader.state_dict()
    assert Counter(seen) == Counter(row["id"] for row in ROWS)


def test_workers_and_resumes_give_the_same_rows(tmp_path):
    path, attach = write_corpus(tmp_path, "parquet", "jsonl.gz")

    def make():
        kept = sd.source(path, attach=attach).filter(field="q.score", ge=5)
        return kept.shuffle(20).epochs(2, global_batch_size=20, lanes=3)

    assert Counter(ids := ids_in(make().loader(20))) == {row["id"]: 2 for row in ROWS if score_of(row) >= 5}
    assert ids_in(make().loader(20, num_workers=2)) == ids
    assert_resumes(make, [3, 14], 20)


def test_a_state_follows_a_mirror_and_refuses_other_scores(tmp_path):
    path, attach = write_corpus(tmp_path, attached="npy")
    mirror, mirrored = write_corpus(tmp_path / "mirror", attached="npy")
    loader = sd.source(path, attach=attach).loader(10)
    next(iter(loader))
    state = json.loads(json.dumps(loader.state_dict()))
    (resumed := sd.source(mirror, attach=mirrored).loader(10)).load_state_dict(state)
    assert ids_in(resumed) == [row["id"] for row in ROWS[10:]]
    put(mirrored["q"] / "en/part.0.npy", WRITERS["npy"]([{"score": 1}] * 300))
    for changed in (mirrored, {}):
        with pytest.raises(sd.StateError, match=r"attach\.q"):
            sd.source(mirror, attach=changed).loader(10).load_state_dict(state)


def test_a_count_in_bookmarks_is_not_used_for_other_scores_of_the_same_size(tmp_path):
    path, attach = write_corpus(tmp_path, attached="npy")

    def length():
        kept = sd.source(path, attach=attach).filter(field="q.score", ge=5)
        return len(kept.epochs(1, global_batch_size=1, bookmarks=tmp_path / "bookmarks"))

    assert length() == 200
    os.utime(put(attach["q"] / "ko/part.0.npy", WRITERS["npy"]([{"score": 9}] * 99)), (1, 1))
    assert length() == 150 + 99


def test_a_config_starts_attached_paths_at_its_own_folder(tmp_path):
    write_corpus(tmp_path)
    (tmp_path / "scores").rename(tmp_path / "2024")
    config = put(tmp_path / "a.yaml", "sources:\n  web:\n    path: documents\n    attach:\n      q: 2024\n")
    assert [row["q"] for row in sd.from_config(config)] == scores(ROWS)
    assert list(sd.from_config(config, ["sources.web.attach.q=null"])) == ROWS
    with pytest.raises(sd.ConfigError, match="give each folder a name"):
        sd.from_config(put(config, "sources:\n  web: {path: documents, attach: scores}\n"))
