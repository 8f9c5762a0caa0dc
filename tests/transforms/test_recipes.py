import json
import math
import re
import runpy
import shlex
import sys
import zipfile
from collections import Counter

import datasets
import numpy as np
import pytest
from transformers import AutoTokenizer

import streamdata as sd
from tests.helpers.data import write_jsonl
from tests.tokenization.helpers import GEMMA_STYLE, ROOT

PRETRAIN, SFT = (ROOT / f"configs/korean_medical_{stage}.yaml" for stage in ("pretrain", "sft"))
QUESTION = {"question": "어느 것인가?", "A": "간(liver)", "B": "폐(lung)", "C": "뼈", "D": "B(1)", "E": "위(stomach)"}
PROBLEM = "어느 것인가?\nA) 간(liver)\nB) 폐(lung)\nC) 뼈\nD) B(1)\nE) 위(stomach)\n\n"
ASK = "Reasoning 후 정답 알파벳 하나만 답하세요.\n\n"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(GEMMA_STYLE)


def with_data(config, folder, overrides=(), **sources):
    paths = {"questions": folder / "questions.jsonl"}
    for name, records in sources.items():
        if name in paths:
            write_jsonl(paths[name], records)
        else:
            paths[name] = folder / f"{name}.json"
            paths[name].write_text(json.dumps(records))
    return sd.from_config(config, [*(f"sources.{name}.path={paths[name]}" for name in sources), *overrides])


def documents(stream, tokenizer):
    ids = np.concatenate([row["input_ids"] for row in stream])
    *texts, padding = tokenizer.decode(ids.tolist()).split("<end_of_turn>")
    assert not padding.replace("<pad>", "")
    assert all(text.startswith("<bos>") for text in texts)
    return [text.removeprefix("<bos>") for text in texts]


def exchanges(stream, tokenizer):
    """Each row's question and the text that is in its loss."""
    found = []
    for row in stream:
        answer = tokenizer.decode(row["labels"][row["labels"] != -100].tolist())
        whole = tokenizer.decode(row["input_ids"][row["attention_mask"] == 1].tolist())
        frame = "<bos><start_of_turn>user\n(.*)<end_of_turn>\n<start_of_turn>model\n(.*<end_of_turn>)\n"
        turns = re.fullmatch(frame, whole, re.DOTALL)
        assert turns[2] == answer
        found.append((turns[1], answer.removesuffix("<end_of_turn>")))
    return found


def test_pretraining_on_the_samples(tokenizer):
    stream = sd.from_config(PRETRAIN)
    loader = stream.loader()
    rows = list(loader)
    assert all(row["input_ids"].shape == (1, 2048) for row in rows)
    assert all((row["labels"] == row["input_ids"]).all() for row in rows[:-1])
    assert {name: stats["drops"] for name, stats in loader.stats().items() if stats["drops"]} == {
        "namu_wiki": {"min_chars": 1},
        "c4": {"min_chars": 1, "min_script_ratio": 1, "holdout": 2},
        "articles": {"terms": 1, "translation_pair": 1, "holdout": 1},
    }
    training, validation = documents(stream, tokenizer), documents(stream.validation(), tokenizer)
    assert "첫 빗방울은 한밤중에 떨어졌다. 아무도 우산을 찾지 않았다." in training  # a paragraph from the ZIP
    assert len(validation) == 3
    assert not set(validation) & set(training)


DEFINITIONS = {
    "Ache. 아픈 느낌": ("통증(Ache)은 아픈 느낌을 의미한다.", "Ache. 아픈 느낌"),
    "Ache\n아픈 상태": ("통증(Ache)은 아픈 상태를 의미한다.", "Ache. 아픈 상태"),
    " Pain.\r\n\r\n아픈 것이다.\n": ("통증(Pain)은 아픈 것이다.", "Pain. 아픈 것이다."),
    "St. Elm pain. X선으로 본다. 드문 병": (
        "통증(St. Elm pain)은 X선으로 본다. 드문 병을 의미한다.",
        "St. Elm pain. X선으로 본다. 드문 병",
    ),
    "Dolor": ("통증(Dolor)은 의학 용어이다.", "Dolor"),
    "CT로 찾는 증상": ("통증은 CT로 찾는 증상을 의미한다.", "CT로 찾는 증상"),
}


def test_raw_and_cleaned_definitions(tmp_path, tokenizer):
    entries = [{"term": "통증", "definition": definition} for definition in DEFINITIONS]
    symbols = [{"term": "↑", "definition": "Up\n오름"}]
    texts = Counter(documents(with_data(PRETRAIN, tmp_path, dictionary=entries, symbols=symbols), tokenizer))
    assert {text: n for text, n in texts.items() if text.startswith("통증")} == {t: 5 for t, _ in DEFINITIONS.values()}
    assert texts["의학 기호 ↑는 오름을 의미한다. 영어로는 Up이다."] == 5
    pairs = exchanges(with_data(SFT, tmp_path, dictionary=entries), tokenizer)
    assert {a for q, a in pairs if q == "Meaning of word 통증:"} == {answer for _, answer in DEFINITIONS.values()}


def test_answers_as_numbers_and_letters(tmp_path, tokenizer):
    questions = [QUESTION | {"answer": answer} for answer in (2, "2", "B", "b", 4)]
    texts = Counter(documents(with_data(PRETRAIN, tmp_path, questions=questions), tokenizer))
    start = "어느 것인가?\n선택지: 간(liver), 폐(lung), 뼈, B(1), 위(stomach)\n정답: "
    assert texts[start + "폐\n\n폐(lung)는 의학적으로 중요한 개념이다."] == 20
    assert texts[start + "B(1)\n\nB(1)는 의학적으로 중요한 개념이다."] == 5
    pairs = exchanges(with_data(SFT, tmp_path, questions=questions), tokenizer)
    assert sorted(answer.rpartition("</reasoning>")[2] for q, answer in pairs if PROBLEM in q) == [*"BBBBD"]


@pytest.mark.parametrize("config", [PRETRAIN, SFT], ids=["pretrain", "sft"])
@pytest.mark.parametrize("answer", [0, 6, "F", None])
def test_an_answer_that_names_no_choice_is_an_error(tmp_path, config, answer):
    with pytest.raises(sd.DataError, match=r"questions\.jsonl, line 1: format failed"):
        list(with_data(config, tmp_path, questions=[QUESTION | {"answer": answer}]))


def test_medical_records_come_five_times_spread_evenly(tmp_path, tokenizer):
    with zipfile.ZipFile(tmp_path / "books.zip", "w") as archive:
        for book in range(20):
            paragraphs = [{"sentences": [{"text": f"b{book}-{i}"}, {"text": "."}]} for i in range(300)]
            archive.writestr(f"{book}.json", json.dumps({"paragraphs": paragraphs}))
    general = [{"text": f"g{i} " + "가" * 100} for i in range(900)]
    overrides = [f"sources.books.path={tmp_path / 'books.zip'}", "sources.general.transforms.sample=500"]
    for number, name in enumerate(("namu_wiki", "wikipedia", "c4")):
        datasets.Dataset.from_list(general[number::3]).save_to_disk(tmp_path / name)
        overrides.append(f"sources.general.sources.{name}.path={tmp_path / name}")
    stream = with_data(
        PRETRAIN,
        tmp_path,
        overrides,
        questions=[{"question": f"q{i}", **dict.fromkeys("ABCDE", "x"), "answer": 1} for i in range(1890)],
        dictionary=[{"term": f"d{i}", "definition": "D. 병"} for i in range(4071)],
        symbols=[{"term": f"s{i}", "definition": "S\n병"} for i in range(89)],
    )
    texts = [text.removeprefix("의학 기호 ") for text in documents(stream, tokenizer)]
    kinds = np.array([text[0] for text in texts])
    for kind, records, copies in [("q", 1890, 5), ("d", 4071, 5), ("s", 89, 5), ("b", 6000, 1)]:
        assert Counter(Counter(text for text in texts if text[0] == kind).values()) == {copies: records}
        tenths = [(part == kind).sum() for part in np.array_split(kinds, 10)]
        even = records * copies / 10
        assert max(abs(count - even) for count in tenths) < 4 * even**0.5  # as close as a full shuffle
    withheld = [text for text in documents(stream.validation(), tokenizer) if text[0] == "g"]
    assert (kinds == "g").sum() + len(withheld) == 500


def test_questions_are_asked_in_two_forms(tmp_path, tokenizer):
    questions = [QUESTION | {"question": f"{i}. 어느 것인가?", "answer": 5} for i in range(600)]
    stream = with_data(SFT, tmp_path, questions=questions)
    training, validation = ([p for p in exchanges(s, tokenizer) if ASK in p[0]] for s in (stream, stream.validation()))
    numbers = [int(re.search(r"(\d+)\. 어느", question)[1]) for question, _ in training + validation]
    assert sorted(numbers) == list(range(600))
    assert 15 <= len(validation) <= 45
    forms = Counter(tuple(re.sub(r"\d+\. 어느", "어느", text) for text in pair) for pair in training + validation)
    (simple, _), (detailed, rare) = forms.most_common()
    assert 24 <= rare <= 36
    assert simple == (ASK + PROBLEM, "<reasoning>\n각 선택지를 분석하면:\nE) 위(stomach) ✓\n</reasoning>E")
    assert detailed[0].startswith(ASK + "```format\n첫째: ")
    assert detailed[0].endswith("확률 제시\n```\n\n" + PROBLEM)
    assert detailed[1].endswith("A) 5%, B) 5%, C) 5%, D) 5%, E) 80%\n</reasoning>E")


@pytest.mark.parametrize("config", [PRETRAIN, SFT], ids=["pretrain", "sft"])
def test_the_overrides_in_the_comments_name_real_keys(config):
    lines = re.findall(r"^#\s+(--set .*)", config.read_text(encoding="utf-8"), re.MULTILINE)
    overrides = dict(word.split("=") for line in lines for word in shlex.split(line)[1::2])
    stand_ins = {"path": GEMMA_STYLE.with_name("c4.jsonl"), "tokenizer": GEMMA_STYLE}
    stand_ins["terms_file"] = GEMMA_STYLE.with_name("medical_dictionary.json")
    local = {key: stand_ins.get(key.rpartition(".")[2], value) for key, value in overrides.items()}
    if config == SFT:  # its epochs are counted, so the files must have the right columns
        files = {"questions": "kormedmcqa.jsonl", "dictionary": "medical_dictionary.json"}
        files["symbols"] = "symbol_dictionary.json"
        local |= {f"sources.{name}.path": GEMMA_STYLE.with_name(file) for name, file in files.items()}
    # A key that names nothing in the config would add a source.
    stream = sd.from_config(config, [f"{key}={value}" for key, value in local.items() if not key.endswith(".config")])
    assert stream.loader().stats().keys() == sd.from_config(config).loader().stats().keys()
    assert all(key.replace(".config", ".path") in overrides for key in overrides)
    steps = 3 * math.ceil(len(list(sd.from_config(SFT))) / 64) if config == SFT else 1000
    assert len(stream) == steps * 64


def test_the_bundled_tokenizer_is_what_its_script_makes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["make_tokenizer.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/make_tokenizer.py"), run_name="__main__")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert json.loads((tmp_path / name).read_bytes()) == json.loads((GEMMA_STYLE / name).read_bytes())


def test_the_two_stage_example_lowers_both_validation_losses(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples/two_stage.py"))["main"](["--steps", "25", "--out", str(tmp_path)])
    losses = re.findall(r"validation loss (\S+) -> (\S+)", capsys.readouterr().out)
    assert [float(after) < float(before) for before, after in losses] == [True, True]
    assert (tmp_path / "model.safetensors").exists()


def test_books_as_the_corpus_is_published(tmp_path, tokenizer):
    paragraphs = [[{"text": "물레가 돈다."}, {"text": "밤이 온다."}], [], [{"text": ""}, {"text": " "}], None]
    with zipfile.ZipFile(tmp_path / "books.zip", "w") as archive:
        archive.writestr("800/BOOK_800_INFO.json", json.dumps({"id": "800", "statistics": {"paragraphs": 4}}))
        archive.writestr("800/BOOK_800_TEXT.json", json.dumps({"paragraphs": [{"sentences": s} for s in paragraphs]}))
    stream = sd.from_config(PRETRAIN, [f"sources.books.path={tmp_path / 'books.zip'}"])
    found, loader = documents(stream, tokenizer), stream.loader()
    assert "물레가 돈다. 밤이 온다." in found
    assert all(map(str.strip, found))
    list(loader)
    assert loader.stats()["books"]["drops"] == {"regex": 3}
