"""Small chat templates with the habits of real ones."""


def _turn(role, content):
    return "<|im_start|>" + role + "\n" + content + "<|im_end|>\n"


_BODY = (
    "{{ message.content or '' }}{% for call in message.tool_calls or [] %}"
    "{{ call.function.arguments | tojson }}{% endfor %}"
)
_ANSWER = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_LAST_USER = (
    "{% set seen = namespace(last_user=0) %}{% for message in messages %}"
    "{% if message.role == 'user' %}{% set seen.last_user = loop.index0 %}{% endif %}{% endfor %}"
)


def _messages(before_body="", which="messages"):
    turn = _turn("{{ message.role }}", before_body + _BODY)
    return "{% for message in " + which + " %}" + turn + "{% endfor %}" + _ANSWER


# Llama 3.1
TOOLS_IN_FIRST_USER_MESSAGE = _messages(
    "{% if tools and loop.index0 == 1 %}{{ tools | tojson }}\n{% endif %}"
)

# Mistral-Nemo
SYSTEM_AT_LAST_USER_MESSAGE = _LAST_USER + _messages(
    "{% if loop.index == seen.last_user %}{{ messages[0].content }}\n{% endif %}", which="messages[1:]"
)

# Llama 3.2 and gpt-oss print the day. Microseconds make every rendering fall across a midnight.
DATED = _turn("system", "Today is {{ strftime_now('%d %b %Y %H:%M:%S.%f') }}") + _messages()

# Qwen3 and DeepSeek: reasoning stays only in the tool loop under way.
REASONING_OF_LAST_LOOP = _LAST_USER + _messages(
    "{% if message.reasoning and loop.index0 > seen.last_user %}<think>{{ message.reasoning }}</think>"
    "{% endif %}"
)

# Gemma: there is no system role, and turns must alternate.
SYSTEM_IN_FIRST_USER_MESSAGE = _messages(
    "{% if (message.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Alternate') }}{% endif %}"
    "{% if loop.first %}{{ messages[0].content }}\n\n{% endif %}",
    which="messages[1:]",
)

# Task models that accept one form of message and nothing else.
QUESTIONS_ONLY = _messages(
    "{% if message.role == 'user' and message.content[-1] not in '.?' %}"
    "{{ raise_exception('No') }}{% endif %}"
)

# The others but for this habit: tools at the top, and a call's arguments alone.
_TOOLS = "{% if tools %}{{ tools | map(attribute='function.description') | join }}\n{% endif %}"
PLAIN = _TOOLS + _messages()

# DeepSeek
GATHERING = (
    "{% for message in messages if message.role == 'system' %}{{ message.content }}\n{% endfor %}"
    + _TOOLS
    + _messages(which="messages if message.role != 'system'")
)

# Mistral's tokenizers
GATHERING_AT_LAST_USER_MESSAGE = _LAST_USER + (
    "{% for message in messages %}{% if loop.index0 == seen.last_user %}"
    "{% for other in messages if other.role == 'system' %}{{ other.content }}\n{% endfor %}"
    + _TOOLS
    + "{% endif %}"
    "{% if message.role != 'system' %}"
    + _turn("{{ message.role }}", _BODY)
    + "{% endif %}{% endfor %}"
    + _ANSWER
)

# Mistral's templates: but for tool calls and their results, user and assistant must alternate.
ALTERNATING = (
    "{% for message in messages if message.role in ('user', 'assistant') and not message.tool_calls %}"
    "{% if (message.role == 'user') != loop.index0 is even %}{{ raise_exception('Alternate') }}{% endif %}"
    "{% endfor %}" + PLAIN
)

# Qwen3.5
ONE_SYSTEM_MESSAGE = (
    "{% for message in messages[1:] if message.role == 'system' %}{{ raise_exception('First') }}{% endfor %}"
    + PLAIN
)

# SmolLM2 prints neither tools nor calls, and some trim each text.
TEXT_ONLY = (
    "{% for message in messages %}"
    + _turn("{{ message.role }}", "{{ message.content | trim }}")
    + "{% endfor %}"
    + _ANSWER
)

# Those that take any chat with alternating speakers.
HABITS = [
    "PLAIN",
    "GATHERING",
    "GATHERING_AT_LAST_USER_MESSAGE",
    "ALTERNATING",
    "ONE_SYSTEM_MESSAGE",
    "REASONING_OF_LAST_LOOP",
    "TEXT_ONLY",
]
