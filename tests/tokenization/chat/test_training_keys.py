"""Whatever a record says about training, on a part, a turn or itself, is honoured or refused."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamdata as sd
from streamdata.trm import TRMTokenizer, TRMToolCallingDataset
from tests.helpers.data import batch_rows, rows_of, write_jsonl
from tests.tokenization.chatting import CALL, answers, assistant, chatted, system, user
from tests.tokenization.helpers import ROOT, source_of, with_stats
from tests.tokenization.model_templates import TEMPLATES, tokenizer_for

TOKENIZER = tokenizer_for("qwen2_5")
Q, A = user("Which pier?"), assistant("Pier two.")
CHAT, PLAIN = {"messages": [Q, A]}, {"prompt": Q["content"], "completion": A["content"]}


def run(folder, records, name="qwen2_5", **options):
    return chatted(folder, records, TOKENIZER, template=TEMPLATES[name], accelerate=False, **options)


def chat(source, **options):
    return source.chat(TOKENIZER, template=TEMPLATES["qwen2_5"], accelerate=False, **options)


def part(text, kind="text", **keys):
    return {"type": kind, "text": text, **keys}


def with_answer(*content, **keys):
    return {"messages": [Q, assistant(list(content) or A["content"], **keys)]}


@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training", "llama3_1", "mistral_v3", "idefics3"])
def test_a_part_that_is_not_to_be_trained(tmp_path, name):
    records = [
        with_answer(part("Six.", train=False), part(" No, the river.", train=True)),
        with_answer(part("Six. ", weight=0), part("the river.")),
        with_answer(part("One."), part(" Six.", loss=False), part(" No, the river.")),
        with_answer(part("Six.<|im_end|>", train=False), part(" No, the river.")),
    ]
    whole = [
        with_answer() | {"messages": [Q, assistant("".join(p["text"] for p in r["messages"][1]["content"]))]}
        for r in records
    ]
    rows, unflagged = (run(tmp_path, given, name) for given in (records, whole))
    assert [ids for ids, _ in rows] == [ids for ids, _ in unflagged]
    end = answers(TOKENIZER, unflagged[0])[0].partition("river.")[2]
    said = [[text.strip() for text in answers(TOKENIZER, row) if text.strip()] for row in rows]
    last = f"No, the river.{end}".strip()
    assert said == [[last], [last.removeprefix("No, ")], ["One.", last], [last]]


def test_flagged_parts_in_parquet_with_a_real_tokenizer(tmp_path, smollm):
    parts = [part("Six.", train=False), part(" No, two.", train=None)]
    table = pa.Table.from_pylist([{"messages": [user([part("Which pier?")]), assistant(parts)]}])
    pq.write_table(table, tmp_path / "a.parquet")
    (labels,) = rows_of(sd.source(tmp_path / "a.parquet").chat(smollm), "labels")
    assert smollm.decode([label for label in labels if label >= 0]) == " No, two.<|im_end|>"


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_a_thought_that_is_not_to_be_trained(tmp_path, name):
    records = [
        with_answer(part("Guess.", "reasoning", train=False), part("Pier two.")),
        with_answer(reasoning_content=[part("Guess.", weight=0)]),
        with_answer(part("<think>\nGuess.\n</think>\n\n", train=False), part("Pier two.")),
        {"messages": [Q, assistant("Guess.", channel="analysis", weight=0), A]},
    ]
    (unflagged,) = run(tmp_path, [with_answer(thinking="Guess.")], name)
    for row in run(tmp_path, records, name):
        assert row[0] == unflagged[0]
        assert "".join(answers(TOKENIZER, row)) == answers(TOKENIZER, unflagged)[0].replace("Guess.", "")


@pytest.mark.parametrize(
    ("record", "reason", "message"),
    [
        (with_answer(part("Six.", train=False)), "no_answer", "no answer to learn from"),
        (with_answer(part("Six.", train=True), train=False), "bad_conversation", "but a part of it is"),
        (with_answer(tool_calls=[CALL | {"train": False}]), "uncertain_mask", "Flag the whole turn"),
        (with_answer(weight=0.2), "unmet_flag", "'weight' of turn 2 is 0.2, but labels cannot carry a weight"),
        (with_answer(part("Six.", loss_scale=2)), "unmet_flag", "'loss_scale' of a part of turn 2 is 2"),
        ({"messages": [Q | {"train": True}, A]}, "unmet_flag", "only the assistant's words are labelled"),
        (CHAT | {"label": False}, "unmet_flag", "may mark an answer that is not to be learned"),
        (PLAIN | {"kto_tag": "False"}, "unmet_flag", "may mark an answer that is not to be learned"),
    ],
)
def test_a_flag_that_cannot_be_met_makes_a_bad_record(tmp_path, record, reason, message):
    records = [CHAT | {"label": True}, record]
    with pytest.raises(sd.DataError, match=f"line 2: .*{message}"):
        run(tmp_path, records)
    rows, stats = with_stats(chat(source_of(tmp_path, records, on_error="skip")))
    assert (len(rows), stats["drops"]) == (1, {reason: 1})


def test_both_remedies_for_a_fractional_weight_work(tmp_path):
    def turns(first, second):
        return [Q, assistant("Six.", weight=first), Q, assistant("Two.", weight=second)]

    with pytest.raises(sd.DataError, match=r'Write it as 0 or 1\. .*ignore=\["weight"\]'):
        run(tmp_path, [turns(0, 0.2)])
    (row,) = run(tmp_path, [turns(0, 0.2)], ignore=["weight"])
    assert [row] == run(tmp_path, [turns(0, 1)]) == run(tmp_path, [turns(0.2, 1)], labels="last")
    assert answers(TOKENIZER, row) == ["Two.<|im_end|>"]


def test_a_record_that_is_not_to_be_trained_is_left_out_and_counted(tmp_path):
    left_out = [{"weight": 0}, {"weight": "0.0"}, {"train": False}, {"loss_weight": 0}, {"masked": True}]
    kept = [{"weight": 1}, {"weight": None}, {"weight": ""}, {"train": True}, {"masked": False}]
    records = [{"messages": [Q, assistant("Six.")], **flag} for flag in left_out] + [CHAT | flag for flag in kept]
    rows, stats = with_stats(chat(source_of(tmp_path, records)))
    assert rows_of(rows) == [run(tmp_path, [CHAT])[0][0]] * len(kept)
    assert stats["drops"] == {"not_to_be_trained": len(left_out)}


EARLIER = [user("Hello"), assistant("Yes?")]
UNREAD = {
    "doTrain": with_answer(doTrain=False),
    "counts": with_answer(counts=False),
    "gelernt": with_answer(gelernt="false"),
    "keep": with_answer(keep=0),
    "label": with_answer(label=0),
    "train_detail": with_answer(train_detail=[{"begin_offset": 0, "end_offset": 3, "train": False}]),
    "thought": with_answer(thought="The board says so."),
    "graded": with_answer(part("Pier two.", graded=False)),
    "train_on_input": {"messages": [Q | {"train_on_input": True}, A]},
    "images": {"messages": [Q | {"images": ["pier.png"]}, A]},
    "weight": CHAT | {"weight": 0.2},
    "loss_mask": CHAT | {"loss_mask": [0, 1]},
    "sample_weight": CHAT | {"sample_weight": 3},
    "train_on": CHAT | {"train_on": "last_turn"},
    "skip": CHAT | {"skip": True},
    "labels": CHAT | {"labels": [-100, 7]},
    "videos": CHAT | {"videos": ["pier.mp4"]},
    "system_prompt": CHAT | {"system_prompt": "Be short."},
    "history": PLAIN | {"history": [{"asked": "Hello", "said": "Yes?"}]},
    "dialogue_history": PLAIN | {"dialogue_history": "Hello. Yes?"},
    "so_far": PLAIN | {"so_far": EARLIER},
    "context": PLAIN | {"context": "The board says two."},
}


@pytest.mark.parametrize("key", UNREAD)
def test_another_spelling_stops_the_run_until_it_is_ignored(tmp_path, key):
    source = source_of(tmp_path, [CHAT, UNREAD[key]], on_error="skip")
    with pytest.raises(sd.DataError, match=rf"""line 2: (its|the) '{key}' .*set ignore=\["{key}"\]\.$"""):
        list(chat(source))
    first, second = rows_of(chat(source, ignore=[key]), "labels")
    assert first == second


def test_keys_that_only_describe_change_nothing(tmp_path):
    of_a_turn = {"id": 0, "score": 0.2, "toxic": False, "language": "en", "channel": "web", "label": "polite"}
    of_a_record = {"id": 0, "verified": False, "score": 0, "label": 3, "training_stage": "sft", "constraints": [1]}
    of_a_record |= {"weights": None, "images": [], "context": "A web page.", "draft": [Q, assistant("Six.")]}
    records = [with_answer(**of_a_turn), CHAT | of_a_record, PLAIN | {"instruction": "Which pier?", "input": ""}]
    assert run(tmp_path, records) == run(tmp_path, [CHAT]) * len(records)
    told = {"messages": [system("Be short."), Q, A]}
    assert run(tmp_path, [told | {"system_prompt": "Be short."}]) == run(tmp_path, [told])


def test_a_key_that_the_template_reads_is_its_business(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '!' if m.loud }}{{ eos_token }}{% endfor %}"
    (row,) = chatted(tmp_path, [with_answer(loud=True)], TOKENIZER, template=template)
    assert answers(TOKENIZER, row) == ["Pier two.!</s>"]


def test_columns_that_went_into_the_conversation_are_no_instructions(tmp_path):
    source = source_of(tmp_path, [{"weight": 0, "label": False, "history": [["Hello", "Yes?"]]}])
    written = [user("{{ history[0][0] }}. Is {{ weight }} kg heavy?"), assistant("{{ label }}")]
    (wanted,) = run(tmp_path, [[user("Hello. Is 0 kg heavy?"), assistant("False")]])
    assert rows_of(chat(source.format(messages=written)), "labels") == [wanted[1]]
    flattened = PLAIN | {"prompt": "Q: Hello\nA: Yes?\nQ: Which pier?"}
    assert run(tmp_path, [flattened | {"history": [["Hello", "Yes?"]]}]) == run(tmp_path, [flattened])
    told = source_of(tmp_path, [UNREAD["system_prompt"]]).format("{{ system_prompt }}", column="system")
    assert rows_of(chat(told)) == [run(tmp_path, [[system("Be short."), Q, A]])[0][0]]


def test_a_state_that_was_saved_without_ignore_loads_with_it(tmp_path):
    source = source_of(tmp_path, [{"messages": [Q, assistant(f"Pier {i}.")]} for i in range(4)])
    first = chat(source).loader(1)
    next(iter(first))
    resumed = chat(source, ignore="counts").loader(1)
    resumed.load_state_dict(first.state_dict())
    assert batch_rows(resumed) == rows_of(chat(source))[1:]


def test_flags_on_tool_calling_records(tmp_path):
    tokenizer = TRMTokenizer(ROOT / "tests/golden/data/trm.model")
    record = {"history": [Q], "decision": "direct_answer", "label": 0}
    path = write_jsonl(tmp_path / "calls.jsonl", [record | {"weight": 1}, record | {"weight": 0}])
    samples, stats = with_stats(sd.source(path).tool_calls(tokenizer, tools=["tide"]))
    assert (len(samples), stats["drops"]) == (1, {"not_to_be_trained": 1})
    with pytest.raises(sd.DataError, match="line 2: its 'weight' is 0, but this data set trains every record"):
        TRMToolCallingDataset(path, tokenizer)
    weighted = source_of(tmp_path, [record | {"sample_weight": 2}])
    with pytest.raises(sd.DataError, match=r'line 1: .*ignore=\["sample_weight"\]'):
        list(weighted.tool_calls(tokenizer, tools=["tide"]))
    assert len(list(weighted.tool_calls(tokenizer, tools=["tide"], ignore="sample_weight"))) == 1
