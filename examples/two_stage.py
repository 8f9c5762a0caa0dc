"""Both stages of the Korean medical recipe on a tiny model: continued pretraining, then fine-tuning on conversations.

Runs offline on a CPU. Usage: python examples/two_stage.py [--steps N] [--epochs N] [--out FOLDER]
"""

import argparse
from pathlib import Path

import torch
import transformers

import streamdata as sd

ROOT = Path(__file__).parents[1]
TOKENIZER = ROOT / "examples/data/korean_medical/tokenizer"
BATCH_SIZE = 8


def tiny_gemma(tokenizer: transformers.PreTrainedTokenizerBase) -> transformers.PreTrainedModel:
    config = transformers.GemmaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
    )
    return transformers.GemmaForCausalLM(config)


def train(name: str, model: transformers.PreTrainedModel, stream: sd.Stream, held: sd.Stream, out: Path) -> None:
    arguments = transformers.TrainingArguments(
        out / name,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=3e-3,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = sd.Trainer(model, arguments, train_dataset=stream, eval_dataset=held)
    trainer.remove_callback(transformers.PrinterCallback)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"{name}: validation loss {before:.3f} -> {trainer.evaluate()['eval_loss']:.3f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, help="of pretraining")
    parser.add_argument("--epochs", type=float, default=3, help="of fine-tuning")
    parser.add_argument("--out", type=Path, default=Path("runs/two_stage"))
    options = parser.parse_args(argv)

    transformers.set_seed(0)
    torch.set_num_threads(1)  # more only get in the way of so small a model
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    model = tiny_gemma(tokenizer)

    text = sd.from_config(ROOT / "configs/korean_medical_pretrain.yaml", ["transforms.pack=128"])
    stream = text.steps(options.steps, global_batch_size=BATCH_SIZE, lanes=1)  # the samples are too few to share out
    train("pretraining", model, stream, text.validation(), options.out)

    conversations = sd.from_config(ROOT / "configs/korean_medical_sft.yaml")
    stream = conversations.epochs(options.epochs, global_batch_size=BATCH_SIZE)
    train("fine-tuning", model, stream, conversations.validation(), options.out)

    model.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)
    print(f"Saved the model in {options.out}")


if __name__ == "__main__":
    main()
