# ruff: noqa: E501 - a template reads best with one output to a line
"""Chat templates in the styles of well-known models.

Each is written once, with « and » around what the model writes. As generation tags they let transformers give the
mask; left out, they give the template whose answers streamdata must find by itself.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tokenizers import AddedToken

from tests.tokenization.helpers import byte_fallback, byte_level, wrapped


class Style(NamedTuple):
    marked: str
    make_tokenizer: Callable
    tools: bool = False

    @property
    def plain(self):
        return self.marked.replace("«", "").replace("»", "")

    @property
    def tagged(self):
        return self.marked.replace("«", "{%- generation -%}").replace("»", "{%- endgeneration -%}")


GEMMA = r"""{{- bos_token -}}
{%- set preface = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' -%}
{%- for m in messages if m.role != 'system' -%}
  {%- if m.role != loop.cycle('user', 'assistant') -%}{{- raise_exception('Speakers must take turns') -}}{%- endif -%}
  {%- if m.role == 'user' -%}
    {{- '<start_of_turn>user\n' ~ (preface if loop.first else '') ~ m.content | trim ~ '<end_of_turn>\n' -}}
  {%- else -%}
    {{- '<start_of_turn>model\n' -}}«{{- m.content | trim ~ '<end_of_turn>' -}}»{{- '\n' -}}
  {%- endif -%}
{%- endfor -%}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' -}}"""

LLAMA3 = r"""{%- macro head(who) -%}{{- '<|start_header_id|>' ~ who ~ '<|end_header_id|>\n\n' -}}{%- endmacro -%}
{{- bos_token -}}
{%- if tools -%}{{- head('system') ~ tools | tojson(indent=2) ~ '<|eot_id|>' -}}{%- endif -%}
{%- for m in messages -%}
  {{- head('ipython' if m.role == 'tool' else m.role) -}}
  {%- if 'tool_calls' in m -%}«{{- '<|python_tag|>' ~ m.tool_calls | map(attribute='function') | list | tojson ~ '<|eom_id|>' -}}»
  {%- elif m.role == 'assistant' -%}«{{- m.content | trim ~ '<|eot_id|>' -}}»
  {%- else -%}{{- (m.content | tojson if m.role == 'tool' else m.content | trim) ~ '<|eot_id|>' -}}
  {%- endif -%}
{%- endfor -%}
{{- head('assistant') if add_generation_prompt else '' -}}"""

# Thoughts are kept only after the last question, so earlier turns differ from the last.
QWEN3 = r"""{%- set asked = namespace(last=0) -%}
{%- for m in messages -%}{%- if m.role == 'user' -%}{%- set asked.last = loop.index -%}{%- endif -%}{%- endfor -%}
{%- if tools -%}{{- '<|im_start|>system\nCall these in <tool_call>: ' ~ tools | tojson ~ '<|im_end|>\n' -}}{%- endif -%}
{%- for m in messages -%}
  {%- if m.role == 'assistant' -%}
    {%- set thought, _, said = m.content.rpartition('</think>') -%}
    {{- '<|im_start|>assistant\n' -}}«
    {%- if loop.index > asked.last -%}{{- '<think>\n' ~ thought.replace('<think>', '') | trim ~ '\n</think>\n\n' -}}{%- endif -%}
    {{- said.lstrip() -}}
    {%- for call in m.tool_calls or [] -%}{{- '<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' -}}{%- endfor -%}
    {{- '<|im_end|>' -}}»{{- '\n' -}}
  {%- elif m.role == 'tool' -%}
    {{- '\n' if loop.previtem.role == 'tool' else '<|im_start|>user\n' -}}
    {{- '<tool_response>\n' ~ m.content ~ '\n</tool_response>' -}}
    {{- '' if not loop.last and loop.nextitem.role == 'tool' else '<|im_end|>\n' -}}
  {%- else -%}{{- '<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n' -}}
  {%- endif -%}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' -}}"""

# No assistant header, and the system text moves to the last question.
MISTRAL = r"""{{- bos_token -}}
{%- set last = messages | selectattr('role', 'eq', 'user') | list | last -%}
{%- for m in messages -%}
  {%- if m.role == 'user' -%}
    {%- if m is sameas last and tools -%}{{- '[AVAILABLE_TOOLS]' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' -}}{%- endif -%}
    {{- '[INST] ' ~ (messages[0].content ~ '\n\n' if m is sameas last and messages[0].role == 'system' else '') -}}
    {{- m.content ~ '[/INST]' -}}
  {%- elif m.role == 'tool' -%}{{- '[TOOL_RESULTS] ' ~ m.content ~ '[/TOOL_RESULTS]' -}}
  {%- elif m.tool_calls -%}«{{- '[TOOL_CALLS] ' ~ m.tool_calls | tojson ~ eos_token -}}»
  {%- elif m.role == 'assistant' -%}«{{- ' ' ~ m.content | trim ~ eos_token -}}»
  {%- endif -%}
{%- endfor -%}"""

PLAIN = r"""{%- for m in messages -%}
  {{- m.role | capitalize ~ ':' -}}
  {%- if m.role == 'assistant' -%}«{{- ' ' ~ m.content | trim ~ eos_token -}}»{%- else -%}{{- ' ' ~ m.content -}}{%- endif -%}
  {{- '\n\n' -}}
{%- endfor -%}
{{- 'Assistant:' if add_generation_prompt else '' -}}"""

# The markers swallow the white space after them.
PHI = r"""{%- for m in messages -%}
  {{- '<|' ~ m.role ~ '|>\n' -}}
  {%- if m.role == 'assistant' -%}«{{- m.content | trim ~ '<|end|>' -}}»{%- else -%}{{- m.content ~ '<|end|>' -}}{%- endif -%}
  {{- '\n' -}}
{%- endfor -%}
{{- '<|assistant|>\n' if add_generation_prompt else eos_token -}}"""

# The last answer ends with another token than the earlier ones.
OLMO = r"""{%- for m in messages -%}
  {{- '<|im_start|>' ~ m.role ~ '\n' -}}
  {%- if m.role != 'assistant' -%}{{- m.content ~ '<|im_end|>\n' -}}
  {%- else -%}«{{- m.content | trim ~ (eos_token if loop.last else '<|im_end|>') -}}»{{- '' if loop.last else '\n' -}}
  {%- endif -%}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' -}}"""

# Its role markers are not flagged as special.
DEEPSEEK = r"""{{- bos_token -}}
{%- for m in messages -%}
  {%- if m.role == 'assistant' -%}{{- '<｜Assistant｜>' -}}«{{- m.content ~ eos_token -}}»
  {%- else -%}{{- ('<｜User｜>' if m.role == 'user' else '') ~ m.content -}}
  {%- endif -%}
{%- endfor -%}
{{- '<｜Assistant｜><think>\n' if add_generation_prompt else '' -}}"""

_IM = ["<|im_start|>", "<|im_end|>"]
_LLAMA3 = ["<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|python_tag|>"]
_MISTRAL = [f"[{end}{name}]" for name in ("INST", "AVAILABLE_TOOLS", "TOOL_RESULTS", "TOOL_CALLS") for end in ("", "/")]
_QWEN = [f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")]
_PHI = [AddedToken(f"<|{name}|>", rstrip=True, special=True) for name in ("system", "user", "assistant", "end")]
_GEMMA = ["<start_of_turn>", "<end_of_turn>"]

STYLES = {
    "gemma": Style(GEMMA, lambda: wrapped(byte_fallback(), bos="<bos>", eos="<eos>", special=_GEMMA)),
    "llama3": Style(LLAMA3, lambda: wrapped(byte_level(), bos="<|begin|>", eos="<|eot_id|>", special=_LLAMA3), True),
    "qwen3": Style(QWEN3, lambda: wrapped(byte_level(nfc=True), eos="<|im_end|>", special=_IM, ordinary=_QWEN), True),
    "mistral": Style(MISTRAL, lambda: wrapped(byte_fallback(), bos="<s>", special=_MISTRAL), True),
    "plain": Style(PLAIN, lambda: wrapped(byte_level())),
    "phi": Style(PHI, lambda: wrapped(byte_fallback(prepend="always"), special=_PHI)),
    "olmo": Style(OLMO, lambda: wrapped(byte_level(), special=_IM)),
    "deepseek": Style(
        DEEPSEEK, lambda: wrapped(byte_level(), bos="<s>", ordinary=["<｜User｜>", "<｜Assistant｜>", "<think>"])
    ),
}


@cache
def tokenizer_of(style):
    return STYLES[style].make_tokenizer()
