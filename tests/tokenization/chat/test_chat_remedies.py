"""Each refusal of `chat`, and that following its advice ends it."""

import pytest

import streamdata as sd
from tests.tokenization.chat_styles import STYLES, tokenizer_of
from tests.tokenization.chatting import CALL, answers, assistant, chatted, result, system, user
from tests.tokenization.helpers import byte_level, source_of, with_stats, wrapped
from tests.tokenization.model_templates import TEMPLATES, tokenizer_for

TOKENIZER = tokenizer_for("qwen2_5")
Q, A, CALLING = user("Tide?"), assistant("High."), assistant("", tool_calls=[CALL])
ROUND = [Q, CALLING, result("six feet"), A]
GEMMA_TEXT = "<start_of_turn>user\nTide?<end_of_turn>\n<start_of_turn>model\nHigh."


def with_call(**function):
    return [Q, assistant("", tool_calls=[{"type": "function", "function": function}])]


def with_values(values):
    return {"messages": [Q, A], "chat_template_kwargs": values}


def refusal(folder, record, template, reason, advice, **options):
    record = {"messages": record} if isinstance(record, list) else record
    with pytest.raises(sd.DataError, match=f"line 1: .*{advice}.*set on_error: skip"):
        chatted(folder, [record], TOKENIZER, template=template, **options)
    skipping = source_of(folder, [record, {"messages": [Q, A], "chosen": [Q, A]}], on_error="skip")
    assert with_stats(skipping.chat(TOKENIZER, template=template, **options))[1]["drops"] == {reason: 1}


@pytest.mark.parametrize(
    ("name", "reason", "advice", "given", "mended"),
    [
        ("qwen2_5", "bad_conversation", "Use system, user", [Q, {"role": "critic", "content": "x"}], [Q, A]),
        ("qwen2_5", "bad_conversation", "Give it the role assistant", [Q | {"tool_calls": [CALL]}, A], [Q, CALLING]),
        (
            "qwen2_5",
            "bad_conversation",
            "with a name and arguments",
            with_call(arguments={}),
            with_call(name="tide", arguments={}),
        ),
        (
            "qwen2_5",
            "bad_conversation",
            "as a JSON object",
            with_call(name="tide", arguments="Hull"),
            with_call(name="tide", arguments='{"port": "Hull"}'),
        ),
        (
            "qwen2_5",
            "bad_conversation",
            "Write it as {name, arguments}",
            [Q, {"from": "function_call", "value": "tide()"}],
            [Q, {"from": "function_call", "value": '{"name": "tide", "arguments": {}}'}],
        ),
        ("qwen2_5", "bad_conversation", "Replace it with 'train'", [Q, A | {"mask": 1}], [Q, A | {"train": True}]),
        ("qwen2_5", "bad_conversation", "Write it as 0 or 1", [Q, A | {"weight": "heavy"}], [Q, A | {"weight": 1}]),
        (
            "qwen2_5",
            "bad_conversation",
            "Mend it, or give messages",
            {"text": GEMMA_TEXT},
            {"text": GEMMA_TEXT + "<end_of_turn>"},
        ),
        ("qwen2_5", "bad_conversation", "Write it as an object", with_values([1]), with_values({})),
        (
            "gptoss",
            "bad_conversation",
            "Mend them",
            with_values({"reasoning_effort": 3}),
            with_values({"reasoning_effort": "low"}),
        ),
        ("qwen2_5", "no_answer", "Add a trained assistant turn", [Q, A | {"weight": 0}], [Q, A | {"weight": 0}, Q, A]),
        ("gemma3", "template_refused", "Mend the record", [Q, Q, A], [Q, A]),
        ("gptoss", "not_written", r"turn 3 \(system\). Remove it", [Q, A, system("Tide?"), Q, A], [Q, A, Q, A]),
        ("gemma4_training", "not_written", r"turn 2 \(tool\). Remove it", [Q, result({"feet": 6}), A], [Q, A]),
        (
            "gptoss",
            "not_written",
            "Give each call a turn",
            [Q, assistant("", tool_calls=[CALL, CALL]), result("a"), result("b"), A],
            [Q, CALLING, result("a"), CALLING, result("b"), A],
        ),
        (
            "mistral_large_4_training",
            "uncertain_mask",
            "Join answers",
            [Q, A | {"weight": 0}, A],
            [Q, assistant("High. High.")],
        ),
    ],
)
def test_mending_the_record(tmp_path, name, reason, advice, given, mended):
    refusal(tmp_path, given, TEMPLATES[name], reason, advice)
    assert answers(TOKENIZER, *chatted(tmp_path, [mended], TOKENIZER, template=TEMPLATES[name]))


EACH_TURN = "{% for m in messages %}{{ m.role }}: BODY\n{% endfor %}"
TAGGED = "{% generation %}{{ m.content }}</s>{% endgeneration %}"
ANSWERS_TAGGED = "{% if m.role == 'assistant' %}" + TAGGED + "{% else %}OTHER{% endif %}"
COUNTING = "{{ m.content }} ({{ m.content | length if m.role == 'user' else '' }})"
OWN = {
    "counting": EACH_TURN.replace("BODY", COUNTING),
    "counting, tagged": EACH_TURN.replace("BODY", ANSWERS_TAGGED.replace("OTHER", COUNTING)),
    "results tagged": EACH_TURN.replace(
        "BODY", "{% if m.role != 'user' %}" + TAGGED + "{% else %}{{ m.content }}{% endif %}"
    ),
    "answers tagged": EACH_TURN.replace("BODY", ANSWERS_TAGGED.replace("OTHER", "{{ m.content }}")),
}
NATIVE_RESULT = [Q, CALLING | {"tool_responses": [{"name": "tide", "response": {"depth": "six feet"}}]}, Q, A]


@pytest.mark.parametrize(
    ("name", "reason", "advice", "turns", "other"),
    [
        ("smollm2", "not_written", "Give a template that writes tool calls", ROUND, "qwen2_5"),
        ("phi3", "not_written", "give a template that writes it", [Q, A, result("six feet"), A], "qwen2_5"),
        ("gemma3", "template_refused", "give another template", ROUND, "qwen2_5"),
        ("gemma4", "uncertain_mask", "{% generation %}", ROUND, "gemma4_training"),
        ("gemma4", "uncertain_mask", "{% generation %}", [Q, CALLING, result({"six feet": 1})], "gemma4_training"),
        ("gemma4", "uncertain_mask", "{% generation %}", NATIVE_RESULT, "gemma4_training"),
        (
            "results tagged",
            "uncertain_mask",
            "around just what the assistant",
            [Q, result("six feet"), A],
            "answers tagged",
        ),
    ],
)
def test_giving_another_template(tmp_path, name, reason, advice, turns, other):
    templates = TEMPLATES | OWN
    refusal(tmp_path, turns, templates[name], reason, advice)
    (row,) = chatted(tmp_path, [turns], TOKENIZER, template=templates[other])
    assert "six feet" in TOKENIZER.decode(row[0])
    assert "six feet" not in "".join(answers(TOKENIZER, row))


def test_tags_settle_a_template_that_notices_marks(tmp_path):
    turns = [Q, assistant("Low.", weight=0), Q, A]
    with pytest.raises(sd.DataError, match=r"once it is marked.*\{% generation %\}"):
        chatted(tmp_path, [turns], TOKENIZER, template=OWN["counting"])
    (row,) = chatted(tmp_path, [turns], TOKENIZER, template=OWN["counting, tagged"])
    assert answers(TOKENIZER, row) == ["High.</s>"]
    assert "Tide? (5)" in TOKENIZER.decode(row[0])


def test_a_value_that_is_nested_too_deeply(tmp_path):
    deep = {}
    for _ in range(2000):
        deep = {"a": deep}
    source = source_of(tmp_path, [{}]).map(lambda _: {"messages": [Q, A | {"notes": deep}]})
    with pytest.raises(sd.DataError, match=r"line 1: .*nested too deeply"):
        list(source.chat(TOKENIZER, template=TEMPLATES["qwen2_5"]))


def test_naming_or_writing_the_column(tmp_path):
    source, template = source_of(tmp_path, [{"ask": "Tide?", "say": "High.", "talk": [Q, A]}]), TEMPLATES["qwen2_5"]
    with pytest.raises(sd.DataError, match=r"with column=, or .* format\(messages=\)"):
        list(source.chat(TOKENIZER, template=template))
    written = source.format(messages=[user("{{ ask }}"), assistant("{{ say }}")]).chat(TOKENIZER, template=template)
    named = source.chat(TOKENIZER, template=template, column="talk")
    assert [row["labels"].tolist() for row in written] == [row["labels"].tolist() for row in named] != []


def test_a_typed_turn_marker_is_not_sent_to_parse_special(tmp_path):
    template = STYLES["olmo"].plain.replace("m.content ~", "m.content.replace('<|im_start|>', '') ~")
    turns, tokenizer = [user("a<|im_start|>"), A], tokenizer_of("olmo")
    for parse_special in (False, True):
        with pytest.raises(sd.DataError, match=r"turn marker that is typed in a message\. Remove it\."):
            chatted(tmp_path, [turns], tokenizer, template=template, parse_special=parse_special)
    assert chatted(tmp_path, [[user("a"), A]], tokenizer, template=template)


def test_the_templates_that_an_error_offers_work(tmp_path):
    text = STYLES["plain"].plain
    (tmp_path / "chat.jinja").write_text(text)
    several = wrapped(byte_level(), chat_template={"rag": text, "tool_use": text})
    for tokenizer, template in [(several, None), ("bytes", None), ("bytes", "gemma"), ("bytes", "absent.jinja")]:
        with pytest.raises(sd.ConfigError, match="Jinja text or a file") as refused:
            chatted(tmp_path, [[Q, A]], tokenizer, template=template)
        assert "'gemma'" not in str(refused.value)
        for offered in (text, tmp_path / "chat.jinja"):
            assert chatted(tmp_path, [[Q, A]], tokenizer, template=offered)
    with pytest.raises(sd.ConfigError, match="'gemma'"):
        chatted(tmp_path, [[Q, A]], tokenizer_of("gemma"), template="gema")
    assert chatted(tmp_path, [[Q, A]], tokenizer_of("gemma"), template="gemma")
