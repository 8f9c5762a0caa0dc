"""What can be seen of a user's function without calling it. All of it is the same in every process."""

import dis
import re
import sys
from collections.abc import Hashable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

_PLAIN = str | bytes | int | float
_CONTAINERS = (tuple, list, set, frozenset, dict)
_MOST_DEPTH, _DEPTH_IN_LIBRARIES = 40, 4
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

# Bytecode differs between Python versions, so a key with "@" is compared only where both sides have it.
LOGIC_KEY = f"code@{_PYTHON}-without-docstrings"
OLD_CODE_KEY = f"code@{_PYTHON}"  # which states of formats 1 and 2 hold; it changes with the docstring too


def code_digests(function: Any) -> dict[str, str]:
    """Of its code and its plain constants."""
    forms = {OLD_CODE_KEY: _code(function, docstrings=True), LOGIC_KEY: _code(function, docstrings=False)}
    return {key: xxhash.xxh32_hexdigest(ascii(form).encode()) for key, form in forms.items()}


def _code(value: Any, *, docstrings: bool) -> Any:
    inner = partial(_code, docstrings=docstrings)
    if isinstance(value, partial):
        return [inner(part) for part in (value.func, value.args, value.keywords)]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, inner(value.co_consts)] if docstrings else list(_instructions(value))
    if hasattr(value, "__code__"):
        closed_over = [cell.cell_contents for cell in value.__closure__ or ()]
        fixed = [item for item in closed_over if isinstance(item, Hashable) and not callable(item)]  # not caches
        return [inner(part) for part in (value.__code__, value.__defaults__, value.__kwdefaults__, fixed)]
    if isinstance(value, _CONTAINERS):
        items = [repr(inner(item)) for item in (value.items() if isinstance(value, dict) else value)]
        return items if isinstance(value, tuple | list) else sorted(items)
    return value if isinstance(value, _PLAIN) else None


def _instructions(code: CodeType) -> Iterator[Any]:
    """With each constant in place of its number. No instruction loads a docstring."""
    for instruction in dis.get_instructions(code):
        if instruction.opname not in {"EXTENDED_ARG", "NOP"}:
            yield instruction.opname, _code(instruction.argval, docstrings=False)


def surroundings(function: Any) -> Any:
    """Its code, with the attributes and globals that it can reach. Only caches are keyed by it."""
    return _reached(function, _MOST_DEPTH, {})


def _reached(value: Any, depth: int, seen: dict[int, Any]) -> Any:
    if isinstance(value, _PLAIN) or value is None:
        return value
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return xxhash.xxh3_64_hexdigest(value.tobytes())
    if depth == 0 or isinstance(value, ModuleType):
        return None
    inner = partial(_reached, depth=depth - 1, seen=seen)
    if isinstance(value, _CONTAINERS):
        items = [ascii(inner(item)) for item in (list(value.items()) if isinstance(value, dict) else list(value))]
        return xxhash.xxh3_64_hexdigest("".join(items if isinstance(value, tuple | list) else sorted(items)).encode())
    if id(value) in seen:
        return None
    seen[id(value)] = value  # kept, so that no other object gets its id
    if isinstance(value, partial):
        return inner((value.func, value.args, value.keywords))
    if isinstance(value, MethodType | staticmethod | classmethod):
        return inner(value.__func__), inner(getattr(value, "__self__", None))
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return _code(value, docstrings=False), inner([value.__defaults__, cells]), inner(_globals_of(value))
    kind = value if isinstance(value, type) else type(value)
    slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
    attributes = {} if value is kind else getattr(value, "__dict__", {}) | slots
    if not _is_the_users(sys.modules.get(kind.__module__)):  # it may be a whole model
        return kind.__name__, _reached(attributes, min(depth - 1, _DEPTH_IN_LIBRARIES), seen)
    members = (item for base in kind.__mro__[:-1] for item in vars(base).items())
    return (
        kind.__name__,
        inner(attributes),
        inner([one for one in members if one[0] == "__call__" or one[0][:2] != "__"]),
    )


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """Those that it names, also in the user's other modules. A library's globals lead too far."""
    if not _is_the_users(sys.modules.get(function.__module__)):
        return {}
    names = list(_names_in(function.__code__))
    named = {name: function.__globals__.get(name) for name in names}
    modules = [item for item in named.values() if isinstance(item, ModuleType) and _is_the_users(item)]
    return named | {f"{module.__name__}.{name}": vars(module).get(name) for module in modules for name in names}


def _is_the_users(module: ModuleType | None) -> bool:
    if module is not None and module.__name__.partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
        return False
    return "-packages" not in (getattr(module, "__file__", None) or "")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
