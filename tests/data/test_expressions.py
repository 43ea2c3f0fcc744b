"""No expression or template of a user's runs away, and none turns a Python object into text."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2.sandbox import ImmutableSandboxedEnvironment
from support.kiln import CHARS, pairs

from tokenkiln import KilnError
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.template import ChatTemplate, RenderContext, compile_template
from tokenkiln.core import limits
from tokenkiln.core.errors import DroppedRow
from tokenkiln.data.filters import FilterConfig, RowFilter
from tokenkiln.data.row_template import RowTemplate

ROW = {"prompt": "Say it", "tags": ["a", "b"], "meta": {"items": 3, "lang": "en"}, "nothing": None, "ok": True}
LOOPS = "{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}" + "{% endfor %}" * 3


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.1)


def in_a_task(source):
    return RowTemplate("tasks.k.prompt", source, {})(ROW, "file")


def in_a_chat(source):
    template = ChatTemplate(TemplateConfig(jinja=source), {}, {})
    return template.render([], RenderContext(variables=ROW))


def passes(where, row=ROW):
    return RowFilter("sources.s", FilterConfig(where=where)).left_out(row, 1) is None


HUGE = [
    "9**(9**9)",
    "(prompt | length) ** 99999999999",
    "'a' * 10**10",
    "10**10 * [0]",
    "['a' * 10**7] * 10**4",
    "'a' | center(99999999999)",
    "prompt.ljust(10**10)",
    "'%99999999999d' % 1",
    "'%*d' % (10**10, 1)",
    "'%.9999999999f' | format(1.0)",
    "'{:>{}}'.format(1, 10**10)",
    "('a' * 10**6) | replace('a', 'b' * 10**6)",
    "('a' * 10**6).replace('', 'b' * 10**6)",
    "('a' * 10**4) | join('b' * 10**6)",
    "('a' * 10**6).join('b' * 10**4)",
    "('\\n' * 10**6) | indent(10**6, blank=true)",
    "[1] | batch(10**10, 0) | list",
    "[1] | slice(10**10) | list",
    "1 | round(-10**10)",
    "[[1]] | tojson(indent=10**10)",
]


@pytest.mark.parametrize("expression", HUGE)
def test_no_step_builds_a_huge_value(expression):
    with pytest.raises(KilnError, match=r"^sources.s.where.*it builds a"):
        passes(expression)
    for source in (f"{{{{ {expression} }}}}", f"So {{{{ {expression} }}}}."):
        with pytest.raises(KilnError, match=r"^tasks.k.prompt: it builds a"):
            in_a_task(source)
    with pytest.raises(KilnError, match=r"^template: it builds a"):
        in_a_chat(f"{{{{ {expression} }}}}")


@pytest.mark.parametrize(
    "source",
    [
        LOOPS,
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{% macro f(text) %}{{ f(text + text) }}{% endmacro %}{{ f('a') }}",
        "{% set s = namespace(x='ab') %}{% for i in range(99) %}{% set s.x = s.x ~ s.x %}{% endfor %}",
        "{% set s = namespace(x=[0]) %}{% for i in range(99) %}{% set s.x = [s.x, s.x] %}{% endfor %}{{ s.x }}",
        "{% set text = 'a' * 10**7 %}{% for i in range(9999) %}{{ text }}{% endfor %}",
    ],
)
def test_many_small_steps_are_stopped(source):
    with pytest.raises(KilnError, match=r"^tasks.k.prompt: it (takes|builds)"):
        in_a_task(source)
    with pytest.raises(KilnError, match=r"^template: it (takes|builds)"):
        in_a_chat(source)


def test_memory_that_grows_step_by_step_is_stopped(monkeypatch):
    peaks = iter(range(0, 2**40, 2**29))
    monkeypatch.setattr(limits, "MAX_SECONDS", 60)
    monkeypatch.setattr(limits, "_peak_bytes", lambda: next(peaks))
    with pytest.raises(KilnError, match="too much memory"):
        in_a_task(LOOPS)


def test_a_regular_expression_is_stopped_but_not_waiting_or_many_quick_calls():
    with pytest.raises(KilnError, match=r"^extract '\(a\+\)\+\$': it takes more than"):
        limits.find_matches("extract", "(a+)+$", "a" * 60 + "!")
    limits.within_limits("key", time.sleep, 0.2)
    until = time.process_time() + 0.3
    while time.process_time() < until:
        limits.within_limits("key", sum, range(10_000))


def test_the_stages_name_the_key(kiln):
    source = kiln.source(pairs(2))
    with pytest.raises(KilnError, match=r"sources.s.where"):
        kiln.format(source | {"where": "9**(9**9)"})
    with pytest.raises(KilnError, match=r"template: it takes more than"):
        kiln.format(source, template={"jinja": LOOPS})
    with pytest.raises(KilnError, match=r"`upper` is a method, so write `upper\(\)`"):
        kiln.format(source, template={"jinja": "{% for m in messages %}{{ m.content.upper }}{% endfor %}"})
    with pytest.raises(KilnError, match=r"`upper` is a method, so write `upper\(\)`"):
        kiln.format(source | {"where": "prompt.upper == 'A'"})
    for key in ("prompt", "system", "description", "answer", "family"):
        task = {"path": source["path"], key: "{{ prompt.upper }}" if key != "system" else LOOPS}
        with pytest.raises(KilnError, match=rf"tasks.k.{key}: (it takes|`upper` is a method)"):
            kiln.run(CHARS | {"tasks": {"k": task}}, "task")


@pytest.mark.parametrize(
    "expression",
    [
        "prompt.upper",
        "prompt['upper']",
        "prompt | attr('upper')",
        "'Q: ' ~ prompt.upper",
        "[prompt.upper]",
        "{'a': prompt.upper}",
        "prompt.upper | string",
        "prompt.upper | trim",
        "'%s' % prompt.upper",
        "'%s' | format(prompt.upper)",
        "'{}'.format(prompt.upper)",
        "'{0.upper!r}'.format(prompt)",
        "'a' | replace('a', prompt.upper)",
        "tags | join(attribute='upper')",
        "tags | map(attribute='upper') | map('string') | join",
    ],
)
def test_a_method_never_becomes_text(expression):
    for source in (f"{{{{ {expression} }}}}", f"So {{{{ {expression} }}}}."):
        with pytest.raises(KilnError, match=r"tasks.k.prompt: `upper` is a method, so write `upper\(\)`"):
            in_a_task(source)
    with pytest.raises(DroppedRow, match="`upper` is a method"):
        in_a_chat(f"{{{{ {expression} }}}}")


@pytest.mark.parametrize(
    "source",
    [
        "So {{ meta.keys() }}",
        "So {{ range(3) }}",
        "{{ range }}",
        "{{ namespace(a=1) }}",
        "{{ prompt.encode() }}",
        "{{ [meta.absent] }}",
        "{{ meta.values }}",
        "{% for tag in tags %}{{ loop }}{% endfor %}",
        "{% macro f() %}{% endmacro %}{{ f }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    ],
)
def test_nor_does_any_other_object(source):
    with pytest.raises(KilnError, match=r"tasks.k.prompt"):
        in_a_task(source)
    with pytest.raises(DroppedRow):
        in_a_chat(source)


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("{{ meta.items }}", 3),
        ("{% for key, value in meta.items() %}{{ key }}={{ value }} {% endfor %}", "items=3 lang=en "),
        ("{{ meta.values() }}", [3, "en"]),
        ("{{ tags | map('upper') }}", ["A", "B"]),
        ("{{ (prompt, 1) }}", ["Say it", 1]),
        ("{{ prompt.lower().split(' ')[0] ~ nothing ~ ok }}{{ nothing | trim }}{{ [nothing, 1] | join }}", "saytrue1"),
    ],
)
def test_a_tasks_template_reads_what_is_meant(source, value):
    assert in_a_task(source) == value


def test_where_takes_no_object_for_true():
    assert [passes(f"tags | select('eq', '{tag}')") for tag in "ac"] == [True, False]
    assert [passes("meta.items", {"meta": meta}) for meta in ({"items": 1}, {}, "{}")] == [True, False, False]


TEXTS = st.recursive(
    st.sampled_from(
        ["prompt", "'a b'", "tags[0]", "meta.lang", "tags | string", "tags | join(', ')", "absent | string"]
    ),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                *("({} ~ {})", "({} + {})", "({} ~ 1.5 ~ nothing)", "({} * 2)", "('%s %3d' % ({}, 7 % 4))"),
                *("'{{:>9}}{{b}}'.format({}, b={})", "({} | replace('a', {}))", "({}).replace('a', {})"),
                *("({} | trim)", "({} | center(9))", "({} | indent(2, true))", "({}).join([{}, 'x'])"),
                *("([{}, 2 ** 3] | join({}))", "({}).split(sep=' ')[0]", "({} | truncate(9))"),
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=5,
)


@given(TEXTS)
def test_an_ordinary_chat_template_renders_as_in_jinja(expression):
    source = f"{{% for i in [1] %}}{{% set x = {expression} %}}{{{{ x }}}}{{% endfor %}}"
    assert compile_template(source).render(ROW) == ImmutableSandboxedEnvironment().from_string(source).render(ROW)
