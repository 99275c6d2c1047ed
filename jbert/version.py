"""jbert's versions, which a checkout knows without being installed. A test keeps VERSION equal to pyproject.toml's."""

VERSION = "0.2.0"

# The number of the rules by which files become examples. Raise it with any change to what a file gives: it is part
# of the cache's keys, and tells a resumed run that its files may now read differently.
READING = 4
