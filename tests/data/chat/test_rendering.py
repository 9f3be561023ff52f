import random

import pytest

from leafsolve.data.chat.messages import parse_conversation
from leafsolve.data.chat.rendering import prefetch_renderings, render_prompt, render_replies
from leafsolve.data.sequences.chat_template import ChatTemplate, ConversationError

PROMPT = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
TURNS = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<e>\n{% endfor %}" + PROMPT
TRIMMED = TURNS.replace("m.content", "m.content | trim")
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content.strip() }} </s>"
    "{% else %}[Q] {{ m.content }} [/Q]{% endif %}{% endfor %}"
)
# Only the last reply keeps its reasoning, or else gets an empty block.
REASONING = TURNS.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' and loop.last and '</think>' not in m.content %}<think></think>{% endif %}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}",
)
MOVING_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'assistant' %}{{ m.content }}</s>{% else %}"
    "[Q]{{ messages[0].content + ': ' if loop.last }}{{ m.content }}[/Q]{% endif %}{% endfor %}"
)
TOOLS = "{{ tools | tojson }}" + TURNS.replace(
    "<e>", "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<e>"
)


def create_messages(*contents, system=None):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def find_replies(source, messages, **columns):
    text, spans = render_replies(ChatTemplate(source=source), parse_conversation({"messages": messages, **columns}))
    return [text[start:stop] for start, stop in spans]


@pytest.mark.parametrize("source", [TURNS, TRIMMED, BRACKETS, TURNS.replace("m.content", "m.content ~ m.content[-1]")])
def test_spans_are_those_of_the_prefixes(source):
    rng, template = random.Random(0), ChatTemplate(source=source)
    words = ["a", " ", "\n", "<e>", "<s>assistant\n", "é", "[/Q]", "<"]
    for _ in range(30):
        contents = ["".join(rng.sample([*rng.choices(words, k=3), "b"], 4)) for _ in range(rng.randint(2, 7))]
        messages = create_messages(*contents, system=rng.choice([None, "s"]))
        expected_spans = [
            (len(template.render(messages[:index], True)), len(template.render(messages[: index + 1])))
            for index, message in enumerate(messages)
            if message["role"] == "assistant"
        ]
        assert render_replies(template, parse_conversation({"messages": messages})) == (
            template.render(messages),
            expected_spans,
        )


def test_prefetched_renderings_suffice_and_give_the_same_spans(monkeypatch):
    template = ChatTemplate(source=TURNS)
    rows = [create_messages(*"abcdef"[:count], system=system) for count in (2, 6) for system in (None, "s")]
    conversations = [parse_conversation({"messages": messages}) for messages in rows]
    expected = [render_replies(template, conversation) for conversation in conversations]
    pairs = zip(conversations, prefetch_renderings(template, conversations), strict=True)
    monkeypatch.delattr(ChatTemplate, "render")
    assert [render_replies(template, *pair) for pair in pairs] == expected


def test_rendering_count_does_not_grow_with_the_turns(monkeypatch):
    calls, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *args: calls.append(args) or render(*args))
    assert find_replies(TURNS, create_messages(*"qa" * 100)) == ["a<e>\n"] * 100
    assert len(calls) == 4


def test_last_reply_is_rendered_unlike_the_earlier_ones():
    messages = create_messages("q", "<b>a", "r", "b")
    assert find_replies(REASONING, messages) == ["<b>a<e>\n", "<think></think>b<e>\n"]
    opened = REASONING.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    assert find_replies(opened, messages) == ["<b>a<e>\n", "</think>b<e>\n"]
    other_end = TURNS.replace("<e>", "{{ '<end>' if loop.last and m.role == 'assistant' else '<e>' }}")
    assert find_replies(other_end, messages) == ["<b>a<e>", "b<end>\n"]


def test_dropped_reasoning_is_an_error_unless_it_is_context():
    messages = create_messages("q", "<think>why</think>a", "r", "<think>so</think>b")
    with pytest.raises(ConversationError, match="drops part of the content of message 2"):
        find_replies(REASONING, messages)
    messages[1]["weight"] = 0
    assert find_replies(REASONING, messages) == ["<think>so</think>b<e>\n"]


@pytest.mark.parametrize("contents", ["qarb", "qarbz"])
def test_system_prompt_is_where_generation_puts_it(contents):
    conversation = parse_conversation({"messages": create_messages(*contents, system="S")})
    text, spans = render_replies(ChatTemplate(source=MOVING_SYSTEM), conversation)
    assert text[: spans[-1][1]] == "[Q]q[/Q]a</s>[Q]S: r[/Q]b</s>"
    assert [text[start:stop] for start, stop in spans] == ["a</s>", "b</s>"]


def test_tool_calls_are_learned_and_their_results_are_not():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [*create_messages("q", None), {"role": "tool", "tool_call_id": "1", "content": "2"}]
    messages += create_messages("", "a")[1:]
    messages[1]["tool_calls"] = [call]
    replies = find_replies(TOOLS, messages, tools=[{"name": "f"}])
    assert replies == ['{"name": "f", "arguments": {"x": 1}}<e>\n', "a<e>\n"]
    with pytest.raises(ConversationError, match="drops the tool_calls of message 2"):
        find_replies(TURNS, messages)


def test_content_that_the_template_ignores_is_an_error():
    messages = create_messages("q", "a", system="a")
    without_system = TURNS.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(ConversationError, match=r"content of message 1 \(role system\)"):
        find_replies(without_system, messages)
    with pytest.raises(ConversationError, match="content of message 1"):
        render_prompt(ChatTemplate(source=without_system), parse_conversation({"messages": messages[:2]}))
    with pytest.raises(ConversationError, match="ignores 'tools'"):
        find_replies(TURNS, messages, tools=[{"name": "f"}])
    with pytest.raises(ConversationError, match="ignores 'name'"):
        find_replies(TURNS, [messages[1] | {"name": "Ann"}, messages[2]])
    with pytest.raises(ConversationError, match="drops the reasoning_content"):
        find_replies(TURNS, [messages[1], messages[2] | {"reasoning": "why"}])
