from collections import Counter
from itertools import pairwise

import pytest

import streamdata as sd
from tests.helpers.data import batch_rows, rows_of, sentences, write_jsonl

LENGTH, ROWS = 96, 40
TEMPLATE = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}<eos>{% endfor %}"
PAIRS = [("Who?", "Ana"), ("Where is it?", "Ici")]


def turns(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def expected(question, answer):
    asked, answered = [*f"[u]{question}".encode(), 256, *b"[a]"], [*answer.encode(), 256]
    return asked + answered, [-100] * len(asked) + answered


@pytest.fixture
def chats(tmp_path):
    records = [{"messages": turns(text, "ok")} for text in sentences(30, longest=3)]
    return sd.source(write_jsonl(tmp_path / "chats.jsonl", records)).chat("bytes", template=TEMPLATE)


def run(tmp_path, rows, shape=lambda q, a: {"messages": turns(q, a)}, **options):
    file = write_jsonl(tmp_path / str(len(list(tmp_path.iterdir()))) / "items.jsonl", [shape(*pair) for pair in PAIRS])
    experiment = {"type": "add-conversations-from-file", "file": file, "repetitions": 12} | options
    return rows.steps(ROWS // 4, global_batch_size=4).inject(experiment)


def assert_as_the_ledger_says(stream, control, wanted=expected):
    ids, labels = (rows_of(control.steps(ROWS // 4, global_batch_size=4), field) for field in ("input_ids", "labels"))
    for one in stream.ledger():
        row, offset = divmod(one["position"], LENGTH)
        span = slice(offset, offset + one["length"])
        ids[row][span], labels[row][span] = wanted(*PAIRS[one["item"]])
    assert (rows_of(stream), rows_of(stream, "labels")) == (ids, labels)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (lambda q, a: {"messages": turns(q, a)}, {"type": "add-texts-from-file"}),
        (lambda q, a: {"dialog": turns(q, a)}, {"type": "add-texts-from-file", "key": "dialog"}),
        (lambda q, a: {"prompt": q, "completion": a}, {}),
        (turns, {}),
        (lambda q, a: {"q": q, "a": a}, {"messages": turns("{{ q }}", "{{ a }}")}),
    ],
)
def test_conversations_are_inserted_with_their_masks(tmp_path, chats, shape, options):
    assert_as_the_ledger_says(run(tmp_path, chats.pack(LENGTH), shape, **options), chats.pack(LENGTH))


def test_into_plain_text_with_a_template_of_their_own_and_an_untrained_eos(tmp_path):
    def with_eos(*pair):
        ids, labels = expected(*pair)
        return [256, *ids], [-100, *labels]

    web = sd.source(write_jsonl(tmp_path / "web.jsonl", [{"text": t} for t in sentences(30)])).tokenize("bytes")
    stream = run(tmp_path, web.pack(LENGTH), chat={"template": TEMPLATE}, add_eos=True)
    assert_as_the_ledger_says(stream, web.pack(LENGTH), with_eos)
    assert batch_rows(stream.loader(4, num_workers=1), "labels") == rows_of(stream, "labels")
    with pytest.raises(sd.ConfigError, match="under the key chat"):
        run(tmp_path, web.pack(LENGTH)).ledger()


@pytest.mark.parametrize("placement", ["overwrite", "boundary"])
@pytest.mark.parametrize("repetitions", [5, ROWS // 2])
def test_in_a_padded_row_they_never_follow_padding(tmp_path, chats, placement, repetitions):
    stream, found = run(tmp_path, chats.pad(LENGTH), placement=placement, repetitions=repetitions), Counter()
    for ids, labels, mask in zip(*(rows_of(stream, f) for f in ("input_ids", "labels", "attention_mask")), strict=True):
        for pair in PAIRS:
            own, masked = expected(*pair)
            for start in (i for i in range(LENGTH) if ids[i : i + len(own)] == own):
                stop, found[pair] = start + len(own), found[pair] + 1
                assert labels[start:stop] == masked
                assert all(mask[:stop])
                assert (256, 256) not in pairwise(ids[:stop])
    assert found == dict.fromkeys(PAIRS, repetitions)
    if placement == "overwrite":
        assert_as_the_ledger_says(stream, chats.pad(LENGTH))


def test_a_loader_names_them_among_its_documents(tmp_path, chats):
    stream = run(tmp_path, chats.pack(LENGTH, strategy="best_fit"))
    loader, starts = stream.loader(1, source_ids=True), []
    for row, batch in enumerate(loader):
        for piece in (piece for piece in loader.documents() if piece["source"] != "source"):
            span = slice(piece["start"], piece["stop"])
            assert (batch["input_ids"][0, span].tolist(), batch["labels"][0, span].tolist()) == expected(
                *PAIRS[piece["line"] - 1]
            )
            starts.append(row * LENGTH + piece["start"])
    assert starts == [one["position"] for one in stream.ledger()]


def test_row_starts_keep_to_a_range_and_run_out(tmp_path, chats):
    rows = chats.pack(LENGTH, strategy="best_fit")
    bounds = {"mode": "random-range", "start_token": 1, "end_token": 5 * LENGTH + 3}
    assert [one["position"] for one in run(tmp_path, rows, repetitions=2, **bounds).ledger()] == [96, 192, 288, 384]
    with pytest.raises(sd.ConfigError, match="placement: boundary"):
        run(tmp_path, rows, repetitions=3, **bounds).ledger()
    assert len(run(tmp_path, rows, repetitions=3, placement="boundary", **bounds).ledger()) == 6


def test_an_explicit_position_behind_padding_is_refused(tmp_path, chats):
    def at(offset):
        def shape(question, answer):
            return {"messages": turns(question, answer), "position": len(question) * LENGTH + offset}

        return run(tmp_path, chats.pad(LENGTH), shape, mode="explicit", repetitions=1)

    assert_as_the_ledger_says(at(0), chats.pad(LENGTH))
    with pytest.raises(sd.ConfigError, match=r"line 1: position 454 lies behind padding.* 384"):
        rows_of(at(70))


def test_truncation_cuts_the_mask_and_the_hash_covers_it(tmp_path, chats):
    def shape(question, answer):
        return {"messages": turns(question, answer) + turns("More?", "y" * LENGTH)}

    def cut(*pair):
        return [(a + b)[:LENGTH] for a, b in zip(expected(*pair), expected("More?", "y" * LENGTH), strict=True)]

    every, last = (
        run(tmp_path, chats.pack(LENGTH), shape, overflow="truncate", chat={"labels": labels})
        for labels in ("all", "last")
    )
    assert_as_the_ledger_says(every, chats.pack(LENGTH), cut)
    assert not {one["hash"] for one in every.ledger()} & {one["hash"] for one in last.ledger()}
