"""The `rngparity` command, with one file for each subcommand.

Each imports what it needs when it runs, so that `--help` and `simulate` do not wait for torch.
"""

from rngparity.cli.common import CLEAN, FINDINGS, INTERRUPTED, MISUSE
from rngparity.cli.entry import main

__all__ = ["CLEAN", "FINDINGS", "INTERRUPTED", "MISUSE", "main"]
