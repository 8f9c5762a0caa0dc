"""YAML to `Stream`."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from streamdata.config.build import build

if TYPE_CHECKING:
    from streamdata.stream import Stream


def from_config(path: str | os.PathLike[str], overrides: Iterable[str] | Mapping[str, Any] = ()) -> "Stream":
    """The stream that a YAML file describes. `overrides` are `"a.b=value"` strings, or a mapping of such keys.

    A config can name Python functions, so load only those that you trust.

        stream = sd.from_config("configs/demo.yaml", ["training.num_steps=5"])
    """
    from streamdata.stream import Stream

    return build(Stream, path, overrides)
