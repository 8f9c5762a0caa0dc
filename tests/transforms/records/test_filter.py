import datetime
import json
import pickle
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamdata as sd
from tests.helpers.data import byte_ids, rows_of
from tests.tokenization.helpers import source_of, with_stats


def filtered(folder, texts, **rules):
    records, stats = with_stats(source_of(folder, [{"text": text} for text in texts]).filter(**rules))
    return [record["text"] for record in records], stats["drops"]


@pytest.mark.parametrize(
    ("rules", "kept", "dropped", "reason"),
    [
        ({"min_chars": 3}, ["abc", "가나🙂"], ["", "가나"], "min_chars"),
        ({"max_chars": 2}, ["", "가🙂"], ["abc"], "max_chars"),
        (
            {"script": "hangul", "min_script_ratio": 0.1},
            ["가" + " " * 9],
            ["가" + "a" * 10, "ㄱㄴ", ""],
            "min_script_ratio",
        ),
        ({"script": "latin", "max_script_ratio": 0.5}, ["a가", "×÷", ""], ["aé가"], "max_script_ratio"),
        ({"regex": r"\d mg"}, ["take 5 mg daily"], ["5mg"], "regex"),
        ({"regex": re.compile("mg", re.IGNORECASE)}, ["MG"], ["g"], "regex"),
        ({"not_regex": "^#"}, ["a #"], ["# a"], "not_regex"),
        ({"terms": ["혈압", "a.c", "🙂"]}, ["고혈압은", "a.c", "x🙂"], ["혈 압", "abc", "A.C"], "terms"),
        ({"terms": ["Mri"], "ignore_case": True}, ["뇌 MRI", "mri"], ["CT"], "terms"),
        (
            {"translation_pair": ["hangul", "latin"]},
            ["고혈압(Hypertension)은", "Anemia (빈혈)", "비타민 B12(cobalamin)", "간（liver）", "세로토닌(5-HT)"],
            ["고혈압 Hypertension", "고혈압(높은 혈압)", "서울(2004)", "f(x) 함수", "간(liver"],
            "translation_pair",
        ),
    ],
)
def test_each_text_rule_counts_its_drops(tmp_path, rules, kept, dropped, reason):
    assert filtered(tmp_path, dropped + kept, **rules) == (kept, {reason: len(dropped)})


def test_length_and_hangul_share_equal_plain_python(tmp_path):
    rng = random.Random(0)
    letters = "\uabff\uac00\ud7a3\ud7af\ud7b0" + "ㄱ🙂 \n" + "abcdefghij" * 2
    texts = ["".join(rng.choices(letters, k=rng.randint(90, 110))) for _ in range(2000)]
    long = [text for text in texts if len(text) >= 100]
    kept = [text for text in long if sum("\uac00" <= c <= "\ud7af" for c in text) / len(text) >= 0.1]
    drops = {"min_chars": len(texts) - len(long), "min_script_ratio": len(long) - len(kept)}
    assert filtered(tmp_path, texts, min_chars=100, script="hangul", min_script_ratio=0.1) == (kept, drops)


def test_each_script_matches_only_its_own_words(tmp_path):
    words = {
        "hangul": "강물",
        "latin": "việt",
        "han": "漢字",
        "hiragana": "かわ",
        "katakana": "カワ",
        "cyrillic": "река",
        "greek": "ποτάμι",
        "arabic": "نهر",
        "hebrew": "נהר",
        "devanagari": "नदी",
        "bengali": "নদী",
        "tamil": "ஆறு",
        "telugu": "నది",
        "thai": "น้ำ",
        "armenian": "գետ",
        "georgian": "მდინარე",
        "ethiopic": "ወንዝ",
    }
    wanted = {script: [word] for script, word in words.items()}
    wanted |= {"kana": ["かわ", "カワ"], "japanese": ["漢字", "かわ", "カワ"]}
    assert {s: filtered(tmp_path, words.values(), script=s, min_script_ratio=1)[0] for s in wanted} == wanted


def test_a_hundred_thousand_terms(tmp_path):
    rng = random.Random(1)
    syllables = [chr(0xAC00 + i) for i in range(200)]
    terms = {"".join(rng.choices(syllables, k=3)) for _ in range(101_000)}
    assert len(terms) >= 100_000
    (tmp_path / "terms.txt").write_text("\n".join(sorted(terms)), encoding="utf-8")
    texts = ["".join(rng.choices(syllables, k=50)) for _ in range(2000)]
    kept = [text for text in texts if any(text[i : i + 3] in terms for i in range(48))]
    assert filtered(tmp_path, texts, terms_file=tmp_path / "terms.txt") == (kept, {"terms": 2000 - len(kept)})


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("t.txt", "\ufeff간\r\n\r\n 폐 \r\n", {}),
        ("t.json", json.dumps(["간", "폐"]), {}),
        ("t.json", json.dumps([{"term": "간", "text": "뼈"}, {"term": "폐"}]), {}),
        ("t.csv", "word,note\n간,뼈\n폐,뼈\n", {"terms_column": "word"}),
    ],
)
def test_terms_files(tmp_path, name, content, options):
    (tmp_path / name).write_bytes(content.encode())
    source = source_of(tmp_path, [{"text": text} for text in ("간염", "뼈", "폐렴", "위염")])
    stream = pickle.loads(pickle.dumps(source.filter(terms_file=tmp_path / name, terms=["위"], **options)))
    assert [record["text"] for record in stream] == ["간염", "폐렴", "위염"]


@pytest.mark.parametrize(
    ("rule", "wanted", "kept"),
    [
        ("eq", 2, [2]),
        ("ne", 2, [1, 3, None]),
        ("eq", None, [None]),
        ("ne", None, [1, 2, 3]),
        ("gt", 2, [3]),
        ("ge", 2, [2, 3]),
        ("lt", 1.5, [1]),
        ("le", 2, [1, 2]),
        ("is_in", [1, 3], [1, 3]),
        ("not_in", [1, 3], [2, None]),
    ],
)
def test_comparisons_on_a_nested_field(tmp_path, rule, wanted, kept):
    source = source_of(tmp_path, [{"meta": {"score": score}} for score in (1, 2, 3, None)])
    records, stats = with_stats(source.filter(field="meta.score", **{rule: wanted}))
    assert [record["meta"]["score"] for record in records] == kept
    assert stats["drops"] == {f"meta.score:{rule}": 4 - len(kept)}


def test_numbers_in_csv_are_compared_exactly(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n9007199254740992,a\n9007199254740993,b\n0.5,c\n")
    stream = sd.source(tmp_path / "a.csv").filter(field="id", gt=9007199254740992)
    assert [record["text"] for record in stream] == ["b"]


@pytest.mark.parametrize(
    "rules", [{"field": "a.b", "eq": 2}, {"field": "day", "ge": "2024-02-01"}, {"column": "title", "min_chars": 2}]
)
def test_parquet_columns_that_only_the_filter_reads(tmp_path, rules):
    days = [datetime.date(2024, 1, 31), datetime.date(2024, 2, 1)]
    pq.write_table(
        pa.table({"text": ["x", "y"], "a.b": [1, 2], "day": days, "title": ["t", "tt"]}), tmp_path / "a.parquet"
    )
    assert rows_of(sd.source(tmp_path / "a.parquet").filter(**rules).tokenize("bytes")) == [byte_ids("y")]


def test_a_record_is_counted_under_the_first_rule_that_it_fails(tmp_path):
    def ends_well(record):
        return record["text"].endswith(".")

    found = filtered(tmp_path, ["#", "# long", "long", "long."], fn=ends_well, min_chars=2, not_regex="#")
    assert found == (["long."], {"min_chars": 1, "not_regex": 1, "filter:ends_well": 1})


@pytest.mark.parametrize(
    ("rules", "record", "reason", "message"),
    [
        ({"min_chars": 1}, {"body": "a"}, "missing_column", "no 'text'. Its columns are: body"),
        ({"min_chars": 1}, {"text": 5}, "not_text", "'text' is 5, not text"),
        ({"field": "n", "gt": 0}, {"n": "many"}, "not_comparable", "cannot be compared with 0"),
        ({"field": "n", "eq": 1}, {"m": 1}, "not_comparable", "no 'n'"),
    ],
)
def test_bad_records_stop_the_run_or_are_counted(tmp_path, rules, record, reason, message):
    records = [{"text": "a", "n": 1}, record]
    with pytest.raises(sd.DataError, match=f"line 2: .*{message}"):
        list(source_of(tmp_path, records).filter(**rules))
    kept, stats = with_stats(source_of(tmp_path, records, on_error="skip").filter(**rules))
    assert (kept, stats["drops"]) == (records[:1], {reason: 1})


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({}, "give a function or a rule"),
        ({"min_char": 1}, "Did you mean 'min_chars'"),
        ({"min_chars": 5, "max_chars": 4}, "nothing would pass"),
        ({"script": "hangul"}, "goes together with min_script_ratio"),
        ({"script": "hangeul", "min_script_ratio": 0.1}, "Did you mean 'hangul'"),
        ({"script": "han", "min_script_ratio": 0.6, "max_script_ratio": 0.5}, "nothing would pass"),
        ({"gt": 1}, "field goes together"),
        ({"regex": "("}, "regular expression"),
        ({"terms": [""]}, "terms"),
    ],
)
def test_wrong_rules(tmp_path, rules, message):
    with pytest.raises(sd.ConfigError, match=message):
        source_of(tmp_path, [{}]).filter(**rules)


@pytest.mark.parametrize(
    ("before", "after"),
    [({"terms": ["a"]}, {"terms": ["a", "b"]}), ({"regex": "a"}, {"regex": re.compile("a", re.IGNORECASE)})],
)
def test_a_state_does_not_fit_other_rules(tmp_path, before, after):
    source = source_of(tmp_path, [{"text": "a"}])
    with pytest.raises(sd.StateError, match="filter"):
        source.filter(**after).loader().load_state_dict(source.filter(**before).loader().state_dict())


def test_a_blank_cell_is_a_null_among_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("id,stars\na,4\nb,\nc,2\n")
    assert [record["id"] for record in sd.source(tmp_path).filter(field="stars", ge=3)] == ["a"]
    assert [record["id"] for record in sd.source(tmp_path).filter(field="stars", ne=4)] == ["b", "c"]


def test_max_repeats_drops_periods_but_not_indents_and_rules(tmp_path):
    line = "Click here to read the rest of this story on the site of our partner.\n"
    dropped = ["a" * 32, "x" + "하🙂" * 32 + "y", " ".join(["spam"] * 32), f"Intro. {line * 32}", "=" * 256, "\n" * 32]
    kept = ["", "a" * 31, "a" * 31, "ha" * 31 + "h", "spam " * 31, line * 31, f"{' ' * 40}x\n{'-' * 120}"]
    assert filtered(tmp_path, kept + dropped, max_repeats=32) == (kept, {"max_repeats": len(dropped)})


@pytest.mark.parametrize("times", [2, 3, 7, 32])
def test_max_repeats_equals_a_regular_expression(tmp_path, times):
    rng = random.Random(times)

    def letters(most):
        return "".join(rng.choices("abcdefghij가🙂", k=rng.randint(0, most)))

    texts = [letters(4) + (letters(rng.choice([3, 110])) * times)[rng.randint(0, 1) :] + letters(4) for _ in range(80)]
    expected = [text for text in texts if not re.search(rf"(.{{1,100}}?)\1{{{times - 1}}}", text)]
    assert filtered(tmp_path, texts, max_repeats=times)[0] == expected
    assert 0 < len(expected) < len(texts)
