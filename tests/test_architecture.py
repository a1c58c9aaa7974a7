"""The rules of CONTRIBUTING.md that import-linter cannot see, and that a property can be added alone."""

import ast
import pkgutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import rngparity
from rngparity.backends.registry import BUILT_IN
from rngparity.judging.property import Property, needs_draws
from rngparity.judging.result import Topic
from rngparity.properties import PROPERTIES

PACKAGE = Path(rngparity.__file__).parent
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def nodes(kind, wanted=lambda path: True):
    for path, tree in SOURCES.items():
        if wanted(path):
            yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def compared_strings(wanted):
    """The string literals that code compares something with."""
    return {
        (str(path), leaf.value)
        for path, node in nodes(ast.Compare, wanted)
        for leaf in ast.walk(node)
        if isinstance(leaf, ast.Constant)
    }


def test_the_top_of_the_package_holds_only_layers():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}


def test_no_module_hides_a_public_function():
    modules = {module.name for module in pkgutil.iter_modules(rngparity.__path__)}
    assert modules & set(rngparity.__all__) == {"strategies"}  # which is that module


def test_no_two_classes_share_a_name():
    classes = Counter(
        node.name.lstrip("_")
        for path, tree in SOURCES.items()
        if path.parts[0] != "simulator"
        for node in tree.body
        if isinstance(node, ast.ClassDef)
    )
    assert len(classes) > 100
    assert [name for name, count in classes.items() if count > 1] == []


def test_nothing_outside_backends_asks_which_executor_it_has():
    def is_outside(path):
        return path.parts[0] != "backends"

    assert [str(path) for path, node in nodes(ast.Attribute, is_outside) if node.attr == "built_in"] == []
    # These are also the names of a kind of streams, and of compilers' own packages and backends.
    names = set(BUILT_IN) - {"eager", "thunder", "nvfuser", "inductor", "dynamo"}
    assert {found for found in compared_strings(is_outside) if found[1] in names} == set()


def test_no_property_is_known_by_its_name():
    found = compared_strings(lambda path: path.parts[0] in ("properties", "judging", "checking", "report"))
    assert found and {each for each in found if each[1] in PROPERTIES} == set()


@pytest.mark.parametrize(
    ("fn", "enter", "expected"),
    [
        (torch.rand_like, lambda result: result.holds(), "pass"),
        (torch.rand_like, lambda result: None, "inconclusive"),
        (torch.ones_like, lambda result: result.holds(), "skipped"),
    ],
)
def test_a_new_property_needs_only_its_row(monkeypatch, fn, enter, expected):
    added = Property("added", lambda trial, result: enter(result), Topic.STREAMS, needs=(needs_draws,))
    monkeypatch.setitem(PROPERTIES, "added", added)
    report = rngparity.check(fn, torch.ones(8, 12), executors=["dynamo"], properties=["values", "added"])
    assert report.properties == tuple(report.executors["dynamo"].outcomes) == ("values", "added")
    assert report.status("dynamo", "added") == expected


def test_python_m_runs_the_command():
    run = subprocess.run([sys.executable, "-m", "rngparity", "check"], capture_output=True, text=True)
    assert run.returncode == 2 and run.stderr.startswith("rngparity: error: ")
