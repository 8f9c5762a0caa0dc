import json
import textwrap
import unicodedata

import jsonschema
import pytest
import yaml

import streamdata as sd
from streamdata.config.schema import json_schema
from tests.helpers.data import rows_of, write_jsonl, write_shards
from tests.helpers.jobs import ROOT

RUN = """\
seed: 7
sources:
  web:
    path: web/*.jsonl
    transforms:
      - filter: {min_chars: 30}
  terms:
    path: terms.json
    transforms:
      - format: "{{ term }}: {{ definition }}"
      - multiply: 5
transforms:
  - shuffle: {buffer: 100}
  - tokenize: bytes
  - pack: 32
training: {num_steps: 6, global_batch_size: 4}
experiments:
  experiments:
    - {name: probes, type: add-texts-from-file, file: probes.jsonl, repetitions: 4}
"""


@pytest.fixture
def write(tmp_path):
    write_shards(tmp_path / "web", 40, files=2)
    (tmp_path / "terms.json").write_text(json.dumps([{"term": "kiln", "definition": "an oven"}]))
    write_jsonl(tmp_path / "probes.jsonl", [{"text": "probe"}])

    def write(text, name="run.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    return write


def test_yaml_and_python_give_the_same_stream(write, tmp_path):
    web = sd.source(tmp_path / "web/*.jsonl").filter(min_chars=30)
    terms = sd.source(tmp_path / "terms.json").format("{{ term }}: {{ definition }}").multiply(5)
    probes = {"name": "probes", "type": "add-texts-from-file", "file": tmp_path / "probes.jsonl", "repetitions": 4}
    mix = sd.interleave({"web": web, "terms": terms}).shuffle(buffer=100).tokenize("bytes").inject(probes).pack(32)
    stream = mix.steps(6, global_batch_size=4).with_seed(7)
    assert rows_of(sd.from_config(write(RUN))) == rows_of(stream)
    assert sd.from_config(write(RUN)).loader().state_dict() == stream.loader().state_dict()


def test_a_lone_source_needs_no_interleave_and_a_bare_name_no_options(write, tmp_path):
    stream = sd.from_config(write("sources: {no: {path: web}}\ntransforms: [shuffle]"))
    assert list(stream) == list(sd.source(tmp_path / "web").shuffle())
    assert list(stream.loader().stats()) == ["no"]


def test_nested_sources_mixes_and_functions(write, tmp_path):
    write("def shout(record):\n    return {'text': record['text'].upper()}\n", "config_functions.py")
    config = """
        sources:
          pool:
            sources: {a: {path: web/part-000.jsonl}, b: {path: [web/part-001.jsonl]}}
            transforms: [map: 'config_functions:shout']
          web: {path: web}
        mix: {weights: {pool: {0: 3, 2: 0}, web: 1}, by: documents}
        training: {num_steps: 4, global_batch_size: 8, lanes: 2}
    """
    shouted = [record["text"].isupper() for record in sd.from_config(write(config))]
    assert (sum(shouted[:16]), sum(shouted[16:])) == (12, 0)


def test_variables(write, tmp_path, monkeypatch):
    config = (
        RUN.replace("web/*", "${DATA}/*").replace("pack: 32", "pack: ${LENGTH:-32}").replace(": {{ d", " $${X} {{ d")
    )
    with pytest.raises(sd.ConfigError, match=r"run.yaml, line 4: sources.web.path: .* DATA is not set"):
        sd.from_config(write(config))
    monkeypatch.setenv("DATA", str(tmp_path / "web"))
    assert len(rows_of(sd.from_config(write(config)))[0]) == 32
    assert "kiln ${X} {{ def" in repr(sd.from_config(write(config.replace("{{ term }}", "kiln"))))
    monkeypatch.setenv("LENGTH", "16")
    assert len(rows_of(sd.from_config(write(config)))[0]) == 16


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("min_chars", "min_char", r"line 6: sources.web.transforms.0.filter.min_char: unknown .*mean 'min_chars'"),
        ("multiply", "multipy", r"line 11: .*unknown transform. Did you mean 'multiply'"),
        ("multiply: 5", "multiply: -5", r"line 11: .*multiply: should be greater than 0, not -5"),
        ("training", "trainng", r"line 16: trainng: unknown key. Did you mean 'training'"),
        ("num_steps: 6", "num_steps: 6, lane: 2", r"line 16: training.lane: .*Did you mean 'lanes'"),
        ("num_steps: 6", "num_steps: 6, colour: 2", r"line 16: training.colour: unknown key"),
        ("num_steps: 6, ", "", r"line 16: training: give one of num_steps and num_tokens"),
        ("path: terms.json", "pth: terms.json", r"line 8: .*Did you mean 'path'"),
        ("terms.json", "term.json", r"line 8: sources.terms.path: .*not found.*Did you mean 'terms.json'"),
        ("probes.jsonl", "gone.jsonl", r"line 19: experiments.experiments.0.file: .*not found"),
        ("repetitions", "repeats", r"line 19: experiments.experiments.0.repeats: unknown key"),
        ("add-texts-from-file", "add-noise", r"line 19: .*type 'add-noise' are not supported"),
        ("  - tokenize: bytes\n", "", r"line 14: .*pack cannot follow records"),
        ("  - pack: 32", "    pack: 32", r"line 14: .*an entry holds one transform"),
        ("seed: 7", "seed: 7\nseed: 8", r"line 2: seed: duplicate key, first on line 1"),
        ("seed: 7", "seed: x", r"line 1: seed: should be a valid integer"),
        ("seed: 7", "seed: !!python/name:os.getcwd ''", r"line 1: the tag .* is not allowed"),
        ("path: terms.json", "path:\xa0terms.json", r"line 8: .*non-breaking space"),
        ("  web:", "\tweb:", r"line 3: invalid YAML"),
        ('"{{ term }}: {{ definition }}"', "{{ term }}", r"line 10: .*Put it in quotes"),
    ],
)
def test_a_mistake_is_named_with_its_file_line_and_key(write, old, new, message):
    with pytest.raises(sd.StreamDataError, match=f"run.yaml, {message}"):
        sd.from_config(write(RUN.replace(old, new)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(write, tmp_path, encoding):
    (tmp_path / "windows.yaml").write_bytes(RUN.replace("\n", "\r\n").encode(encoding))
    assert rows_of(sd.from_config(tmp_path / "windows.yaml")) == rows_of(sd.from_config(write(RUN)))


def test_names_give_the_same_rows_however_their_accents_are_stored(write):
    composed = RUN.replace("name: probes", "name: 탐침").replace("  web:", "  wéb:")
    decomposed = unicodedata.normalize("NFD", composed)
    assert rows_of(sd.from_config(write(composed))) == rows_of(sd.from_config(write(decomposed)))


def test_numbers_as_people_write_them(write):
    expected = rows_of(sd.from_config(write(RUN)))
    for spelling in ("1e2", "1_00", "0100", "100.0", "'100'"):
        assert rows_of(sd.from_config(write(RUN.replace("buffer: 100", f"buffer: {spelling}")))) == expected


def test_overrides(write):
    def same(overrides, old, new):
        return rows_of(sd.from_config(write(RUN), overrides)) == rows_of(sd.from_config(write(RUN.replace(old, new))))

    assert same(["training.num_steps=2"], "num_steps: 6", "num_steps: 2")
    assert same({"transforms.2.pack": 16}, "pack: 32", "pack: 16")
    assert same(["transforms.pack.strategy=best_fit"], "pack: 32", "pack: {length: 32, strategy: best_fit}")
    assert same(["experiments.experiments.probes.repetitions=1"], "repetitions: 4", "repetitions: 1")
    with pytest.raises(sd.ConfigError, match=r"--set: training.num_step: unknown key"):
        sd.from_config(write(RUN), ["training.num_step=2"])


def test_includes_merge_mappings_join_experiments_and_replace_transforms(write, caplog):
    write(RUN)
    child = """
        include: ../run.yaml
        wandb: {key: "${NOT_SET}"}
        model: {size: small}
        training: {num_steps: 9, log_interval: 5}
        transforms: [tokenize: bytes, pack: 64]
        experiments:
          seed: 1
          experiments:
            - {type: add-texts-from-file, file: ../probes.jsonl, name: more}
    """
    stream = sd.from_config(write(child, "sub/child.yaml"))
    assert (len(stream), len(rows_of(stream)[0]), "shuffle" in repr(stream)) == (36, 64, False)
    assert sorted(row["experiment"] for row in stream.ledger()) == ["more", *["probes"] * 4]
    (notice,) = caplog.messages
    assert "wandb, model, training.log_interval" in notice


def test_include_cycles_and_alias_bombs_are_refused(write):
    write("include: a.yaml", "b.yaml")
    with pytest.raises(sd.ConfigError, match=r"cycle \(a.yaml -> b.yaml -> a.yaml\)"):
        sd.from_config(write("include: [b.yaml]", "a.yaml"))
    bomb = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
    for text in (bomb, "a: &a [*a]", "a: " + "[" * 5000 + "]" * 5000):
        with pytest.raises(sd.ConfigError, match="limit of"):
            sd.from_config(write(text))
    for n in range(12):
        write(f"include: [n{n + 1}.yaml, n{n + 1}.yaml]", f"n{n}.yaml")
    with pytest.raises(sd.ConfigError, match="more includes than the limit"):
        write("seed: 1", "n12.yaml")
        sd.from_config(write("include: n0.yaml"))


@pytest.mark.parametrize("path", sorted((ROOT / "configs").rglob("*.yaml")), ids=lambda path: path.name)
def test_every_bundled_config_runs_and_fits_the_schema(path):
    assert len(next(iter(sd.from_config(path)))["input_ids"]) > 0
    jsonschema.validate(json.loads(json.dumps(yaml.safe_load(path.read_text()))), json_schema())


def test_the_schema_refuses_unknown_keys():
    jsonschema.validate(yaml.safe_load(RUN), json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(RUN.replace("min_chars", "min_char")), json_schema())


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("sources.web.weight=0.2", "mix: {weights"),
        ("sources.web.text_column=body", "transform format"),
        ("sources.web.column=body", "transform format"),
        ("training.seed=1", "top of the config"),
        ("transforms.shuffle.seed=1", "top of the config"),
        ("experiments.probes.start_step=1", "mode: random-range"),
    ],
)
def test_a_key_in_the_wrong_place_is_shown_the_right_one(write, override, advice):
    with pytest.raises(sd.ConfigError, match=advice):
        sd.from_config(write(RUN), [override])


def test_both_forms_of_experiments_join(write):
    write(RUN, "base.yaml")
    more = "experiments: [{name: %s, type: add-texts-from-file, file: probes.jsonl}]"
    short = write(f"include: base.yaml\n{more % 'second'}", "short.yaml")
    jsonschema.validate(yaml.safe_load(short.read_text()), json_schema())
    stream = sd.from_config(short, ["experiments.second.repetitions=2"])
    assert sorted(row["experiment"] for row in stream.ledger()) == ["probes"] * 4 + ["second"] * 2


def test_items_with_a_prompt_and_a_text_get_a_warning_unless_one_is_chosen(write, tmp_path, caplog):
    write_jsonl(tmp_path / "probes.jsonl", [{"prompt": "Q?", "text": "Q? A"}])
    assert {row["length"] for row in sd.from_config(write(RUN), ["experiments.probes.key=text"]).ledger()} == {6}
    assert not caplog.messages
    assert {row["length"] for row in sd.from_config(write(RUN)).ledger()} == {4}
    assert "prompt is inserted" in caplog.text
