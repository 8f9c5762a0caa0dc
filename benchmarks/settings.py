"""What every contender shares."""

import os
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
DATA = Path(os.environ.get("STREAMDATA_BENCH_DATA", HERE / "data")).resolve()

LONG_S, SHORT_S = 20, 5  # how long a comparison with the peers runs, and a run with another setting of ours
COPIES = 10
RECORD_CHARS = 150

CORES = 2
BATCH_SIZE = 8
LENGTH = 2048
LANES = 8
PEER_BUFFER = 1000  # smaller than ours, which makes the peers faster
MIN_CHARS = 100
KOREAN = "korean"  # the source that also gets the script filter
MIN_HANGUL = 0.1

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3 = "llama-3"

Figures = dict[str, Any]


class BenchmarkError(Exception):
    """Something is missing or went wrong, and the message says what."""
