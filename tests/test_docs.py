"""The manual's examples run, and print what it says."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rngparity import available_executors, check
from rngparity.backends.registry import BUILT_IN

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def can_run(code):
    named = {name for name in BUILT_IN if f'"{name}"' in code} | set(re.findall("import (thunder)", code))
    return named <= set(available_executors())


def outline(text):
    """Figures differ between processors, and so does which tensor is the least sensitive."""
    text = re.sub(r"or less \(.*", "or less", text)
    return [" ".join(re.sub(r"-?\d[\d.,]*(e[-+]\d+)?", "#", line).split()) for line in text.splitlines()]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=page_name
)
@pytest.mark.sampled
def test_examples(page, tmp_path):
    examples = EXAMPLE.findall(page.read_text("utf-8"))
    if not can_run(examples[0][0]):
        pytest.skip("its first example needs an executor that is not available")
    examples = [(code, output) for code, output in examples if can_run(code)]
    script = ["import torch; torch.manual_seed(0)", *(code for code, _ in examples)]
    (tmp_path / "model.py").write_text("\n\n".join(script), encoding="utf-8")
    environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
    run = subprocess.run(
        [sys.executable, "model.py"], cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8"
    )
    assert run.returncode == 0, run.stderr
    if torch.__version__.startswith("2.10.") and not torch.cuda.is_available():
        shown = [line for _, output in examples for line in outline(output)]
        printed = outline(run.stdout.replace(f"{tmp_path}/", ""))
        assert [line for line in shown if line not in printed] == [], run.stdout


def keys_in(document):
    if isinstance(document, dict):
        return set(document).union(*map(keys_in, document.values()))
    return set().union(*map(keys_in, document)) if isinstance(document, list) else set()


def test_every_key_of_the_json_is_documented():
    def fn(x):
        return torch.rand_like(x), torch.rand_like(x)

    report = check(fn, torch.ones(8, 12), executors=["aot_eager"], properties=["outputs", "values"])
    keys = keys_in(json.loads(report.to_json())) - {"aot_eager", "outputs", "values"}
    assert {"streams", "stream", "cosine"} <= keys
    page = (ROOT / "docs/reference/reports.md").read_text("utf-8")
    assert keys - set(re.findall(r"`(\w+)`", page)) == set()


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
