"""Keeps text from data harmless on a terminal."""

import math
import re

# Control characters other than tab and line feed, and those that reorder what is shown.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The escapes are JSON's, so this also serves for JSON text."""
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def shortened(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit + 40:
        return text
    return f"{text[: limit * 2 // 3]} … {len(text) - limit:,} more characters … {text[-(limit // 3) :]}"


def in_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def percent(share: float) -> str:
    """A small share is not rounded to nothing."""
    return f"{share:.1%}" if share >= 0.001 or share < 1e-9 else f"{share:.{-math.floor(math.log10(share * 100))}%}"


def uneven_lanes(lanes: dict[str, int]) -> str:
    fewest, most = lanes["fewest_rows"], lanes["most_rows"]
    return (
        f"One pass gives the {lanes['count']} lane(s) from {fewest:,} to {most:,} rows each "
        f"({most / max(1, fewest):.2f} to 1). Under steps, records begin to repeat at step "
        f"{lanes['first_repeat_step']:,}, and all have come by step {lanes['all_seen_step']:,}. "
        "To have each record exactly once in an epoch, use epochs in place of num_steps."
    )
