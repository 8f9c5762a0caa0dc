"""Writes the files of this folder: help-desk conversations of a made-up bicycle hire, and a tokenizer for them.

A model wrote the phrases, and each label follows from the phrase that was drawn, so the data is model-labelled.
The last phrase of every list is kept for validation.jsonl: no closing request there is worded as in train.jsonl.

    python examples/data/tool_calls/generate.py
"""

import json
import random
from pathlib import Path

from streamdata.trm import TRMTokenizer, TRMToolCallingDataset

FOLDER = Path(__file__).parent
SYSTEM = "You are the help desk of a bicycle hire."
STATIONS = ["Mill Bridge", "North Market", "Old Harbour", "Chợ Lớn", "Hồ Tây", "시청 앞", "한강 공원"]

# For each tool: its arguments, a response, and requests in English, Vietnamese and Korean.
TOOLS = {
    "find_bike": (
        ["station"],
        lambda rng: {"free": rng.randint(0, 12)},
        {
            "en": [
                "Is there a free bike at {station}?",
                "Find me a bike near {station}.",
                "How many bikes are available at {station}?",
                "I need a free bike, I am near {station}.",
                "Can you find an available bike at {station}?",
            ],
            "vi": ["Trạm {station} còn xe trống không?", "Tìm giúp tôi xe ở {station}.", "Tìm xe trống gần {station}."],
            "ko": [
                "{station}에 빈 자전거 있나요?",
                "{station} 근처 자전거 찾아 주세요.",
                "{station} 근처 빈 자전거 찾아 줘.",
            ],
        },
    ),
    "get_balance": (
        ["card"],
        lambda rng: {"balance": rng.randint(0, 90) * 500, "currency": rng.choice(["₫", "₩"])},
        {
            "en": [
                "What is the balance of card {card}?",
                "How much credit is left on card {card}?",
                "Check the balance on {card}.",
                "Do I have credit left? My card is {card}.",
                "Tell me the credit balance for card {card}.",
            ],
            "vi": ["Thẻ {card} còn bao nhiêu tiền?", "Kiểm tra số dư thẻ {card}.", "Số dư thẻ {card} là bao nhiêu?"],
            "ko": ["{card} 카드 잔액이 얼마예요?", "카드 {card} 잔액 확인해 주세요.", "카드 {card} 잔액이 궁금해요."],
        },
    ),
    "report_damage": (
        ["bike", "station"],
        lambda rng: {"ticket": rng.randint(100, 999), "status": "open"},
        {
            "en": [
                "Bike {bike} at {station} has a flat tyre.",
                "The brake of {bike} is broken. It stands at {station}.",
                "I want to report a broken chain on {bike} at {station}.",
                "Report damage: {bike}, {station}, flat tyre.",
                "The chain is broken and a tyre is flat on {bike} at {station}.",
            ],
            "vi": [
                "Xe {bike} ở {station} bị hỏng phanh.",
                "Báo hỏng: xe {bike} bị xẹp lốp tại {station}.",
                "Ở {station}, xe {bike} bị hỏng xích.",
            ],
            "ko": [
                "{station}의 {bike} 브레이크가 고장 났어요.",
                "{bike} 타이어 고장 신고합니다. 위치는 {station}.",
                "{station}에 있는 {bike} 체인이 고장 났어요.",
            ],
        },
    ),
    "refund_ride": (
        ["ride", "card"],
        lambda rng: {"refunded": rng.random() < 0.8},
        {
            "en": [
                "Refund ride {ride} to card {card}.",
                "I was charged twice for ride {ride}, card {card}.",
                "I want my money back for ride {ride}. The card is {card}.",
                "Ride {ride} was charged wrongly, so refund it to {card}.",
                "Can I get a refund for ride {ride} back on card {card}?",
            ],
            "vi": [
                "Hoàn tiền chuyến {ride} vào thẻ {card}.",
                "Chuyến {ride} bị trừ hai lần, xin hoàn lại vào {card}.",
                "Tôi muốn hoàn tiền chuyến {ride}, thẻ {card}.",
            ],
            "ko": [
                "{ride} 요금을 {card} 카드로 환불해 주세요.",
                "{ride} 요금이 두 번 나갔어요. {card} 환불 부탁해요.",
                "{card} 카드로 {ride} 요금 환불 되나요?",
            ],
        },
    ),
}
SMALL_TALK = {
    "en": [
        ("Hello there.", "Hello! How can I help?"),
        ("Thanks, that is all.", "Enjoy the ride."),
        ("Are you open at night?", "Yes, day and night."),
        ("Must I wear a helmet?", "We advise it."),
        ("Hello, are you open on Sundays?", "Yes, every day."),
    ],
    "vi": [
        ("Xin chào bạn.", "Chào bạn! Bạn cần gì ạ?"),
        ("Cảm ơn nhé.", "Chúc bạn đi vui."),
        ("Chào bạn, cảm ơn nhiều.", "Không có gì ạ."),
    ],
    "ko": [
        ("안녕하세요.", "안녕하세요! 무엇을 도와드릴까요?"),
        ("정말 고맙습니다.", "안전하게 타세요."),
        ("안녕하세요, 늘 고맙습니다.", "저희도 고맙습니다."),
    ],
}
DONE = {"en": "Here is the result.", "vi": "Đây là kết quả.", "ko": "결과를 알려 드립니다."}
OFFERED = [{"type": "function", "function": {"name": name}} for name in TOOLS]


def conversation(rng, held_out):
    language = rng.choice(["en", "en", "vi", "ko"])

    def phrase(choices):
        return choices[-1] if held_out else rng.choice(choices[:-1])

    history = [{"role": "system", "content": SYSTEM}] if rng.random() < 0.3 else []
    if rng.random() < 0.3:
        said, reply = rng.choice(SMALL_TALK[language][:-1])
        history += [{"role": "user", "content": said}, {"role": "assistant", "content": reply}]
    record = {"tools": OFFERED, "history": history, "decision": "direct_answer", "tool": {}, "slots": {}, "content": ""}
    if rng.random() < 0.2:
        said, reply = phrase(SMALL_TALK[language])
        history.append({"role": "user", "content": said})
        return record | {"content": reply}

    name = rng.choice(list(TOOLS))
    keys, respond, requests = TOOLS[name]
    values = {"station": rng.choice(STATIONS), "card": str(rng.randint(1000, 9999))}
    values |= {"bike": f"B{rng.randint(10, 99)}", "ride": f"R{rng.randint(100, 999)}"}
    slots = {key: values[key] for key in keys}
    call = {"name": name, "arguments": slots}
    history.append({"role": "user", "content": phrase(requests[language]).format(**slots)})
    if rng.random() < 0.7:
        return record | {"decision": "tool_call", "tool": call, "slots": slots}
    # The same request, but the tool has already answered: only the later turns tell the two apart.
    history += [{"role": "tool_call", "content": call}, {"role": "tool_response", "content": respond(rng)}]
    return record | {"slots": slots, "content": DONE[language]}


def main():
    rng = random.Random(0)
    for name, count in (("train", 400), ("validation", 120)):
        records = [conversation(rng, held_out=name == "validation") for _ in range(count)]
        lines = [json.dumps(record, ensure_ascii=False, separators=(",", ":")) + "\n" for record in records]
        (FOLDER / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
    tokenizer = TRMTokenizer.train([FOLDER / "train.jsonl"], FOLDER / "trm", vocab_size=700)
    (FOLDER / "trm.vocab").unlink()
    TRMToolCallingDataset(FOLDER / "train.jsonl", tokenizer).save_tool_mapping(FOLDER / "tools.json")


if __name__ == "__main__":
    main()
