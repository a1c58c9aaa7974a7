"""`python -m rngparity.cli` is the `rngparity` command too."""

import sys

from rngparity.cli import main

if __name__ == "__main__":
    sys.exit(main())
