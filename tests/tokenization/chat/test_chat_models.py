"""Every template that trl ships. The oracle is transformers' mask for the twin that has generation tags."""

import re
from contextlib import suppress

import jinja2
import pytest

import streamdata as sd
from tests.helpers.data import write_jsonl
from tests.tokenization.chatting import answers, assistant, by_transformers, system, user
from tests.tokenization.helpers import ROOT, with_stats
from tests.tokenization.model_templates import ORIGINALS, TEMPLATES, has_tags, tokenizer_for, undated

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide.", "parameters": PARAMETERS}}]


def calling(*ports, **more):
    calls = [
        {"id": f"call0000{port[-1]}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
        for port in ports
    ]
    return assistant("", tool_calls=calls, **more)


def result(text):
    return {"role": "tool", "name": "tide", "tool_call_id": f"call0000{text[-1]}", "content": text}


def thought(text):
    return {"thinking": text, "reasoning_content": text}


# Each word says who wrote it: S the system, Q a user, R a tool; A, C and T are answers, calls and thoughts.
CONVERSATIONS = {
    "plain": [user("zQ1"), assistant("zA1")],
    "several": [user("zQ1"), assistant("zA1"), user("zQ2"), assistant("zA2"), user("zQ3"), assistant("zA3")],
    "system": [system("zS1"), user("zQ1"), assistant("zA1")],
    "thinking": [user("zQ1"), assistant("zA1", **thought("zT1")), user("zQ2"), assistant("zA2", **thought("zT2"))],
    "inline": [user("zQ1"), assistant("<think>\nzT1\n</think>\n\nzA1")],
    "flagged": [user("zQ1"), assistant("zA1", weight=0), user("zQ2"), assistant("zA2")],
    "tool": [user("zQ1"), calling("zC1", **thought("zT1")), result("zR1"), assistant("zA1")],
    "call": [user("zQ1"), calling("zC1")],
    "parallel": [user("zQ1"), calling("zC1", "zC2"), result("zR1"), result("zR2"), assistant("zA1")],
    "flagged call": [user("zQ1"), calling("zC1", weight=0), result("zR1"), assistant("zA1")],
}
UNTRAINED = {"flagged": {"zA1"}, "flagged call": {"zC1"}}
# A twin leaves out what a prompt fills in already, and may go on past the end token to a line break or EOS.
EDGES = re.compile(r"^(\s|</?think>)+|(\s|</s>)+$")


def words(text):
    return set(re.findall(r"z[SQRACT]\d", text))


def record(kind):
    messages = [{**turn, "content": turn["content"].replace("zQ1", f"[{kind}] zQ1")} for turn in CONVERSATIONS[kind]]
    return {"messages": messages, "tools": TOOLS if "zC1" in str(messages) else None}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = write_jsonl(tmp_path_factory.mktemp("chats") / "chats.jsonl", list(map(record, CONVERSATIONS)))
    return sd.source(path, on_error="skip")


def checked_rows(source, name):
    """The rows by kind of conversation. Each has every word, and labels on just the assistant's."""
    tokenizer = tokenizer_for(name)
    ignore = ["thoughts"] if "tools" in TEMPLATES[name] else ["thoughts", "tools"]
    items, stats = with_stats(source.chat(tokenizer, template=TEMPLATES[name], accelerate=False, ignore=ignore))
    assert sum(stats["drops"].values()) == len(CONVERSATIONS) - len(items)
    assert set(stats["drops"]) <= {"not_written", "template_refused", "uncertain_mask"}
    rows = {}
    for item in items:
        row = item["input_ids"].tolist(), item["labels"].tolist()
        text = tokenizer.decode(row[0])
        kind = re.search(r"\[([a-z ]+)\] zQ1", text)[1]
        assert words(text) >= {word for word in words(str(CONVERSATIONS[kind])) if word[1] != "T"}, kind
        labelled, own = words(" ".join(answers(tokenizer, row))), {word for word in words(text) if word[1] in "ACT"}
        optional = {word for word in own if word[1] == "T" and has_tags(name)}  # some tags leave thoughts out
        assert own - UNTRAINED.get(kind, set()) - optional <= labelled <= own - UNTRAINED.get(kind, set()), kind
        rows[kind] = row
    assert rows.keys() >= {"plain", "several", "thinking", "flagged"}
    return rows


def by_twin(twin, kind, answer=None):
    """None if the twin refuses the conversation or loses some of it. Those for images take only lists of parts."""
    tokenizer, given = tokenizer_for(twin), record(kind)
    if answer:
        given["messages"][-1] = answer
    in_parts = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in given["messages"]]
    for messages in (given["messages"], in_parts):
        with suppress(jinja2.TemplateError, TypeError):
            row = by_transformers(tokenizer, messages, undated(twin), tools=given["tools"])
            if words(tokenizer.decode(row[0])) >= {word for word in words(str(given)) if word[1] != "T"}:
                return row
        if kind in {"tool", "call", "parallel"}:
            break
    assert kind not in {"plain", "several", "thinking"}
    return None


def documented():
    """The docs' table: a pattern for the templates of each family, and whether its tool calls work without tags."""
    page = (ROOT / "docs/reference/chat.md").read_text(encoding="utf-8")
    table = page.partition("## Model families")[2].partition("\n## ")[0]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines() if "| `" in line]
    return {name: row[2:] for row in cells for name in re.findall("`(.+?)`", row[1])}


@pytest.mark.parametrize("name", ORIGINALS)
def test_masks_agree_with_the_tagged_twin(source, name):
    tokenizer, rows = tokenizer_for(name), checked_rows(source, name)
    twin = name if has_tags(name) and f"{name}_training" not in TEMPLATES else f"{name}_training"
    if promised := documented().get(name):
        assert ("tool" in rows) == (promised[0] == "yes")
        assert promised[0] != "needs tags" or "tool" in checked_rows(source, twin)
    if twin not in TEMPLATES:
        return
    tagged = rows if twin == name else checked_rows(source, twin)
    for kind in CONVERSATIONS.keys() - UNTRAINED.keys():
        if (wanted := by_twin(twin, kind)) is None:
            continue
        if kind == "inline" and tagged[kind] != wanted:  # the twin has a place for thoughts, but reads no tags
            wanted = by_twin(twin, kind, assistant("zA1", **thought("zT1"), reasoning="zT1"))
            assert "zT1" in tokenizer.decode(wanted[0])
        assert tagged[kind] == wanted, kind
        if name.startswith("glm") and kind in {"plain", "several", "call", "tool"}:  # with the token that stops it
            assert rows[kind][0] == wanted[0], kind
        if kind in rows and rows[kind][0] == wanted[0] and not has_tags(name):
            found, expected = ([EDGES.sub("", one) for one in answers(tokenizer, row)] for row in (rows[kind], wanted))
            if "zT1" not in str(expected):  # its prompt asks for no thought, so the twin labels none
                found = [EDGES.sub("", one.replace("zT1", "")) for one in found]
            assert "|".join(found) == "|".join(filter(None, expected)), kind


def test_the_docs_name_templates_that_exist():
    assert len(documented()) > 20
    assert documented().keys() <= TEMPLATES.keys()
