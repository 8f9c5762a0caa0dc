from typing import Annotated, Any, Literal

import typer

from streamdata.cli.arguments import AsJson, Overrides, load_config
from streamdata.cli.output import show, show_json
from streamdata.support.errors import ConfigError
from streamdata.support.log import progress_bar


def train_tokenizer(
    data: Annotated[list[str], typer.Argument(help="Files of text or records, or one YAML config of records.")],
    out: Annotated[str, typer.Option("--out", "--output", help="Writes OUT.model and OUT.vocab.")],
    vocab_size: Annotated[int, typer.Option(min=1)] = 32000,
    character_coverage: Annotated[float, typer.Option(min=0, max=1)] = 0.9995,
    model_type: Literal["unigram", "bpe", "char", "word"] = "unigram",
    column: Annotated[str, typer.Option(help="Where records hold their text.")] = "text",
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Train a SentencePiece tokenizer with the tool-calling markers.

    \b
    Examples:
      streamdata train-tokenizer corpus.txt --out tokenizer/trm --vocab-size 8000
      streamdata train-tokenizer mix.yaml --out tokenizer/trm
    """
    from streamdata.inspection.export import cut_before
    from streamdata.pipeline import Pipeline
    from streamdata.trm import training

    given: Any = data
    if len(data) == 1 and data[0].lower().endswith((".yaml", ".yml")):
        given = Pipeline(cut_before(load_config(data[0], overrides), "tokenize"))
    elif overrides:
        raise ConfigError("--set changes a config, and these are data files. Write a config, or remove --set.")
    with progress_bar("Training"):
        model = training.train_tokenizer(
            given,
            out,
            vocab_size=vocab_size,
            character_coverage=character_coverage,
            model_type=model_type,
            column=column,
        )
    if as_json:
        show_json({"model": str(model), "vocab_size": vocab_size})
    else:
        show(f"Wrote {model}")
