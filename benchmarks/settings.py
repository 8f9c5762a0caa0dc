"""What every contender shares."""

from pathlib import Path
from typing import Any

DATA = Path(__file__).resolve().parent / "data"

CORES = 2
BATCH_SIZE = 8
LENGTH = 2048
LANES = 8
SHUFFLE_BUFFER = 10_000
MIN_CHARS = 100
KOREAN = "korean"  # the source that also gets the script filter
MIN_HANGUL = 0.1

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

Figures = dict[str, Any]


class BenchmarkError(Exception):
    """Something is missing or went wrong, and the message says what."""
