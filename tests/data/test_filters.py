"""`where` and `sample` choose the same rows from any kind of file."""

import csv
import io
import json

import pytest
from support.kiln import pairs

from tokenkiln import KilnError

ROWS = [
    {"prompt": "a", "answer": "1.50", "Star Rating": 10, "ok": True, "lang": "en"},
    {"prompt": "b", "answer": "007", "Star Rating": 4.0, "ok": False, "lang": "de"},
    {"prompt": "c", "answer": "a long one", "Star Rating": 3.5, "ok": True, "lang": "en"},
    {"prompt": "d", "answer": "x", "Star Rating": None, "ok": None, "lang": None},
]


def as_csv(rows):
    out = io.StringIO()
    writer = csv.DictWriter(out, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def files(kiln, rows, **options):
    yield kiln.source(rows, **options)
    yield kiln.source(as_csv(rows), name="rows.csv", **options)
    yield kiln.source(json.dumps(rows), name="rows.json", **options)


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("star_rating >= 4", "ab"),
        ("4 > star_rating", "c"),
        ("star_rating == 4 or star_rating is none", "bd"),
        ("star_rating in [4, 10]", "ab"),
        ("star_rating * 2 == 7", "c"),
        ("{{ ok }}", "ac"),
        ("ok == false", "b"),
        ("not ok", "bd"),
        ("lang == 'en' and answer | length > 4", "c"),
        ("lang in ('de', 'fr')", "b"),
        ("answer == '007'", "b"),
        ("answer is number and answer > 1", "ab"),
        ("star_rating | int == 3", "c"),
    ],
)
def test_where(kiln, where, kept):
    for source in files(kiln, ROWS, where=where):
        examples = kiln.format(source)
        assert kiln.texts() == [f"{r['prompt']}{r['answer']}<|endoftext|>" for r in ROWS if r["prompt"] in kept]
        assert examples.manifest.dropped == {"left out by where": 4 - len(kept)}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("star_ratng > 1", "star_ratng"),
        ("lang > 3", 'row 1: "en" is not a number'),
        ("star_rating >", "not a Jinja expression"),
        ("star_rating > 99", "no row is left"),
        ("prompt.__class__.__mro__", "sources.s"),
        ("meta.lnag != 'de'", 'no row has a key "lnag"'),
        ("meta['lnag'] != 'de'", 'no row has a key "lnag"'),
        ("[meta] | rejectattr('lnag') | list", 'no row has a key "lnag"'),
        ("prompt.isupper", "needs its brackets"),
        ("len(prompt) > 3", r"output \| length"),
        ("lang != null", "is not none"),
        ("lang = 'en'", "=="),
    ],
)
def test_mistakes_in_where(kiln, where, message):
    with pytest.raises(KilnError, match=message):
        kiln.format(kiln.source([row | {"meta": {"lang": "en"}} for row in ROWS], where=where))


@pytest.mark.parametrize("where", ["meta.items > 2", "meta['lang'] != 'de'", "meta.lang.startswith('e')", "range > 1"])
@pytest.mark.parametrize("written", [dict, json.dumps])
def test_nested_values_and_names_that_python_uses(kiln, where, written):
    values = [(1, {"lang": "de", "items": 2}), (2, {"lang": "en", "items": 10})]
    rows = [{"prompt": "q", "answer": str(n), "range": n, "meta": written(meta)} for n, meta in values]
    kiln.format(kiln.source(rows, where=where))
    assert kiln.texts() == ["q2<|endoftext|>"]


def test_a_sample_is_the_same_in_any_file_and_grows_without_moving(kiln):
    def chosen(source):
        kiln.format(source)
        return set(kiln.texts())

    first, *others = map(chosen, files(kiln, [row | {"n": i} for i, row in enumerate(pairs(400))], sample=0.25))
    assert (others, 70 < len(first) < 130) == ([first] * 2, True)
    assert first < chosen(kiln.source([{"n": i} | row for i, row in enumerate(pairs(500))][::-1], sample=0.5))
    wider = [row | {"n": i, "ID": -i} for i, row in enumerate(pairs(400))]
    assert chosen(kiln.source(wider, sample=0.25, ignore_columns=["id"])) == first
