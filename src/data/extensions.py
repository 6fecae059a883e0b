"""Jinja that gives a chat template a place for what it would refuse or leave out.

Each extension goes before the template and rewrites `messages` into turns that the template does show. It leaves a
conversation that doesn't need it as it is. The Jinja keeps to what llama.cpp's engine has too. It ends with a
whole line and no `-%}`, so that whitespace at the template's start is treated as it was.
"""

# Some servers give a turn's content as a list of parts, and that of a bare tool call as none.
EACH_TURN = """{#- alignkit: NAME #}
{%- set rewritten = namespace(turns=[], held="", last_user=-1) %}
{%- for turn in messages %}
    {%- if turn.role == "user" %}{%- set rewritten.last_user = loop.index0 %}{%- endif %}
{%- endfor %}
{%- for turn in messages %}
    {%- set text = turn.content if turn.content is string else (turn.content or []) | map(attribute="text") | join %}
BODY
{%- endfor %}
{%- set messages = rewritten.turns %}
"""


def for_each_turn(name: str, body: str) -> str:
    """Builds an extension that runs the Jinja `body` on each turn. The body appends to `rewritten.turns`."""
    return EACH_TURN.replace("NAME", name).replace("BODY", body.strip("\n"))


SYSTEM_IN_NEXT_TURN = for_each_turn(
    "a system message opens the next turn",
    r"""
    {%- if turn.role == "system" and loop.first and not loop.last %}
        {%- set rewritten.held = text + "\n\n" %}
    {%- elif rewritten.held %}
        {%- set rewritten.turns = [{"role": turn.role, "content": rewritten.held + text}] %}
        {%- set rewritten.held = "" %}
    {%- else %}
        {%- set rewritten.turns = rewritten.turns + [turn] %}
    {%- endif %}
""",
)

TOOLS_IN_SYSTEM_MESSAGE = r"""{#- alignkit: tools are listed in the system message #}
{%- if tools %}
    {%- set listed = namespace(text="You can call these tools:\n<tools>\n") %}
    {%- for tool in tools %}
        {%- set listed.text = listed.text + (tool | tojson) + "\n" %}
    {%- endfor %}
    {%- set listed.text = listed.text + "</tools>" %}
    {%- if messages[0].role == "system" %}
        {%- set own = messages[0].content %}
        {%- set own = own if own is string else own | map(attribute="text") | join %}
        {%- set messages = [{"role": "system", "content": own + "\n\n" + listed.text}] + messages[1:] %}
    {%- else %}
        {%- set messages = [{"role": "system", "content": listed.text}] + messages %}
    {%- endif %}
    {%- set tools = none %}
{%- endif %}
"""

CALL_ARGUMENTS_AS_TEXT = for_each_turn(
    "a tool call's arguments are JSON text",
    r"""
    {%- if turn.tool_calls %}
        {%- set calls = namespace(all=[]) %}
        {%- for call in turn.tool_calls %}
            {%- set given = call.function.arguments %}
            {%- set arguments = given if given is string else given | tojson %}
            {%- set function = {"name": call.function.name, "arguments": arguments} %}
            {%- set calls.all = calls.all + [{"type": "function", "id": call.id or "", "function": function}] %}
        {%- endfor %}
        {%- set calling = {"role": turn.role, "content": text, "tool_calls": calls.all} %}
        {%- if turn.reasoning_content %}
            {%- set calling = {"role": turn.role, "content": text, "tool_calls": calls.all,
                "reasoning_content": turn.reasoning_content, "thinking": turn.reasoning_content} %}
        {%- endif %}
        {%- set rewritten.turns = rewritten.turns + [calling] %}
    {%- else %}
        {%- set rewritten.turns = rewritten.turns + [turn] %}
    {%- endif %}
""",
)

CALLS_IN_CONTENT = for_each_turn(
    "tool calls are JSON in <tool_call> tags",
    r"""
    {%- if turn.tool_calls %}
        {%- set written = namespace(text=text) %}
        {%- for call in turn.tool_calls %}
            {%- set given = call.function.arguments %}
            {%- set arguments = given if given is string else given | tojson %}
            {%- set gap = "\n" if written.text and not written.text.endswith("\n") else "" %}
            {%- set body = '{"name": ' + (call.function.name | tojson) + ', "arguments": ' + arguments + '}' %}
            {%- set written.text = written.text + gap + "<tool_call>\n" + body + "\n</tool_call>" %}
        {%- endfor %}
        {%- set calling = {"role": turn.role, "content": written.text} %}
        {%- if turn.reasoning_content %}
            {%- set calling = {"role": turn.role, "content": written.text,
                "reasoning_content": turn.reasoning_content, "thinking": turn.reasoning_content} %}
        {%- endif %}
        {%- set rewritten.turns = rewritten.turns + [calling] %}
    {%- else %}
        {%- set rewritten.turns = rewritten.turns + [turn] %}
    {%- endif %}
""",
)

RESULTS_IN_USER_TURN = for_each_turn(
    "tool results are a user's turn",
    r"""
    {%- if turn.role == "tool" %}
        {%- set rewritten.held = rewritten.held + "<tool_response>\n" + text + "\n</tool_response>" %}
        {%- if loop.last or messages[loop.index0 + 1].role != "tool" %}
            {%- set rewritten.turns = rewritten.turns + [{"role": "user", "content": rewritten.held}] %}
            {%- set rewritten.held = "" %}
        {%- else %}
            {%- set rewritten.held = rewritten.held + "\n" %}
        {%- endif %}
    {%- else %}
        {%- set rewritten.turns = rewritten.turns + [turn] %}
    {%- endif %}
""",
)

# Clients don't send the thoughts of earlier exchanges back, so those are not shown in training either.
THOUGHTS_IN_CONTENT = for_each_turn(
    "thoughts are in <think> tags",
    r"""
    {%- if turn.reasoning_content %}
        {%- set thought = "<think>\n" + (turn.reasoning_content | trim) + "\n</think>\n\n" %}
        {%- set whole = thought + text if loop.index0 > rewritten.last_user else text %}
        {%- set thinking = {"role": turn.role, "content": whole} %}
        {%- if turn.tool_calls %}
            {%- set thinking = {"role": turn.role, "content": whole, "tool_calls": turn.tool_calls} %}
        {%- endif %}
        {%- set rewritten.turns = rewritten.turns + [thinking] %}
    {%- else %}
        {%- set rewritten.turns = rewritten.turns + [turn] %}
    {%- endif %}
""",
)
