"""The report in a real Chromium, which must be on PATH."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.kiln import CHARS, Kiln, pairs

from tokenkiln.pipeline.registry import STAGES

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SHOWN_TIP = "getComputedStyle(document.activeElement, '::after').content"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")]


@pytest.fixture(scope="module")
def address(tmp_path_factory, tiny):
    kiln = Kiln.create(tmp_path_factory.mktemp("report"))
    rows = [
        [*pairs(2, 2 * i), {"prompt": "q", "answer": ""}, {"prompt": f"n{i}", "answer": "a", "notes": "x"}]
        for i in range(50)
    ]
    params = CHARS | {
        "sources": {f"part_{i}": kiln.source(own, name=f"{i}.jsonl") for i, own in enumerate(rows)},
        "teachers": {"t": {"path": tiny, "sources": ["part_0"]}},
        "tasks": {"k": {"path": kiln.write("k.jsonl", [{"prompt": "<b>Which?</b>", "answer": "never"}])}},
        "models": {"m": {"path": tiny}},
        "pack": {"val_fraction": 0},
    }
    resolved = kiln.run(params)
    STAGES["report"].run(resolved.plans["report", ""], resolved.ctx)
    return (kiln.data / "report/index.html").as_uri()


def test_the_page_with_a_keyboard_and_on_a_phone(address):
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE) as browser:
        requests = []
        page = browser.new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        read_with_a_keyboard(page)
        assert requests == [address]
        phone = browser.new_page(offline=True, viewport={"width": 375, "height": 667}, has_touch=True, is_mobile=True)
        phone.goto(address)
        read_by_touch(phone)


def read_with_a_keyboard(page):
    assert page.locator("h2").all_inner_texts() == page.locator("nav a").all_inner_texts()
    assert page.locator("h2").first.inner_text() == "Needs attention"
    assert page.locator("#attention tr").count() == 3  # a line for each reason, and not for each of 50 sources
    expect(page.locator("#attention")).to_contain_text("and 45 more")
    assert not {"held out", "other metrics", "warnings"} & set(page.locator("th").all_inner_texts())

    page.get_by_text("m on k: 1 wrong answer").press("Enter")
    expect(page.get_by_text("<b>Which?</b>")).to_be_visible()
    page.locator("#sources summary").first.focus()
    for _ in range(2):
        page.keyboard.press("Tab")
    assert "%" in page.evaluate(SHOWN_TIP)

    page.locator("#mix").get_by_role("link", name="part_37").click()
    expect(page.get_by_text("part_37, row 1")).to_be_in_viewport()
    expect(page.locator("#sources summary").nth(37)).to_be_in_viewport()


def read_by_touch(page):
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.locator("#sources [data-tip]").nth(2).tap()
    assert "%" in page.evaluate(SHOWN_TIP)
    page.locator("#sources summary").nth(9).tap()
    expect(page.get_by_text("part_9, row 1")).to_be_visible()
    expect(page.locator("#sources summary").nth(9)).to_be_in_viewport()
