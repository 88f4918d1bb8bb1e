"""The report in a real browser."""

import json
import re

import pytest

from hybridrl.trainer.main_report import main
from tests.reports import HOSTILE, write_hostile_run, write_run
from tests.suites.trackers.browser import CHROMIUM, browser


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium, on PATH or named in CHROMIUM")
def test_the_page_works_and_runs_nothing_that_a_run_wrote(tmp_path):
    runs = write_hostile_run(tmp_path), write_run(tmp_path / "plain", critic__score__mean=lambda t: 0.25)
    main([*map(str, runs), "-o", str(page := tmp_path / "report.html")])
    # The page's policy is a second defence, which must not hide a fault of the first.
    (unguarded := tmp_path / "unguarded.html").write_text(re.sub("<meta http-equiv.*", "", page.read_text(), count=1))
    with browser(tmp_path / "profile") as tab:

        def texts(selector):
            found = f"[...document.querySelectorAll({json.dumps(selector)})]"
            return tab.run(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent)")

        def enter(selector, value, event="input"):
            tab.run(f"e = document.querySelector('{selector}'); e.value = '{value}'")
            tab.run(f"e.dispatchEvent(new Event('{event}'))")

        def hover():
            tab.run("e = document.querySelector('.plot'); e.scrollIntoView({block: 'center'})")
            box = tab.run("e.getBoundingClientRect().toJSON()")
            for inset in (3, 2):
                tab.call("Input.dispatchMouseEvent", type="mouseMoved", x=box["right"] - inset, y=box["top"] + 50)
            return texts("#tip b")

        for file in (page, unguarded):
            tab.open(file)
            shown = HOSTILE.replace("\u202e", r"\u{202e}").replace("\x00", r"\u{0}")
            assert texts("#group .text") == [shown, shown, f"{shown}!tool", f"{shown}!tool"]
            assert (
                texts("#group .up") == texts("#group .down") == [f"{shown}!"]
                and texts("#group .masked") == ["tool"] * 2
            )
            enter("#group-kind", "flat", "change")
            assert texts("#group .still") == ["flat!"] * 2 and len(texts("#group-list button")) == 1
            enter("#group-kind", "", "change")
            enter("#group-step", 0)
            assert texts("#group .text")[0] == "plain"
            enter("#group-search", "ONERROR")
            assert texts("#group .text")[0] == shown

            assert hover() == ["1", "0.25"]
            tab.run("document.querySelector('#runs input').click()")
            assert hover() == ["0.25"]
            tab.run("document.querySelector('#metrics details').open = true")
            enter("#metrics .filter", "entropy")
            assert texts("#metrics figcaption b") == ["actor/sampled_entropy"]

            assert tab.run("[window.hit ?? null, document.images.length]") == [None, 0]
            assert [event["request"]["url"] for event in tab.seen("Network.requestWillBeSent")] == [file.as_uri()]
            assert not tab.seen("Runtime.exceptionThrown") and not tab.seen("Log.entryAdded")
