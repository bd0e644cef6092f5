"""`python -m vkinfer` is the `vkinfer` command."""

import sys

from vkinfer.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
