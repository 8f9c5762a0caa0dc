"""How well a step is mixed, the beginnings of compressed files, and the picture."""

import gzip
import json
import random
from pathlib import Path
from xml.etree import ElementTree

import pytest

import streamdata as sd
from tests.helpers.data import write_jsonl, write_shards


def config_of(folder, path, transforms, steps):
    training = {"num_steps": steps, "global_batch_size": 64, "lanes": 2}
    config = {"sources": {"web": {"path": path}}, "transforms": transforms, "training": training}
    (folder / "run.yaml").write_text(json.dumps(config))
    return folder / "run.yaml"


@pytest.mark.parametrize("transforms", [[], ["shuffle"]])
def test_the_files_of_a_step_stand_beside_those_of_a_true_shuffle(tmp_path, cli, transforms):
    write_shards(tmp_path / "web", 4000, files=40, longest=2)
    config = config_of(tmp_path, "web", transforms, 5)
    files = {int(name[3:]) // 100 for name in next(iter(sd.from_config(config).loader(64)))["id"]}
    rng = random.Random(0)
    at_random = sum(len({n // 100 for n in rng.sample(range(4000), 64)}) for _ in range(200)) / 200
    mixing = cli("stats", config, "--json")["mixing"]
    assert (mixing["documents"], mixing["files"], mixing["units"]) == (64, len(files), len(files))
    assert mixing["true_shuffle"]["files"] == pytest.approx(at_random, abs=1)
    assert ("Add shuffle" in cli("stats", config)) == (not transforms)


@pytest.mark.parametrize(
    ("ending", "buffer", "steps", "warns"),
    [(".gz", 512, 24, True), (".gz", 512, 120, False), (".gz", 9000, 24, False), ("", 512, 24, False)],
)
def test_a_run_that_sees_only_the_beginnings_of_files_is_told(tmp_path, cli, ending, buffer, steps, warns):
    lines = "".join(json.dumps({"n": n, "text": "word"}) + "\n" for n in range(2000)).encode()
    for file in range(4):
        (tmp_path / f"{file}.jsonl{ending}").write_bytes(gzip.compress(lines) if ending else lines)
    config = config_of(tmp_path, f"*.jsonl{ending}", [{"shuffle": buffer}], steps)
    assert ("'web' is 4 compressed file(s)" in cli("stats", config)) == warns
    if ending:
        deepest = max(n for batch in sd.from_config(config).loader(64) for n in batch["n"]) / 2000
        depths = [source["depth"] for source in cli("stats", config, "--json")["beginnings"]]
        assert depths == [pytest.approx(deepest, abs=0.03)] if warns else deepest > 0.9


def test_the_picture_names_a_few_sources_as_plain_text(project, cli):
    names = ["$x^{2$", "_hidden", "a\x1b[2Jb", *(f"source{n}" for n in range(9))]
    write_jsonl("a.jsonl", [{"text": "x" * n} for n in range(1, 40)])
    sources = {name: {"path": "a.jsonl", "transforms": [{"filter": {"min_chars": 9}}]} for name in names}
    mix = {"weights": {name: 20 - n for n, name in enumerate(names)}, "by": "tokens", "max_passes": {"_hidden": 0.1}}
    Path("many.yaml").write_text(json.dumps({"include": "control.yaml", "sources": sources, "mix": mix}))
    settings = ["--set=mix.weights.web=1", "--set=mix.weights.terms=1", "--set=mix.max_passes._hidden=3"]
    cli("stats", "many.yaml", *settings, "--plot", "out/mix.svg")
    texts = "\n".join(ElementTree.parse("out/mix.svg").getroot().itertext())
    for text in ("$x^{2$  ", "_hidden  ", "a?[2Jb  ", "5 other(s)", "min_chars", "cap", "highest 12 of 13"):
        assert text in texts
    assert cli("stats", "web", "--plot", "bare.png", "--json")["sources"]
    assert Path("bare.png").read_bytes().startswith(b"\x89PNG")
    assert "End it in .png" in cli("stats", "missing.yaml", "--plot", "mix", code=2)
