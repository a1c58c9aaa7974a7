"""`python -m rngparity` is the `rngparity` command."""

import sys

from rngparity.cli import main

if __name__ == "__main__":
    sys.exit(main())
