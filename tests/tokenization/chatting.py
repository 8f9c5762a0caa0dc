"""Turns to build conversations from, and ways to run them through `chat` and through transformers."""

from itertools import groupby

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
