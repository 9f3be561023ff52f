from datetime import date

import pytest

from leafsolve.base.errors import InputError
from leafsolve.data.sequences.chat_template import ChatTemplate, ConversationError, RenderRequest

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]


def render_source(source, **options):
    return ChatTemplate(source=source, **options).render(MESSAGES)


def test_environment_is_that_of_transformers():
    source = (
        "{{ bos_token }}\n  {% for message in messages %}\n{% generation %}{{ message | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ tools is none }} {{ strftime_now('%d %b %Y') }}"
    )
    text = render_source(source, special_tokens={"bos_token": "<s>"}, date="2020-02-03")
    assert text == '<s>\n{"role": "user", "content": "<é>"}True 03 Feb 2020'
    assert int(render_source("{{ strftime_now('%Y') }}")) >= date.today().year - 1


def test_batch_that_exceeds_the_pipes_keeps_each_result_at_its_index():
    template = ChatTemplate(source="{{ raise_exception('empty') if not text }}{{ text }}")
    values = ["a\n\n" * 100_000, "", {1}, "b" * 100_000]
    results = template.render_batch([RenderRequest(MESSAGES, False, {"text": value}) for value in values])
    assert results[::3] == values[::3]
    assert "rejects it (roles user, assistant): empty" in str(results[1])
    assert "only JSON values" in str(results[2])


def test_tools_select_their_own_template():
    template = ChatTemplate(source="default", tool_source="{{ tools[0] }}")
    assert [template.render(MESSAGES), template.render(MESSAGES, tools=["tool"])] == ["default", "tool"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_invalid_operation_is_rejected(source, message):
    with pytest.raises(ConversationError, match=message):
        render_source(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% if %}", "syntax error in line 2"),
        ("{{ 'a' * 10**15 }}", "memory limit"),
        ("{{ 'a' * 10**7 }}", "renders 10,000,000 characters"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "time limit"),
    ],
)
def test_unusable_template_is_an_error_and_the_next_one_renders(source, message):
    with pytest.raises(InputError, match=message):
        render_source(source)
    assert render_source("{{ messages | length }}") == "2"
