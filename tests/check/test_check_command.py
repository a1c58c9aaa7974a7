"""`rngparity check`, `doctor` and `demo`."""

import json
import sys

import pytest

from rngparity import cli
from rngparity.backends import registry

MODEL = """
import torch

def skipping(x, scale=1.0):
    torch.rand_like(x)
    return x * torch.rand_like(x) * scale

def inputs(call):
    return (torch.ones(8 + call, 12),)
"""
ONES = ["--args", "torch.ones(8, 12)"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "my_model.py").write_text(MODEL)
    (tmp_path / "bad.py").write_text("import no_such_package")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_model", None)


@pytest.mark.parametrize(
    ("argv", "status"),
    [
        (["my_model.py:skipping", *ONES, "-e", "dynamo"], 0),
        (["my_model:skipping", "--args", "inputs", "--kwargs", "{'scale': 2}", "-e", "eager,dynamo"], 0),
        (["my_model.py:torch.nn.Dropout(0.1)", *ONES, "-e", "dynamo"], 0),
        (["my_model.py:skipping", *ONES, "-e", "aot_eager"], 1),
        (["my_model.py:skipping", *ONES, "-e", "aot_eager", "--pin", "eager"], 0),
    ],
)
def test_exit_status(argv, status, capsys):
    assert cli.main(["check", *argv, "-p", "eager"]) == status
    assert ("my_model.py:5" in capsys.readouterr().out) == bool(status)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["my_model.py"], "must be module:function or file.py:function"),
        (["missing.py:f"], "there is no file missing.py"),
        (["missing:f"], "No module named 'missing'"),
        (["bad.py:f"], "cannot import bad.py: ModuleNotFoundError"),
        (["my_model.py:skiping"], "name 'skiping' is not defined"),
        (["my_model.py:skipping", "-e", "dynamo"], "missing 1 required positional argument"),
        (["my_model.py:skipping", "--args", "8x12"], "cannot evaluate '8x12': SyntaxError"),
        (["my_model.py:skipping", *ONES, "-e", "triton"], "unknown executor 'triton'"),
        (["my_model.py:skipping", *ONES, "--html", "no/report.html"], "cannot write no/report.html"),
        (["my_model.py:skipping", *ONES, "--accepted", "typo.toml"], "cannot read typo.toml"),
        (["my_model.py:skipping", *ONES, "--accept-new"], "needs --accepted"),
        (["my_model.py:skipping", *ONES, "--accepted", "a.toml", "--json", "./a.toml"], "would overwrite"),
        (["my_model.py:skipping", *ONES, "--html", "my_model.py"], "would overwrite"),
        (["my_model.py:lambda x: __import__('sys').exit()", *ONES, "-e", "dynamo"], "SystemExit"),
    ],
)
def test_misuse_is_one_line_and_status_2(argv, message, capsys):
    assert cli.main(["check", *argv]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_files_and_accepting(project):
    command = ["check", "my_model.py:skipping", *ONES, "-e", "aot_eager", "--accepted", "accepted.toml"]
    (project / "accepted.toml").write_text("# ours")
    assert cli.main([*command, "-p", "eager", "--json", "r.json", "--html", "r.html"]) == 1
    assert json.loads((project / "r.json").read_text())["findings"][0]["cause"] == "dropped"
    assert "return x * torch.rand_like(x) * scale" in (project / "r.html").read_text()

    assert cli.main([*command, "-p", "eager", "--accept-new"]) == 0
    assert (project / "accepted.toml").read_text().startswith("# ours\n[[accepted]]")
    assert cli.main([*command, "-p", "eager", "outputs"]) == 1


def test_doctor_tells_what_works_what_fails_and_what_is_missing(monkeypatch, capsys):
    def broken(label):
        return registry.Executor(label, lambda fn: 1 / 0)

    table = {"dynamo": registry.BUILT_IN["dynamo"], "broken": registry.BuiltIn(broken)}
    monkeypatch.setattr(
        registry, "BUILT_IN", table | {"absent": registry.BuiltIn(broken, (lambda: "install it",))}
    )
    assert cli.main(["doctor"]) == 1
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line)
    assert (lines["dynamo"], lines["absent"]) == ("works", "unavailable: install it")
    assert "ZeroDivisionError" in lines["broken"]
    assert lines["torch"][0] == "2"
    assert cli.main(["doctor", "--quick"]) == 0


def test_demo(capsys):
    assert cli.main(["demo"]) == 0
    out = capsys.readouterr().out
    assert "cause: dropped" in out
    before, other, after, same = (line.split("tensor")[1] for line in out.splitlines() if "tensor(" in line)
    assert before != other
    assert after == same
