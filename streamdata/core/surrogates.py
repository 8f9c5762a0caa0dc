"""Half of a surrogate pair cannot be encoded, so no tokenizer takes it."""

import re

SURROGATE_ERRORS = (UnicodeError, TypeError, RuntimeError)  # each library's way of refusing one
_SURROGATE = re.compile("[\ud800-\udfff]")


def mend_surrogates(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)
