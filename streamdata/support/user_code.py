"""Finding and naming a function that the user has given."""

import importlib
from functools import partial
from typing import Any

from streamdata.support.errors import first_line


def imported(given: Any) -> Any:
    """What `module:name` stands for. Anything but text is returned as it is."""
    if not isinstance(given, str):
        return given
    module, colon, name = given.partition(":")
    if not colon:
        raise ValueError(f"name a function as module:name, not '{given}'")
    try:
        found: Any = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except Exception as error:
        raise ValueError(
            f"'{given}' cannot be imported ({first_line(error)}). Put the module beside the config, or on PYTHONPATH"
        ) from None
    return found


def name_of(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__name__", type(function).__name__))
