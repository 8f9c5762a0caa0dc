import pickle
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamdata as sd
from tests.helpers.data import byte_ids, rows_of
from tests.tokenization.helpers import source_of, with_stats

RARELY = [{"template": "usual", "weight": 95}, {"template": "rare", "weight": 5}]


def formatted(folder, template, **record):
    (written,) = source_of(folder, [record]).format(template)
    return written["text"]


def test_text_messages_and_other_columns(tmp_path):
    turns = [{"role": "user", "content": "{{ loud }}?"}, {"role": "{{ who }}", "content": "{{ text }}\n"}]
    stream = source_of(tmp_path, [{"term": "a", "who": "assistant"}]).format("{{ term | upper }}", column="loud")
    (record,) = pickle.loads(pickle.dumps(stream.format("{{ term }}!").format(messages=turns)))
    messages = [{"role": "user", "content": "A?"}, {"role": "assistant", "content": "a!\n"}]
    assert record == {"term": "a", "who": "assistant", "loud": "A", "text": "a!", "messages": messages}


@pytest.mark.parametrize(
    ("template", "record", "text"),
    [
        ("{{ a }}", {"a": "{{ 7 * 7 }} {% x %} <b>&\r\n"}, "{{ 7 * 7 }} {% x %} <b>&\r\n"),
        ("{{ record['a b'] }}", {"a b": 1}, "1"),
        ("{{ meta.items }} {{ meta.keys() | join }}", {"meta": {"items": 3}}, "3 items"),
        ("{{ a or '' }}{{ b | default('-') }}{{ a is none }}", {"a": None}, "-True"),
        ("{{ a | tojson }}", {"a": {"z": "<간>", "a": None}}, '{"z": "<간>", "a": null}'),
        ("{{ a | join(', ', attribute='t') }}", {"a": [{"t": 1}, {"t": "b"}]}, "1, b"),
        ("{{ a ~ 1 ~ (a ~ '!') | replace('!', '?') }}", {"a": "x"}, "x1x?"),
        ("{{ a | regex_replace('[0-9]+', '#') }}", {"a": "a12b3"}, "a#b#"),
        ("{{ a | regex_groups('(.)=(.)(!)?') | join('/') }}", {"a": " k=v"}, "k/v/"),
    ],
)
def test_templates(tmp_path, template, record, text):
    assert formatted(tmp_path, template, **record) == text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ absent }}", "'absent' is undefined.*columns are: word, null, list"),
        ("{% if absent %}x{% endif %}", "'absent' is undefined"),
        ("{{ absent | with_particle('은') }}", "'absent' is undefined"),
        ("{{ null }}", "null"),
        ("{{ null | trim }}", "null"),
        ("{{ null | replace('a', 'b') }}", "null"),
        ("{{ null | with_particle('은') }}", "null"),
        ("{{ word ~ null }}", "null"),
        ("{{ [word, null] | join }}", "null"),
        ("{{ word.upper }}", "cannot be printed"),
        ("{{ list | map('string') }}", "cannot be printed"),
        ("{{ word | regex_groups('(x)') }}", "does not match"),
        ("{{ word | regex_replace('(') }}", "missing"),
        ("{{ word | particle('에') }}", "not a known particle"),
        ("{{ word.__class__.__mro__ }}", "unsafe"),
        ("{{ list.append(2) }}", "unsafe"),
        ("{{ '{0.__class__}'.format(word) }}", "unsafe"),
        ("{% include 'other.txt' %}", "no loader"),
        ("{{ lipsum() }}", "undefined"),
    ],
)
def test_a_template_that_fails_names_the_record(tmp_path, template, message):
    with pytest.raises(sd.DataError, match=f"jsonl, line 1: format failed: .*{message}"):
        formatted(tmp_path, template, word="a", null=None, list=[1])


def test_failures_can_be_counted(tmp_path):
    records, stats = with_stats(source_of(tmp_path, [{}, {"a": 1}], on_error="skip").format("{{ a }}"))
    assert (records, stats["drops"]) == ([{"a": 1, "text": "1"}], {"format_failed": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of"),
        ({"template": "a", "one_of": RARELY}, "exactly one of"),
        ({"template": "a\n{{ b"}, "line 2 of the template"),
        ({"template": "{{ a | random }}"}, "No filter named 'random'"),
        ({"one_of": [{"template": "a", "weight": 0}]}, "above 0"),
        ({"one_of": [{"weight": 1}]}, "either template or messages"),
    ],
)
def test_wrong_options(tmp_path, options, message):
    with pytest.raises(sd.ConfigError, match=message):
        source_of(tmp_path, [{}]).format(**options)


def test_parquet_supplies_the_columns_that_a_template_reads(tmp_path):
    pq.write_table(pa.table({"namespace": ["n"], "range": ["r"], "items": [["a", "b"]]}), tmp_path / "a.parquet")
    template = "{{ namespace }}{{ range }}{% for x in items %}{{ x }}{{ loop.index }}{% endfor %}{{ y | default('') }}"
    assert rows_of(sd.source(tmp_path / "a.parquet").format(template).tokenize("bytes")) == [byte_ids("nra1b2")]


def test_particles_after_every_kind_of_syllable(tmp_path):
    syllables = [chr(point) for point in range(0xAC00, 0xD7A4, 5)]
    template = "{% for forms in ['은/는', '가', '을', '와/과', '로'] %}{{ word | particle(forms) }}{% endfor %}"
    finals = [unicodedata.normalize("NFD", syllable)[2:] for syllable in syllables]
    wanted = [{"": "는가를와로", "\u11af": "은이을과로"}.get(final, "은이을과으로") for final in finals]
    assert [r["text"] for r in source_of(tmp_path, [{"word": s} for s in syllables]).format(template)] == wanted


def test_particles_after_glosses_digits_and_latin_letters(tmp_path):
    wanted = [
        *(
            "고혈압(Hypertension)은",
            "부종 (edema)은",
            "항체(antigen)는",
            "간(liver (organ))은",
            "'간'은",
            "↑는",
            "(+)는",
        ),
        *("B1은", "B12는", "10은", "MRI는", "HDL은", "insulin은", "virus는", "muscle은", "pH는"),
    ]
    stream = source_of(tmp_path, [{"word": text[:-1]} for text in wanted]).format("{{ word | with_particle('은') }}")
    assert [record["text"] for record in stream] == wanted


def rare_ones(records):
    return {record["id"] for record in records if record["text"] == "rare"}


def test_one_of_keeps_its_shares_and_is_drawn_anew_each_pass(tmp_path):
    stream = source_of(tmp_path, [{"id": i} for i in range(2000)]).format(one_of=RARELY)
    twice = list(stream.multiply(2))
    draws = [rare_ones(records) for records in (stream, stream.with_epoch(1), stream.with_seed(1))]
    assert all(90 <= len(draw) <= 110 for draw in [*draws, rare_ones(twice[2000:])])
    pairs = [(draws[0], draws[1]), (draws[0], draws[2]), (rare_ones(twice[:2000]), rare_ones(twice[2000:]))]
    assert all(len(a & b) < 20 for a, b in pairs)  # by chance, 5
    assert rare_ones(stream) == draws[0]


def test_copies_made_before_one_of_get_draws_of_their_own(tmp_path):
    records = list(source_of(tmp_path, [{"id": i} for i in range(2000)]).multiply(2).format(one_of=RARELY))
    first, second = rare_ones(records[:2000]), rare_ones(records[2000:])
    assert 90 <= len(second) <= 110
    assert len(first & second) < 20


def test_a_weight_of_zero_is_never_drawn(tmp_path):
    one_of = [{"template": text, "weight": weight} for text, weight in zip("abcde", (0, 1, 0, 1, 0), strict=True)]
    assert {record["text"] for record in source_of(tmp_path, [{}] * 300).format(one_of=one_of)} == {"b", "d"}


@pytest.mark.parametrize(
    "form",
    [
        {"template": "Title: {title}"},
        {"messages": [{"role": "user", "content": "{title}"}]},
        {"one_of": [{"template": "{{ title }}"}, {"template": "{ title }"}]},
    ],
)
def test_pythons_braces_are_refused(tmp_path, form):
    with pytest.raises(sd.ConfigError, match=r"Write \{\{ title \}\}"):
        source_of(tmp_path, [{"title": "a"}]).format(**form)


def test_braces_beside_a_variable_stay_text(tmp_path):
    stream = source_of(tmp_path, [{"title": "a"}]).format("{name} {{ title }}")
    assert [record["text"] for record in stream] == ["{name} a"]


@pytest.mark.parametrize("column", ["content", "Review Text"])
def test_the_remedy_for_a_missing_text_column_works(tmp_path, column):
    source = source_of(tmp_path, [{"id": "1", column: "the longest"}])
    with pytest.raises(sd.DataError) as refusal:
        list(source.tokenize("bytes"))
    template = str(refusal.value).split('"')[1]
    assert rows_of(source.format(template).tokenize("bytes")) == [byte_ids("the longest")]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ note or '' }}|{{ note | default('none', true) }}|{{ 'yes' if note else 'no' }}", "|none|no"),
        ("{{ note is none }} {{ record['note'] is none }} {{ meta.scores | select | join }}", "True True 0.5"),
        ("{{ meta | tojson }}", '{"scores": [null, 0.5]}'),
    ],
)
def test_the_nan_of_pandas_is_a_null(tmp_path, template, text):
    for missing in (float("nan"), None):
        assert formatted(tmp_path, template, note=missing, meta={"scores": [missing, 0.5]}) == text
        with pytest.raises(sd.DataError, match="null or NaN"):
            formatted(tmp_path, "{{ note }}", note=missing)
