"""The base of every options model, and pydantic's complaints in plain words."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails

from streamdata.support.errors import ConfigError, did_you_mean

KeyPath = tuple[str | int, ...]

TEXT_COLUMN_ADVICE = 'To use another column as the text, add the transform format: "{{ NAME }}".'

# Keys that people expect, or know from another place.
_ADVICE = {
    **dict.fromkeys(("text_column", "text_field", "text_key", "rename", "rename_column"), TEXT_COLUMN_ADVICE),
    **dict.fromkeys(("weight", "weights"), "Write mix: {weights: {NAME: 0.2, ...}, by: tokens} beside sources."),
    **dict.fromkeys(("start_step", "end_step", "start_token", "end_token"), "It needs mode: random-range."),
    "position_key": "It needs mode: explicit.",
    "seed": "A stream has one seed: at the top of the config, or with_seed().",
}


def advice_for(key: str, known: Iterable[str]) -> str:
    """What to say of a key that is unknown where it stands."""
    return _ADVICE.get(key) or did_you_mean(key, known)


P = ParamSpec("P")
T = TypeVar("T")


class OptionError(ConfigError):
    """Wrong options, each with its keys, so that the config loader can add the file and line."""

    def __init__(self, owner: str, faults: list[tuple[KeyPath, str]]) -> None:
        super().__init__("\n".join(f"{'.'.join(map(str, (owner, *keys)))}: {message}" for keys, message in faults))
        self.owner, self.faults = owner, faults

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.owner, self.faults)


class Options(BaseModel):
    """Checks one stage's options, whether they come from Python or from YAML."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and info.field_name is not None:
            types = set(_types_within(cls.model_fields[info.field_name].annotation))
            if types & {int, float} and not types & {bool, Any}:
                raise ValueError(f"a number is needed, not {str(value).lower()}")
        return value

    @classmethod
    def checked(cls, owner: str, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise explain(owner, error, cls) from None

    @classmethod
    def from_call(cls, owner: str, arguments: Mapping[str, Any]) -> Self:
        """From the `locals()` of a call whose parameters are these options. One that is None counts as left out."""
        return cls.checked(owner, {key: arguments[key] for key in cls.model_fields if arguments[key] is not None})

    @classmethod
    def refuse_unknown(cls, owner: str, keywords: Iterable[str]) -> None:
        """Says what was probably meant, which Python's own complaint about a keyword does not."""
        if unknown := [key for key in keywords if key not in cls.model_fields]:
            raise OptionError(owner, [((key,), f"unknown key. {advice_for(key, cls.model_fields)}") for key in unknown])

    @classmethod
    def refusing_unknown(cls, call: Callable[P, T]) -> Callable[P, T]:
        """Decorates a function whose keyword-only parameters are these options."""
        parameters = signature(call).parameters

        @wraps(call)
        def checked_call(*arguments: P.args, **keywords: P.kwargs) -> T:
            cls.refuse_unknown(call.__name__, [key for key in keywords if key not in parameters])
            return call(*arguments, **keywords)

        return checked_call

    def changed(self, *, leave_out: set[str] | None = None) -> dict[str, Any]:
        """The options that differ from their defaults, so that a new option leaves old fingerprints as they are."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude=leave_out, fallback=str)


def explain(owner: str, error: ValidationError, model: Any) -> OptionError:
    """Restate a failed validation. Values are quoted only if they are plain, never a mapping that may hold secrets."""
    known = {name for nested in _models_within(model) for name in nested.model_fields}
    faults: dict[KeyPath, str] = {}
    for detail in sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden"):
        keys = tuple(key for key in detail["loc"] if not _names_union_member(key, known, detail))
        faults.setdefault(keys, _restate(detail, known))
    return OptionError(owner, list(faults.items()))


def _names_union_member(key: str | int, known: set[str], detail: ErrorDetails) -> bool:
    if isinstance(key, int) or key in known or (detail["type"] == "extra_forbidden" and key == detail["loc"][-1]):
        return False
    return "[" in key or key in {"str", "int", "float", "bool", "callable"} or key.startswith(("constrained-", "tag:"))


def _restate(detail: ErrorDetails, known: set[str]) -> str:
    given = detail["input"]
    if detail["type"] == "extra_forbidden":
        name = str(detail["loc"][-1])
        return f"unknown key. {advice_for(name, known - {name})}"
    if detail["type"] == "missing":
        return "this key is required."
    if detail["type"] == "value_error":
        return detail["msg"].removeprefix("Value error, ").rstrip(".") + "."
    message = detail["msg"].replace("Input should", "should")
    if detail["type"] == "literal_error" and isinstance(given, str):
        return f"{message}, not {given!r}. {did_you_mean(given, detail['ctx']['expected'].split(chr(39))[1::2])}"
    quotable = isinstance(given, str | int | float | None) and "storage_options" not in detail["loc"]
    return f"{message}, not {given!r:.80}." if quotable else f"{message}."


def _types_within(annotation: Any) -> Iterator[Any]:
    arguments = get_args(annotation)
    if not arguments and isinstance(annotation, type | bool):
        yield bool if isinstance(annotation, bool) else annotation
    for argument in arguments:
        yield from _types_within(argument)


def _models_within(annotation: Any) -> set[type[BaseModel]]:
    found: set[type[BaseModel]] = set()
    pending = [annotation]
    while pending:
        for member in _types_within(pending.pop()):
            if issubclass(member, BaseModel) and member not in found:
                found.add(member)
                pending.extend(field.annotation for field in member.model_fields.values())
    return found
