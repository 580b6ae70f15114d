"""A chat template for Mistral's models that have none.

Their own library writes prompts in code, by the version in tekken.json. This writes the same.
"""

from skipstone.chat.formats.base import to_json
from skipstone.text.tekken import Tekken

_TEMPLATE = """\
{%- set users = namespace(first=none, last=none) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}
    {%- set users.first = loop.index if users.first is none else users.first %}
    {%- set users.last = loop.index %}
  {%- endif %}
{%- endfor %}
{{- '<s>' }}
{%- for message in messages %}
  {%- if message.role in ('user', 'assistant') and not loop.first
      and message.role == loop.previtem.role %}
    {{- raise_exception('Two messages in a row have one role.') }}
  {%- endif %}
  {%- if message.role == 'system' %}
    {%- if version >= 7 %}[SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]{% endif %}
  {%- elif message.role == 'user' %}
    {%- if loop.index == (users.first if version >= 13 else users.last) %}
      {%- if tools %}[AVAILABLE_TOOLS][
        {%- for tool in tools %}
          {{- {'type': 'function', 'function': {
                'name': tool.function.name,
                'description': tool.function.description | default(''),
                'parameters': tool.function.parameters | default({})}} | tojson }}
          {{- '' if loop.last else ', ' }}
        {%- endfor %}][/AVAILABLE_TOOLS]
      {%- endif %}
SETTINGS
    {%- endif %}[INST]
    {%- if version < 7 and loop.index == users.last and messages[0].role == 'system'
        and messages[0].content %}
      {{- messages[0].content + '\\n\\n' }}
    {%- endif %}
    {{- message.content }}[/INST]
  {%- elif message.role == 'assistant' %}
    {%- if not (message.content or message.tool_calls) %}
      {{- raise_exception('A message of the assistant is empty.') }}
    {%- endif %}
REASONING
    {%- if version >= 7 or not message.tool_calls %}{{ message.content.rstrip(' ') }}{% endif %}
    {%- for call in message.tool_calls or [] %}
      {%- if version >= 11 %}[TOOL_CALLS]{{ call.function.name }}
        {%- if version < 13 %}[CALL_ID]{{ call.id }}{% endif -%}
        [ARGS]{{ call.function.arguments | tojson }}
      {%- else %}
        {{- '[TOOL_CALLS][' if loop.first else ', ' }}
        {{- {'name': call.function.name, 'arguments': call.function.arguments, 'id': call.id}
            | tojson }}
        {{- ']' if loop.last else '' }}
      {%- endif %}
    {%- endfor %}</s>
  {%- elif message.role == 'tool' %}[TOOL_RESULTS]
    {%- if version >= 13 %}{{ message.content }}
    {%- elif version >= 7 %}{{ message.tool_call_id }}[TOOL_CONTENT]{{ message.content }}
    {%- else %}
      {%- set result = message.content or '{}' %}
      {%- set is_json = result[0] + result[-1] in ('{}', '[]') or result.isdigit() %}
      {{- '{"content": ' + (result if is_json else result | tojson) }}
      {{- ', "call_id": ' + message.tool_call_id | tojson + '}' }}
    {%- endif %}[/TOOL_RESULTS]
  {%- endif %}
{%- endfor %}"""
# Skipstone reads what a template can do from its source, so these are there only if they apply.
_REASONING = "{%- if message.reasoning %}[THINK]{{ message.reasoning }}[/THINK]{% endif %}"
_SETTINGS = """\
{%- set effort = reasoning_effort | default(default_effort) %}
{%- if effort is not none %}
  {%- if effort not in efforts %}{{ raise_exception('There is no such effort.') }}{% endif -%}
  [MODEL_SETTINGS]{{ {'reasoning_effort': effort} | tojson }}[/MODEL_SETTINGS]
{%- endif %}"""


def tekken_template(tekken: Tekken) -> str:
    values = {"version": str(tekken.version)}
    if efforts := tekken.efforts:
        default = "none" if efforts.default is None else to_json(efforts.default)
        values |= {"efforts": to_json(efforts.values), "default_effort": default}
    thinks = tekken.version >= 13 and "[THINK]" in tekken.special_texts()
    source = _TEMPLATE.replace("REASONING", _REASONING if thinks else "")
    source = source.replace("SETTINGS", _SETTINGS if efforts else "")
    return "".join(f"{{%- set {name} = {value} %}}" for name, value in values.items()) + source
