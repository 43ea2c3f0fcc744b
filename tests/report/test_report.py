import re
from html.parser import HTMLParser

from support.kiln import CHARS, pairs, tree

HOSTILE = '<script>alert(1)</script>"=SUM(A1) {{ 7*7 }}'
PRIVATE = "Which zebra quartz vault opens under the ninth violet moon?"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_is_offline_inert_and_keeps_private_text_out(kiln, tiny):
    rows = [
        {"prompt": PRIVATE, "answer": "~^~^"},
        {"prompt": HOSTILE, "answer": HOSTILE},
        {"prompt": "q", "answer": ""},
        *pairs(9),
    ]
    tasks = {
        "open": {
            "path": kiln.write("open.jsonl", [{"prompt": "p", "answer": "a", "family": HOSTILE}]),
            "max_new_tokens": 1,
        },
        "shut": {
            "path": kiln.write("shut.jsonl", [{"prompt": PRIVATE, "answer": "a"}]),
            "max_new_tokens": 1,
            "private": True,
        },
    }
    models = {"m": {"path": tiny}, "n": {"path": tiny}}
    params = CHARS | {
        "sources": {"s": kiln.source(rows)},
        "teachers": {"t": {"path": tiny}},
        "tasks": tasks,
        "models": models,
    }
    kiln.run(params)
    kiln.run(params, "report")
    first = tree(kiln.data / "report")
    page = Page(first["index.html"].decode())

    assert not {"script", "link", "img", "iframe"} & {tag for tag, _ in page.tags}
    assert all(
        value.startswith("#")
        for _, attributes in page.tags
        for name, value in attributes.items()
        if name.endswith(("href", "src"))
    )
    assert HOSTILE * 2 in page.text
    assert "zebra" not in page.text
    for expected in (
        "s, row 1, quotes item 1 of task shut",
        "empty answer",
        "What t finds least likely",
        "n less m",
        "with a fill of",
    ):
        assert expected in page.text
    assert sum(tag == "svg" for tag, _ in page.tags) == 3
    tip = next(attributes["data-tip"] for _, attributes in page.tags if "data-tip" in attributes)
    assert tip.splitlines()[1].endswith(repr(kiln.ws.decode(kiln.ws.teacher("t", "s")[1].ids[0][:1])))
    assert not any(
        re.search(rb"(^|,)[=+@]", content, re.MULTILINE) for name, content in first.items() if name.endswith(".csv")
    )
    assert kiln.json("report/metrics.json")["dropped"] == 2
    kiln.run(params, "report")
    assert tree(kiln.data / "report") == first


def test_an_empty_workspace_has_a_report_too(kiln):
    kiln.run(CHARS, "tokenizer pack report")
    assert kiln.json("report/metrics.json")["tokens"] == 0
