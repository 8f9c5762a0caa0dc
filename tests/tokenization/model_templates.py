"""The chat templates that trl ships, and a small tokenizer that has the markers of them all."""

import re
import sys
from datetime import date
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tests.tokenization.helpers import byte_level, wrapped

# The trl that fits the lower bounds has no templates, so `make test-oldest` unpacks a newer one beside it.
_NEWER_TRL = Path(sys.prefix, "newer", "trl")
_FOLDER = (_NEWER_TRL if _NEWER_TRL.exists() else Path(find_spec("trl").origin).parent) / "chat_templates"
TEMPLATES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(_FOLDER.glob("*.jinja"))}
ORIGINALS = [name for name in TEMPLATES if not name.endswith("_training")]

_MARKER = r"<[|｜][^\s<>{}']+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
_ORDINARY = [f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")]


def has_tags(name):
    return re.search(r"\{%-?\s*generation", TEMPLATES[name]) is not None


def undated(name):
    """For transformers, which would read the clock: the template with the date that `chat` takes for today."""
    return re.sub(r"strftime_now\(.(.*?).\)", lambda call: repr(date(2025, 1, 1).strftime(call[1])), TEMPLATES[name])


@cache
def _tokenizer(eos):
    markers = {marker for text in TEMPLATES.values() for marker in re.findall(_MARKER, text)}
    return wrapped(byte_level(), bos="<s>", eos=eos, special=sorted(markers | {"<|tool|>"}), ordinary=_ORDINARY)


def tokenizer_for(name):
    return _tokenizer("<|content_model_end_sampling|>" if name.startswith("inkling") else "</s>")
