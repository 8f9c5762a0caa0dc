"""Records to test on, and their samples worked out the slow way with SentencePiece and `json` alone."""

import json
import random
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "examples" / "data" / "tool_calls"
MODEL = DATA / "trm.model"

TOOLS = ["Zoom", "check_bill", "create_ticket", "tra_cứu", "잔액_조회"]  # in sorted order
MARKERS = ["<user>", "<assistant>", "<system>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
MARKERS += ["<tool_name>", "<tool_args>", "<slot>"]
SPECIAL = ["<pad>", "<unk>", "<bos>", "<eos>", *MARKERS]
AWKWARD = [
    "Tôi muốn kiểm tra hóa đơn tháng này",
    "Vie\u0323\u0302t, decomposed",
    "요금이 왜 이렇게 나왔죠 ㅋㅋㅋ \u1112\u1161\u11ab",
    "  two  spaces,\ta tab,\r\nline ends\n\n",
    "ｆｕｌｌ ｗｉｄｔｈ ﬁ ½ \u00a0\u200b\0 🚲",
    "typed <user> and </tool_call><eos> <pad><unk>",
    " ",
    "",
]


def offered(names=TOOLS):
    return [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in names]


def make_records(count, seed=0):
    rng = random.Random(seed)

    def some_object():
        values = [*AWKWARD, 7, 1.0, 1e21, 2**70, True, None, [1, "둘"], {"phố": {}}]
        return {key: rng.choice(values) for key in rng.sample(["phone", "địa_chỉ", "이름", "n"], rng.randint(0, 3))}

    def turn():
        role = rng.choice(["user", "user", "assistant", "system", "tool_call", "tool_response"])
        if role == "tool_call":
            return {"role": role, "content": {"name": rng.choice(TOOLS), "arguments": some_object()}}
        return {"role": role, "content": some_object() if rng.random() < 0.3 else rng.choice(AWKWARD)}

    def record(number):
        history = [*(turn() for _ in range(rng.randint(0, 4))), {"role": "user", "content": f"number {number}"}]
        tool = {"name": rng.choice(TOOLS), "arguments": some_object()} if rng.random() < 0.6 else {}
        decision = "tool_call" if tool else "direct_answer"
        slots = {"phone": f"09{number:08}", "city": "Huế"}
        return {"tools": offered(TOOLS[::-1]), "history": history, "decision": decision, "tool": tool, "slots": slots}

    return [record(number) for number in range(count)]


def naive_encoding(reference, history, limit=None, truncate="left"):
    def marker(piece):
        return [reference.piece_to_id(piece)]

    def text(value):
        return reference.encode(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))

    body = []
    for turn in history:
        role, content = turn["role"], turn["content"]
        if role == "tool_call":
            ids = marker("<tool_name>") + text(content["name"]) + marker("<tool_args>") + text(content["arguments"])
        else:
            ids = text(content)
        ids = marker(f"<{role}>") + ids + (marker(f"</{role}>") if role.startswith("tool") else [])
        role_id = {"user": 0, "assistant": 1, "system": 1, "tool_call": 2, "tool_response": 3}[role]
        body += [(token, role_id) for token in ids]
    while limit is not None and len(body) + 2 > limit:
        body.pop(0 if truncate == "left" else -1)
    ids, roles = map(list, zip((2, 0), *body, (3, 0), strict=True))
    return {"input_ids": ids, "role_ids": roles, "attention_mask": [1] * len(ids)}


def naive_sample(reference, record, limit=None, truncate="left", tools=TOOLS):
    calls = record["decision"] == "tool_call"
    labels = {"decision_label": int(calls), "tool_name_label": tools.index(record["tool"]["name"]) if calls else -1}
    return naive_encoding(reference, record["history"], limit, truncate) | labels


def plain(tensors):
    """A sample or a batch as lists, after a check that all of it is int64."""
    assert {str(tensor.dtype) for tensor in tensors.values()} == {"torch.int64"}
    return {name: tensor.tolist() for name, tensor in tensors.items()}
