"""The `rngparity` command, and `simulate`."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from rngparity import cli, simulator

COMMAND = Path(sysconfig.get_path("scripts"), "rngparity")

needs_simulator = pytest.mark.skipif(
    simulator.unavailable_reason() is not None, reason=str(simulator.unavailable_reason())
)


@pytest.mark.parametrize(
    ("argv", "text"),
    [(["--help"], "verify-gpu"), (["simulate", "-h"], "SCRIPT.py"), (["--version"], "rngparity 0.")],
)
def test_help_and_version(argv, text, capsys):
    assert cli.main(argv) == 0
    assert text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required: COMMAND"),
        (["simulated"], "invalid choice: 'simulated'"),
        (["simulate"], "name a script"),
        (["simulate", "missing.py"], "No such file or directory: 'missing.py'"),
        (["simulate", "--devices", "0", __file__], "must be 1 to 8, not 0"),
        (["simulate", "--devices", "two", __file__], "invalid int value: 'two'"),
        (["verify-gpu", "--output", "missing/result.json"], "cannot write missing/result.json"),
    ],
)
def test_misuse_is_one_line_and_status_2(argv, message, capfd):
    assert cli.main(argv) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("rngparity: error: ")
    assert message in err


@pytest.mark.skipif(sys.platform != "linux", reason="the platform is named first")
def test_simulate_without_a_compiler(monkeypatch, capfd):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert cli.main(["simulate", __file__]) == 2
    assert "needs a C compiler" in capfd.readouterr().err


SCRIPT = """
import atexit, json, sys
import neighbour, torch

torch.manual_seed(0)
first = round(torch.rand(1, device="cuda").item(), 4)
seen = [sys.argv, sys.path[0], __name__, __file__, torch.cuda.device_count(), first]
atexit.register(lambda: print(json.dumps(sys.modules["__main__"].seen)))
sys.exit(7)
"""


@needs_simulator
def test_simulate_runs_a_script_as_python_would(tmp_path):
    folder = tmp_path.resolve() / "project"
    folder.mkdir()
    (folder / "train.py").write_text(SCRIPT)
    (folder / "neighbour.py").touch()
    argv = ["project/train.py", "--help", "--devices", "--", "two words"]
    process = subprocess.run(
        [COMMAND, "simulate", "--devices", "3", *argv], cwd=tmp_path, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (7, "")
    assert json.loads(process.stdout) == [argv, str(folder), "__main__", str(folder / "train.py"), 3, 0.399]


@needs_simulator
def test_an_exception_in_the_script_is_its_traceback_and_status_1(tmp_path, capfd):
    (tmp_path / "broken.py").write_text("1 / 0")
    assert cli.main(["simulate", str(tmp_path / "broken.py")]) == 1
    err = capfd.readouterr().err
    assert 'broken.py", line 1' in err
    assert err.endswith("ZeroDivisionError: division by zero\n")


@needs_simulator
def test_terminating_the_command_terminates_the_script(tmp_path):
    (tmp_path / "wait.py").write_text("print('ready', flush=True); input()")
    command = [COMMAND, "simulate", tmp_path / "wait.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert process.wait(60) == 128 + 15
