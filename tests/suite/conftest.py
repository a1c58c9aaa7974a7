import os
import shlex
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Run:
    status: int
    output: str

    def line(self, start):
        """The first line that starts so."""
        found = [line for line in self.output.splitlines() if line.startswith(start)]
        assert found, f"no line starts with {start!r} in:\n{self.output}"
        return found[0]

    def expect(self, status, *phrases):
        assert self.status == status, self.output
        for phrase in phrases:
            assert phrase in self.output, self.output
        return self


@dataclass
class Project:
    """A user's directory, in which pytest runs as a process of its own."""

    folder: Path

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def run(self, command):
        """`-m` puts the directory on the path, as an installed project would be."""
        arguments = [sys.executable, "-m", *shlex.split(command, comments=True)]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        done = subprocess.run(
            arguments, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=900
        )
        return Run(done.returncode, done.stdout + done.stderr)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
