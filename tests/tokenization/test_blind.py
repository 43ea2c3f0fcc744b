"""Only a template that cannot depend on its texts may skip Jinja."""

import pytest
from support.kiln import chat

from tokenkiln.config.schema import Template
from tokenkiln.tokenization.chat.blind import Proof, prove_blind
from tokenkiln.tokenization.chat.template import ChatTemplate, Context


def proof(body):
    template = ChatTemplate(Template(jinja=f"{{% for m in messages %}}{body}{{% endfor %}}"), {}, {})
    messages = chat("604827159300000", "604827159300001")
    return prove_blind(template, messages, template.render(messages, Context()))


@pytest.mark.parametrize(
    ("body", "trims"),
    [
        ("{{ '<' + m.role + '>' + m['content'] + '.' }}", False),
        ("{% if m.content is string and m.content %}{% set c = m.content %}{{ c }}{% endif %}", False),
        ("{{ m.content | default('none') }}{{ m.role | trim }}", False),
        ("{{ ('<' + m.content + ' ') | trim }}", True),
    ],
)
def test_a_template_that_only_copies_is_blind(body, trims):
    assert proof(body) == Proof(trims)


LOOKS = [
    "'x' in m.content",
    "m.content in 'abc'",
    "m.content in ['abc']",
    "m.content == 'x'",
    "[m.content] == [messages[0].content]",
    "m.content[0] == 'x'",
    "m.content.startswith('x')",
    "m.content | length > 99",
    "m.content | int == 7",
    "m.content | float == 7",
    "{'x': 1}[m.content]",
    "m.content is string and 'x' in m.content",
    "m.content is iterable and false",
    "m.content is sequence and false",
    "'x' in (m.content ~ '')",
    "'x' in m.content | trim",
    "'x' in m | string",
    "'x' in m | tojson",
    "'x' in [m.content] | join",
    "'x' in '%s' % m.content",
    "'x' in '{}'.format(m.content)",
]


@pytest.mark.parametrize(
    "body",
    [
        *(f"{{% if {test} %}}!{{% endif %}}{{{{ m.content }}}}" for test in LOOKS),
        "{{ m.content | upper }}",
        "{{ m.content | trim('x') }}",
        "{{ ('' | safe) + m.content }}",
        "{% autoescape true %}{{ m.content }}{% endautoescape %}",
        "{% filter lower %}{{ m.content }}{% endfilter %}",
        "{% set c %}{{ m.content }}{% endset %}{{ c | lower }}",
        "{% macro f(c) %}{{ c }}{% endmacro %}{{ f(m.content) | lower }}",
        "{% for c in [0] recursive %}{{ c if c else loop([m.content]) | lower }}{% endfor %}",
    ],
)
def test_any_look_at_a_text_ends_the_proof(body):
    assert proof(body) is None
