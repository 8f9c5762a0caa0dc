"""`chat` with a tokenizer that has no template. The oracle is the data set that TRL's SFTTrainer prepares."""

import copy
import pickle

import datasets
import pytest
import transformers
import trl

import streamdata as sd
from tests.helpers.data import rows_of
from tests.tokenization.chatting import TOOLS, assistant, chatted, user
from tests.tokenization.helpers import byte_fallback, source_of, with_stats, wrapped

PLAIN = {"prompt": "The tide is", "completion": " high."}


def by_trl(folder, records, tokenizer):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    arguments = trl.SFTConfig(str(folder / "out"), use_cpu=True, bf16=False, gradient_checkpointing=False)
    table = datasets.Dataset.from_list(records)
    trainer = trl.SFTTrainer(model, arguments, train_dataset=table, processing_class=copy.deepcopy(tokenizer))
    return [(row["input_ids"], row["labels"]) for row in trainer.train_dataset]


def test_gpt2(tmp_path, gpt2):
    assert chatted(tmp_path, [PLAIN], gpt2) == [([464, 20013, 318, 1029, 13, 50256], [-100] * 3 + [1029, 13, 50256])]


@pytest.mark.parametrize("with_bos", [False, True])
def test_ids_and_labels_are_trls(tmp_path, gpt2, with_bos):
    pytest.importorskip("trl", minversion="1.20")  # the one that fits the lower bounds makes no labels beforehand
    tokenizer = wrapped(byte_fallback(), bos="<s>", pad_token="</s>") if with_bos else gpt2
    pairs = [("The riv", "er carried 강물"), ("eleven quiet ", "mills"), ("", "stars"), ("Say nothing.", "")]
    pairs += [("One", f" two{tokenizer.eos_token}"), (f"One{tokenizer.eos_token}Two", " three")]
    records = [PLAIN, *({"prompt": prompt, "completion": completion} for prompt, completion in pairs)]
    assert chatted(tmp_path, records, tokenizer, accelerate=False) == by_trl(tmp_path, records, tokenizer)


def test_a_typed_token_can_stay_text_and_the_answer_be_in_another_column(tmp_path):
    ((ids, labels),) = chatted(
        tmp_path, [{"prompt": "a<eos>", "best": "b"}], "bytes", column="best", parse_special=False
    )
    assert (ids, labels) == ([*b"a<eos>b", 256], [-100] * 6 + [98, 256])


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user("Tide?"), assistant("High.")]},
        PLAIN | {"prompt": [user("Tide?")]},
        PLAIN | {"system": "Be short."},
        PLAIN | {"tools": TOOLS},
        PLAIN | {"history": [["Hello", "Yes?"]]},
    ],
)
def test_anything_more_needs_a_template(tmp_path, record):
    with pytest.raises(sd.ConfigError, match=r"bytes has no chat template.*give template="):
        chatted(tmp_path, [record], "bytes")


def test_flags_surrogates_and_pickling(tmp_path):
    stream = source_of(tmp_path, [PLAIN | {"weight": 0}, PLAIN]).chat("bytes")
    assert rows_of(pickle.loads(pickle.dumps(stream))) == [[*b"The tide is high.", 256]]
    assert with_stats(stream)[1]["drops"] == {"not_to_be_trained": 1}
    broken = source_of(tmp_path, [{}]).map(lambda _: {"prompt": "\ud83d", "completion": "a"})
    rows, stats = with_stats(broken.chat("bytes"))
    assert (rows_of(rows, "labels"), stats["repairs"]) == ([[-100] * 3 + [97, 256]], {"lone_surrogate": 1})
