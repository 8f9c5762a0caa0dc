"""The short cuts for plain conversations give the rows and the errors of the long way."""

import random

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers import AutoTokenizer

import streamdata as sd
from streamdata.tokenization.chat import skeletons, template
from streamdata.tokenization.engines.reference import FastTokenizer
from tests.tokenization.chat_styles import STYLES, tokenizer_of
from tests.tokenization.chatting import assistant, chatted, conversations, system, user
from tests.tokenization.helpers import GEMMA_STYLE, odd_texts, source_of
from tests.tokenization.model_templates import ORIGINALS, TEMPLATES, has_tags, tokenizer_for

# Texts that templates act on, or that look like their headers, their ends, or the marks of a trace.
ODD = [
    *("", " ", "\n", " A", "A\n\n", "\xa0A\u3000", 'say "so"\\', "강 e\u0301", "^70319.0^", "Probe1Words", "/no_think"),
    *("<think>", "<think>\nT", "T</think>A", "<think>\n\n</think>\n\nA", "<tool_response>R</tool_response>"),
    *(
        "Assistant: A",
        "A\n\nUser: Q",
        "assistant\n",
        "<|im_end|>",
        "A</s>",
        "[/INST]",
        "A <",
        "|>",
        "{}",
        "long " * 300,
    ),
]
ODD_CONVERSATIONS = [
    *([user("Q"), assistant(text)] for text in ODD),
    *([system(text), user(text), assistant(text), user("Q"), assistant("A")] for text in ODD),
    [user("Q")],
    [assistant("Hello."), user("Q"), assistant("A")],
    [user("Q"), user("Q"), assistant("A"), assistant("B")],
    [user("Q"), assistant("A"), system("S"), user("Q"), assistant("A"), user("Q")],
    [
        {"role": "developer", "content": "D"},
        user("Q"),
        assistant("A"),
        {"role": "tool", "content": "R"},
        assistant("B"),
    ],
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    records = [{"messages": messages} for messages in [*ODD_CONVERSATIONS, *conversations(10, seed=3)]]
    return source_of(tmp_path_factory.mktemp("chats"), records, on_error="skip")


def outcomes(stream, monkeypatch):
    """The rows, and the reason and the message for each record that has none."""
    errors = []
    monkeypatch.setattr("streamdata.core.cursor.Scope.reject", lambda scope, tag, *error: errors.append(error))
    return [(row["input_ids"].tolist(), row["labels"].tolist()) for row in stream], errors


def check_both_ways(stream, monkeypatch):
    shortened, trace = [], skeletons.Skeletons.trace
    monkeypatch.setattr(skeletons.Skeletons, "trace", lambda *given: shortened.append(trace(*given)) or shortened[-1])
    quick = outcomes(stream, monkeypatch)
    monkeypatch.setattr(skeletons.Skeletons, "trace", lambda *given: None)
    monkeypatch.setattr(FastTokenizer, "byte_lengths", None)
    for method in ("getattr", "is_safe_attribute"):
        monkeypatch.setattr(template._Sandbox, method, getattr(ImmutableSandboxedEnvironment, method))
    assert quick == outcomes(stream, monkeypatch)
    assert any(shortened)


@pytest.mark.parametrize("name", [name for name in ORIGINALS if not has_tags(name)])
def test_every_template_of_trl(source, monkeypatch, name):
    check_both_ways(source.chat(tokenizer_for(name), template=TEMPLATES[name], ignore="thoughts"), monkeypatch)


@pytest.mark.parametrize("labels", ["all", "last"])
@pytest.mark.parametrize("style", STYLES)
def test_every_style(source, monkeypatch, style, labels):
    check_both_ways(source.chat(tokenizer_of(style), template=STYLES[style].plain, labels=labels), monkeypatch)


@pytest.mark.parametrize(
    "words",
    [
        "m.content[:600]",
        "m.content | replace('so', 'thus')",
        "m.content if m.content != 'Assistant: A' else ''",
        "m.content ~ ('!' if '강' in m.content else '')",
        "m.content * (2 if '강' in m.content else 1)",
    ],
)
def test_a_template_that_acts_on_some_words(source, monkeypatch, words):
    given = STYLES["deepseek"].plain.replace("m.content", f"({words})")
    check_both_ways(source.chat(tokenizer_of("deepseek"), template=given), monkeypatch)


def test_generation_tags_that_depend_on_the_words(tmp_path):
    given = (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'user' or 'draft' in m.content %}{{ m.content }}"
        "{% else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}{% endfor %}"
    )
    chats = [[user("Q"), assistant(text), user("Q"), assistant("B")] for text in ("A", "draft")]
    rows = chatted(tmp_path, chats, "bytes", template=given)
    assert [bytes(label for label in labels if label >= 0) for _, labels in rows] == [b"AB", b"B"]


@pytest.mark.parametrize("attribute", ["m.__class__", "m.pop('role')", "loop._iterator", "m.role.__class__", "ns._x"])
def test_the_sandbox_still_refuses(tmp_path, attribute):
    given = "{% set ns = namespace(_x=1) %}{% for m in messages %}{{ (ATTRIBUTE).name }}{% endfor %}"
    with pytest.raises(sd.ConfigError, match="unsafe"):
        source_of(tmp_path, [{}]).chat("bytes", template=given.replace("ATTRIBUTE", attribute))


@pytest.mark.parametrize("style", ["gemma", "qwen3", "smollm"])
def test_labels_by_bytes_are_those_by_the_references_offsets(tmp_path, request, monkeypatch, style):
    tokenizer = {
        "gemma": lambda: AutoTokenizer.from_pretrained(GEMMA_STYLE),
        "qwen3": lambda: tokenizer_of("qwen3"),
        "smollm": lambda: request.getfixturevalue("smollm"),
    }[style]()
    rng, texts = random.Random(0), odd_texts(300, seed=4)
    chats = [[turn(rng.choice(texts)) for turn in (user, assistant) * 2] for _ in range(300)]
    stream = source_of(tmp_path, [{"messages": chat} for chat in chats], on_error="skip")
    check_both_ways(stream.chat(tokenizer, template=STYLES["olmo"].plain if style == "qwen3" else None), monkeypatch)
