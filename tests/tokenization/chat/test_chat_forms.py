"""However a conversation is spelled or stored, the template gets the same one."""

import gzip
import json
import zipfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import streamdata as sd
from tests.helpers.arrow_tables import SORTS_KEYS, json_array, table_of
from tests.helpers.data import write_jsonl
from tests.tokenization.chatting import answers, assistant, by_transformers, chatted, system, user
from tests.tokenization.helpers import source_of
from tests.tokenization.model_templates import TEMPLATES, tokenizer_for, undated

TOKENIZER = tokenizer_for("qwen2_5")
QWEN = TEMPLATES["qwen2_5"]


def function(name, **properties):
    described = {key: {"type": kind, "description": key} for key, kind in properties.items()}
    return {"name": name, "description": name, "parameters": {"type": "object", "properties": described}}


def nested(inner):
    return {"type": "function", "function": inner}


def calling(name, **arguments):
    return assistant("", tool_calls=[nested({"name": name, "arguments": arguments})])


def run(folder, record, name="qwen2_5", **options):
    (row,) = chatted(folder, [record], TOKENIZER, template=TEMPLATES[name], accelerate=False, **options)
    return row


def ids_by_transformers(messages, name="qwen2_5", **options):
    return TOKENIZER.apply_chat_template(messages, chat_template=TEMPLATES[name], **options)["input_ids"]


FERRY = function("ferry", to="string")
CALL = {"name": "ferry", "arguments": {"to": "제주"}}
AS_TEXT = {"name": "ferry", "arguments": '{"to":"\\uc81c\\uc8fc"}'}
QUESTION, RESULT, ANSWER = user("When?"), {"role": "tool", "name": "ferry", "content": "nine"}, assistant("At nine.")
SPELLINGS = {
    "arguments as text": [assistant(None, tool_calls=[nested(AS_TEXT)]), RESULT],
    "arguments encoded twice": [
        calling("ferry") | {"tool_calls": [nested(AS_TEXT | {"arguments": json.dumps(AS_TEXT["arguments"])})]},
        RESULT,
    ],
    "calls as text": [assistant("", tool_calls=json.dumps([nested(AS_TEXT)])), RESULT],
    "each call as text": [assistant("", tool_calls=[json.dumps(nested(CALL))]), RESULT],
    "a bare call": [assistant("", tool_calls=[CALL]), RESULT],
    "older OpenAI": [assistant(None, function_call=AS_TEXT), RESULT | {"role": "function"}],
    "ShareGPT": [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "nine"}],
    "roles": [{"role": "tool_call", "content": json.dumps(CALL)}, {"role": "tool_response", "content": "nine"}],
    "parts": [assistant([{"type": "tool_call", "value": json.dumps(CALL)}]), RESULT | {"role": "ipython"}],
}


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "llama3_1", "gemma4_training"])
def test_every_spelling_of_a_call_and_its_result(tmp_path, name):
    usual = [QUESTION, calling("ferry", to="제주"), RESULT, ANSWER]
    records = [{"messages": usual, "tools": [nested(FERRY)]}, {"messages": usual, "functions": json.dumps([FERRY])}]
    records += [{"messages": [QUESTION, *turns, ANSWER], "tools": [nested(FERRY)]} for turns in SPELLINGS.values()]
    first, *others = chatted(tmp_path, records, TOKENIZER, template=TEMPLATES[name], accelerate=False)
    assert first[0] == ids_by_transformers(usual, name, tools=[nested(FERRY)])
    assert others == [first] * (len(records) - 1)


def test_bare_tools_get_openais_form_where_the_template_needs_it(tmp_path):
    record = {"messages": [QUESTION, ANSWER], "tools": json.dumps([FERRY])}
    assert run(tmp_path, record)[0] == ids_by_transformers([QUESTION, ANSWER], tools=[FERRY])
    assert run(tmp_path, record, "gemma4")[0] == ids_by_transformers(
        [QUESTION, ANSWER], "gemma4", tools=[nested(FERRY)]
    )


def test_a_template_that_takes_arguments_as_text_gets_them_so(tmp_path):
    wanted = [QUESTION, assistant("", tool_calls=[nested(CALL | {"arguments": '{"to": "제주"}'})])]
    assert run(tmp_path, [QUESTION, calling("ferry", to="제주")], "deepseekv3")[0] == ids_by_transformers(
        wanted, "deepseekv3"
    )


def test_a_result_that_is_an_object_is_never_lost(tmp_path):
    turns = [QUESTION, calling("ferry"), RESULT | {"content": {"hour": 9}}, ANSWER]
    assert '<tool_response>\n{"hour": 9}\n' in TOKENIZER.decode(run(tmp_path, turns, "qwen3")[0])


def test_sharegpts_call_stays_an_answer_where_the_template_has_no_calls(tmp_path):
    row = run(tmp_path, [QUESTION, *SPELLINGS["ShareGPT"], ANSWER], "smollm2")
    assert answers(TOKENIZER, row) == [json.dumps(CALL) + "<|im_end|>", "At nine.<|im_end|>"]


FLAGS = [{key: 0} for key in ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")]
FLAGS += [{key: False} for key in ("train", "training", "trainable", "loss")]
FLAGS += [{"masked": True}, {"weight": 0.0}, {"weight": "0"}, {"train": "False"}]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training"])
def test_an_answer_flagged_as_not_to_be_trained(tmp_path, name):
    def turns(**flag):
        return [user("Nine and one?"), assistant("Eleven.", **flag), user("No.") | {"weight": 1}, assistant("Ten.")]

    kept = [{"weight": 1}, {"weight": None}, {"train": True}, {"masked": False}]
    rows = chatted(tmp_path, [turns(**flag) for flag in FLAGS + kept], TOKENIZER, template=TEMPLATES[name])
    said = [[answer.partition("<")[0] for answer in answers(TOKENIZER, row)] for row in rows]
    assert said == [["Ten."]] * len(FLAGS) + [["Eleven.", "Ten."]] * len(kept)
    assert all(ids == ids_by_transformers(turns()) for ids, _ in rows)


@pytest.mark.parametrize(("name", "role"), [("qwen2_5", "system"), ("smollm2", "developer")])
def test_a_developer_turn_is_written(tmp_path, name, role):
    row = run(tmp_path, [{"role": "developer", "content": "Be short."}, QUESTION, ANSWER], name)
    assert row[0] == ids_by_transformers([{"role": role, "content": "Be short."}, QUESTION, ANSWER], name)


@pytest.mark.parametrize(("name", "key"), [("gptoss", "thinking"), ("qwen3", "reasoning_content")])
def test_a_thought_under_any_name(tmp_path, caplog, name, key):
    given = [assistant("Ten.", **{other: "Add."}) for other in ("thinking", "reasoning_content", "reasoning")]
    given.append(assistant([{"type": "reasoning", "value": "Add."}, {"type": "text", "value": "Ten."}]))
    rows = chatted(tmp_path, [[QUESTION, turn] for turn in given], TOKENIZER, template=TEMPLATES[name])
    turns = [QUESTION, assistant("Ten.", **{key: "Add."})]
    ids, labels = by_transformers(TOKENIZER, turns, undated(f"{name}_training"))
    if name == "qwen3":
        labels[-1] = -100  # the twin labels the line break after the end token
    assert rows == [(ids, labels)] * 4
    assert not caplog.text


@pytest.mark.parametrize("earlier", [assistant("A", thinking="Hm."), assistant("<think>Hm.</think>A")])
def test_thoughts_that_a_template_drops_are_reported_once(tmp_path, caplog, earlier):
    chatted(tmp_path, [[QUESTION, earlier, QUESTION, ANSWER]] * 2, TOKENIZER, template=TEMPLATES["qwen3"])
    assert caplog.text.count("leaves out some thoughts") == 1


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("smollm2", assistant("A", reasoning_content="Hm.")),
        ("deepseek_r1_distill", assistant("<think>Hm.</think>A")),
        ("llama3_1", calling("ferry") | {"content": "Hm."}),
    ],
)
def test_a_thought_of_the_last_answer_is_never_dropped_unasked(tmp_path, name, last):
    with pytest.raises(sd.DataError, match=r'line 1: .*leaves out the thought of turn 2.*ignore=\["thoughts"\]'):
        run(tmp_path, [QUESTION, last], name)
    assert run(tmp_path, [QUESTION, last], name, ignore=["thoughts"])[0] == ids_by_transformers([QUESTION, last], name)


THOUGHT = [{"type": "text", "text": "Read "}, {"type": "text", "text": "the board."}]
THINKING = [
    [assistant("At nine.", reasoning_content=THOUGHT)],
    [assistant("At nine.", thinking=["Read ", "the board."])],
    [assistant("At nine.", reasoning={"text": "Read the board."})],
    [assistant("<think>\nRead the board.\n</think>\n\nAt nine.")],
    [assistant("Read the board.\n</think>\n\nAt nine.")],
    [assistant("Read the board.", channel="analysis"), assistant("At nine.", channel="final")],
    [assistant(THOUGHT, channel="analysis"), ANSWER],
]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("gptoss", "thinking"),
        ("qwen3", "reasoning_content"),
        ("qwen3_8", "reasoning_content"),
        ("gemma4_v5", "reasoning"),
    ],
)
def test_a_thought_in_parts_tags_or_a_channel_goes_where_the_template_has_thoughts(tmp_path, name, key):
    usual = [QUESTION, assistant("At nine.", **{key: "Read the board."})]
    given = [usual, *([QUESTION, *turns] for turns in THINKING)]
    first, *others = chatted(tmp_path, given, TOKENIZER, template=TEMPLATES[name], accelerate=False)
    assert first[0] == TOKENIZER.apply_chat_template(usual, chat_template=undated(name))["input_ids"]
    assert "Read the board." in answers(TOKENIZER, first)[0]
    assert others == [first] * len(THINKING)


def test_an_answer_that_only_mentions_think_tags_stays_an_answer(tmp_path):
    said = "Put it between <think> and </think> tags."
    assert answers(TOKENIZER, run(tmp_path, [QUESTION, assistant(said)], "gptoss")) == [
        f"<|channel|>final<|message|>{said}<|return|>"
    ]


def test_calls_in_turns_of_their_own_join_the_answer_before_them(tmp_path):
    call, clock = {"role": "tool_call", "content": json.dumps(CALL)}, {"name": "clock", "arguments": {}}
    given = [QUESTION, assistant("Let me see."), call, {"role": "tool_call", "content": clock}]
    usual = [QUESTION, assistant("Let me see.", tool_calls=[nested(CALL), nested(clock)])]
    assert run(tmp_path, given) == run(tmp_path, usual)
    assert run(tmp_path, usual)[0] == ids_by_transformers(usual)
    harmony = [
        assistant("Ask.", channel="analysis"),
        assistant(json.dumps(CALL["arguments"]), channel="commentary", recipient="functions.ferry"),
    ]
    usual = [QUESTION, calling("ferry", to="제주") | {"thinking": "Ask."}]
    assert run(tmp_path, [QUESTION, *harmony], "gptoss") == run(tmp_path, usual, "gptoss")
    with pytest.raises(sd.DataError, match="no answer or call follows a turn of the analysis channel"):
        run(tmp_path, [QUESTION, harmony[0]], "gptoss")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "lines.json", "one.jsonl", "long.jsonl"])
def test_records_that_are_bare_lists_of_turns(tmp_path, name):
    first = {"content": "When? " * (4000 if name == "long.jsonl" else 1), "role": "user"}
    given = [[first, ANSWER], [user("Where?"), assistant("Pier two.")]][: 1 if name == "one.jsonl" else 2]
    (tmp_path / name).write_text(json.dumps(given, indent=1) if name == "a.json" else "\n".join(map(json.dumps, given)))
    assert [ids for ids, _ in rows_of(sd.source(tmp_path / name))] == list(map(ids_by_transformers, given))


def test_a_faulty_first_turn_of_a_bare_list_is_reported_as_one(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [[{"role": "skipper", "content": "When?"}, ANSWER], [QUESTION, ANSWER]])
    with pytest.raises(sd.DataError, match="line 1: turn 1 has the role 'skipper'"):
        rows_of(sd.source(path))


def test_a_list_of_records_is_not_taken_for_turns(tmp_path):
    for records in ([{"messages": [QUESTION, ANSWER]}] * 2, [{"role": "captain", "text": "Ahoy"}] * 2):
        (tmp_path / "a.jsonl").write_text(json.dumps(records))
        assert list(sd.source(tmp_path / "a.jsonl")) == records


def test_template_values_in_a_record(tmp_path):
    given = [{"reasoning_effort": "high"}, '{"reasoning_effort": "high"}', None, {"reasoning_effort": "<|end|>"}]
    records = [{"messages": [QUESTION, ANSWER], "chat_template_kwargs": values} for values in given]
    rows = chatted(tmp_path, records, TOKENIZER, template=TEMPLATES["gptoss"], variables={"reasoning_effort": "low"})
    efforts = [TOKENIZER.decode(ids).partition("Reasoning: ")[2].split()[0] for ids, _ in rows]
    assert efforts == ["high", "high", "low", "<|end|>"]
    assert len({ids.count(TOKENIZER.convert_tokens_to_ids("<|end|>")) for ids, _ in rows}) == 1


def test_a_records_values_move_the_mask_as_the_same_variables_do(tmp_path):
    turns, values = [QUESTION, ANSWER], {"enable_thinking": False}
    row = run(tmp_path, {"messages": turns, "chat_template_kwargs": values}, "qwen3_8")
    assert row == run(tmp_path, turns, "qwen3_8", variables=values) != run(tmp_path, turns, "qwen3_8")


HISTORY = [user("Hello"), assistant("Yes?"), QUESTION]


@pytest.mark.parametrize(
    ("record", "column", "whole"),
    [
        ({"prompt": "When?", "chosen": "At nine."}, "chosen", [QUESTION, ANSWER]),
        ({"prompt": "When?", "chosen": [ANSWER]}, "chosen", [QUESTION, ANSWER]),
        ({"prompt": "When?", "chosen": [QUESTION, ANSWER]}, "chosen", [QUESTION, ANSWER]),
        ({"prompt": HISTORY, "chosen": [ANSWER], "system": "S"}, "chosen", [system("S"), *HISTORY, ANSWER]),
        ({"conversations": HISTORY, "chosen": {"from": "gpt", "value": "At nine."}}, "chosen", [*HISTORY, ANSWER]),
        ({"prompt": json.dumps(HISTORY), "completion": json.dumps([ANSWER])}, None, [*HISTORY, ANSWER]),
        ({"messages": HISTORY, "completion": "At nine."}, None, [*HISTORY, ANSWER]),
        ({"prompt": "[1]", "completion": '[{"a": 1}]'}, None, [user("[1]"), assistant('[{"a": 1}]')]),
        ({"prompt": "When? ", "completion": [QUESTION, ANSWER]}, None, [QUESTION, ANSWER]),
        ({"prompt": HISTORY, "chosen": [QUESTION, ANSWER]}, "chosen", [*HISTORY, ANSWER]),
        ({"messages": [QUESTION, ANSWER], "chosen": "At nine."}, "chosen", [QUESTION, ANSWER]),
        ({"chosen": json.dumps({"messages": [QUESTION, ANSWER]})}, "chosen", [QUESTION, ANSWER]),
        ({"prompt": "When?", "completion": "At nine.", "history": [["Hello", "Yes?"]]}, None, [*HISTORY, ANSWER]),
        ({"prompt": "When?", "completion": "At nine.", "history": '[["Hello", "Yes?"]]'}, None, [*HISTORY, ANSWER]),
        ({"prompt": "When?", "completion": "At nine.", "chat_history": HISTORY}, None, [*HISTORY, ANSWER]),
        ({"prompt": "When?", "completion": "At nine.", "history": []}, None, [QUESTION, ANSWER]),
        ({"prompt": HISTORY, "completion": "At nine.", "history": HISTORY[:2]}, None, [*HISTORY, ANSWER]),
        ({"messages": [system("S"), QUESTION, ANSWER], "history": HISTORY[:2]}, None, [system("S"), *HISTORY, ANSWER]),
        (
            {"messages": [QUESTION, ANSWER], "system": [{"type": "text", "text": "S"}]},
            None,
            [system("S"), QUESTION, ANSWER],
        ),
        ({"conversations": {"from": ["human", "gpt"], "value": ["When?", "At nine."]}}, None, [QUESTION, ANSWER]),
        ({"messages": [QUESTION, assistant([{"type": "text", "value": "At nine."}])]}, None, [QUESTION, ANSWER]),
    ],
)
def test_a_conversation_spread_over_columns_or_parts(tmp_path, record, column, whole):
    row = run(tmp_path, {**record, "rejected": "Never."}, column=column)
    assert row[0] == ids_by_transformers(whole)
    assert answers(TOKENIZER, row) == [whole[-1]["content"] + "<|im_end|>"]


def test_a_conversation_that_opens_with_a_greeting_takes_no_prompt(tmp_path):
    turns = [assistant("Welcome."), QUESTION, ANSWER]
    assert run(tmp_path, {"messages": turns, "prompt": "Write a dialogue."})[0] == ids_by_transformers(turns)


RECORDS = [
    {"messages": [QUESTION, calling("ferry", to="제주"), RESULT, ANSWER], "tools": [nested(FERRY)]},
    {
        "messages": [user("Book."), calling("book", seats=[{"row": 3}, {"deck": "top"}])],
        "tools": [nested(function("book", seats="array"))],
    },
    {"messages": [user("Time?"), calling("clock"), RESULT, assistant("Nine.", weight=1)], "tools": None},
    {"messages": [QUESTION, assistant("Soon.", weight=0), QUESTION, ANSWER], "tools": None},
]


def stored(folder, form):
    table, path = table_of(RECORDS), folder / "chats.parquet"
    pq.write_table(table, path, row_group_size=2)
    if form == "arrow":
        with pa.ipc.new_stream(path := folder / "chats.arrow", table.schema) as writer:
            writer.write_table(table)
    if form == "zip":
        with zipfile.ZipFile(folder / "chats.zip", "w") as archive:
            archive.write(path, "chats.parquet")
        return folder / "chats.zip"
    objects = {
        "Dataset": lambda: datasets.Dataset(table),
        "from_list": lambda: datasets.Dataset.from_list(RECORDS),
        "IterableDataset": lambda: datasets.Dataset(table).to_iterable_dataset(2),
        "mapped": lambda: datasets.Dataset(table).to_iterable_dataset(2).map(lambda record: record),
    }
    return objects[form]() if form in objects else path


def rows_of(stream):
    return [(row["input_ids"].tolist(), row["labels"].tolist()) for row in stream.chat(TOKENIZER, template=QWEN)]


@pytest.mark.parametrize("form", ["parquet", "arrow", "zip", "Dataset", "from_list", "IterableDataset", "mapped"])
def test_a_table_gives_the_ids_of_jsonl(tmp_path, form):
    if form == "from_list" and SORTS_KEYS:
        pytest.skip("this release of pyarrow does not keep the order of keys in a table that it infers")
    source, wanted = sd.source(stored(tmp_path, form)), rows_of(source_of(tmp_path, RECORDS))
    assert [ids for ids, _ in wanted] == [ids_by_transformers(one["messages"], tools=one["tools"]) for one in RECORDS]
    assert rows_of(source) == wanted
    assert rows_of(source.map(lambda one: {"conversation": one["messages"], "tools": one["tools"]})) == wanted


def test_other_stages_still_see_a_tables_nulls(tmp_path):
    assert list(sd.source(stored(tmp_path, "parquet"))) == pa.Table.from_pylist(RECORDS).to_pylist()


def test_a_null_that_was_written_stays_beside_filled_ones(tmp_path):
    turns = [QUESTION, calling("ferry", to=None, via={"name": None})]
    text = json.dumps(turns)
    folder = stored(tmp_path, "parquet").parent
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(json.dumps({"messages": turns}).encode()))
    write_jsonl(folder / "b.jsonl", [{"messages": turns}])
    pq.write_table(pa.table({"messages": [text]}), folder / "c.parquet")
    pq.write_table(pa.table({"messages": json_array([turns])}), folder / "d.parquet")
    wanted = ids_by_transformers(turns)
    assert "null" in TOKENIZER.decode(wanted)
    mixed = [ids for ids, _ in rows_of(sd.source(folder / "**").shuffle())]
    assert mixed.count(wanted) == 4
    assert sum("null" in TOKENIZER.decode(ids) for ids in mixed) == 4
    parsed = sd.source(folder / "c.parquet").map(lambda record: {"messages": json.loads(record["messages"])})
    assert rows_of(parsed)[0][0] == wanted
    without_schema = datasets.Dataset.from_dict({"messages": [text]}).to_iterable_dataset().map(lambda record: record)
    assert rows_of(sd.source(without_schema))[0][0] == wanted


def test_arguments_in_an_arrow_map(tmp_path):
    call = pa.struct({"name": pa.string(), "arguments": pa.map_(pa.string(), pa.string())})
    turn = pa.struct({"role": pa.string(), "content": pa.string(), "tool_calls": pa.list_(call)})
    messages = pa.array([[QUESTION, assistant("", tool_calls=[CALL])]], pa.list_(turn))
    pq.write_table(pa.table({"messages": messages}), tmp_path / "a.parquet")
    assert rows_of(sd.source(tmp_path / "a.parquet"))[0][0] == ids_by_transformers(
        [QUESTION, calling("ferry", to="제주")]
    )


def test_a_fine_tune_on_parquet_gets_the_batches_of_its_jsonl_twin(tmp_path):
    def fine_tune(source):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(TOKENIZER), **sizes))
        seen = []
        model.register_forward_pre_hook(
            lambda _, __, batch: seen.append([batch[key].tolist() for key in ("input_ids", "labels")]), with_kwargs=True
        )
        stream = source.chat(TOKENIZER, template=QWEN).pad(1024).steps(4, global_batch_size=2, lanes=1)
        arguments = transformers.TrainingArguments(
            tmp_path / "out", per_device_train_batch_size=2, use_cpu=True, save_strategy="no", disable_tqdm=True
        )
        return sd.Trainer(model, arguments, train_dataset=stream).train().training_loss, seen

    loss, batches = fine_tune(sd.source(stored(tmp_path, "parquet")))
    assert len(batches) == 4
    assert (loss, batches) == fine_tune(source_of(tmp_path, RECORDS))
