"""jbert's version, which a checkout knows without being installed. A test keeps it equal to pyproject.toml's."""

VERSION = "0.2.0"
