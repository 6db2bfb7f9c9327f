"""The compiled template means what it means in Jinja's sandbox, is as safe, and ends."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from varprep.errors import RecordError, VarprepError

SNIPPETS = [
    "{% for x in 'abc' %}{{ loop.index }}{{ loop.index0 }}{{ loop.first }}{{ loop.last }}{{ loop.length }}"
    "{{ loop.revindex }}{{ loop.revindex0 }}{% endfor %}",
    "{% for x in 'ab' %}{% for y in range(loop.index) if loop.last %}{{ loop.index }}{% else %}{{ loop.length }}"
    "{% endfor %}{{ loop.first }}{% endfor %}",
    "{% for x in 'ab' %}{{ loop.index }}{% for y in 'cd' %}{{ loop.cycle(1, 2) }}{% endfor %}{% endfor %}",
    "{% for x in 'ab' %}{% set outer = loop %}{% for y in 'c' %}{{ outer.index }}{{ loop.index }}"
    "{% endfor %}{% endfor %}",
    "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{{ loop.depth }}{% endfor %}",
    "{% for k, v in d.items() %}{{ loop.index }}{{ k }}{{ v }}"
    "{% if loop.index == 2 %}{% break %}{% endif %}{% endfor %}",
    "{% for x in nothing %}a{% else %}b{% endfor %}",
    "{% set x = 1 %}{% for y in 'ab' %}{{ x }}{% set x = x + 1 %}{{ x }}{% endfor %}{{ x }}",
    "{{ d.a }}{{ d['a'] }}{{ d.no }}{{ d.no is defined }}{{ d.null }}{{ d['items'] }}{{ d.items is callable }}",
    "{{ d._x }}{{ d['_x'] }}{{ d.get('no', 3) }}{{ d.keys()|list }}{{ d.no|default('z') }}{{ d['{}'] }}{{ 'a'.a }}",
    "{% set ns = namespace({'a': 1}, items=2) %}{% set ns.a, ns.b = 3, 4 %}"
    "{{ ns.a }}{{ ns['b'] }}{{ ns.items }}{{ ns }}",
    "{% set ns = namespace() %}{% set ns.t|upper|trim %} a {% endset %}{{ ns.t }}{{ ns.no is undefined }}",
    "{% macro m(a, b=2) %}{{ a }}{{ b }}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1) }}{{ m(*[1, 2, 3], c=4) }}",
    "{{ '<' + '>'|safe }}{{ '<' ~ ('>'|safe) }}{{ ('<a>'|e).upper() }}{{ none }}{{ 1.5 }}{{ 'x' if false }}",
    "{{ 2 ** 5 }}{{ 7 % 4 }}{{ '%s-%d' % ('a', 1) }}{{ 'ab' * 2 }}{{ 2 * [0] }}{{ 1.5 * 2 }}{{ '{}!'.format(1) }}",
    "{{ d|tojson }}{{ d|tojson(indent=1, sort_keys=true) }}{{ 'a\nb'|indent(width=2) }}{{ '%s'|format(1) }}",
    "{{ messages|map(attribute='role')|join(',') }}{{ 'a b'.split(sep=' ') }}{{ ' a '.strip().startswith('a') }}",
    "{% set budget = 1 %}{% set it = 2 %}{% set len = 3 %}"
    "{% with call = 4 %}{{ budget + it + len + call }}{% endwith %}",
    "  {% if true %}\r\n  a\r\n  {%+ endif %}\n{# c #}{% raw %}{{ {} }}{% endraw %}",
]


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_the_text_is_jinjas(load, stock_jinja, chatml, chat, snippet):
    values = {"d": {"a": "é<", "items": 1, "null": None, "_x": 2, "{}": 3}}
    messages = chat("q", "a")
    text = stock_jinja(snippet + chatml).render(messages=messages, **values)
    assert load(snippet + chatml, **values).render(messages).text == text


@pytest.mark.parametrize(
    "expression",
    [
        "messages.append(1)",
        "messages[0].update(role='x')",
        "messages[0]['pop']('role')",
        "messages[0].__class__.__name__",
        "namespace().__dict__.items()",
        "namespace(_a=1)",
        "strftime_now.__globals__.items()",
        "dict.mro()",
        "'{0.__class__.__name__}'.format(messages)",
    ],
)
def test_a_template_can_neither_change_the_chat_nor_reach_python(load, chatml, expression):
    with pytest.raises(VarprepError, match=r"unsafe|can't hold|no attribute"):
        load("{{ " + expression + " }}" + chatml)


ENDLESS = {
    "nested loops": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "branching": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "recursive loop": "{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}",
    "doubling text": "{% set ns = namespace(s='a') %}{% for a in range(99) %}{% set ns.s = ns.s ~ ns.s %}{% endfor %}",
    "doubling list": "{% set ns = namespace(s=[1]) %}{% for a in range(99) %}{% set ns.s = ns.s + ns.s %}{% endfor %}",
    **{
        f"nesting {value} {use}": "{% set ns = namespace(s=1) %}{% for a in range(60) %}"
        f"{{% set ns.s = {value} %}}{{% endfor %}}{{{{ ns.s{use} }}}}"
        for value, use in [
            ("[ns.s, ns.s]", ""),
            ("(ns.s, ns.s)", "|tojson"),
            ("{'a': ns.s, 'b': ns.s}", " ~ ''"),
            ("dict(a=ns.s, b=ns.s)", "|string"),
            ("namespace(a=ns.s, b=ns.s)", ""),
        ]
    },
    "squaring": "{% set ns = namespace(n=9) %}{% for a in range(99) %}{% set ns.n = ns.n * ns.n %}{% endfor %}",
    "output": "{% set s = 'a' * 99999 %}{% for a in range(99999) %}{{ s }}{% endfor %}",
    "repeat": "{{ 'a' * 10 ** 12 }}",
    "power": "{{ 9 ** (9 ** 9) }}",
    "padding": "{{ 'a'|center(10 ** 12) }}",
    "format": "{{ '%999999999999d' % 1 }}",
}


@pytest.mark.parametrize("name", ENDLESS)
def test_a_template_that_renders_without_end_is_refused_when_it_loads(load, chatml, name):
    with pytest.raises(VarprepError, match=r"^model: the chat template renders without end"):
        load(ENDLESS[name] + chatml)


def test_an_endless_render_fails_only_its_own_record_even_in_a_thread(load, chatml, chat):
    template = load("{% if messages[0].content == 'go' %}" + ENDLESS["nested loops"] + "{% endif %}" + chatml)
    with ThreadPoolExecutor(2) as pool:
        endless, fine = (pool.submit(template.render, chat(question, "a")) for question in ("go", "stay"))
    assert isinstance(endless.exception(), RecordError)
    assert endless.exception().reason == "endless template"
    assert len(fine.result().spans) == 1


def test_a_long_chat_may_be_scanned_once_for_each_message(load, chatml, chat):
    template = load("{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}" + chatml)
    assert len(template.render(chat(*"qa" * 500)).spans) == 500
