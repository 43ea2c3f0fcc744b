"""The quick way through JSON Lines gives what the reader of single rows gives, or gives up."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kiln import CHARS

from tokenkiln import KilnError
from tokenkiln.rows import json_blocks
from tokenkiln.rows.reader import read_rows

NUMBERS = st.sampled_from(["1.10", "-0", "-0.0", "1e999", "1E2", str(10**30), "NaN", "-Infinity", "null", "true", "7"])
TEXTS = st.builds(json.dumps, st.text(max_size=6) | st.just("a -0, \ud800"), ensure_ascii=st.just(True))
VALUES = st.recursive(
    NUMBERS | TEXTS | st.text(max_size=6).map(lambda text: json.dumps(text, ensure_ascii=False)),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]") | inner.map('{{"k": {}}}'.format)
    ),
    max_leaves=4,
)
ODD = ["", "  ", '\ufeff{"text": 1}', "[]", "3", "{", '{"body": 1}', '{"text": 1} {"text": 2}']
DEEP = [f'{{"text": {"[" * depth}{"]" * depth}}}' for depth in (63, 64)]
LINES = st.lists(VALUES.map('{{"Text": {}}}'.format) | st.sampled_from(ODD + DEEP), min_size=1, max_size=5)


def test_blocks_equal_single_rows(kiln, monkeypatch):
    monkeypatch.setattr(json_blocks, "_BLOCK_BYTES", 40)
    resolved = kiln.run(CHARS | {"sources": {"s": kiln.source([{"text": "a"}], "text")}}, "")
    plan, taken = resolved.plans["download", "s"].rows, []
    monkeypatch.setattr(type(resolved.site), "locate", lambda *_: kiln.root)

    @settings(max_examples=300)
    @given(LINES, st.sampled_from(["\n", "\r\n", "\r"]))
    def check(lines, end):
        kiln.write("rows.jsonl", end.join(lines))
        try:
            expected = [read.json + b"\n" for read in read_rows(plan, resolved.site, True)]
        except KilnError:
            with pytest.raises(json_blocks.Unusual):
                list(json_blocks.read_blocks(plan, resolved.site))
            return
        blocks = list(json_blocks.read_blocks(plan, resolved.site))
        assert (sum(count for _, count, _ in blocks), b"".join(data for *_, data in blocks)) == (
            len(expected),
            b"".join(expected),
        )
        taken.append(lines)

    check()
    assert len(taken) > 50
