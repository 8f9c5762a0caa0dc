"""Changing one isolated document leaves the next one's logits as they are, or the run is refused."""

import pytest
import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader

import streamdata as sd
from streamdata.integrations.isolation import require_isolation
from tests.helpers.data import rows_of, write_jsonl
from tests.integrations.families import FAMILIES, small_model
from tests.integrations.tiny import arguments, model, trained_rows

# The first three need flat batches.
HOLD = {
    "deepseek_v32",
    "glm_moe_dsa",
    "hy_v4",
    "llama",
    "gpt2",
    "gemma3_text",
    "qwen3",
    "qwen3_moe",
    "olmo2",
    "gpt_oss",
}
LEAK_ON_A_CPU = {"qwen3_5_text", "lfm2", "mamba2", "mamba", "bloom"}
if transformers.__version__.startswith("5.6."):  # the lower bound, where these two do not isolate yet
    HOLD -= {"glm_moe_dsa", "gpt_oss"}
    LEAK_ON_A_CPU |= {"glm_moe_dsa", "gpt_oss"}


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    """Two rows of two documents each. The streams differ in the first of each row."""

    def stream(first):
        records = [{"text": text} for text in (first, "unmoved", first, "staying")]
        path = write_jsonl(tmp_path_factory.mktemp("isolated") / "a.jsonl", records)
        return sd.source(path).tokenize("bytes").pack(16, isolate=True)

    return stream("lantern"), stream("RIVER 7")


def stay_apart(one, other):
    """Given the logits of the two streams."""
    one, other = (torch.as_tensor(logits).detach().reshape(2, 2, 8, -1) for logits in (one, other))
    assert not torch.equal(one[:, 0], other[:, 0])
    return bool((one[:, 1] - other[:, 1]).abs().max() <= 2e-6 * one.abs().max())


WAYS_IN = {
    "loader": lambda stream: stream.loader(2),
    "flat": lambda stream: stream.loader(2, padding_free=True),
    "collate_fn": lambda stream: stream.loader(2, collate_fn=transformers.default_data_collator),
    "DataLoader": lambda stream: DataLoader(stream, 2),
    "worker": lambda stream: DataLoader(stream, 2, num_workers=1),
    "collator": lambda stream: DataLoader(stream, 2, collate_fn=transformers.default_data_collator),
    "accelerate": lambda stream: Accelerator(cpu=True).prepare(DataLoader(stream, 2)),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_plain_loop_isolates_with_a_default_config(streams, way):
    network, batches = model(), [next(iter(WAYS_IN[way](stream))) for stream in streams]
    moved = [{k: v.to("cpu", copy=True) if torch.is_tensor(v) else v for k, v in batch.items()} for batch in batches]
    assert network.config.use_cache
    assert stay_apart(*(network(**batch).logits for batch in moved))
    assert not stay_apart(*(network(**batch | {"use_cache": True}).logits for batch in moved))


@pytest.mark.filterwarnings("ignore")
def test_every_family_isolates_or_is_refused(streams, tmp_path):
    batches = [[next(iter(WAYS_IN[way](stream))) for stream in streams] for way in ("loader", "DataLoader")]
    settings, held, refused = arguments(tmp_path), set(), set()
    for family in FAMILIES:
        if (network := small_model(family)) is None:
            continue
        try:
            require_isolation(network, batches[0][0])
        except sd.ConfigError:
            holds_in_a_plain_loop = False
        else:
            holds_in_a_plain_loop = True
            for pair in batches:
                assert stay_apart(*(network(**batch).logits for batch in pair)), family
        first = lambda logits, _: logits[0] if isinstance(logits, tuple) else logits  # noqa: E731
        trainer = sd.Trainer(network, settings, preprocess_logits_for_metrics=first)
        try:
            assert stay_apart(*(trainer.predict(stream).predictions for stream in streams)), family
            held.add(family)
        except sd.ConfigError:
            assert not holds_in_a_plain_loop, family
            refused.add(family)
    assert held >= HOLD & set(FAMILIES)
    assert refused >= LEAK_ON_A_CPU & set(FAMILIES)
    assert len(held) > 50


def test_a_convolution_gets_flat_rows_and_the_numbers_of_their_documents(streams, tmp_path):
    """No kernel for a CPU honours `seq_idx`, so this layer stands in for one."""

    def convolve(_, arguments, keywords):
        if (numbers := keywords.get("seq_idx")) is None:
            numbers = torch.zeros(arguments[0].shape[:2])
        same_document = (numbers == numbers.roll(1, dims=1))[..., None]
        return (arguments[0] + arguments[0].roll(1, dims=1) * same_document,), keywords

    def trainer_for(layer_types, **options):
        network = model()
        network.model.layers[0].register_forward_pre_hook(convolve, with_kwargs=True)
        network.config.layer_types = layer_types
        return sd.Trainer(network, arguments(tmp_path, max_steps=1), train_dataset=streams[0], **options)

    trainer = trainer_for(["conv", "full_attention"])
    assert stay_apart(*(trainer.predict(stream).predictions for stream in streams))
    assert trained_rows(trainer) == [[token for row in rows_of(streams[0]) for token in row]]
    with pytest.raises(sd.ConfigError, match=r"does not keep the documents of a row apart.*with pad"):
        trainer_for(None).train()
    assert trainer_for(None, check_isolation=False).train().global_step == 1


def test_a_refused_model_trains_on_rows_of_one_document(documents, tmp_path):
    def train(rows):
        settings = arguments(tmp_path, max_steps=1, save_strategy="no")
        return sd.Trainer(small_model("lfm2"), settings, train_dataset=rows).train().global_step

    with pytest.raises(sd.ConfigError, match="a row of its own, with pad"):
        train(documents.pack(32, isolate=True))
    assert train(documents.pad(256)) == train(documents.pack(32)) == 1


def test_a_collator_cannot_undo_isolation(streams, tmp_path, smollm):
    def logits(collator):
        trainer = sd.Trainer(model(), arguments(tmp_path, use_cache=True), collator)
        return [trainer.predict(stream).predictions for stream in streams]

    assert stay_apart(*logits(transformers.DataCollatorWithPadding(smollm)))  # it adds an attention_mask
    with pytest.raises(sd.ConfigError, match="need their position_ids"):
        logits(lambda rows: {name: torch.stack([row[name] for row in rows]) for name in ("input_ids", "labels")})


def test_what_would_cut_a_row_apart_is_refused(streams, documents, tmp_path):
    def loader_of(rows, *, cp_size=1, gpus=0, **options):
        trainer = sd.Trainer(model(), arguments(tmp_path, max_steps=1), train_dataset=rows, loader_options=options)
        trainer.get_cp_size, trainer.args._n_gpu = lambda: cp_size, gpus
        with pytest.MonkeyPatch.context() as patched:
            patched.setattr(type(trainer.args), "world_size", cp_size)
            return trainer.get_train_dataloader()

    with pytest.raises(sd.ConfigError, match="Context parallelism"):
        loader_of(streams[0], cp_size=2)
    assert loader_of(documents.pack(32), cp_size=2)
    with pytest.raises(sd.ConfigError, match=r"nn\.DataParallel .* torchrun"):
        loader_of(streams[0], gpus=2, padding_free=True)
    assert next(iter(loader_of(streams[0], gpus=2)))["use_cache"] is False  # which it can hand to each GPU
    with pytest.raises(sd.ConfigError, match=r"Use streamdata\.Trainer"):
        transformers.Trainer(model(), arguments(tmp_path, max_steps=1), train_dataset=streams[0]).train()
