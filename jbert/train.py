"""`python -m jbert.train`, the same as `jbert train`."""

import sys

from jbert.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
