"""Keeps secrets out of what is printed. Every error and every log line passes `without_secrets`."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

MASK = "***"

_SECRET_NAME = re.compile(r"secret|token|pass|key|credential|auth|cookie|connection_string", re.IGNORECASE)
_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
_SHORTEST_SECRET = 8  # a shorter one, such as "test", would blank ordinary words
# pathlib leaves a URL only one slash after its scheme.
_PASSWORD = re.compile(r"(://|(?<=http):/|(?<=https):/)(?:[^/\s]*|[^/\s:\[]+:(?!\d+[/?])\S*?)@")
_QUERY_END = r"""[^\s'"]*?(?=[:,.)]*\s|['"]|\Z)"""  # the sentence keeps its punctuation
_WEB_QUERY = re.compile(rf"((?:https?:/|url: )[^\s?]*)\?{_QUERY_END}", re.IGNORECASE)
_OTHER_QUERY = re.compile(rf"\?(?!versionId=)[\w.%&-]+={_QUERY_END}")
# Without a space after the colon, YAML takes the value for a part of the key, and errors quote keys.
_JOINED_TO_ITS_NAME = re.compile(r"""((?:secret|token|password):)[^\s'"]+""", re.IGNORECASE)

_known_secrets: set[str] = set()


def redact(text: str) -> str:
    """Without the passwords and signatures that URLs carry. States know files by such names."""
    return _OTHER_QUERY.sub("", _WEB_QUERY.sub(r"\1", _PASSWORD.sub(r"\1", text)))


def secrets_in(options: Mapping[str, Any], inherited: bool = False) -> Iterator[str]:
    """The values, at any depth, whose names mark them as secret."""
    for name, value in options.items():
        secret = inherited or _SECRET_NAME.search(str(name)) is not None
        if isinstance(value, Mapping):
            yield from secrets_in(value, secret)
        elif secret and isinstance(value, str) and value:
            yield value


def remember_secrets(options: Mapping[str, Any]) -> None:
    """Libraries quote what they were given, so from now on these values are masked wherever they appear."""
    _known_secrets.update(secret for secret in secrets_in(options) if not os.path.isfile(secret))


def without_secrets(message: str) -> str:
    secrets = {*_known_secrets.copy(), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)}
    for secret in sorted((secret for secret in secrets if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True):
        message = message.replace(secret, MASK)
    return _JOINED_TO_ITS_NAME.sub(rf"\1{MASK}", redact(message))
