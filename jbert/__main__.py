"""`python -m jbert COMMAND`."""

import sys

from jbert.cli import main

if __name__ == "__main__":
    sys.exit(main())
