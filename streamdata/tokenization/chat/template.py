"""Renders chat templates as transformers does, except that the date is fixed."""

import json
from collections.abc import Callable
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import CallBlock
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from streamdata.support.errors import ConfigError
from streamdata.tokenization.base import Tokenizer

GEMMA_START, GEMMA_END = "<start_of_turn>", "<end_of_turn>"

# Gemma has no system role: that text opens the next user turn, as do the tools.
# Content is kept as written, blank lines included.
GEMMA_TEMPLATE = """\
{{- bos_token -}}
{%- set pending = namespace(system=tools | tojson ~ '\\n\\n' if tools else '') -%}
{%- for message in messages -%}
  {%- if message.role in ('system', 'developer') -%}
    {%- set pending.system = pending.system ~ message.content ~ '\\n\\n' -%}
  {%- else -%}
    {%- set answer = message.role == 'assistant' -%}
    {%- if answer and pending.system -%}
      {{- '<start_of_turn>user\\n' ~ pending.system[:-2] ~ '<end_of_turn>\\n' -}}
    {%- endif -%}
    {{- '<start_of_turn>model\\n' if answer else '<start_of_turn>user\\n' ~ pending.system -}}
    {{- message.content if message.content is string else message.content | tojson if message.content else '' -}}
    {{- message.tool_calls | tojson if message.tool_calls else '' -}}
    {{- '<end_of_turn>\\n' -}}
    {%- set pending.system = '' -%}
  {%- endif -%}
{%- endfor -%}
{{- '<start_of_turn>model\\n' if add_generation_prompt else '' -}}"""

_FORMS = "template= as Jinja text or a file"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLACES_IN_LOOP = frozenset({"first", "last", "index", "index0"})
_WITHOUT_MUTATORS = frozenset({str, LoopContext, Namespace})  # to the sandbox, which then refuses only private names

Message = dict[str, Any]


class TemplateRefusalError(Exception):
    """The template cannot render this conversation."""


class _Generation(Extension):
    """`{% generation %}`: puts the render's `_answer_marks` around what it encloses."""

    tags = {"generation"}  # noqa: RUF012 - jinja2 declares it so

    def parse(self, parser: Parser) -> CallBlock:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        block = CallBlock(self.call_method("_enclose", [jinja2.nodes.ContextReference()]), [], [], body)
        block.set_lineno(line)
        return block

    def _enclose(self, context: Any, caller: Callable[[], str]) -> str:
        opening, closing = context["_answer_marks"]
        return f"{opening}{caller()}{closing}"


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with short cuts to the same answers for what a template reads in every turn."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _PLACES_IN_LOOP:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in _WITHOUT_MUTATORS:
            return not attr.startswith("_")
        return (type(obj) is dict and attr == "get") or super().is_safe_attribute(obj, attr, value)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=32)
def _compile(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # every render copies them, which is slow from jinja2's ChainMap
    return template


class ChatTemplate:
    def __init__(self, source: str, variables: dict[str, Any], today: date) -> None:
        self.source, self._variables, self._today = source, {"documents": None} | variables, today
        try:
            _compile(source)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"chat template, line {error.lineno}: {error.message}. Mend the template.") from None

    def with_variables(self, variables: dict[str, Any]) -> "ChatTemplate":
        return ChatTemplate(self.source, self._variables | variables, self._today)

    def render(
        self, messages: list[Message], tools: Any = None, *, prompt: bool = False, marks: tuple[str, str] = ("", "")
    ) -> str:
        fixed = {"tools": tools, "add_generation_prompt": prompt, "_answer_marks": marks}
        try:
            return _compile(self.source).render(
                self._variables, messages=messages, strftime_now=self._today.strftime, **fixed
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise TemplateRefusalError(str(error)) from None


def lacks_template(tokenizer: Tokenizer) -> bool:
    return not tokenizer.chat_template and not has_gemma_markers(tokenizer)


def has_gemma_markers(tokenizer: Tokenizer) -> bool:
    return GEMMA_START in tokenizer.added and GEMMA_END in tokenizer.added


def template_sources(tokenizer: Tokenizer, given: str | None) -> dict[str, str]:
    """The `default` template, and `tool_use` if the tokenizer has one for conversations with tools."""
    own = tokenizer.chat_template
    if given is None and own:
        named = own if isinstance(own, dict) else {"default": own}
        if "default" not in named:
            raise ConfigError(f"Tokenizer {tokenizer.name} has several chat templates and no default. Give {_FORMS}.")
        return {name: named[name] for name in ("default", "tool_use") if name in named}
    if given in {None, "gemma"}:
        if has_gemma_markers(tokenizer):
            return {"default": GEMMA_TEMPLATE}
        lack = "has no chat template" if given is None else f"lacks the tokens {GEMMA_START} and {GEMMA_END}"
        raise ConfigError(
            f"Tokenizer {tokenizer.name} {lack}. "
            + ("Leave template= out to use its own" if own else "Use an instruction-tuned model's tokenizer")
            + f", or give {_FORMS}."
        )
    assert given is not None
    if "{{" in given or "{%" in given:
        return {"default": given}
    try:
        return {"default": Path(given).read_text(encoding="utf-8-sig")}
    except (OSError, ValueError):
        built_in = ", or as 'gemma'" if has_gemma_markers(tokenizer) else ""
        raise ConfigError(f"chat template {given}: no such text file. Give {_FORMS}{built_in}.") from None
