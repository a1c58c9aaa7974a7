"""The HTML report, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch

import rngparity

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
MEASURE = """
<script>
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const middle = element => element.getBBox().y + element.getBBox().height / 2;
const width = element => element.getBBox().width;
const drawAt = y => all(".draw").findIndex(draw => Math.abs(middle(draw.querySelector("rect")) - y) < 2);
document.title = JSON.stringify({
  injected: window.injected ?? false,
  fetched: performance.getEntriesByType("resource").length,
  overflows: document.documentElement.scrollWidth > window.innerWidth,
  spills: all("svg g").some(g => width(g.querySelector("text")) > width(g.querySelector("rect"))),
  links: all(".stream").flatMap(stream => all("path", stream).map(
    path => [drawAt(path.getPointAtLength(0).y), stream.querySelector("title").textContent])),
  colours: all(".statuses td[class]").map(cell => getComputedStyle(cell).backgroundColor),
  text: document.body.innerText,
});
</script>
"""


def marked_up(x):
    torch.rand_like(x)  # <img src=x onerror="window.injected = true">
    return x * torch.rand_like(x)


@pytest.fixture(scope="module")
def report():
    executor = rngparity.executor("aot_eager", label="</svg><script>window.injected = true</script>" * 3)
    return rngparity.check(marked_up, torch.ones(8, 12), executors=[executor], properties=["replay", "eager"])


@pytest.mark.skipif(BROWSER is None, reason="it needs Chromium on PATH")
def test_the_page(report, tmp_path):
    page = tmp_path / "report.html"
    page.write_text(report.to_html() + MEASURE, encoding="utf-8")
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync dump-dom"
    )
    flags += " disable-component-update window-size=600,900" + " no-sandbox" * (os.geteuid() == 0)
    command = [
        BROWSER,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}",
        page.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))

    assert [seen[key] for key in ("injected", "fetched", "overflows", "spills")] == [False, 0, False, False]
    assert seen["links"] == [[0, "stream 0"], [1, "stream 1"], [0, "not made"], [1, "stream 0"]]
    assert len(set(seen["colours"])) == 2
    assert (re.search(r"torch.rand_like\(x\) +#.*", seen["text"])[0].split()) == [
        "torch.rand_like(x)",
        "#",
        "<img",
        "src=x",
        'onerror="window.injected',
        "=",
        'true">',
    ]


def test_a_notebook_gets_a_part_whose_styles_stay_inside_it(report):
    part = report._repr_html_()
    assert part.startswith('<div class="rngparity">')
    assert part in report.to_html()
    rules = re.findall(r"([^{}]+){", re.search("<style>(.*)</style>", part, re.DOTALL)[1])
    assert {selector.split()[0] for rule in rules for selector in rule.split(",")} == {".rngparity"}
