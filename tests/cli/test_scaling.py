"""`check` and `stats` say what a run will cost before it starts."""

import pytest

import streamdata as sd
from tests.helpers.data import write_jsonl
from tests.helpers.proxy import Proxy


@pytest.mark.parametrize(
    ("ranks", "times", "lanes", "relay"),
    [(2, 1, 8, False), (6, 3, 12, False), (64, 8, 64, False), (512, 64, 64, True), (4096, 512, 128, True)],
)
def test_lanes_are_recommended_for_a_world_size(project, cli, ranks, times, lanes, relay):
    settings = ["--set=training.global_batch_size=12288", "--set=training.lanes=8", f"--world-size={ranks}"]
    layout = cli("check", "control.yaml", *settings, "--json")["layout"]
    assert (layout["times_read"], layout["recommended"]) == (times, {"lanes": lanes, "relay": relay})
    assert layout["memory_bytes"] >= layout["memory_bytes_with_relay"] > 0
    assert f"use lanes={lanes}" in cli("check", "control.yaml", *settings)


@pytest.mark.parametrize(("edition", "count"), [(1, 64), (2, 64), (2, 8)])
def test_uneven_lanes_are_told_and_epochs_is_named(tmp_path, cli, edition, count):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "." * (160 if n < 8000 else 4000)} for n in range(10_000)])
    (config := tmp_path / "run.yaml").write_text(
        "sources: {a: {path: a.jsonl}}\ntransforms: [tokenize: bytes, pad: 4096]\n"
        f"training: {{num_steps: 99, global_batch_size: 64, lanes: {count}}}\nedition: {edition}\n"
    )
    records = sd.source(tmp_path / "a.jsonl").with_edition(edition)
    counted = [lane.rows for lane in records.epochs(1, global_batch_size=64, lanes=count)._run.census.lanes[0]]
    ratio = max(counted) / min(counted)
    assert ratio > 10 if count == 64 else ratio < 1.05  # the file has too few blocks to give 64 lanes alike shares
    for command in ("check", "stats"):
        lanes = cli(command, config, "--json")["lanes"]
        assert lanes["most_rows"] / lanes["fewest_rows"] == pytest.approx(ratio, rel=0.1)
        assert "use epochs" in cli(command, config)
    sampled = cli("stats", config, "--lanes", count // 4, "--json")
    assert sampled["estimated"] and sampled["sources"]["a"]["delivered"] == pytest.approx(10_000, rel=0.15)


@pytest.mark.parametrize("transforms", ["[]", "[shuffle]"])
def test_the_predicted_requests_are_near_those_that_a_pass_makes(tmp_path, s3, cli, transforms):
    for part in range(2):
        write_jsonl(tmp_path / "web" / f"{part}.jsonl", [{"text": f"{n:04000}"} for n in range(4000)])
    with Proxy(s3.endpoint) as proxy:
        source = f"{{path: '{s3.upload(tmp_path / 'web')}', storage_options: {{endpoint_url: '{proxy.url}'}}}}"
        (config := tmp_path / "run.yaml").write_text(f"sources: {{web: {source}}}\ntransforms: {transforms}\n")
        layout, stream = cli("check", config, "--world-size=4", "--json")["layout"], sd.from_config(config)
        proxy.reset()
        assert len(list(stream)) == 8000
        assert layout["requests_per_pass_with_relay"] == pytest.approx(len(proxy.log), rel=0.35)
        assert layout["requests_per_pass"] == 4 * layout["requests_per_pass_with_relay"]
