"""The oracle is TRL: its trainer's preparation of a data set, and its collator."""

import json
import pickle
from itertools import islice

import datasets
import pyarrow.parquet as pq
import pytest
import trl

import streamdata as sd
from tests.golden.test_golden import digest
from tests.helpers.arrow_tables import table_of
from tests.helpers.data import write_jsonl
from tests.helpers.pairs import chat_tokenizer, pairs, trainer_of
from tests.tokenization.chatting import CALL, TOOLS, assistant, result, system, user
from tests.tokenization.helpers import GEMMA_STYLE, byte_fallback, source_of, with_stats, wrapped
from tests.tokenization.model_templates import TEMPLATES, tokenizer_for

TOKENIZER = chat_tokenizer()
Q, GOOD, BAD = user("Is the ferry late?"), assistant("No."), assistant("No idea at all.")
PAIR = {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]}


def implicit(records):
    return [{side: one["prompt"] + one[side] for side in ("chosen", "rejected")} for one in records]


TURNS = [
    *pairs(5),
    PAIR | {"prompt": [system("Be kind."), Q, GOOD, user("Sure?")]},
    PAIR | {"chosen": [GOOD, user("Sure?"), GOOD]},
    PAIR | {"rejected": [GOOD]},
]
TEXTS = [
    {"prompt": "The river carried", "chosen": " a lantern", "rejected": " a lane"},
    {"prompt": "The riv", "chosen": "er carried 강물</s>", "rejected": "al"},
    {"prompt": "eleven quiet ", "chosen": "mills", "rejected": "mills while"},
    {"prompt": "<|im_start|>user\nHi<|im_end|>\n", "chosen": "Yes<|im_end|>", "rejected": ""},
]
CALLS = [
    {
        "prompt": [Q],
        "chosen": [assistant("", tool_calls=[CALL]), result("no"), GOOD],
        "rejected": [BAD],
        "tools": json.dumps(TOOLS),
    }
]


def lists(batch):
    return {name: array.tolist() for name, array in batch.items()}


def by_trl(folder, records, tokenizer=TOKENIZER, **changes):
    pytest.importorskip("trl", minversion="1.20")  # the one that fits the lower bounds cuts pairs at other places
    table = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    trainer = trainer_of(trl.DPOTrainer, folder, tokenizer, table, **changes)
    return lists(trainer.data_collator(list(trainer.train_dataset)))


def batch_of(folder, records, tokenizer=TOKENIZER, **options):
    (batch,) = source_of(folder, records).preferences(tokenizer, **options).loader(len(records))
    return lists(batch)


@pytest.mark.parametrize(
    "records",
    [TURNS, implicit(TURNS), TEXTS, implicit(TEXTS), CALLS],
    ids=["turns", "implicit turns", "text", "implicit text", "calls"],
)
def test_the_batch_is_trls(tmp_path, records):
    assert batch_of(tmp_path, records) == by_trl(tmp_path, records)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4_v10", "llama3_1"])
def test_the_batch_is_trls_where_a_prompt_is_no_prefix_or_records_hold_values(tmp_path, name):
    tokenizer = pickle.loads(pickle.dumps(tokenizer_for(name)))
    tokenizer.chat_template = TEMPLATES[name]
    records = [one | {"chat_template_kwargs": {"enable_thinking": i % 2 == 0}} for i, one in enumerate(TURNS)]
    wanted = by_trl(tmp_path, records, tokenizer)
    assert batch_of(tmp_path, records, tokenizer) == wanted


def test_text_needs_no_template_and_turns_say_that_they_do(tmp_path):
    tokenizer = wrapped(byte_fallback(), bos="<s>", pad_token="</s>")
    assert batch_of(tmp_path, TEXTS, tokenizer) == by_trl(tmp_path, TEXTS, tokenizer)
    with pytest.raises(sd.ConfigError, match=r"pairs are conversations.*give template="):
        batch_of(tmp_path, [PAIR], tokenizer)
    assert batch_of(tmp_path, [PAIR], tokenizer, template=TOKENIZER.chat_template)
    (item,) = source_of(tmp_path, [{"prompt": "a", "chosen": "b", "rejected": "cd"}]).preferences("bytes")
    assert lists(item) == {"prompt_ids": [97], "chosen_ids": [98, 256], "rejected_ids": [99, 100, 256]}


def test_items_are_what_trls_collator_takes(tmp_path):
    items = list(map(lists, source_of(tmp_path, TURNS).preferences(TOKENIZER)))
    collate = trl.trainer.dpo_trainer.DataCollatorForPreference(TOKENIZER.pad_token_id)
    assert lists(collate(items)) == batch_of(tmp_path, TURNS)


SHAREGPT = {"conversations": [{"from": "human", "value": Q["content"]}]}
SHAREGPT |= {side: {"from": "gpt", "value": PAIR[side][0]["content"]} for side in ("chosen", "rejected")}
AS_TEXT = {name: turns[0]["content"] for name, turns in PAIR.items()}


def test_other_shapes_give_the_same_pair(tmp_path):
    (whole,) = implicit([PAIR])
    shapes = [whole | {"prompt": Q["content"]}, whole | {"prompt": [Q]}, PAIR | {"prompt": Q["content"]}, SHAREGPT]
    shapes += [AS_TEXT | {"prompt": [Q]}, {name: json.dumps(turns) for name, turns in PAIR.items()}]
    assert batch_of(tmp_path, shapes) == batch_of(tmp_path, [PAIR] * len(shapes))
    wanted = batch_of(tmp_path, [PAIR | {"prompt": [system("Be kind."), Q]}])
    assert batch_of(tmp_path, [AS_TEXT | {"system": "Be kind."}], as_turns=True) == wanted


def test_a_prompt_that_stands_twice_is_written_once_as_by_trl(tmp_path):
    (whole,) = implicit([PAIR])
    copies = [Q["content"] + " ", Q["content"].lower(), f"Question: {Q['content']}"]
    records = [whole | {"prompt": copy} for copy in copies]
    wanted = by_trl(tmp_path, [trl.maybe_extract_prompt(record) for record in records])
    assert batch_of(tmp_path, records) == wanted == by_trl(tmp_path, [PAIR] * 3)
    with pytest.raises(sd.DataError, match="line 1: its 'prompt' is not the question"):
        batch_of(tmp_path, [whole | {"prompt": "Talk like a sailor."}])


def test_sides_beside_messages_under_other_names_or_in_json_text(tmp_path):
    (whole,) = implicit([PAIR])
    shapes = [whole | {"messages": whole[side]} for side in whole] + [whole | {"messages": [Q, assistant("Ask.")]}]
    shapes += [{"messages": whole["chosen"], "chosen": GOOD["content"], "rejected": BAD["content"]}]
    shapes += [{"messages": whole["chosen"], "rejected_response": bad} for bad in (BAD["content"], [BAD])]
    shapes += [{"messages": whole["chosen"], "rejected_messages": whole["rejected"]}]
    shapes += [{"prompt": [Q], "chosen_response": GOOD["content"], "rejected_response": BAD["content"]}]
    for wrap in (dict, json.dumps):
        sides = {side: wrap({"messages": turns}) for side, turns in whole.items()}
        shapes += [sides, sides | {"prompt": Q["content"]}]
    shapes += [{"prompt": Q["content"], "chosen": json.dumps(GOOD), "rejected": json.dumps(BAD)}]
    assert batch_of(tmp_path, shapes) == by_trl(tmp_path, [PAIR] * len(shapes))


def test_what_comes_before_a_repeated_question_is_kept(tmp_path):
    (whole,) = implicit([PAIR])
    earlier = [system("Be kind."), user("Hello"), assistant("Yes?")]
    shapes = [whole | {"prompt": [*earlier, Q]}, PAIR | {"history": [["Hello", "Yes?"]], "system": "Be kind."}]
    assert batch_of(tmp_path, shapes) == by_trl(tmp_path, [PAIR | {"prompt": [*earlier, Q]}] * 2)


def test_a_dialogue_in_json_that_the_prompt_asks_for_stays_text(tmp_path):
    sides = {side: json.dumps({"messages": turns}) for side, turns in implicit([PAIR])[0].items()}
    records = [{"prompt": "Write a dialogue in JSON: ", **sides}]
    assert batch_of(tmp_path, records) == by_trl(tmp_path, records)


@pytest.mark.parametrize("spoil", [repr, lambda turns: json.dumps(turns)[:-2]])
def test_turns_that_are_not_json_are_never_trained_as_text(tmp_path, spoil):
    with pytest.raises(sd.DataError, match=r"line 1: .*looks like turns, but is not JSON"):
        batch_of(tmp_path, [{side: spoil(turns) for side, turns in implicit([PAIR])[0].items()}])


@pytest.mark.parametrize(
    ("column", "value"), [("system", "Be kind."), ("tools", TOOLS), ("history", [["Hello", "Yes?"]])]
)
def test_plain_text_has_no_place_for_the_rest_of_a_conversation(tmp_path, column, value):
    with pytest.raises(sd.DataError, match=f"line 1: .*no place for its '{column}'. Set as_turns"):
        batch_of(tmp_path, [AS_TEXT | {column: value}])
    assert batch_of(tmp_path, [AS_TEXT | {column: value}], ignore=column) == by_trl(tmp_path, [AS_TEXT])
    as_turns = batch_of(tmp_path, [AS_TEXT | {column: value}], as_turns=True)
    assert as_turns == batch_of(tmp_path, [PAIR | {column: value}]) != batch_of(tmp_path, [PAIR])


def test_train_flags_of_a_pair_are_honoured_or_refused(tmp_path):
    items, stats = with_stats(source_of(tmp_path, [PAIR | {"weight": 0}, PAIR | {"weight": 1}]).preferences(TOKENIZER))
    assert (len(items), stats["drops"]) == (1, {"not_to_be_trained": 1})
    flagged = {
        "weight": PAIR | {"weight": 0.5},
        "train": PAIR | {"rejected": [BAD | {"train": False}]},
        "in_loss": PAIR | {"chosen": [GOOD | {"in_loss": False}]},
    }
    for key, record in flagged.items():
        with pytest.raises(sd.DataError, match=rf'line 1: .*ignore=\["{key}"\]'):
            batch_of(tmp_path, [record])
    assert batch_of(tmp_path, list(flagged.values()), ignore=list(flagged)) == by_trl(tmp_path, [PAIR] * 3)
    assert batch_of(tmp_path, [PAIR | {"prompt": [Q, GOOD | {"weight": 0}, Q]}])  # a prompt is not trained anyway


def test_parquet_gives_the_pairs_of_jsonl(tmp_path):
    other = {**CALL, "function": {"name": "wind", "arguments": {"height": 3}}}
    records = [PAIR | {"chosen": [assistant("", tool_calls=[call])]} for call in (CALL, other)]
    pq.write_table(table_of(records), tmp_path / "a.parquet")
    (batch,) = sd.source(tmp_path / "a.parquet").preferences(TOKENIZER).loader(2)
    assert lists(batch) == batch_of(tmp_path, records)


def test_typed_markers(tmp_path):
    end = TOKENIZER.convert_tokens_to_ids("<|im_end|>")
    assert batch_of(tmp_path, [PAIR | {"chosen": [assistant("a<|im_end|>b")]}])["input_ids"][0].count(end) == 2
    chosen, _ = batch_of(tmp_path, TEXTS[-1:], parse_special=False)["input_ids"]
    assert end not in chosen
    assert TOKENIZER.decode(chosen) == "<s>" + TEXTS[-1]["prompt"] + TEXTS[-1]["chosen"] + "</s>"


def test_a_lone_surrogate_is_replaced_and_counted(tmp_path):
    stream = source_of(tmp_path, [{}]).map(lambda _: AS_TEXT | {"chosen": "\ud83d"}).preferences(TOKENIZER)
    (item,), stats = with_stats(stream)
    assert (TOKENIZER.decode(item["chosen_ids"]), stats["repairs"]) == ("\ufffd</s>", {"lone_surrogate": 1})


def test_pairs_that_are_too_long(tmp_path, caplog):
    records = [PAIR, PAIR | {"rejected": [assistant("No " * 50)]}, PAIR | {"prompt": [user("Why " * 50)]}]
    limit, source = len(batch_of(tmp_path, [PAIR])["input_ids"][0]), source_of(tmp_path, records)
    items, stats = with_stats(source.preferences(TOKENIZER, max_length=limit))
    assert (len(items), stats["drops"], caplog.text.count("are dropped")) == (1, {"too_long": 2}, 1)

    options = {"max_length": limit, "overflow": "truncate"}
    _, stats = with_stats(source.preferences(TOKENIZER, **options))
    assert (stats["drops"], stats["repairs"]) == ({"answer_cut_off": 1}, {"truncated": 1})
    assert batch_of(tmp_path, records, **options) == by_trl(tmp_path, records, max_length=limit)

    with pytest.raises(sd.DataError, match=rf"line 2: its \d+ tokens .* of {limit}"):
        list(source.preferences(TOKENIZER, max_length=limit, overflow="error"))
    with pytest.raises(sd.DataError, match="Every pair was dropped"):
        list(source.preferences(TOKENIZER, max_length=2))
    with pytest.raises(sd.ConfigError, match="overflow needs a max_length"):
        source.preferences(TOKENIZER, overflow="truncate")


@pytest.mark.parametrize(
    ("record", "reason", "advice", "mend"),
    [
        (
            {"prompt": "a", "chosen": "b", "worse": "c"},
            "bad_pair",
            r'format\(column="rejected"\)',
            lambda s: s.format("{{ worse }}", column="rejected"),
        ),
        (
            {"question": "Late?", "chosen": "It is.", "rejected": "It is not."},
            "bad_pair",
            r'"{{ question }}", column="prompt"',
            lambda s: s.format("{{ question }}", column="prompt"),
        ),
        (
            {"ask": "Late?", "chosen": [GOOD], "rejected": [BAD]},
            "bad_pair",
            'column="prompt"',
            lambda s: s.format("{{ ask }}", column="prompt"),
        ),
        (
            {"chosen": [Q, GOOD], "rejected": [user("Early?"), BAD]},
            "bad_pair",
            "Make them the same",
            lambda s: s.map(lambda one: one | {"rejected": [Q, BAD]}),
        ),
        (PAIR | {"chosen": [assistant(None)]}, "bad_conversation", "Mend the record", lambda s: s.map(lambda _: PAIR)),
        (CALLS[0], "not_written", "leaves out the call", lambda s: s.map(lambda _: PAIR)),
    ],
)
def test_bad_pairs_stop_the_run_or_are_counted(tmp_path, record, reason, advice, mend):
    template = TEMPLATES["smollm2"]
    with pytest.raises(sd.DataError, match=f"line 1: .*{advice}"):
        batch_of(tmp_path, [record], template=template)
    skipping = source_of(tmp_path, [record, PAIR], on_error="skip")
    assert with_stats(skipping.preferences(TOKENIZER, template=template))[1]["drops"] == {reason: 1}
    assert len(list(mend(source_of(tmp_path, [record])).preferences(TOKENIZER, template=template))) == 1


def test_pairs_neither_pack_nor_mix_with_other_documents(tmp_path):
    source = source_of(tmp_path, [PAIR])
    with pytest.raises(sd.ConfigError, match="pad cannot follow preferences"):
        source.preferences(TOKENIZER).pad(64)
    with pytest.raises(sd.ConfigError, match="preferences"):
        sd.interleave({"a": source.preferences(TOKENIZER), "b": source.chat(TOKENIZER, column="chosen")})


CONFIG = """\
sources:
  turns: {{path: turns.jsonl}}
  texts: {{path: texts.jsonl}}
mix: {{weights: {{turns: 3, texts: 1}}, by: documents}}
transforms: [shuffle: 5, preferences: {{tokenizer: {tokenizer}, max_length: 64, overflow: truncate}}]
training: {{num_steps: 6, global_batch_size: 4, lanes: 4}}
"""


def unpadded(batch):
    """A batch's pairs, each as its two halves."""
    rows = [
        (ids[: sum(kept)], mask[: sum(kept)])
        for ids, kept, mask in zip(
            *(batch[name].tolist() for name in ("input_ids", "attention_mask", "completion_mask")), strict=True
        )
    ]
    return list(zip(rows[: len(rows) // 2], rows[len(rows) // 2 :], strict=True))


def all_pairs(batches):
    return [pair for batch in batches for pair in unpadded(batch)]


def test_a_config_gives_the_same_pairs_on_any_layout_and_after_a_resume(tmp_path):
    write_jsonl(
        tmp_path / "turns.jsonl",
        [implicit([PAIR | {"prompt": [user(f"Ferry {i}?" * (i % 4 + 1))]}])[0] for i in range(11)],
    )
    write_jsonl(tmp_path / "texts.jsonl", TEXTS)
    (tmp_path / "run.yaml").write_text(CONFIG.format(tokenizer=json.dumps(str(GEMMA_STYLE))))
    stream = sd.from_config(tmp_path / "run.yaml")
    whole = all_pairs(stream.loader(4))
    assert len(whole) == 24
    # The order of each edition is a stored format.
    assert (
        digest(stream.with_edition(1).loader(4)) == "b7a7b7749b63994816836d9b6cbeb147b056b96f59cda9193815234dfde65c26"
    )
    assert digest(stream.loader(4)) == "cf343567470f0e0c23799bc5356e967e167146982c5c0484086a63f99d200c0b"
    assert all_pairs(pickle.loads(pickle.dumps(stream)).loader(2, num_workers=1)) == whole
    first = stream.loader(4)
    assert all_pairs(islice(first, 2)) == whole[:8]
    for rank in range(2):
        resumed = stream.shard(rank, 2).loader(1)
        resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert all_pairs(resumed) == whole[8 + rank :: 2]


def test_the_tails_of_a_shard(tmp_path):
    stream = source_of(tmp_path, pairs(5)).preferences(TOKENIZER)
    whole = all_pairs(stream.loader(5))
    found = {tail: all_pairs(stream.shard(1, 2, tail=tail).loader(2)) for tail in ("drop", "repeat", "pad")}
    blank = ([TOKENIZER.pad_token_id] * 2, [0, 0])
    assert found == {"drop": whole[1::2], "repeat": [*whole[1::2], whole[0]], "pad": [*whole[1::2], (blank, blank)]}
