"""The pipeline that is measured: filter, interleave, shuffle, tokenize, pack."""

from typing import Any

import streamdata as sd
from benchmarks.inputs import s3
from benchmarks.inputs.corpus import Corpus
from benchmarks.inputs.tokenizer_files import TokenizerFiles
from benchmarks.settings import BATCH_SIZE, KOREAN, LANES, LENGTH, MIN_CHARS, MIN_HANGUL, SHUFFLE_BUFFER


def documents(
    corpus: Corpus, tokenizer: TokenizerFiles, layout: str = "jsonl", port: int | None = None, **options: Any
) -> sd.Stream:
    root = corpus.root if port is None else f"s3://{s3.BUCKET}"
    storage = {} if port is None else {"endpoint_url": s3.endpoint(port)}
    inputs = {}
    for name in corpus.sources:
        script: dict[str, Any] = {"script": "hangul", "min_script_ratio": MIN_HANGUL} if name == KOREAN else {}
        source = sd.source(f"{root}/{layout}/{name}/*", storage_options=storage)
        inputs[name] = source.filter(min_chars=MIN_CHARS, **script)
    return sd.interleave(inputs).shuffle(SHUFFLE_BUFFER).tokenize(tokenizer.folder, **options)


def rows(stream: sd.Stream, steps: int) -> sd.Stream:
    return stream.pack(LENGTH).steps(steps, global_batch_size=BATCH_SIZE, lanes=LANES)
