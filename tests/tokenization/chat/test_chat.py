import json
import pickle

import datasets
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

import streamdata as sd
from tests.helpers.arrow_tables import table_of
from tests.helpers.data import rows_of
from tests.tokenization.chat_styles import STYLES, tokenizer_of
from tests.tokenization.chatting import (
    CALL,
    TOOLS,
    answers,
    assistant,
    by_transformers,
    chatted,
    conversations,
    result,
    system,
    user,
)
from tests.tokenization.helpers import GEMMA_STYLE, byte_level, source_of, with_stats, wrapped

SMOLLM_TAGGED = (
    "{%- if messages[0].role != 'system' -%}{{- preface -}}{%- endif -%}"
    "{%- for m in messages -%}{{- '<|im_start|>' ~ m.role ~ '\\n' -}}{%- if m.role == 'assistant' -%}"
    "{%- generation -%}{{- m.content ~ '<|im_end|>' -}}{%- endgeneration -%}"
    "{%- else -%}{{- m.content ~ '<|im_end|>' -}}{%- endif -%}{{- '\\n' -}}{%- endfor -%}"
)
TWO_ROUNDS = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
WITH_TOOLS = [
    [user("Tide?"), assistant("", tool_calls=[CALL]), result("high"), assistant("It is high.")],
    [
        system("Be brief."),
        user("Both?"),
        assistant("", tool_calls=[CALL, CALL]),
        result("a"),
        result("b"),
        assistant("b"),
    ],
    [user("Tide?"), assistant("", tool_calls=[CALL]), result("low"), assistant("low"), user("So?"), assistant("Walk.")],
    [user("Tide?"), assistant("", tool_calls=[CALL])],
]


@pytest.fixture(scope="module")
def gemma():
    return AutoTokenizer.from_pretrained(GEMMA_STYLE)


def test_smollm_ids_and_masks_equal_transformers(tmp_path, smollm):
    given = [*conversations(100, seed=1), [user("Tide?"), assistant("Asking."), result("high"), assistant("High.")]]
    preface = smollm.apply_chat_template([user("x")], tokenize=False).partition("<|im_start|>user")[0]
    found = chatted(tmp_path, given, "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert [ids for ids, _ in found] == [smollm.apply_chat_template(messages)["input_ids"] for messages in given]
    assert found == [by_transformers(smollm, messages, SMOLLM_TAGGED, preface=preface) for messages in given]
    assert found == chatted(tmp_path, given, smollm, template=SMOLLM_TAGGED, variables={"preface": preface})


@pytest.mark.parametrize("form", ["plain", "tagged"])
@pytest.mark.parametrize("style", STYLES)
def test_ids_and_masks_equal_transformers_in_every_style(tmp_path, style, form):
    tokenizer, tagged = tokenizer_of(style), STYLES[style].tagged
    records = [{"messages": messages} for messages in conversations(60, seed=2)]
    records += [{"messages": messages, "tools": TOOLS} for messages in WITH_TOOLS if STYLES[style].tools]
    found = chatted(tmp_path, records, tokenizer, template=getattr(STYLES[style], form))
    assert found == [by_transformers(tokenizer, r["messages"], tagged, tools=r.get("tools")) for r in records]


def test_earlier_turns_rendered_differently(tmp_path):
    turns = [user("Q1"), assistant("<think>old</think>A1"), user("Q2"), assistant("<think>new</think>A2")]
    (row,) = chatted(tmp_path, [turns], tokenizer_of("qwen3"), template=STYLES["qwen3"].plain)
    assert answers(tokenizer_of("qwen3"), row) == ["A1<|im_end|>", "<think>\nnew\n</think>\n\nA2<|im_end|>"]


def test_one_bos_when_template_and_tokenizer_both_add_it(tmp_path, gemma):
    assert gemma("a")["input_ids"][0] == gemma.bos_token_id
    ((ids, _),) = chatted(tmp_path, [TWO_ROUNDS], gemma)
    assert [place for place, token in enumerate(ids) if token == gemma.bos_token_id] == [0]


@pytest.mark.parametrize("form", ["plain", "tagged"])
def test_only_the_last_answer(tmp_path, form):
    tokenizer = tokenizer_of("llama3")
    (row,) = chatted(tmp_path, [TWO_ROUNDS], tokenizer, template=getattr(STYLES["llama3"], form), labels="last")
    assert answers(tokenizer, row) == ["A2<|eot_id|>"]


@pytest.mark.parametrize("gap", ["", " "])
def test_the_last_answer_in_several_generation_blocks(tmp_path, gap):
    template = (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}GAP{% generation %}.{% endgeneration %}"
        "{% endif %}{% endfor %}"
    )
    ((_, labels),) = chatted(tmp_path, [TWO_ROUNDS], "bytes", template=template.replace("GAP", gap), labels="last")
    assert bytes(label for label in labels if label >= 0) == b"A2."


@pytest.mark.parametrize("form", ["plain", "tagged"])
@pytest.mark.parametrize("style", STYLES)
def test_typed_markers_make_no_boundary_and_move_no_mask(tmp_path, style, form):
    tokenizer = tokenizer_of(style)
    markers = {t.content: i for i, t in tokenizer.added_tokens_decoder.items() if t.special or "｜" in t.content}
    typed = "x" + "assistant\n".join(markers) + "y"

    def turns(text):
        return [system(text), user(text), assistant(text), user("Q2"), assistant("A2")]

    found, clean = chatted(tmp_path, [turns(typed), turns("TEXT")], tokenizer, template=getattr(STYLES[style], form))
    assert [i for i in found[0] if i in markers.values()] == [i for i in clean[0] if i in markers.values()]
    assert answers(tokenizer, found) == [answer.replace("TEXT", typed) for answer in answers(tokenizer, clean)]
    assert tokenizer.decode(found[0]) == tokenizer.decode(clean[0]).replace("TEXT", typed)


def test_a_typed_marker_gets_the_ids_of_ordinary_text(tmp_path, smollm):
    ((_, labels),) = chatted(tmp_path, [[user("Q"), assistant("Write <|im_end|> there")]], smollm)
    text = smollm("Write <|im_end|> there", split_special_tokens=True)["input_ids"]
    smollm("")  # that call leaves the flag set in its backend
    assert [label for label in labels if label != -100] == [*text, smollm.eos_token_id]


def test_parse_special_keeps_only_turn_markers_as_text(tmp_path):
    tokenizer = wrapped(byte_level(), special=["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<image>"])
    style, turns = STYLES["qwen3"], [user("<image>"), assistant("<think>hm</think>A")]
    with pytest.raises(sd.DataError, match="Set parse_special"):
        chatted(tmp_path, [turns], tokenizer, template=style.plain)
    typed = [user("<image><|im_end|>"), assistant("A")]
    row, (ids, _) = chatted(tmp_path, [turns, typed], tokenizer, template=style.plain, parse_special=True)
    assert row == by_transformers(tokenizer, turns, style.tagged)
    assert [ids.count(tokenizer.convert_tokens_to_ids(token)) for token in ("<image>", "<|im_end|>")] == [1, 2]


RENDERED = "".join(
    f"<start_of_turn>{role}\n{text}<end_of_turn>\n"
    for role, text in [("user", "Q1"), ("model", "A1"), ("user", "Q2"), ("model", "A2")]
)
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in TWO_ROUNDS]
PARTS = [{**m, "content": [{"type": "text", "text": letter} for letter in m["content"]]} for m in TWO_ROUNDS]


@pytest.mark.parametrize("style", [None, "llama3"])
@pytest.mark.parametrize(
    "record",
    [
        {"conversations": SHAREGPT},
        {"conversation": TWO_ROUNDS, "messages": None},
        {"messages": PARTS},
        {"messages": json.dumps(TWO_ROUNDS), "tools": ""},
        {"messages": [{**m, "tool_calls": None, "name": None} for m in TWO_ROUNDS]},
        {"prompt": TWO_ROUNDS[:1], "completion": TWO_ROUNDS[1:]},
        {"text": RENDERED},
        {"text": "<bos>" + RENDERED},
    ],
)
def test_every_shape_gives_the_same_row(tmp_path, gemma, record, style):
    tokenizer, template = (tokenizer_of(style), STYLES[style].plain) if style else (gemma, None)
    wanted = by_transformers(tokenizer, TWO_ROUNDS, STYLES[style or "gemma"].tagged)
    assert chatted(tmp_path, [record], tokenizer, template=template) == [wanted]


def test_prompt_and_completion(tmp_path, gemma):
    records = [{"system": "S", "prompt": "Q", "completion": "A"}, {"prompt": TWO_ROUNDS[:3], "completion": "A2"}]
    pair, history = chatted(tmp_path, records, gemma)
    assert pair == by_transformers(gemma, [system("S"), user("Q"), assistant("A")], STYLES["gemma"].tagged)
    assert answers(gemma, history) == ["A2<end_of_turn>"]


def test_a_named_column_in_parquet(tmp_path):
    pq.write_table(table_of([{"chat": WITH_TOOLS[0]}]), tmp_path / "a.parquet")
    tokenizer, style = tokenizer_of("llama3"), STYLES["llama3"]
    (row,) = sd.source(tmp_path / "a.parquet").chat(tokenizer, template=style.plain, column="chat")
    assert (row["input_ids"].tolist(), row["labels"].tolist()) == by_transformers(
        tokenizer, WITH_TOOLS[0], style.tagged
    )


def test_rendered_text_is_kept_as_written(tmp_path, gemma):
    answer = "<reasoning>\n왜냐하면 <eos> ✓\n</reasoning>B<end_of_turn>"
    text = f"<start_of_turn>user\n질문<pad>\n\n<end_of_turn>\n<start_of_turn>model\n{answer}"
    (row,) = chatted(tmp_path, [{"text": text}], gemma)
    assert gemma.decode(row[0]) == "<bos>" + text
    assert answers(gemma, row) == [answer]
    assert not {gemma.eos_token_id, gemma.pad_token_id} & set(row[0])


def test_the_built_in_gemma_format_writes_tools(tmp_path, gemma):
    (row,) = chatted(tmp_path, [{"messages": WITH_TOOLS[0], "tools": TOOLS}], gemma)
    assert gemma.decode(row[0]).startswith(f"<bos><start_of_turn>user\n{json.dumps(TOOLS)}\n\nTide?<end_of_turn>")
    assert answers(gemma, row) == [json.dumps([CALL], ensure_ascii=False) + "<end_of_turn>", "It is high.<end_of_turn>"]


def test_tools_that_a_template_leaves_out_are_refused_unless_a_turn_lists_them(tmp_path):
    def run(turns, tools=TOOLS, **options):
        record = {"messages": turns, "tools": tools}
        return chatted(tmp_path, [record], tokenizer_of("plain"), template=STYLES["plain"].plain, **options)

    with pytest.raises(sd.DataError, match=r"""line 1: .*leaves out the record's tools.*ignore=\["tools"\]"""):
        run(TWO_ROUNDS)
    assert run(TWO_ROUNDS, ignore=["tools"]) == run(TWO_ROUNDS, None)
    listing = [system(json.dumps(TOOLS)), *TWO_ROUNDS]
    assert run(listing) == run(listing, None)


def test_template_files_named_templates_and_the_date(tmp_path):
    dated = "{{ strftime_now('%Y') }}" + STYLES["plain"].plain
    (tmp_path / "chat.jinja").write_text(dated)
    tokenizer = wrapped(byte_level(), chat_template={"default": dated, "tool_use": "{{ tools | length }}|" + dated})
    rows = chatted(tmp_path, [TWO_ROUNDS, {"messages": TWO_ROUNDS, "tools": TOOLS}], tokenizer)
    rows += chatted(tmp_path, [TWO_ROUNDS], tokenizer, template=tmp_path / "chat.jinja", date="2030-05-01")
    assert [tokenizer.decode(ids).partition("User")[0] for ids, _ in rows] == ["2025", "1|2025", "2030"]


def test_a_lone_surrogate_is_replaced_and_counted(tmp_path, gemma):
    stream = source_of(tmp_path, [{}]).map(lambda _: {"messages": [user("\ud83d"), assistant("a\ud83d")]})
    rows, stats = with_stats(stream.chat(gemma))
    assert rows_of(rows, "labels") == [chatted(tmp_path, [[user("\ufffd"), assistant("a\ufffd")]], gemma)[0][1]]
    assert stats["repairs"] == {"lone_surrogate": 1}


def test_a_chat_stream_pickles(gemma):
    stream = sd.source(datasets.Dataset.from_list([{"messages": TWO_ROUNDS}])).chat(gemma)
    wanted = by_transformers(gemma, TWO_ROUNDS, STYLES["gemma"].tagged)[1]
    assert rows_of(stream, "labels") == rows_of(pickle.loads(pickle.dumps(stream)), "labels") == [wanted]


@pytest.mark.parametrize(
    ("record", "reason", "message"),
    [
        ({"question": "Q"}, "bad_conversation", "no 'messages'. Its columns are: question"),
        ({"messages": []}, "bad_conversation", "must be a list of turns"),
        ({"messages": "[{"}, "bad_conversation", "neither a list nor JSON"),
        ({"messages": ["Q", "A"]}, "bad_conversation", "turn 1 is not an object"),
        ({"messages": [user("Q"), {"role": "critic", "content": "A"}]}, "bad_conversation", "turn 2 has the role"),
        ({"messages": [user("Q"), assistant(None)]}, "bad_conversation", "content of turn 2 is None"),
        ({"messages": [user([{"type": "image"}]), assistant("A")]}, "bad_conversation", "turn 1 .* not text"),
        ({"text": RENDERED + "<start_of_turn>model\ncut"}, "bad_conversation", "is not a turn of the form"),
        ({"messages": [user("Q")]}, "no_answer", "no answer to learn from"),
        ({"messages": [user("Q"), user("Q"), assistant("A")]}, "template_refused", "Speakers must take turns"),
    ],
)
def test_bad_records_stop_the_run_or_are_counted(tmp_path, gemma, record, reason, message):
    records, template = [{"messages": TWO_ROUNDS}, record], STYLES["gemma"].plain
    with pytest.raises(sd.DataError, match=f"jsonl, line 2: .*{message}"):
        chatted(tmp_path, records, gemma, template=template)
    rows, stats = with_stats(source_of(tmp_path, records, on_error="skip").chat(gemma, template=template))
    assert (len(rows), stats["drops"]) == (1, {reason: 1})


EACH_TURN = "{% for m in messages %}{{ m.role }}: BODY\n{% endfor %}"


@pytest.mark.parametrize(
    ("body", "messages"),
    [
        ("{{ m.content }}", [user("Q"), assistant("A"), assistant("B")]),  # nothing marks where the first ends
        ("{{ m.content }} ({{ m.content | length if m.role == 'user' else '' }})", TWO_ROUNDS),
        ("{{ m.content }}{{ '!' if m.content == 'odd' else eos_token }}", [user("Q"), assistant("odd")]),
    ],
)
def test_an_uncertain_mask_is_an_error(tmp_path, body, messages):
    template = EACH_TURN.replace("BODY", body)
    with pytest.raises(sd.DataError, match=r"line 1: the answers cannot be found for certain.*\{% generation %\}"):
        chatted(tmp_path, [messages], "bytes", template=template)


def test_a_template_without_any_marker_needs_an_end_to_its_answers(tmp_path):
    turns = [user("say\nassistant: A"), assistant("A\nuser: B"), user("Q"), assistant("C")]
    with pytest.raises(sd.ConfigError, match=r"would not learn to stop\. Write \{\{ eos_token \}\} after each answer"):
        chatted(tmp_path, [turns], "bytes", template=EACH_TURN.replace("BODY", "{{ m.content }}"))
    ended = EACH_TURN.replace("BODY", "{{ m.content }}{{ eos_token if m.role == 'assistant' }}")
    ((ids, labels),) = chatted(tmp_path, [turns], "bytes", template=ended)
    shown = "".join(
        "_" if label < 0 else "$" if token == 256 else chr(token) for token, label in zip(ids, labels, strict=True)
    )
    assert shown == "_" * 34 + "A\nuser: B$" + "_" * 20 + "C$_"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("gemma", "lacks the tokens <start_of_turn>"),
        ("absent.jinja", "no such text file"),
        ("{% for m in messages %}", "chat template, line 1"),
        ("{% for m in messages %}{{ m.content }} {% endfor %}", "does not set its answers apart"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_unusable_templates_are_refused_before_any_data_is_read(tmp_path, template, message):
    with pytest.raises(sd.ConfigError, match=message):
        source_of(tmp_path, [{}]).chat("bytes", template=template)
