"""Turns to build conversations from, and ways to run them through `chat` and through transformers."""

import random
from itertools import groupby

from tests.helpers.data import WORDS
from tests.tokenization.helpers import source_of

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"port": "부산"}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def system(text):
    return {"role": "system", "content": text}


def result(text):
    return {"role": "tool", "tool_call_id": "call00001", "content": text}


def conversations(count, seed):
    """Few words, so that an answer often stands in a question too."""
    rng = random.Random(seed)
    words = [
        *WORDS.split()[-8:],
        "assistant",
        "model\n",
        "Assistant:",
        "\n\n",
        "e\u0301",
        "🙂",
        "<reasoning>",
        "\ufdd0",
    ]

    def text():
        return rng.choice(["", "", " ", "\n"]) + " ".join(["so", *rng.choices(words, k=rng.randint(0, 5))])

    def answer():
        return rng.choice(["", "", f"<think>\n{text()}\n</think>\n\n"]) + text()

    return [
        [system(text())] * (rng.random() < 0.4)
        + [turn for _ in range(rng.randint(1, 3)) for turn in (user(text()), assistant(answer()))]
        for _ in range(count)
    ]


def by_transformers(tokenizer, messages, template, **options):
    found = tokenizer.apply_chat_template(
        messages, chat_template=template, return_dict=True, return_assistant_tokens_mask=True, **options
    )
    ids = found["input_ids"]
    return ids, [token if kept else -100 for token, kept in zip(ids, found["assistant_masks"], strict=True)]


def chatted(folder, records, tokenizer, **options):
    records = [{"messages": record} if isinstance(record, list) else record for record in records]
    stream = source_of(folder, records).chat(tokenizer, **options)
    return [(row["input_ids"].tolist(), row["labels"].tolist()) for row in stream]


def answers(tokenizer, row):
    return [tokenizer.decode(list(run)) for kept, run in groupby(row[1], lambda label: label != -100) if kept]
