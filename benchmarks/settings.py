"""What every contender shares."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
DATA = Path(os.environ.get("STREAMDATA_BENCH_DATA", HERE / "data")).resolve()

TURNS = 3
RUN_S = 8
FLOOR_RUN_S = 4  # it starts at once
OPTION_TOKENS = 150_000_000
COPIES = 10
SHORT_RECORD_CHARS = 150

CORES = 2
BATCH_SIZE = 8
LENGTH = 2048
LANES = 8
PEER_BUFFER = 1000  # smaller than ours, which makes the peer faster
MIN_CHARS = 100
KOREAN = "korean"  # the source that also gets the script filter
MIN_HANGUL = 0.1

# The sizes of single cases that the pages state.
COUNTED_EPOCHS = 10
LONGER = 10  # times the headline run
THINNED_BY, SENTENCEPIECE_TOKENS = 3, 12_000_000  # for SentencePiece, which is slow without its accelerator
CAPPED_SOURCES, JOB_LANES = 200, 64
SITE_FILES, SITE_RECORDS, STEP_RECORDS = 256, 500, 256

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

Figures = dict[str, Any]
Contenders = dict[str, Callable[[], Figures]]  # by name; each call is one run


class BenchmarkError(Exception):
    """Something is missing or went wrong, and the message says what."""
